"""The keys of `args` that only the Ingress reads."""

from pydantic import Field

from app.config.model import StrictModel


class IngressSettings(StrictModel):
    share_cache_between_keys: bool = False
    slow_client_timeout_s: float = Field(60, gt=0)
