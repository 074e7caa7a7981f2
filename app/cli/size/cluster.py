"""A simulated deployment. The session table, the Parser's gate and each Engine's record of its
sessions are the server's own code. This stands in for the calls between them, and for vLLM."""

import math
from dataclasses import dataclass
from functools import partial

from app.admission.fairness import FairShare
from app.admission.gate import Gate
from app.admission.owner import POLL_PERIOD_S, WAIT_S
from app.admission.residents import Branch, Residents
from app.admission.table import SessionTable
from app.cli.size.virtual_time import Resume, VirtualTime, suspend
from app.protocol.admission import Arrival, Decision, EngineReport
from app.protocol.messages import Ticket
from app.protocol.stream import Outcome
from app.sizing.cache_model import CHUNK_TOKENS
from app.sizing.engine_model import EngineSpec, ModelledEngine, ModelledRequest
from app.sizing.service import TurnRecord
from app.sizing.traces import TraceTurn

_IDLE_STEP_S = 0.01  # while every request waits for a restore


@dataclass(frozen=True)
class ClusterSpec:
    engine: EngineSpec
    gangs: int = 1  # a plain replica is a gang of one rank
    ranks: int = 1
    prefill: EngineSpec | None = None  # one Prefill replica
    min_prefill_tokens: int = 0
    has_admission: bool = True  # otherwise each request goes straight to the first Engine
    admits_all: bool = False
    admission_wait_s: float = 30
    poll_period_s: float = POLL_PERIOD_S


class Gang:
    """Steps its ranks together."""

    def __init__(self, time: VirtualTime, spec: EngineSpec, ranks: int) -> None:
        self.ranks = [ModelledEngine(spec) for _ in range(ranks)]
        self._time, self._step_time = time, spec.step_time
        self._wake: list[Resume] = []
        time.start(self._step())

    async def run(self, rank: int, request: ModelledRequest) -> None:
        """Returns when the request ends."""
        if self._wake:
            self._wake.pop()()
        self.ranks[rank].add(request)
        await suspend(partial(setattr, request, "on_end"))

    async def _step(self) -> None:
        time, scheduled_at = self._time, 0.0
        while True:
            if not any(rank.open_requests for rank in self.ranks):
                await suspend(self._wake.append)
                scheduled_at = time.now()
            works = [rank.schedule(scheduled_at) for rank in self.ranks]
            is_idle = not any(work.prefill_tokens or work.sequences for work in works)
            step_s = _IDLE_STEP_S if is_idle else self._step_time.seconds(*works)
            quiet_steps = (time.next_event_at - time.now()) / step_s
            steps = max(1, math.ceil(min(quiet_steps, *(r.steps_alike() for r in self.ranks))))
            # Under async scheduling, a step is scheduled as the one before it starts.
            scheduled_at = time.now() + (steps - 1) * step_s
            await time.sleep(steps * step_s)
            for rank in self.ranks:
                rank.finish_steps(steps)


class SimulatedEngine:
    def __init__(self, name: str, gang: Gang, rank: int, spec: ClusterSpec) -> None:
        self.name, self.gang, self.rank = name, gang, rank
        self.residents, self.shares = Residents(name, spec.engine.cache_tokens), FairShare()
        self.prefilling: dict[int, float] = {}  # since when; the oldest first


class SimulatedCluster:
    def __init__(self, time: VirtualTime, spec: ClusterSpec) -> None:
        self._time, self._spec, self.table = time, spec, SessionTable()
        self._gate = Gate(self, time, spec.admission_wait_s)
        self._engines: dict[str, SimulatedEngine] = {}
        for number in range(spec.gangs):
            gang = Gang(time, spec.engine, spec.ranks)
            for rank in range(spec.ranks):
                name = f"engine-{number}-{rank}"
                self._engines[name] = SimulatedEngine(name, gang, rank, spec)
        self._prefill = spec.prefill and Gang(time, spec.prefill, 1)
        if spec.has_admission:
            time.start(self._poll())

    async def serve(
        self, arrival: Arrival, chunks: list[int], turn: TraceTurn, record: TurnRecord
    ) -> float:
        """As the Parser's dispatch. Returns when the request was admitted, or raises its 429."""
        branch = Branch(arrival.affinity, dict.fromkeys(chunks, CHUNK_TOKENS), turn.prompt_tokens)
        ticket = self._gate.remembered(arrival) if self._spec.has_admission else Ticket()
        while True:
            ticket = ticket or await self._gate.ask(arrival, math.inf, lambda _: None)
            if not ticket.session:
                engine = min(self._engines.values(), key=lambda engine: engine.shares.open)
                break
            engine = self._engines[ticket.engine]
            if not (refusal := engine.residents.refusal(ticket, branch, resumed=False)):
                break
            arrival.admitted = True
            arrival.split_from = ticket.session if refusal is Outcome.SESSION_TOO_LARGE else 0
            ticket = None
        admitted_at = self._time.now()
        visit = engine.residents.begin(ticket.session, arrival.caller, 0, branch, admitted_at)
        engine.prefilling[id(record)] = admitted_at
        await self._generate(engine, arrival.caller, chunks, turn, record, visit.cached_tokens)
        record.ended = self._time.now()
        engine.residents.end(visit, turn.output_tokens, bool(turn.ends_in_call), record.ended)
        return admitted_at

    async def ask(self, arrival: Arrival, waiting_session: int = 0) -> Decision:
        """As the owner of the session table."""
        deadline = self._time.now() + WAIT_S
        while waiting_session and not self.table.has_place(waiting_session):
            if self._time.now() >= deadline:
                break
            await self._time.sleep(self._spec.poll_period_s)
        decision = self.table.request(arrival, self._time.now())
        decision.one_shot_tokens = self.table.sizes.one_shot
        return decision

    async def check_health(self) -> None:
        """This owner never dies."""

    async def _generate(
        self,
        engine: SimulatedEngine,
        caller: str,
        chunks: list[int],
        turn: TraceTurn,
        record: TurnRecord,
        known_tokens: int,
    ) -> None:
        sizes = partial(ModelledRequest, chunks, turn.prompt_tokens, turn.repeated_tokens)
        fetched = None
        if self._prefill and turn.prompt_tokens - known_tokens >= self._spec.min_prefill_tokens:
            fetched = sizes(1, 0, self._time.now())
            await self._prefill.run(0, fetched)
        with engine.shares.hold(caller, 0, 1) as order:
            request = sizes(max(1, turn.output_tokens), order, self._time.now())
            request.is_transferred = fetched is not None

            def on_first_token() -> None:
                record.first_token = self._time.now()
                record.cached_tokens = (fetched or request).cached_tokens
                engine.shares.started(order)
                del engine.prefilling[id(record)]

            request.on_first_token = on_first_token
            await engine.gang.run(engine.rank, request)

    async def _poll(self) -> None:
        """As the owner's loop, and each Engine's answer to it."""
        spec, table = self._spec, self.table
        while True:
            now = self._time.now()
            for name, engine in self._engines.items():
                report = EngineReport(
                    engine=name,
                    cache_tokens=spec.engine.cache_tokens,
                    state_tokens=spec.engine.state_tokens,
                    admits_all=spec.admits_all,
                    first_token_delay_s=now - next(iter(engine.prefilling.values()), now),
                    sessions=engine.residents.reports(now, everything=False),
                )
                if (places := table.orders(name, 0.0, now).places) is not None:
                    engine.residents.keep_places(places)
                table.report(report, now)
            table.tick(now)
            await self._time.sleep(spec.poll_period_s)
