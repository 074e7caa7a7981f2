"""The Renderer: a request's bytes in, prompt ids and a grammar out.

A refusal is returned, not raised: Serve would log its message, which may quote the caller.
"""

from app.config.settings import Settings
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.messages import Failure, Job, Submission
from app.renderer.jobs import JobBuilder
from app.transport.picker import Route
from app.util import children, process, tracing

# If no child process has started for this long, new grammars and files are stuck.
UNREADY_AFTER_S, UNHEALTHY_AFTER_S = 20.0, 60.0


class Renderer:
    def __init__(self, settings: Settings) -> None:
        process.prepare_replica()
        tracing.start_exporter()
        self._jobs = JobBuilder(settings)
        children.start_server("ray")  # a child imports this process's main module, which is Ray's
        self._canary = children.Canary()
        self._jobs.vocabulary.encode("Builds the encoder before the first request.")

    async def render(self, submission: Submission, route: Route) -> Job | Failure:
        process.log_request(submission.context.id, "Rendering %d bytes", len(submission.body))
        try:
            with tracing.span("Renderer", submission.context.traceparent):
                return await self._jobs.job(submission)
        except ApiError as error:
            return Failure.of(error)

    async def tokenize(self, submission: Submission, route: Route) -> Json | Failure:
        process.log_request(submission.context.id, "Tokenizing %d bytes", len(submission.body))
        try:
            with tracing.span("Renderer", submission.context.traceparent):
                return await self._jobs.tokenize(submission)
        except ApiError as error:
            return Failure.of(error)

    async def ready(self, route: Route) -> bool:
        """For `/health`. A router takes any reply to mean that the replica is up."""
        return self._canary.overdue_s() < UNREADY_AFTER_S

    async def check_health(self) -> None:
        if self._canary.overdue_s() > UNHEALTHY_AFTER_S:
            raise RuntimeError("The Renderer cannot start child processes.")
