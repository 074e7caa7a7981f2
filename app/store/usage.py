"""Reading and writing the usage table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from app.store.tables import usage

DIMENSIONS = {"day": usage.c.day, "key": usage.c.key_name, "model": usage.c.model}
_KEY = [column.name for column in usage.primary_key]
COUNTS = [column.name for column in usage.c if not column.primary_key]


class Bucket(NamedTuple):
    day: date
    key_name: str
    model: str


def add(connection: sa.Connection, batch: Mapping[Bucket, Counter[str]]) -> None:
    """Rows are written in order, so that two replicas cannot deadlock."""
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(usage)
    sums = {name: usage.c[name] + insert.excluded[name] for name in COUNTS}
    rows = [
        dict(zip(_KEY, bucket, strict=True)) | {name: batch[bucket][name] for name in COUNTS}
        for bucket in sorted(batch)
    ]
    connection.execute(insert.on_conflict_do_update(index_elements=_KEY, set_=sums), rows)


def totals(
    connection: sa.Connection, first: date, last: date, key: str | None, by: Sequence[str]
) -> list[dict[str, Any]]:
    groups = [DIMENSIONS[name].label(name) for name in by]
    query = sa.select(*groups, *(_sum(usage.c[name]).label(name) for name in COUNTS))
    query = query.where(*_within(first, last, key)).group_by(*groups).order_by(*groups)
    names = [*by, *COUNTS]
    return [dict(zip(names, row, strict=True)) for row in connection.execute(query)]


def charged_since(connection: sa.Connection, first: date) -> dict[str, int]:
    """By key: the tokens that count against a budget."""
    tokens = usage.c.prompt_tokens - usage.c.cached_tokens + usage.c.completion_tokens
    query = sa.select(usage.c.key_name, _sum(tokens)).where(usage.c.day >= first)
    return dict(connection.execute(query.group_by(usage.c.key_name)).all())


def delete(connection: sa.Connection, first: date, last: date, key: str | None) -> int:
    return connection.execute(usage.delete().where(*_within(first, last, key))).rowcount


def _sum(column: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    return sa.cast(sa.func.sum(column), sa.BigInteger)


def _within(first: date, last: date, key: str | None) -> list[sa.ColumnElement[bool]]:
    return [usage.c.day.between(first, last), *([] if key is None else [usage.c.key_name == key])]
