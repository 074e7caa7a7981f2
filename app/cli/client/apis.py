"""The client's side of the three APIs: one kind of question in, one kind of turn out.

This shares no code with `app.api`, so that a mistake there is not repeated here.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum

from app.cli.client.chat_reply import ChatReply, ReceivedCall
from app.protocol.conversation import Json


class Ending(StrEnum):
    ANSWER = "answer"
    CALLS = "tool calls"
    LENGTH = "token limit"


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: Json


@dataclass(frozen=True)
class Question:
    history: list[Json]  # in the shape of the API that will carry it
    tools: tuple[ToolSpec, ...] = ()
    forced_tool: str = ""
    forbids_calls: bool = False
    answer_schema: Json = field(default_factory=dict)
    low_effort: bool = True  # K3 otherwise reasons at length about anything
    max_tokens: int = 8_192
    session: str = ""  # requests that name the same session share one place on the server
    extra: Json = field(default_factory=dict)


@dataclass(frozen=True)
class ModelTurn:
    reasoning: str
    text: str
    calls: list[ReceivedCall]
    finish: Ending
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    history: list[Json]  # what a client sends back


def user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


class ApiClient(ABC):
    """A reply that lacks a field raises LookupError, TypeError or ValueError."""

    name: str
    path: str

    @abstractmethod
    def request(self, question: Question) -> Json: ...

    @abstractmethod
    def read(self, reply: Json) -> ModelTurn: ...

    @abstractmethod
    def fold(self, events: list[Json]) -> Json:
        """The whole reply that a stream's deltas add up to."""

    @abstractmethod
    def tool_result(self, call: ReceivedCall, text: str) -> Json: ...


