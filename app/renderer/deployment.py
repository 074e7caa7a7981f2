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
from app.util import process

# A larger request, or one with images, goes to a thread. Tiktoken and Pillow release the GIL.
INLINE_BYTES = 512 << 10


class Renderer:
    def __init__(self, settings: Settings) -> None:
        process.collect_garbage_less_often()
        self._rendering = JobBuilder(settings)
        self._rendering.vocabulary.encode("Builds the encoder before the first request.")

    async def render(self, submission: Submission, route: Route) -> Job | Failure:
        process.log_request(submission.context.id, "Rendering %d bytes", len(submission.body))
        read, job = self._rendering.read, self._rendering.job
        large = len(submission.body) > INLINE_BYTES
        try:
            request = await asyncio.to_thread(read, submission) if large else read(submission)
            if large or request.conversation.images():
                return await asyncio.to_thread(job, submission, request)
            return job(submission, request)
        except ApiError as error:
            return Failure.of(error)

    async def tokenize(self, submission: Submission, route: Route) -> Json | Failure:
        process.log_request(submission.context.id, "Tokenizing %d bytes", len(submission.body))
        try:
            return await asyncio.to_thread(self._rendering.tokenize, submission)
        except ApiError as error:
            return Failure.of(error)

    async def ready(self, route: Route) -> None:
        """Readiness probe: any reply means that the replica is up."""
