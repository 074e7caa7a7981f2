"""A Parser's side of admission: it remembers where sessions live, and asks the owner otherwise."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from app.protocol.admission import Arrival, Decision, Verdict
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.messages import Ticket
from app.transport.deployment import CallInterrupted
from app.util.cache import Cache
from app.util.clock import Clock

MEMORY_BYTES = 32 << 20
MAX_RETRY_AFTER_S = 30.0  # OpenAI's and Anthropic's SDKs ignore a Retry-After of over a minute
NEW_SESSION_WAIT_S = 60.0  # for any Engine at all, or for the owner
OWNER_RETRY_S = 0.2
RETRY_GAP_S = 0.5  # a session that was queued this long before a request came is retrying


class OwnerOfPlaces(Protocol):
    async def ask(self, arrival: Arrival, waiting_session: int = 0) -> Decision:
        """Raises `CallInterrupted` if the owner has died. The next call reaches a new one."""


class OwnerClient(OwnerOfPlaces, Protocol):
    async def call(self, method: str, *args: object) -> Any:
        """Any other method of `Owner`."""

    async def check_health(self) -> None:
        """Replaces an owner that has died or hangs."""


class Gate:
    def __init__(self, owner: OwnerOfPlaces, clock: Clock, admission_wait_s: float) -> None:
        self._owner, self._clock, self._admission_wait_s = owner, clock, admission_wait_s
        self._sessions: Cache[int, int] = Cache(MEMORY_BYTES)  # by the keys of their requests
        self._engines: Cache[int, str] = Cache(MEMORY_BYTES // 4)  # by session
        self._one_shot_tokens = 0

    def remembered(self, arrival: Arrival) -> Ticket | None:
        """Where the request can go without asking. The Engine checks that this is still right."""
        session = next(filter(None, map(self._sessions.get, arrival.affinity.keys)), 0)
        if engine := self._engines.get(session):
            arrival.admitted = True
            self._remember(arrival, session, replace=False)
            return Ticket(session, engine)
        is_one_shot = not arrival.may_call_tools and arrival.prompt_tokens <= self._one_shot_tokens
        return Ticket() if is_one_shot and not arrival.affinity.names else None

    async def ask(
        self, arrival: Arrival, resume_wait_s: float, on_wait: Callable[[bool], None]
    ) -> Ticket:
        """Waits for a place, or raises the error for the client. `on_wait` is told whether the
        request is sure to be served, which is when its response may start."""
        arrived_at, session = self._clock.now(), 0
        unserved_since = time.monotonic()
        while True:
            try:
                decision = await self._owner.ask(arrival, session)
            except CallInterrupted:
                await asyncio.sleep(OWNER_RETRY_S)
                decision = Decision(Verdict.NO_ENGINE)
            else:
                arrival.lost, self._one_shot_tokens = frozenset(), decision.one_shot_tokens
            session, is_admitted = decision.session, decision.verdict is Verdict.PAUSED
            match decision.verdict:
                case Verdict.ONE_SHOT:
                    return Ticket()
                case Verdict.PLACED:
                    self._remember(arrival, session, replace=not arrival.split_from)
                    self._engines.put(session, decision.engine, len(decision.engine))
                    return Ticket(session, decision.engine, is_fresh=True, is_new=decision.is_new)
                case Verdict.QUEUED if not self._waits(arrival, decision, arrived_at):
                    raise self._server_full(decision)
            if decision.one_shot_tokens and decision.verdict is not Verdict.NO_ENGINE:
                unserved_since = time.monotonic()  # some Engine works, so its turn will come
            is_owed = is_admitted or arrival.resumed or (arrival.admitted and not session)
            if time.monotonic() - unserved_since > (
                resume_wait_s if is_owed else NEW_SESSION_WAIT_S
            ):
                loading = " A replica is loading." if decision.replica_loading else ""
                message = f"No Engine replica became available in time.{loading}"
                raise self._retry_later(503, message, ErrorCode.UNAVAILABLE, MAX_RETRY_AFTER_S)
            on_wait(is_admitted)

    def _waits(self, arrival: Arrival, decision: Decision, arrived_at: float) -> bool:
        """A client that has few retries may ask for each to be held. Its first request is refused
        at once all the same, so that the person sees why."""
        open_s = self._clock.now() - arrived_at
        if decision.waited_s > open_s + RETRY_GAP_S and open_s < arrival.patience_s:
            return True
        return decision.is_worth_waiting(self._admission_wait_s - open_s)

    def _remember(self, arrival: Arrival, session: int, replace: bool) -> None:
        for key in arrival.affinity.keys:
            if replace or key == arrival.affinity.this_turn or not self._sessions.get(key):
                self._sessions.put(key, session, 0)

    def _server_full(self, decision: Decision) -> ApiError:
        place = (
            f"This session is number {decision.position} in the queue, and a retry keeps its turn."
            if decision.position
            else "So is the queue for it."
        )
        loading = "Another replica is" if decision.replica_loading else "No other replica is"
        message = f"The server is full. {place} {loading} loading."
        return self._retry_later(429, message, ErrorCode.SERVER_FULL, decision.expected_wait_s)

    def _retry_later(self, status: int, message: str, code: ErrorCode, wait_s: float) -> ApiError:
        seconds = max(1, math.ceil(self._clock.real_seconds(min(wait_s, MAX_RETRY_AFTER_S))))
        # Codex reads the delay from these words.
        error = ApiError(status, f"{message} Please try again in {seconds}s.", code=code)
        error.retry_after_s = seconds
        return error
