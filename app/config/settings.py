"""The `args` of a Serve config."""

import difflib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.config.engine import EngineSettings
from app.config.ingress import IngressSettings
from app.config.limits import Limits
from app.config.renderer import RendererSettings
from app.config.replay import ReplaySettings
from app.config.transport import TransportSettings
from app.kimi.families import FAMILIES, family_from_name
from app.protocol.errors import ConfigError


class Settings(
    EngineSettings, IngressSettings, RendererSettings, ReplaySettings, TransportSettings
):
    """Every key of `args`. `docs/configuration.md` explains each."""


def load_settings(args: dict[str, Any]) -> Settings:
    """Validates `args`, and fills in the tokenizer and the family."""
    try:
        settings = Settings.model_validate(args)
    except ValidationError as error:
        raise ConfigError("; ".join(map(_explain, error.errors()))) from None
    _ = settings.topology, settings.max_running_requests  # each raises for a bad size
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
