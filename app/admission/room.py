"""How full one Engine's KV cache is, by the sessions that have a place in it."""

import math
from collections.abc import Callable

from app.admission.sessions import SHORT_HOLD_S, Session, State
from app.admission.sizes import GROWTH, Sizes
from app.protocol.admission import EngineReport

# vLLM evicts what was least recently used, so finished subagents, compacted histories and one-shot
# requests take room for a while. These shares of the cache leave some for them.
NEW_FILL = 0.9  # a new session enters while the charges stay under it
RETURN_FILL = 0.9  # an admitted one gets its place back while the working sessions stay under it
PAUSE_FILL = 0.95  # above it, the working sessions evict each other
SLOW_FIRST_TOKEN_S = 10.0  # until a turn waits this long, the GPUs can afford the evictions
CONTENDED_S = 600.0  # for so long after a pause, that is taken as known
# A paused session enters an Engine that has no room, and may pause another, this often. Each such
# swap costs a full prefill, about eight seconds of the GPUs.
SWAP_PERIOD_S = 30.0


class Room:
    def __init__(self, report: EngineReport) -> None:
        self.report, self.name, self.tokens = report, report.engine, report.cache_tokens
        self.sizes = Sizes.for_cache(self.tokens)
        self.sessions: dict[int, Session] = {}
        self.is_suspect = False  # a call to it has failed since its last report
        self.is_draining = report.is_draining
        self.paused_at = self.swapped_at = -math.inf
        self.charged = self.working = self.held = 0  # tokens, as of `measure`
        self._largest_unnamed: dict[str, int] = {}  # by key, likewise

    def size(self, session: Session) -> int:
        return session.tokens + session.branches * self.report.state_tokens

    def takes_room(self, session: Session, now: float) -> bool:
        """An application may run hundreds of short conversations a minute, and nothing says when
        one is over. Ten minutes of them would fill any cache. So a silent one keeps its place but
        no room: if it does return, it costs no more than a one-shot request."""
        is_silent = not session.running and now - session.active_at >= SHORT_HOLD_S
        return not (is_silent and session.state is State.LIVE and self._is_short(session))

    def charge(self, session: Session, now: float) -> int:
        """What the session will grow to. One that has stopped working is not growing."""
        if not self.takes_room(session, now):
            return 0
        if session.state is State.LIVE and not session.is_working(now):
            return self.size(session)
        grown = min(self.sizes.typical, GROWTH * session.peak_tokens)
        if self._is_short(session):  # its key's other conversations show how far it will go
            grown = min(grown, self._largest_unnamed.get(session.caller, 0))
        return self.size(session) + max(0, grown - session.tokens)

    def add(self, session: Session, now: float) -> None:
        self.sessions[session.id] = session
        self.charged += self.charge(session, now)
        self.working += self.size(session)

    def measure(self, now: float) -> None:
        largest = self._largest_unnamed = {}
        for session in self.sessions.values():
            if not session.named:
                largest[session.caller] = max(largest.get(session.caller, 0), session.peak_tokens)
        occupants = self.occupants(now)
        self.charged = _total(occupants, lambda session: self.charge(session, now))
        self.working = _total(occupants, lambda s: self.size(s) * s.is_working(now))
        self.held = _total(occupants, self.size)

    def occupants(self, now: float) -> list[Session]:
        return [session for session in self.sessions.values() if self.takes_room(session, now)]

    def free_for_new(self, fill: float = NEW_FILL) -> float:
        return fill * self.tokens - self.charged

    def takes_new(self, session: Session, now: float, fill: float = NEW_FILL) -> bool:
        if self.report.admits_all or not self.sessions:
            return True
        return self.charge(session, now) <= self.free_for_new(fill)

    def takes_back(self, session: Session) -> bool:
        """Idle sessions keep their places but do not count: vLLM evicts their blocks first."""
        fits = self.working + self.size(session) <= RETURN_FILL * self.tokens
        return fits or self.report.admits_all or not self.working

    def may_swap(self, now: float) -> bool:
        return now - max(self.swapped_at, self.paused_at) >= SWAP_PERIOD_S

    def session_to_pause(self, now: float) -> Session | None:
        """One of the lowest priority that has not lately been paused, and of those the largest, so
        that the fewest are."""
        is_contended = (
            self.report.first_token_delay_s > SLOW_FIRST_TOKEN_S
            or now - self.paused_at < CONTENDED_S
        )
        if self.report.admits_all or not is_contended or self.working <= PAUSE_FILL * self.tokens:
            return None
        working = [s for s in self.occupants(now) if s.state is State.LIVE and s.is_working(now)]
        if len(working) < 2:
            return None
        return min(working, key=lambda s: (s.priority, s.resumed_at, -s.tokens))

    def _is_short(self, session: Session) -> bool:
        return not session.named and session.peak_tokens <= self.sizes.short


def _total(sessions: list[Session], tokens_of: Callable[[Session], int]) -> int:
    """A prefix that several sessions share counts once."""
    total, prefixes = 0, {}
    for session in sessions:
        if tokens := tokens_of(session):
            total += tokens - session.shared_tokens
            prefixes[session.shared_prefix] = session.shared_tokens
    return total + sum(prefixes.values())
