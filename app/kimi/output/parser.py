"""Token ids to events, for any format in `formats.py`.

Its promises: where the ids were split changes nothing, no control token comes out, and no text
that the model wrote is lost, except framing and the whitespace around it.
"""

import codecs
import re
from collections.abc import Sequence

from app.kimi.formats import CALL_STATES, Format, State, unescape_attribute
from app.kimi.output.calls import Call, CallIds
from app.kimi.output.stops import StopStrings
from app.kimi.output.toolset import Toolset
from app.kimi.vocabulary import Vocabulary
from app.protocol.events import Event, Finish, Kind

_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')
_TAG_NAME = re.compile(r"\s*(\w*)")


class TurnParser:
    def __init__(
        self,
        format: Format,
        vocabulary: Vocabulary,
        start: State,
        tools: Toolset,
        ids: CallIds,
        max_calls: int | None = None,
        stop: Sequence[str] = (),
    ) -> None:
        self._format, self._vocabulary, self._tools, self._ids = format, vocabulary, tools, ids
        self._piece = vocabulary.pieces.__getitem__
        self._max_calls = max_calls
        self._stops = StopStrings(list(stop)) if stop else None
        self._events: list[Event] = []
        self._undecoded = b""
        self._bracket = ""  # the control token of a tag that is being read
        self._framing: list[str] = []  # the text of that tag
        self._aside: list[str] = []  # text in a call but outside its arguments, such as its id
        self._call: Call | None = None
        self._blank: list[str] | None = []  # whitespace after a marker, until text follows it
        self._slip = ""
        self._state = start
        self.outcomes: list[tuple[str, str]] = []
        self.tokens = self.reasoning_tokens = 0
        self.done = False  # a stop token, a stop string or the last allowed call has come

    def feed(self, ids: Sequence[int]) -> list[Event]:
        try:
            # A stop string has to be found at its own token, for the usage to be right.
            run = None if self._stops or self.done else b"".join(map(self._piece, ids))  # type: ignore[arg-type]
        except (TypeError, IndexError):  # a control token has no bytes
            run = None
        if run is not None:
            self._ordinary(run, len(ids))
        else:
            for token in ids:
                if not self.done:
                    self._token(token)
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool) -> tuple[list[Event], Finish]:
        """Ends the turn. `cut` says that the engine reached the length limit."""
        cut = cut and not self.done
        stop_string = self._stops.found if self._stops else None
        if stop_string is None:
            if not cut:
                self._end_text()
            self._slip = "missing_marker"
            self._leave(State.ENDED, cut)
            if self._blank and not self.outcomes:
                self._content("".join(self._blank))
            self._flush_stops()
        self.done = True
        if cut:
            return self._events, Finish("length")
        return self._events, Finish("tool_calls" if self.outcomes else "stop", stop_string)

    def _token(self, token: int) -> None:
        pieces = self._vocabulary.pieces
        if token < len(pieces) and (piece := pieces[token]):
            return self._ordinary(piece, 1)
        self.tokens += 1
        self._end_text()
        name, format = self._vocabulary.control_names.get(token, ""), self._format
        if name in format.stop_tokens:
            self.done = True
        elif name in format.brackets:
            self._bracket, self._framing = name, []
        elif self._bracket and name == format.tag_end:
            tag, bracket, self._bracket = "".join(self._framing), self._bracket, ""
            self._marker(bracket + _TAG_NAME.match(tag)[1], tag)  # type: ignore[index]
        else:
            self._marker(name, "")
        return None

    def _ordinary(self, data: bytes, count: int) -> None:
        self.tokens += count
        if self._state is State.REASONING and not self._bracket:
            self.reasoning_tokens += count
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        if text:
            self._text(text)

    def _end_text(self) -> None:
        if self._undecoded:  # a character that will never be completed
            self._undecoded = b""
            self._text("\ufffd")

    def _text(self, text: str) -> None:
        state, call = self._state, self._call
        if self._bracket:
            self._framing.append(text)
        elif call and state is State.JSON:
            call.write_json(text)
        elif call and state is State.VALUE:
            call.write_value(text)
        elif state is State.REASONING:
            self._emit(Kind.REASONING, text)
        elif call and state is State.CALL_ID:
            self._aside.append(text)
        elif self._blank is None:
            self._loose_text(text)
        elif text.isspace():
            self._blank.append(text)
        else:
            text, self._blank = "".join(self._blank) + text, None
            if state is State.MESSAGE:
                self._state = State.CONTENT
            self._loose_text(text)

    def _loose_text(self, text: str) -> None:
        if self._call:  # it would split the call's arguments, so it follows them
            self._aside.append(text)
        else:
            self._content(text)

    def _content(self, text: str) -> None:
        if self._stops and not self._stops.found:
            text = self._stops.feed(text)
            self.done |= self._stops.found is not None
        if text:
            self._emit(Kind.TEXT, text)

    def _flush_stops(self) -> None:
        if self._stops and (held := self._stops.flush()):
            self._emit(Kind.TEXT, held)

    def _emit(self, kind: Kind, text: str, call_id: str = "") -> None:
        events = self._events
        if events and events[-1].kind is kind and kind is not Kind.CALL:
            events[-1].text += text
        else:
            events.append(Event(kind, text, call_id))

    def _marker(self, marker: str, tag: str) -> None:
        source = self._state
        target = self._format.edges[source].get(marker)
        if target is None:
            return
        if marker not in self._format.regular.get(source, ()):
            self._slip = "missing_marker"
        opens_call = self._format.regular[State.TOOLS].get(marker) in CALL_STATES
        self._leave(State.TOOLS if opens_call else target, cut=False)
        self._flush_stops()
        if self._blank is None or source is not State.CONTENT:
            self._blank = []
        self._state = target
        attributes = {key: unescape_attribute(value) for key, value in _ATTRIBUTE.findall(tag)}
        # Where no call is allowed, what the model writes in one comes out as text.
        if opens_call and self._max_calls != 0 and not self.done:
            self._call = Call(self._tools, self._ids, self._emit)
            if target is State.CALL and attributes.get("tool"):
                self._call.open(attributes["tool"])
        elif target is State.VALUE and self._call:
            self._call.open_value(attributes.get("key", ""), attributes.get("type", "string"))

    def _leave(self, target: State, cut: bool) -> None:
        call = self._call
        if call is None:
            return
        if self._state is State.VALUE:
            call.close_value(cut)
        elif self._state is State.CALL_ID:
            call_id, brace, arguments = "".join(self._aside), "", ""
            self._aside = []
            if target is not State.JSON:  # with no marker before them, arguments sit in the id
                call_id, brace, arguments = call_id.partition("{")
            if (cut and not brace) or not (call_id.strip() or brace or target is State.JSON):
                self._call = None
                return
            call.open_by_id(call_id.strip())
            call.write_json(brace + arguments)
        if target not in CALL_STATES:
            call.recovery = call.recovery or self._slip
            self.outcomes.append(call.close(cut))
            self._call, self._slip = None, ""
            self._content("".join(self._aside))
            self._aside = []
            self.done |= len(self.outcomes) == self._max_calls
