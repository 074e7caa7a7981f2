"""Responses with `background: true`, which outlive their connection and their Ingress.

The replica that runs one holds a lease on it. It saves the events with the Parser's journal, and
clients read only what has been saved. When a lease lapses, any replica resumes from that journal,
so no event is lost or repeated.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from app.api.open_stream import KEEP_ALIVE, ResponsesStream
from app.api.registry import APIS
from app.api.responses.reply import ResponsesWriter
from app.ingress.access.keys import Key, Keys
from app.ingress.http.endpoint import Endpoint, Serve
from app.ingress.http.exchange import inner_exchange
from app.ingress.pipeline import Pipeline
from app.ingress.stored import events, items
from app.ingress.stored.common import EVENTS, JOB, RESPONSE, existing, needed, new_id
from app.ingress.stored.turn import Turn, content_of, extend_conversation, response_of
from app.ingress.telemetry.record import RequestRecord
from app.protocol.errors import ApiError, ErrorCode, invalid
from app.protocol.events import Usage
from app.protocol.messages import Job
from app.store.records import Record, Records
from app.store.store import Store

SAVE_PERIOD_S = 0.5
POLL_PERIOD_S = 0.25
LEASE_S = 15.0
CLAIM_PERIOD_S = 2.0
MAX_CLAIMS = 50  # by one replica in one period
GIVE_UP_S = 86_400.0  # for so long, a response that finds the server full or down is tried again
_PAGE = 100  # pieces of a stream in one read


class _LeaseLost(Exception):
    """The response was cancelled or deleted, or another replica has it."""


@dataclass
class _Lease:
    owner: str
    id: str
    holder: str

    def renew(self, own: Records, seconds: float = LEASE_S) -> Record:
        """The response, which the caller then writes."""
        record = own.get(RESPONSE, self.id)
        if not record or record.due_at is None or record.fields["holder"] != self.holder:
            raise _LeaseLost
        record.due_at = own.now + seconds
        return record


class Background:
    def __init__(self, store: Store | None, keys: Keys, pipeline: Pipeline, serve: Serve) -> None:
        self._optional_store, self._keys = store, keys
        self._pipeline, self._serve = pipeline, serve
        self.tasks: set[asyncio.Task[None]] = set()

    @property
    def _store(self) -> Store:
        return needed(self._optional_store, status=404)

    async def start(self, key: Key, job: Job, turn: Turn) -> tuple[str, bytes]:
        """Returns the response's id and its JSON, once it is durable."""
        job = replace(job, reply=replace(job.reply, stream=True))
        lease = _Lease(key.owner, f"resp_{job.reply.id}", new_id(""))
        # The Parser repeats these events when the job's turn comes, and readers skip them then.
        opening = ResponsesWriter(job.reply, Usage()).open()

        def save(own: Records) -> bytes:
            turn.save(own, lease.id, events.response_in(events.split(opening)[0]))
            own.add(Record(JOB, JOB, parent=lease.id), [msgspec.msgpack.encode(job)])
            own.add(Record(EVENTS, EVENTS, parent=lease.id), [opening, b""])
            record = existing(own, RESPONSE, lease.id)
            record.fields |= {"status": "queued", "holder": lease.holder, "began_at": own.now}
            record.due_at = own.now + LEASE_S
            own.update(record)
            return response_of(own, record)

        response = await self._store.write(key.owner, save)
        self._spawn(lease)
        return lease.id, response

    async def cancel(self, request: RequestRecord, id: str) -> bytes:
        def cancel(own: Records) -> bytes:
            record = _in_background(own, id)
            if record.due_at is not None:
                record.fields["status"] = "cancelled"
                _end(own, record)
            return response_of(own, record)

        return await self._store.write(request.key.owner, cancel)

    async def follow(self, request: RequestRecord, id: str, after: int) -> None:
        """Writes the events whose sequence numbers are over `after`, until the response ends."""
        read_to = 0

        def read(own: Records) -> tuple[bool, list[Record], list[bytes]]:
            has_ended = _in_background(own, id).due_at is None  # before its last piece is sought
            pieces = own.children(EVENTS, id, after=read_to, limit=_PAGE)
            return has_ended, pieces, own.load([piece.digests[0] for piece in pieces])

        while True:
            has_ended, pieces, data = await self._store.read(request.key.owner, read)
            for event in events.split(b"".join(data)):
                if (number := events.number(event)) > after:
                    request.exchange.write(event)
                    after = number
            if not read_to:
                request.exchange.write(KEEP_ALIVE)  # starts the stream, if no event has
            read_to = pieces[-1].number if pieces else read_to
            if len(pieces) < _PAGE:
                if has_ended:
                    return
                await asyncio.sleep(POLL_PERIOD_S)

    async def claim_forever(self) -> None:
        while True:
            with contextlib.suppress(ApiError):  # the store has logged it
                await self.claim()
            await asyncio.sleep(CLAIM_PERIOD_S)

    async def claim(self) -> None:
        """Takes over the responses whose leases have lapsed."""
        for owner, id in await self._store.due(MAX_CLAIMS):
            lease = _Lease(owner, id, new_id(""))
            if await self._store.write(owner, partial(_take, lease)):
                self._spawn(lease)

    def _spawn(self, lease: _Lease) -> None:
        """Each attempt is a request of its own, for quotas, metrics and the log."""
        route = Endpoint(
            ("POST",), lambda request: self._attempt(request, lease), "responses", needs_key=False
        )
        exchange = inner_exchange(APIS["responses"].path)
        exchange.id = lease.id.removeprefix("resp_")
        self.tasks.add(task := asyncio.create_task(self._serve(exchange, route)))
        task.add_done_callback(self.tasks.discard)

    async def _attempt(self, request: RequestRecord, lease: _Lease) -> bytes:
        with contextlib.suppress(_LeaseLost):
            try:
                await self._run(request, lease)
            except Exception as error:
                await self._store.write(lease.owner, partial(_after_error, lease, error))
                raise
        return b""

    async def _run(self, request: RequestRecord, lease: _Lease) -> None:
        if (key := self._keys.with_owner(lease.owner)) is None:
            raise ApiError(401, "Its API key was revoked.", code=ErrorCode.INVALID_API_KEY)
        request.key = key
        async with self._pipeline.admit(request):
            job, journal = await self._store.read(lease.owner, lambda own: _progress(own, lease.id))
            unsaved, saved_to = bytearray(), len(journal)
            last = events.LastEventHeld(unsaved.extend)
            generating = asyncio.create_task(
                self._pipeline.generate(request, job, last.write, journal)
            )
            try:
                while True:
                    await asyncio.wait([generating], timeout=SAVE_PERIOD_S)
                    if generating.done() and not last.event:
                        generating.result()
                    piece, saved_to = [bytes(unsaved), bytes(journal[saved_to:])], len(journal)
                    unsaved.clear()
                    last_event = last.event
                    await self._store.write(lease.owner, partial(_save, lease, piece, last_event))
                    if last_event:
                        return await generating
            finally:
                generating.cancel()


