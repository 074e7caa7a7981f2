"""What Serve and the routers ask of any replica that has an engine core."""

from typing import Any

from app.admission.fairness import FairShare
from app.config.settings import Settings
from app.config.stages import apply_live_values
from app.engine.core import EngineCore
from app.transport.outbox import Outbox
from app.transport.picker import Route


class CoreService:
    def __init__(self, settings: Settings, core: EngineCore) -> None:
        self._settings, self._core = settings, core
        self._shares = FairShare()
        self._outbox = Outbox()

    async def ready(self, route: Route) -> None:
        """Readiness probe: any reply means that the replica is up."""

    async def reconfigure(self, values: dict[str, Any]) -> None:
        """Serve calls this with the settings that can change without reloading the model."""
        apply_live_values(self._settings, values)

    def check_health(self) -> None:
        if self._core.failure:
            raise RuntimeError(self._core.failure)
