"""The keys of `args` that say which model is served. Most stages need them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from app.kimi.families import FAMILIES, Family


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ModelSettings(StrictModel):
    model: str = Field(min_length=1)
    tokenizer: str | None = None
    family: str | None = None
    worker: Literal["gpu", "cpu", "replay"] = "gpu"

    @property
    def model_family(self) -> Family:
        return FAMILIES[self.family or ""]

    @property
    def vocabulary_source(self) -> str:
        return self.tokenizer or self.model
