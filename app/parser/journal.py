"""The Engine's events for one request. Fed the same events, another Parser reaches the same state.

The Ingress keeps them as plain bytes: its garbage collector would pause streams to walk objects.
"""

import msgspec

from app.protocol.stream import JournalEvent
from app.transport.framing import frame, take_frames

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(JournalEvent).decode


def entry(event: JournalEvent) -> bytes:
    return frame(_encode(event))


def events(journal: bytes) -> list[JournalEvent]:
    return [_decode(payload) for payload in take_frames(bytearray(journal))]
