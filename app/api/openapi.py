"""The server's OpenAPI document."""

from app.api.registry import APIS
from app.protocol.conversation import Json


def openapi_document(version: str) -> Json:
    paths = {api.path: {"post": {"operationId": name}} for name, api in APIS.items()}
    return {"openapi": "3.1.0", "info": {"title": "kimi-serve", "version": version}, "paths": paths}
