"""One attempt at a call to another stage.

A request keeps an ordinary handle call open, so Serve routes, counts, cancels and drains it. An
item streamed through a handle costs about a millisecond, so tokens use a separate TCP connection.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from app.protocol.stream import Outcome
from app.transport.connection import Received
from app.transport.deployment import CallInterrupted, Deployment
from app.transport.inbox import Inbox, OnItem, Stream
from app.transport.picker import Route

PING_AFTER_S = 0.5  # a call that has had no answer for this long has its replica pinged
PING_TIMEOUT_S = 1.5
PING_GIVE_UP_S = 120.0  # by then Serve's health checks have replaced a frozen replica
LAST_ITEM_S = 10.0  # how long a stream's items may trail behind the return of its call


class StageClient:
    """A frozen replica still accepts connections, and Serve needs over a minute to notice it. So a
    call that gets no answer pings its replica, and moves to another if the ping gets none."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._pings: dict[str, asyncio.Task[None]] = {}
        self._frozen: set[str] = set()
        self._calls: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly

    async def call(
        self, method: str, request_id: str, route: Route, *args: object, timeout_s: float
    ) -> Any:
        """The method's result. Raises `CallInterrupted`."""
        call = self._start(method, request_id, route, *args)
        try:
            await self._wait_for_answer([call], route, timeout_s)
            return call.result()
        finally:
            call.cancel()

    async def probe(self, method: str, timeout_s: float) -> tuple[Any, Route]:
        """The first replica's answer that is not None, or None if each has been asked in vain."""
        route = Route()
        while True:
            with contextlib.suppress(CallInterrupted):
                if (
                    answer := await self.call(method, "probe", route, timeout_s=timeout_s)
                ) is not None:
                    return answer, route
            if not route.untried:
                return None, route

    async def stream(
        self,
        method: str,
        request_id: str,
        route: Route,
        *args: object,
        inbox: Inbox[Received],
        on_item: OnItem[Received],
        timeout_s: float,
    ) -> Outcome:
        """Passes the call's items to `on_item`, which ends the stream after the last one.
        `timeout_s` limits the wait for the first. A `Failed` item is raised as its error."""
        with inbox.open(on_item) as stream:
            call = self._start(method, request_id, route, *args, stream.address)
            call.add_done_callback(_ending(stream))
            try:
                await self._wait_for_answer([stream.answered, stream.ended], route, timeout_s)
                return await stream.ended
            except CallInterrupted as interruption:
                return interruption.outcome
            finally:
                stream.ended.cancel()
                if not stream.ended_by_callee:
                    call.cancel()

    def _start(
        self, method: str, request_id: str, route: Route, *args: object
    ) -> asyncio.Task[Any]:
        route.tried |= self._frozen
        call = asyncio.create_task(self._deployment.call(method, request_id, route, *args))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def _wait_for_answer(
        self, answers: list[asyncio.Future[Any]], route: Route, timeout_s: float
    ) -> None:
        async def answered_within(seconds: float) -> bool:
            done, _ = await asyncio.wait(answers, timeout=seconds, return_when="FIRST_COMPLETED")
            return bool(done)

        now = asyncio.get_running_loop().time
        deadline = now() + timeout_s
        while not await answered_within(PING_AFTER_S):
            if now() > deadline:
                raise CallInterrupted(Outcome.NO_REPLICA)
            if route.untried:
                if route.replica in self._frozen:
                    raise CallInterrupted(Outcome.UNRESPONSIVE)
                if route.replica not in self._pings:
                    self._pings[route.replica] = asyncio.create_task(self._ping(route.replica))

    async def _ping(self, replica: str) -> None:
        """The replica counts as frozen from the ping's timeout until it answers or is replaced."""
        timer = asyncio.get_running_loop().call_later(PING_TIMEOUT_S, self._frozen.add, replica)
        try:
            with contextlib.suppress(CallInterrupted, TimeoutError):
                async with asyncio.timeout(PING_GIVE_UP_S):
                    await self._deployment.call("ready", "ping", Route(preferred=replica))
        finally:
            timer.cancel()
            self._frozen.discard(replica)
            del self._pings[replica]


def _ending(stream: Stream[Received]) -> Callable[[asyncio.Task[Outcome]], None]:
    """A callback that ends the stream if its call ends first."""

    def on_return(call: asyncio.Task[Outcome]) -> None:
        error = None if call.cancelled() else call.exception()
        if isinstance(error, CallInterrupted):
            stream.end(error.outcome)
        elif error:
            stream.fail(error)
        elif call.cancelled() or call.result() is Outcome.LOST:
            stream.end(Outcome.LOST)
        elif not stream.ended.done():
            timer = asyncio.get_running_loop().call_later(LAST_ITEM_S, stream.end, Outcome.LOST)
            stream.ended.add_done_callback(lambda _: timer.cancel())

    return on_return
