"""A deployment as its callers see it. `ray_compat.py` implements this over a Serve handle."""

from collections.abc import Coroutine
from typing import Any, Protocol

from app.protocol.stream import Outcome
from app.transport.picker import Route


class CallInterrupted(Exception):
    """A call got no result, through no fault of the request."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class Deployment(Protocol):
    def call(
        self, method: str, request_id: str, route: Route, *args: object
    ) -> Coroutine[None, None, Any]:
        """Calls a method of one replica, or raises `CallInterrupted`. Cancelling it cancels the
        method."""
