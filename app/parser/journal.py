"""The Engine's events for one request. Fed the same events, another Parser reaches the same state.

The Ingress keeps them as plain bytes: its garbage collector would pause streams to walk objects.
"""

import msgspec

from app.protocol.stream import EngineEvent
from app.transport.framing import frame, take_frames

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(EngineEvent).decode


def entry(event: EngineEvent) -> bytes:
    return frame(_encode(event))


def events(journal: bytes) -> list[EngineEvent]:
    return [_decode(payload) for payload in take_frames(bytearray(journal))]
