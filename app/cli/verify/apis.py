"""The client's side of the three APIs: one kind of question in, one kind of turn out.

This shares no code with `app.api`, so that a mistake there is not repeated here.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum

from app.protocol.conversation import Json


class Finish(StrEnum):
    ANSWER = "answer"
    CALLS = "tool calls"
    LENGTH = "token limit"


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: Json


@dataclass(frozen=True)
class Question:
    history: list[Json]  # in the shape of the API that will carry it
    tools: tuple[Function, ...] = ()
    forced_tool: str = ""
    forbids_calls: bool = False
    answer_schema: Json = field(default_factory=dict)
    low_effort: bool = True  # K3 otherwise reasons at length about anything
    max_tokens: int = 8_192
    extra: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    reasoning: str
    text: str
    calls: list[Call]
    finish: Finish
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    history: list[Json]  # what a client sends back


def user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


class Api(ABC):
    """A reply that lacks a field raises LookupError, TypeError or ValueError."""

    name: str
    path: str

    @abstractmethod
    def request(self, question: Question) -> Json: ...

    @abstractmethod
    def read(self, reply: Json) -> Turn: ...

    @abstractmethod
    def fold(self, events: list[Json]) -> Json:
        """The whole reply that a stream's deltas add up to."""

    @abstractmethod
    def tool_result(self, call: Call, text: str) -> Json: ...


class Chat(Api):
    name, path = "chat", "/v1/chat/completions"
    _FINISHES = {"stop": Finish.ANSWER, "tool_calls": Finish.CALLS, "length": Finish.LENGTH}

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

    def read(self, reply: Json) -> Turn:
        (choice,), usage = reply["choices"], reply["usage"]
        message = choice["message"]
        return Turn(
            reasoning=message.get("reasoning_content") or "",
            text=message["content"] or "",
            calls=[
                Call(call["id"], call["function"]["name"], call["function"]["arguments"])
                for call in message.get("tool_calls") or ()
            ],
            finish=self._FINISHES[choice["finish_reason"]],
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            output_tokens=usage["completion_tokens"],
            history=[message],
        )

    def fold(self, events: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        calls: dict[int, Json] = {}
        choices = [choice for event in events for choice in event["choices"]]
        for delta in (choice["delta"] for choice in choices):
            for key in ("content", "reasoning_content"):
                if delta.get(key):
                    message[key] = message.get(key, "") + delta[key]
            for part in delta.get("tool_calls") or ():
                if part["index"] not in calls:
                    function = {"name": part["function"]["name"], "arguments": ""}
                    call = {"id": part["id"], "type": "function", "function": function}
                    calls[part["index"]] = call
                arguments = part["function"].get("arguments", "")
                calls[part["index"]]["function"]["arguments"] += arguments
        if calls:
            message["tool_calls"] = list(calls.values())
        choice = {"message": message, "finish_reason": choices[-1]["finish_reason"]}
        return {"choices": [choice], "usage": events[-1]["usage"]}

    def tool_result(self, call: Call, text: str) -> Json:
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class Messages(Api):
    name, path = "messages", "/v1/messages"
    _FINISHES = {"end_turn": Finish.ANSWER, "tool_use": Finish.CALLS, "max_tokens": Finish.LENGTH}

    def request(self, question: Question) -> Json:
        body: Json = {"messages": question.history, "max_tokens": question.max_tokens}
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

    def read(self, reply: Json) -> Turn:
        blocks, usage = reply["content"], reply["usage"]
        return Turn(
            reasoning="".join(b["thinking"] for b in blocks if b["type"] == "thinking"),
            text="".join(b["text"] for b in blocks if b["type"] == "text"),
            calls=[
                Call(b["id"], b["name"], json.dumps(b["input"]))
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

    def tool_result(self, call: Call, text: str) -> Json:
        return user([{"type": "tool_result", "tool_use_id": call.id, "content": text}])


class Responses(Api):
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

    def read(self, reply: Json) -> Turn:
        items, usage = reply["output"], reply["usage"]

        def text_of(kind: str) -> str:
            return "".join(p["text"] for i in items if i["type"] == kind for p in i["content"])

        calls = [
            Call(item["call_id"], item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ]
        completed = Finish.CALLS if calls else Finish.ANSWER
        return Turn(
            reasoning=text_of("reasoning"),
            text=text_of("message"),
            calls=calls,
            finish={"completed": completed, "incomplete": Finish.LENGTH}[reply["status"]],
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

    def tool_result(self, call: Call, text: str) -> Json:
        return {"type": "function_call_output", "call_id": call.id, "output": text}


CHAT = Chat()
APIS = (CHAT, Messages(), Responses())
