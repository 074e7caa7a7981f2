"""The keys of `args` that decide how a request is read and rendered."""

import re
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field, field_validator

from app.config.limits import Limits
from app.config.model import StrictModel
from app.protocol.repetition import RepetitionDetection

# Lookup tables and test data repeat themselves, so the count is far above what a file holds.
# A high count is also cheap: vLLM tries a pattern of N tokens only after N * min_count tokens.
DEFAULT_REPETITION = RepetitionDetection(max_pattern_size=100, min_count=2_500)
MAX_MATCHED_NAME = 256  # the reply repeats the name in every chunk


class RendererSettings(StrictModel):
    served_model_name: str | list[str] = "kimi"
    enforce_schemas: bool = True
    strict_api: bool = False
    keep_reasoning: bool = False
    reasoning_events: Literal["openai", "open_responses"] = "openai"
    repetition_detection: RepetitionDetection = DEFAULT_REPETITION
    fetch_urls: bool = True
    allowed_url_hosts: list[str] = []
    prompt_cache_mb: int = Field(1_024, ge=0)
    limits: Limits = Limits()

    @field_validator("served_model_name")
    @classmethod
    def _check_names(cls, names: str | list[str]) -> str | list[str]:
        if isinstance(names, list) and not (names and all(names)):
            raise ValueError("the list needs at least one name, and none may be empty")
        return names

    @property
    def model_patterns(self) -> list[str]:
        """Every entry of `served_model_name`, with or without `*`."""
        names = self.served_model_name
        return [names] if isinstance(names, str) else names

    @property
    def model_names(self) -> list[str]:
        """The names to list: the entries without `*`, or else one that the first pattern takes."""
        names = [name for name in self.model_patterns if "*" not in name]
        return list(dict.fromkeys(names)) or [self.model_patterns[0].replace("*", "kimi")]

    @property
    def model_name(self) -> str:
        """The model's main name."""
        return self.model_names[0]

    def serves(self, name: str) -> bool:
        """Whether a request may ask for this name. In a pattern, `*` stands for any text."""
        patterns = self.model_patterns
        return name in patterns or (
            len(name) <= MAX_MATCHED_NAME
            and any(fnmatchcase(name, _only_stars(pattern)) for pattern in patterns)
        )


def _only_stars(pattern: str) -> str:
    """Escapes fnmatch's other wildcards: Claude Code has names such as `claude-opus[1m]`."""
    return re.sub(r"[?[]", r"[\g<0>]", pattern)
