"""The Parser's work, over any `Deployment` of Engines."""

import asyncio
import contextlib
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from app.admission.gate import Gate, OwnerClient
from app.config.settings import Settings
from app.parser.dispatch import Dispatch
from app.parser.relay import Relay
from app.parser.reply import Reply, ReplyResources
from app.protocol.messages import EngineInfo, Job
from app.protocol.stream import Address, Interrupted, Outcome, Resuming, ToParser
from app.transport.client import StageClient
from app.transport.deployment import CallInterrupted, Deployment
from app.transport.inbox import Inbox
from app.transport.outbox import Outbox, Sender
from app.transport.picker import Route
from app.util import metrics, process, tracing

DESCRIBE_TIMEOUT_S = 4.0


class ParserService:
    def __init__(self, settings: Settings, engines: Deployment, owner: OwnerClient) -> None:
        self._settings, self._engines = settings, StageClient(engines)
        self._resources = ReplyResources(settings)
        self._inbox: Inbox[ToParser] = Inbox(msgspec.msgpack.Decoder(list[ToParser]))
        self._outbox = Outbox()
        self._owner, self._gate = owner, Gate(owner, settings.clock, settings.admission_wait_s)
        self._owner_check = asyncio.create_task(self._check_owner())

    async def listen(self, host: str) -> None:
        await self._inbox.listen(host)

    async def reply(self, job: Job, journal: bytes, address: Address, route: Route) -> Outcome:
        """Streams the job's reply to `address`. `journal` has what a lost Parser had sent."""
        return await self._outbox.serve(address, partial(self._run, job, journal))

    async def describe(self, route: Route) -> EngineInfo | None:
        """What a working Engine says of itself, or None if there is none."""
        info, route = await self._engines.probe("describe", DESCRIBE_TIMEOUT_S)
        return info and replace(info, replicas=len(route.replicas))

    async def ask_owner(
        self, method: str, args: tuple[object, ...], route: Route
    ) -> tuple[Any, ...]:
        """For the Ingress's `/admin` routes. The answer, or nothing if the owner has just died."""
        try:
            return (await self._owner.call(method, *args),)
        except CallInterrupted:
            return ()

    async def ready(self, route: Route) -> None:
        """Readiness probe: any reply means that the replica is up."""

    async def check_health(self) -> None:
        metrics.open_requests().set(len(self._inbox.streams), {"stage": "Parser"})
        if self._owner_check.done():
            self._owner_check = asyncio.create_task(self._check_owner())

    async def _check_owner(self) -> None:
        """Keeps an owner running, even while no request needs to ask it."""
        with contextlib.suppress(CallInterrupted):
            await self._owner.check_health()

    async def _run(self, job: Job, journal: bytes, ingress: Sender) -> None:
        if job.family != self._settings.family:
            return ingress.send(Interrupted(ingress.stream, Outcome.UNAVAILABLE))
        reply = Reply(self._resources, job.reply)
        relay = Relay(job, reply, ingress, journal)
        if journal:
            ingress.send(Resuming(ingress.stream, engine_lost=False))
        dispatch = Dispatch(self._settings, self._gate, self._engines, self._inbox, job, relay)
        try:
            with tracing.span("Parser", job.context.traceparent):
                await dispatch.run(lambda: ingress.send(Resuming(ingress.stream, engine_lost=True)))
        finally:
            process.log_request(job.context.id, "Parsed %d tokens", reply.usage.completion)
