"""A completions request with a list of prompts. Each takes its own way through the stages."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import astuple, replace

from app.api.completions.batch import MergedReply
from app.ingress.stages import Stages
from app.ingress.telemetry.record import RequestRecord
from app.protocol.errors import ApiError
from app.protocol.events import Usage
from app.protocol.messages import Job, Submission
from app.protocol.progress import Phase, Progress

MOST_CHOICES = 16  # at a time, so that a list weighs no more than a request's `n` may by default


class PromptList:
    def __init__(self, stages: Stages, request: RequestRecord) -> None:
        self._stages, self._request = stages, request
        self._jobs: list[Job] = []
        self._running: dict[int, Progress] = {}
        self._ended = Usage()

    async def render(self, submission: Submission, bodies: Iterable[bytes]) -> None:
        """All are rendered first, so that a bad prompt is a 400 before any event."""
        for number, body in enumerate(bodies):
            context = replace(submission.context, id=f"{submission.context.id}-{number}")
            single = replace(submission, context=context, body=body)
            try:
                self._jobs.append(await self._stages.render(single, self._request.progress))
            except ApiError as error:
                error.message += f" (prompt {number} of the list)"
                raise

    async def reply(self) -> None:
        exchange, spec = self._request.exchange, self._jobs[0].reply
        merged = MergedReply(exchange.id, spec.n)
        if not spec.stream:
            await self._generate(merged.add_whole)
            return await exchange.respond(merged.whole())

        async def produce() -> None:
            await self._generate(lambda number, data: exchange.write(merged.events(number, data)))
            exchange.write(merged.last_events())

        return await exchange.stream(produce())

    async def _generate(self, write: Callable[[int, bytes], None]) -> None:
        waiting = iter(range(len(self._jobs)))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(max(1, MOST_CHOICES // self._jobs[0].reply.n)):
                    group.create_task(self._take_turns(waiting, write))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._request.progress.phase = Phase.COMPLETE

    async def _take_turns(
        self, waiting: Iterator[int], write: Callable[[int, bytes], None]
    ) -> None:
        for number in waiting:
            await self._generate_one(number, write)

    async def _generate_one(self, number: int, write: Callable[[int, bytes], None]) -> None:
        request, own = self._request, Progress()
        self._running[number] = own

        def on_data(data: bytes) -> None:
            self._count()
            write(number, data)

        def on_phase(phase: Phase) -> None:
            if phase is Phase.DECODING and request.first_token_s is None:
                request.progress.phase, request.first_token_s = phase, request.age_s

        try:
            await self._stages.generate(self._jobs[number], own, on_data, on_phase)
        finally:
            self._ended = _total([self._ended, self._running.pop(number).usage])
            request.progress.finishes += own.finishes
            request.progress.failovers += own.failovers
            self._count()

    def _count(self) -> None:
        usages = [self._ended, *(progress.usage for progress in self._running.values())]
        self._request.progress.usage = _total(usages)


def _total(usages: list[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, usages), strict=True)))
