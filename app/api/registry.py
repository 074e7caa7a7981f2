"""The APIs, by name. A new API is one entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from app.api.anthropic import request as anthropic
from app.api.anthropic.reply import AnthropicWriter
from app.api.body import RequestModel
from app.api.chat import request as chat
from app.api.chat.reply import ChatWriter
from app.api.completions import request as completions
from app.api.completions.reply import CompletionsWriter
from app.api.reading import Reading
from app.api.responses import request as responses
from app.api.responses.reply import ResponsesWriter
from app.api.writer import ReplyWriter
from app.protocol.conversation import Json, Request


@dataclass(frozen=True, kw_only=True)
class Api:
    title: str
    path: str  # the route, which takes POST
    fields: type[RequestModel]
    read: Callable[[Json, Reading], Request]
    writer: type[ReplyWriter]
    history_field: str = ""  # the list that grows with a conversation; empty for a raw prompt

    @cached_property
    def field_names(self) -> frozenset[str]:
        return frozenset(self.fields.model_fields)

    @property
    def is_raw(self) -> bool:
        """Whether the prompt and the reply are plain text, with no chat format."""
        return not self.history_field


APIS = {
    "chat": Api(
        title="OpenAI chat completions",
        path="/v1/chat/completions",
        fields=chat.ChatRequest,
        read=chat.read_request,
        writer=ChatWriter,
        history_field="messages",
    ),
    "messages": Api(
        title="Anthropic Messages",
        path="/v1/messages",
        fields=anthropic.MessagesRequest,
        read=anthropic.read_request,
        writer=AnthropicWriter,
        history_field="messages",
    ),
    "responses": Api(
        title="OpenAI Responses",
        path="/v1/responses",
        fields=responses.ResponsesRequest,
        read=responses.read_request,
        writer=ResponsesWriter,
        history_field="input",
    ),
    "completions": Api(
        title="OpenAI completions",
        path="/v1/completions",
        fields=completions.CompletionsRequest,
        read=completions.read_request,
        writer=CompletionsWriter,
    ),
}
