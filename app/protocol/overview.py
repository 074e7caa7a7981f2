"""What the owner of the session table shows an operator."""

from msgspec import Struct


class EngineOverview(Struct):
    name: str
    answering: bool
    sessions: int
    cache_tokens: int
    held_tokens: int  # by its sessions
    fullness: float  # 1 when it admits no new session
    first_token_delay_s: float
    nodes: list[str]  # their names and addresses
    draining: bool
    is_empty: bool  # it has no session and no request, and gets none


class SessionOverview(Struct):
    id: int
    caller: str
    state: str
    engine: str
    tokens: int
    running: bool
    idle_s: float
    waited_s: float
    position: int  # in the queue, from 1; 0 if it is not in it
    reason: str  # why it waits
    keys: list[int]  # its latest, by which an Ingress finds its requests


class Sample(Struct, array_like=True):
    at: int  # Unix time
    live: int
    waiting: int  # paused ones too
    fullness: float


class Overview(Struct):
    engines: list[EngineOverview] = []
    counts: dict[str, int] = {}  # of sessions, by state
    sessions: list[SessionOverview] = []
    history: list[Sample] = []
    target_tokens_per_s: float = 0  # the Engines', which changes without a restart
