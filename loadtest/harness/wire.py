"""An HTTP client that only records what arrives and when, to leave the CPU to the server."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from functools import cached_property

from app.cli.client.chat_reply import ChatReply
from app.protocol.conversation import Json

TIMEOUT_S = 600


@dataclass
class RawReply:
    sent: float = field(default_factory=time.monotonic)
    arrivals: list[tuple[float, bytes]] = field(default_factory=list)

    @property
    def status(self) -> int:
        return int(self.arrivals[0][1][9:12]) if self.arrivals else 0

    @cached_property
    def body(self) -> bytes:
        head, _, rest = b"".join(data for _, data in self.arrivals).partition(b"\r\n\r\n")
        if b"chunked" not in head.lower():
            return rest
        parts, position = [], 0
        while (end := rest.find(b"\r\n", position)) > 0 and (size := int(rest[position:end], 16)):
            parts.append(rest[end + 2 : end + 2 + size])
            position = end + 4 + size
        return b"".join(parts)

    @cached_property
    def turn(self) -> ChatReply:
        turn = ChatReply()
        if self.body.startswith(b"{"):
            turn.read(json.loads(self.body))
        for line in self.body.split(b"\n"):
            turn.read_line(line)
        return turn

    def times_from(self, text: bytes) -> list[float]:
        """The arrival times, starting with the first data that contains `text`."""
        first = next(index for index, (_, data) in enumerate(self.arrivals) if text in data)
        return [moment for moment, _ in self.arrivals[first:]]


class _Listener(asyncio.Protocol):
    def __init__(self, reply: RawReply) -> None:
        self._arrivals = reply.arrivals
        self.closed = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self._arrivals.append((time.monotonic(), data))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)


def http_request(body: Json, path: str = "/v1/chat/completions", key: str = "none") -> bytes:
    data = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {key}\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    return head.encode() + data


async def send(port: int, request: bytes, reply: RawReply | None = None) -> RawReply:
    reply = reply or RawReply()
    loop = asyncio.get_running_loop()
    transport, listener = await loop.create_connection(lambda: _Listener(reply), "127.0.0.1", port)
    try:
        transport.write(request)
        await asyncio.wait_for(listener.closed, TIMEOUT_S)
    finally:
        transport.abort()
    return reply
