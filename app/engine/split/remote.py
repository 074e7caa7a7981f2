"""The Engine's side of a prefill/decode split.

Whatever goes wrong, the Engine prefills the prompt itself. That is a fallback, and is counted.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Any

import msgspec

from app.config.settings import Settings
from app.engine import metrics
from app.engine.core import EngineCore, Sequence
from app.engine.turn import Turn
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.messages import EngineRequest, Generation
from app.protocol.stream import Admitted, ChoiceEnded, Outcome, Prefilled, ToEngine
from app.transport.client import StageClient
from app.transport.deployment import Deployment
from app.transport.inbox import Inbox, Stream
from app.transport.retry import RetryPolicy
from app.util import process

logger = logging.getLogger("ray.serve")

# A Prefill replica may have to compute the whole prompt, also the part that the Engine has cached.
MIN_UNCACHED_SHARE = 0.25
REPLICA_WAIT_S = 3.0


class Result(StrEnum):
    """How a remote prefill ended. All but the first are fallbacks."""

    TRANSFERRED = "transferred"
    FULL = "full"
    UNAVAILABLE = "unavailable"  # no replica took it
    LOST = "lost"  # a replica died or failed under it
    TRANSFER_FAILED = "transfer_failed"  # NIXL could not fetch the blocks, or their lease expired


class RemotePrefill:
    def __init__(self, settings: Settings, core: EngineCore, prefills: Deployment) -> None:
        self._settings, self._core, self._prefills = settings, core, StageClient(prefills)
        self._inbox: Inbox[ToEngine] = Inbox(msgspec.msgpack.Decoder(list[ToEngine]))

    async def listen(self, host: str) -> None:
        await self._inbox.listen(host)

    def pays(self, generation: Generation, cached_tokens: int) -> bool:
        """Whether the prompt has enough uncached tokens to stall the running streams."""
        assert self._settings.prefill
        if generation.sampling.prompt_logprobs is not None:  # those come from computing it here
            return False
        tokens = generation.prompt_tokens
        uncached = tokens - cached_tokens
        return uncached >= max(self._settings.prefill.min_tokens, MIN_UNCACHED_SHARE * tokens)

    async def start(
        self, request: EngineRequest, turn: Turn, add: Callable[[list[Sequence]], Awaitable[None]]
    ) -> None:
        """Starts the turn's sequences with `add`, once a Prefill replica has done its part. The
        first fetches the blocks, and the others then find them in the prefix cache."""
        first, *others = turn.sequences
        handover, started_at = _Handover(turn), time.monotonic()
        call = asyncio.create_task(self._call(request, handover))
        try:
            endings: list[asyncio.Future[Any]] = [handover.ready, call]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            turn.remote_prefill_s = time.monotonic() - started_at
            first.kv_transfer_params = handover.kv_transfer_params
            await add([first])
            handover.claimed = True
            await turn.wait_for_prefill()
        finally:
            handover.end(call)
            if handover.kv_transfer_params and not handover.claimed:
                await self._core.release(handover.kv_transfer_params)
        if first.generated:
            self._count(request, first, handover.failure)
        if others and turn.is_open:
            await add(others)

    async def _call(self, request: EngineRequest, handover: "_Handover") -> None:
        policy = RetryPolicy("Prefill", self._settings, request.affinity)
        route = policy.route
        while True:
            try:
                outcome = await self._prefills.stream(
                    "prefill",
                    request.context.id,
                    route,
                    request,
                    inbox=self._inbox,
                    on_item=handover.receive,
                    timeout_s=REPLICA_WAIT_S,
                )
            except ApiError:  # if the request is at fault, the Engine will find the same
                handover.failure = Result.LOST
                return
            handover.failure = _FAILURES.get(outcome, Result.UNAVAILABLE)
            if handover.kv_transfer_params or not route.untried:
                return
            try:
                policy.after(outcome)
            except ApiError:
                return

    def _count(self, request: EngineRequest, first: Sequence, failure: Result) -> None:
        if first.transferred_tokens:
            result = Result.TRANSFERRED
            metrics.transferred_tokens().inc(first.transferred_tokens)
            message = "Fetched %d tokens from a Prefill replica"
            process.log_request(request.context.id, message, first.transferred_tokens)
        else:
            result = Result.TRANSFER_FAILED if first.kv_transfer_params else failure
            logger.warning("Request %s: prefilled in the Engine (%s)", request.context.id, result)
        metrics.remote_prefills().inc(1, {"result": result.value})


_FAILURES = {Outcome.FULL: Result.FULL, Outcome.LOST: Result.LOST, Outcome.CORE_DIED: Result.LOST}


class _Handover:
    """What the Prefill deployment has said of one prompt."""

    def __init__(self, turn: Turn) -> None:
        self.ready: asyncio.Future[Stream[ToEngine]] = asyncio.get_running_loop().create_future()
        self.kv_transfer_params: Json | None = None
        self.claimed = False  # vLLM has the request, and frees the blocks whatever becomes of it
        self.failure = Result.LOST
        self._turn = turn

    def receive(self, item: ToEngine, prefill: Stream[ToEngine]) -> None:
        if isinstance(item, Admitted):  # the client gets its response's start, and keep-alives
            self._turn.admitted(item.prompt_tokens)
            self._turn.flush()
        elif isinstance(item, Prefilled):
            self.kv_transfer_params = item.kv_transfer_params
            self.ready.set_result(prefill)

    def end(self, call: asyncio.Task[None]) -> None:
        if self.ready.done():
            prefill = self.ready.result()
            prefill.send(ChoiceEnded(prefill.address.stream, choice=0, called_tool=False))
            prefill.end(Outcome.DONE)
        else:
            call.cancel()  # which aborts the prefill
