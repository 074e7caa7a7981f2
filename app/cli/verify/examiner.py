"""Asks the server questions, and holds every reply to the rules that all replies must keep."""

import json
import re
from dataclasses import dataclass, replace

from app.cli.client.apis import CHAT, ApiClient, Ending, ModelTurn, Question
from app.cli.client.http import HttpClient, ServedModel, TimedEvent
from app.protocol.conversation import Json

_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|</?think>")


class CheckFailed(Exception):
    """The server has the fault that the message names."""


class CheckSkipped(Exception):
    """The check does not apply to this server, for the reason that the message gives."""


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


class Examiner:
    def __init__(self, connection: HttpClient, model: ServedModel) -> None:
        self.connection, self.model = connection, model
        self.last_exchange: Json = {}  # for the report of a failed check

    def ask(self, api: ApiClient, question: Question, *, stream: bool = False) -> ModelTurn:
        if stream:
            return self._stream(api, question)[0]
        reply = self.connection.post(api.path, self._request(api, question))
        self.last_exchange["reply"] = reply
        return self._read(api, reply)

    def answer(self, api: ApiClient, question: Question, *, stream: bool = False) -> ModelTurn:
        """A turn that ends by itself, with text."""
        turn = self.ask(api, question, stream=stream)
        require(turn.finish is Ending.ANSWER, f"expected an answer, but got: {turn.finish}")
        require(turn.text.strip(), "the answer is empty")
        return turn

    def timed(self, question: Question) -> TimedTurn:
        """A streamed chat turn without calls, and when its text arrived."""
        turn, events = self._stream(CHAT, question)
        arrivals = [
            event.elapsed_s
            for event in events
            for choice in event.data["choices"]
            if choice["delta"].get("content") or choice["delta"].get("reasoning_content")
        ]
        require(arrivals, "the reply is empty")
        return TimedTurn(turn, first_token_s=arrivals[0], last_token_s=arrivals[-1])

    def _request(self, api: ApiClient, question: Question) -> Json:
        if not self.model.supports_reasoning:
            question = replace(question, low_effort=False)
        body = {"model": self.model.id} | api.request(question) | question.extra
        self.last_exchange = {"path": api.path, "request": body}
        return body

    def _stream(self, api: ApiClient, question: Question) -> tuple[ModelTurn, list[TimedEvent]]:
        events = list(self.connection.stream(api.path, self._request(api, question)))
        documents = [event.data for event in events]
        self.last_exchange["last_events"] = documents[-20:]
        require(documents, "the stream has no events")
        if error := documents[-1].get("error"):
            raise CheckFailed(f"the stream ended with an error: {json.dumps(error)[:300]}")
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
        return turn
