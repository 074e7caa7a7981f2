"""The format of the file that `KIMI_API_KEYS_FILE` names.

An error names a line and an entry. It never quotes a value, which could be a key.
"""

import difflib
import re
from datetime import date
from hashlib import sha256
from typing import Annotated, Self

import charset_normalizer
import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator
from yaml.constructor import SafeConstructor

from app.protocol.errors import ConfigError

MAX_PRIORITY = 1_000
_COMMENT = re.compile(r"(?:^|\s)#.*")
_NULL = "tag:yaml.org,2002:null"
Name = Annotated[str, Field(min_length=1, max_length=64)]


class Entry(BaseModel):
    """One key. `docs/access.md` explains each field."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    name: Name
    key: str | None = Field(default=None, min_length=1, repr=False)
    sha256: str | None = Field(default=None, pattern="^[0-9a-fA-F]{64}$", repr=False)
    max_open_requests: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = Field(default=None, lt=2**53)
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    cache_group: Name | None = None
    admin: bool = False
    tokens_per_month: PositiveInt | None = Field(default=None, lt=2**53)
    expires: date | None = None
    strict_api: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("give either `key` or `sha256`")
        if not self.name.isprintable():
            raise ValueError("the name has a control character")
        if self.digest == sha256(b"").digest():
            raise ValueError("`sha256` is the hash of an empty key")
        return self

    @property
    def digest(self) -> bytes:
        return sha256(self.key.encode()).digest() if self.key else bytes.fromhex(self.sha256 or "")


def parse_keys_file(data: bytes) -> list[Entry]:
    try:
        root = yaml.compose(data, yaml.SafeLoader)
        if root is None or not root.value:
            raise ConfigError("it holds no key")
        if not isinstance(root, yaml.SequenceNode):
            raise ConfigError("it must be a list, where each entry starts with `- name:`")
        return [_entry(number, node) for number, node in enumerate(root.value, 1)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "indent with spaces, and put quotes around a value that has punctuation"
        raise ConfigError(f"line {line} is not valid YAML; {hint}") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None
    except yaml.YAMLError:
        raise ConfigError("it is not text in UTF-8 or UTF-16") from None


def still_listed(entries: list[Entry], broken_file: bytes) -> list[Entry]:
    """The entries whose key or hash stands in the file, outside its comments."""
    text = _COMMENT.sub("", str(charset_normalizer.from_bytes(broken_file).best() or ""))
    return [e for e in entries if (e.key and e.key in text) or e.digest.hex() in text.lower()]


def describe_problem(error: ValidationError) -> str:
    problems = error.errors(include_input=False, include_url=False)
    first = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    field = "".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        if nearest := difflib.get_close_matches(field.lower(), Entry.model_fields, n=1):
            return f"a field is unknown; did you mean `{nearest[0]}`?"
        return f"a field is unknown; the fields are {', '.join(Entry.model_fields)}"
    message = first["msg"].removeprefix("Value error, ")
    return f"`{field}`: {message}" if field else message


def _entry(number: int, node: yaml.Node) -> Entry:
    place = f"entry {number} (line {node.start_mark.line + 1})"
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(f"{place} must have the fields `name` and `key` or `sha256`")
    own = [str(field.value) for field, _ in node.value]
    if len(set(own)) < len(own):
        raise ConfigError(f"{place} has a field twice; does the next entry lack its `-`?")
    SafeConstructor().flatten_mapping(node)  # resolves `<<: *defaults`
    # Values stay as they were typed: YAML would read the key 0123 as 83, and the name NO as false.
    fields = {str(field.value): value.value for field, value in node.value if value.tag != _NULL}
    try:
        return Entry.model_validate(fields)
    except ValidationError as error:
        name = fields.get("name")
        named = f", {name!r}" if isinstance(name, str) and len(name) <= 64 else ""
        raise ConfigError(f"{place}{named}: {describe_problem(error)}") from None
