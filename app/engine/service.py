"""The Engine's work, over any `EngineCore`."""

import asyncio
import time
from functools import partial

from app.admission.footprint import chunk_tokens, footprint_of
from app.admission.residents import Branch, Residents
from app.config.settings import Settings
from app.engine import metrics as engine_metrics
from app.engine.core import EngineCore, Sequence
from app.engine.replica import CoreService
from app.engine.split.remote import RemotePrefill
from app.engine.stream_speeds import StreamSpeeds
from app.engine.turn import Turn
from app.protocol.admission import EngineReport, Location, Orders
from app.protocol.errors import too_long
from app.protocol.messages import EngineInfo, EngineRequest
from app.protocol.stream import Address, Interrupted, Outcome
from app.scaling import PRESSURE, pressure, speed_pressure
from app.transport.outbox import Sender
from app.transport.picker import Route
from app.util import metrics, process, tracing

OWNER_SILENCE_S = 10.0  # after which an earlier owner is obeyed again


class EngineService(CoreService):
    def __init__(
        self,
        settings: Settings,
        core: EngineCore,
        name: str,
        remote_prefill: RemotePrefill | None = None,
        location: Location | None = None,
    ) -> None:
        super().__init__(settings, core)
        self._location = location or Location()
        self._name, self._remote_prefill, self._clock = name, remote_prefill, settings.clock
        self._residents = Residents(name, core.info.cache_tokens)
        self._orders, self._ordered_at = Orders(name, owner_started_at=0.0), 0.0
        self._turns: set[Turn] = set()
        self._prefilling: dict[Turn, float] = {}  # since when; the oldest first
        self._decoding: dict[Turn, float] = {}  # since when
        self._speeds = StreamSpeeds()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._has_unsent = False

    async def generate(self, request: EngineRequest, address: Address, route: Route) -> Outcome:
        """Streams the request's tokens to `address`."""
        with tracing.span("Engine", request.context.traceparent):
            return await self._outbox.serve(address, partial(self._admit_and_run, request))

    async def describe(self, route: Route) -> EngineInfo | None:
        """None if the engine core is dead."""
        return None if self._core.failure else self._core.info

    async def report(self, family: str, orders: Orders, route: Route) -> EngineReport | None:
        """For the owner of the session table. None if this Engine cannot serve its sessions."""
        if self._core.failure or family != self._settings.family or orders.engine != self._name:
            return None
        now, info, is_new_owner = self._clock.now(), self._core.info, orders.places is None
        report = EngineReport(
            engine=self._name,
            cache_tokens=info.cache_tokens,
            state_tokens=info.state_tokens,
            admits_all=not self._settings.admit_by_conversation,
            first_token_delay_s=now - next(iter(self._prefilling.values()), now),
            target_tokens_per_s=self._settings.target_tokens_per_s,
            open_requests=len(self._prefilling) + len(self._decoding),
            location=self._location,
            is_draining=self._orders.is_draining,
            is_closed=self._orders.is_closed,
            sessions=self._residents.reports(now, everything=is_new_owner),
            queue=self._orders.queue if is_new_owner else [],
        )
        is_latest = orders.owner_started_at >= self._orders.owner_started_at
        if orders.places is not None and (
            is_latest or time.monotonic() - self._ordered_at > OWNER_SILENCE_S
        ):
            self._orders, self._ordered_at = orders, time.monotonic()
            self._residents.keep_places(orders.places)
        return report

    def check_health(self) -> None:
        metrics.open_requests().set(len(self._turns), {"stage": "Engine"})
        engine_metrics.report(self._core.load.waiting, self._orders)
        super().check_health()

    def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._core.load
        by_room = pressure(
            running=load.running,
            waiting=load.waiting,
            max_running=self._settings.max_running_requests,
            cache_usage=load.kv_cache_usage,
            session_demand=self._orders.demand,
        )
        tokens_per_s, streams = self._speeds.recent(self._clock.now())
        by_speed = speed_pressure(tokens_per_s, self._settings.target_tokens_per_s, streams)
        # A draining replica does not count as one, so that Serve starts another for its load.
        return {PRESSURE: max(by_room, by_speed) + self._orders.is_draining}

    def step_done(self) -> None:
        """First and last tokens are sent at once. The others are merged for an interval, unless
        a whole interval has passed without a step."""
        self._has_unsent = True
        if self._flush_timer is None:
            self._flush()

    async def _admit_and_run(self, request: EngineRequest, parser: Sender) -> None:
        caller, generation, info = request.context.caller.name, request.generation, self._core.info
        if generation.prompt_tokens >= info.context_length:
            raise too_long(generation.prompt_tokens, info.context_length)
        footprint = footprint_of(generation, chunk_tokens(info.cache_tokens))
        branch = Branch(request.affinity, footprint, generation.prompt_tokens)
        if outcome := self._refusal(request, branch):
            return parser.send(Interrupted(parser.stream, outcome))
        now, session = self._clock.now(), request.ticket.session
        visit = self._residents.begin(session, caller, request.priority, branch, now)
        with self._shares.hold(caller, request.priority, len(generation.choices)) as order:
            turn = Turn(request, parser, partial(self._on_first_token, order))
            self._prefilling[turn] = now
            try:
                await self._run(request, turn, order, visit.cached_tokens)
            finally:
                self._turns.discard(turn)
                self._prefilling.pop(turn, None)
                self._note_speed(turn)
                self._residents.end(visit, turn.generated_tokens, turn.mid_task, self._clock.now())
                counts = turn.generated_tokens, generation.prompt_tokens
                await self._core.abort(turn.take_sequences())
                process.log_request(request.context.id, "Generated %d tokens after %d", *counts)

    def _refusal(self, request: EngineRequest, branch: Branch) -> Outcome | None:
        ticket, settings = request.ticket, self._settings
        if self._core.failure or request.family != settings.family:
            return Outcome.UNAVAILABLE
        if ticket.session and (outcome := self._residents.refusal(ticket, branch, request.resumed)):
            return outcome
        if self._orders.is_closed and not ticket.session:
            return Outcome.UNAVAILABLE
        # With no name and no history, a request is like its session's first only by chance.
        is_in_session = ticket.session and (
            request.affinity.names or request.affinity.previous_turn
        )
        if request.resumed or (is_in_session and not ticket.is_new):
            return None  # a full batch never refuses admitted work
        capacity = settings.max_running_requests + settings.max_waiting_requests
        has_room = self._shares.has_room(request.context.caller.name, request.priority, capacity)
        return None if has_room else Outcome.FULL

    async def _run(self, request: EngineRequest, turn: Turn, order: int, cached: int) -> None:
        async def add(sequences: list[Sequence]) -> None:
            turn.admitted(await self._core.add(request.generation, sequences, order))
            self._turns.add(turn)
            self._has_unsent = True  # the next flush tells the Parser that the request is admitted
            self._schedule_flush()

        if self._remote_prefill and self._remote_prefill.pays(request.generation, cached):
            await self._remote_prefill.start(request, turn, add)
        else:
            await add(turn.sequences)
        while unwanted := await turn.unwanted_sequences():
            await self._core.abort(unwanted)

    def _on_first_token(self, order: int, turn: Turn) -> None:
        self._shares.started(order)
        self._decoding[turn] = self._clock.now()
        self._prefilling.pop(turn, None)

    def _note_speed(self, turn: Turn) -> None:
        if (since := self._decoding.pop(turn, None)) is not None:
            tokens = max((sequence.generated for sequence in turn.sequences), default=0)
            if speed := self._speeds.add(tokens, since, self._clock.now()):
                engine_metrics.stream_speeds().observe(speed)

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
