"""Coding agents against any OpenAI-style server. `docs/load-testing.md` explains the rows.

locust -f loadtest/locustfile.py --headless -u 64 -r 16 -t 60s -H http://127.0.0.1:8000
"""

import itertools
import json
import logging
import sys
import time
import uuid
from argparse import ArgumentParser
from functools import cache
from pathlib import Path
from typing import Any

import gevent
import gevent.pool
from geventhttpclient.response import HTTPSocketPoolResponse
from jsonschema import Draft202012Validator
from locust import FastHttpUser, events, task
from locust.env import Environment
from locust.runners import WorkerRunner

sys.path.insert(0, str(Path(__file__).parent.parent))

from app.cli.client.chat_reply import ChatReply
from app.protocol.conversation import Json
from app.protocol.errors import ConfigError
from app.sizing.service import TurnRecord
from app.sizing.traces import BUILT_IN, load_traces
from app.sizing.traffic import Traffic
from loadtest.agents.behaviour import Behaviour, Outgoing, ToolLoopAgent, TraceAgent
from loadtest.agents.faults import faults_of, has_complete_call
from loadtest.agents.history import MIN_TOOLS
from loadtest.agents.session_names import NAMINGS
from loadtest.agents.turn_log import TurnLog
from loadtest.harness.options import positive_number
from loadtest.inputs import workload

TURNS, CALLS, TOKENS = "turns", "valid tool calls", "output tokens"
FIRST_TOKEN, FIRST_CALL = "time to first token", "time to first complete call"
GAP, CACHE_HITS, RETRIES = "gap between events", "cache hit rate", "retries"
UNITS = {TURNS: "POST", CALLS: "count", TOKENS: "count", RETRIES: "count", CACHE_HITS: "percent"}
UNITS |= dict.fromkeys((FIRST_TOKEN, FIRST_CALL, GAP), "ms")
ONE_SHOTS = "one-shot requests"
UNITS[ONE_SHOTS] = "POST"
DEFAULT_RETRY_AFTER_S = 1
_namings, _one_shot_clients = itertools.cycle(NAMINGS), gevent.pool.Group()


@events.init_command_line_parser.add_listener
def _add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="kimi")
    add(
        "--api-key",
        default="",
        env_var="KIMI_API_KEY",
        is_secret=True,
        help="of several keys separated by commas, agents use the first, and one-shots the rest",
    )
    add("--history-tokens", type=int, default=2_000, help="a conversation's size at its start")
    add("--turns", type=int, default=20, help="turns before a user starts a new conversation")
    add("--tool-count", type=int, default=16)
    add("--max-tokens", type=int, default=4_096)
    add("--no-stream", action="store_true", default=False, help="ask for whole replies")
    add("--traces", default="", help=f"replay sizes and pauses from this file, or '{BUILT_IN}'")
    add("--max-pause-s", type=float, default=60.0, help="longer pauses in a trace are cut to this")
    add("--plain", action="store_true", default=False, help="only the traces' own turns")
    add("--seed", type=int, default=0, help="chooses the traces that each user replays")
    add("--speed", type=positive_number, default=1.0, help="the server's replay_speed")
    add("--turn-log", default="", help="append each turn's times and token counts to this file")
    add("--chart", choices=list(UNITS), default=TURNS, help="the row that the charts follow")
    add("--max-failure-ratio", type=float, default=0.0, help="of turns; above it, exit with 1")
    add("--min-calls-per-second", type=float, default=0.0)
    add("--min-cache-hit-percent", type=float, default=0.0)
    add("--max-first-token-p95-ms", type=float, default=0.0, help="0 sets no limit")


@cache
def _traffic(environment: Environment, worker: int) -> Traffic:
    options: Any = environment.parsed_options
    traces = load_traces(options.traces)
    return Traffic(traces, f"{options.seed}/{worker}", options.max_pause_s, not options.plain)


@events.init.add_listener
def _check_traces(environment: Environment, **_: object) -> None:
    if (options := environment.parsed_options) and options.traces:
        try:
            load_traces(options.traces)
        except ConfigError as error:
            raise SystemExit(str(error)) from None


