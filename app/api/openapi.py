"""The server's OpenAPI document. Its schemas are those of the models that validate requests."""

import re

from pydantic.json_schema import models_json_schema

from app.api.body import RequestModel
from app.api.registry import APIS
from app.api.tokens import DetokenizeRequest, TokenizeRequest
from app.protocol.conversation import Json

_SCHEMAS = "#/components/schemas/"
_CHAT, _MESSAGES = APIS["chat"].fields, APIS["messages"].fields
# Each route's summary, and the forms of its body. A route with none takes GET.
_ROUTES: dict[str, tuple[str, list[type[RequestModel]]]] = {
    **{api.path: (api.title, [api.fields]) for api in APIS.values()},
    "/tokenize": ("The token ids of a chat request or a text", [_CHAT, TokenizeRequest]),
    "/detokenize": ("The text of token ids", [DetokenizeRequest]),
    "/v1/tokenizers/estimate-token-count": ("The length of a chat request's prompt", [_CHAT]),
    "/v1/messages/count_tokens": ("The length of a Messages request's prompt", [_MESSAGES]),
    "/v1/models": ("The model's names", []),
    "/v1/models/{name}": ("The model", []),
    "/tokenizer_info": ("The end-of-turn token", []),
    "/version": ("The server's version", []),
    "/metrics": ("Prometheus metrics", []),
    "/openapi.json": ("This document", []),
    "/health": ("Whether every stage answers", []),
}
# Routes with no schema here, and each method's summary.
_OTHERS = {
    "/v1/responses/input_tokens": {"post": "The length of a Responses request's prompt"},
    "/v1/responses/compact": {"post": "Sum a history up"},
    "/v1/responses/{id}": {"get": "A response, or its stream", "delete": "Delete a response"},
    "/v1/responses/{id}/input_items": {"get": "A response's input"},
    "/v1/responses/{id}/cancel": {"post": "Cancel a background response"},
    "/v1/conversations": {"post": "Create a conversation"},
    "/v1/conversations/{id}": {
        "get": "A conversation",
        "post": "Set its metadata",
        "delete": "Delete it",
    },
    "/v1/conversations/{id}/items": {"get": "A conversation's items", "post": "Add items"},
    "/v1/conversations/{id}/items/{item_id}": {"get": "An item", "delete": "Delete an item"},
    "/v1/files": {"get": "The key's files", "post": "Upload a file"},
    "/v1/files/{id}": {"get": "A file's name and size", "delete": "Delete a file"},
    "/v1/files/{id}/content": {"get": "A file's bytes"},
    "/admin/status": {"get": "The server's health and load"},
    "/admin/sessions": {"get": "Sessions and recent requests"},
    "/admin/sessions/{id}/end": {"post": "End a session"},
    "/admin/requests/{id}/cancel": {"post": "Cancel a request"},
    "/admin/engines/{id}/drain": {"post": "Drain an Engine or a node", "delete": "Undo that"},
    "/admin/usage": {"get": "Usage by day, key and model", "delete": "Delete usage"},
}


def openapi_document(version: str) -> Json:
    models = dict.fromkeys(model for _, forms in _ROUTES.values() for model in forms)
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMAS + "{model}"
    )
    paths = {path: _path_item(*route) for path, route in _ROUTES.items()}
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    paths["/v1/models/{name}"]["get"]["parameters"] = [name]
    paths["/health"]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "kimi-serve", "version": version},
        "paths": paths | {path: _other_path_item(path) for path in _OTHERS},
        "security": [{"bearer": []}, {"apiKey": []}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _other_path_item(path: str) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    methods = {method: _path_item(summary, [])["get"] for method, summary in _OTHERS[path].items()}
    return methods | {"parameters": parameters}


def _path_item(summary: str, forms: list[type[RequestModel]]) -> Json:
    replies = {"200": {"description": summary}, "default": {"description": "An error"}}
    operation = {"summary": summary, "responses": replies}
    if not forms:
        return {"get": operation}
    schema = {"anyOf": [{"$ref": _SCHEMAS + model.__name__} for model in forms]}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {"post": operation | {"requestBody": body}}
