"""Admission by conversation: who holds a place in the KV cache, and who gets the next one.

An agent resends its whole history at every turn. Once more conversations are active than the
cache holds, each is evicted just before its next turn, and every turn is a full prefill. So a
conversation that would evict live ones waits. This does no I/O; docs/architecture.md explains it.
"""

import math
from collections import Counter
from dataclasses import dataclass

from app.admission.footprint import Footprint, FootprintSet
from app.protocol.messages import Affinity, EngineRequest

FILL = 0.9  # new conversations fill the cache this far; the rest is for live ones to grow into
HOLD_AFTER_CALL_S = 120.0  # how long a place is kept for the next turn
HOLD_AFTER_ANSWER_S = 90.0
HOLD_AFTER_FIRST_CALL_S = 30.0  # shorter, since a first turn may be a one-shot extraction
RETURN_WITHIN_S = 240.0  # a conversation whose place expired this recently need not queue again
# Requests that fit pass the first in the queue for this long, and after that only small ones do.
# Counting from its arrival would make a long queue strictly first come, first served, which leaves
# cache idle and costs a tenth of the turns.
RESERVE_AFTER_S = 60.0
# When the queue has not moved for this long, a conversation gives up its place. Each such swap
# costs a full prefill, about ten seconds of the GPUs, so it has to be rare.
ROTATE_AFTER_S = 900.0
KEEP_TURN_S = 600.0  # how long a request that was sent away keeps its turn for a retry
MAX_SMALL_TOKENS = 4_096
MAX_CHUNK_TOKENS = 1_024


@dataclass(eq=False)
class Ticket:
    """One turn of a conversation, from its arrival until the next turn takes over its place."""

    affinity: Affinity
    caller: str
    priority: int
    footprint: Footprint
    since: float  # when it began to wait; once admitted, when the conversation got its place
    first_since: float = math.inf  # when it came to be the first in the queue
    expires: float = math.inf  # when a waiter stops blocking others, or an idle place is freed
    continued: bool = False  # it is no one-shot: it had a turn here, or waited with a history
    keeps_place: bool = True  # false for a small request that was let past the queue

    @property
    def turn(self) -> int:
        return self.affinity.this_turn


@dataclass(frozen=True)
class Census:
    live: int
    waiting: int
    usage: float  # the share of the cache that live conversations hold
    demand: float  # the same, if the waiting ones were admitted too


