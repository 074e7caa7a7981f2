"""What the application needs to know to answer a path."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from app.ingress.http.exchange import Exchange
from app.ingress.telemetry.record import RequestRecord


@dataclass(frozen=True)
class Endpoint:
    methods: tuple[str, ...]
    handler: Callable[[RequestRecord], Awaitable[bytes | None]]  # JSON to send, unless it has sent
    api: str = "chat"  # whose format the request and its errors have
    needs_key: bool = True
    polled: bool = False  # by machines, so a success is not logged
    is_private: bool = False  # it tells about callers: not for a cache, nor counted as usage


Serve = Callable[[Exchange, Endpoint], Coroutine[object, object, None]]  # `Application.serve`
