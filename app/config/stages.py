"""Which keys of `args` each stage reads, and so which stages a change restarts."""

import hashlib
import json
from enum import StrEnum
from typing import Any

from app.config.engine import EngineSettings
from app.config.ingress import IngressSettings
from app.config.model import ModelSettings
from app.config.renderer import RendererSettings
from app.config.settings import Settings
from app.config.transport import TransportSettings


class Stage(StrEnum):
    """The values are the names of the deployments."""

    INGRESS = "Ingress"
    RENDERER = "Renderer"
    PARSER = "Parser"
    ENGINE = "Engine"
    PREFILL = "Prefill"  # only with `args.prefill`


VLLM_STAGES = (Stage.ENGINE, Stage.PREFILL)
_MODEL = set(ModelSettings.model_fields)
# A running Engine or Prefill takes these through Serve's `reconfigure`, with no reload.
LIVE_ENGINE_KEYS = set(EngineSettings.model_fields) - _MODEL
RESTART_KEYS: dict[Stage, set[str]] = {
    Stage.INGRESS: {
        *_MODEL,
        *IngressSettings.model_fields,
        *TransportSettings.model_fields,
        "served_model_name",
        "limits.body_bytes",
        "limits.messages",
        "limits.file_bytes",
        "limits.attached_bytes",
    },
    Stage.RENDERER: {*_MODEL, *RendererSettings.model_fields},
    Stage.PARSER: {
        *_MODEL,
        *TransportSettings.model_fields,
        "limits.schema_expansion",
    },
    **dict.fromkeys(VLLM_STAGES, _MODEL),
}


def engine_stages(settings: Settings) -> dict[Stage, Settings]:
    """The stages that run vLLM, each with its own engine arguments."""
    prefill = {Stage.PREFILL: settings.for_prefill()} if settings.prefill else {}
    return {Stage.ENGINE: settings} | prefill


def live_values(settings: Settings) -> dict[str, Any]:
    """Serve's `user_config` for the stages that run vLLM."""
    return settings.model_dump(include=LIVE_ENGINE_KEYS, exclude={"prefill": {"engine"}})


def apply_live_values(settings: Settings, values: dict[str, Any]) -> None:
    checked = EngineSettings.model_validate({"model": settings.model} | values)
    for key in values:
        setattr(settings, key, getattr(checked, key))


def stage_version(stage: Stage, settings: Settings) -> str:
    """A digest of the settings that the stage's replicas cannot change while they run."""
    values = settings.model_dump(mode="json")
    values |= {f"limits.{key}": value for key, value in values["limits"].items()}
    keys = RESTART_KEYS[stage]
    if stage in (*VLLM_STAGES, Stage.PARSER):  # they run the worker, or keep its time
        keys = keys | (type(settings).model_fields.keys() - Settings.model_fields.keys())
    own = {key: values[key] for key in keys}
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()