class Ledger:
    def __init__(self, cache_tokens: int) -> None:
        self._capacity = cache_tokens
        self._chunk_tokens = max(16, min(MAX_CHUNK_TOKENS, cache_tokens // 512))
        self._small_tokens = min(MAX_SMALL_TOKENS, cache_tokens // 50)
        self._held = FootprintSet(self._chunk_tokens)  # by the running and the idle tickets
        self._places: Counter[str] = Counter()  # those tickets, by caller
        self._idle: dict[int, Ticket] = {}  # between turns, by `turn`; the longest idle first
        self._next_expiry = math.inf  # no idle place expires before this
        self._lapsed: dict[int, float] = {}  # by `turn`: when its place expired
        self._waiting: list[Ticket] = []
        self._sent_away: dict[int, Ticket] = {}  # by `turn`: they keep their turn for a retry
        self._queue_moved_at = -math.inf  # when a long wait last ended in a place

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def arrive(self, request: EngineRequest, now: float) -> Ticket:
        earlier = self._sent_away.get(request.affinity.this_turn)
        return Ticket(
            affinity=request.affinity,
            caller=request.context.caller.name,
            priority=request.priority,
            footprint=Footprint.of(request.generation, self._chunk_tokens),
            since=earlier.since if earlier else now,
            first_since=earlier.first_since if earlier else math.inf,
        )

    def try_admit(self, ticket: Ticket, now: float, force: bool = False) -> bool:
        """Admits a live conversation's next turn, or a request that harms nobody."""
        self._expire(now)
        previous_turn = ticket.affinity.previous_turn
        previous = self._idle.get(previous_turn) or self._idle.get(ticket.turn)
        ticket.continued = bool(previous or self._lapsed.pop(previous_turn, None) is not None)
        if not (ticket.continued or force or self._may_enter(ticket, self._queue(now), now)):
            if self._held.missing(ticket.footprint) <= self._small_tokens:
                ticket.keeps_place = False
            elif previous := self._rewritten(ticket):
                ticket.continued = True
            else:
                return False
        if previous:
            self._free(previous)
        self._admit(ticket, since=previous.since if previous else now)
        return True

    def wait(self, ticket: Ticket) -> None:
        self._sent_away.pop(ticket.turn, None)
        self._waiting.append(ticket)

    def stop_waiting(self, ticket: Ticket, hold_until: float) -> None:
        """Later arrivals stay behind it until `hold_until`, in case a retry is on its way."""
        self._waiting.remove(ticket)
        ticket.expires = hold_until
        self._sent_away[ticket.turn] = ticket

    def admit_waiting(self, now: float) -> list[Ticket]:
        """Admits the waiting tickets for which there is now room."""
        self._expire(now)
        admitted: list[Ticket] = []
        while True:
            queue = self._queue(now)
            present = (ticket for ticket in queue if ticket.expires == math.inf)
            ticket = next((t for t in present if self._may_enter(t, queue, now)), None)
            if ticket is None:
                return admitted
            self._waiting.remove(ticket)
            self._admit(ticket, since=now)
            admitted.append(ticket)

    def finish(self, ticket: Ticket, output_tokens: int, called_tool: bool, now: float) -> None:
        """Ends a turn. Its place is kept if another is likely, and nobody has a better claim."""
        keeps_place = ticket.keeps_place and not self._must_yield(ticket, now)
        self._free(ticket)
        if keeps_place and (hold_s := _hold_seconds(ticket, called_tool)):
            if twin := self._idle.get(ticket.turn):
                self._free(twin)
            ticket.footprint.private_tokens += output_tokens
            ticket.expires = now + hold_s
            self._hold(ticket)
            self._idle[ticket.turn] = ticket
            self._next_expiry = min(self._next_expiry, ticket.expires)
        elif keeps_place:  # taken for a one-shot request; if it is not, its cache is still there
            self._lapsed[ticket.turn] = now

    def census(self, now: float) -> Census:
        self._expire(now)
        queue = self._queue(now)
        wanted = sum(self._held.missing(ticket.footprint) for ticket in queue)
        return Census(
            live=self._places.total(),
            waiting=len(queue),
            usage=self._held.tokens / self._capacity,
            demand=(self._held.tokens + wanted) / self._capacity,
        )

    def _rewritten(self, ticket: Ticket) -> Ticket | None:
        """The place of a conversation whose client has compacted or edited its history, if just
        one idle place has its opening or its cache key."""
        key = ticket.affinity.conversation
        matches = [idle for idle in self._idle.values() if idle.affinity.conversation == key]
        return matches[0] if len(matches) == 1 else None

    def _queue(self, now: float) -> list[Ticket]:
        """By priority; then callers with fewer places first; then in order of arrival."""
        expected = [ticket for ticket in self._sent_away.values() if ticket.expires > now]
        return sorted(
            self._waiting + expected, key=lambda t: (-t.priority, self._places[t.caller], t.since)
        )

    def _may_enter(self, ticket: Ticket, queue: list[Ticket], now: float) -> bool:
        head = queue[0] if queue else ticket
        head.first_since = min(head.first_since, now)
        passes_head = (
            head.turn == ticket.turn
            or ticket.priority > head.priority
            or (ticket.priority == head.priority and now - head.first_since < RESERVE_AFTER_S)
        )
        fits = self._held.tokens + self._held.missing(ticket.footprint) <= FILL * self._capacity
        return passes_head and (fits or not self._places)

    def _must_yield(self, ticket: Ticket, now: float) -> bool:
        if not (queue := self._queue(now)):
            return False
        head = queue[0]
        if head.priority != ticket.priority:
            return head.priority > ticket.priority
        if self._places[ticket.caller] > self._places[head.caller] + 1:
            return True
        return now - max(head.since, ticket.since, self._queue_moved_at) > ROTATE_AFTER_S

    def _admit(self, ticket: Ticket, since: float) -> None:
        self._sent_away.pop(ticket.turn, None)
        if not ticket.continued and since > ticket.since:  # it has waited
            ticket.continued = bool(ticket.affinity.previous_turn)
            if since - ticket.since >= RESERVE_AFTER_S:
                self._queue_moved_at = since
        ticket.since = since
        self._hold(ticket)
        # Live conversations have outgrown the cache. vLLM evicts the least recently used.
        while self._held.tokens > self._capacity and self._idle:
            self._free(next(iter(self._idle.values())))

    def _hold(self, ticket: Ticket) -> None:
        self._held.add(ticket.footprint)
        self._places[ticket.caller] += 1

    def _free(self, ticket: Ticket) -> None:
        self._held.remove(ticket.footprint)
        self._places -= Counter([ticket.caller])
        if self._idle.get(ticket.turn) is ticket:
            del self._idle[ticket.turn]

    def _expire(self, now: float) -> None:
        if now >= self._next_expiry:
            for ticket in [ticket for ticket in self._idle.values() if ticket.expires <= now]:
                self._free(ticket)
                self._lapsed[ticket.turn] = ticket.expires
            self._next_expiry = min((t.expires for t in self._idle.values()), default=math.inf)
        while (
            self._lapsed
            and self._lapsed[oldest := next(iter(self._lapsed))] < now - RETURN_WITHIN_S
        ):
            del self._lapsed[oldest]
        for turn in [k for k, t in self._sent_away.items() if t.expires + KEEP_TURN_S <= now]:
            del self._sent_away[turn]


def _hold_seconds(ticket: Ticket, called_tool: bool) -> float:
    if called_tool:
        return HOLD_AFTER_CALL_S if ticket.affinity.previous_turn else HOLD_AFTER_FIRST_CALL_S
    return HOLD_AFTER_ANSWER_S if ticket.continued else 0.0
