"""A session, its states, and the moves between them.

A session is all that one agent does for one person: its turns, subagents, forks, retries,
compactions and side questions. An agent resends its whole history at every turn, so once more
sessions work than the KV cache holds, each is evicted just before its next turn, and every turn is
a full prefill. A session therefore needs a place on an Engine, and a new one waits for it.

    WAITING ─► RESERVED ─► LIVE ◄─► PAUSED      No move leads from an admitted state back to
       ▲                   │ │        ▲         WAITING, but through YIELDED, which a session
       └───── YIELDED ◄────┘ └► LAPSED┘         enters only between two tasks, or through ENDED.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

HOLD_S = 600.0  # a place is kept for this long after the session's last request
SHORT_HOLD_S = 30.0  # the same, for what may well be a one-shot request that called a tool
WORKING_S = 120.0  # a session that was active this recently is working
RESERVATION_S = 45.0  # a place is kept for this long for a retry, whose Retry-After is shorter
EXPECTED_S = 90.0  # a waiting session that has been silent for longer is passed over
PRESENT_S = 12.0  # an open request asks more often than this
KEEP_TURN_S = 600.0  # how long a silent waiting session keeps its turn
REMEMBER_S = 86_400.0  # how long a session that has had a place returns ahead of new ones
BETWEEN_TASKS_S = 5.0  # an answer that is followed sooner was a subagent's, or a compaction's


class State(Enum):
    WAITING = auto()  # new, and in the queue, with or without an open request
    RESERVED = auto()  # new, with a place that waits for its retry
    LIVE = auto()  # it has a place, and its requests go straight to its Engine
    PAUSED = auto()  # admitted, and in the queue ahead of every new session
    LAPSED = auto()  # admitted, and silent for so long that its place was freed
    YIELDED = auto()  # a session with a better claim took its place between two tasks
    ENDED = auto()  # by an operator, or by its own key
    FORGOTTEN = auto()


class Event(Enum):
    REQUEST = auto()  # one of its requests has come to the owner
    WORKED = auto()  # it turns out to be working, on an Engine that had not heard of its last move
    ROOM = auto()  # its turn has come, and an Engine has room
    DISPLACED = auto()  # its Engine is gone, or the sessions there have outgrown the cache
    OUTRANKED = auto()
    END = auto()
    TIMEOUT = auto()


# An event that a state does not list leaves it as it is.
MOVES: dict[State, dict[Event, State]] = {
    State.WAITING: {
        Event.ROOM: State.RESERVED,
        Event.WORKED: State.PAUSED,
        Event.TIMEOUT: State.FORGOTTEN,
    },
    State.RESERVED: {
        Event.REQUEST: State.LIVE,
        Event.DISPLACED: State.WAITING,
        Event.TIMEOUT: State.WAITING,
    },
    State.LIVE: {
        Event.DISPLACED: State.PAUSED,
        Event.OUTRANKED: State.YIELDED,
        Event.TIMEOUT: State.LAPSED,
    },
    State.PAUSED: {Event.ROOM: State.LIVE, Event.TIMEOUT: State.LAPSED},
    State.LAPSED: {
        Event.REQUEST: State.PAUSED,
        Event.WORKED: State.PAUSED,
        Event.TIMEOUT: State.FORGOTTEN,
    },
    State.YIELDED: {
        Event.REQUEST: State.WAITING,
        Event.WORKED: State.PAUSED,
        Event.TIMEOUT: State.FORGOTTEN,
    },
    State.ENDED: {Event.REQUEST: State.WAITING, Event.TIMEOUT: State.FORGOTTEN},
}
for _moves in MOVES.values():
    _moves[Event.END] = State.ENDED
WITH_A_PLACE = (State.RESERVED, State.LIVE)


@dataclass(eq=False, slots=True)
class Session:
    id: int
    caller: str
    priority: int
    state: State
    moved_at: float
    queued_at: float
    named: bool = True
    engine: str = ""  # where it lives, or last lived
    keys: dict[int, None] = field(default_factory=dict)  # the least recently used first
    asked_at: float = -REMEMBER_S  # when a request last came to the owner
    resumed_at: float = -REMEMBER_S  # when it last got its place back after having waited
    # The rest is as its Engine last reported it; see `SessionReport`.
    tokens: int = 0
    peak_tokens: int = 0
    branches: int = 1
    shared_tokens: int = 0
    shared_prefix: int = 0
    turns: int = 0
    running: bool = False
    mid_task: bool = True
    active_at: float = 0.0

    def is_working(self, now: float) -> bool:
        return self.running or now - self.active_at < WORKING_S

    def is_present(self, now: float) -> bool:
        return now - self.asked_at < PRESENT_S

    def is_expected(self, now: float) -> bool:
        return now - self.asked_at < EXPECTED_S

    def is_between_tasks(self, now: float) -> bool:
        return not (self.running or self.mid_task) and now - self.active_at >= BETWEEN_TASKS_S

    def hold_s(self, small_tokens: int) -> float:
        """An application sends thousands of conversations that never return, and names none. One
        that has had a single turn, or is cheap to prefill again, must not keep a place for long.
        If it does return, it is ahead of every new session."""
        if self.named or (self.turns > 1 and self.peak_tokens > small_tokens):
            return HOLD_S
        return SHORT_HOLD_S if self.mid_task else 0.0

    def times_out_at(self, small_tokens: int, now: float) -> float:
        match self.state:
            case State.WAITING:
                return self.asked_at + KEEP_TURN_S
            case State.RESERVED:
                return self.moved_at + RESERVATION_S
            case State.LIVE | State.PAUSED:
                is_open = self.running or (self.state is State.PAUSED and self.is_present(now))
                return (now + 1 if is_open else self.active_at) + self.hold_s(small_tokens)
            case _:
                return self.moved_at + REMEMBER_S
