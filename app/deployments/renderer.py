"""The Renderer: a request's bytes in, prompt ids and a grammar out."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from app.conversation import Json
from app.deployments import metrics
from app.deployments.routing import Route
from app.errors import ApiError
from app.messages import Failure, Job, Submission
from app.rendering import Rendering
from app.settings import Settings

T = TypeVar("T")
INLINE_BYTES = 512 << 10


class Renderer:
    def __init__(self, settings: Settings) -> None:
        self._rendering = Rendering(settings)
        self._rendering.vocabulary.encode("Builds the encoder before the first request.")

    async def render(self, submission: Submission, route: Route) -> Job | Failure:
        return await _run(self._rendering.job, submission)

    async def tokenize(self, submission: Submission, route: Route) -> Json | Failure:
        return await _run(self._rendering.tokenize, submission)

    async def ready(self) -> None:
        """Answering is the proof."""


async def _run(work: Callable[[Submission], T], submission: Submission) -> T | Failure:
    """A refusal is returned, not raised: Serve would log its message, which may quote the caller.

    A large request or an image goes to a thread; tiktoken and Pillow release the GIL.
    """
    body = submission.body
    metrics.log_request("Rendering %d bytes", len(body))
    try:
        if len(body) > INLINE_BYTES or b"base64" in body:
            return await asyncio.to_thread(work, submission)
        return work(submission)
    except ApiError as error:
        return Failure(*error.args)
