"""Batches of tokens between two replicas.

Each request keeps one ordinary handle call open, so Serve routes, counts, cancels and drains it.
But a streamed handle item costs about a millisecond, so the data goes round the side: the callee
connects back to the caller, once for all their requests, and sends one message a step.

The caller's port takes nothing until it is given a random secret, which travels only inside
handle calls.
"""

import asyncio
import contextlib
import functools
import hmac
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, cast

import msgspec
import ray
from grpc.aio import AioRpcError
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from app.protocol.messages import Address, Piece, Step

Item = TypeVar("Item", Step, Piece)

SECRET_BYTES = 32
HEARTBEAT_S = 3.0
SILENCE_S = 30.0  # a lost node resets no connection
LAST_BATCH_S = 10.0  # how long data may trail behind its call's return
MAX_UNSENT_BYTES = 256 << 20


class Lost(Exception):
    """The replica at the other end died, or the connection to it broke."""


class NoAnswer(Exception):
    """No replica took the call in time."""


class _Stream(Generic[Item]):
    def __init__(self, on_item: Callable[[Item], None], deadline: float) -> None:
        self.on_item: Callable[[Item], None] = on_item
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.deadline = deadline  # for the first item
        self.connection: _Receiver | None = None
        self.complete = False  # the callee has sent its last item

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended.done():
            self.ended.set_exception(error) if error else self.ended.set_result(None)


class Inbox(Generic[Item]):
    """The caller's end."""

    def __init__(self, item_type: type[Item]) -> None:
        batch: Any = list[item_type]  # type: ignore[valid-type]
        self._decode = msgspec.msgpack.Decoder(batch).decode
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._numbers = itertools.count()
        self.streams: dict[int, _Stream[Item]] = {}

    async def listen(self) -> None:
        self._host = ray.util.get_node_ip_address()
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Receiver(self._secret, self._deliver), self._host, 0
        )
        self._port = self._server.sockets[0].getsockname()[1]
        self._watcher = asyncio.create_task(self._watch())

    async def follow(
        self, call: Callable[[Address], Any], on_item: Callable[[Item], None], wait_s: float
    ) -> None:
        """Makes a handle call, and passes its items on, in order, until the last."""
        number = next(self._numbers)
        stream = self.streams[number] = _Stream(on_item, time.monotonic() + wait_s)
        response = call(Address(self._host, self._port, self._secret, number))
        watcher = asyncio.create_task(_await_call(response, stream))
        try:
            await stream.ended
        except BaseException:
            if not stream.complete:
                response.cancel()
                watcher.cancel()
            raise
        finally:
            del self.streams[number]

    def _deliver(self, connection: "_Receiver", message: memoryview) -> None:
        for item in self._decode(message):
            stream = self.streams.get(item.stream)
            if stream is None or stream.ended.done():
                continue
            stream.connection, stream.complete = connection, item.end
            try:
                stream.on_item(item)
            except Exception as error:  # it ends that stream, and no other
                stream.end(error)
            if item.end:
                stream.end()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for stream in self.streams.values():
                if stream.connection is None and now > stream.deadline:
                    stream.end(NoAnswer())
                elif stream.connection and now - stream.connection.heard > SILENCE_S:
                    stream.end(Lost())


def quiet_when_lost(method: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[Any]]:
    """Returns `Lost` where the callee would raise it. Serve logs a traceback for what is raised,
    and a caller's death would give one for each of its streams."""

    @functools.wraps(method)
    async def quiet(*args: Any, **kwargs: Any) -> Lost | None:
        try:
            await method(*args, **kwargs)
        except Lost:
            return Lost()
        return None

    return quiet


async def outcome_of(response: Any) -> Any:
    """A handle call's result, with the ways in which a replica can vanish made into two."""
    try:
        result = await response
    except (RayActorError, AioRpcError):
        raise Lost from None
    except DeploymentUnavailableError:
        raise NoAnswer from None
    if isinstance(result, Lost):
        raise result
    return result


async def _await_call(response: Any, stream: _Stream[Any]) -> None:
    try:
        await outcome_of(response)
        if not stream.ended.done():
            await asyncio.wait([stream.ended], timeout=LAST_BATCH_S)
    except Exception as error:
        stream.end(error)
    finally:
        stream.end(Lost())  # does nothing if the last item came


class _Receiver(asyncio.Protocol):
    def __init__(self, secret: bytes, deliver: Callable[["_Receiver", memoryview], None]) -> None:
        self._secret, self._deliver = secret, deliver
        self._buffer = bytearray()
        self._trusted = False
        self.heard = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(SILENCE_S, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self.heard = time.monotonic()
        buffer = self._buffer
        buffer += data
        if not self._trusted:
            if len(buffer) < SECRET_BYTES:
                return
            if not hmac.compare_digest(buffer[:SECRET_BYTES], self._secret):
                self._transport.abort()
                return
            self._trusted = True
            self._timer.cancel()
            del buffer[:SECRET_BYTES]
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            self._deliver(self, memoryview(buffer[4:end]))
            del buffer[:end]


class Link(asyncio.Protocol):
    """The callee's connection to one caller."""

    _encode = msgspec.msgpack.Encoder().encode

    def __init__(self) -> None:
        self._batch: list[Step | Piece] = []
        self._calls: set[asyncio.Future[None]] = set()
        self.closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._beat()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True
        for call in self._calls:
            if not call.done():
                call.set_exception(Lost())

    def send(self, item: Step | Piece) -> None:
        """Everything sent in one turn of the event loop goes as one message."""
        if not self._batch:
            asyncio.get_running_loop().call_soon(self._flush)
        self._batch.append(item)

    async def guard(self, work: asyncio.Future[None]) -> None:
        """Waits for `work`, but raises `Lost` if the caller goes away first."""
        broken = asyncio.get_running_loop().create_future()
        work.add_done_callback(lambda _: None if broken.done() else broken.set_result(None))
        self._calls.add(broken)
        try:
            if self.closed:
                raise Lost
            await broken
            work.result()
        finally:
            self._calls.discard(broken)
            work.cancel()

    def _flush(self) -> None:
        message, self._batch = self._encode(self._batch), []
        if not self.transport.is_closing():
            self.transport.write(len(message).to_bytes(4) + message)
            if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.transport.abort()

    def _beat(self) -> None:
        if not self.closed:
            if self._calls:
                self._flush()
            asyncio.get_running_loop().call_later(HEARTBEAT_S, self._beat)


class Outbox:
    """The callee's end."""

    def __init__(self) -> None:
        self._links: dict[bytes, asyncio.Task[Link]] = {}

    async def link(self, address: Address) -> Link:
        task = self._links.get(address.secret)
        if task is None or _is_dead(task):
            self._links = {key: other for key, other in self._links.items() if not _is_dead(other)}
            task = self._links[address.secret] = asyncio.create_task(_connect(address))
        return task.result() if task.done() else await asyncio.shield(task)


def _is_dead(task: asyncio.Task[Link]) -> bool:
    return task.done() and (task.exception() is not None or task.result().closed)


async def _connect(address: Address) -> Link:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(SILENCE_S):
            loop = asyncio.get_running_loop()
            transport, link = await loop.create_connection(Link, address.host, address.port)
            transport.write(address.secret)
            return link
    raise Lost
