"""The items of responses and conversations. They are kept as the JSON text in which they came, so
a stored history is the same bytes as one that is sent whole, and the Renderer's cache knows it."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from app.api.body import parse_json, read_json
from app.config.limits import Limits
from app.ingress.stored.common import CONVERSATION, ITEM, RESPONSE, not_found
from app.protocol.conversation import Json
from app.protocol.errors import invalid, over_limit
from app.store.records import Digest, Record, Records, size_of

# The id of a response's item names the response, and the item's place in its input or output.
_ID = re.compile(r"([a-z]+)_([0-9a-f]{32})_(\d{1,6})", re.ASCII)
_INPUT_PREFIX = "item"


class Head(Struct):
    """The fields of an item that the store looks at. The Renderer checks all of them."""

    type: Any = None
    id: Any = None
    role: Any = None
    call_id: Any = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or not (self.type or self.role or self.id is None)

    @property
    def is_result(self) -> bool:
        return isinstance(self.type, str) and self.type.endswith("_call_output")


_HEAD, _LIST = Decoder(Head), Decoder(list[Raw])


def split(value: Raw | None, param: str, limits: Limits) -> list[bytes]:
    """Each item's JSON. A string is one message of the user's."""
    text = b"null" if value is None else bytes(value)
    if text.startswith(b"["):
        items = _LIST.decode(text)
        if len(items) > limits.messages:
            raise over_limit(param, "messages", limits.messages)
        return list(map(bytes, items))
    if text.startswith(b'"'):
        return [b'{"role":"user","content":%b}' % text]
    if text != b"null":
        raise invalid(param, "must be a string or a list of items")
    return []


def head(item: bytes) -> Head:
    try:
        return _HEAD.decode(item)
    except (ValueError, RecursionError):
        return Head()


def inputs_of(response: Record) -> list[Digest]:
    return response.digests[: response.fields["inputs"]]


def outputs_of(response: Record) -> list[Digest]:
    return response.digests[response.fields["inputs"] :][: response.fields["outputs"]]


def input_id(response: Record, index: int) -> str:
    """The id in a list of input items, where a response's output follows its own input."""
    return f"{_INPUT_PREFIX}_{response.id.removeprefix('resp_')}_{index}"


def load(own: Records, digests: Sequence[Digest], param: str, limits: Limits) -> list[bytes]:
    """A stored history has the limits of one that is sent."""
    if len(digests) > limits.messages:
        raise over_limit(param, "messages", limits.messages)
    if size_of(digests) > limits.body_bytes:
        raise over_limit(param, "body_bytes", limits.body_bytes)
    return own.load(digests)


def references(items: list[bytes]) -> dict[int, str]:
    """The ids that are referred to, by place."""
    return {i: str(h.id) for i, h in enumerate(map(head, items)) if h.is_reference}


def resolve(
    own: Records, items: list[bytes], wanted: dict[int, str], param: str, limits: Limits
) -> list[bytes]:
    """The items, with each of `references(items)` replaced by the item that it names."""
    digests = _digests_by_id(own, set(wanted.values()))
    for place, id in wanted.items():
        if id not in digests:
            raise not_found("item", id, f"{param}[{place}]")
    loaded = load(own, [digests[id] for id in wanted.values()], param, limits)
    found = dict(zip(wanted, loaded, strict=True))
    return [found.get(place, item) for place, item in enumerate(items)]


def _digests_by_id(own: Records, ids: set[str]) -> dict[str, Digest]:
    places = [match for id in ids if (match := _ID.fullmatch(id))]
    responses = {r.id: r for r in own.find(RESPONSE, (f"resp_{match[2]}" for match in places))}
    found = {}
    for match in places:
        if response := responses.get(f"resp_{match[2]}"):
            digests = outputs_of(response)
            if match[1] == _INPUT_PREFIX:
                digests = inputs_of(response) + digests
            if int(match[3]) < len(digests):
                found[match[0]] = digests[int(match[3])]
    others = own.find(ITEM, ids - found.keys())
    live = {c.id for c in own.find(CONVERSATION, (item.parent for item in others))}
    return found | {item.id: item.digests[0] for item in others if item.parent in live}


def check_results(history: list[bytes], new: int) -> None:
    """A client that continues a stored history cannot see it, so it is told of a result that
    answers no call there. `new` counts the request's own items, which are the last."""
    first = len(history) - new
    heads = list(map(head, history[first:]))
    unanswered = {
        h.call_id: i for i, h in enumerate(heads) if h.is_result and isinstance(h.call_id, str)
    }
    for item in reversed(history):
        if not unanswered:
            return
        if not (call := head(item)).is_result and isinstance(call.call_id, str):
            unanswered.pop(call.call_id, None)
    for call_id, place in unanswered.items():
        raise invalid(f"input[{place}]", f"no tool call has the call_id {call_id[:128]!r}")


def describe(id: str, item: bytes) -> Json:
    """An item in the full form that lists have."""
    fields = read_json(item)
    if "role" in fields and isinstance(text := fields.get("content"), str):
        part = {"type": "input_text", "text": text}
        if fields["role"] == "assistant":
            part = {"type": "output_text", "text": text, "annotations": []}  # type: ignore[dict-item]
        fields["content"] = [part]
    return {"status": "completed"} | fields | {"type": fields.get("type") or "message", "id": id}


def describe_all(own: Records, entries: Sequence[tuple[str, Digest]], limits: Limits) -> list[Json]:
    loaded = load(own, [digest for _, digest in entries], "limit", limits)
    return [describe(id, item) for (id, _), item in zip(entries, loaded, strict=True)]


def joined(items: Sequence[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(items))


def value_of(fields: dict[str, Raw], name: str) -> Any:
    return parse_json(encode(fields[name])) if name in fields else None
