"""The APIs, by name."""

from collections.abc import Callable
from dataclasses import dataclass

from app.api.anthropic import request as anthropic_request
from app.api.anthropic.reply import AnthropicWriter
from app.api.chat import request as chat_request
from app.api.chat.reply import ChatWriter
from app.api.responses import request as responses_request
from app.api.responses.reply import ResponsesWriter
from app.api.writer import Writer
from app.config.limits import Limits
from app.protocol.conversation import Json, Request


@dataclass(frozen=True)
class Api:
    path: str  # the route, which takes POST
    read: Callable[[Json, Limits], Request]
    writer: type[Writer]
    native_call_ids: bool  # whether `functions.NAME:N` is a legal id in it


APIS = {
    "chat": Api(
        "/v1/chat/completions", chat_request.read_request, ChatWriter, native_call_ids=True
    ),
    "messages": Api(
        "/v1/messages", anthropic_request.read_request, AnthropicWriter, native_call_ids=False
    ),
    "responses": Api(
        "/v1/responses", responses_request.read_request, ResponsesWriter, native_call_ids=False
    ),
}
