"""Coding agents against any OpenAI-style server. `docs/load-testing.md` explains the rows.

locust -f loadtest/locustfile.py --headless -u 64 -r 16 -t 60s -H http://127.0.0.1:8000
"""

import json
import logging
import sys
import time
from pathlib import Path
from random import Random
from typing import Any

import gevent
from jsonschema import Draft202012Validator
from locust import FastHttpUser, events, task
from locust.runners import WorkerRunner

sys.path.insert(0, str(Path(__file__).parent.parent))

from loadtest import workload
from loadtest.turns import Turn

TURNS, CALLS, TOKENS = "turns", "valid tool calls", "output tokens"
FIRST_TOKEN, FIRST_CALL = "time to first token", "time to first complete call"
GAP, CACHE_HITS = "gap between events", "cache hit rate"
UNITS = {TURNS: "POST", CALLS: "count", TOKENS: "count", CACHE_HITS: "percent"} | dict.fromkeys(
    (FIRST_TOKEN, FIRST_CALL, GAP), "ms"
)


@events.init_command_line_parser.add_listener
def _add_options(parser: Any) -> None:
    add = parser.add_argument
    add("--model", default="kimi")
    add(
        "--api-key",
        default="",
        env_var="KIMI_API_KEY",
        is_secret=True,
        help="the first, if several",
    )
    add("--history-tokens", type=int, default=2_000, help="a conversation's size at its start")
    add("--turns", type=int, default=20, help="turns before a user starts a new conversation")
    add("--tool-count", type=int, default=16)
    add("--max-tokens", type=int, default=4_096)
    add("--no-stream", action="store_true", default=False, help="ask for whole replies")
    add("--chart", choices=list(UNITS), default=TURNS, help="the row that the charts follow")
    add("--max-failure-ratio", type=float, default=0.0, help="of turns; above it, exit with 1")
    add("--min-calls-per-second", type=float, default=0.0)
    add("--min-cache-hit-percent", type=float, default=0.0)
    add("--max-first-token-p95-ms", type=float, default=0.0, help="0 sets no limit")


@events.quitting.add_listener
def _check_thresholds(environment: Any, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    options = environment.parsed_options
    row = {name: environment.stats.get(name, unit) for name, unit in UNITS.items()}
    first_token = row[FIRST_TOKEN].get_response_time_percentile(0.95) or 0
    missed = {
        "any finished turn": not row[TURNS].num_requests,
        "--max-failure-ratio": row[TURNS].fail_ratio > options.max_failure_ratio,
        "--min-calls-per-second": row[CALLS].total_rps < options.min_calls_per_second,
        "--min-cache-hit-percent": row[CACHE_HITS].avg_response_time
        < options.min_cache_hit_percent,
        "--max-first-token-p95-ms": 0 < options.max_first_token_p95_ms < first_token,
    }
    for name in filter(missed.get, missed):
        logging.error("Threshold missed: %s", name)
    environment.process_exit_code = int(any(missed.values()) or bool(environment.runner.exceptions))


class CodingAgent(FastHttpUser):
    network_timeout = 600.0

    def on_start(self) -> None:
        self.options: Any = self.environment.parsed_options
        self.tools = workload.tools(self.options.tool_count)
        functions = (tool["function"] for tool in self.tools)
        self.validators = {f["name"]: Draft202012Validator(f["parameters"]) for f in functions}
        self.turns_left = 0

    @task
    def take_turn(self) -> None:
        if not self.turns_left:
            self.conversation = workload.Conversation(Random(), self.options.history_tokens)
            self.turns_left = self.options.turns
        turn, started = Turn(), time.perf_counter()
        try:
            self._ask(turn, started)
            faults, valid = turn.faults(self.validators, self.conversation.used_ids)
        except Exception as error:  # the client raises many types for a broken connection
            faults, valid = (
                [str(error) if isinstance(error, Refused) else "a stream with no finish"],
                0,
            )
        self._record(TURNS, _ms_since(started))
        self._record(CALLS, None, valid)
        self._record(TOKENS, None, turn.usage.get("completion_tokens", 0))
        if prompt_tokens := turn.usage.get("prompt_tokens"):
            self._record(CACHE_HITS, 100 * turn.cached_tokens / prompt_tokens)
        if faults:
            self.environment.stats.log_error(UNITS[TURNS], TURNS, ", ".join(sorted(set(faults))))
            self.turns_left = 0
            gevent.sleep(1)
        else:
            self.conversation.add(turn)
            self.turns_left -= 1

    def _ask(self, turn: Turn, started: float) -> None:
        options = self.options
        body = {
            "model": options.model,
            "messages": self.conversation.messages,
            "tools": self.tools,
            "max_tokens": options.max_tokens,
        }
        if not options.no_stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"Content-Type": "application/json"}
        if options.api_key:
            headers["Authorization"] = f"Bearer {options.api_key.split(',')[0]}"
        # The session would time only the headers, so this goes straight to its client.
        url = f"{(self.host or '').rstrip('/')}/v1/chat/completions"
        pool = self.client.client.clientpool.get_client(url)
        path = "/" + url.split("/", 3)[3]
        try:
            response = pool.request("POST", path, json.dumps(body).encode(), headers)
        except OSError as error:
            raise Refused(f"no response ({type(error).__name__})") from error
        with response:
            if response.status_code != 200:
                response.read()
                raise Refused(f"HTTP {response.status_code}")
            if options.no_stream:
                turn.read(json.loads(bytes(response.read())))
                self._record(FIRST_TOKEN, _ms_since(started))
                self._record(FIRST_CALL, _ms_since(started), int(bool(turn.calls)))
            else:
                self._follow(response, turn, started)

    def _follow(self, response: Any, turn: Turn, started: float) -> None:
        previous, called = None, False
        while line := response.readline(b"\n"):
            if turn.read_line(bytes(line)):
                self._record(GAP if previous else FIRST_TOKEN, _ms_since(previous or started))
                previous = time.perf_counter()
            if not called and (called := turn.has_complete_call()):
                self._record(FIRST_CALL, _ms_since(started))

    def _record(self, name: str, value: float | None, times: int = 1) -> None:
        """Locust's charts follow its Aggregated row, so only one row is added to that."""
        stats = self.environment.stats
        rows = [
            stats.get(name, UNITS[name]),
            *([stats.total] if name == self.options.chart else []),
        ]
        for row in rows * times:
            row.log(value, 0)


class Refused(Exception):
    """The request got no reply to read."""


def _ms_since(moment: float) -> float:
    return round((time.perf_counter() - moment) * 1000, 1)
