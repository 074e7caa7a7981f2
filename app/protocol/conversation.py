"""The one model of a request. Every HTTP API is translated into it.

Messages and tools are frozen, because the Renderer shares them between a conversation's turns.
"""

from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct, field

from app.protocol.adaptations import Adaptations

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]


class Image(Struct, frozen=True):
    """An image or a video, as it was sent."""

    url: str  # or bare base64
    where: str  # the request field that holds it, for errors
    is_video: bool = False


class Document(Struct, frozen=True):
    """A file of any kind, as it was sent."""

    url: str  # or bare base64
    title: str
    where: str


class Picture(Struct, eq=False):
    """What the vision encoder gets: an image, a page, or a few frames of a video."""

    data: bytes  # `util/pixels.py` decodes it
    width: int  # before any shrinking
    height: int
    tokens: int
    is_video: bool = False


Part = str | Image | Document | Picture  # the Renderer leaves only text and pictures


class ToolCall(Struct, frozen=True):
    id: str
    name: str  # as the model knows it, which includes the namespace
    arguments: str
    namespace: str = ""


class ToolKind(StrEnum):
    """How the client wants a call back. To the model, every tool is a function."""

    FUNCTION = auto()
    CUSTOM = auto()  # its input is free text
    TOOL_SEARCH = auto()
    LOCAL_SHELL = auto()
    SHELL = auto()
    APPLY_PATCH = auto()


class Tool(Struct, frozen=True):
    declaration: Json  # in the chat API's shape, as the client sent it: prompts print it whole
    where: str
    kind: ToolKind = ToolKind.FUNCTION
    namespace: str = ""
    member_name: str = ""  # the client's name for it inside the namespace
    deferred: bool = False  # declared where the conversation loads it, not at the top

    @property
    def name(self) -> str:
        return self.declaration["function"]["name"]

    @property
    def parameters(self) -> Json:
        return self.declaration["function"].get("parameters") or {}

    @property
    def strict(self) -> bool:
        return self.declaration["function"].get("strict") is True


class Message(Struct, frozen=True):
    role: Role
    parts: list[Part] = []
    name: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = []
    call_id: str = ""  # the call that a tool message answers
    tools: list[Tool] = []  # a system message that declares tools has no other content
    loads: list[Tool | str] = []  # tools to declare after it; a string names a deferred tool
    refusals: list[tuple[str, str]] = []  # for what it lost: the field, and the reason


class AnswerFormat(Struct):
    """The answer must be JSON: any object, or a value that fits `schema`."""

    schema: Json | None = None
    strict: bool | None = None
    where: str = "response_format"


class Thinking(Struct):
    """What the request asks for. A field that it leaves out is None, and takes the default."""

    enabled: bool | None = None
    keep: bool | None = None  # whether the reasoning of finished turns stays in the prompt
    effort: str | None = None
    budget: int | None = None
    where: str = "thinking"  # empty if the API's default turned it off
    on_kimi_scale: bool = False  # the effort came in a field of Moonshot's API


class Conversation(Struct):
    messages: list[Message]
    prefix: Message | None = None  # the start of the reply, for the model to continue
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    named_tool: str | None = None  # narrows `required` to one call of one tool
    allowed_tools: list[str] | None = None  # narrows the calls, and leaves the prompt as it is
    parallel_calls: bool = True
    answer_format: AnswerFormat | None = None
    thinking: Thinking = field(default_factory=Thinking)

    def declared_tools(self) -> list[Tool]:
        return self.tools + [tool for message in self.messages for tool in message.tools]

    def callable_tools(self) -> list[Tool]:
        """One tool for each name. A later declaration replaces an earlier one."""
        return list({tool.name: tool for tool in self.declared_tools()}.values())

    def newest_input(self) -> int:
        """The index from which the messages are the user's newest input, which can be refused.

        Only the last user message counts: an earlier one that was refused is still in the history.
        One that follows tool results is the agent's, which puts their images and files there.
        """
        messages, end = self.messages, len(self.messages)
        while end and messages[end - 1].role == "system":
            end -= 1
        follows_results = end > 1 and messages[end - 2].role == "tool"
        return end - 1 if end and messages[end - 1].role == "user" and not follows_results else end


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
    prompt_logprobs: int | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_detection: dict[str, int] | None = None


class ClientTool(Struct):
    """A tool as the client knows it."""

    kind: ToolKind
    namespace: str
    name: str


class ReplyOptions(Struct):
    """What a request asks of its reply's form. Each API sets the fields that it has."""

    tools: dict[str, ClientTool] = {}  # those that are not plain functions, by the model's name
    include_usage: bool = False
    logprobs: bool = False
    token_ids: bool = False
    prompt_token_ids: bytes = b""  # 32-bit; the Renderer adds them if `token_ids` is set
    hide_reasoning: bool = False
    compaction: bool = False  # the answer is a summary that is to replace the history
    native_call_ids: bool = False  # `functions.NAME:N`, on the K2 line
    skip_special_tokens: bool = True
    reasoning_events: str = "openai"  # the specification that names them
    reasoning_summary: bool = False
    encrypted_reasoning: bool = False
    repeated_fields: bytes = b"{}"  # JSON: the request's fields that the reply has too


class Request(Struct):
    conversation: Conversation
    sampling: Sampling
    raw_prompt: str | list[int] | None = None  # stands in for the conversation in /v1/completions
    echo: bool = False  # the reply starts with the raw prompt
    model: str | None = None
    stream: bool = False
    n: int = 1
    stop: list[str] = []
    truncate: bool = False  # drop the oldest turns of a conversation that is too long
    priority: int | None = None
    cache_key: str | None = None
    cache_salt: str | None = None
    other_fields: Json = {}  # those that the API does not define, for a plugin to read
    options: ReplyOptions = field(default_factory=ReplyOptions)
    adaptations: Adaptations = field(default_factory=Adaptations)
