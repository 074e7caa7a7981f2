"""Serve and vLLM in miniature, with faults that a test can inject.

Everything between them is the product's own code: the services, the picker, the retry policy and
real TCP connections on loopback.
"""

import asyncio
import itertools
import json
import pickle
from array import array
from dataclasses import dataclass
from types import SimpleNamespace
from weakref import WeakKeyDictionary

from app.admission.owner import Owner, ReplicaCounts
from app.engine.service import EngineService
from app.ingress.stages import Stages
from app.parser.service import ParserService
from app.protocol.context import Caller, RequestContext
from app.protocol.errors import ApiError
from app.protocol.messages import EngineInfo, Failure, Submission
from app.protocol.progress import Progress, Wait
from app.protocol.stream import Outcome
from app.transport.deployment import CallInterrupted
from app.transport.picker import pick
from tests.support import HELLO, Pipeline, fold_chunks, sse_events


class Replica:
    def __init__(self, name, service):
        self.name, self.service = name, service
        self.calls = set()
        self.bytes_received = 0
        self.dead = False
        self.thawed = asyncio.Event()
        self.thawed.set()

    def freeze(self):
        """New calls get no answer, as under SIGSTOP."""
        self.thawed.clear()

    def kill(self):
        self.dead = True
        self.break_connections()
        for call in self.calls:
            call.cancel()

    def break_connections(self):
        if outbox := getattr(self.service, "_outbox", None):
            for connecting in outbox._connections.values():
                if not connecting.cancel():
                    connecting.result().transport.abort()

    async def run(self, method, payload):
        self.bytes_received += len(payload)
        await self.thawed.wait()
        *args, route = pickle.loads(payload)
        return await getattr(self.service, method)(*args, route=route)


class FakeDeployment:
    """Like Serve's router, it goes on offering a dead replica until it is told to `forget` it."""

    def __init__(self):
        self.replicas, self.gangs = {}, {}
        self._names = itertools.count()

    def __getitem__(self, index):
        return list(self.replicas.values())[index]

    def new_name(self):
        return f"replica-{next(self._names)}"

    def add(self, service, name=None):
        name = name or self.new_name()
        self.replicas[name] = Replica(name, service)
        return self.replicas[name]

    def busy(self):
        return next(replica for replica in self.replicas.values() if replica.calls)

    async def call(self, method, request_id, route, *args):
        def loads():
            return {name: len(replica.calls) for name, replica in self.replicas.items()}

        while (name := pick(loads(), route, self.gangs)) is None:
            await asyncio.sleep(0.005)
        replica = self.replicas[name]
        if replica.dead:
            raise CallInterrupted(Outcome.LOST)
        call = asyncio.create_task(replica.run(method, pickle.dumps((*args, route))))
        if method != "report":  # the owner's polls are no requests
            replica.calls.add(call)
        try:
            return await call
        except asyncio.CancelledError:
            if replica.dead and not asyncio.current_task().cancelling():
                raise CallInterrupted(Outcome.LOST) from None
            raise
        finally:
            replica.calls.discard(call)


class FakeCore:
    """An `EngineCore` that plays each choice's script, one token per step."""

    def __init__(self, cache_tokens, max_running):
        self.info = EngineInfo(context_length=100_000, cache_tokens=cache_tokens)
        self.failure = ""
        self.paused = False
        self.started = []  # the request ids, in the order in which they left the queue
        self.on_step = lambda: None
        self._max_running = max_running
        self._scripts, self._orders = {}, WeakKeyDictionary()
        self._stepper = asyncio.create_task(self._run())

    @property
    def sequences(self):
        return sorted(self._scripts, key=lambda s: (not s.generated, self._orders[s]))

    @property
    def load(self):
        running = min(len(self._scripts), self._max_running)
        waiting = len(self._scripts) - running
        return SimpleNamespace(running=running, waiting=waiting, kv_cache_usage=0.0)

    async def add(self, generation, sequences, order):
        for sequence in sequences:
            script = array("i", sequence.choice.worker_args["script"]).tolist()
            done = sequence.choice.generated
            assert script[: len(done)] == done
            self._scripts[sequence], self._orders[sequence] = script[len(done) :], order
        return generation.prompt_tokens

    async def abort(self, sequences):
        for sequence in sequences:
            self._scripts.pop(sequence, None)

    def die(self):
        self.failure = "the core died"
        self.interrupt(Outcome.CORE_DIED)

    def interrupt(self, outcome):
        while self._scripts:
            self._scripts.popitem()[0].listener.interrupted(outcome)

    async def _run(self):
        while True:
            await asyncio.sleep(0.001)
            for sequence in [] if self.paused else self.sequences[: self._max_running]:
                script = self._scripts[sequence]
                sequence.tokens.append(script[sequence.generated])
                sequence.generated += 1
                if sequence.generated == 1:
                    self.started.append(sequence.id.rpartition("-")[0])
                    sequence.listener.first_token(sequence, 0, {Wait.PREFILL: 0.001})
                if sequence.generated == len(script):
                    self._finish(sequence)
            self.on_step()

    def _finish(self, sequence):
        del self._scripts[sequence]
        sequence.listener.finished(sequence, "stop")


