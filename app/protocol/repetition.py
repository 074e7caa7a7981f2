"""vLLM's `repetition_detection`, as both a setting and a request field."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_PATTERN_SIZE = 256  # vLLM's scheduler tries every size for every token, while all streams wait


class RepetitionDetection(BaseModel):
    """Ends a turn whose last tokens are one pattern, repeated `min_count` times in a row."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    max_pattern_size: int = Field(default=0, ge=0, le=MAX_PATTERN_SIZE)  # 0 turns it off
    min_pattern_size: int = Field(default=0, ge=0)
    min_count: int = Field(default=0, ge=0, lt=2**31)

    @field_validator("*", mode="before")
    @classmethod
    def _read_whole_number(cls, value: object) -> object:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size cannot exceed max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self
