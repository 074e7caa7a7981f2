"""vLLM's engine arguments for the small model or the replay worker."""

import os
from typing import TYPE_CHECKING, Any

import msgspec

from app.config.model import OUR_KEY
from app.standin import WORKER_VARIABLE
from app.standin.cpu_worker.options import Options

if TYPE_CHECKING:
    from app.standin.settings import StandInSettings


def standin_engine_args(settings: "StandInSettings", arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes and returns plain JSON values, so `vllm serve` can be given the result too. It selects
    the stand-in platform for this process, so it must come before vLLM's import."""
    os.environ[WORKER_VARIABLE] = settings.worker
    engine = dict(arguments)
    additional = engine.pop("additional_config", {})
    options = Options(
        settings.vocabulary_source,
        settings.model_family.name,
        checkpoint=settings.model,
        engine=engine,
    )
    translated = settings.worker_arguments(options)
    ours = additional.get(OUR_KEY, {}) | msgspec.to_builtins(options)
    return (
        {"skip_tokenizer_init": True, "enforce_eager": True}
        | translated
        | {"additional_config": additional | {OUR_KEY: ours}}
    )
