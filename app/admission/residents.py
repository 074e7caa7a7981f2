"""An Engine's model of its own KV cache: which sessions live there, and what each holds.

vLLM's engine core cannot be asked that. The owner's table is built from these reports, and the
prefill/decode split learns here how much of a prompt is cached. This does no I/O.
"""

from dataclasses import dataclass, field
from itertools import islice

from app.admission.footprint import Footprint, FootprintSet, union
from app.admission.sessions import HOLD_S
from app.admission.sizes import Sizes
from app.protocol.admission import SessionReport
from app.protocol.messages import Affinity, Ticket
from app.protocol.stream import Outcome

MAX_BRANCHES = 32
MAX_RESIDENTS_WITHOUT_A_PLACE = 5_000
ANSWERED_BRANCH_S = 60.0  # a conversation that its session has left alone for so long is over
RECENT_S = 10.0  # a session without a place is reported for so long after it was active


@dataclass(eq=False, slots=True)
class Branch:
    """One conversation of a session, as of its latest turn."""

    affinity: Affinity
    footprint: Footprint
    tokens: int  # the prompt's, and once the turn has ended the output's too
    ended_at: float | None = None
    mid_task: bool = False  # the turn ended in a tool call, or was broken off


@dataclass(eq=False, slots=True)
class Resident:
    session: int  # negative for requests that belong to no session
    caller: str
    priority: int = 0
    branches: list[Branch] = field(default_factory=list)
    footprint: Footprint = field(default_factory=dict)  # of all the branches
    tokens: int = 0
    shared_tokens: int = 0
    shared_prefix: int = 0
    keys: list[int] = field(default_factory=list)
    turns: int = 0
    active_at: float = 0.0

    @property
    def running(self) -> int:
        return sum(branch.ended_at is None for branch in self.branches)


@dataclass(frozen=True, slots=True)
class Visit:
    """A running turn."""

    resident: Resident
    branch: Branch
    cached_tokens: int  # an estimate


