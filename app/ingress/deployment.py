"""The Ingress: HTTP in and out. It composes the other three."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from app.api.registry import APIS
from app.config.settings import Settings
from app.ingress.admission import Admission
from app.ingress.auth import Keys
from app.ingress.exchange import Exchange
from app.ingress.stages import Stages
from app.protocol.context import Caller, RequestContext
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.messages import Submission
from app.protocol.progress import Phase, Progress
from app.transport.ray_compat import ServeDeployment, node_address, set_request_id
from app.util import metrics, process

logger = logging.getLogger("ray.serve")
MAX_OPEN_REQUESTS = 4_000
TICK_S = 1.0
Handler = Callable[[Exchange, str, str], Awaitable[None]]


class _Raw(Response):
    """Serve calls a response with the ASGI arguments, which is how a handler gets them."""

    def __init__(self, serve: Callable[[Exchange], Awaitable[None]]) -> None:
        self._serve = serve

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._serve(Exchange(scope, receive, send))


class Ingress:
    async def __init__(self, settings: Settings, renderer: Any, parser: Any) -> None:  # type: ignore[misc]
        process.collect_garbage_less_often()
        self._settings = settings
        self._keys = Keys(settings.share_cache_between_keys)
        self._admission = Admission(MAX_OPEN_REQUESTS)
        self._stages = Stages(settings, ServeDeployment(renderer), ServeDeployment(parser))
        await self._stages.listen(node_address())
        self._streams: dict[Exchange, asyncio.Task[Any]] = {}
        self._ticker = asyncio.create_task(self._tick())
        self._started = int(time.time())
        count = self._count
        self._routes: dict[str, tuple[str, str, Handler]] = {
            "/v1/chat/completions": ("POST", "chat", self._complete),
            "/v1/messages": ("POST", "messages", self._complete),
            "/v1/responses": ("POST", "responses", self._complete),
            "/tokenize": ("POST", "chat", self._tokenize),
            "/v1/tokenizers/estimate-token-count": (
                "POST",
                "chat",
                partial(count, lambda n: {"data": {"total_tokens": n}}),
            ),
            "/v1/messages/count_tokens": (
                "POST",
                "messages",
                partial(count, lambda n: {"input_tokens": n}),
            ),
            "/v1/models": ("GET", "chat", self._models),
            f"/v1/models/{settings.served_model_name}": ("GET", "chat", self._models),
            "/health": ("GET", "chat", self._health),
        }

    async def __call__(self, request: Request) -> Response:
        return _Raw(self._serve)

    async def _complete(self, exchange: Exchange, api: str, salt: str) -> None:
        """The whole pipeline: render, then generate and parse, then send."""
        with self._admission:
            body = await exchange.body(self._settings.limits.body_bytes)
            progress, parts = Progress(), list[bytes]()
            job = await self._stages.render(_submission(exchange, api, body, salt), progress)
            del body
            _observe(exchange, "render")
            write = exchange.write if job.reply.stream else parts.append

            def on_phase(phase: Phase) -> None:
                if phase is Phase.WAITING and job.reply.stream:
                    write(b": waiting\n\n")
                elif phase is Phase.PREFILLING:
                    self._admission.running += 1
                elif phase is Phase.DECODING:
                    _observe(exchange, "total")

            reply = asyncio.create_task(self._stages.generate(job, progress, write, on_phase))
            try:
                if job.reply.stream:
                    await self._stream(exchange, reply)
                else:
                    await reply
                    await exchange.respond(b"".join(parts))
            finally:
                reply.cancel()
                self._admission.running -= progress.phase not in (Phase.NEW, Phase.WAITING)
                _record(progress)

    async def _stream(self, exchange: Exchange, reply: asyncio.Task[None]) -> None:
        sending = self._streams[exchange] = asyncio.create_task(exchange.stream(reply))
        try:
            await sending
        except asyncio.CancelledError:
            if exchange in self._streams:
                raise
            raise _SlowClient from None
        finally:
            self._streams.pop(exchange, None)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            metrics.open_requests().set(self._admission.open, {"stage": "Ingress"})
            patience_s = self._settings.slow_client_timeout_s
            for exchange in [e for e in self._streams if not e.tick(TICK_S, patience_s)]:
                self._streams.pop(exchange).cancel()

    async def _serve(self, exchange: Exchange) -> None:
        method, api, handler = self._routes.get(exchange.path, (None, "chat", None))
        outcome = "disconnected"
        set_request_id(exchange.id)
        try:
            salt = "" if exchange.path == "/health" else self._keys.salt_for(exchange.headers)
            if handler is None:
                raise ApiError(404, f"No such route. There are {', '.join(self._routes)}.")
            if exchange.method != method:
                raise ApiError(405, f"This route takes {method}.")
            await handler(exchange, api, salt)
            outcome = "ok"
        except _SlowClient:
            outcome = "slow_client"
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.exception("Request %s failed", exchange.id)
                error = ApiError(500, f"The server failed. Its log has request {exchange.id}.")
            outcome = _OUTCOMES.get(error.status, "invalid")
            await exchange.fail(error, APIS[api].writer)
        finally:
            if exchange.method != "GET":
                metrics.requests().inc(tags={"api": api, "outcome": outcome})
                elapsed = time.monotonic() - exchange.arrived
                process.log_request(exchange.id, "Ended %s in %.3f s", outcome, elapsed)

    async def _tokens(self, exchange: Exchange, api: str, salt: str) -> Json:
        body = await exchange.body(self._settings.limits.body_bytes)
        return await self._stages.tokenize(_submission(exchange, api, body, salt), Progress())

    async def _count(
        self, word: Callable[[int], Json], exchange: Exchange, api: str, salt: str
    ) -> None:
        await exchange.respond(encode(word((await self._tokens(exchange, api, salt))["counted"])))

    async def _tokenize(self, exchange: Exchange, api: str, salt: str) -> None:
        ids = (await self._tokens(exchange, api, salt))["tokens"]
        context = await self._stages.known_context_length()
        await exchange.respond(encode({"count": len(ids), "max_model_len": context, "tokens": ids}))

    async def _models(self, exchange: Exchange, api: str, salt: str) -> None:
        settings, context = self._settings, await self._stages.known_context_length()
        family = settings.model_family
        model = {
            "id": settings.served_model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "kimi-serve",
            "context_length": context,
            "max_model_len": context,
            "supports_image_in": bool(family.image_patches)
            and not settings.engine.get("language_model_only"),
            "supports_video_in": False,
            "supports_reasoning": family.thinks != "never",
        }
        listing = exchange.path == "/v1/models"
        await exchange.respond(encode({"object": "list", "data": [model]} if listing else model))

    async def _health(self, exchange: Exchange, api: str, salt: str) -> None:
        if await self._stages.probe() is None:
            raise ApiError(503, "A stage has no working replica.", code=ErrorCode.UNAVAILABLE)
        await exchange.respond(b'{"status":"ok"}')


class _SlowClient(Exception):
    """The client stopped reading, and is dropped."""


_OUTCOMES = {401: "unauthorized", 429: "overloaded", 500: "failed", 503: "unavailable"}


def _submission(exchange: Exchange, api: str, body: bytes, salt: str) -> Submission:
    return Submission(RequestContext(exchange.id, Caller(cache_salt=salt)), api, body)


def _record(progress: Progress) -> None:
    for kind in progress.usage.__struct_fields__:
        if count := getattr(progress.usage, kind):
            metrics.tokens().inc(count, {"kind": kind})
    for outcome, reason in progress.calls:
        metrics.tool_calls().inc(tags={"outcome": outcome, "reason": reason or "none"})
    for wait, seconds in progress.waits.items():
        metrics.first_token().observe(seconds, {"stage": wait.value})


def _observe(exchange: Exchange, stage: str) -> None:
    metrics.first_token().observe(time.monotonic() - exchange.arrived, {"stage": stage})
