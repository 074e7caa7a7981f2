"""Splits generated token ids into text and markers."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from app.kimi.formats import Format, unescape_attribute
from app.kimi.output.calls import CallResult
from app.kimi.output.stops import StopRules, StopStrings
from app.kimi.vocabulary import Vocabulary
from app.protocol.events import Event, Finish, Kind

_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')
_TAG_NAME = re.compile(r"\w*")


class TokenReader(ABC):
    """Decodes ordinary tokens as UTF-8, and ends the turn at a stop token or a stop string."""

    def __init__(self, format: Format, vocabulary: Vocabulary, stop: StopRules) -> None:
        self._format, self._vocabulary = format, vocabulary
        self._piece = vocabulary.pieces.__getitem__
        self._stops = StopStrings(stop.strings) if stop.strings else None
        self._min_tokens = stop.min_tokens
        self._stop_tokens = () if stop.ignore_eos else format.stop_tokens
        self._events: list[Event] = []
        self._undecoded = b""
        self._reasoning = False  # whether ordinary tokens now count as reasoning
        self.tokens = self.reasoning_tokens = 0
        self.outcomes: list[CallResult] = []  # of its tool calls
        self.has_text = False  # whether the answer holds more than whitespace
        self.done = False  # a stop token, a stop string or the last allowed call has come

    @property
    def call_tokens(self) -> int:
        """The length so far of the tool call that is open, or 0."""
        return 0

    def feed(self, ids: Sequence[int]) -> list[Event]:
        # A stop string has to be found at its own token, so that the usage is exact.
        one_by_one = self._stops or self.done
        try:
            run = None if one_by_one else b"".join(map(self._piece, ids))  # type: ignore[arg-type]
        except (TypeError, IndexError):  # a control token has no bytes
            run = None
        if run is not None:
            self._read_bytes(run, len(ids))
        else:
            for token in ids:
                if not self.done:
                    self._read_token(token)
        events, self._events = self._events, []
        return events

    @abstractmethod
    def finish(self, cut: bool) -> tuple[list[Event], Finish]:
        """Ends the turn. `cut` says that the engine ended it, and not the model."""

    @abstractmethod
    def _on_text(self, text: str) -> None: ...

    @abstractmethod
    def _on_control(self, name: str) -> None: ...

    def _read_token(self, token: int) -> None:
        pieces = self._vocabulary.pieces
        if token < len(pieces) and (piece := pieces[token]):
            self._read_bytes(piece, 1)
            return
        self.tokens += 1
        self._end_character()
        name = self._vocabulary.control_names.get(token, "")
        if name in self._stop_tokens:
            self.done = True
        else:
            self._on_control(name)

    def _read_bytes(self, data: bytes, token_count: int) -> None:
        self.tokens += token_count
        if self._reasoning:
            self.reasoning_tokens += token_count
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        if text:
            self._on_text(text)

    def _end_character(self) -> None:
        if self._undecoded:  # a character that will never be completed
            self._undecoded = b""
            self._on_text("\ufffd")

    def _content(self, text: str) -> None:
        if self._stops and self.tokens > self._min_tokens:
            text = self._stops.feed(text)
            self.done |= self._stops.found is not None
        self._emit_content(text)

    def _flush_stops(self) -> None:
        if self._stops:
            self._emit_content(self._stops.flush())

    @property
    def _stop_string(self) -> str | None:
        return self._stops.found if self._stops else None

    def _emit_content(self, text: str) -> None:
        if text:
            self.has_text = self.has_text or not text.isspace()
            self._emit(Kind.TEXT, text)

    def _emit(self, kind: Kind, text: str, call_id: str = "") -> None:
        events = self._events
        if events and events[-1].kind is kind and kind is not Kind.CALL:
            events[-1].text += text
        else:
            events.append(Event(kind, text, call_id))


class Tag:
    """A marker that spans tokens: a bracket, a name and attributes as text, then a separator."""

    def __init__(self, bracket: str) -> None:
        self._bracket = bracket
        self.pieces: list[str] = []

    def marker(self) -> str:
        name = _TAG_NAME.match("".join(self.pieces).lstrip())
        return self._bracket + (name[0] if name else "")

    def attributes(self) -> dict[str, str]:
        found = _ATTRIBUTE.findall("".join(self.pieces))
        return {key: unescape_attribute(value) for key, value in found}