@events.test_stopping.add_listener
def _stop_one_shot_clients(**_: object) -> None:
    _one_shot_clients.kill()


@events.quitting.add_listener
def _check_thresholds(environment: Environment, **_: object) -> None:
    options, runner = environment.parsed_options, environment.runner
    if not options or not runner or isinstance(runner, WorkerRunner):
        return
    row = {name: environment.stats.get(name, unit) for name, unit in UNITS.items()}
    first_token = row[FIRST_TOKEN].get_response_time_percentile(0.95) or 0
    missed = {
        "any finished turn": not row[TURNS].num_requests,
        "--max-failure-ratio": max(row[TURNS].fail_ratio, row[ONE_SHOTS].fail_ratio)
        > options.max_failure_ratio,
        "--min-calls-per-second": row[CALLS].total_rps < options.min_calls_per_second,
        "--min-cache-hit-percent": row[CACHE_HITS].avg_response_time
        < options.min_cache_hit_percent,
        "--max-first-token-p95-ms": 0 < options.max_first_token_p95_ms < first_token,
    }
    for name in filter(missed.get, missed):
        logging.error("Threshold missed: %s", name)
    environment.process_exit_code = int(any(missed.values()) or bool(runner.exceptions))


class NoReply(Exception):
    """The request failed before there was a reply to read."""


class Overloaded(NoReply):
    """The server asks for the request to be sent again later."""

    def __init__(self, reason: str, retry_after: str = "") -> None:
        super().__init__(reason)
        self.retry_after_s = int(retry_after) if retry_after.isdecimal() else DEFAULT_RETRY_AFTER_S


