"""The one model of a request. Every HTTP API is translated into it."""

from typing import Any, Literal

from msgspec import Struct, field

Json = dict[str, Any]


class Image(Struct):
    url: str
    where: str  # the request field that holds it, for errors


class ToolCall(Struct):
    id: str
    name: str
    arguments: str


class Tool(Struct):
    declaration: Json  # in the chat API's shape, as the client sent it: prompts print it whole
    where: str

    @property
    def name(self) -> str:
        return self.declaration["function"]["name"]

    @property
    def parameters(self) -> Json:
        return self.declaration["function"].get("parameters") or {}

    @property
    def strict(self) -> bool:
        return self.declaration["function"].get("strict") is True


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | Image] = []
    name: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = []
    call_id: str = ""  # the call that a tool message answers
    tools: list[Tool] = []  # declared in mid-conversation

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]


class AnswerFormat(Struct):
    """The answer must be JSON: any object, or a value that fits `schema`."""

    schema: Json | None = None
    strict: bool | None = None
    where: str = "response_format"


class Thinking(Struct):
    enabled: bool | None = None  # None leaves it to the model's default
    keep: bool = False
    effort: str | None = None
    budget: int | None = None
    where: str = "thinking"


class Conversation(Struct):
    messages: list[Message]
    prefix: Message | None = None  # the start of the reply, for the model to continue
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # narrows `required` to one tool
    parallel_calls: bool = True
    answer_format: AnswerFormat | None = None
    thinking: Thinking = field(default_factory=Thinking)

    def callable_tools(self) -> list[Tool]:
        return self.tools + [tool for message in self.messages for tool in message.tools]

    def images(self) -> list[Image]:
        return [p for message in self.messages for p in message.parts if isinstance(p, Image)]


class Sampling(Struct):
    """vLLM's sampling parameters, under vLLM's names. None takes the default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    logprobs: int | None = None


class Request(Struct):
    conversation: Conversation
    sampling: Sampling
    model: str | None = None
    stream: bool = False
    n: int = 1
    stop: list[str] = []
    cache_key: str | None = None
    cache_salt: str | None = None
    replay: list[int] | None = None
    options: Json = {}  # passed on to the same API's reply writer

    @property
    def has_media(self) -> bool:
        """Whether rendering decodes an image or a document, which is too slow for an event loop."""
        return bool(self.conversation.images())


def function_tool(
    where: str, name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Tool:
    """A tool from another API, with the fields that a chat request would have carried."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in fields.items() if value is not None}
    return Tool({"type": "function", "function": function}, where)


def nearest_effort(effort: str | None) -> str | None:
    """Kimi's effort for one on another vendor's scale."""
    return {"minimal": "low", "medium": "high", "xhigh": "max"}.get(effort or "", effort)
