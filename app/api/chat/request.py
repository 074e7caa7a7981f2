"""OpenAI chat completions, with Moonshot's and vLLM's extensions, into a `Request`."""

import json
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, Tag
from typing_extensions import TypedDict

from app.api import body
from app.api.body import BY_JSON_TYPE, Count, Model, Replay, Seed
from app.config.limits import Limits
from app.protocol.conversation import (
    AnswerFormat,
    Conversation,
    Image,
    Json,
    Message,
    Request,
    Sampling,
    Thinking,
    Tool,
    ToolCall,
)
from app.protocol.errors import invalid

Text = Annotated[str, Tag("<str>")]
Nothing = Annotated[None, Tag("<NoneType>")]
Content = Annotated[Text | Annotated[list[Json], Tag("<list>")] | Nothing, BY_JSON_TYPE]
Penalty = Annotated[float, Field(ge=-2, le=2)]

# Fields of OpenAI's API or of vLLM's that would change the result, and their neutral values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["audio", "chat_template", "guided_choice", "guided_grammar", "guided_json", "guided_regex",
         "prompt_logprobs", "structural_tag", "structured_outputs", "truncate_prompt_tokens",
         "web_search_options", "prediction", "allowed_token_ids", "kv_transfer_params"], ()),
    **dict.fromkeys(
        ["add_special_tokens", "continue_final_message", "echo", "ignore_eos", "min_tokens",
         "include_stop_str_in_output", "return_token_ids", "return_tokens_as_token_ids",
         "use_beam_search", "priority"], (False,)),
    **dict.fromkeys(
        ["bad_words", "documents", "functions", "logits_processors", "mm_processor_kwargs",
         "stop_token_ids", "vllm_xargs"], ([], {})),
    **dict.fromkeys(
        ["add_generation_prompt", "best_of", "include_reasoning", "length_penalty"], (1,)),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}  # fmt: skip


# Messages are typed dictionaries, which validate several times faster than models: an agent
# sends hundreds in every request.
class _Called(TypedDict):
    name: str
    arguments: NotRequired[Annotated[Text | Annotated[Json, Tag("<dict>")] | Nothing, BY_JSON_TYPE]]


class _Call(TypedDict):
    id: NotRequired[str | None]
    function: _Called


class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[Content]
    name: NotRequired[str | None]
    tool: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    tool_calls: NotRequired[list[_Call] | None]
    tool_call_id: NotRequired[str | None]
    tools: NotRequired[list[Json] | None]
    partial: NotRequired[bool | None]
    function_call: NotRequired[None]


class _Function(Model):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Model):
    type: Literal["function"]
    function: _Function


class _NamedFunction(Model):
    name: str


class _NamedChoice(Model):
    type: Literal["function"]
    function: _NamedFunction


class _Thinking(Model):
    type: Literal["enabled", "disabled"] | None = None
    effort: str | None = None
    keep: str | None = None
    budget_tokens: int | None = Field(default=None, ge=0)


class _TemplateSwitches(Model, extra="forbid"):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    thinking_effort: str | None = None


class _JsonSchema(Model):
    name: str = Field(min_length=1)
    definition: Json = Field(alias="schema")
    strict: bool | None = None


class _ResponseFormat(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(Model):
    include_usage: bool | None = None


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Choice = Annotated[Literal["auto", "none", "required"], Tag("<str>")]


class _Body(Model):
    messages: list[_Message] = Field(min_length=1)
    model: str | None = None
    tools: list[Json] | None = None
    tool_choice: Annotated[
        _Choice | Annotated[_NamedChoice, Tag("<dict>")] | Nothing, BY_JSON_TYPE
    ] = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    thinking: _Thinking | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: _TemplateSwitches | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Count | None = None
    stop: Annotated[Text | Annotated[list[str], Tag("<list>")] | Nothing, BY_JSON_TYPE] = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=1024
    )
    seed: Seed | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    replay: Replay | None = None


def read_request(document: Json, limits: Limits) -> Request:
    body.check_lengths(document, limits, "messages")
    body.refuse_unsupported(document, _UNSUPPORTED)
    chat = body.validate(_Body, document)
    messages = [_message(message, place) for place, message in enumerate(chat.messages)]
    choice = chat.tool_choice or "auto"
    conversation = Conversation(
        messages,
        prefix=messages.pop() if chat.messages[-1].get("partial") else None,
        tools=_tools(chat.tools, "tools"),
        tool_choice=choice if isinstance(choice, str) else "required",
        named_tool=None if isinstance(choice, str) else choice.function.name,
        parallel_calls=chat.parallel_tool_calls is not False,
        answer_format=_answer_format(chat.response_format),
        thinking=_thinking(chat),
    )
    return Request(
        conversation,
        _sampling(chat),
        model=chat.model,
        stream=bool(chat.stream),
        n=chat.n or 1,
        stop=[chat.stop] if isinstance(chat.stop, str) else chat.stop or [],
        cache_key=chat.prompt_cache_key,
        cache_salt=chat.cache_salt,
        replay=chat.replay.token_ids if chat.replay else None,
        options={
            "include_usage": bool(chat.stream_options and chat.stream_options.include_usage),
            "logprobs": bool(chat.logprobs),
        },
    )


