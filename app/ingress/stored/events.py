"""Reading back the server-sent events that the Responses writer has made."""

import re
from collections.abc import Callable

from app.ingress.stored.common import raw_fields

# JSON has no raw newline, so no text of the model's or the caller's can match these.
_LAST_EVENT = re.compile(rb"event: response\.(?:completed|incomplete)\n")
_NUMBER = re.compile(rb'"sequence_number":(\d+)')


def split(data: bytes) -> list[bytes]:
    """Whole events, each with its blank line. Comments are left out."""
    return [event + b"\n\n" for event in data.split(b"\n\n") if event.startswith(b"event:")]


def payload(event: bytes) -> bytes:
    return event.partition(b"\ndata: ")[2].rstrip()


def number(event: bytes) -> int:
    found = _NUMBER.search(event)
    assert found
    return int(found[1])


def response_in(event: bytes) -> bytes:
    return bytes(raw_fields(payload(event))["response"])


class LastEventHeld:
    """Passes a stream on but for its last event, which must wait until the response is durable."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self.event = b""

    def write(self, data: bytes) -> None:
        if found := _LAST_EVENT.search(data):
            data, self.event = data[: found.start()], data[found.start() :]
        self._write(data)
