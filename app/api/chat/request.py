"""Reads OpenAI's chat completions, with Moonshot's and vLLM's extensions, into a `Request`."""

from msgspec.structs import replace
from pydantic import SkipValidation

from app.api import body, content, tool_use
from app.api.body import Blocks, Count
from app.api.chat.messages import ChatMessage, ChatTool, read_message, read_tools
from app.api.fields import UNSUPPORTED_FIELDS, ChoicesFields, ConversationFields, TopLogprobs
from app.api.reading import NeutralValues, Reading
from app.api.tool_use import AnthropicToolChoice, OpenAiToolChoice
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Conversation, Json, Message, Request, Thinking
from app.protocol.errors import invalid

_UNSUPPORTED: NeutralValues = {
    **UNSUPPORTED_FIELDS,
    **dict.fromkeys(["audio", "chat_template"], ()),
    **dict.fromkeys(["add_special_tokens", "echo"], (False,)),
    **dict.fromkeys(["documents", "functions", "mm_processor_kwargs"], ([], {})),
    "function_call": ("none",),
    "modalities": (["text"],),
}
_HINTS: NeutralValues = {"prediction": (), "verbosity": ("medium",)}
_HOSTED: NeutralValues = {"web_search_options": (), "mcp_servers": ([],)}
_OPENAI_EFFORTS = (None, "none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatRequest(ConversationFields, ChoicesFields):
    messages: SkipValidation[list[ChatMessage]]
    system: Blocks | None = None  # Anthropic's
    tools: SkipValidation[list[ChatTool | Json] | None] = None
    tool_choice: OpenAiToolChoice = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None


def read_request(document: Json, reading: Reading) -> Request:
    reading.refuse_fields(document, _UNSUPPORTED)
    reading.ignore_fields(document, _HINTS)
    reading.drop_hosted_tools(document, _HOSTED)
    chat = reading.fields(ChatRequest, document)
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    max_tokens = chat.max_completion_tokens or chat.max_tokens
    request = chat.request(_conversation(chat, reading), max_tokens, reading)
    chat.ask_for_choices(request, (chat.top_logprobs or 0) if chat.logprobs else None)
    # Opaque ids, because the model's own repeat once a client has shortened its history.
    request.options.native_call_ids = reading.adaptations.strict
    return request


def _conversation(chat: ChatRequest, reading: Reading) -> Conversation:
    adaptations = reading.adaptations
    entries = reading.history(chat.messages, "messages", read_message)
    messages = [message for entry in entries for message in entry.messages]
    if chat.system:
        adaptations.instead_of(body.unsupported("system"), Adaptation.SHAPE_CONVERTED)
        messages[:0] = content.read_system_prompt(chat.system, "system", adaptations)
    conversation = Conversation(
        messages,
        prefix=messages.pop() if entries[-1].partial or _continues(chat, messages) else None,
        tools=reading.value(chat.tools, "tools", read_tools),
        parallel_calls=chat.parallel_tool_calls is not False,
        thinking=_thinking(chat, adaptations),
    )
    choice = chat.tool_choice
    if isinstance(choice, dict) and choice.get("type") in ("auto", "any", "tool", "none"):
        refusal = body.unsupported_type(choice, "tool_choice")
        adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)
        body.validate(AnthropicToolChoice, choice, "tool_choice").apply(conversation)
    else:
        tool_use.apply_tool_choice(conversation, choice)
    tool_use.place_tools(conversation, can_load=False, adaptations=adaptations)
    return conversation


def _continues(chat: ChatRequest, messages: list[Message]) -> bool:
    """vLLM's way to ask for what `partial` does."""
    if chat.continue_final_message and not (messages and messages[-1].role == "assistant"):
        raise invalid("continue_final_message", "the last message must be the assistant's")
    if chat.add_generation_prompt is False and not chat.continue_final_message:
        raise body.unsupported("add_generation_prompt")
    return bool(chat.continue_final_message)


def _thinking(chat: ChatRequest, adaptations: Adaptations) -> Thinking:
    if chat.thinking and chat.thinking.type in ("adaptive", "between_tools"):
        refusal = invalid("thinking.type", "must be enabled or disabled")
        adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)
    if chat.reasoning_effort not in _OPENAI_EFFORTS:
        refusal = invalid("reasoning_effort", "is not a known effort")
        adaptations.instead_of(refusal, Adaptation.EFFORT_REPLACED)
    return replace(chat.asked_thinking(adaptations), on_kimi_scale=True)
