"""The handlers of /v1/responses and the routes below it."""

from collections.abc import Callable

from msgspec.json import encode

from app.api.responses.reply import ResponsesWriter
from app.config.limits import Limits
from app.ingress.pipeline import Pipeline, parsed_size
from app.ingress.stored import compaction, events, items
from app.ingress.stored.background import Background
from app.ingress.stored.common import (
    RESPONSE,
    existing,
    needed,
    page,
    query_of,
    raw_fields,
    whole_number,
)
from app.ingress.stored.turn import Remembered, Turn, output_items, response_of
from app.ingress.telemetry.record import RequestRecord
from app.protocol.conversation import Json
from app.protocol.errors import invalid
from app.protocol.events import Finish, Usage
from app.protocol.messages import Job, Submission
from app.store.records import Digest, Records
from app.store.store import Store


class Responses:
    def __init__(
        self, limits: Limits, store: Store | None, pipeline: Pipeline, background: Background
    ) -> None:
        self._limits, self._store = limits, store
        self._pipeline, self._background = pipeline, background

    async def create(self, request: RequestRecord, remembered: Remembered | None = None) -> None:
        exchange = request.exchange
        async with self._pipeline.admit(request) as submission:
            turn = await self._resolve(request, submission, remembered)
            job = await self._pipeline.render(request, submission)
            options = job.reply.options
            options.repeated_fields = encode(
                raw_fields(options.repeated_fields) | turn.repeated_fields()
            )
            if not turn.background:
                history_bytes = turn.shrink(will_remember=remembered is not None)
                request.keep_bytes(job.generation.size + history_bytes)
                if job.reply.stream:
                    return await exchange.stream(self._stream(request, job, turn, remembered))
                return await exchange.respond(await self._whole(request, job, turn))
        is_stream = job.reply.stream
        id, response = await self._background.start(request.key, job, turn)
        del job, turn
        if is_stream:
            return await exchange.stream(self._background.follow(request, id, after=-1))
        await exchange.respond(response)

    async def count_tokens(self, request: RequestRecord) -> bytes:
        async with self._pipeline.admit(request) as submission:
            await self._resolve(request, submission, will_store=False)
            submission.count_only = True
            counted = (await self._pipeline.tokens_of(request, submission))["counted"]
        return encode({"object": "response.input_tokens", "input_tokens": counted})

    async def compact(self, request: RequestRecord) -> bytes:
        async with self._pipeline.admit(request) as submission:
            turn = await self._resolve(request, submission, will_store=False)
            submission.body = compaction.summary_request(turn)
            job = await self._pipeline.render(request, submission)
            parts: list[bytes] = []
            await self._pipeline.generate(request, job, parts.append)
        return compaction.result(turn.history, b"".join(parts))

    async def retrieve(self, request: RequestRecord, id: str) -> bytes | None:
        store, query = needed(self._store, status=404), query_of(request)
        if query.get("stream") != "true":
            return await store.read(
                request.key.owner, lambda own: response_of(own, existing(own, RESPONSE, id))
            )
        after = whole_number(query, "starting_after", -1, -1, 2**31)
        await request.exchange.stream(self._background.follow(request, id, after))
        return None

    async def delete(self, request: RequestRecord, id: str) -> bytes:
        store = needed(self._store, status=404)
        await store.write(request.key.owner, lambda own: own.delete(existing(own, RESPONSE, id)))
        return encode({"id": id, "object": "response", "deleted": True})

    async def input_items(self, request: RequestRecord, id: str) -> bytes:
        def read(own: Records) -> Json:
            existing(own, RESPONSE, id)
            entries: list[tuple[str, Digest]] = []
            for response in own.chain(id):
                digests = items.inputs_of(response)
                if response.id != id:
                    digests += items.outputs_of(response)
                entries += [(items.input_id(response, i), d) for i, d in enumerate(digests)]
            return page(
                entries, query_of(request), lambda e: items.describe_all(own, e, self._limits)
            )

        return encode(await needed(self._store, status=404).read(request.key.owner, read))

    async def _resolve(
        self,
        request: RequestRecord,
        submission: Submission,
        remembered: Remembered | None = None,
        will_store: bool = True,
    ) -> Turn:
        turn = Turn(submission.body, self._limits, self._store)
        turn.is_stored &= will_store
        if remembered and turn.background:
            raise invalid("background", "is not available over a WebSocket")
        await turn.resolve(request.key.owner, remembered)
        if turn.needs_rewriting:
            submission.body = turn.body()
            request.hold_bytes(await parsed_size(submission.body))
        return turn

    async def _whole(self, request: RequestRecord, job: Job, turn: Turn) -> bytes:
        parts: list[bytes] = []
        await self._generate(request, job, turn, parts.append)
        await self._keep(request, turn, response := b"".join(parts))
        return response

    async def _stream(
        self, request: RequestRecord, job: Job, turn: Turn, remembered: Remembered | None
    ) -> None:
        last = events.LastEventHeld(request.exchange.write)
        await self._generate(request, job, turn, last.write)
        await self._keep(request, turn, response := events.response_in(last.event))
        if remembered and not turn.is_stored:
            remembered.id = f"resp_{job.reply.id}"
            remembered.history = turn.history + output_items(raw_fields(response))
        request.exchange.write(last.event)

    async def _generate(
        self, request: RequestRecord, job: Job, turn: Turn, write: Callable[[bytes], None]
    ) -> None:
        if turn.generates:
            return await self._pipeline.generate(request, job, write)
        writer = ResponsesWriter(job.reply, Usage())
        write(writer.open() + writer.finish(0, Finish("stop")) + writer.close())

    async def _keep(self, request: RequestRecord, turn: Turn, response: bytes) -> None:
        if turn.is_stored or turn.conversation:
            id = f"resp_{request.exchange.id}"
            await needed(self._store).write(
                request.key.owner, lambda own: turn.save(own, id, response)
            )
