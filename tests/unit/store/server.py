"""Ingress applications behind real HTTP, over the real Renderer and Parser and a scripted model."""

import asyncio
import contextlib
import math
import socket
import threading
import time

import anthropic
import httpx
import openai
import sqlalchemy as sa
import uvicorn

from app.config.settings import load_settings
from app.ingress.access.anonymous import AnonymousAccess
from app.ingress.http.application import Application
from app.parser.reply import Reply
from app.protocol.stream import Step
from app.store.store import Store
from tests.support import pipeline
from tests.unit.ingress.harness import LocalCluster


class Model:
    """Stands for `Stages`. It thinks, and then answers, or calls a tool that the user asks for."""

    def __init__(self):
        self.kimi = pipeline("k2.6", keep_reasoning=True)
        self.jobs, self.errors = [], []
        self.steps = math.inf  # how far any reply may get, for now
        self.running = 0

    @property
    def prompt(self):
        return self.text_of(self.jobs[-1])

    def text_of(self, job):
        return self.kimi.vocabulary.decode(memoryview(job.generation.prompt).cast("i"))

    async def render(self, submission, progress):
        return await self.kimi.rendering.job(submission)

    async def tokenize(self, submission, progress):
        return await self.kimi.rendering.tokenize(submission)

    async def generate(self, job, progress, write, on_phase, journal=None):
        """Its journal has one byte for each step."""
        if self.errors:
            raise self.errors.pop()
        self.jobs.append(job)
        journal = bytearray() if journal is None else journal
        reply = Reply(self.kimi.replying, job.reply)
        steps = [reply.open(job.generation.prompt_tokens)]
        steps += [reply.feed(Step(0, 0, [token])) for token in self._script(self.text_of(job))]
        self.running += 1
        try:
            for data in steps[len(journal) :]:
                while len(journal) >= self.steps:
                    await asyncio.sleep(0.01)
                journal.append(0)
                write(data)
        finally:
            self.running -= 1

    def _script(self, prompt):
        kimi, turn = self.kimi, prompt.count("<|im_assistant|>")
        ids = kimi.ids(f"Thought {turn}.", "</think>")
        if "Use a tool" in prompt.rsplit("<|im_end|>", 2)[-2]:
            return [*ids, *kimi.call_ids("get_weather", '{"city": "Oslo"}', turn), kimi.stop]
        return [*ids, *kimi.ids(f"Answer {turn}."), kimi.stop]


class Server:
    """One Ingress replica, on an event loop of its own."""

    def __init__(self, site, args):
        settings = load_settings({"model": "moonshotai/Kimi-K2.6"} | args)
        self.store = Store(site.url, settings, site.now) if settings.store else None
        self.application = Application(
            settings, site.model, self.store, LocalCluster([self]), AnonymousAccess(settings)
        )
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(self.application, log_config=None, timeout_graceful_shutdown=0.01)
        self._uvicorn = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()
        self.http = httpx.Client(
            base_url=f"{self.url}/v1", headers={"x-api-key": "mine"}, trust_env=False, timeout=60
        )

    def _run(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._uvicorn.serve([listener]))

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def openai(self, key="mine"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="mine"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def stop(self):
        """Its tasks are cancelled, and get no chance to write."""
        self._uvicorn.should_exit = True
        self._thread.join()
        self.http.close()
        if self.store:
            self.store.close()


class Site(contextlib.ExitStack):
    """What replicas share: a database, a model and a clock."""

    def __init__(self, url):
        super().__init__()
        self.url, self.model, self.skipped_s = url, Model(), 0.0
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)

    def now(self):
        return time.time() + self.skipped_s

    def start(self, **args):
        self.callback((server := Server(self, args)).stop)
        return server

    def scalar(self, query):
        with self.engine.connect() as connection:
            return connection.exec_driver_sql(query).scalar() or 0

    def used_bytes(self):
        return self.scalar("SELECT sum(bytes) FROM owners")

    def is_empty(self):
        rows = (self.scalar(f"SELECT count(*) FROM {table}") for table in ("records", "contents"))
        return not (any(rows) or self.used_bytes())
