"""The routes of the stored resources."""

from collections.abc import Awaitable, Callable

from app.config.settings import Settings
from app.ingress.access.keys import Keys
from app.ingress.http.endpoint import Endpoint, Serve
from app.ingress.pipeline import Pipeline
from app.ingress.stored.background import Background
from app.ingress.stored.conversations import Conversations
from app.ingress.stored.files import Files
from app.ingress.stored.responses import Responses
from app.ingress.telemetry.record import RequestRecord
from app.store.store import Store

Handler = Callable[..., Awaitable[bytes | None]]  # takes the request, then the ids in its path


class StoredRoutes:
    def __init__(
        self,
        settings: Settings,
        store: Store | None,
        keys: Keys,
        pipeline: Pipeline,
        serve: Serve,
    ) -> None:
        limits = settings.limits
        self.background = background = Background(store, keys, pipeline, serve)
        self.responses = responses = Responses(limits, store, pipeline, background)
        talks, files = Conversations(limits, store, pipeline), Files(limits, store, pipeline)
        handlers: dict[str, dict[str, Handler]] = {
            "/v1/responses": {"POST": responses.create},
            "/v1/responses/input_tokens": {"POST": responses.count_tokens},
            "/v1/responses/compact": {"POST": responses.compact},
            "/v1/responses/{id}": {"GET": responses.retrieve, "DELETE": responses.delete},
            "/v1/responses/{id}/input_items": {"GET": responses.input_items},
            "/v1/responses/{id}/cancel": {"POST": background.cancel},
            "/v1/conversations": {"POST": talks.create},
            "/v1/conversations/{id}": {
                "GET": talks.retrieve,
                "POST": talks.update,
                "DELETE": talks.delete,
            },
            "/v1/conversations/{id}/items": {"GET": talks.list_items, "POST": talks.add_items},
            "/v1/conversations/{id}/items/{item_id}": {
                "GET": talks.retrieve_item,
                "DELETE": talks.delete_item,
            },
            "/v1/files": {"GET": files.list_files, "POST": files.upload},
            "/v1/files/{id}": {"GET": files.retrieve, "DELETE": files.delete},
            "/v1/files/{id}/content": {"GET": files.content},
        }
        self.table = {path: _route(path, by_method) for path, by_method in handlers.items()}


def _route(pattern: str, by_method: dict[str, Handler]) -> Endpoint:
    places = [place for place, step in enumerate(pattern.split("/")) if step.startswith("{")]

    def handle(request: RequestRecord) -> Awaitable[bytes | None]:
        steps = request.exchange.path.split("/")
        return by_method[request.exchange.method](request, *(steps[place] for place in places))

    return Endpoint(tuple(by_method), handle, "responses")