class FakeOwnerActor:
    """The real owner, with the calls that Ray would fail when its actor dies."""

    def __init__(self, settings, engines):
        self._settings, self._engines, self._owner = settings, engines, None
        self.loading, self.asked, self.is_down = 0, 0, False
        self._calls = set()

    @property
    def table(self):
        return self._running().table

    def kill(self, stays_down=False):
        self._owner.stop()
        self._owner, self.is_down = None, stays_down
        for call in self._calls:
            call.cancel()

    async def ask(self, arrival, waiting_session=0):
        self.asked += 1
        arrival = pickle.loads(pickle.dumps(arrival))
        call = asyncio.create_task(self._running().ask(arrival, waiting_session))
        self._calls.add(call)
        try:
            return await call
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            raise CallInterrupted(Outcome.LOST) from None
        finally:
            self._calls.discard(call)

    async def call(self, method, *args):
        return await getattr(self._running(), method)(*args)

    async def check_health(self):
        await self._running().check_health()

    def _running(self):
        if self.is_down:
            raise CallInterrupted(Outcome.LOST)
        settings = self._settings
        self._owner = self._owner or Owner(
            self._engines, settings.family, settings.clock, self._count
        )
        return self._owner

    async def _count(self):
        return ReplicaCounts(len(self._engines.replicas), self.loading)


class FakeRenderer:
    def __init__(self, kimi):
        self._kimi = kimi

    async def render(self, submission, route):
        try:
            return self._kimi.job(submission.body, submission.api, context=submission.context)
        except ApiError as error:
            return Failure.of(error)

    async def ready(self, route):
        return True


@dataclass
class Call:
    """A client's request, as the Ingress holds it."""

    progress: Progress
    data: bytearray
    phases: list
    task: asyncio.Task = None

    async def choice(self, index=0):
        await self.task
        return fold_chunks(sse_events(bytes(self.data)), index)


class Cluster:
    @classmethod
    async def start(cls, engines=1, parsers=1, renderers=1, cache_tokens=10**7, **args):
        self = cls()
        self.kimi = Pipeline("k2.6", **{"worker": "replay", "stream_interval_ms": 0} | args)
        self.renderers, self.parsers, self.engines = (FakeDeployment() for _ in range(3))
        self._cache_tokens, self._ids = cache_tokens, itertools.count()
        self.owner = FakeOwnerActor(self.kimi.settings, self.engines)
        for _ in range(renderers):
            self.renderers.add(FakeRenderer(self.kimi))
        for _ in range(engines):
            self.add_engine()
        for _ in range(parsers):
            await self.add_parser()
        self.stages = Stages(self.kimi.settings, self.renderers, self.parsers)
        await self.stages.listen("127.0.0.1")
        return self

    def add_engine(self):
        settings = self.kimi.settings
        core = FakeCore(self._cache_tokens, settings.max_running_requests)
        name = self.engines.new_name()
        replica = self.engines.add(EngineService(settings, core, name), name)
        replica.core, core.on_step = core, replica.service.step_done
        return replica

    async def add_parser(self):
        service = ParserService(self.kimi.settings, self.engines, self.owner)
        await service.listen("127.0.0.1")
        return self.parsers.add(service)

    def send(self, ids, id=None, caller=None, session=(), patience_s=0, **fields):
        """Starts a streamed chat request whose reply is `ids`."""
        context = RequestContext(
            id or f"r{next(self._ids)}", caller or Caller(), "", session, patience_s
        )
        body = {"messages": HELLO, "stream": True, "replay": {"token_ids": ids}} | fields
        call = Call(Progress(), bytearray(), [])

        async def run():
            submission = Submission(context, "chat", json.dumps(body).encode())
            job = await self.stages.render(submission, call.progress)
            await self.stages.generate(job, call.progress, call.data.extend, call.phases.append)

        call.task = asyncio.create_task(run())
        return call

    def answer(self, words=20):
        return [*self.kimi.ids("Hm.", "</think>", " on" * words), self.kimi.stop]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
