"""The keys of `args` that decide how a request is read and rendered."""

from pydantic import Field

from app.config.limits import Limits
from app.config.model import StrictModel


class RendererSettings(StrictModel):
    served_model_name: str = "kimi"
    enforce_schemas: bool = True
    strict_api: bool = False
    prompt_cache_mb: int = Field(256, ge=0)
    limits: Limits = Limits()

    @property
    def model_name(self) -> str:
        """The name under which the model is listed."""
        return self.served_model_name
