"""The keys of `args` for the replay worker."""

from pydantic import Field

from app.config.model import StrictModel


class ReplaySettings(StrictModel):
    replay_step_ms: float = Field(20, ge=0)
    replay_hardware: str | None = None
    replay_speed: float = Field(1, gt=0)
