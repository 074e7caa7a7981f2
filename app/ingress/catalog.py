"""What the server says about itself: its models and its versions."""

from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from app.config.settings import Settings
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.messages import EngineInfo
from app.sizing.hardware import reported_arguments


class Catalog:
    """Each answer has the fields of both OpenAI's and Anthropic's SDK."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._created = datetime.now(UTC)

    def models(self, context_length: int | None) -> Json:
        names = self._settings.model_names
        return {
            "object": "list",
            "data": [self.model(name, context_length) for name in names],
            "has_more": False,
            "first_id": names[0],
            "last_id": names[-1],
        }

    def model(self, name: str, context_length: int | None) -> Json:
        settings, family = self._settings, self._settings.model_family
        if name not in settings.model_names and not settings.serves(name):
            problem = f"No such model. This server has {', '.join(settings.model_patterns)}."
            raise ApiError(404, problem, "model", ErrorCode.MODEL_NOT_FOUND)
        return {
            "id": name,
            "object": "model",
            "type": "model",
            "display_name": name,
            "created": int(self._created.timestamp()),
            "created_at": f"{self._created:%Y-%m-%dT%H:%M:%SZ}",
            "lifecycle": "active",
            "owned_by": "kimi-serve",
            "root": settings.model,  # `vllm bench serve` loads its tokenizer from here
            "family": family.name,
            "worker": settings.worker,
            "context_length": context_length,
            "max_model_len": context_length,
            "max_input_tokens": context_length,
            "supports_image_in": bool(family.image_patches)
            and not settings.engine.get("language_model_only"),
            "supports_video_in": bool(family.frame_patches)
            and not settings.engine.get("language_model_only"),
            "supports_reasoning": family.thinks != "never",
        }

    def engine(self, info: EngineInfo | None) -> Json | None:
        """What `kimi-serve verify` needs to predict speeds, and to reach the host tier."""
        if info is None:
            return None
        return {
            "gpu": info.gpu,
            "replicas": info.replicas,
            "gpu_cache_tokens": info.gpu_cache_tokens,
            "host_cache_tokens": info.host_cache_tokens,
            "arguments": reported_arguments(self._settings.engine),
        }


@cache
def versions() -> dict[str, str]:
    return {"version": _version("kimi-serve"), "vllm": _version("vllm"), "ray": _version("ray")}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # Ray's `working_dir` ships the source without installing it
        return "unknown"
