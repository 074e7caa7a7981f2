"""A chat request of the benchmark, rewritten for the Messages and Responses APIs."""

import json
from enum import StrEnum

from app.cli.client.apis import APIS, ModelTurn
from app.protocol.conversation import Json
from loadtest.harness.wire import RawReply, http_request
from loadtest.inputs import workload


class ApiName(StrEnum):
    CHAT = "chat"
    MESSAGES = "messages"
    RESPONSES = "responses"


def request_in(api: ApiName, chat: Json) -> bytes:
    match api:
        case ApiName.CHAT:
            return http_request(chat)
        case ApiName.MESSAGES:
            return http_request(_as_messages(chat), "/v1/messages")
        case ApiName.RESPONSES:
            return http_request(as_responses(chat), "/v1/responses")


def streamed_turn(api: ApiName, reply: RawReply) -> ModelTurn:
    [client] = [client for client in APIS if client.name == api]
    lines = (line for line in reply.body.split(b"\n") if line.startswith(b"data: {"))
    return client.read(client.fold([json.loads(line[5:]) for line in lines]))


def _as_messages(chat: Json) -> Json:
    messages = []
    for message in chat["messages"][1:]:
        if message["role"] == "tool":
            block = {
                "type": "tool_result",
                "tool_use_id": message["tool_call_id"],
                "content": message["content"],
            }
            message = {"role": "user", "content": [block]}
        elif calls := message.get("tool_calls"):
            use = {"type": "tool_use", "id": calls[0]["id"], "name": calls[0]["function"]["name"]}
            message = {
                "role": "assistant",
                "content": [use | {"input": json.loads(calls[0]["function"]["arguments"])}],
            }
        messages.append(message)
    functions = (tool["function"] for tool in chat["tools"])
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in functions
    ]
    kept = {key: chat[key] for key in ("model", "max_tokens", "stream", "replay")}
    kept["thinking"] = {"type": "adaptive"}  # the script starts in the reasoning
    return kept | {"messages": messages, "system": workload.SYSTEM, "tools": tools}


def as_responses(chat: Json) -> Json:
    items = []
    for message in chat["messages"]:
        if message["role"] == "tool":
            message = {
                "type": "function_call_output",
                "call_id": message["tool_call_id"],
                "output": message["content"],
            }
        elif calls := message.get("tool_calls"):
            message = {"type": "function_call", "call_id": calls[0]["id"]} | calls[0]["function"]
        items.append(message)
    tools = [{"type": "function"} | tool["function"] for tool in chat["tools"]]
    kept = {key: chat[key] for key in ("model", "stream", "replay")}
    return kept | {"input": items, "tools": tools, "max_output_tokens": chat["max_tokens"]}
