"""Running one job on its session's Engine, and on others for as long as Engines fail."""

import asyncio
from collections.abc import Callable

from app.admission.gate import Gate
from app.config.settings import Settings
from app.parser.relay import Relay
from app.protocol.admission import Arrival
from app.protocol.messages import EngineRequest, Job, Ticket
from app.protocol.stream import Outcome, ToParser
from app.transport.client import StageClient
from app.transport.failover import prepare_retry
from app.transport.inbox import Inbox
from app.transport.retry import RetryPolicy

# A session's Engine that has not answered by then is gone, and the call waits for a replacement.
OPEN_REPLY_AFTER_S = 10.0


class Dispatch:
    def __init__(
        self,
        settings: Settings,
        gate: Gate,
        engines: StageClient,
        inbox: Inbox[ToParser],
        job: Job,
        relay: Relay,
    ) -> None:
        self._settings, self._gate, self._engines, self._inbox = settings, gate, engines, inbox
        self._job, self._relay = job, relay
        self._policy = RetryPolicy("Engine", settings, job.affinity)
        self._arrival = Arrival(
            affinity=job.affinity,
            caller=job.context.caller.name,
            priority=job.priority,
            prompt_tokens=job.generation.prompt_tokens,
            may_call_tools=job.reply.max_calls != 0,
            patience_s=job.context.patience_s,
        )

    async def run(self, on_engine_lost: Callable[[], object]) -> None:
        relay, policy = self._relay, self._policy
        # Without affinity no session has an Engine of its own, so none can be given a place.
        ticket = self._gate.remembered(self._arrival) if self._settings.cache_affinity else Ticket()
        if self._arrival.admitted or relay.admitted:
            policy.wait_as_if_resumed()
        while True:
            ticket = ticket or await self._ask()
            attempts_before = relay.admissions
            outcome = await self._attempt(ticket)
            if outcome is Outcome.DONE:
                if relay.is_done:
                    return
                policy.route.preferred = policy.route.replica  # a choice is to be sampled again
                policy.wait_as_if_resumed()
                ticket = Ticket(ticket.session, ticket.engine, is_fresh=True)
                continue
            had_begun = relay.admissions > attempts_before
            if prepare_retry(policy, outcome, relay.generated_tokens, had_begun):
                on_engine_lost()
            ticket = self._next_ticket(ticket, outcome)

    async def _ask(self) -> Ticket:
        self._arrival.resumed = self._relay.admitted
        ticket = await self._gate.ask(self._arrival, self._settings.resume_wait_s, self._wait)
        if ticket.session:
            self._arrival.admitted, self._arrival.split_from = True, 0
        return ticket

    def _wait(self, is_sure_to_be_served: bool) -> None:
        self._relay.note_waiting(open_reply=is_sure_to_be_served)
        self._policy.wait_as_if_resumed()

    async def _attempt(self, ticket: Ticket) -> Outcome:
        job, relay, route = self._job, self._relay, self._policy.route
        route.preferred = ticket.engine or route.preferred
        request = EngineRequest(
            context=job.context,
            generation=relay.remaining(),
            affinity=job.affinity,
            family=job.family,
            priority=job.priority,
            ticket=ticket,
            resumed=relay.admitted,
        )
        loop = asyncio.get_running_loop()
        timer = loop.call_later(OPEN_REPLY_AFTER_S, relay.note_waiting, bool(ticket.session))
        try:
            return await self._engines.stream(
                "generate",
                job.context.id,
                route,
                request,
                inbox=self._inbox,
                on_item=relay.receive,
                timeout_s=self._policy.timeout_s,
            )
        finally:
            timer.cancel()

    def _next_ticket(self, ticket: Ticket, outcome: Outcome) -> Ticket | None:
        """None if the owner has to be asked."""
        arrival, route = self._arrival, self._policy.route
        if not ticket.session or outcome is Outcome.IMAGE_EVICTED:
            return ticket
        if outcome is Outcome.FULL:  # only a first turn is refused, and it can run anywhere
            return Ticket()
        if outcome is Outcome.SESSION_TOO_LARGE:
            arrival.split_from = ticket.session
        elif outcome is not Outcome.NO_PLACE:
            arrival.lost = route.gang | {ticket.engine}
        elif route.replica != ticket.engine:
            arrival.lost = frozenset({ticket.engine})
        return None
