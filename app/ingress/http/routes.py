"""The route table, and the handlers that need no pipeline."""

from functools import cache

from msgspec.json import encode
from starlette.routing import compile_path

from app.api.openapi import openapi_document
from app.api.registry import APIS
from app.api.tokens import DETOKENIZE, tokenizer_info
from app.config.settings import Settings
from app.ingress.admin.live import visible_to
from app.ingress.catalog import Catalog, versions
from app.ingress.http.endpoint import Endpoint
from app.ingress.pipeline import Pipeline
from app.ingress.stages import Stages
from app.ingress.telemetry import cluster_metrics
from app.ingress.telemetry.record import RequestRecord
from app.protocol.errors import ApiError, ErrorCode

_ONE_MODEL = "/v1/models/"


class Routes:
    def __init__(
        self, settings: Settings, stages: Stages, pipeline: Pipeline, others: dict[str, Endpoint]
    ) -> None:
        self._stages, self._pipeline, self._family = stages, pipeline, settings.model_family
        self._catalog, self._cluster = Catalog(settings), cluster_metrics.ClusterMetrics()
        get, post = ("GET", "HEAD"), ("POST",)
        self._table = {
            **{api.path: Endpoint(post, pipeline.complete, name) for name, api in APIS.items()},
            **others,
            "/tokenize": Endpoint(post, self._tokenize),
            "/detokenize": Endpoint(post, self._detokenize),
            "/tokenizer_info": Endpoint(get, self._tokenizer_info),
            "/v1/tokenizers/estimate-token-count": Endpoint(post, self._estimate_tokens),
            "/v1/messages/count_tokens": Endpoint(post, self._count_tokens, "messages"),
            "/v1/models": Endpoint(get, self._models),
            _ONE_MODEL + "{name:path}": Endpoint(get, self._model),
            "/version": Endpoint(get, self._version),
            "/openapi.json": Endpoint(get, self._openapi),
            "/metrics": Endpoint(get, self._metrics, polled=True),
            "/health": Endpoint(get, self._health, needs_key=False, polled=True),
        }
        self._patterns = [
            (compile_path(path)[0], found) for path, found in self._table.items() if "{" in path
        ]
        self._unknown = Endpoint((), self._no_such_route)

    def find(self, path: str) -> Endpoint:
        with_ids = (found for regex, found in self._patterns if regex.fullmatch(path))
        return self._table.get(path) or next(with_ids, self._unknown)

    async def _no_such_route(self, request: RequestRecord) -> None:
        raise ApiError(404, f"No such route. There are {', '.join(self._table)}.")

    async def _tokenize(self, request: RequestRecord) -> bytes:
        result = await self._pipeline.tokenize(request, request.api)
        ids, count = result["tokens"], result["counted"]
        context_length = await self._stages.known_context_length()
        return encode({"count": count, "max_model_len": context_length, "tokens": ids})

    async def _estimate_tokens(self, request: RequestRecord) -> bytes:
        return encode({"data": {"total_tokens": await self._count(request)}})

    async def _count_tokens(self, request: RequestRecord) -> bytes:
        return encode({"input_tokens": await self._count(request)})

    async def _count(self, request: RequestRecord) -> int:
        return (await self._pipeline.tokenize(request, request.api, count_only=True))["counted"]

    async def _detokenize(self, request: RequestRecord) -> bytes:
        return encode(await self._pipeline.tokenize(request, DETOKENIZE))

    async def _tokenizer_info(self, request: RequestRecord) -> bytes:
        return encode(tokenizer_info(self._family))

    async def _models(self, request: RequestRecord) -> bytes:
        return encode(self._catalog.models(await self._stages.known_context_length()))

    async def _model(self, request: RequestRecord) -> bytes:
        name = request.exchange.path.removeprefix(_ONE_MODEL)
        return encode(self._catalog.model(name, await self._stages.known_context_length()))

    async def _version(self, request: RequestRecord) -> bytes:
        return encode(versions() | {"engine": self._catalog.engine(await self._stages.probe())})

    async def _openapi(self, request: RequestRecord) -> bytes:
        return _openapi_json()

    async def _metrics(self, request: RequestRecord) -> None:
        page = await self._cluster.page(visible_to(request.key))
        await request.exchange.respond(page, content_type=cluster_metrics.CONTENT_TYPE)

    async def _health(self, request: RequestRecord) -> bytes:
        if await self._stages.probe() is None:
            raise ApiError(503, "A stage has no working replica.", code=ErrorCode.UNAVAILABLE)
        return b'{"status":"ok"}'


@cache
def _openapi_json() -> bytes:
    return encode(openapi_document(versions()["version"]))
