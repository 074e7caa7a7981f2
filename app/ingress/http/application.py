"""The ASGI application. It checks the key, calls the route, and accounts for the request."""

import asyncio
import contextlib
import logging

from opentelemetry.trace import Span
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.registry import APIS
from app.cluster.ray_compat import keeping_our_request_id, set_request_id
from app.config.settings import Settings
from app.ingress.access.anonymous import AnonymousAccess
from app.ingress.access.keys import ANONYMOUS, Key, Keys
from app.ingress.access.quotas import Quotas
from app.ingress.access.usage import UsageMeter
from app.ingress.admin.activity import Activity
from app.ingress.admin.cluster import Cluster
from app.ingress.admin.live import LiveView
from app.ingress.admin.routes import admin_routes
from app.ingress.admin.usage import UsageRoutes
from app.ingress.http.endpoint import Endpoint
from app.ingress.http.exchange import Exchange, SlowClient
from app.ingress.http.routes import Routes
from app.ingress.pipeline import Pipeline
from app.ingress.stages import Stages
from app.ingress.stored.routes import StoredRoutes
from app.ingress.stored.websocket import WebSockets
from app.ingress.telemetry.metrics import IngressMetrics
from app.ingress.telemetry.record import Ending, RequestRecord
from app.protocol.errors import ApiError, ErrorCode
from app.store.store import Store
from app.util import tracing

TICK_S = 1.0
FAREWELL_S = 2.0  # how long open requests get to send their error when the server stops
logger = logging.getLogger("ray.serve")
_FILE_ONLY = {"log_to_stderr": False}


class Application:
    def __init__(
        self,
        settings: Settings,
        stages: Stages,
        store: Store | None,
        cluster: Cluster,
        anonymous: AnonymousAccess,
    ) -> None:
        self._anonymous = anonymous
        self.keys = Keys(settings.share_cache_between_keys)
        self.quotas = Quotas(self.keys)
        self._settings, self._metrics = settings, IngressMetrics()
        self._requests: set[RequestRecord] = set()
        self.meter = UsageMeter(store, self.keys, settings.model)
        self.activity = Activity(self._requests)
        self._pipeline = Pipeline(settings, stages, self.quotas, self.meter, self._metrics, store)
        live = LiveView(settings, stages, cluster, self.keys, self.meter)
        admin = admin_routes(live, UsageRoutes(store, self.keys, self.meter))
        self.stored = StoredRoutes(settings, store, self.keys, self._pipeline, self.serve)
        self._websockets = WebSockets(
            self._identify,
            settings.cors_origins,
            self._pipeline.capacity,
            self.stored.responses,
            self.serve,
        )
        self._routes = Routes(settings, stages, self._pipeline, self.stored.table | admin)
        self._handle: ASGIApp = self._exchange
        if settings.cors_origins:
            self._handle = CORSMiddleware(
                self._exchange,
                allow_origins=settings.cors_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["*"],
            )
        self._stopping = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":  # Serve also offers the lifespan protocol, which is optional
            await self._handle(scope, receive, keeping_our_request_id(send))
        elif scope["type"] == "websocket":
            await self._websockets(scope, receive, send)

    async def _exchange(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        await self.serve(exchange, self._routes.find(exchange.path))

    async def serve(self, exchange: Exchange, route: Endpoint) -> None:
        set_request_id(exchange.id)
        with _span(exchange, route) as span:
            request = RequestRecord(exchange, route.api, tracing.traceparent_of(span))
            self._requests.add(request)
            try:
                await self._answer(request, route)
            finally:
                self._requests.remove(request)
                self._account(request, route, span)

    async def tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            try:
                self.tick(TICK_S)
            except Exception:  # the streams matter more than the metrics
                logger.exception("The Ingress's periodic work failed")

    def tick(self, period_s: float) -> None:
        """One timer does the periodic work of every request, so that a token costs none."""
        for request in self._requests:
            request.exchange.tick(period_s, self._settings.slow_client_timeout_s)
            if request.first_token_s is not None:
                self._meter(request, ended=False)
            if request.key.tokens_per_minute:
                self.quotas.charge(request.key.name, request.take_uncharged_tokens(ended=False))
        self._metrics.flush(
            open_count=self._pipeline.capacity.open, keys_file_broken=self.keys.file_is_broken
        )

    def refuse_requests(self) -> int:
        """Refuses later requests, and returns how many are still open."""
        self._stopping = True
        return len(self._requests)

    async def end_requests(self) -> None:
        """Ends every open request with an error, and refuses later ones."""
        self._stopping = True
        for request in self._requests:
            request.exchange.interrupt(_shutting_down())
        for _ in range(20):
            if self._requests:
                await asyncio.sleep(FAREWELL_S / 20)
        await self.meter.flush()

    async def _answer(self, request: RequestRecord, route: Endpoint) -> None:
        exchange = request.exchange
        try:
            async with exchange.interruptible():
                await self._call(request, route)
            request.ending = Ending.OK
        except SlowClient:
            request.ending = Ending.SLOW_CLIENT
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.exception("Request %s failed", exchange.id)
                error = ApiError(500, f"The server failed. Its log has request {exchange.id}.")
            # Its frames hold the body, in a cycle that could wait minutes for the collector.
            error.__traceback__ = error.__context__ = None
            request.fail(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.slow_client_timeout_s):
                    await exchange.fail(error, APIS[route.api].writer)

    async def _call(self, request: RequestRecord, route: Endpoint) -> None:
        exchange = request.exchange
        if route.needs_key:
            request.key = self._identify(exchange, route.is_private)
        if route.is_private:
            exchange.response_headers.append((b"cache-control", b"no-store"))
        if self._stopping:
            raise _shutting_down()
        if route.methods and exchange.method not in route.methods:
            exchange.response_headers.append((b"allow", ", ".join(route.methods).encode()))
            raise ApiError(405, f"This route takes {' or '.join(route.methods)}.")
        if (body := await route.handler(request)) is not None:
            await exchange.respond(body)

    def _identify(self, exchange: Exchange, is_private: bool = False) -> Key:
        if (key := self.keys.identify(exchange.headers)) is ANONYMOUS:
            self._anonymous.check(exchange.peer, exchange.headers, is_private)
        return key

    def _meter(self, request: RequestRecord, *, ended: bool) -> None:
        if counts := request.take_unmetered_usage(ended=ended):
            self.meter.count(request.key.name, counts)
            self.activity.count(counts)

    def _account(self, request: RequestRecord, route: Endpoint, span: Span) -> None:
        if request.exchange.method not in ("GET", "HEAD", "OPTIONS"):
            self.quotas.charge(request.key.name, request.take_uncharged_tokens(ended=True))
            self._metrics.count(request)
            if request.key.name and not route.is_private:
                self._meter(request, ended=True)
                self.activity.ended(request)
        if not (route.polled and request.ending is Ending.OK):
            logger.info(request.log_line(), extra=_FILE_ONLY)
        if span.is_recording():
            span.set_attributes(request.span_attributes(self._settings.model_name))
            if request.error:
                tracing.fail(span, str(request.error.code or request.error.status))


def _span(exchange: Exchange, route: Endpoint) -> contextlib.AbstractContextManager[Span]:
    if exchange.method == "POST" and "POST" in route.methods:
        return tracing.request_span(f"POST {exchange.path}", exchange.headers)
    return tracing.NO_SPAN


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code=ErrorCode.SHUTTING_DOWN)
