"""The benchmark's workloads, and the CPU that a server spends on each.

A workload's `seed` makes its requests new to a server that has run it before.
"""

import asyncio
import itertools
import re
import statistics
from dataclasses import dataclass
from random import Random

from app.protocol.conversation import Json
from loadtest.benchmark.apis import ApiName, as_responses, request_in, streamed_turn
from loadtest.harness.cpu import CpuTime
from loadtest.harness.servers import Server
from loadtest.harness.wire import RawReply, http_request, send
from loadtest.inputs import workload
from loadtest.inputs.scripts import FIRST_WORD, ScriptedReply

STREAMS, TURNS_PER_STREAM = 256, 2
LONG_USERS, LONG_TOKENS, LONG_TURNS = 16, 64_000, 10
FIRST_USE_TIMEOUT_S = 15
_FIRST_TOKEN = FIRST_WORD[:5].encode()


@dataclass
class ScriptedServer:
    """A server whose worker plays `script` in reply to every request."""

    server: Server
    script: ScriptedReply
    script_in_request: bool  # the peers' workers read it from a file instead

    def body(self, conversation: workload.AgentConversation, max_tokens: int) -> Json:
        body = {
            "model": "kimi",
            "messages": conversation.messages,
            "tools": workload.tools(16),
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return body | ({"replay": {"token_ids": self.script.ids}} if self.script_in_request else {})

    async def run(
        self, users: list[list[bytes]], ramp_s: float = 0
    ) -> tuple[list[RawReply], CpuTime]:
        """Sends each user's requests one after another, with all users at once."""

        async def user(index: int, requests: list[bytes]) -> list[RawReply]:
            await asyncio.sleep(ramp_s * index / len(users))
            return [await send(self.server.port, request) for request in requests]

        before = CpuTime.of(self.server)
        replies = await asyncio.gather(*itertools.starmap(user, enumerate(users)))
        return list(itertools.chain(*replies)), CpuTime.of(self.server) - before

    async def follow_ups(
        self,
        conversations: list[workload.AgentConversation],
        api: ApiName,
        *,
        turns: int,
        max_tokens: int,
    ) -> list[list[bytes]]:
        """Sends each conversation once, to fill the caches, and returns its next requests."""
        for start in range(0, len(conversations), 32):
            batch = conversations[start : start + 32]
            await self.run([[request_in(api, self.body(c, max_tokens=1))] for c in batch])

        def next_request(conversation: workload.AgentConversation) -> bytes:
            conversation.add_made_up_turn()
            return request_in(api, self.body(conversation, max_tokens))

        return [[next_request(c) for _ in range(turns)] for c in conversations]

    async def time_to_first_token(self, body: Json) -> float:
        reply = await send(self.server.port, http_request(body))
        return reply.times_from(_FIRST_TOKEN)[0] - reply.sent


def cpu_figures(used: CpuTime, divisor: float) -> Json:
    by_process = {name: seconds / divisor for name, seconds in used.front_end.items()}
    return {
        "cpu": sum(by_process.values()),
        "engine_cpu": used.engine / divisor,
        "by_process": by_process,
    }


async def streams(subject: ScriptedServer, api: ApiName = ApiName.CHAT, seed: int = 0) -> Json:
    """CPU in microseconds per token. The streams all start at once."""
    script = subject.script
    conversations = [
        workload.AgentConversation(Random(f"{api} {seed} {n}")) for n in range(STREAMS)
    ]
    users = await subject.follow_ups(conversations, api, turns=TURNS_PER_STREAM, max_tokens=2_000)
    replies, used = await subject.run(users)
    for reply in replies:
        script.check(streamed_turn(api, reply))
    tokens = len(script.ids) * len(replies)
    times = [reply.times_from(_FIRST_TOKEN) for reply in replies]
    gaps = [b - a for moments in times for a, b in itertools.pairwise(moments)]
    return cpu_figures(used, tokens / 1e6) | {
        "events": sum(reply.body.count(b"data:") for reply in replies) / tokens,
        "gap_p99_ms": statistics.quantiles(gaps, n=100)[98] * 1000,
        "tokens_per_s": tokens / (max(map(max, times)) - min(map(min, times))),
    }


def _long_conversations(label: str) -> list[workload.AgentConversation]:
    start_tokens = LONG_TOKENS - LONG_TURNS * workload.AgentConversation.TURN_TOKENS // 2
    conversations = []
    for user in range(LONG_USERS):
        # The APIs share these histories, so that all fit in the KV cache, but not the new turns.
        conversations.append(
            workload.AgentConversation(rng := Random(f"long {user}"), start_tokens)
        )
        rng.seed(f"{label} {user}")
    return conversations


async def long_follow_ups(
    subject: ScriptedServer, api: ApiName = ApiName.CHAT, seed: int = 0
) -> tuple[list[RawReply], CpuTime]:
    conversations = _long_conversations(f"{api} {seed}")
    users = await subject.follow_ups(conversations, api, turns=LONG_TURNS, max_tokens=16)
    return await subject.run(users, ramp_s=0.3)


async def long_history(subject: ScriptedServer, api: ApiName = ApiName.CHAT, seed: int = 0) -> Json:
    """CPU in milliseconds per request."""
    replies, used = await long_follow_ups(subject, api, seed)
    for reply in replies:
        text = streamed_turn(api, reply).reasoning
        if len(text.split()) < 10 or not subject.script.reasoning.startswith(text.strip()):
            raise AssertionError(f"a wrong reply: {reply.body[-500:]!r}")
    figures = cpu_figures(used, len(replies) / 1e3)
    if api is ApiName.CHAT:
        figures["prompt_tokens"] = statistics.mean(r.turn.usage["prompt_tokens"] for r in replies)
    return figures


async def chained_history(subject: ScriptedServer, seed: int = 0) -> Json:
    """As `long_history` in Responses, but each turn names the last and sends only what is new."""

    async def turn(conversation: workload.AgentConversation, previous: str | None) -> str:
        known = len(conversation.messages) if previous else 0
        conversation.add_made_up_turn()
        chat = subject.body(conversation, max_tokens=16) | {
            "messages": conversation.messages[known:]
        }
        body = as_responses(chat) | {"previous_response_id": previous}
        reply = await send(subject.server.port, http_request(body, "/v1/responses"))
        if (
            streamed_turn(ApiName.RESPONSES, reply).reasoning.strip()
            not in subject.script.reasoning
        ):
            raise AssertionError(f"a wrong reply: {reply.body[-500:]!r}")
        return re.findall(rb'"(resp_\w+)"', reply.body)[0].decode()

    async def user(conversation: workload.AgentConversation, previous: str) -> None:
        for _ in range(LONG_TURNS):
            previous = await turn(conversation, previous)

    conversations = _long_conversations(f"chained {seed}")
    firsts = await asyncio.gather(*(turn(conversation, None) for conversation in conversations))
    before = CpuTime.of(subject.server)
    await asyncio.gather(*map(user, conversations, firsts))
    return cpu_figures(CpuTime.of(subject.server) - before, LONG_USERS * LONG_TURNS / 1e3)


async def first_token(subject: ScriptedServer) -> Json:
    """The median time to first token in milliseconds, on an idle server."""
    waits = []
    for seed in range(50):
        await asyncio.sleep(0.1)
        conversation = workload.AgentConversation(Random(1_000 + seed))
        waits.append(await subject.time_to_first_token(subject.body(conversation, max_tokens=2)))
    return {"ms": statistics.median(waits[10:]) * 1000}


async def first_use(subject: ScriptedServer, seed: int = 0) -> dict[str, float]:
    """Seconds to the first token with tools that the server has not seen, by their number: the
    median of three sets, or `FIRST_USE_TIMEOUT_S` as soon as one takes longer."""
    seconds = {}
    for count in (128, 1_000):
        waits = []
        for attempt in range(3):
            body = subject.body(workload.AgentConversation(Random(attempt)), max_tokens=2)
            body["tools"] = workload.distinct_tools(count, Random(f"{count} {seed} {attempt}"))
            try:
                async with asyncio.timeout(FIRST_USE_TIMEOUT_S):
                    waits.append(await subject.time_to_first_token(body))
            except TimeoutError:
                waits = [float(FIRST_USE_TIMEOUT_S)]
                break
        seconds[str(count)] = statistics.median(waits)
    return seconds
