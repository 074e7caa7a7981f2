"""Writes an assistant's turn as token ids, in the output format of a model family."""

from app.kimi.family import Family
from app.kimi.formats import State
from app.kimi.prompt import k3
from app.kimi.prompt.writer import PromptWriter
from app.kimi.vocabulary import Vocabulary
from app.util.cache import Cache


class TurnWriter:
    def __init__(self, family: Family, vocabulary: Vocabulary, start: State) -> None:
        self._out = PromptWriter(vocabulary, Cache(0), "")
        self._format, self._state = family.format, start

    def reasoning(self, text: str) -> None:
        self._enter(State.REASONING)
        self._out.text(text)

    def content(self, text: str) -> None:
        self._enter(State.CONTENT)
        self._out.text(text)

    def calls(self, calls: list[tuple[str, str]], earlier_calls: int) -> None:
        """Each call is a tool's name and its arguments as JSON."""
        if not calls:
            return
        self._enter(State.TOOLS)
        for index, (name, arguments) in enumerate(calls):
            if self._format.brackets:
                k3.write_call(self._out, name, index + 1, arguments)
                continue
            self._enter(State.CALL_ID)
            self._out.text(f"functions.{name}:{earlier_calls + index}")
            self._enter(State.JSON)
            self._out.text(arguments)
            self._enter(State.TOOLS)
        self._enter(State.MESSAGE if self._format.brackets else State.CONTENT)

    def end(self) -> None:
        if self._state not in self._format.may_stop:
            self._enter(State.ENDED)
        self._out.control(self._format.stop_tokens[0])

    def ids(self) -> bytes:
        return self._out.ids()

    def _enter(self, target: State) -> None:
        if self._state is target:
            return
        if self._format.brackets and State.MESSAGE not in (self._state, target):
            self._enter(State.MESSAGE)
        token, tag = self._format.split(self._format.marker(self._state, target))
        self._out.control(token)
        if tag:
            self._out.text(tag)
            self._out.control(self._format.tag_end)
        self._state = target
