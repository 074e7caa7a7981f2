"""Requests that are expensive for some stage of the server. Each is new to its caches."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

import PIL.Image

from app.kimi.vocabulary import Vocabulary
from app.protocol.conversation import Json
from loadtest.inputs import workload
from loadtest.inputs.scripts import call_script, write_file_script


@dataclass(frozen=True)
class HeavyLoad:
    bodies: Callable[[Random], list[Json]]  # sent together
    statuses: tuple[int, ...] = (200,)
    abandon_after_s: float = 0  # 0 waits for the replies
    max_rounds: int = 8  # a load that ends quickly is sent again


def heavy_loads(vocabulary: Vocabulary) -> dict[str, HeavyLoad]:
    def call_with_string(rng: Random, constraint: Json, text: str) -> Json:
        key = f"text_{rng.getrandbits(24)}"
        tool = _tool("submit", {key: {"type": "string"} | constraint})
        script = call_script(vocabulary, "", "submit", {key: text})
        return _body(rng, tools=[tool], max_tokens=2_000, replay={"token_ids": script.ids})

    def patterns(rng: Random) -> list[Json]:
        text = workload.prose(rng, 450)
        return [call_with_string(rng, {"pattern": p}, text) for p in (".+", ".*", r"\S")]

    def max_lengths(rng: Random) -> list[Json]:
        text = workload.prose(rng, 500)[:1_000]
        return [call_with_string(rng, {"maxLength": 1_000}, text) for _ in range(4)]

    def pattern_and_length(rng: Random) -> list[Json]:
        constraint = {"pattern": "^[^@]+@[^@]+$", "maxLength": 1_000}
        return [call_with_string(rng, constraint, f"{workload.prose(rng, 50)}@example")]

    def more_streams(rng: Random) -> list[Json]:
        replay = {"token_ids": write_file_script(vocabulary, 50, 200).ids}
        fields = {"tools": workload.tools(16), "max_tokens": 2_000, "replay": replay}
        return [_body(rng, **fields) for _ in range(224)]

    return {
        "224 more streams with 16 plain tools": HeavyLoad(more_streams, max_rounds=1),
        r"450-token strings with the patterns `.+`, `.*` and `\S`": HeavyLoad(patterns),
        "four calls that fill `maxLength: 1000`": HeavyLoad(max_lengths),
        "a string with both a pattern and `maxLength`": HeavyLoad(pattern_and_length),
        "18 tools with nested open objects": HeavyLoad(_open_objects),
        "500 new tools": HeavyLoad(partial(_many_tools, count=500)),
        "1,000 new tools": HeavyLoad(partial(_many_tools, count=1_000)),
        "five requests with 1,000 new tools, abandoned": HeavyLoad(
            partial(_many_tools, count=1_000, requests=5), abandon_after_s=0.5, max_rounds=1
        ),
        "a small schema with 2^30 combinations": HeavyLoad(_combinations, statuses=(200, 400)),
        "a new prompt of 250,000 tokens": HeavyLoad(lambda rng: [_body(rng, 250_000)]),
        "a 30 MB prompt, refused": HeavyLoad(_too_long, statuses=(400,), max_rounds=3),
        "20 new screenshots": HeavyLoad(_screenshots, max_rounds=3),
        "`n: 16` on a prompt of 64,000 tokens": HeavyLoad(
            lambda rng: [_body(rng, 64_000, n=16, tools=workload.tools(16), max_tokens=100)]
        ),
    }


def _body(rng: Random, history_tokens: int = 0, /, **fields: object) -> Json:
    messages = workload.AgentConversation(rng, history_tokens).messages
    return {"model": "kimi", "messages": messages, "stream": True, "max_tokens": 16} | fields


def _tool(name: str, properties: Json, **keywords: object) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters | keywords}}


def _many_tools(rng: Random, count: int, requests: int = 1) -> list[Json]:
    tool_sets = (workload.distinct_tools(count, rng) for _ in range(requests))
    return [_body(rng, tools=tools, tool_choice="required", max_tokens=60) for tools in tool_sets]


def _open_objects(rng: Random) -> list[Json]:
    def properties(depth: int) -> Json:
        members: Json = {f"key_{rng.getrandbits(24)}": {"type": "string"} for _ in range(4)}
        for _ in range(2 if depth else 0):
            nested = {"properties": properties(depth - 1), "additionalProperties": True}
            members[f"object_{rng.getrandbits(24)}"] = {"type": "object"} | nested
        return members

    tools = [_tool(f"api_{n}", properties(2), additionalProperties=True) for n in range(18)]
    return [_body(rng, tools=tools, tool_choice="required", max_tokens=100)]


def _combinations(rng: Random) -> list[Json]:
    def either() -> Json:
        return {"anyOf": [{"required": [f"key_{rng.getrandbits(24)}"]} for _ in range(2)]}

    tools = [_tool(f"api_{n}", {}, allOf=[either() for _ in range(30)]) for n in range(4)]
    return [_body(rng, tools=tools, tool_choice="required", max_tokens=60)]


def _too_long(rng: Random) -> list[Json]:
    text = (workload.prose(rng, 10_000) * 1_000)[:30_000_000]
    return [_body(rng) | {"messages": [{"role": "user", "content": text}]}]


def _screenshots(rng: Random) -> list[Json]:
    def screenshot() -> Json:
        image = PIL.Image.frombytes("RGBA", (96, 54), rng.randbytes(96 * 54 * 4))
        file = io.BytesIO()
        image.resize((1920, 1080), PIL.Image.Resampling.NEAREST).save(file, "PNG", compress_level=1)
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    content = [screenshot() for _ in range(20)]
    return [_body(rng) | {"messages": [{"role": "user", "content": content}]}]
