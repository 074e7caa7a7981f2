"""The benchmark's workloads, and the CPU that a server spends on each."""

import asyncio
import contextlib
import itertools
import json
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from random import Random

import psutil

from loadtest import workload
from loadtest.scripts import FIRST_WORD, Script
from loadtest.servers import Server, title_of
from loadtest.turns import Json
from loadtest.wire import Reply, http_request, send

STREAMS, ROUNDS = 256, 2
LONG_USERS, LONG_TOKENS, LONG_TURNS = 16, 64_000, 20
_ENGINE = re.compile(r"VLLM::EngineCore|VLLM::Worker|RayWorker")


@dataclass
class Target:
    server: Server
    script: Script
    sends_script: bool  # the peers' workers read it from a file

    def body(self, conversation: workload.Conversation, max_tokens: int) -> Json:
        body = {
            "model": "kimi",
            "messages": conversation.messages,
            "tools": workload.tools(16),
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return body | ({"replay": {"token_ids": self.script.ids}} if self.sends_script else {})


def cpu_seconds(server: Server) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for process in server.processes():
        with contextlib.suppress(psutil.Error):
            name = title_of(process).split(" ")[0].rsplit("/", 1)[-1].split(".")[0]
            seconds[name] += sum(process.cpu_times()[:2])  # type: ignore[assignment]
    return seconds


async def _run(
    target: Target, users: list[list[bytes]], spread_s: float
) -> tuple[list[Reply], Counter[str]]:
    async def user(place: int, requests: list[bytes]) -> list[Reply]:
        await asyncio.sleep(spread_s * place / len(users))
        return [await send(target.server.port, request) for request in requests]

    before = cpu_seconds(target.server)
    replies = await asyncio.gather(*itertools.starmap(user, enumerate(users)))
    return list(itertools.chain(*replies)), cpu_seconds(target.server) - before


def _split(used: Counter[str], per: float) -> Json:
    front = {name: s / per for name, s in used.most_common() if not _ENGINE.search(name)}
    return {
        "cpu": sum(front.values()),
        "engine_cpu": used.total() / per - sum(front.values()),
        "by_process": front,
    }


async def _warm_up(target: Target, conversations: list[workload.Conversation]) -> None:
    for start in range(0, len(conversations), 32):
        batch = conversations[start : start + 32]
        await _run(target, [[http_request(target.body(c, 1))] for c in batch], 0)


def _next_turns(
    target: Target,
    conversation: workload.Conversation,
    turns: int,
    max_tokens: int,
    api: str = "chat",
) -> list[bytes]:
    requests = []
    for _ in range(turns):
        conversation.add_made_up_turn()
        body = target.body(conversation, max_tokens)
        requests.append(http_request(*_TRANSLATIONS[api](body)))
    return requests


async def streams(target: Target, api: str = "chat") -> Json:
    """CPU in microseconds a token. The streams all start at once."""
    conversations = [workload.Conversation(Random(seed)) for seed in range(STREAMS)]
    await _warm_up(target, conversations)
    users = [
        _next_turns(target, conversation, ROUNDS, 2_000, api) for conversation in conversations
    ]
    replies, used = await _run(target, users, 0)
    for reply in replies:
        if api == "chat":
            target.script.check(reply.turn)
        else:
            _check_other_api(reply, target.script)
    tokens = len(target.script.ids) * len(replies)
    times = [reply.times_from(FIRST_WORD[:5].encode()) for reply in replies]
    gaps = [b - a for moments in times for a, b in itertools.pairwise(moments)]
    return _split(used, tokens / 1e6) | {
        "events": sum(reply.body.count(b"data:") for reply in replies) / tokens,
        "gap_p99_ms": statistics.quantiles(gaps, n=100)[98] * 1000,
        "tokens_per_s": tokens / (max(map(max, times)) - min(map(min, times))),
    }


async def long_history(target: Target) -> Json:
    """CPU in milliseconds a request."""
    conversations = [
        workload.Conversation(Random(-seed - 1), LONG_TOKENS - 4_000) for seed in range(LONG_USERS)
    ]
    await _warm_up(target, conversations)
    replies, used = await _run(
        target, [_next_turns(target, c, LONG_TURNS, 16) for c in conversations], 0.3
    )
    turns = [reply.turn for reply in replies]
    for turn in turns:
        if turn.finish != "length" or not (
            turn.reasoning and target.script.reasoning.startswith(turn.reasoning.strip())
        ):
            raise AssertionError(f"a wrong reply: {turn}")
    prompt_tokens = statistics.mean(turn.usage["prompt_tokens"] for turn in turns)
    return _split(used, len(replies) / 1e3) | {"prompt_tokens": prompt_tokens}


async def first_token(target: Target) -> Json:
    """The median wait in milliseconds, with the server and its worker idle."""
    waits = []
    for seed in range(60):
        request = http_request(target.body(workload.Conversation(Random(1_000 + seed)), 2))
        await asyncio.sleep(0.1)
        reply = await send(target.server.port, request)
        waits.append(reply.times_from(FIRST_WORD[:5].encode())[0] - reply.sent)
    return {"ms": statistics.median(waits[10:]) * 1000}


def _check_other_api(reply: Reply, script: Script) -> None:
    events = [json.loads(line[5:]) for line in reply.body.split(b"\n") if line.startswith(b"data:")]
    deltas = [event["delta"] for event in events if "delta" in event]
    texts = (
        d if isinstance(d, str) else d.get("thinking") or d.get("partial_json", "") for d in deltas
    )
    if "".join(texts) != script.reasoning + json.dumps(script.arguments):
        raise AssertionError(f"a wrong reply: {reply.body[-500:]!r}")


def _as_messages(chat: Json) -> tuple[Json, str]:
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
    tools = [t["function"] | {"input_schema": t["function"]["parameters"]} for t in chat["tools"]]
    return chat | {"system": workload.SYSTEM, "messages": messages, "tools": tools}, "/v1/messages"


def _as_responses(chat: Json) -> tuple[Json, str]:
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
    return kept | {"input": items, "tools": tools}, "/v1/responses"


_TRANSLATIONS = {
    "chat": lambda chat: (chat, "/v1/chat/completions"),
    "messages": _as_messages,
    "responses": _as_responses,
}
