"""The Renderer: a request's bytes in, prompt ids and a grammar out.

A refusal is returned, not raised: Serve would log its message, which may quote the caller.
"""

import asyncio

from app.config.settings import Settings
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.messages import Failure, Job, Submission
from app.renderer.jobs import JobBuilder
from app.transport.picker import Route
from app.util import process, tracing

# A larger body is read and rendered on a thread. Tiktoken and Pillow release the GIL.
INLINE_BYTES = 512 << 10


class Renderer:
    def __init__(self, settings: Settings) -> None:
        process.prepare_replica()
        tracing.start_exporter()
        self._jobs = JobBuilder(settings)
        self._jobs.vocabulary.encode("Builds the encoder before the first request.")

    async def render(self, submission: Submission, route: Route) -> Job | Failure:
        process.log_request(submission.context.id, "Rendering %d bytes", len(submission.body))
        try:
            with tracing.span("Renderer", submission.context.traceparent):
                return await self._job(submission)
        except ApiError as error:
            return Failure.of(error)

    async def _job(self, submission: Submission) -> Job:
        """A follow-up turn stays on the event loop, where it is cheapest."""
        jobs, large = self._jobs, len(submission.body) > INLINE_BYTES
        request = await asyncio.to_thread(jobs.read, submission) if large else jobs.read(submission)
        grammar, cached = await jobs.grammars.get_async(*jobs.constraints(submission, request))
        # With a new grammar come new tools, whose part of the prompt is not cached either.
        if large or request.has_media or not cached:
            return await asyncio.to_thread(jobs.job_with, submission, request, grammar)
        return jobs.job_with(submission, request, grammar)

    async def tokenize(self, submission: Submission, route: Route) -> Json | Failure:
        process.log_request(submission.context.id, "Tokenizing %d bytes", len(submission.body))
        try:
            with tracing.span("Renderer", submission.context.traceparent):
                return await asyncio.to_thread(self._jobs.tokenize, submission)
        except ApiError as error:
            return Failure.of(error)

    async def ready(self, route: Route) -> bool:
        """Readiness probe: any reply means that the replica is up."""
        await self._jobs.grammars.builders.warm_up()
        return True
