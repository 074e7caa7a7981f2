"""What the stored resources share: their kinds, lookups, query strings and pages."""

import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import parse_qsl

from msgspec import Raw
from msgspec.json import Decoder, encode

from app.api.body import read_json
from app.ingress.telemetry.record import RequestRecord
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode, invalid
from app.store.records import Record, Records
from app.store.store import Store

T = TypeVar("T")
# The kinds of record. These names are in the database.
RESPONSE, CONVERSATION, ITEM, FILE = "response", "conversation", "item", "file"
JOB, EVENTS = "job", "events"  # a background response's
_FIELDS = Decoder(dict[str, Raw])


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def needed(store: Store | None, param: str | None = None, status: int = 400) -> Store:
    if store is None:
        message = (
            "This server stores nothing: `store` is off, or it has several nodes and no "
            "KIMI_STORE_URL. Send the whole conversation, with its files inline."
        )
        raise ApiError(
            status, f"{param}: {message}" if param else message, param, ErrorCode.UNSUPPORTED
        )
    return store


def not_found(kind: str, id: str, param: str | None = None) -> ApiError:
    message = f"No {kind} has the id {id[:128]!r}. It may have expired, or been deleted."
    return ApiError(404, f"{param}: {message}" if param else message, param)


def existing(own: Records, kind: str, id: str, param: str | None = None) -> Record:
    if record := own.get(kind, id):
        return record
    raise not_found(kind, id, param)


def raw_fields(body: bytes) -> dict[str, Raw]:
    """An object's fields, each still as JSON text."""
    try:
        return _FIELDS.decode(body)
    except (ValueError, RecursionError):  # the lenient parser repairs it, or explains the error
        return _FIELDS.decode(encode(read_json(body)))


def query_of(request: RequestRecord) -> dict[str, str]:
    return dict(parse_qsl(request.exchange.query.decode(errors="replace")))


def whole_number(query: dict[str, str], name: str, default: int, lowest: int, highest: int) -> int:
    try:
        number = int(query.get(name, default))
    except ValueError:
        number = lowest - 1
    if not lowest <= number <= highest:
        raise invalid(name, f"must be a whole number from {lowest} to {highest}")
    return number


def page(
    entries: Sequence[tuple[str, T]],
    query: dict[str, str],
    describe: Callable[[Sequence[tuple[str, T]]], list[Json]],
    default_limit: int = 20,
    max_limit: int = 100,
) -> Json:
    """One page of a list in OpenAI's form. `entries` have their ids, and the oldest is first."""
    limit = whole_number(query, "limit", default_limit, 1, max_limit)
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise invalid("order", "must be asc or desc")
    entries = entries[::-1] if order == "desc" else entries
    if after := query.get("after"):
        ids = [id for id, _ in entries]
        if after not in ids:
            raise not_found("entry of this list", after, "after")
        entries = entries[ids.index(after) + 1 :]
    return listing(describe(entries[:limit]), has_more=len(entries) > limit)


def listing(data: list[Json], has_more: bool = False) -> Json:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }
