"""The Parser: it runs a job on an Engine, and turns the token ids into the reply's bytes."""

import asyncio
from array import array
from typing import Any

from msgspec.structs import replace

from app.config.settings import Settings
from app.parser.journal import entries, entry
from app.parser.reply import Reply, ReplyResources
from app.protocol.errors import ApiError
from app.protocol.messages import Address, Failure, Job, Piece, Step
from app.transport import routing
from app.transport.channel import Inbox, Link, Lost, NoAnswer, Outbox, quiet_when_lost
from app.transport.failover import Failover
from app.transport.routing import Route
from app.util import metrics, process

RETRY_PAUSE_S = 0.25
ROUTER_LAG_S = 0.05  # the router learns where a call went only once it has returned


class _EndedEarly(Exception):
    """The reply is complete before the Engine is, as after a stop string."""


class Parser:
    async def __init__(self, settings: Settings, engine: Any) -> None:  # type: ignore[misc]
        self._settings, self._engine = settings, engine
        self._generate = routing.method_of(engine, "generate")
        self._replying = ReplyResources(settings)
        self._inbox, self._outbox = Inbox(Step), Outbox()
        await self._inbox.listen()
        process.collect_garbage_less_often()

    @quiet_when_lost
    async def reply(self, job: Job, journal: bytes, address: Address, route: Route) -> None:
        """`journal` has what a lost Parser had sent. This one carries on from there."""
        link = await self._outbox.link(address)
        reply = Reply(self._replying, job.reply)
        written = [array("i") for _ in job.generations]
        for choice, step in entries(journal):
            reply.feed(choice, step)
            written[choice].extend(step.tokens)
        if journal:
            link.send(Piece(address.stream, b""))  # the Engine may be a long time coming
        choices = [
            asyncio.create_task(
                self._choice(job, reply, i, written[i], link, address.stream, bool(journal))
            )
            for i in reply.unfinished
        ]
        try:
            await link.guard(asyncio.gather(*choices))  # type: ignore[arg-type]
            _record(job.reply.id, reply)
        except ApiError as error:
            link.send(Piece(address.stream, b"", end=True, failure=Failure(*error.args)))
        finally:
            for task in choices:
                task.cancel()

    async def context_length(self) -> int:
        return await self._engine.context_length.remote()

    def check_health(self) -> None:
        metrics.open_requests().set(len(self._inbox.streams), {"stage": "Parser"})

    async def _choice(
        self,
        job: Job,
        reply: Reply,
        choice: int,
        written: array,
        link: Link,
        stream: int,
        resumed: bool,
    ) -> None:
        """Generates one choice to its end, on as many Engines as that takes."""

        turned_away = False  # by a replica whose core had died, and not taken by one since

        def on_step(step: Step) -> None:
            nonlocal turned_away
            failure, step.failure = step.failure, None
            turned_away = failure is not None and failure.code == "unavailable"
            if step.tokens or not failure:
                written.extend(step.tokens)
                data, first = reply.feed(choice, step), step.cached_tokens is not None
                link.send(Piece(stream, data, entry(choice, step), first, not reply.unfinished))
            if choice not in reply.unfinished and not step.end:
                raise _EndedEarly
            if failure and choice in reply.unfinished:
                raise Lost if failure.code == "lost" else failure.error()

        def call(address: Address) -> Any:
            generation = replace(job.generations[choice], written=written.tolist())
            return routing.call(
                self._generate, job.reply.id, route, generation, failover.resumed, address
            )

        failover, route = Failover("Engine", self._settings, resumed), Route(job.affinity)
        refusals = 0
        while choice in reply.unfinished:
            try:
                await self._inbox.follow(call, on_step, failover.wait_s)
            except _EndedEarly:
                return
            except Lost:
                # Serve may end such a replica just as it is asked again. That is no second loss.
                if not turned_away:
                    failover.lost(len(written))
                turned_away = False
            except NoAnswer:
                raise failover.no_replica() from None
            except ApiError as error:
                refusals += 1
                # Another replica may have room, or be well; the router avoids those tried.
                waiting = error.code == "unavailable" and failover.wait_s > 0
                if not (waiting or (error.code == "overloaded" and refusals == 1)):
                    raise
                await asyncio.sleep(RETRY_PAUSE_S if refusals > 1 else ROUTER_LAG_S)


def _record(request_id: str, reply: Reply) -> None:
    usage = reply.usage
    for kind in usage.__struct_fields__:
        if count := getattr(usage, kind):
            metrics.tokens().inc(count, {"kind": kind})
    outcomes = [outcome for parser in reply.parsers for outcome in parser.outcomes]
    for outcome, reason in outcomes:
        metrics.tool_calls().inc(tags={"outcome": outcome, "reason": reason or "none"})
    process.log_request(request_id, "Parsed %d tokens; calls: %s", usage.completion, outcomes[:20])
