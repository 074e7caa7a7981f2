"""The Ingress's ASGI application in this process, in front of stages that a test drives."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

from app.api.tokens import DETOKENIZE
from app.config.settings import load_settings
from app.ingress.access.anonymous import AnonymousAccess
from app.ingress.http.application import Application
from app.protocol.conversation import ReplyOptions
from app.protocol.events import Usage
from app.protocol.messages import Affinity, EngineInfo
from app.protocol.progress import Phase

CHAT = "/v1/chat/completions"
NEW_CONVERSATION = {"messages": [{"role": "user", "content": 'Say "assistant"'}], "stream": True}


async def settle():
    """Lets every task run until it blocks."""
    for _ in range(20):
        await asyncio.sleep(0)


class Turn:
    """A request that has reached `Stages.generate`. It runs until the test ends it."""

    def __init__(self, job, progress, write, on_phase):
        self.job, self.progress, self.write, self._on_phase = job, progress, write, on_phase
        self.result = asyncio.get_running_loop().create_future()

    def enter(self, phase, **usage):
        self.progress.phase, self.progress.usage = phase, Usage(**usage)
        self._on_phase(phase)

    async def finish(self, data=b"data: [DONE]\n\n"):
        self.write(data)
        self.progress.phase = Phase.COMPLETE
        self.result.set_result(None)
        await settle()

    async def fail(self, error):
        self.result.set_exception(error)
        await settle()


class FakeStages:
    def __init__(self):
        self.turns, self.bodies, self.healthy = {}, [], True
        self.adaptations, self.render_error = [], None

    async def render(self, submission, progress):
        self.bodies.append(submission.body)
        if self.render_error:
            raise self.render_error
        body, context = json.loads(submission.body), submission.context
        return SimpleNamespace(
            context=context,
            reply=SimpleNamespace(stream=body.get("stream", False), options=ReplyOptions()),
            generation=SimpleNamespace(size=body.get("job_bytes", 0)),
            priority=body.get("priority", context.caller.priority),
            adaptations=self.adaptations,
            affinity=Affinity(conversation=1),
        )

    async def generate(self, job, progress, write, on_phase, journal=None):
        turn = self.turns[len(self.turns)] = Turn(job, progress, write, on_phase)
        await turn.result

    async def tokenize(self, submission, progress):
        self.bodies.append(submission.body)
        if submission.api == DETOKENIZE:
            return {"prompt": "text"}
        return {"tokens": [] if submission.count_only else [1, 2, 3], "counted": 2}

    async def probe(self):
        return EngineInfo(4096, cache_tokens=8192) if self.healthy else None

    async def known_context_length(self):
        return 4096


class Client:
    """One request's connection."""

    def __init__(self):
        self.incoming, self.reading = asyncio.Queue(), asyncio.Event()
        self.reading.set()
        self.status, self.headers, self.body, self.ended = None, {}, b"", False
        self.task, self.turn = None, None

    def upload(self, data, more=False):
        self.incoming.put_nowait({"type": "http.request", "body": data, "more_body": more})

    async def on_message(self, message):
        await self.reading.wait()
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
        else:
            self.body += message["body"]
            self.ended = not message.get("more_body")

    async def disconnect(self):
        """Serve cancels the request's task."""
        self.task.cancel()
        await settle()

    def json(self):
        return json.loads(self.body)


class LocalCluster:
    """`Cluster`, over replicas in this process."""

    def __init__(self, ingresses):
        self.ingresses = ingresses
        self.states = {
            stage: {"running": 1} for stage in ("Engine", "Parser", "Renderer", "Ingress")
        }

    async def ask_ingresses(self, method, *args):
        return [getattr(each.application.activity, method)(*args) for each in self.ingresses]

    async def replicas(self):
        return self.states


class Ingress:
    def __init__(self, store=None, **args):
        self.stages, self.peer = FakeStages(), "127.0.0.1"
        settings = load_settings({"model": "moonshotai/Kimi-K2.6"} | args)
        self.application = Application(
            settings, self.stages, store, LocalCluster([self]), AnonymousAccess(settings)
        )

    async def request(self, body=NEW_CONVERSATION, path=CHAT, method="POST", key=None, **headers):
        """Starts a request, and runs it as far as it can go. With no body, nothing is uploaded."""
        headers |= {"authorization": f"Bearer {key}"} if key else {}
        raw = [(n.replace("_", "-").encode(), v.encode("latin-1")) for n, v in headers.items()]
        path, _, query = path.partition("?")
        scope = {"type": "http", "method": method, "path": path, "headers": raw}
        scope |= {"query_string": query.encode(), "client": (self.peer, 1)}
        client, number = Client(), len(self.stages.turns)
        if body is not None:
            client.upload(body if isinstance(body, bytes) else json.dumps(body).encode())
        call = self.application(scope, client.incoming.get, client.on_message)
        client.task = asyncio.create_task(call)
        await settle()
        client.turn = self.stages.turns.get(number)
        return client

    async def get(self, path, method="GET", **options):
        return await self.request(b"", path, method, **options)

    async def tick(self, seconds=1.0):
        self.application.tick(seconds)
        await settle()


class Samples(Counter):
    """Stands in for Ray's metric classes. A key is a metric's name and its label values."""

    def metric(self, name, *_):
        def add(value, tags=None):
            self[name, *(tags or {}).values()] += value

        def put(value, tags=None):
            self[name, *(tags or {}).values()] = value

        return SimpleNamespace(inc=add, observe=add, set=put)
