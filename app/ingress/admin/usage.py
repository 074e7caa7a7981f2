"""`/admin/usage`: its query, and its answer as JSON or CSV."""

import asyncio
import csv
import io
from datetime import date
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from msgspec.json import encode
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from app.ingress.access.keys import Key, Keys
from app.ingress.access.usage import UsageMeter
from app.ingress.admin.live import visible_to
from app.ingress.telemetry.record import RequestRecord
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode, invalid
from app.store import usage
from app.store.store import Store

_FORMULA_STARTS = tuple("=+-@\t\r＝＋－＠")
Rows = list[dict[str, Any]]


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")

    first: date = Field(alias="from")
    last: date = Field(alias="to")
    key: str | None = Field(None, pattern="^[^\x00]*$")
    by: Annotated[
        list[Literal["day", "key", "model"]], BeforeValidator(lambda text: text.split(","))
    ] = ["day", "key", "model"]
    format: Literal["json", "csv"] = "json"


class UsageRoutes:
    def __init__(self, store: Store | None, keys: Keys, meter: UsageMeter) -> None:
        self._optional_store, self._keys, self._meter = store, keys, meter

    async def get(self, request: RequestRecord) -> bytes | None:
        today = self._meter.now().date()
        query = _query(request, {"from": today.replace(day=1), "to": today})
        by = list(dict.fromkeys(query.by))
        await self._meter.flush()
        rows = await self._store.run(
            lambda c: usage.totals(c, query.first, query.last, query.key, by)
        )
        if query.format == "csv":
            name = f'attachment; filename="usage-{query.first}-{query.last}.csv"'
            request.exchange.response_headers.append((b"content-disposition", name.encode()))
            table = await asyncio.to_thread(_csv, [*by, *usage.COUNTS], rows)
            await request.exchange.respond(table, content_type=b"text/csv; charset=utf-8")
            return None
        budgets = self._budgets(request.key)
        return encode({"from": query.first, "to": query.last, "rows": rows, "budgets": budgets})

    async def delete(self, request: RequestRecord) -> bytes:
        """It would also renew a budget, so no other key may."""
        if not request.key.admin:
            raise ApiError(403, "Only an admin key may delete usage.", code=ErrorCode.FORBIDDEN)
        query = _query(request, {})
        await self._meter.flush()
        rows = await self._store.run(lambda c: usage.delete(c, query.first, query.last, query.key))
        return encode({"deleted_rows": rows})

    @property
    def _store(self) -> Store:
        if self._optional_store is None:
            message = "Usage is not kept, since this server has no store. See docs/store.md."
            raise ApiError(404, message, code=ErrorCode.UNSUPPORTED)
        return self._optional_store

    def _budgets(self, caller: Key) -> list[Json]:
        return [
            {
                "key": key.name,
                "tokens_per_month": key.tokens_per_month,
                "spent": self._meter.spent(key.name),
                "renews": self._meter.renews_on(),
            }
            for key in self._keys.by_name.values()
            if key.tokens_per_month and visible_to(caller) in (None, key.name)
        ]


def _query(request: RequestRecord, defaults: dict[str, date]) -> Query:
    try:
        query = Query.model_validate(
            defaults | dict(parse_qsl(request.exchange.query.decode("latin-1")))
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid(str(problem["loc"][0]), problem["msg"]) from None
    if query.first > query.last:
        raise invalid("from", f"{query.first} is after the last day, {query.last}")
    if own := visible_to(request.key):
        if query.key not in (None, own):
            raise ApiError(
                403, "Only an admin key sees another's usage.", "key", ErrorCode.FORBIDDEN
            )
        query.key = own
    return query


def _csv(columns: list[str], rows: Rows) -> bytes:
    """The byte order mark tells Excel that it is UTF-8."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_as_text(value) for value in row.values()] for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _as_text(value: object) -> object:
    """A spreadsheet would run a name such as `=1+1`."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
