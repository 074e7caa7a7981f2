"""The keys of `args` that only the Ingress reads."""

import re

from pydantic import Field, field_validator

from app.config.model import StrictModel

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", re.IGNORECASE | re.ASCII)


class IngressSettings(StrictModel):
    allow_anonymous: bool = False
    share_cache_between_keys: bool = False
    slow_client_timeout_s: float = Field(60, gt=0)
    upload_timeout_s: float = Field(30, gt=0)
    cors_origins: list[str] = []
    store: bool = True
    store_days: float = Field(30, gt=0, le=36_500)
    store_bytes_per_key: int = Field(4 << 30, gt=0)

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.removesuffix("/").lower() for origin in origins]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{origin!r} is not an origin such as https://example.com, or *")
        return origins
