"""The TCP connection that carries all the token streams between two replicas."""

import asyncio
import time
from typing import Generic, TypeVar, cast

import msgspec

from app.protocol.stream import Item
from app.transport.framing import frame, take_frames

Received = TypeVar("Received", bound=Item)

SECRET_BYTES = 32
HEARTBEAT_S = 3.0
SILENCE_S = 30.0  # a node that vanishes resets no connection, so silence counts as a loss
MAX_UNSENT_BYTES = 256 << 20

_encode = msgspec.msgpack.Encoder().encode


class Connection(asyncio.Protocol, Generic[Received]):
    """Sends and receives batches of items. Each end subclasses it."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[list[Received]]) -> None:
        self._decode = decoder.decode
        self._unread = bytearray()
        self._batch: list[Item] = []
        self.last_heard = time.monotonic()

    def item_received(self, item: Received) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        self._unread += data
        for payload in take_frames(self._unread):
            for item in self._decode(payload):
                self.item_received(item)

    def send(self, item: Item) -> None:
        """Everything sent in one iteration of the event loop goes in one frame, so the other end
        receives all of it or none."""
        if not self._batch:
            asyncio.get_running_loop().call_soon(self.flush)
        self._batch.append(item)

    def flush(self) -> None:
        payload, self._batch = _encode(self._batch), []
        if not self.transport.is_closing():
            self.transport.write(frame(payload))
            if self.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.transport.abort()
