"""One HTTP request and its response, over ASGI."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.json import encode
from starlette.types import Message, Receive, Scope, Send

from app.api.open_stream import KEEP_ALIVE, open_stream
from app.api.writer import ReplyWriter
from app.ingress.http.compression import decompress
from app.protocol.errors import ApiError, ErrorCode

KEEP_ALIVE_PERIOD_S = 2.0
KEEP_ALIVE_EVENT_PERIOD_S = 30.0  # an ordinary prefill is over before a client meets such an event
MAX_UNREAD_BYTES = 8 << 20
UPLOAD_STEP_BYTES = 64 << 10  # each such part of a body has its own deadline
Headers = list[tuple[bytes, bytes]]
# Codex never prints a 429's message. After 429s Claude Code backs off to six minutes, and so is
# away when its turn comes; after 503s it asks every 40 s.
_WAIT_BETTER_ON_503 = (b"codex", b"claude-cli")
_SSE = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class SizeLimit(NamedTuple):
    bytes: int
    name: str  # in `args.limits`


class SlowClient(Exception):
    """The client has stopped reading its stream, and is dropped."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.id = uuid.uuid4().hex
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.query: bytes = scope.get("query_string", b"")
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.peer: str = (scope.get("client") or [""])[0]
        self.arrived = time.monotonic()
        self.response_headers: Headers = []  # added to whichever response is sent
        self.status = 0  # until the response starts
        self._receive, self._send = receive, send
        self._unsent = bytearray()
        self._open_stream = open_stream(self.path)
        self._wake: asyncio.Future[None] | None = None  # set while `stream` has nothing to send
        self._quiet_s = 0.0  # since anything was sent
        self._eventless_s = 0.0  # since anything but a comment was sent
        self._cancel_scope: asyncio.Timeout | None = None
        self._interruption: Exception | None = None

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Inside this block, `interrupt` raises its error at whatever is being awaited."""
        try:
            async with asyncio.timeout(None) as self._cancel_scope:
                yield
        except TimeoutError as error:
            raise self._interruption or error from None
        finally:
            self._cancel_scope = None

    def interrupt(self, error: Exception) -> None:
        if self._cancel_scope is not None and self._interruption is None:
            self._interruption = error
            self._cancel_scope.reschedule(0)

    async def body(self, limit: SizeLimit, timeout_s: float, hold: Callable[[int], None]) -> bytes:
        """The whole body, decompressed. `limit` applies both before and after that. `hold` is told
        how many bytes are in memory, and raises if they are too many."""
        declared = int(self.headers.get(b"content-length", 0))
        _check_size(declared, limit)
        hold(declared)  # so that a refusal comes before the upload
        try:
            body = await self._upload(limit, timeout_s, lambda size: hold(max(size, declared)))
        except TimeoutError:
            self.response_headers.append((b"connection", b"close"))
            problem = f"body: the upload stalled for {timeout_s:g} s (upload_timeout_s)"
            raise ApiError(408, problem, "body", ErrorCode.UPLOAD_TIMEOUT) from None
        if encoding := self.headers.get(b"content-encoding"):
            body = await decompress(body, encoding, limit.bytes)
            _check_size(len(body), limit)
            hold(len(body))
        return body

    async def respond(
        self, body: bytes, status: int = 200, content_type: bytes = b"application/json"
    ) -> None:
        length = b"%d" % len(body)
        await self._start(status, [(b"content-type", content_type), (b"content-length", length)])
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: ApiError, writer: type[ReplyWriter]) -> None:
        """Sends an error response, or an error event if a stream has already started."""
        if self.status:
            event = self._open_stream.error_events(error)
            await self._send({"type": "http.response.body", "body": event})
            return
        if error.status in (429, 503):
            self.response_headers.append((b"retry-after", b"%d" % error.retry_after_s))
        needs_503 = self.headers.get(b"user-agent", b"").lower().startswith(_WAIT_BETTER_ON_503)
        status = 503 if needs_503 and error.code is ErrorCode.SERVER_FULL else error.status
        await self.respond(encode(writer.error_body(error)), status)

    def write(self, data: bytes) -> None:
        """Queues whole events for `stream` to send."""
        self._unsent += data
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)

    async def stream(self, producer: Coroutine[object, object, None]) -> None:
        """Runs `producer` and sends what it writes. Raises what it raises, after the rest."""
        producing = asyncio.create_task(producer)
        producing.add_done_callback(self._on_produced)
        try:
            while self._unsent or not producing.done():
                await (self._send_unsent() if self._unsent else self._wait_for_write())
        finally:
            producing.cancel()
        producing.result()
        await self._send({"type": "http.response.body", "body": b""})

    def tick(self, period_s: float, slow_client_timeout_s: float) -> None:
        """Keeps a quiet stream alive, and drops a client that does not read."""
        if not self.status:
            return
        self._quiet_s += period_s
        self._eventless_s += period_s
        if self._wake is None:  # a send is waiting for the client
            if self._quiet_s > slow_client_timeout_s or len(self._unsent) > MAX_UNREAD_BYTES:
                self.interrupt(SlowClient())
        elif self._eventless_s >= KEEP_ALIVE_EVENT_PERIOD_S:
            self._eventless_s = 0.0
            self.write(self._open_stream.keep_alive_event())
        elif self._quiet_s >= KEEP_ALIVE_PERIOD_S:
            self.write(KEEP_ALIVE)

    async def _upload(
        self, limit: SizeLimit, timeout_s: float, hold: Callable[[int], None]
    ) -> bytes:
        chunks, size, next_step = [], 0, UPLOAD_STEP_BYTES
        async with asyncio.timeout(timeout_s) as deadline:
            while True:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise asyncio.CancelledError
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                _check_size(size, limit)
                hold(size)
                if not message.get("more_body"):
                    return b"".join(chunks)
                if size >= next_step and not deadline.expired():
                    next_step = size + UPLOAD_STEP_BYTES
                    deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)

    def _wait_for_write(self) -> asyncio.Future[None]:
        self._wake = asyncio.get_running_loop().create_future()
        return self._wake

    def _on_produced(self, producing: asyncio.Task[None]) -> None:
        if not producing.cancelled():
            producing.exception()  # marks it as seen, in case the client has left
        self.write(b"")

    async def _send_unsent(self) -> None:
        self._wake = None
        if not self.status:
            await self._start(200, _SSE)
        data = bytes(self._unsent)
        self._unsent.clear()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._quiet_s = 0.0
        if data != KEEP_ALIVE:
            self._eventless_s = 0.0
            self._open_stream.note_sent(data)

    async def _start(self, status: int, headers: Headers) -> None:
        self.status = status
        ids = [(b"x-request-id", self.id.encode()), (b"request-id", self.id.encode())]
        headers = headers + ids + self.response_headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})


def inner_exchange(
    path: str, body: bytes = b"", socket: Scope | None = None, send: Send | None = None
) -> Exchange:
    """A POST that has no HTTP connection of its own. Its caller is that of the WebSocket."""
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return messages.pop()

    async def discard(message: Message) -> None:
        pass

    socket = socket or {"headers": []}
    headers = [(n, v) for n, v in socket["headers"] if not n.startswith(b"content-")]
    scope = {"method": "POST", "path": path, "headers": headers, "client": socket.get("client")}
    return Exchange(scope, receive, send or discard)


def _check_size(size: int, limit: SizeLimit) -> None:
    if size > limit.bytes:
        problem = f"body: over the limit of {limit.bytes} (limits.{limit.name})"
        raise ApiError(413, problem, "body", ErrorCode.LIMIT_EXCEEDED)
