"""The Engine's client, scheduler and worker, stepped by the test so that each batch is known.

They run in a process of their own, because vLLM chooses its platform once, when it is imported.
"""

import asyncio
import collections
import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from app.config.settings import load_settings
from app.engine.core import Sequence
from app.engine.vllm.arguments import engine_config

ENCODER_CACHE_TOKENS = 128  # vLLM sizes it for the largest image, which is too slow to encode here
MAX_IDLE_STEPS = 100


class Stuck(Exception):
    """The core has requests, but computes nothing."""


@dataclass
class Reply:
    """Also the listener of its sequence."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    finish: str | None = None

    def first_token(self, sequence, cached_tokens, waits):
        self.cached_tokens = cached_tokens

    def finished(self, sequence, reason):
        self.finish = reason

    def interrupted(self, outcome):
        self.finish = repr(outcome)

    failed = interrupted


class CoreInProcess:
    """In place of vLLM's `AsyncMPClient`. Requests and outputs are still serialized."""

    def __init__(self, config):
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.executor import Executor

        self.core = EngineCore(config, Executor.get_class(config), True)
        self.outputs = asyncio.Queue()
        self.get_output_async, self.shutdown = self.outputs.get, self.core.shutdown
        self.get_kv_cache_group_metadata = self.core._kv_cache_group_metadata

    async def add_request_async(self, request):
        self.core.add_request(*self.core.preprocess_add_request(_over_the_wire(request)))

    async def abort_requests_async(self, ids):
        self.core.abort_requests(ids)

    async def call_utility_async(self, method, *args):
        return getattr(self.core, method)(*args)

    async def step(self):
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        for output in (outputs or {}).values():
            self.outputs.put_nowait(_over_the_wire(output))
        await asyncio.sleep(0)  # the client reads them
        return (outputs or {}).get(0), executed


def _over_the_wire(message):
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    return MsgpackDecoder(type(message)).decode(MsgpackEncoder().encode(message))


class Engine:
    async def start(self, args):
        settings = load_settings(args)
        config = engine_config(settings)
        from app.engine.vllm.client import Client
        from app.standin.tiny.executor import wait_without_spinning

        wait_without_spinning()
        self._process, self._client = CoreInProcess(config), Client(settings, config)
        self._client._connect = lambda: self._process
        await self._client.start()
        self._scheduler = scheduler = self._process.core.scheduler
        scheduler.encoder_cache_manager = type(scheduler.encoder_cache_manager)(
            ENCODER_CACHE_TOKENS
        )
        self._open, self._disabled, self._idle_steps = {}, [], 0
        self._counts, self._requests = collections.Counter(), {}

    async def stop(self):
        self._client.shutdown()

    async def add(self, name, generation, order=0):
        self._open[name] = sequence = Sequence(str(name), generation.choices[0], Reply())
        await self._client.add(generation, [sequence], order)
        self._requests[name] = request = self._scheduler.requests[sequence.id]
        while generation.grammar and request.structured_output_request.grammar is None:
            await asyncio.sleep(0.001)  # a thread compiles it, and batches must not depend on that

    async def step(self, steps=1):
        """Returns the replies that have ended, by name."""
        for _ in range(steps):
            outputs, executed = await self._process.step()
            self._count(outputs)
            self._idle_steps = 0 if executed or not self._open else self._idle_steps + 1
        if self._idle_steps > MAX_IDLE_STEPS:
            raise Stuck({name: r.num_computed_tokens for name, r in self._requests.items()})
        return {n: self._take(n) for n, s in list(self._open.items()) if s.listener.finish}

    async def finish(self):
        replies = {}
        while self._open:
            replies |= await self.step()
        return replies

    async def until_first_token(self, name):
        while not self._open[name].tokens:
            assert not await self.step()

    async def abort(self, name):
        """Returns the reply so far."""
        await self._client.abort([self._open[name]])
        return self._take(name)

    async def sit_out(self, name, steps):
        """What the scheduler does to a request whose masks are slow."""
        request = self._requests[name]
        if request in self._scheduler.running and not request.is_prefill_chunk:
            self._scheduler.sit_out(request, steps)
            self._counts["sit-outs"] += 1

    async def disable(self, method, result=None):
        """Until `reset`, this method of the scheduler does nothing but return `result`."""
        assert hasattr(self._scheduler, method), method
        setattr(self._scheduler, method, lambda *_: result)
        self._disabled.append(method)

    async def overstate_drafts(self):
        """From now on, the scheduler believes that each request proposed the most drafts."""
        scheduler, arrange = self._scheduler, self._scheduler._keep_drafts_uniform

        def overstated():
            for request in scheduler.running:
                if not request.is_prefill_chunk:
                    request.spec_token_ids = [-1] * scheduler.num_spec_tokens
            arrange()

        scheduler._keep_drafts_uniform = overstated

    async def counts(self):
        return self._counts

    async def reset(self):
        """Leaves no request, and nothing in the GPU's cache or the host's."""
        while self._disabled:
            delattr(self._scheduler, self._disabled.pop())
        for name in list(self._open):
            await self.abort(name)
        while self._scheduler.has_requests() or self._process.core.batch_queue:
            await self.step()
        assert self._process.core.reset_prefix_cache(reset_connector=True)
        self._counts.clear()

    def _take(self, name):
        self._counts["preemptions"] += self._requests.pop(name).num_preemptions
        sequence = self._open.pop(name)
        reply = sequence.listener
        reply.tokens, reply.logprobs = sequence.tokens, sequence.logprobs
        reply.prompt_logprobs = sequence.prompt_logprobs
        return reply

    def _count(self, outputs):
        for output in outputs.outputs if outputs else ():
            if length := len(output.new_token_ids):
                self._counts[f"steps of {length}"] += 1  # more than one is by accepted drafts
            if stats := output.prefill_stats:
                self._counts["from the GPU"] += stats.num_local_cached_tokens
                self._counts["from the host"] += stats.num_external_cached_tokens


_engine, _loop = Engine(), asyncio.Runner()


def _call(method, args):
    return _loop.run(getattr(_engine, method)(*args))


class Remote:
    """An `Engine` in another process, with the same methods as plain functions."""

    def __init__(self, pool):
        self._pool = pool

    def __getattr__(self, method):
        return lambda *args: self._pool.submit(_call, method, args).result()


@contextlib.contextmanager
def stepped_engine(args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        engine = Remote(pool)
        engine.start(args)
        try:
            yield engine
        finally:
            engine.stop()