class Chat(ApiClient):
    name, path = "chat", "/v1/chat/completions"
    _FINISHES = {"stop": Ending.ANSWER, "tool_calls": Ending.CALLS, "length": Ending.LENGTH}

    def request(self, question: Question) -> Json:
        body: Json = {"messages": question.history, "max_completion_tokens": question.max_tokens}
        if question.tools:
            body["tools"] = [{"type": "function", "function": vars(t)} for t in question.tools]
        if question.forced_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": question.forced_tool}}
        if question.forbids_calls:
            body["tool_choice"] = "none"
        if question.answer_schema:
            schema = {"name": "answer", "schema": question.answer_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if question.low_effort:
            body["reasoning_effort"] = "low"
        return body

    def read(self, reply: Json) -> ModelTurn:
        whole = ChatReply()
        whole.read(reply)
        return ModelTurn(
            reasoning=whole.reasoning,
            text=whole.content,
            calls=whole.calls,
            finish=self._FINISHES[whole.finish or ""],
            prompt_tokens=whole.usage["prompt_tokens"],
            cached_tokens=whole.cached_tokens,
            output_tokens=whole.usage["completion_tokens"],
            history=[whole.message()],
        )

    def fold(self, events: list[Json]) -> Json:
        streamed = ChatReply()
        for event in events:
            streamed.read(event)
        if streamed.error:
            raise ValueError(streamed.error)
        choice = {"message": streamed.message(), "finish_reason": streamed.finish}
        return {"choices": [choice], "usage": streamed.usage}

    def tool_result(self, call: ReceivedCall, text: str) -> Json:
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class Messages(ApiClient):
    name, path = "messages", "/v1/messages"
    _FINISHES = {"end_turn": Ending.ANSWER, "tool_use": Ending.CALLS, "max_tokens": Ending.LENGTH}

    def request(self, question: Question) -> Json:
        body: Json = {"messages": question.history, "max_tokens": question.max_tokens}
        body["thinking"] = {"type": "adaptive"}
        if question.tools:
            body["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in question.tools
            ]
        if question.forced_tool:
            body["tool_choice"] = {"type": "tool", "name": question.forced_tool}
        if question.forbids_calls:
            body["tool_choice"] = {"type": "none"}
        body["output_config"] = {"effort": "low"} if question.low_effort else {}
        if question.answer_schema:
            schema = {"type": "json_schema", "schema": question.answer_schema}
            body["output_config"]["format"] = schema
        return body

    def read(self, reply: Json) -> ModelTurn:
        blocks, usage = reply["content"], reply["usage"]
        return ModelTurn(
            reasoning="".join(b["thinking"] for b in blocks if b["type"] == "thinking"),
            text="".join(b["text"] for b in blocks if b["type"] == "text"),
            calls=[
                ReceivedCall(b["id"], b["name"], json.dumps(b["input"]))
                for b in blocks
                if b["type"] == "tool_use"
            ],
            finish=self._FINISHES[reply["stop_reason"]],
            prompt_tokens=usage["input_tokens"] + usage["cache_read_input_tokens"],
            cached_tokens=usage["cache_read_input_tokens"],
            output_tokens=usage["output_tokens"],
            history=[{"role": "assistant", "content": blocks}],
        )

    def fold(self, events: list[Json]) -> Json:
        first, *middle, ending, last = events
        if last["type"] != "message_stop":
            raise ValueError("the stream has no message_stop")
        blocks: list[Json] = []
        for event in middle:
            if event["type"] == "content_block_start":
                blocks.append(dict(event["content_block"]))
            elif event["type"] == "content_block_delta":
                block = blocks[event["index"]]
                for key in event["delta"].keys() - {"type"}:
                    block[key] = block.get(key, "") + event["delta"][key]
        for block in blocks:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
        usage = first["message"]["usage"] | ending["usage"]
        return {"content": blocks, "stop_reason": ending["delta"]["stop_reason"], "usage": usage}

    def tool_result(self, call: ReceivedCall, text: str) -> Json:
        return user([{"type": "tool_result", "tool_use_id": call.id, "content": text}])


class Responses(ApiClient):
    name, path = "responses", "/v1/responses"

    def request(self, question: Question) -> Json:
        body: Json = {"input": question.history, "max_output_tokens": question.max_tokens}
        if question.tools:
            body["tools"] = [{"type": "function"} | vars(tool) for tool in question.tools]
        if question.forced_tool:
            body["tool_choice"] = {"type": "function", "name": question.forced_tool}
        if question.forbids_calls:
            body["tool_choice"] = "none"
        if question.answer_schema:
            schema = {"type": "json_schema", "name": "answer", "schema": question.answer_schema}
            body["text"] = {"format": schema}
        if question.low_effort:
            body["reasoning"] = {"effort": "low"}
        return body

    def read(self, reply: Json) -> ModelTurn:
        items, usage = reply["output"], reply["usage"]

        def text_of(kind: str) -> str:
            return "".join(p["text"] for i in items if i["type"] == kind for p in i["content"])

        calls = [
            ReceivedCall(item["call_id"], item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ]
        completed = Ending.CALLS if calls else Ending.ANSWER
        return ModelTurn(
            reasoning=text_of("reasoning"),
            text=text_of("message"),
            calls=calls,
            finish={"completed": completed, "incomplete": Ending.LENGTH}[reply["status"]],
            prompt_tokens=usage["input_tokens"],
            cached_tokens=usage["input_tokens_details"]["cached_tokens"],
            output_tokens=usage["output_tokens"],
            history=items,
        )

    def fold(self, events: list[Json]) -> Json:
        """The last event repeats the whole reply, so the deltas are compared with it."""
        reply = events[-1]["response"]
        for index, item in enumerate(reply["output"]):
            deltas = (e["delta"] for e in events if "delta" in e and e["output_index"] == index)
            is_call = item["type"] == "function_call"
            if "".join(deltas) != (item["arguments"] if is_call else item["content"][0]["text"]):
                raise ValueError(f"the deltas of a {item['type']} item do not add up to it")
        return reply

    def tool_result(self, call: ReceivedCall, text: str) -> Json:
        return {"type": "function_call_output", "call_id": call.id, "output": text}


CHAT = Chat()
APIS = (CHAT, Messages(), Responses())
