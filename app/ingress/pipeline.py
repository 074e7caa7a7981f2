"""A request's way through the stages: admit, render, generate, send."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from app.api.completions.batch import prompts_in, single_requests
from app.api.json_values import VALUE_BYTES, count_values
from app.config.settings import Settings
from app.ingress.access.capacity import Capacity
from app.ingress.access.quotas import Quotas
from app.ingress.access.usage import UsageMeter
from app.ingress.http.exchange import SizeLimit
from app.ingress.prompt_list import PromptList
from app.ingress.stages import Stages
from app.ingress.stored.attachments import attach
from app.ingress.telemetry.metrics import IngressMetrics
from app.ingress.telemetry.record import RequestRecord
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.messages import Job, Submission
from app.protocol.progress import Phase
from app.store.store import Store

INLINE_BYTES = 1 << 20  # a larger body is scanned on a thread


async def parsed_size(body: bytes) -> int:
    """The memory that a JSON body can take in the Renderer."""
    is_small = len(body) <= INLINE_BYTES
    values = count_values(body) if is_small else await asyncio.to_thread(count_values, body)
    return len(body) + VALUE_BYTES * values


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        stages: Stages,
        quotas: Quotas,
        meter: UsageMeter,
        metrics: IngressMetrics,
        store: Store | None,
    ) -> None:
        self.capacity, self._meter = Capacity(), meter
        self._settings, self._stages = settings, stages
        self._quotas, self._metrics, self._store = quotas, metrics, store

    async def complete(self, request: RequestRecord) -> None:
        async with self.admit(request) as submission:
            if request.api == "completions" and (prompts := prompts_in(submission.body)):
                self._meter.check_budget(request.key)
                several = PromptList(self._stages, request)
                await several.render(submission, single_requests(submission.body, prompts))
                request.end_step("render")
                await several.reply()
                return
            job = await self.render(request, submission)
            if job.reply.stream:
                await request.exchange.stream(self.generate(request, job, request.exchange.write))
            else:
                parts: list[bytes] = []
                await self.generate(request, job, parts.append)
                await request.exchange.respond(b"".join(parts))

    async def tokenize(self, request: RequestRecord, api: str, *, count_only: bool = False) -> Json:
        async with self.admit(request) as submission:
            submission.api, submission.count_only = api, count_only
            return await self.tokens_of(request, submission)

    async def tokens_of(self, request: RequestRecord, submission: Submission) -> Json:
        await attach(self._store, request, submission, self._settings.limits)
        return await self._stages.tokenize(submission, request.progress)

    @asynccontextmanager
    async def admit(
        self, request: RequestRecord, file_limit: SizeLimit | None = None
    ) -> AsyncIterator[Submission]:
        """Reads the body, then holds a place under the key's quotas and this replica's limits.
        The body is JSON, unless it has a `file_limit`."""
        exchange, key, settings = request.exchange, request.key, self._settings
        limit = file_limit or SizeLimit(settings.limits.body_bytes, "body_bytes")
        with (
            self.capacity.bodies.account(key.name) as request.hold_bytes,
            self.capacity.kept.account(key.name) as request.keep_bytes,
        ):
            with self.capacity.upload(key.name):
                body = await exchange.body(limit, settings.upload_timeout_s, request.hold_bytes)
                if not file_limit:
                    request.hold_bytes(await parsed_size(body))
                request.end_step("upload")
                try:
                    await self._quotas.acquire(key)
                finally:
                    exchange.response_headers += self._quotas.headers(key)
            try:
                if key.max_open_requests:
                    request.end_step("quota")
                with self.capacity.ticket(key.name, body, bool(request.session_names)):
                    submission = Submission(request.context, request.api, body)
                    del body
                    yield submission
            finally:
                self._quotas.release(key)

    async def render(self, request: RequestRecord, submission: Submission) -> Job:
        self._meter.check_budget(request.key)
        await attach(self._store, request, submission, self._settings.limits)
        job = await self._stages.render(submission, request.progress)
        submission.body = b""  # it can be megabytes, and the reply can take minutes
        request.hold_bytes(0)
        request.keep_bytes(job.generation.size)
        request.end_step("render")
        request.adaptations, request.conversation = job.adaptations, job.affinity.conversation
        if job.adaptations:
            kinds = ", ".join(job.adaptations).encode()
            request.exchange.response_headers.append((b"x-kimi-adaptations", kinds))
        return job

    async def generate(
        self,
        request: RequestRecord,
        job: Job,
        write: Callable[[bytes], None],
        journal: bytearray | None = None,
    ) -> None:
        def on_phase(phase: Phase) -> None:
            if phase is Phase.DECODING:
                request.first_token_s = request.age_s
                self._metrics.observe_first_token(request)

        try:
            await self._stages.generate(job, request.progress, write, on_phase, journal)
        except ApiError as error:
            # A refusal after a wait, or at a lowered priority, says nothing about the next request.
            if (
                error.code == ErrorCode.OVERLOADED
                and request.progress.phase is Phase.NEW
                and job.priority == request.key.priority
            ):
                self.capacity.engines_refused(request.key.name)
            raise
