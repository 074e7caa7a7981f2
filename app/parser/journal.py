"""The steps that a stream has had. Fed the same steps, another Parser reaches the same state.

The Ingress keeps them as plain bytes: its garbage collector would pause streams to walk objects.
"""

from collections.abc import Iterator

import msgspec

from app.protocol.messages import Step

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[int, Step]).decode


def entry(choice: int, step: Step) -> bytes:
    data = _encode((choice, step))
    return len(data).to_bytes(4) + data


def entries(journal: bytes) -> Iterator[tuple[int, Step]]:
    start = 0
    while start < len(journal):
        end = start + 4 + int.from_bytes(journal[start : start + 4])
        yield _decode(journal[start + 4 : end])
        start = end
