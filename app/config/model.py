"""The keys of `args` that say which model is served. Most stages need them."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from app.config.worker import Worker
from app.kimi.families import Family, family_named
from app.kimi.vocabulary import is_hub_name

OUR_KEY = "kimi_serve"  # in vLLM's `additional_config`, which reaches the core and the workers


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class HubRepository(NamedTuple):
    name: str
    revision: str | None  # None is the default branch
    needs_weights: bool  # otherwise only the tokenizer's files are read


class DiskCacheSettings(StrictModel):
    folder: str = Field(pattern="^/")
    gib: float = Field(gt=0)


class ModelSettings(StrictModel, Worker):
    model: str = Field(min_length=1)
    tokenizer: str | None = None
    family: str | None = None
    worker: str = "gpu"
    engine: dict[str, Any] = {}  # vLLM's engine arguments
    host_cache: bool = False
    disk_cache: DiskCacheSettings | None = None

    @property
    def sizes_host_tier(self) -> bool:
        """Whether the node's memory decides it. vLLM's own arguments come first."""
        is_given = "kv_offloading_size" in self.engine or self.engine.get("kv_transfer_config")
        return self.host_cache and not is_given

    @property
    def model_family(self) -> Family:
        return family_named(self.family or "")

    @property
    def revision(self) -> str | None:
        return self.engine.get("revision")

    @property
    def tokenizer_revision(self) -> str | None:
        """The model's revision names nothing in another repository."""
        is_the_models = self.tokenizer in (None, self.model)
        return self.engine.get("tokenizer_revision") or (self.revision if is_the_models else None)

    @property
    def vocabulary_source(self) -> str:
        """A folder, a hub name, or `name@revision`: what `load_vocabulary` takes."""
        source, revision = self.tokenizer or self.model, self.tokenizer_revision
        return f"{source}@{revision}" if revision and is_hub_name(source) else source

    @property
    def hub_repositories(self) -> list[HubRepository]:
        """What must be in the hub's cache for an offline start. Folders are left out."""
        needs_weights = {(self.tokenizer or self.model, self.tokenizer_revision): False}
        if tokenizer := self.engine.get("tokenizer"):
            needs_weights[tokenizer, self.engine.get("tokenizer_revision")] = False
        needs_weights[self.model, self.revision] = True
        speculation = self.engine.get("speculative_config") or {}
        if speculation.get("model"):
            needs_weights[speculation["model"], speculation.get("revision")] = True
        return [
            HubRepository(name, revision, weights)
            for (name, revision), weights in needs_weights.items()
            if is_hub_name(name)
        ]
