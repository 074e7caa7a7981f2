"""The caller's end of the token streams: a port to which its callees connect."""

import asyncio
import contextlib
import hmac
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Generic

import msgspec

from app.protocol.stream import Address, Failed, Interrupted, Item, Outcome
from app.transport.connection import SECRET_BYTES, SILENCE_S, Connection, Received

_CHECK_PERIOD_S = 1.0


class Stream(Generic[Received]):
    """The items of one handle call."""

    def __init__(self, address: Address, on_item: "OnItem[Received]") -> None:
        self.address = address
        self.connection: _Inbound[Received] | None = None  # known from the first item
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.ended_by_callee = False
        self._on_item = on_item

    def send(self, item: Item) -> None:
        if self.connection:
            self.connection.send(item)

    def end(self, outcome: Outcome) -> None:
        if not self.ended.done():
            self.ended_by_callee |= outcome is Outcome.DONE
            self.ended.set_result(outcome)

    def fail(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)

    def receive(self, connection: "_Inbound[Received]", item: Received) -> None:
        if self.ended.done():
            return
        if self.connection is not connection:
            if self.connection:  # Serve has resent the call, whose arguments are now out of date
                return self.end(Outcome.LOST)
            self.connection = connection
            self.answered.set_result(None)
        if isinstance(item, Interrupted):
            self.ended_by_callee = True
            self.end(item.outcome)
        elif isinstance(item, Failed):
            self.ended_by_callee = True
            self.fail(item.failure.error())
        else:
            try:
                self._on_item(item, self)
            except Exception as error:  # it ends this stream, and no other on the connection
                self.fail(error)


OnItem = Callable[[Received, Stream[Received]], None]


class Inbox(Generic[Received]):
    """The port accepts nothing without a random secret, which travels only inside handle calls."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[list[Received]]) -> None:
        self.decoder = decoder
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.streams: dict[int, Stream[Received]] = {}
        self._numbers = itertools.count()

    async def listen(self, host: str) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Inbound(self), host, 0)
        self._host, self._port = host, self._server.sockets[0].getsockname()[1]
        self._watcher = asyncio.create_task(self._watch())

    @contextlib.contextmanager
    def open(self, on_item: OnItem[Received]) -> Iterator[Stream[Received]]:
        number = next(self._numbers)
        stream = Stream(Address(self._host, self._port, self.secret, number), on_item)
        self.streams[number] = stream
        try:
            yield stream
        finally:
            del self.streams[number]

    async def _watch(self) -> None:
        """A loop over the streams here would keep the last one, and its prompt, while it sleeps."""
        while True:
            await asyncio.sleep(_CHECK_PERIOD_S)
            self._end_silent_streams()

    def _end_silent_streams(self) -> None:
        oldest_allowed = time.monotonic() - SILENCE_S
        for stream in self.streams.values():
            if stream.connection and stream.connection.last_heard < oldest_allowed:
                stream.end(Outcome.LOST)


class _Inbound(Connection[Received]):
    def __init__(self, inbox: Inbox[Received]) -> None:
        super().__init__(inbox.decoder)
        self._inbox = inbox
        self._greeting = b""
        self._authenticated = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._greeting_timer = asyncio.get_running_loop().call_later(SILENCE_S, transport.close)

    def data_received(self, data: bytes) -> None:
        if not self._authenticated:
            self._greeting += data
            if len(self._greeting) < SECRET_BYTES:
                return
            if not hmac.compare_digest(self._greeting[:SECRET_BYTES], self._inbox.secret):
                return self.transport.abort()
            self._authenticated = True
            self._greeting_timer.cancel()
            data = self._greeting[SECRET_BYTES:]
        super().data_received(data)

    def item_received(self, item: Received) -> None:
        if stream := self._inbox.streams.get(item.stream):
            stream.receive(self, item)

    def connection_lost(self, error: Exception | None) -> None:
        for stream in self._inbox.streams.values():
            if stream.connection is self:
                stream.end(Outcome.LOST)
