"""One HTTP request and its response, over ASGI."""

import asyncio
import time
import uuid
from typing import Any

from msgspec.json import encode

from app.api.writer import Writer
from app.protocol.errors import ApiError, ErrorCode

KEEP_ALIVE_S = 2.0
MAX_UNREAD_BYTES = 8 << 20
_COMMENT = b": waiting\n\n"
_JSON = [(b"content-type", b"application/json")]
_SSE = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Sealed(dict[str, Any]):
    """A message that middleware cannot alter. Serve's would echo the caller's `x-request-id`."""

    def __setitem__(self, key: str, value: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)  # Ray's Python proxy pickles it


class Exchange:
    def __init__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        self.id = uuid.uuid4().hex
        self.method, self.path = (
            scope["method"],
            scope["path"].removeprefix(scope.get("root_path", "")),
        )
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.arrived = time.monotonic()
        self._receive, self._send = receive, send
        self._started = False
        self._unsent = bytearray()
        self._last_sent = b""
        self._wake: asyncio.Future[None] | None = None
        self._quiet_s = 0.0

    async def body(self, limit: int) -> bytes:
        declared = self.headers.get(b"content-length", b"0")
        chunks, size, more = [], 0, True
        while more and size <= limit and int(declared) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
        if more or size > limit:
            problem = f"body: over the limit of {limit} (limits.body_bytes)"
            raise ApiError(413, problem, "body", ErrorCode.LIMIT_EXCEEDED)
        return b"".join(chunks)

    async def respond(self, body: bytes, status: int = 200) -> None:
        headers = [*_JSON, (b"content-length", b"%d" % len(body))]
        await self._start(
            status, [*headers, (b"retry-after", b"1")] if status in (429, 503) else headers
        )
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: ApiError, writer: type[Writer]) -> None:
        if not self._started:
            await self.respond(encode(writer.error_body(error)), error.status)
        else:
            event = writer.error_event(error, self._last_sent)
            await self._send({"type": "http.response.body", "body": event})

    def write(self, data: bytes) -> None:
        """Queues events for `stream` to send."""
        self._unsent += data
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)

    async def stream(self, source: asyncio.Task[None]) -> None:
        """Sends what is written until `source` ends, and then raises what it raised."""
        source.add_done_callback(lambda _: self.write(b""))
        loop = asyncio.get_running_loop()
        while self._unsent or not source.done():
            if not self._unsent:
                self._wake = loop.create_future()
                await self._wake
                self._wake = None
                continue
            if not self._started:
                await self._start(200, _SSE)
            data = bytes(self._unsent)
            self._unsent.clear()
            if data != _COMMENT:
                self._last_sent = data
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._quiet_s = 0.0
        source.result()
        await self._send({"type": "http.response.body", "body": b""})

    def tick(self, period_s: float, patience_s: float) -> bool:
        """Keeps a quiet stream alive. Returns false once the client has not read for too long."""
        if self._started:
            self._quiet_s += period_s
            if self._wake is None:  # `stream` is waiting for the client
                return self._quiet_s <= patience_s and len(self._unsent) <= MAX_UNREAD_BYTES
            if self._quiet_s >= KEEP_ALIVE_S:
                self.write(_COMMENT)
        return True

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        ids = [(b"x-request-id", self.id.encode()), (b"request-id", self.id.encode())]
        await self._send(_Sealed(type="http.response.start", status=status, headers=headers + ids))
