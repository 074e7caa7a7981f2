"""The owner of the session table. It polls the Engines, and answers the Parsers.

It holds nothing that the Engines cannot give back, so it may die at any time. The turns of
admitted sessions do not pass through it, and go on meanwhile.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from app.admission.overview import Overviews
from app.admission.sessions import State
from app.admission.table import SessionTable
from app.protocol.admission import Arrival, Decision, EngineReport, Orders
from app.protocol.overview import Overview
from app.transport.deployment import CallInterrupted, Deployment
from app.transport.picker import Route
from app.util.clock import Clock

POLL_PERIOD_S = 1.0
MIN_POLL_PERIOD_S = 0.05  # real seconds, under a clock that runs fast
POLL_TIMEOUT_S = 4.0
STATUS_PERIOD_S = 3.0
WAIT_S = 5.0  # the longest that a call waits for a place; the Parser then asks again

logger = logging.getLogger("ray.serve")


class ReplicaCounts(NamedTuple):
    running: int
    loading: int


class Owner:
    def __init__(
        self,
        engines: Deployment,
        family: str,
        clock: Clock,
        count_replicas: Callable[[], Awaitable[ReplicaCounts]],
    ) -> None:
        self.table = SessionTable()
        self._overviews = Overviews(self.table)
        self._engines, self._family, self._clock = engines, family, clock
        self._count_replicas, self._counts = count_replicas, ReplicaCounts(0, 0)
        self._started_at = time.time()
        self._polls: dict[str, asyncio.Task[None]] = {}
        self._replicas: frozenset[str] = frozenset()  # as Serve's router last listed them
        self._unheard: set[str] | None = None  # the Engines whose first report is due
        self._recovered, self._ticked = asyncio.Event(), asyncio.Event()
        self._loops = [asyncio.create_task(loop) for loop in (self._tick(), self._watch_serve())]

    async def ask(self, arrival: Arrival, waiting_session: int = 0) -> Decision:
        """With `waiting_session`, it first waits a few seconds for that session's place."""
        await self._recovered.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._clock.real_seconds(WAIT_S)):
                while waiting_session and not self.table.has_place(waiting_session):
                    await self._ticked.wait()
        decision = self.table.request(arrival, self._clock.now())
        decision.replica_loading = self._counts.loading > 0
        decision.one_shot_tokens = self.table.sizes.one_shot if self.table.rooms else 0
        return decision

    async def status(self) -> Overview:
        return self._overviews.status(self._clock.now())

    async def sessions(self, caller: str | None) -> Overview:
        return self._overviews.sessions(caller, self._clock.now())

    async def end_session(self, session: int, caller: str | None) -> list[int] | None:
        return self.table.end(session, caller, self._clock.now())

    async def drain(self, target: str, is_on: bool) -> list[str]:
        await self._recovered.wait()
        return self.table.drain(target, is_on)

    async def check_health(self) -> None:
        for loop in self._loops:
            if loop.done():
                loop.result()

    def stop(self) -> None:
        for task in (*self._loops, *self._polls.values()):
            task.cancel()

    async def _tick(self) -> None:
        while True:
            if self._recovered.is_set():
                self.table.tick(self._clock.now())
                self._overviews.sample(time.time(), self._clock.now())
                self._ticked.set()
                self._ticked = asyncio.Event()
            for engine in self._replicas - self._polls.keys():  # a frozen one holds up no other
                self._start_poll(engine)
            await asyncio.sleep(max(MIN_POLL_PERIOD_S, self._clock.real_seconds(POLL_PERIOD_S)))

    async def _watch_serve(self) -> None:
        """Polls find every other Engine once one is known. Serve takes a call that no replica can
        answer as a reason to scale up from zero, so one is made only if somebody waits."""
        while True:
            queued = self.table.sessions.in_state(State.WAITING, State.PAUSED)
            is_wanted = any(session.is_expected(self._clock.now()) for session in queued)
            if is_wanted or not self._replicas:
                self._counts = await self._count_replicas()
            if not self._replicas and (is_wanted or self._counts.running):
                await self._poll("")
            if not self._replicas:
                self._recovered.set()
            await asyncio.sleep(max(MIN_POLL_PERIOD_S, self._clock.real_seconds(STATUS_PERIOD_S)))

    def _start_poll(self, engine: str) -> None:
        poll = self._polls[engine] = asyncio.create_task(self._poll(engine))
        poll.add_done_callback(lambda _: self._polls.pop(engine))

    async def _poll(self, engine: str) -> None:
        """Without a name, it only learns which Engines there are."""
        route, now = Route(preferred=engine), self._clock.now()
        try:
            async with asyncio.timeout(POLL_TIMEOUT_S):
                report = await self._send(self.table.orders(engine, self._started_at, now), route)
        except (CallInterrupted, TimeoutError):
            self.table.suspect(engine)
        else:
            if route.replica == engine and report:
                self.table.report(report, self._clock.now())
            elif route.replica == engine:
                self._remove(engine)
        self._note_replicas(route.replicas, heard=engine)

    async def _send(self, orders: Orders, route: Route) -> EngineReport | None:
        return await self._engines.call("report", "admission", route, self._family, orders)

    def _note_replicas(self, replicas: frozenset[str], heard: str) -> None:
        new, self._replicas = replicas - self._replicas, replicas
        for engine in self.table.rooms.keys() - replicas:
            self._remove(engine)
        for engine in new - self._polls.keys():
            self._start_poll(engine)
        self._unheard = set(replicas) if self._unheard is None else self._unheard & replicas
        self._unheard.discard(heard)
        if not self._unheard:
            self._recovered.set()

    def _remove(self, engine: str) -> None:
        if room := self.table.rooms.get(engine):
            logger.info("Engine %s is gone; moving its %d sessions", engine, len(room.sessions))
            self.table.remove_engine(engine, self._clock.now())
