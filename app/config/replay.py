"""The keys of `args` for the replay worker."""

from pydantic import Field, field_validator

from app.config.model import StrictModel
from app.sizing.step_time import DRAFT_ACCEPTANCE, GPU_SPEEDS


class ReplaySettings(StrictModel):
    replay_step_ms: float = Field(20, ge=0)  # unused with `replay_hardware`
    replay_hardware: str | None = None
    replay_speed: float = Field(1, gt=0)
    replay_draft_acceptance: float = Field(DRAFT_ACCEPTANCE, ge=0, le=1)

    @field_validator("replay_hardware")
    @classmethod
    def _known_gpu(cls, gpu: str | None) -> str | None:
        if gpu is not None and gpu.upper() not in GPU_SPEEDS:
            raise ValueError(f"{gpu!r} is no known GPU; use one of {', '.join(GPU_SPEEDS)}")
        return gpu and gpu.upper()
