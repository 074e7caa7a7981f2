"""Tool loops in the unmodified SDKs of OpenAI and Anthropic, and in agent frameworks."""

import json

import anthropic
import pytest

from tests.e2e.agents.sandbox import HERE, URL, installed, scratch_sandbox
from tests.e2e.client import KEYS, TOOLS, assert_fits, sdk
from tests.support import HELLO, WRITE, pipeline

FUNCTIONS = [tool["function"] for tool in TOOLS]
THINKING = {"type": "adaptive"}


def anthropic_sdk(server, key=KEYS[0]):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def as_anthropic(function):
    return {"name": function["name"], "input_schema": function["parameters"]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_anthropics_sdk(server, stream):
    client, messages = anthropic_sdk(server), [{"role": "user", "content": f"Fix it, {stream}."}]
    for turn in range(4):
        request = {
            "model": "kimi",
            "messages": messages,
            "tools": list(map(as_anthropic, FUNCTIONS)),
            "thinking": THINKING,
        }
        request["tool_choice"] = {"type": "any" if turn < 3 else "none"}
        counted = client.messages.count_tokens(**request).input_tokens
        if stream:
            with client.messages.stream(max_tokens=999, **request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(max_tokens=999, **request)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        assert reply.stop_reason == ("tool_use" if turn < 3 else "end_turn")
        assert reply.content[0].type == "thinking"
        uses = [block for block in reply.content if block.type == "tool_use"]
        for use in uses:
            assert_fits(use.name, json.dumps(use.input))
        results = [{"type": "tool_result", "tool_use_id": u.id, "content": "ok"} for u in uses]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
    assert reply.usage.cache_read_input_tokens > 0


def test_anthropics_sdk_reads_a_truncated_call_and_an_error(server):
    ids = pipeline("k2.6").turn_ids("write_file", '{"path": "a", "content": "one two three four"}')
    request = {"model": "kimi", "messages": HELLO, "tools": [as_anthropic(WRITE["function"])]}
    request["thinking"] = THINKING
    cut = {"max_tokens": len(ids) - 6, "extra_body": {"replay": {"token_ids": ids}}}
    with anthropic_sdk(server).messages.stream(**request, **cut) as events:
        streamed = events.get_final_message()
    for reply in (streamed, anthropic_sdk(server).messages.create(**request, **cut)):
        assert (reply.stop_reason, reply.content[-1].input["path"]) == ("max_tokens", "a")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_sdk(server, "wrong").messages.create(max_tokens=9, **request)
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_openais_sdk_for_responses(server, stream):
    client, items = sdk(server), [{"role": "user", "content": "Fix it."}]
    for turn in range(4):
        request = {
            "model": "kimi",
            "input": items,
            "tool_choice": "required" if turn < 3 else "none",
        }
        request["tools"] = [{"type": "function"} | function for function in FUNCTIONS]
        if stream:
            with client.responses.stream(**request) as events:
                numbers = [event.sequence_number for event in events]
                reply = events.get_final_response()
            assert numbers == list(range(len(numbers)))
        else:
            reply = client.responses.create(**request)
        calls = [item for item in reply.output if item.type == "function_call"]
        assert (reply.status, bool(calls)) == ("completed", turn < 3)
        items += [item.model_dump(exclude_none=True) for item in reply.output]
        for call in calls:
            assert_fits(call.name, call.arguments)
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": "ok"})
    assert reply.output_text


@pytest.mark.soak
@pytest.mark.parametrize(
    ("environment", "script", "api"),
    [
        ("agents", "agents_loop.py", "responses"),
        ("agents", "agents_loop.py", "chat"),
        ("agents", "litellm_loop.py", "openai"),
        ("agents", "litellm_loop.py", "anthropic"),
        ("agents", "langchain_loop.py", "responses"),
        ("kosong", "kosong_loop.py", "kimi"),
    ],
)
def test_a_tool_loop_in_an_agent_framework(server, environment, script, api):
    python = installed(f"{environment}/bin/python")
    command = f"LITELLM_LOCAL_MODEL_COST_MAP=True {python} {HERE / script} {URL} {KEYS[0]} {api}"
    with scratch_sandbox(KEYS[0]) as sandbox, sandbox.connected_to(server):
        output = sandbox.run(command, timeout_s=300)
    seen = json.loads(next(line for line in output.splitlines() if line.startswith('{"cities"')))
    assert seen["cities"] and all(isinstance(city, str) for city in seen["cities"])
    assert seen["answer"]
