"""Waiting for a place in the KV cache. `ledger.py` decides who gets one."""

import asyncio
from collections.abc import Callable

from app.admission.ledger import Census, Ledger, Ticket
from app.protocol.messages import EngineRequest
from app.protocol.stream import Outcome
from app.util.clock import Clock

MAX_WAITING = 1_000  # each holds its prompt in memory
RETRY_GRACE_S = 5.0  # how long a request that was sent away still keeps others behind it
RECHECK_S = 1.0  # places also free up by expiring


class ConversationQueue:
    def __init__(self, cache_tokens: int, clock: Clock) -> None:
        self._ledger, self._clock = Ledger(cache_tokens), clock
        self._admissions: dict[Ticket, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def enter(
        self, request: EngineRequest, force: bool, on_wait: Callable[[], None]
    ) -> Ticket | Outcome:
        """A ticket to give back to `leave`, or why the request must try again. `force` admits
        it whatever that evicts."""
        ledger, now = self._ledger, self._now()
        ticket = ledger.arrive(request, now)
        if ledger.try_admit(ticket, now, force):
            return ticket
        if ledger.waiting >= MAX_WAITING:
            return Outcome.FULL
        if request.wait_s <= 0:
            return Outcome.NO_PLACE
        on_wait()
        return await self._wait(ticket, request.wait_s)

    def leave(self, ticket: Ticket, output_tokens: int, called_tool: bool) -> None:
        self._ledger.finish(ticket, output_tokens, called_tool, self._now())
        self._admit_waiting()

    def census(self) -> Census:
        return self._ledger.census(self._now())

    async def _wait(self, ticket: Ticket, wait_s: float) -> Ticket | Outcome:
        admission = self._admissions[ticket] = asyncio.Event()
        self._ledger.wait(ticket)
        self._admit_waiting()
        try:
            async with asyncio.timeout(wait_s):
                await admission.wait()
        except TimeoutError:
            pass
        except asyncio.CancelledError:
            if admission.is_set():
                self.leave(ticket, output_tokens=0, called_tool=False)
            raise
        finally:
            del self._admissions[ticket]
            if not admission.is_set():
                self._ledger.stop_waiting(ticket, hold_until=self._now() + RETRY_GRACE_S)
        return ticket if admission.is_set() else Outcome.NO_PLACE

    def _admit_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._ledger.waiting:
            for ticket in self._ledger.admit_waiting(self._now()):
                self._admissions[ticket].set()
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._clock.real_seconds(RECHECK_S), self._admit_waiting)

    def _now(self) -> float:
        return self._clock.now()