class CodingAgent(FastHttpUser):
    network_timeout = 3_600.0  # a server without keep-alives is silent while a request is queued
    row = TURNS

    def on_start(self) -> None:
        self.options = options = self.environment.parsed_options
        tools = workload.tools(max(options.tool_count, MIN_TOOLS if options.traces else 0))
        functions = (tool["function"] for tool in tools)
        self.validators = {f["name"]: Draft202012Validator(f["parameters"]) for f in functions}
        fields: Json = {"model": options.model, "tools": tools}
        if not options.no_stream:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        self.agent = self._make_agent(fields)
        self.record = TurnRecord(agent=uuid.uuid4().hex[:12], number=0, sent=0)

    def _make_agent(self, fields: Json) -> Behaviour:
        options, worker = self.options, self.environment.runner.worker_index
        if not options.traces:
            fields = fields | {"max_tokens": options.max_tokens}
            return ToolLoopAgent(fields, history_tokens=options.history_tokens, turns=options.turns)
        traffic = _traffic(self.environment, worker)
        if traffic.mixed and not worker and not _one_shot_clients:
            OneShotClient(self.environment).start(_one_shot_clients)
        return TraceAgent(fields, traffic.new_agent(), next(_namings))

    def _key(self) -> str:
        return self.options.api_key.split(",")[0]

    @task
    def take_turn(self) -> None:
        request = self.agent.next_request()
        self._sleep(request.pause_s)
        self.record = TurnRecord(self.record.agent, self.record.number + 1, sent=time.time())
        self.record.kind, self.record.repeated_tokens = request.kind, request.repeated_tokens
        self._write_record()
        turn, valid_calls = ChatReply(), 0
        try:
            turn = self._send_with_retries(request)
            faults, valid_calls = faults_of(turn, self.validators, self.agent.used_call_ids())
        except NoReply as error:
            faults = [str(error)]
        except Exception:  # the client raises many types for a broken connection
            faults = ["a stream with no finish"]
        self._report(turn, valid_calls, ", ".join(sorted(set(faults))))
        if faults:
            self.agent.start_over()
            self._sleep(1)
        else:
            self.agent.receive(turn)

    def _send_with_retries(self, request: Outgoing) -> ChatReply:
        """Times run from the first attempt, so they include every wait and retry."""
        while True:
            try:
                return self._send(request)
            except Overloaded as error:
                if not self.agent.retries_when_overloaded:
                    raise
                self.record.retries += 1
                self._write_record()
                self._log_stat(RETRIES, None)
                self._sleep(error.retry_after_s)

    def _send(self, request: Outgoing) -> ChatReply:
        headers = {"Content-Type": "application/json"} | request.headers
        if key := self._key():
            headers["Authorization"] = f"Bearer {key}"
        # Locust's session would time only the headers, so this uses its connection pool directly.
        url = f"{(self.host or '').rstrip('/')}/v1/chat/completions"
        pool = self.client.client.clientpool.get_client(url)
        try:
            response = pool.request("POST", "/" + url.split("/", 3)[3], request.body, headers)
        except OSError as error:
            raise NoReply(f"no response ({type(error).__name__})") from error
        with response:
            if response.status_code != 200:
                response.read()
                if response.status_code == 429:
                    raise Overloaded("HTTP 429", str(response.get("retry-after")))
                raise NoReply(f"HTTP {response.status_code}")
            return self._read_whole(response) if self.options.no_stream else self._read(response)

    def _read_whole(self, response: HTTPSocketPoolResponse) -> ChatReply:
        turn = ChatReply()
        turn.read(json.loads(bytes(response.read())))
        self._note_first_token()
        self._log_stat(FIRST_CALL, self._ms_since(self.record.sent), times=int(bool(turn.calls)))
        return turn

    def _read(self, response: HTTPSocketPoolResponse) -> ChatReply:
        turn, last_output, has_call = ChatReply(), 0.0, False
        while line := response.readline(b"\n"):
            if turn.read_line(bytes(line)):
                if last_output:
                    self._log_stat(GAP, self._ms_since(last_output))
                    self.record.gaps.append(round(time.time() - last_output, 4))
                else:
                    self._note_first_token()
                last_output = time.time()
            if not has_call and (has_call := has_complete_call(turn)):
                self._log_stat(FIRST_CALL, self._ms_since(self.record.sent))
        if turn.error_code in ("overloaded", "server_full") and not last_output:
            raise Overloaded("an error event")
        return turn

    def _note_first_token(self) -> None:
        self._log_stat(FIRST_TOKEN, self._ms_since(self.record.sent))
        self.record.first_token = time.time()
        self._write_record()

    def _report(self, turn: ChatReply, valid_calls: int, fault: str) -> None:
        record = self.record
        record.ended, record.fault, record.cached_tokens = time.time(), fault, turn.cached_tokens
        record.prompt_tokens = turn.usage.get("prompt_tokens", 0)
        record.output_tokens = turn.usage.get("completion_tokens", 0)
        self._write_record()
        self._log_stat(self.row, self._ms_since(record.sent))
        self._log_stat(CALLS, None, times=valid_calls)
        self._log_stat(TOKENS, None, times=record.output_tokens)
        if record.prompt_tokens:
            self._log_stat(CACHE_HITS, 100 * record.cached_tokens / record.prompt_tokens)
        if fault:
            self.environment.stats.log_error(UNITS[self.row], self.row, fault)

    def _write_record(self) -> None:
        if self.options.turn_log:
            TurnLog(Path(self.options.turn_log)).write(self.record)

    def _log_stat(self, name: str, value: float | None, times: int = 1) -> None:
        """Locust's charts follow its Aggregated row, so only one row is added to that."""
        stats = self.environment.stats
        rows = [stats.get(name, UNITS[name])]
        if name == self.options.chart:
            rows.append(stats.total)
        for row in rows * times:
            row.log(value, 0)

    def _sleep(self, seconds: float) -> None:
        gevent.sleep(seconds / self.options.speed)

    def _ms_since(self, moment: float) -> float:
        return round((time.time() - moment) * self.options.speed * 1000, 1)


class OneShotClient(CodingAgent):
    """The applications that share a server with the agents. It is not one of Locust's users."""

    abstract = True
    row = ONE_SHOTS

    def _make_agent(self, fields: Json) -> Behaviour:
        steps = _traffic(self.environment, 0).new_one_shot_client()
        return TraceAgent(fields, steps, NAMINGS[0])

    def _key(self) -> str:
        keys = self.options.api_key.split(",")
        others = keys[1:] or keys
        return others[self.record.number % len(others)]

    def _log_stat(self, name: str, value: float | None, times: int = 1) -> None:
        if name == self.row:
            super()._log_stat(name, value, times)
