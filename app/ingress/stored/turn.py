"""One Responses request against the store: the history that it continues, and what it leaves."""

from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.json import encode

from app.api.body import RequestModel, validate
from app.config.limits import Limits
from app.ingress.stored import items
from app.ingress.stored.common import (
    CONVERSATION,
    ITEM,
    RESPONSE,
    existing,
    needed,
    new_id,
    raw_fields,
)
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode, invalid, over_limit
from app.store.records import Record, Records
from app.store.store import Store

FINISHED = ("completed", "incomplete")
# Large fields that every turn repeats. Each is content of its own, and so is kept once.
_REPEATED = ("tools", "instructions")


class _Conversation(RequestModel):
    id: str


class _StateFields(RequestModel):
    previous_response_id: str | None = None
    conversation: _Conversation | None = None
    background: bool | None = None
    store: bool | None = None
    generate: bool | None = None  # false only loads a history, as Codex does on a new WebSocket


@dataclass
class Remembered:
    """A WebSocket's last response, if that was not stored."""

    id: str = ""
    history: list[bytes] = field(default_factory=list)


class Turn:
    def __init__(self, body: bytes, limits: Limits, store: Store | None) -> None:
        self.fields, self._limits, self._store = raw_fields(body), limits, store
        given = {name: items.value_of(self.fields, name) for name in _StateFields.model_fields}
        if isinstance(given["conversation"], str):
            given["conversation"] = {"id": given["conversation"]}
        state = validate(_StateFields, given)
        self.previous_id = state.previous_response_id or ""
        self.conversation = state.conversation.id if state.conversation else ""
        self.background, self.generates = bool(state.background), state.generate is not False
        self.is_stored = store is not None and state.store is not False
        if self.previous_id and self.conversation:
            raise invalid("conversation", "cannot be used with previous_response_id")
        if self.background and needed(store, "background") and not self.is_stored:
            raise invalid("background", "needs `store` to be on")
        self.new = items.split(self.fields.get("input"), "input", limits)
        self._references = items.references(self.new)
        self.needs_rewriting = bool(
            self.previous_id or self.conversation or self.background or self._references
        )
        self.history: list[bytes] = []  # with the new items
        self._chain_id = ""  # `previous_id`, if that response is in the store
        self._chained = 0  # how many of those the stored previous responses hold

    async def resolve(self, owner: str, remembered: Remembered | None = None) -> None:
        """Fills `history`. It also finds out now, before any GPU time, if the reply can be kept."""
        is_remembered = remembered and self.previous_id and self.previous_id == remembered.id
        earlier = remembered.history if remembered and is_remembered else []
        self._chain_id = chain_id = "" if is_remembered else self.previous_id
        wanted = self._references
        if chain_id and self._store is None and remembered:
            raise _previous_not_found(chain_id, chain_id)

        def read(own: Records) -> list[bytes]:
            if self.is_stored or self.conversation:
                own.check_room()
            if wanted:
                self.new = items.resolve(own, self.new, wanted, "input", self._limits)
            if self.conversation:
                existing(own, CONVERSATION, self.conversation, "conversation")
                digests = [item.digests[0] for item in own.children(ITEM, self.conversation)]
                return items.load(own, digests, "conversation", self._limits)
            return self._chain(own, chain_id) if chain_id else earlier

        if self.is_stored or chain_id or self.conversation or wanted:
            param = "previous_response_id" if chain_id else "input" if wanted else "conversation"
            earlier = await needed(self._store, param).read(owner, read)
        self.history = earlier + self.new
        self._chained = len(earlier) if chain_id else 0
        if self.previous_id or self.conversation:
            items.check_results(self.history, len(self.new))
        if sum(map(len, self.history)) > self._limits.body_bytes:
            raise over_limit("input", "body_bytes", self._limits.body_bytes)

    def _chain(self, own: Records, id: str) -> list[bytes]:
        chain = own.chain(id)
        if not chain or chain[0].previous or chain[-1].kind != RESPONSE:
            raise _previous_not_found(id, chain[0].previous or id if chain else id)
        if (status := chain[-1].fields["status"]) not in FINISHED:
            raise invalid("previous_response_id", f"that response is {status}")
        digests = [d for r in chain for d in (*items.inputs_of(r), *items.outputs_of(r))]
        return items.load(own, digests, "previous_response_id", self._limits)

    def body(self, **changes: object) -> bytes:
        """The same request for a server that stores nothing."""
        state = ("previous_response_id", "conversation", "background", "generate")
        fields = {name: value for name, value in self.fields.items() if name not in state}
        return encode(fields | {"input": items.joined(self.history)} | changes)

    def shrink(self, will_remember: bool) -> int:
        """Lets go of what need not outlast the reply, which can take minutes. Returns how many
        bytes are left."""
        self.fields = {}
        if not (self.is_stored or self.conversation or will_remember):
            self.history = self.new = []
        elif self.is_stored or not will_remember:
            self.history, self._chained = self.history[self._chained :], 0
        return sum(map(len, self.history))

    def repeated_fields(self) -> Json:
        """The fields of the response that the API's reader cannot know."""
        fields = {
            "store": self.is_stored,
            "background": self.background,
            "previous_response_id": self.previous_id or None,
        }
        return fields | ({"conversation": {"id": self.conversation}} if self.conversation else {})

    def save(self, own: Records, id: str, response: bytes) -> None:
        """Keeps a response, which for a background request has only begun."""
        record = Record(RESPONSE, id, previous=self._chain_id)
        record.fields = {"new": len(self.new), "conversation": self.conversation}
        content = content_of(record, self.history[self._chained :], response)
        if self.is_stored:
            own.add(record, content)
        if not self.background:
            extend_conversation(own, record, content)


