"""What one Ingress replica remembers of its requests, for `/admin`. It holds no prompts."""

import time
from collections import Counter, deque
from collections.abc import Collection, Set

from msgspec import Struct
from msgspec.structs import asdict

from app.admission.overview import SAMPLE_PERIOD_S, SAMPLES
from app.ingress.telemetry.record import MAX_LOGGED_CHARS, RequestRecord
from app.protocol.errors import ApiError, ErrorCode

RECENT_REQUESTS = 200
LISTED_OPEN_REQUESTS = 500
CONVERSATIONS = 4_000
MIN_TIMED_TOKENS = 16  # a shorter reply says little about speed


class RequestRow(Struct, gc=False):
    id: str
    key: str
    client: str
    path: str
    started_at: float
    state: str  # an open request's phase, or an ended one's outcome
    open: bool
    error: str  # its code or its field; a message might quote the request
    tokens: dict[str, int]
    tokens_per_s: float | None
    seconds: dict[str, float]
    adaptations: list[str]


class LastTurn(Struct, array_like=True, gc=False):
    key: str
    at: float
    client: str
    hit_rate: float | None
    tokens_per_s: float | None


class Listing(Struct):
    requests: list[RequestRow]
    last_turns: dict[int, LastTurn]  # by `Affinity.conversation`


class Activity:
    def __init__(self, open_requests: Set[RequestRecord]) -> None:
        self._open = open_requests
        self._recent: deque[RequestRow] = deque(maxlen=RECENT_REQUESTS)
        self._last_turns: dict[int, LastTurn] = {}  # the least recent first
        self._traffic: dict[int, Counter[str]] = {}  # by the Unix time at which a period starts

    def count(self, counts: Counter[str]) -> None:
        start = int(time.time() // SAMPLE_PERIOD_S * SAMPLE_PERIOD_S)
        if start not in self._traffic:
            oldest = start - SAMPLE_PERIOD_S * SAMPLES
            self._traffic = {at: c for at, c in self._traffic.items() if at > oldest}
            self._traffic[start] = Counter()
        self._traffic[start].update(counts)

    def ended(self, request: RequestRecord) -> None:
        self._recent.append(row := _row(request, is_open=False))
        if row.tokens_per_s:
            timed_ms = round(1000 * row.seconds["decode"])
            self.count(Counter(timed_tokens=row.tokens["completion"], timed_ms=timed_ms))
        if request.conversation:
            self._last_turns.pop(request.conversation, None)
            self._last_turns[request.conversation] = _last_turn(row)
            if len(self._last_turns) > CONVERSATIONS:
                del self._last_turns[next(iter(self._last_turns))]

    def traffic(self) -> dict[int, Counter[str]]:
        return self._traffic

    def listing(self, key: str | None) -> Listing:
        """`key` is the name of the one whose requests may be seen; None for all."""
        turns = {c: turn for c, turn in self._last_turns.items() if key in (None, turn.key)}
        rows = []
        for request in self._open_of(key)[:LISTED_OPEN_REQUESTS]:
            rows.append(row := _row(request, is_open=True))
            if row.tokens_per_s or request.conversation not in turns:
                turns[request.conversation] = _last_turn(row)
        return Listing(rows + [row for row in self._recent if key in (None, row.key)], turns)

    def cancel(self, key: str | None, id: str, conversations: Collection[int]) -> int:
        """Ends the request with that id, and those of the conversations. Returns how many."""
        chosen = [
            r for r in self._open_of(key) if r.exchange.id == id or r.conversation in conversations
        ]
        for request in chosen:
            error = ApiError(
                400, "The request was cancelled through /admin.", None, ErrorCode.CANCELLED
            )
            request.exchange.interrupt(error)
        return len(chosen)

    def _open_of(self, key: str | None) -> list[RequestRecord]:
        """Only those that have been rendered: the others are over in a moment, or run no model."""
        rendered = (r for r in self._open if r.conversation and key in (None, r.key.name))
        return sorted(rendered, key=lambda request: request.exchange.arrived)


def _row(request: RequestRecord, is_open: bool) -> RequestRow:
    usage, times, error = request.progress.usage, request.times(), request.error
    is_timed = usage.completion >= MIN_TIMED_TOKENS and times.get("decode", 0) > 0
    agent = request.exchange.headers.get(b"user-agent", b"")[:MAX_LOGGED_CHARS]
    return RequestRow(
        id=request.exchange.id,
        key=request.key.name,
        client=agent.partition(b" (")[0].decode(errors="replace"),
        path=request.exchange.path[:MAX_LOGGED_CHARS],
        started_at=time.time() - request.age_s,
        state=request.progress.phase.value if is_open else request.ending.value,
        open=is_open,
        error=str(error.code or error.param or error.status)[:MAX_LOGGED_CHARS] if error else "",
        tokens=asdict(usage),
        tokens_per_s=round(usage.completion / times["decode"], 1) if is_timed else None,
        seconds={name: round(seconds, 3) for name, seconds in times.items()},
        adaptations=list(request.adaptations),
    )


def _last_turn(row: RequestRow) -> LastTurn:
    is_known = "first_token" in row.seconds and row.tokens["prompt"]
    hit_rate = round(row.tokens["cached"] / row.tokens["prompt"], 3) if is_known else None
    return LastTurn(row.key, row.started_at, row.client, hit_rate, row.tokens_per_s)
