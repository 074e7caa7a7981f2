"""The Ingress's calls to the Renderer and the Parser, which outlive the death of either."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from app.config.settings import Settings
from app.protocol.conversation import Json
from app.protocol.messages import Address, Affinity, Failure, Job, Piece, Submission
from app.renderer.history import opening_key
from app.transport import routing
from app.transport.channel import Inbox, Lost, NoAnswer, outcome_of
from app.transport.failover import Failover
from app.transport.routing import Route

PROBE_TIMEOUT_S = 3.0
PROBE_LIFE_S = 1.0


class Stages:
    def __init__(self, settings: Settings, renderer: Any, parser: Any) -> None:
        self._settings, self._renderer, self._parser = settings, renderer, parser
        self._render = routing.method_of(renderer, "render")
        self._reply = routing.method_of(parser, "reply")
        self._inbox = Inbox(Piece)
        self._probe: asyncio.Task[int | None] | None = None
        self._probed_at = 0.0
        self._context_length: int | None = None

    async def start(self) -> None:
        await self._inbox.listen()

    async def render(self, submission: Submission) -> Job:
        return await self._ask_renderer(self._render, submission)

    async def tokenize(self, submission: Submission) -> Json:
        return await self._ask_renderer(self._renderer.tokenize, submission)

    async def reply(self, job: Job, on_piece: Callable[[Piece], None]) -> None:
        journal = bytearray()

        def receive(piece: Piece) -> None:
            if piece.failure:
                raise piece.failure.error()
            on_piece(piece)
            journal.extend(piece.entry)

        def call(address: Address) -> Any:
            return routing.call(self._reply, job.reply.id, route, job, bytes(journal), address)

        failover, route = Failover("Parser", self._settings), Route(job.affinity)
        while True:
            try:
                # The Parser waits as long for an Engine, and its verdict is the more exact.
                return await self._inbox.follow(call, receive, failover.wait_s + 5)
            except Lost:
                failover.lost(len(journal))
            except NoAnswer:
                raise failover.no_replica() from None

    async def probe(self) -> int | None:
        """The context length, if every stage answers. Callers share one probe."""
        if self._probe is None or (
            self._probe.done() and time.monotonic() > self._probed_at + PROBE_LIFE_S
        ):
            self._probe = asyncio.create_task(self._ask_every_stage())
        return await asyncio.shield(self._probe)

    async def known_context_length(self) -> int | None:
        return self._context_length or await self.probe()

    async def _ask_every_stage(self) -> int | None:
        for _ in range(3):  # the first answer may come from a replica that has just died
            routing.enter("probe")
            calls = self._renderer.ready.remote(), self._parser.context_length.remote()
            try:
                async with asyncio.timeout(PROBE_TIMEOUT_S):
                    await calls[0]
                    self._context_length = await calls[1]
                return self._context_length
            except Exception as error:
                for call in calls:
                    call.cancel()
                if isinstance(error, TimeoutError):
                    break
            finally:
                self._probed_at = time.monotonic()
        return None

    async def _ask_renderer(self, method: Any, submission: Submission) -> Any:
        failover = Failover("Renderer", self._settings)
        route = Route(Affinity(opening_key(submission.body)))
        while True:
            response = routing.call(method, submission.id, route, submission)
            try:
                async with asyncio.timeout(failover.wait_s):
                    result = await outcome_of(response)
            except Lost:
                failover.lost(0)
            except (TimeoutError, NoAnswer):
                response.cancel()
                raise failover.no_replica() from None
            else:
                if isinstance(result, Failure):
                    raise result.error()
                return result