def _in_background(own: Records, id: str) -> Record:
    record = existing(own, RESPONSE, id)
    if "holder" not in record.fields:
        raise invalid("id", "that response was not created with `background: true`")
    return record


def _take(lease: _Lease, own: Records) -> bool:
    record = own.get(RESPONSE, lease.id)
    if not record or record.due_at is None or record.due_at > own.now:
        return False
    record.fields["holder"] = lease.holder
    record.due_at = own.now + LEASE_S
    own.update(record)
    return True


def _progress(own: Records, id: str) -> tuple[Job, bytearray]:
    if not (saved := own.children(JOB, id)):
        raise _LeaseLost
    job, *journal = own.load([*saved[0].digests, *(p.digests[1] for p in own.children(EVENTS, id))])
    return msgspec.msgpack.decode(job, type=Job), bytearray().join(journal)


def _save(lease: _Lease, piece: list[bytes], last_event: bytes, own: Records) -> None:
    record = lease.renew(own)
    if last_event or any(piece):
        own.add(Record(EVENTS, EVENTS, parent=lease.id), [piece[0] + last_event, piece[1]])
        record.fields["status"] = "in_progress"
    if not last_event:
        return own.update(record)
    content = content_of(record, own.load(items.inputs_of(record)), events.response_in(last_event))
    _end(own, record, content)
    extend_conversation(own, record, content)


def _after_error(lease: _Lease, cause: Exception, own: Records) -> None:
    """Puts the response off, if a client would retry, and otherwise fails it."""
    error = cause if isinstance(cause, ApiError) else ApiError(500, "The server failed.")
    record = lease.renew(own, error.retry_after_s)
    will_pass = error.status in (429, 503) and error.code is not ErrorCode.FAILOVER_EXHAUSTED
    if will_pass and own.now < record.fields["began_at"] + GIVE_UP_S:
        return own.update(record)
    stream = ResponsesStream()
    for data in own.load([piece.digests[0] for piece in own.children(EVENTS, lease.id)]):
        stream.note_sent(data)
    own.add(Record(EVENTS, EVENTS, parent=lease.id), [stream.error_events(error), b""])
    record.fields |= {
        "status": "failed",
        "error": {"code": "server_error", "message": error.message},
    }
    _end(own, record)


def _end(own: Records, record: Record, content: list[bytes] | None = None) -> None:
    record.due_at = None
    own.update(record, content)
    for job in own.children(JOB, record.id):
        own.delete(job)
