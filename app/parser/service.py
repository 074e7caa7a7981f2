"""The Parser's work, over any `Deployment` of Engines."""

from functools import partial

import msgspec

from app.config.settings import Settings
from app.parser.relay import Relay
from app.parser.reply import Reply, ReplyResources
from app.protocol.messages import EngineInfo, EngineRequest, Job
from app.protocol.stream import Address, Outcome, Resuming, ToParser
from app.transport.client import StageClient
from app.transport.deployment import CallInterrupted, Deployment
from app.transport.failover import prepare_retry
from app.transport.inbox import Inbox
from app.transport.outbox import Outbox, Sender
from app.transport.picker import Route
from app.transport.retry import RetryPolicy
from app.util import metrics, process, tracing

DESCRIBE_TIMEOUT_S = 4.0


class ParserService:
    def __init__(self, settings: Settings, engines: Deployment) -> None:
        self._settings, self._engines = settings, StageClient(engines)
        self._resources = ReplyResources(settings)
        self._inbox: Inbox[ToParser] = Inbox(msgspec.msgpack.Decoder(list[ToParser]))
        self._outbox = Outbox()

    async def listen(self, host: str) -> None:
        await self._inbox.listen(host)

    async def reply(self, job: Job, journal: bytes, address: Address, route: Route) -> Outcome:
        """Streams the job's reply to `address`. `journal` has what a lost Parser had sent."""
        return await self._outbox.serve(address, partial(self._run, job, journal))

    async def describe(self, route: Route) -> EngineInfo | None:
        """What a working Engine says of itself, or None if there is none."""
        route = Route()
        while True:
            try:
                info = await self._engines.call(
                    "describe", "probe", route, timeout_s=DESCRIBE_TIMEOUT_S
                )
            except CallInterrupted:
                info = None
            if info or not route.untried:
                return info

    async def ready(self, route: Route) -> None:
        """Readiness probe: any reply means that the replica is up."""

    def check_health(self) -> None:
        metrics.open_requests().set(len(self._inbox.streams), {"stage": "Parser"})

    async def _run(self, job: Job, journal: bytes, ingress: Sender) -> None:
        reply = Reply(self._resources, job.reply)
        relay = Relay(job, reply, ingress, journal)
        if journal:
            ingress.send(Resuming(ingress.stream, engine_lost=False))
        speed = 1 / self._settings.clock.real_seconds(1)
        policy = RetryPolicy("Engine", self._settings, job.affinity, bool(journal), speed)
        try:
            with tracing.span("Parser", job.context.traceparent):
                while (outcome := await self._attempt(job, relay, policy)) is not Outcome.DONE:
                    if prepare_retry(policy, outcome, relay.generated_tokens):
                        ingress.send(Resuming(ingress.stream, engine_lost=True))
        finally:
            process.log_request(job.context.id, "Parsed %d tokens", reply.usage.completion)

    async def _attempt(self, job: Job, relay: Relay, policy: RetryPolicy) -> Outcome:
        request = EngineRequest(
            context=job.context,
            generation=relay.remaining(),
            affinity=job.affinity,
            priority=job.priority,
            resumed=relay.admitted,
            wait_s=policy.wait_for_place_s,
        )
        return await self._engines.stream(
            "generate",
            job.context.id,
            policy.route,
            request,
            inbox=self._inbox,
            on_item=relay.receive,
            timeout_s=policy.timeout_s,
        )
