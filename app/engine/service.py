"""The Engine's work, over any `EngineCore`."""

import asyncio
from functools import partial

from app.admission.queue import ConversationQueue
from app.config.settings import Settings
from app.engine import metrics as engine_metrics
from app.engine.core import EngineCore, Sequence
from app.engine.replica import CoreService
from app.engine.split.remote import RemotePrefill
from app.engine.turn import Turn
from app.protocol.errors import too_long
from app.protocol.messages import EngineInfo, EngineRequest, Generation
from app.protocol.stream import Address, Interrupted, Outcome, Waiting
from app.scaling import PRESSURE, pressure
from app.transport.outbox import Sender
from app.transport.picker import Route
from app.util import metrics, process, tracing


class EngineService(CoreService):
    def __init__(
        self, settings: Settings, core: EngineCore, remote_prefill: RemotePrefill | None = None
    ) -> None:
        super().__init__(settings, core)
        self._remote_prefill = remote_prefill
        self._conversations = ConversationQueue(core.info.cache_tokens, settings.clock)
        self._turns: set[Turn] = set()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._has_unsent = False

    async def generate(self, request: EngineRequest, address: Address, route: Route) -> Outcome:
        """Streams the request's tokens to `address`."""
        with tracing.span("Engine", request.context.traceparent):
            return await self._outbox.serve(address, partial(self._admit_and_run, request))

    async def describe(self, route: Route) -> EngineInfo | None:
        """None if the engine core is dead."""
        return None if self._core.failure else self._core.info

    def check_health(self) -> None:
        metrics.open_requests().set(len(self._turns), {"stage": "Engine"})
        engine_metrics.report(self._core.load.waiting, self._conversations.census())
        super().check_health()

    def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._core.load
        return {
            PRESSURE: pressure(
                running=load.running,
                waiting=load.waiting,
                max_running=self._settings.max_running_requests,
                cache_usage=load.kv_cache_usage,
                conversation_demand=self._conversations.census().demand,
            )
        }

    def step_done(self) -> None:
        """First and last tokens are sent at once. The others are merged for an interval, unless
        a whole interval has passed without a step."""
        self._has_unsent = True
        if self._flush_timer is None:
            self._flush()

    async def _admit_and_run(self, request: EngineRequest, parser: Sender) -> None:
        def refuse(outcome: Outcome) -> None:
            parser.send(Interrupted(parser.stream, outcome))

        settings, caller, generation = (
            self._settings,
            request.context.caller.name,
            request.generation,
        )
        if generation.prompt_tokens >= self._core.info.context_length:
            raise too_long(generation.prompt_tokens, self._core.info.context_length)
        if self._core.failure:
            return refuse(Outcome.UNAVAILABLE)
        capacity = settings.max_running_requests + settings.max_waiting_requests
        if not (request.resumed or self._shares.has_room(caller, request.priority, capacity)):
            return refuse(Outcome.FULL)
        place = await self._conversations.enter(
            request,
            force=request.resumed or not settings.admit_by_conversation,
            on_wait=lambda: parser.send(Waiting(parser.stream)),
        )
        if isinstance(place, Outcome):
            return refuse(place)
        with self._shares.hold(caller, request.priority, len(generation.choices)) as order:
            turn = Turn(request, parser, partial(self._on_first_token, generation, order))
            try:
                await self._run(request, turn, order)
            finally:
                self._turns.discard(turn)
                self._conversations.leave(place, turn.generated_tokens, turn.called_tool)
                counts = turn.generated_tokens, generation.prompt_tokens
                await self._core.abort(turn.take_sequences())
                process.log_request(request.context.id, "Generated %d tokens after %d", *counts)

    async def _run(self, request: EngineRequest, turn: Turn, order: int) -> None:
        async def add(sequences: list[Sequence]) -> None:
            turn.admitted(await self._core.add(request.generation, sequences, order))
            self._turns.add(turn)
            self._has_unsent = True  # the next flush tells the Parser that the request is admitted
            self._schedule_flush()

        if self._remote_prefill and self._remote_prefill.pays(request.generation):
            await self._remote_prefill.start(request, turn, add)
        else:
            await add(turn.sequences)
        while unwanted := await turn.unwanted_sequences():
            await self._core.abort(unwanted)

    def _on_first_token(self, generation: Generation, order: int) -> None:
        self._shares.started(order)
        if self._remote_prefill:
            self._remote_prefill.note_cached(generation)

    def _schedule_flush(self) -> None:
        if self._flush_timer is None:
            interval_s = self._settings.stream_interval_ms / 1000
            self._flush_timer = asyncio.get_running_loop().call_later(interval_s, self._flush)

    def _flush(self) -> None:
        self._flush_timer = None
        if not self._has_unsent:
            return
        self._has_unsent = False
        if self._settings.stream_interval_ms:  # keeps the interval steady, whenever the steps fall
            self._schedule_flush()
        for turn in self._turns:
            turn.flush()
