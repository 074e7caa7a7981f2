"""One owner's records, within one transaction."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, TypeVar

import sqlalchemy as sa
from msgspec.json import decode, encode

from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.store.tables import contents, owners, records

T = TypeVar("T")
Digest = bytes  # 16 bytes of a content's hash, then 4 of its length
ROW_BYTES = 200  # charged for each row, so that empty ones are not free
_DIGEST_BYTES = 20
_BATCH = 5_000  # both databases limit a statement's parameters
_ID = re.compile(r"[\w-]{1,128}", re.ASCII)
_LOCK_OWNER = sa.text(
    "INSERT INTO owners (owner, bytes) VALUES (:owner, 0)"
    " ON CONFLICT (owner) DO UPDATE SET bytes = owners.bytes"
)


@dataclass
class Record:
    kind: str
    id: str
    fields: Json = field(default_factory=dict)  # small; whatever may be large is content
    digests: list[Digest] = field(default_factory=list)  # its content, in order
    parent: str = ""  # the id of the record with which it expires and is deleted
    previous: str = ""  # the id of the record that it continues
    expires_at: float | None = None  # if that is before the store's own limit
    due_at: float | None = None  # when unfinished work on it may be taken over
    written_at: float | None = None  # None if it has a parent
    number: int = 0  # ascends in the order of writing


def digest_of(data: bytes) -> Digest:
    return sha256(data).digest()[:16] + len(data).to_bytes(4)


def size_of(digests: Iterable[Digest]) -> int:
    return sum(int.from_bytes(digest[16:]) for digest in digests)


def is_expired(now: float, life_s: float) -> sa.ColumnElement[bool]:
    return (records.c.written_at <= now - life_s) | (records.c.expires_at <= now)


class Records:
    """Nothing here reaches another owner's rows, and expired records are not found."""

    def __init__(
        self, connection: sa.Connection, owner: str, now: float, life_s: float, max_bytes: int
    ) -> None:
        self.now = now
        self._execute, self._owner = connection.execute, owner
        self._life_s, self._max_bytes = life_s, max_bytes
        self._own = records.c.owner == owner
        self._live = self._own & is_expired(now, life_s).is_not(True)

    def lock(self) -> None:
        """Comes before any change."""
        self._execute(_LOCK_OWNER, {"owner": self._owner})

    def used_bytes(self) -> int:
        query = sa.select(owners.c.bytes).where(owners.c.owner == self._owner)
        return self._execute(query).scalar() or 0

    def check_room(self) -> None:
        """Raised after a change, the error undoes it."""
        if self.used_bytes() > self._max_bytes:
            message = (
                f"This key's stored content is over the limit of {self._max_bytes} bytes "
                "(store_bytes_per_key). Delete some, or send `store: false`."
            )
            raise ApiError(400, message, code=ErrorCode.LIMIT_EXCEEDED)

    def get(self, kind: str, id: str, parent: str = "") -> Record | None:
        return next((r for r in self.find(kind, [id]) if r.parent == parent), None)

    def find(self, kind: str, ids: Iterable[str]) -> list[Record]:
        """Under any parent. The caller checks that the parent has not expired."""
        return [
            record
            for batch in _batches({id for id in ids if _ID.fullmatch(id)})
            for record in self._select(self._live, records.c.id.in_(batch))
            if record.kind == kind
        ]

    def chain(self, id: str) -> list[Record]:
        """The record and those before it, oldest first, as far back as none is missing."""
        if not _ID.fullmatch(id):
            return []
        last = sa.select(records).where(self._live, records.c.id == id).cte(recursive=True)
        earlier = sa.select(records).where(self._live, records.c.id == last.c.previous)
        rows = self._execute(sa.select(last.union_all(earlier)))
        by_id = {record.id: record for record in map(_record, rows)}
        chain = []
        while record := by_id.get(id):
            chain.append(record)
            id = record.previous
        return chain[::-1]

    def children(
        self, kind: str, parent: str = "", *, after: int = 0, limit: int | None = None
    ) -> list[Record]:
        """Oldest first. `after` is a record's number."""
        c = records.c
        return self._select(
            self._live, c.parent == parent, c.kind == kind, c.number > after, limit=limit
        )

    def expired(self, limit: int) -> list[Record]:
        return self._select(self._own, is_expired(self.now, self._life_s), limit=limit)

    def load(self, digests: Sequence[Digest]) -> list[bytes]:
        found: dict[Digest, bytes] = {}
        for batch in _batches(set(digests)):
            query = sa.select(contents.c.digest, contents.c.data).where(self._among(batch))
            found.update(self._execute(query).all())
        if not found.keys() >= set(digests):
            raise ApiError(404, "It was deleted while it was being read.")
        return [found[digest] for digest in digests]

    def add(self, record: Record, content: Sequence[bytes] = ()) -> None:
        record.digests = list(map(digest_of, content))
        self._hold(dict(zip(record.digests, content, strict=True)))
        row = self._row(record)
        self._execute(records.insert(), row)
        self._charge(_row_bytes(record))

    def update(self, record: Record, content: Sequence[bytes] | None = None) -> None:
        """Writes a changed record, whose life starts again. Without `content`, that stays."""
        (before,) = self._select(self._own, records.c.number == record.number)
        if content is not None:
            record.digests = list(map(digest_of, content))
            self._hold(dict(zip(record.digests, content, strict=True)))
            self._release(Counter(set(before.digests)))
        self._execute(records.update().where(records.c.number == record.number), self._row(record))
        self._charge(_row_bytes(record) - _row_bytes(before))

    def delete(self, record: Record) -> None:
        """With its children, and the content that nothing else has."""
        doomed = [record]
        if not record.parent:
            doomed += self._select(self._own, records.c.parent == record.id)
        for batch in _batches([r.number for r in doomed]):
            self._execute(records.delete().where(records.c.number.in_(batch)))
        self._release(Counter(digest for r in doomed for digest in set(r.digests)))
        self._charge(-sum(map(_row_bytes, doomed)))

    def _select(self, *where: sa.ColumnElement[bool], limit: int | None = None) -> list[Record]:
        query = sa.select(records).where(*where).order_by(records.c.number).limit(limit)
        return list(map(_record, self._execute(query)))

    def _row(self, record: Record) -> dict[str, object]:
        record.written_at = None if record.parent else self.now
        row = vars(record) | {"fields": encode(record.fields), "digests": b"".join(record.digests)}
        del row["number"]
        return row | {"owner": self._owner}

    def _hold(self, content: dict[Digest, bytes]) -> None:
        for batch in _batches(list(content)):
            more = (
                contents.update().where(self._among(batch)).values(holders=contents.c.holders + 1)
            )
            for digest in self._execute(more.returning(contents.c.digest)).scalars().all():
                del content[digest]
        if content:
            own = {"owner": self._owner, "holders": 1}
            rows = [own | {"digest": digest, "data": data} for digest, data in content.items()]
            self._execute(contents.insert(), rows)
            self._charge(_content_bytes(content))

    def _release(self, counts: Counter[Digest]) -> None:
        by_count = defaultdict(list)
        for digest, count in counts.items():
            by_count[count].append(digest)
        for count, digests in by_count.items():
            for batch in _batches(digests):
                last = contents.delete().where(self._among(batch), contents.c.holders <= count)
                freed = self._execute(last.returning(contents.c.digest)).scalars().all()
                self._charge(-_content_bytes(freed))
                fewer = contents.update().values(holders=contents.c.holders - count)
                self._execute(fewer.where(self._among(batch)))

    def _among(self, digests: list[Digest]) -> sa.ColumnElement[bool]:
        return (contents.c.owner == self._owner) & contents.c.digest.in_(digests)

    def _charge(self, size: int) -> None:
        if size:
            charged = owners.update().values(bytes=owners.c.bytes + size)
            self._execute(charged.where(owners.c.owner == self._owner))


def _record(row: Any) -> Record:
    number, _, kind, id, parent, previous, fields, joined, written_at, expires_at, due_at = row
    digests = [joined[i : i + _DIGEST_BYTES] for i in range(0, len(joined), _DIGEST_BYTES)]
    return Record(
        kind, id, decode(fields), digests, parent, previous, expires_at, due_at, written_at, number
    )


def _row_bytes(record: Record) -> int:
    return ROW_BYTES + len(encode(record.fields)) + _DIGEST_BYTES * len(record.digests)


def _content_bytes(digests: Collection[Digest]) -> int:
    return ROW_BYTES * len(digests) + size_of(digests)


def _batches(values: Collection[T]) -> Iterator[list[T]]:
    listed = list(values)
    return (listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH))
