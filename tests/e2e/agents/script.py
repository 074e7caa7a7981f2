"""A proxy that tells the replay worker what to answer an agent, and records each turn."""

import contextlib
import json
import socketserver
import threading
from dataclasses import dataclass, field

import httpx

from app.protocol.errors import ApiError
from tests.local_server import API_OF_PATH, Handler, serving
from tests.support import sse_events


@dataclass
class Turn:
    """Played when `cue` is in the prompt, which shows that the step before it worked."""

    cue: str
    text: str = ""
    tool: str = ""  # the end of its name, since a namespace goes before it
    arguments: object = field(default_factory=dict)  # or a function of the prompt that gives them
    has_tools: bool = True  # whether its request offers any; most agents' compactions do not
    # What happened:
    reasoning: str = ""
    prompt: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0


class ScriptedModel:
    """Each conversation is a list of turns. A request that is in none gets a short answer.

    `forward(method, path, headers, body)` asks the server, and returns (status, type, body).
    """

    def __init__(self, pipeline, forward, conversations):
        self._pipeline, self._forward, self._conversations = pipeline, forward, conversations
        self._lock = threading.Lock()
        self.refusals, self.unscripted_prompts = [], []

    def listening_on(self, path):
        path.unlink(missing_ok=True)
        return serving(socketserver.ThreadingUnixStreamServer(str(path), Handler), self._answer)

    def _answer(self, method, path, headers, body):
        turn = None
        if api := API_OF_PATH.get(path.partition("?")[0]):
            request = json.loads(body)
            try:
                with self._lock:
                    turn, ids = self._next_turn(request, api)
                body = json.dumps(request | {"replay": {"token_ids": ids}}).encode()
            except ApiError:
                pass  # the server will refuse it too
        status, content_type, reply = self._forward(method, path, headers, body)
        if status != 200 and path.startswith("/v1/"):
            self.refusals.append(f"{method} {path}: {status} {reply[:500]}")
        elif turn:
            turn.prompt_tokens, turn.cached_tokens = _usage(api, sse_events(reply))
        return status, content_type, reply

    def _next_turn(self, request, api):
        p, prompt = self._pipeline, self._pipeline.text(request, api)
        waiting = (next((t for t in turns if not t.prompt), None) for turns in self._conversations)
        has_tools = bool(request.get("tools"))
        turn = next(
            (t for t in waiting if t and t.cue in prompt and t.has_tools == has_tools), None
        )
        thinking = prompt.endswith("<think>")
        if not turn:
            self.unscripted_prompts.append(prompt)
            return None, [*(p.ids("Easy.", "</think>") if thinking else []), *p.ids("OK"), p.stop]
        turn.prompt = prompt
        turn.reasoning = f"I have seen {turn.cue!r}." + " Let me weigh the next step." * 10
        ids = p.ids(turn.reasoning, "</think>") if thinking else []
        if not turn.tool:
            return turn, [*ids, *p.ids(turn.text), p.stop]
        tools = json.loads(p.job(request, api).reply.tools)
        (name,) = [name for name in tools if name.endswith(turn.tool)]
        number = prompt.count("<|tool_call_begin|>")
        arguments = turn.arguments(prompt) if callable(turn.arguments) else turn.arguments
        return turn, [
            *ids,
            *p.call_ids(name, json.dumps(arguments, ensure_ascii=False), number),
            p.stop,
        ]


@contextlib.contextmanager
def forwarding_to(server):
    """Yields a `forward` that asks a running server."""

    def forward(method, path, headers, body):
        passed = {k: v for k, v in headers.items() if k.lower() not in ("host", "content-length")}
        reply = http.request(method, path, headers=passed, content=body)
        return reply.status_code, reply.headers.get("content-type", ""), reply.content

    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield forward


def _usage(api, events):
    """The tokens of a stream's prompt, and how many of them were cached."""
    if api == "chat":
        usage = events[-1]["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if api == "responses":
        usage = events[-1]["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    usage = events[-2]["usage"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached
