"""The `args` of a Serve config."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from app.config.engine import EngineSettings
from app.config.ingress import IngressSettings
from app.config.kv_transfer import offload_bytes
from app.config.prefill import blaming_prefill, with_nixl
from app.config.renderer import RendererSettings
from app.config.transport import TransportSettings
from app.kimi.families import FAMILIES, family_from_name
from app.protocol.errors import ConfigError
from app.util.plugins import load_plugins

# Engine arguments that are read before vLLM has checked them.
_ENGINE_TYPES: dict[str, Any] = {
    "revision": str,
    "tokenizer": str,
    "tokenizer_revision": str,
    "additional_config": dict,
    "speculative_config": dict,
    "kv_transfer_config": dict,
    "kv_offloading_size": NonNegativeFloat,
}


class Settings(EngineSettings, IngressSettings, RendererSettings, TransportSettings):
    """Every key of `args`. `docs/configuration.md` explains each."""

    def for_prefill(self) -> Self:
        """The settings of a Prefill replica, whose `engine` has that deployment's arguments."""
        assert self.prefill
        own = self.model_copy(deep=True)
        own.engine = self.prefill.engine_arguments(self.engine)
        with blaming_prefill():
            _check_engine_arguments(own)
            own.engine = with_nixl(own.engine, "kv_producer")
        return own


WORKERS: dict[str, type[Settings]] = {"gpu": Settings}  # by `args.worker`; plugins add theirs


def load_settings(args: dict[str, Any]) -> Settings:
    """Validates `args`, and fills in the tokenizer and the family."""
    load_plugins()
    worker = args.get("worker", "gpu")
    if not isinstance(worker, str) or worker not in WORKERS:
        raise ConfigError(f"args.worker is {worker!r}; use one of {', '.join(WORKERS)}")
    try:
        settings = WORKERS[worker].model_validate(args)
    except ValidationError as error:
        problems = (_explain(problem, WORKERS[worker]) for problem in error.errors())
        raise ConfigError("; ".join(problems)) from None
    _check_engine_arguments(settings)
    if settings.prefill:
        settings.engine = with_nixl(settings.engine, "kv_consumer")
        settings.for_prefill()  # raises for a bad argument
    if settings.disk_cache and not (settings.sizes_host_tier or offload_bytes(settings.engine)):
        raise ConfigError(
            "args.disk_cache is reached through host memory: set args.host_cache, or "
            "args.engine.kv_offloading_size. Neither works with args.prefill"
        )
    settings.family = settings.family or _detect_family(settings)
    if settings.family not in FAMILIES:
        raise ConfigError(f"args.family is {settings.family!r}; use one of {', '.join(FAMILIES)}")
    if not settings.model_family.own_vocabulary:
        settings.tokenizer = settings.tokenizer or os.environ.get("KIMI_TOKENIZER")
    settings.model = _absolute(settings.model)
    settings.tokenizer = settings.tokenizer and _absolute(settings.tokenizer)
    return settings


def unknown_key(key: str, known: Iterable[str], place: str) -> str:
    nearest = difflib.get_close_matches(key, list(known), n=1, cutoff=0.5)
    return f"{place} has no key {key!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def _check_engine_arguments(settings: Settings) -> None:
    _ = settings.topology, settings.max_running_requests  # each raises for a bad size
    for key, kind in _ENGINE_TYPES.items():
        try:
            TypeAdapter(kind | None).validate_python(settings.engine.get(key), strict=True)
        except ValidationError as error:
            raise ConfigError(f"args.engine.{key}: {error.errors()[0]['msg']}") from None


def _explain(error: ErrorDetails, section: Any) -> str:
    *parents, key = map(str, ("args", *error["loc"]))
    if error["type"] == "extra_forbidden":
        for worker, kind in WORKERS.items():
            if parents == ["args"] and key in kind.model_fields:
                return f"args.{key} needs `worker: {worker}`"
        for parent in parents[1:]:
            annotation = section.model_fields[parent].annotation
            section = next(iter(get_args(annotation)), annotation)  # it may be optional
        return unknown_key(key, getattr(section, "model_fields", ()), ".".join(parents))
    return f"{'.'.join([*parents, key])}: {error['msg']}"


def _absolute(source: str) -> str:
    folder = Path(source).expanduser()
    return str(folder.absolute()) if source and folder.is_dir() else source


def _detect_family(settings: Settings) -> str:
    if family := family_from_name(settings.model):
        return family
    raise ConfigError(
        f"the name of the model {settings.model} does not tell its family; "
        f"set args.family to one of {', '.join(FAMILIES)}"
    )
