"""The Prefill deployment's work: computing a prompt's KV cache, for an Engine to fetch.

The Engine keeps its call open until it has the blocks, so a replica that drains waits for that.
"""

import asyncio
from functools import partial

from msgspec.structs import replace

from app.engine.core import Sequence
from app.engine.replica import CoreService
from app.protocol.errors import ApiError
from app.protocol.messages import EngineRequest, Failure, Generation
from app.protocol.progress import Wait
from app.protocol.stream import (
    Address,
    Admitted,
    Failed,
    FinishReason,
    Interrupted,
    Outcome,
    Prefilled,
)
from app.transport.outbox import Sender
from app.transport.picker import Route
from app.util import metrics, process, tracing


class PrefillService(CoreService):
    async def prefill(self, request: EngineRequest, address: Address, route: Route) -> Outcome:
        """Prefills the request's first choice, and tells `address` how to fetch the result."""
        with tracing.span("Prefill", request.context.traceparent):
            return await self._outbox.serve(address, partial(self._run, request))

    def check_health(self) -> None:
        metrics.open_requests().set(self._shares.open, {"stage": "Prefill"})
        super().check_health()

    async def _run(self, request: EngineRequest, engine: Sender) -> None:
        assert self._settings.prefill
        caller, limit = request.context.caller.name, self._settings.prefill.max_open_requests
        if self._core.failure or request.family != self._settings.family:
            return engine.send(Interrupted(engine.stream, Outcome.UNAVAILABLE))
        if not self._shares.has_room(caller, request.priority, limit):
            return engine.send(Interrupted(engine.stream, Outcome.FULL))
        generation, lease = _one_token(request.generation), _Lease(engine)
        sequence = Sequence(request.context.id, generation.choices[0], lease)
        sequence.kv_transfer_params = {"do_remote_decode": True}
        with self._shares.hold(caller, request.priority, sequences=1) as order:
            try:
                prompt_tokens = await self._core.add(generation, [sequence], order)
                engine.send(Admitted(engine.stream, prompt_tokens))
                await lease.ended.wait()
                self._shares.started(order)
            finally:
                await self._core.abort([sequence])
                process.log_request(
                    request.context.id, "Was asked to prefill %d tokens", generation.prompt_tokens
                )


def _one_token(generation: Generation) -> Generation:
    """vLLM must sample a token to finish a request. It is discarded, so it needs no grammar."""
    choice = generation.choices[0]
    sampling = replace(generation.sampling, max_tokens=len(choice.generated) + 1)
    return replace(generation, choices=[choice], sampling=sampling, grammar=None)


class _Lease:
    """The `Listener` of one prefill. It ends when the Engine needs the blocks no longer."""

    def __init__(self, engine: Sender) -> None:
        self.ended = asyncio.Event()
        self._engine = engine
        engine.on_choice_ended = lambda _: self.ended.set()

    def first_token(self, sequence: Sequence, cached_tokens: int, waits: dict[Wait, float]) -> None:
        pass

    def finished(self, sequence: Sequence, reason: FinishReason) -> None:
        assert sequence.kv_transfer_params
        self._engine.send(Prefilled(self._engine.stream, sequence.kv_transfer_params))

    def interrupted(self, outcome: Outcome) -> None:
        self._engine.send(Interrupted(self._engine.stream, outcome))
        self.ended.set()

    def failed(self, error: ApiError) -> None:
        self._engine.send(Failed(self._engine.stream, Failure.of(error)))
        self.ended.set()