def _message(source: _Message, place: int) -> Message:
    role, content = source["role"], source.get("content")
    if isinstance(content, list):
        parts = _parts(content, f"messages[{place}].content", role)
    else:
        parts = [content] if content else []
    message = Message("system" if role == "developer" else role, parts, source.get("name") or "")
    if role == "assistant":
        message.reasoning = source.get("reasoning_content") or source.get("reasoning") or ""
        message.calls = [_call(call) for call in source.get("tool_calls") or ()]
    elif source.get("partial") or source.get("tool_calls"):
        raise invalid(
            f"messages[{place}]", "only an assistant message is partial or has tool_calls"
        )
    elif role == "tool":
        if (call_id := source.get("tool_call_id")) is None:
            raise invalid(f"messages[{place}].tool_call_id", "a tool message needs one")
        message.call_id, message.name = call_id, source.get("tool") or message.name
    if tools := source.get("tools"):
        if message.role != "system" or parts:
            problem = "only a system message without content may declare tools"
            raise invalid(f"messages[{place}].tools", problem)
        message.tools = _tools(tools, f"messages[{place}].tools")
    return message


def _call(call: _Call) -> ToolCall:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(call.get("id") or "", call["function"]["name"], arguments or "")


def _parts(content: list[Json], where: str, role: str) -> list[str | Image]:
    parts: list[str | Image] = []
    for place, part in enumerate(content):
        here, kind = f"{where}[{place}]", part.get("type")
        if kind in ("text", "refusal"):
            parts.append(body.text_of(part, kind, here))
        elif kind == "image_url" and role in ("user", "tool"):
            link = part.get("image_url")
            link = link if isinstance(link, dict) else {"url": link}
            parts.append(Image(body.text_of(link, "url", f"{here}.image_url"), here))
        else:
            raise body.unsupported_type(part, here)
    return [part for part in parts if part]


def _tools(declarations: list[Json] | None, where: str) -> list[Tool]:
    tools = [Tool(tool, f"{where}[{place}]") for place, tool in enumerate(declarations or ())]
    for tool in tools:
        body.validate(_Tool, tool.declaration, tool.where)
    return tools


def _answer_format(format: _ResponseFormat | None) -> AnswerFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return AnswerFormat()
    if format.json_schema is None:
        raise invalid("response_format.json_schema", "Field required")
    return AnswerFormat(format.json_schema.definition, format.json_schema.strict)


def _thinking(chat: _Body) -> Thinking:
    own, switches = chat.thinking or _Thinking(), chat.chat_template_kwargs or _TemplateSwitches()
    effort = chat.reasoning_effort
    stated = {  # in order of precedence
        "thinking.type": None if own.type is None else own.type == "enabled",
        "thinking.effort": True if own.effort else None,
        "chat_template_kwargs.thinking": switches.thinking,
        "chat_template_kwargs.enable_thinking": switches.enable_thinking,
        "reasoning_effort": None if effort is None else effort != "none",
    }
    where, enabled = next(((k, v) for k, v in stated.items() if v is not None), ("thinking", None))
    budget = own.budget_tokens if chat.thinking_token_budget is None else chat.thinking_token_budget
    return Thinking(
        enabled,
        keep=(own.keep == "all" and enabled is not False) or bool(switches.preserve_thinking),
        effort=own.effort or switches.thinking_effort or (None if effort == "none" else effort),
        budget=None if budget == -1 else budget,
        where=where,
    )


def _sampling(chat: _Body) -> Sampling:
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    bias = chat.logit_bias or {}
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in bias):
        raise invalid("logit_bias", "its keys must be token ids")
    return Sampling(
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
        temperature=chat.temperature,
        top_p=chat.top_p,
        top_k=chat.top_k,
        min_p=chat.min_p,
        presence_penalty=chat.presence_penalty,
        frequency_penalty=chat.frequency_penalty,
        repetition_penalty=chat.repetition_penalty,
        logit_bias={int(key): value for key, value in bias.items()} or None,
        seed=chat.seed,
        logprobs=(chat.top_logprobs or 0) if chat.logprobs else None,
    )