class Residents:
    def __init__(self, engine: str, cache_tokens: int) -> None:
        self._engine, self._cache_tokens = engine, cache_tokens
        self._sizes = Sizes.for_cache(cache_tokens)
        self._cache = FootprintSet()
        self.placed: dict[int, Resident] = {}
        self._others: dict[int, Resident] = {}  # the least recently used first
        self._cached: dict[int, Resident] = {}  # those of the others that have a footprint

    def refusal(self, ticket: Ticket, branch: Branch, resumed: bool) -> Outcome | None:
        """Why a request with a session's ticket has to ask the owner."""
        if ticket.engine != self._engine or not (ticket.is_fresh or ticket.session in self.placed):
            return Outcome.NO_PLACE
        resident = self._find(ticket.session)
        if resumed or not (resident and resident.branches) or _continued(resident, branch.affinity):
            return None
        held = sum(size for part, size in branch.footprint.items() if part in resident.footprint)
        beside_largest = resident.tokens - max(other.tokens for other in resident.branches)
        fits = beside_largest + branch.tokens - held <= self._sizes.side_branches
        return None if fits and len(resident.branches) < MAX_BRANCHES else Outcome.SESSION_TOO_LARGE

    def begin(self, session: int, caller: str, priority: int, branch: Branch, now: float) -> Visit:
        """`session` is 0 for a request that takes no place."""
        id = session or -branch.affinity.this_turn - 1
        resident = self._find(id) or Resident(id, caller)
        cached_tokens = self._cache.held_tokens(branch.footprint)
        self._remove(resident)
        if session:
            self.placed[id] = resident
        else:
            self._set_aside(resident)
        if earlier := _continued(resident, branch.affinity):
            resident.branches.remove(earlier)
        resident.branches.append(branch)
        resident.priority, resident.turns = priority, resident.turns + 1
        self._update(resident, now)
        shared = self._cache.shared(branch.footprint)
        resident.shared_tokens, resident.shared_prefix = sum(shared.values()), 0
        if shared:
            resident.shared_prefix = next(reversed(shared))
        self._evict()
        return Visit(resident, branch, cached_tokens)

    def end(self, visit: Visit, output_tokens: int, mid_task: bool, now: float) -> None:
        resident, branch = visit.resident, visit.branch
        branch.ended_at, branch.mid_task = now, mid_task
        branch.tokens += output_tokens
        if branch in resident.branches:  # otherwise it has been evicted
            resident.tokens += output_tokens
            resident.active_at = now

    def keep_places(self, sessions: set[int]) -> None:
        """The owner's word on who lives here."""
        for id in self.placed.keys() - sessions:
            self._set_aside(self.placed.pop(id))
        for id in sessions & self._others.keys():
            self._remove(resident := self._others[id])
            self.placed[id] = resident
        for resident in self.placed.values():
            if len(resident.branches) > 1:
                self._update(resident, resident.active_at)
        self._evict()

    def reports(self, now: float, everything: bool) -> list[SessionReport]:
        others = (
            resident
            for resident in (self._others if everything else self._cached).values()
            if resident.session > 0
            and (everything or now - resident.active_at < RECENT_S or resident.running)
        )
        return [self._report(resident, now) for resident in (*self.placed.values(), *others)]

    def _report(self, resident: Resident, now: float) -> SessionReport:
        running = resident.running > 0
        return SessionReport(
            session=resident.session,
            caller=resident.caller,
            priority=resident.priority,
            keys=resident.keys,
            has_place=resident.session in self.placed,
            tokens=resident.tokens,
            branches=len(resident.branches),
            shared_tokens=min(resident.shared_tokens, resident.tokens),
            shared_prefix=resident.shared_prefix,
            turns=resident.turns,
            running=running,
            mid_task=any(branch.mid_task for branch in resident.branches),
            idle_s=0.0 if running else now - resident.active_at,
        )

    def _update(self, resident: Resident, now: float) -> None:
        """Drops the branches that are over, and counts the rest."""
        branches = resident.branches = [b for b in resident.branches if not _is_over(b, now)]
        footprint = union(branch.footprint for branch in branches)
        self._cache.replace(resident.footprint, footprint)
        resident.footprint, resident.active_at = footprint, now
        tails = sum(branch.tokens - sum(branch.footprint.values()) for branch in branches)
        resident.tokens = sum(footprint.values()) + tails
        resident.keys = [*dict.fromkeys(key for b in branches for key in b.affinity.keys)]

    def _evict(self) -> None:
        """As vLLM does. A session keeps its keys for a while longer, for a new owner to read."""
        while self._cached and self._cache.tokens > self._cache_tokens:
            self._empty(next(iter(self._cached.values())))
        excess = len(self._others) - MAX_RESIDENTS_WITHOUT_A_PLACE
        for resident in list(islice(self._others.values(), max(0, excess))):
            self._empty(resident)
            self._remove(resident)

    def _empty(self, resident: Resident) -> None:
        self._cache.replace(resident.footprint, {})
        resident.footprint, resident.branches = {}, []
        self._cached.pop(resident.session, None)

    def _find(self, id: int) -> Resident | None:
        return self.placed.get(id) or self._others.get(id)

    def _set_aside(self, resident: Resident) -> None:
        self._others[resident.session] = self._cached[resident.session] = resident

    def _remove(self, resident: Resident) -> None:
        for residents in (self.placed, self._others, self._cached):
            residents.pop(resident.session, None)


def _continued(resident: Resident, affinity: Affinity) -> Branch | None:
    """The branch whose next turn this is, or whose last turn it retries."""
    for branch in resident.branches:
        turn = branch.affinity.this_turn
        if turn == affinity.previous_turn or (turn == affinity.this_turn and branch.ended_at):
            return branch
    return None


def _is_over(branch: Branch, now: float) -> bool:
    """`now` is when its session was last active."""
    life_s = HOLD_S if branch.mid_task else ANSWERED_BRANCH_S
    return branch.ended_at is not None and now - branch.ended_at > life_s
