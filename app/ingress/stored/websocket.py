"""Responses over a WebSocket. Each `response.create` is a request of its own, with the same key
check, quotas and log line as over HTTP, and its events go out one to a message."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec.json import decode, encode
from starlette.types import Message, Receive, Scope, Send

from app.api.registry import APIS
from app.api.writer import ReplyWriter
from app.ingress.access.capacity import Capacity
from app.ingress.access.keys import Key
from app.ingress.http.endpoint import Endpoint, Serve
from app.ingress.http.exchange import Exchange, inner_exchange
from app.ingress.pipeline import parsed_size
from app.ingress.stored import events, items
from app.ingress.stored.common import raw_fields
from app.ingress.stored.responses import Responses
from app.ingress.stored.turn import Remembered
from app.protocol.errors import ApiError, invalid

MAX_SOCKETS, MAX_SOCKETS_PER_KEY = 1_000, 500
MAX_WAITING_MESSAGES = 8
IDLE_S = 600.0
LIFE_S = 3_000.0  # then it closes between two responses, so that a replica can drain
_PATH = APIS["responses"].path


class _Inbox:
    """What a socket keeps between its requests, under the Ingress's budget."""

    def __init__(self, hold: Callable[[int], None]) -> None:
        self.remembered, self._hold = Remembered(), hold
        self._messages: asyncio.Queue[bytes] = asyncio.Queue()
        self._bytes = 0

    def put(self, message: bytes) -> bool:
        self._messages.put_nowait(message)
        self._bytes += len(message)
        return self._messages.qsize() <= MAX_WAITING_MESSAGES and self.fits()

    async def get(self) -> bytes:
        message = await self._messages.get()
        self._bytes -= len(message)
        return message

    def fits(self) -> bool:
        try:
            self._hold(self._bytes + sum(map(len, self.remembered.history)))
        except ApiError:
            return False
        return True


class WebSockets:
    def __init__(
        self,
        identify: Callable[[Exchange], Key],
        origins: list[str],
        capacity: Capacity,
        responses: Responses,
        serve: Serve,
    ) -> None:
        self._identify, self._origins, self._capacity = identify, origins, capacity
        self._responses, self._serve = responses, serve
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        if (name := self._caller(scope)) is None:
            return await send({"type": "websocket.close", "code": 1008})  # an HTTP 403
        self._open[name] += 1
        try:
            await send({"type": "websocket.accept"})
            with self._capacity.kept.account(name) as hold:
                await self._converse(scope, receive, send, _Inbox(hold))
        finally:
            self._open[name] -= 1

    def _caller(self, scope: Scope) -> str | None:
        """The name of the key, if this socket may open."""
        headers = dict(scope["headers"])
        # A browser lets any page open a WebSocket, and leaves this check to the server.
        origin = headers.get(b"origin", b"").decode("latin-1").lower()
        is_foreign = origin and not {origin, "*"}.intersection(self._origins)
        if is_foreign or scope["path"].removeprefix(scope.get("root_path", "")) != _PATH:
            return None
        try:
            name = self._identify(inner_exchange(_PATH, socket=scope)).name
        except ApiError:
            return None
        has_room = self._open.total() < MAX_SOCKETS and self._open[name] < MAX_SOCKETS_PER_KEY
        return name if has_room else None

    async def _converse(self, scope: Scope, receive: Receive, send: Send, inbox: _Inbox) -> None:
        reading = asyncio.create_task(_read(receive, inbox))
        answering = asyncio.create_task(self._answer_all(scope, inbox, send))
        try:
            await asyncio.wait([reading, answering], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            answering.cancel()
        if answering.done() or not reading.result():
            await send({"type": "websocket.close", "code": 1000 if answering.done() else 1008})

    async def _answer_all(self, scope: Scope, inbox: _Inbox, send: Send) -> None:
        loop, remembered = asyncio.get_running_loop(), inbox.remembered
        route = Endpoint(
            ("POST",), partial(self._responses.create, remembered=remembered), "responses"
        )
        closes_at = loop.time() + LIFE_S
        with contextlib.suppress(TimeoutError):
            while loop.time() < closes_at and inbox.fits():
                message = await asyncio.wait_for(inbox.get(), IDLE_S)
                reply, last_id = _Reply(send), remembered.id
                try:
                    body = await _request_body(message)
                except ApiError as error:
                    await reply.fail(error.status, encode(ReplyWriter.error_body(error)))
                    continue
                await self._serve(inner_exchange(_PATH, body, scope, reply.on_message), route)
                if remembered.id == last_id:  # it failed or was stored, and is the last one now
                    remembered.id, remembered.history = "", []
                if not reply.has_ended:  # the client stopped reading
                    return


async def _read(receive: Receive, inbox: _Inbox) -> bool:
    """Returns True when the client has left, and False if it sends too much ahead."""
    while (message := await receive())["type"] == "websocket.receive":
        if not inbox.put(message.get("bytes") or (message.get("text") or "").encode()):
            return False
    return True


async def _request_body(message: bytes) -> bytes:
    await parsed_size(message)  # refuses too many values before they are parsed
    fields = raw_fields(message)
    if items.value_of(fields, "type") != "response.create":
        raise invalid("type", "must be response.create")
    del fields["type"]
    return encode(fields | {"stream": True})


class _Reply:
    """Takes the ASGI messages of an HTTP response."""

    def __init__(self, send: Send) -> None:
        self._send, self._status = send, 200
        self._headers: dict[str, str] = {}
        self.has_ended = False

    async def on_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._headers = {
                name.decode(): value.decode("latin-1") for name, value in message["headers"]
            }
            return
        if self._status != 200:
            await self.fail(self._status, message["body"])
        for event in events.split(message["body"]):
            # `response.failed` follows, and a client takes only one event as a response's end.
            if not event.startswith(b"event: error\n"):
                await self._text(events.payload(event))
        self.has_ended = not message.get("more_body")

    async def fail(self, status: int, body: bytes) -> None:
        error = decode(body)["error"]
        error["code"] = error["code"] or error["type"]
        headers = {n: v for n, v in self._headers.items() if n in ("retry-after", "x-request-id")}
        await self._text(
            encode({"type": "error", "status": status, "headers": headers, "error": error})
        )

    async def _text(self, data: bytes) -> None:
        await self._send({"type": "websocket.send", "text": data.decode()})
