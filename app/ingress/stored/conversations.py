"""The handlers of /v1/conversations and the routes below it."""

import time
from collections.abc import Callable

from msgspec.json import decode, encode
from pydantic import Field

from app.api.body import RequestModel, parse_json, read_json, validate
from app.api.responses.items import read_item
from app.config.limits import Limits
from app.ingress.pipeline import Pipeline
from app.ingress.stored import items
from app.ingress.stored.common import (
    CONVERSATION,
    ITEM,
    existing,
    listing,
    needed,
    new_id,
    not_found,
    page,
    query_of,
    raw_fields,
)
from app.ingress.telemetry.record import RequestRecord
from app.protocol.adaptations import Adaptations
from app.protocol.conversation import Json
from app.protocol.errors import invalid
from app.store.records import Record, Records
from app.store.store import Store

MAX_ITEMS = 100  # in one request


class _Metadata(RequestModel):
    metadata: dict[str, str] | None = Field(None, max_length=16)


class Conversations:
    def __init__(self, limits: Limits, store: Store | None, pipeline: Pipeline) -> None:
        self._limits, self._optional_store, self._pipeline = limits, store, pipeline

    @property
    def _store(self) -> Store:
        return needed(self._optional_store, status=404)

    async def create(self, request: RequestRecord) -> bytes:
        def create(own: Records, body: bytes) -> bytes:
            record = Record(CONVERSATION, new_id("conv_"), {"created_at": int(time.time())})
            own.add(record, [_metadata(body)])
            self._add(own, record, body)
            return _describe(own, record)

        return await self._write(request, create)

    async def retrieve(self, request: RequestRecord, id: str) -> bytes:
        return await self._store.read(
            request.key.owner, lambda own: _describe(own, existing(own, CONVERSATION, id))
        )

    async def update(self, request: RequestRecord, id: str) -> bytes:
        def update(own: Records, body: bytes) -> bytes:
            own.update(record := existing(own, CONVERSATION, id), [_metadata(body)])
            return _describe(own, record)

        return await self._write(request, update)

    async def delete(self, request: RequestRecord, id: str) -> bytes:
        await self._store.write(
            request.key.owner, lambda own: own.delete(existing(own, CONVERSATION, id))
        )
        return encode({"id": id, "object": "conversation.deleted", "deleted": True})

    async def add_items(self, request: RequestRecord, id: str) -> bytes:
        def add(own: Records, body: bytes) -> bytes:
            own.update(record := existing(own, CONVERSATION, id))
            if not (added := self._add(own, record, body)):
                raise invalid("items", "must be a list of at least one item")
            return encode(listing(added))

        return await self._write(request, add)

    async def list_items(self, request: RequestRecord, id: str) -> bytes:
        def read(own: Records) -> Json:
            existing(own, CONVERSATION, id)
            entries = [(item.id, item.digests[0]) for item in own.children(ITEM, id)]
            return page(
                entries, query_of(request), lambda e: items.describe_all(own, e, self._limits)
            )

        return encode(await self._store.read(request.key.owner, read))

    async def retrieve_item(self, request: RequestRecord, id: str, item_id: str) -> bytes:
        def read(own: Records) -> Json:
            return items.describe(item_id, *own.load(_item(own, id, item_id).digests))

        return encode(await self._store.read(request.key.owner, read))

    async def delete_item(self, request: RequestRecord, id: str, item_id: str) -> bytes:
        def delete(own: Records) -> bytes:
            own.delete(_item(own, id, item_id))
            return _describe(own, existing(own, CONVERSATION, id))

        return await self._store.write(request.key.owner, delete)

    async def _write(
        self, request: RequestRecord, work: Callable[[Records, bytes], bytes]
    ) -> bytes:
        """Runs `work` on the request's body, if the result leaves the key within its limit."""

        def within_limit(own: Records) -> bytes:
            result = work(own, submission.body or b"{}")
            own.check_room()
            return result

        store = self._store
        async with self._pipeline.admit(request) as submission:
            return await store.write(request.key.owner, within_limit)

    def _add(self, own: Records, conversation: Record, body: bytes) -> list[Json]:
        new = items.split(raw_fields(body).get("items"), "items", self._limits)
        if len(new) > MAX_ITEMS:
            raise invalid("items", f"at most {MAX_ITEMS} can be added at a time")
        new = items.resolve(own, new, items.references(new), "items", self._limits)
        added = []
        for place, item in enumerate(new):
            # An item that cannot be read would fail every later turn.
            read_item(parse_json(item), f"items[{place}]", Adaptations(False))
            own.add(record := Record(ITEM, new_id("item_"), parent=conversation.id), [item])
            added.append(items.describe(record.id, item))
        return added


def _metadata(body: bytes) -> bytes:
    return encode(validate(_Metadata, read_json(body)).metadata or {})


def _describe(own: Records, record: Record) -> bytes:
    metadata = decode(*own.load(record.digests))
    return encode(
        {"id": record.id, "object": "conversation", **record.fields, "metadata": metadata}
    )


def _item(own: Records, conversation_id: str, id: str) -> Record:
    existing(own, CONVERSATION, conversation_id)
    if item := own.get(ITEM, id, parent=conversation_id):
        return item
    raise not_found(ITEM, id)
