"""A completions request with a list of prompts, as one request for each, and their replies as one.

Each prompt then has its own Engine, cache and failover.
"""

from collections.abc import Iterator

from msgspec import DecodeError, Raw, Struct, ValidationError
from msgspec.json import Decoder, decode, encode

from app.protocol.conversation import Json
from app.protocol.errors import invalid

MAX_PROMPTS = 256
MAX_SHARED_BYTES = 256 << 10  # of the other fields, which are read again for each prompt
_DATA, _DONE = b"data: ", b"data: [DONE]\n\n"


class _Prompts(Struct):
    prompt: Raw = Raw(b"null")


_PROMPTS = Decoder(_Prompts)


def prompts_in(body: bytes) -> list[Raw]:
    """Empty unless there are several. The Renderer explains what is wrong with a body."""
    try:
        prompt = bytes(_PROMPTS.decode(body).prompt)
        if not (prompt.startswith(b"[") and prompt[1:64].lstrip()[:1] in (b'"', b"[")):
            return []
        prompts = decode(prompt, type=list[Raw])
    except (DecodeError, ValidationError, RecursionError):
        return []
    if len(prompts) > MAX_PROMPTS:
        raise invalid("prompt", f"a request holds at most {MAX_PROMPTS} prompts")
    if len(prompts) > 1 and len(body) - len(prompt) > MAX_SHARED_BYTES:
        raise invalid(
            "body", f"beside a list of prompts, at most {MAX_SHARED_BYTES} bytes are read"
        )
    return prompts if len(prompts) > 1 else []


def single_requests(body: bytes, prompts: list[Raw]) -> Iterator[bytes]:
    fields = decode(body, type=dict[str, Raw])
    return (encode(fields | {"prompt": prompt}) for prompt in prompts)


class MergedReply:
    """As in OpenAI's API, prompt number `p` has the `n` choices from index `p * n`."""

    def __init__(self, request_id: str, n: int) -> None:
        self._id, self._n = f"cmpl-{request_id}", n
        self._head: Json = {}
        self._choices: list[Json] = []
        self._usage: Json = {}

    def add_whole(self, number: int, reply: bytes) -> None:
        self._choices += self._take(number, reply)

    def whole(self) -> bytes:
        choices = sorted(self._choices, key=lambda choice: choice["index"])
        return encode(self._head | {"choices": choices, "usage": self._usage})

    def events(self, number: int, events: bytes) -> bytes:
        """Whole events of one prompt's stream, without its usage and its end."""
        passed = b""
        for event in events.split(b"\n\n")[:-1]:
            if not event.startswith(_DATA):
                passed += event + b"\n\n"
            elif event != _DONE.strip() and (choices := self._take(number, event[len(_DATA) :])):
                passed += self._event(choices=choices)
        return passed

    def last_events(self) -> bytes:
        return (self._event(choices=[], usage=self._usage) if self._usage else b"") + _DONE

    def _take(self, number: int, document: bytes) -> list[Json]:
        fields = decode(document)
        self._head = self._head or {k: fields[k] for k in ("object", "created", "model")}
        self._head["id"] = self._id
        self._usage = _sum(self._usage, fields.get("usage", {}))
        return [c | {"index": number * self._n + c["index"]} for c in fields["choices"]]

    def _event(self, **fields: object) -> bytes:
        return _DATA + encode(self._head | fields) + b"\n\n"


def _sum(total: Json, usage: Json) -> Json:
    return total | {
        key: _sum(total.get(key, {}), value)
        if isinstance(value, dict)
        else total.get(key, 0) + value
        for key, value in usage.items()
    }
