"""The usage table, on both databases."""

import shutil
from collections import Counter
from datetime import date

import sqlalchemy as sa

from app.store import database, usage
from tests.support import DATA

MAY, JUNE = date(2026, 5, 31), date(2026, 6, 1)


def test_batches_add_up_and_are_summed_and_deleted_by_day_and_key(url):
    database.migrate(engine := database.make_engine(url))
    counts = Counter(prompt_tokens=2**40, cached_tokens=2**40 - 10, completion_tokens=5)
    batch = {usage.Bucket(day, key, "kimi"): counts for day in (MAY, JUNE) for key in ("a", "Zoë")}
    with engine.begin() as connection:
        usage.add(connection, batch)
        usage.add(connection, batch)
        rows = usage.totals(connection, MAY, JUNE, "Zoë", ["day"])
        assert [(row["day"], row["prompt_tokens"]) for row in rows] == [(MAY, 2**41), (JUNE, 2**41)]
        assert usage.charged_since(connection, JUNE) == {"a": 30, "Zoë": 30}
        assert usage.delete(connection, JUNE, JUNE, "a") == 1
        assert usage.charged_since(connection, MAY) == {"a": 30, "Zoë": 60}
    engine.dispose()


def test_the_usage_in_a_database_of_format_1_is_still_read(tmp_path):
    path = shutil.copy(DATA / "store-format-1.db", tmp_path)
    database.migrate(engine := database.make_engine(sa.URL.create("sqlite", database=path)))
    with engine.connect() as connection:
        (row,) = usage.totals(connection, date.min, date.max, None, ["key"])
    assert list(row.values()) == ["alice", 1, 2, 3, 4, 5, 6, 7]