def content_of(record: Record, inputs: list[bytes], response: bytes) -> list[bytes]:
    """Splits a response into a record's content, and notes in the record how."""
    fields = raw_fields(response)
    outputs = output_items(fields)
    del fields["output"]
    repeated = [bytes(fields.pop(name, b"null")) for name in _REPEATED]
    status = items.value_of(fields, "status")
    record.fields |= {"inputs": len(inputs), "outputs": len(outputs), "status": status}
    return [*inputs, *outputs, *repeated, encode(fields)]


def output_items(response: dict[str, Raw]) -> list[bytes]:
    return items.split(response["output"], "output", Limits())


def response_of(own: Records, record: Record) -> bytes:
    """The inverse of `content_of`. A background response's state is in the record's fields."""
    *outputs, tools, instructions, rest = own.load(record.digests[record.fields["inputs"] :])
    state = {name: record.fields[name] for name in ("status", "error") if name in record.fields}
    parts = {
        "output": items.joined(outputs),
        "tools": Raw(tools),
        "instructions": Raw(instructions),
    }
    return encode(raw_fields(rest) | parts | state)


def extend_conversation(own: Records, response: Record, content: list[bytes]) -> None:
    """Adds a finished response's new items and its output, unless the conversation is gone."""
    if conversation := own.get(CONVERSATION, response.fields["conversation"]):
        inputs, new, outputs = (response.fields[name] for name in ("inputs", "new", "outputs"))
        for place, item in enumerate(content[inputs - new : inputs + outputs]):
            id = new_id("item_") if place < new else items.head(item).id
            own.add(Record(ITEM, id, parent=conversation.id), [item])
        own.update(conversation)


def _previous_not_found(id: str, missing: str) -> ApiError:
    which = "" if missing == id else ", which is earlier in that chain"
    message = (
        f"previous_response_id: no response has the id {missing[:128]!r}{which}. "
        "It may have expired, been deleted, or not been stored."
    )
    return ApiError(404, message, "previous_response_id", ErrorCode.PREVIOUS_RESPONSE_NOT_FOUND)
