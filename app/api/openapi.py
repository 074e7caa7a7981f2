"""The server's OpenAPI document. Request schemas come from the models that validate requests."""

from functools import cache

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from app.api.body import RequestModel
from app.api.registry import APIS, Api
from app.api.tokens import DetokenizeRequest
from app.protocol.conversation import Json

_SCHEMAS = "#/components/schemas/"
_STRING, _INTEGER, _OBJECT = {"type": "string"}, {"type": "integer"}, {"type": "object"}
_TEXT_OR_NULL = {"type": ["string", "null"]}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _reference(model: type[RequestModel]) -> Json:
    return {"$ref": _SCHEMAS + model.__name__}


def _choices(**fields: Json) -> Json:
    choice = _object(
        index=_INTEGER, finish_reason={"enum": ["stop", "length", "tool_calls"]}, **fields
    )
    usage = _object(prompt_tokens=_INTEGER, completion_tokens=_INTEGER, total_tokens=_INTEGER)
    return _object(id=_STRING, model=_STRING, choices=_list(choice), usage=usage)


_USAGE = _object(input_tokens=_INTEGER, output_tokens=_INTEGER)
_TYPED = _list(_object(type=_STRING))
# The main fields of each whole reply. The vendors' own references describe the rest.
_REPLIES = {
    "chat": _choices(message=_object(role=_STRING, content=_STRING)),
    "completions": _choices(text=_STRING),
    "messages": _object(id=_STRING, content=_TYPED, stop_reason=_STRING, usage=_USAGE),
    "responses": _object(id=_STRING, output=_TYPED, status=_STRING, usage=_USAGE),
}
_MODEL = _object(id=_STRING, context_length={"type": ["integer", "null"]})
_ERROR = _object(error=_object(type=_STRING, message=_STRING))


@cache
def openapi_document(version: str) -> Json:
    models: list[type[BaseModel]] = [*(api.fields for api in APIS.values()), DetokenizeRequest]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMAS + "{model}"
    )
    paths = {api.path: {"post": _generation(name, api)} for name, api in APIS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kimi-serve", "version": version},
        "paths": paths | _token_paths() | _server_paths(),
        "security": [{"bearer": []}, {"apiKey": []}],
        "components": {
            "schemas": schemas["$defs"] | {"Error": _ERROR},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(
    name: str,
    summary: str,
    reply: Json,
    request: Json | None = None,
    kind: str = "application/json",
) -> Json:
    error = {"application/json": {"schema": {"$ref": _SCHEMAS + "Error"}}}
    operation: Json = {
        "operationId": name,
        "summary": summary,
        "responses": {
            "200": {"description": summary, "content": {kind: {"schema": reply}}},
            "default": {"description": "An error that names its cause", "content": error},
        },
    }
    if request:
        content = {"application/json": {"schema": request}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _generation(name: str, api: Api) -> Json:
    operation = _operation(name, api.title, _REPLIES[name], _reference(api.fields))
    operation["responses"]["200"]["content"]["text/event-stream"] = {"schema": _STRING}
    return operation


def _token_paths() -> Json:
    chat, messages = _reference(APIS["chat"].fields), _reference(APIS["messages"].fields)
    posts = {
        "/tokenize": _operation(
            "tokenize",
            "The token ids of a chat request or a text",
            _object(tokens=_list(_INTEGER), count=_INTEGER),
            {"anyOf": [chat, _object(prompt=_STRING)]},
        ),
        "/detokenize": _operation(
            "detokenize",
            "The text of token ids",
            _object(prompt=_STRING),
            _reference(DetokenizeRequest),
        ),
        "/v1/tokenizers/estimate-token-count": _operation(
            "estimateTokenCount",
            "The length of a chat request's prompt",
            _object(data=_object(total_tokens=_INTEGER)),
            chat,
        ),
        "/v1/messages/count_tokens": _operation(
            "countTokens",
            "The length of a Messages request's prompt",
            _object(input_tokens=_INTEGER),
            messages,
        ),
    }
    return {path: {"post": operation} for path, operation in posts.items()}


def _server_paths() -> Json:
    name = {"name": "name", "in": "path", "required": True, "schema": _STRING}
    health = _operation("health", "Whether every stage answers", _object(status=_STRING))
    health["security"] = []
    gets = {
        "/v1/models": _operation("listModels", "The model's names", _object(data=_list(_MODEL))),
        "/v1/models/{name}": _operation("getModel", "The model", _MODEL) | {"parameters": [name]},
        "/tokenizer_info": _operation(
            "tokenizerInfo",
            "The end-of-turn token",
            _object(eos_token=_STRING, bos_token=_TEXT_OR_NULL),
        ),
        "/version": _operation("version", "The server's version", _object(version=_STRING)),
        "/metrics": _operation("metrics", "Prometheus metrics", _STRING, kind="text/plain"),
        "/openapi.json": _operation("openapi", "This document", _OBJECT),
    }
    paths = {path: {"get": operation} for path, operation in gets.items()}
    return paths | {"/health": {"get": health, "head": health | {"operationId": "healthHead"}}}
