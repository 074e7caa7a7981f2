"""The keys of `args` for routing and failover, which the Ingress and the Parser read."""

from pydantic import Field

from app.config.model import StrictModel


class TransportSettings(StrictModel):
    cache_affinity: bool = True
    resume_wait_s: float = Field(1_200, ge=0)
    admission_wait_s: float = Field(30, ge=0)
    max_resumes: int = Field(3, ge=0)
