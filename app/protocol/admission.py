"""What the Parsers and the Engines exchange with the owner of the session table.

They share no clock, so each time in a message is an age in seconds.
"""

import math
from enum import Enum

from msgspec import Struct, field

from app.protocol.messages import Affinity


class Arrival(Struct):
    """Parser to owner: a request whose Engine the Parser does not know."""

    affinity: Affinity
    caller: str
    priority: int
    prompt_tokens: int
    may_call_tools: bool
    patience_s: float = 0.0  # how long it asks to be held in the queue, if it is a retry
    admitted: bool = False  # the Parser has seen its session hold a place
    resumed: bool = False  # it has begun to run, and lost its Engine or its Parser
    split_from: int = 0  # a session that is too large to take in this request's conversation
    lost: frozenset[str] = frozenset()  # Engines on which it has just failed


class Verdict(Enum):
    PLACED = "placed"  # run it on its session's Engine
    ONE_SHOT = "one_shot"  # run it on any Engine; it takes no place
    PAUSED = "paused"  # its session is admitted, and waits its turn
    QUEUED = "queued"  # its session is new, and the server is full
    NO_ENGINE = "no_engine"  # its session is new, and no Engine works


class Decision(Struct):
    """Owner to Parser."""

    verdict: Verdict
    session: int = 0
    engine: str = ""
    is_new: bool = False  # none of the session's turns has run yet
    position: int = 0  # in the queue, from 1; 0 if the queue itself is full
    waited_s: float = 0.0  # since the session's first request
    expected_wait_s: float = math.inf
    replica_loading: bool = False
    one_shot_tokens: int = 0  # a request up to this size that can call no tool need not ask

    def is_worth_waiting(self, seconds: float) -> bool:
        """Whether a queued request that can wait so long should, or be refused at once."""
        return self.expected_wait_s < seconds


class SessionReport(Struct):
    session: int
    caller: str
    priority: int
    keys: list[int]  # by which its next requests are recognized
    has_place: bool
    tokens: int  # of KV cache, over all its branches
    branches: int
    shared_tokens: int  # of those, a prefix that another session holds too
    shared_prefix: int  # that prefix's hash
    turns: int
    running: bool
    mid_task: bool  # some branch has called a tool, and has yet to return with the result
    idle_s: float


class QueuedSession(Struct):
    """A copy of a queue entry, which Engines keep for the owner's successor."""

    session: int
    caller: str
    priority: int
    keys: list[int]
    tokens: int
    admitted: bool
    waited_s: float
    silent_s: float


class Orders(Struct):
    """Owner to Engine, once a second."""

    engine: str
    owner_started_at: float  # in a rollout there are two owners, and the later one is obeyed
    places: set[int] | None = None  # the sessions that live there; None asks for a full report
    demand: float = 0.0  # for the autoscaler: its charges and its part of the queue, in caches
    is_draining: bool = False  # an operator wants it empty
    is_closed: bool = False  # it is draining, and another Engine can take new work
    usage: float = 0.0  # the share of its cache that its sessions hold
    waiting: int = 0  # these three are given to one Engine, so that its metrics add up
    paused: int = 0
    queue: list[QueuedSession] = []


class Location(Struct):
    """What an operator takes down when they stop an Engine."""

    nodes: list[str] = []  # the names and addresses of those that it runs on
    gang: str = ""


class EngineReport(Struct):
    """Engine to owner, in answer to its orders."""

    engine: str
    cache_tokens: int
    state_tokens: int = 0  # what each branch takes besides its tokens
    admits_all: bool = False  # `admit_by_conversation` is off
    first_token_delay_s: float = 0.0  # the longest that a running turn has been without one
    target_tokens_per_s: float = 0.0
    open_requests: int = 0
    location: Location = field(default_factory=Location)
    is_draining: bool = False  # these two repeat its last orders
    is_closed: bool = False
    sessions: list[SessionReport] = []
    queue: list[QueuedSession] = []  # only in a full report
