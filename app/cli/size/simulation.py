"""One run: a number of agents against a simulated deployment. It is exact for a seed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from app.cli.size.cluster import ClusterSpec, SimulatedCluster
from app.cli.size.virtual_time import VirtualTime
from app.protocol.admission import Arrival
from app.protocol.errors import ApiError
from app.protocol.messages import Affinity
from app.sizing.cache_model import CHUNK_TOKENS
from app.sizing.service import Service, TurnRecord, summarize
from app.sizing.traces import Trace
from app.sizing.traffic import AgentStep, StepKind, Traffic

JOIN_S = 1_200  # the agents join evenly over this time, each with a cold prompt
SETTLE_S = 1_200  # and for a longest pause more
WINDOW_S = 7_200
_OPENING_TOKENS = 1_000  # after the system prompt; a history that keeps less is a new conversation


@dataclass(frozen=True)
class Workload:
    traces: list[Trace]
    max_pause_s: float = 60
    mixed: bool = False
    seed: int = 0
    window_s: float = WINDOW_S


@dataclass
class _Thread:
    """A conversation, as of its last prompt."""

    chunks: list[int] = field(default_factory=list)
    affinity: Affinity = field(default_factory=Affinity)


@dataclass
class Admittance:
    """How one request fared at the gate."""

    record: TurnRecord
    is_new_session: bool
    admitted_at: float = float("inf")  # known once the request has ended


class Simulation:
    def __init__(self, spec: ClusterSpec, workload: Workload, agents: int) -> None:
        self.time, self.requests = VirtualTime(), list[Admittance]()
        self.cluster = SimulatedCluster(self.time, spec)
        self._agents, self._ids = agents, itertools.count(1)
        self.start = JOIN_S + SETTLE_S + workload.max_pause_s
        self.end = self.start + workload.window_s
        traffic = Traffic(
            workload.traces, f"{workload.seed}/0", workload.max_pause_s, workload.mixed
        )
        for number in range(agents):
            self.time.start(self._client("agents", traffic.new_agent()), JOIN_S * number / agents)
        for number in range(spec.gangs if workload.mixed else 0):
            self.time.start(self._client(f"app-{number}", traffic.new_one_shot_client(number)))

    def run(self) -> Service:
        self.time.run_until(self.end)
        records = [request.record for request in self.requests]
        return summarize(records, agents=self._agents, start=self.start, end=self.end)

    async def _client(self, key: str, steps: Iterator[AgentStep]) -> None:
        """It retries a 429 for as long as it takes."""
        agent, name = str(next(self._ids)), 0
        threads: dict[bool, _Thread] = {}  # the main one, and the latest subagent's
        for number, step in enumerate(steps):
            turn, is_subagent = step.turn, step.thread > 0
            is_new_session = step.kind is StepKind.TURN and step.opens_thread
            name = next(self._ids) if is_new_session else name
            thread = self._next(
                _Thread() if step.opens_thread else threads[is_subagent], step, name
            )
            if step.extends_thread:
                threads[is_subagent] = thread
            await self.time.sleep(turn.pause_s)
            record = TurnRecord(agent, number, self.time.now(), kind=step.kind)
            record.prompt_tokens, record.output_tokens = turn.prompt_tokens, turn.output_tokens
            record.repeated_tokens = turn.repeated_tokens
            self.requests.append(request := Admittance(record, is_new_session))
            while True:
                arrival = Arrival(thread.affinity, key, 0, turn.prompt_tokens, bool(step.session))
                try:
                    request.admitted_at = await self.cluster.serve(
                        arrival, thread.chunks, turn, record
                    )
                    break
                except ApiError as refusal:
                    record.retries += 1
                    await self.time.sleep(refusal.retry_after_s)

    def _next(self, last: _Thread, step: AgentStep, name: int) -> _Thread:
        """The chunks and keys that the Renderer would give the step's prompt."""
        turn, earlier = step.turn, last.affinity
        count = turn.prompt_tokens // CHUNK_TOKENS
        chunks = last.chunks[: min(count, turn.repeated_tokens // CHUNK_TOKENS)]
        follows = len(chunks) >= len(last.chunks) - 1
        keeps_opening = follows or turn.repeated_tokens > step.system_tokens + _OPENING_TOKENS
        affinity = Affinity(
            conversation=(keeps_opening and earlier.conversation) or next(self._ids),
            previous_turn=earlier.this_turn if follows else next(self._ids),
            this_turn=next(self._ids),
            names=(name,) if name else (),
        )
        return _Thread([*chunks, *itertools.islice(self._ids, count - len(chunks))], affinity)
