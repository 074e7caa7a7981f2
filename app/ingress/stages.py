"""The Ingress's calls to the Renderer and the Parser, which survive the death of either."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec

from app.config.settings import Settings
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.messages import Affinity, EngineInfo, Failure, Job, Submission
from app.protocol.opening import opening_key
from app.protocol.progress import Phase, Progress
from app.protocol.stream import (
    Admitted,
    Completed,
    FirstToken,
    Outcome,
    ReplyChunk,
    Resuming,
    ToIngress,
    Waiting,
)
from app.transport.client import StageClient
from app.transport.deployment import CallInterrupted, Deployment
from app.transport.failover import prepare_retry
from app.transport.inbox import Inbox, Stream
from app.transport.picker import Route
from app.transport.retry import RetryPolicy

PROBE_TIMEOUT_S = 4.5  # long enough to get past one frozen replica
PROBE_LIFE_S = 1.0
ENGINE_INFO_LIFE_S = 10.0  # a new config can change the context length
PARSER_GRACE_S = 5.0  # a Parser waits as long for an Engine, and its error says more than ours


class Stages:
    def __init__(self, settings: Settings, renderers: Deployment, parsers: Deployment) -> None:
        self._settings = settings
        self._renderers, self._parsers = StageClient(renderers), StageClient(parsers)
        self._inbox: Inbox[ToIngress] = Inbox(msgspec.msgpack.Decoder(list[ToIngress]))
        self._probe: asyncio.Task[EngineInfo | None] | None = None
        self._probed_at = -ENGINE_INFO_LIFE_S
        self._engine_info: EngineInfo | None = None

    async def listen(self, host: str) -> None:
        await self._inbox.listen(host)

    async def render(self, submission: Submission, progress: Progress) -> Job:
        if time.monotonic() > self._probed_at + ENGINE_INFO_LIFE_S:
            self._start_probe()
        if self._engine_info:
            submission.context_length = self._engine_info.context_length
        return await self._ask_renderer("render", submission, progress)

    async def tokenize(self, submission: Submission, progress: Progress) -> Json:
        return await self._ask_renderer("tokenize", submission, progress)

    async def generate(
        self,
        job: Job,
        progress: Progress,
        write: Callable[[bytes], None],
        on_phase: Callable[[Phase], None],
        journal: bytearray | None = None,
    ) -> None:
        """Passes the reply's bytes to `write`, and keeps `progress` current. `on_phase` is called
        when the request enters a phase, which it does at most once for each. The reply goes on
        from `journal`, which grows with it."""
        receiver = _Receiver(job, progress, write, on_phase)
        if journal is not None:
            receiver.journal = journal
        policy = RetryPolicy("Parser", self._settings, job.affinity)
        while True:
            outcome = await self._parsers.stream(
                "reply",
                job.context.id,
                policy.route,
                job,
                bytes(receiver.journal),
                inbox=self._inbox,
                on_item=receiver.receive,
                timeout_s=policy.timeout_s + PARSER_GRACE_S,
            )
            if outcome is Outcome.DONE:
                return
            if prepare_retry(policy, outcome, progress.usage.completion):
                progress.failovers.append(policy.stage)

    async def probe(self) -> EngineInfo | None:
        """What an Engine says of itself, if every stage answers. Callers share one probe."""
        return await asyncio.shield(self._start_probe())

    async def ask_owner(self, method: str, *args: object) -> Any:
        """Calls the owner of the session table, through a Parser."""
        with contextlib.suppress(CallInterrupted):
            for answer in await self._parsers.call(
                "ask_owner", "admin", Route(), method, args, timeout_s=PROBE_TIMEOUT_S
            ):
                return answer
        message = "The session table cannot be reached. It needs a Parser replica."
        raise ApiError(503, message, code=ErrorCode.UNAVAILABLE)

    async def known_engine(self) -> EngineInfo | None:
        return self._engine_info or await self.probe()

    async def known_context_length(self) -> int | None:
        info = await self.known_engine()
        return info.context_length if info else None

    def _start_probe(self) -> asyncio.Task[EngineInfo | None]:
        stale = time.monotonic() > self._probed_at + PROBE_LIFE_S
        if self._probe is None or (stale and self._probe.done()):
            self._probe = asyncio.create_task(self._ask_every_stage())
        return self._probe

    async def _ask_every_stage(self) -> EngineInfo | None:
        info = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                (is_ready, _), (described, _) = await asyncio.gather(
                    self._renderers.probe("ready", PROBE_TIMEOUT_S),
                    self._parsers.probe("describe", PROBE_TIMEOUT_S),
                )
            info = described if is_ready else None
        self._probed_at, self._engine_info = time.monotonic(), info or self._engine_info
        return info

    async def _ask_renderer(self, method: str, submission: Submission, progress: Progress) -> Any:
        policy = RetryPolicy("Renderer", self._settings, Affinity(opening_key(submission.body)))
        while True:
            try:
                result = await self._renderers.call(
                    method,
                    submission.context.id,
                    policy.route,
                    submission,
                    timeout_s=policy.timeout_s,
                )
            except CallInterrupted as interruption:
                if prepare_retry(policy, interruption.outcome):
                    progress.failovers.append(policy.stage)
                continue
            if isinstance(result, Failure):
                raise result.error()
            return result


class _Receiver:
    """Takes one request's items, from as many Parsers as it needs."""

    def __init__(
        self,
        job: Job,
        progress: Progress,
        write: Callable[[bytes], None],
        on_phase: Callable[[Phase], None],
    ) -> None:
        self._job, self._progress, self._write, self._on_phase = job, progress, write, on_phase
        self.journal = bytearray()

    def receive(self, item: ToIngress, parser: Stream[ToIngress]) -> None:
        progress, usage = self._progress, self._progress.usage
        match item:
            case ReplyChunk():
                self.journal += item.entry
                usage.completion, usage.reasoning = item.completion_tokens, item.reasoning_tokens
                if item.data:
                    self._write(item.data)
            case Waiting() | Resuming():
                if isinstance(item, Resuming) and item.engine_lost:
                    progress.failovers.append("Engine")
                if progress.phase is Phase.NEW:
                    self._enter(Phase.WAITING)
            case Admitted():
                usage.prompt = item.prompt_tokens - self._job.reply.uncounted_tokens
                self._enter(Phase.PREFILLING)
            case FirstToken():
                usage.cached, progress.waits = min(item.cached_tokens, usage.prompt), item.waits
                self._enter(Phase.DECODING)
            case Completed():
                progress.usage, progress.calls = item.usage, item.calls
                progress.finishes = item.finishes
                self._enter(Phase.COMPLETE)
                parser.end(Outcome.DONE)

    def _enter(self, phase: Phase) -> None:
        self._progress.phase = phase
        self._on_phase(phase)
