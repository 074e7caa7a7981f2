"""Asks the server questions, and holds every reply to the rules that all replies must keep."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from app.cli.client.apis import CHAT, ApiClient, Ending, ModelTurn, Question
from app.cli.client.http import HttpClient, RequestFailed, ServedModel, ServerFull, TimedEvent
from app.cli.verify.progress import Progress
from app.protocol.conversation import Json

T = TypeVar("T")
R = TypeVar("R")
CONCURRENT_REQUESTS = 16
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|</?think>")
_NAN_OUTPUT = "!" * 16  # NaN logits sample token 0, which is "!"
# How each API words a refusal that comes after its stream has opened.
_FULL = {"server_full", "overloaded", "overloaded_error", "rate_limit_error", "rate_limit_exceeded"}


class CheckFailed(Exception):
    """The server has the fault that the message names."""


class CheckSkipped(Exception):
    """The check does not apply to this server, for the reason that the message gives."""


class Garbled(CheckFailed):
    """The model's numbers are wrong, whichever check came across it."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]  # returns what it saw, or raises `CheckFailed` or `CheckSkipped`
    needs_kimi: bool = False  # it judges what the model says, so a stand-in cannot pass it


def require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckFailed(fault)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 120 else f"{text[:120]}...")


@dataclass(frozen=True)
class TimedTurn:
    turn: ModelTurn
    first_token_s: float
    last_token_s: float

    @property
    def tokens_per_s(self) -> float:
        """Of decoding. Zero if the whole reply came at once."""
        seconds = self.last_token_s - self.first_token_s
        return (self.turn.output_tokens - 1) / seconds if seconds > 0 else 0.0


class Examiner:
    def __init__(self, connection: HttpClient, model: ServedModel, wait_s: float) -> None:
        """`wait_s` is how long the whole run may wait for room on a full server."""
        self.connection, self.model, self.progress = connection, model, Progress()
        self._wait_s = wait_s
        self._exchanges: dict[int, Json] = {}  # the last of each thread

    @property
    def last_exchange(self) -> Json:
        """For the report of a failed check."""
        return self._exchanges.setdefault(threading.get_ident(), {})

    def ask(self, api: ApiClient, question: Question, *, stream: bool = False) -> ModelTurn:
        if stream:
            return self._when_there_is_room(lambda: self._stream(api, question))[0]
        return self._read(api, self.whole_reply(api, question))

    def whole_reply(self, api: ApiClient, question: Question) -> Json:
        body = self._request(api, question)
        reply = self._when_there_is_room(
            lambda: self.connection.post(api.path, body, question.session)
        )
        self.last_exchange["reply"] = reply
        return reply

    def at_once(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Works on several items at a time. The first failure becomes the calling thread's."""
        caller, request_ids = threading.get_ident(), self.connection.request_ids
        failures: list[Exception] = []

        def attempt(item: T) -> list[R]:
            try:
                return [] if failures else [work(item)]
            except (CheckFailed, RequestFailed) as failure:
                failures.append(failure)
                if failures[0] is failure:
                    self._exchanges[caller] = self.last_exchange
                    request_ids[caller] += request_ids[threading.get_ident()][-1:]
                return []

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            results = [result for results in pool.map(attempt, items) for result in results]
        if failures:
            raise failures[0]
        return results

    def answer(self, api: ApiClient, question: Question, *, stream: bool = False) -> ModelTurn:
        """A turn that ends by itself, with text."""
        turn = self.ask(api, question, stream=stream)
        require(turn.finish is Ending.ANSWER, f"expected an answer, but got: {turn.finish}")
        require(turn.text.strip(), "the answer is empty")
        return turn

    def timed(self, question: Question) -> TimedTurn:
        """A streamed chat turn without calls, and when its text arrived."""
        turn, events = self._when_there_is_room(lambda: self._stream(CHAT, question))
        arrivals = [
            event.elapsed_s
            for event in events
            for choice in event.data["choices"]
            if choice["delta"].get("content") or choice["delta"].get("reasoning_content")
        ]
        require(arrivals, "the reply is empty")
        return TimedTurn(turn, first_token_s=arrivals[0], last_token_s=arrivals[-1])

    def _when_there_is_room(self, send: Callable[[], T]) -> T:
        while True:
            try:
                return send()
            except ServerFull as refusal:
                if (seconds := max(1, refusal.retry_after_s)) > self._wait_s:
                    raise
                self._wait_s -= seconds
                self.progress.note(f"the server is full; trying again in {seconds} s")
                time.sleep(seconds)

    def _request(self, api: ApiClient, question: Question) -> Json:
        if not self.model.supports_reasoning:
            question = replace(question, low_effort=False)
        body = {"model": self.model.id} | api.request(question) | question.extra
        self._exchanges[threading.get_ident()] = {"path": api.path, "request": body}
        return body

    def _stream(self, api: ApiClient, question: Question) -> tuple[ModelTurn, list[TimedEvent]]:
        body = self._request(api, question)
        events = list(self.connection.stream(api.path, body, question.session))
        documents = [event.data for event in events]
        self.last_exchange["last_events"] = documents[-20:]
        require(documents, "the stream has no events")
        if error := _error_of(documents[-1]):
            problem = f"the stream ended with an error: {json.dumps(error)[:300]}"
            kinds = (error.get("code"), error.get("type")) if isinstance(error, dict) else ()
            raise ServerFull(problem) if _FULL & set(map(str, kinds)) else CheckFailed(problem)
        try:
            reply = self.last_exchange["reply"] = api.fold(documents)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckFailed(f"the stream is cut short or malformed: {error!r}") from None
        return self._read(api, reply), events

    def _read(self, api: ApiClient, reply: Json) -> ModelTurn:
        try:
            turn = api.read(reply)
            counted = turn.prompt_tokens > 0 and turn.output_tokens > 0
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckFailed(f"the reply is malformed: {error!r}") from None
        require(counted, "the reply's usage counts no tokens")
        if token := _CONTROL_TOKEN.search(turn.text):
            raise CheckFailed(f"the answer holds the control token {token[0]}: is `family` right?")
        if self.model.is_kimi:
            _refuse_garbage(turn)
        return turn


def _error_of(event: Json) -> object:
    response = event.get("response")
    return (response if isinstance(response, dict) else event).get("error")


def _refuse_garbage(turn: ModelTurn) -> None:
    for text in (turn.reasoning, turn.text, *(call.arguments for call in turn.calls)):
        if (start := text.find(_NAN_OUTPUT)) >= 0:
            raise Garbled(f"the output is what NaN logits give: {excerpt(text[start:])}")
        if "\ufffd" in text.rstrip("\ufffd"):  # a token limit may cut the last character
            raise Garbled(f"the output is garbled, and is not UTF-8: {excerpt(text)}")
