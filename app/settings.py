"""The `args` of a Serve config."""

import difflib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from app.errors import ConfigError
from app.kimi.families import FAMILIES, Family, family_from_name
from app.limits import Limits

DEFAULT_MAX_NUM_SEQS = 256


class Settings(BaseModel):
    """`docs/configuration.md` explains each key."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str = Field(min_length=1)
    tokenizer: str | None = None
    family: str | None = None
    served_model_name: str = "kimi"
    worker: Literal["gpu", "cpu", "replay"] = "gpu"
    engine: dict[str, Any] = {}
    replay_step_ms: float = Field(20, ge=0)

    enforce_schemas: bool = True
    strict_api: bool = False
    stream_interval_ms: float = Field(70, ge=0, le=2_000)
    cache_affinity: bool = True
    prompt_cache_mb: int = Field(256, ge=0)
    share_cache_between_keys: bool = False

    max_waiting_requests: int = Field(64, ge=0)
    resume_wait_s: float = Field(1_200, ge=0)
    max_resumes: int = Field(3, ge=0)
    stall_timeout_s: float = Field(330, gt=0)
    slow_client_timeout_s: float = Field(60, gt=0)
    limits: Limits = Limits()

    @property
    def model_family(self) -> Family:
        return FAMILIES[self.family or ""]

    @property
    def vocabulary_source(self) -> str:
        return self.tokenizer or self.model

    @property
    def gpus(self) -> int:
        """For one Engine replica."""
        if self.worker != "gpu" and self.engine.get("distributed_executor_backend") != "ray":
            return 0
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def tensor_parallel(self) -> int:
        return self.engine.get("tensor_parallel_size", 1)

    @property
    def pipeline_parallel(self) -> int:
        return self.engine.get("pipeline_parallel_size", 1)

    @property
    def max_running_requests(self) -> int:
        return self.engine.get("max_num_seqs", DEFAULT_MAX_NUM_SEQS)


def load_settings(args: dict[str, Any]) -> Settings:
    """Validates `args`, and fills in the tokenizer and the family."""
    try:
        settings = Settings.model_validate(args)
    except ValidationError as error:
        raise ConfigError("; ".join(map(_explain, error.errors()))) from None
    for key in ("tensor_parallel_size", "pipeline_parallel_size", "max_num_seqs"):
        if type(value := settings.engine.get(key, 1)) is not int or value < 1:
            raise ConfigError(f"args.engine.{key} must be a positive integer, not {value!r}")
    settings.family = settings.family or _detect_family(settings)
    if settings.family not in FAMILIES:
        raise ConfigError(f"args.family is {settings.family!r}; use one of {', '.join(FAMILIES)}")
    if settings.family != "smollm2":
        settings.tokenizer = settings.tokenizer or os.environ.get("KIMI_TOKENIZER")
    settings.model = _absolute(settings.model)
    settings.tokenizer = settings.tokenizer and _absolute(settings.tokenizer)
    return settings


def unknown_key(key: str, known: Iterable[str], place: str) -> str:
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0.5)
    return f"{place} has no key {key!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def _explain(error: Any) -> str:
    *parents, key = map(str, ("args", *error["loc"]))
    if error["type"] == "extra_forbidden":
        known = (Limits if parents[-1] == "limits" else Settings).model_fields
        return unknown_key(key, known, ".".join(parents))
    return f"{'.'.join([*parents, key])}: {error['msg']}"


def _absolute(source: str) -> str:
    folder = Path(source).expanduser()
    return str(folder.absolute()) if source and folder.is_dir() else source


def _detect_family(settings: Settings) -> str:
    if family := family_from_name(settings.model):
        return family
    try:
        config = json.loads((Path(settings.model) / "config.json").read_bytes())
    except (OSError, ValueError):
        config = {}
    if config.get("model_type") == "kimi_k3":  # the other families share their model types
        return "k3"
    raise ConfigError(
        f"the name of the model {settings.model} does not tell its family; "
        f"set args.family to one of {', '.join(FAMILIES)}"
    )
