"""Token ids to events, by the state table of any format in `formats.py`.

Its promises: where the ids were split changes nothing, no control token comes out, and no text
that the model wrote is lost, except markers, a call's unfinished header and the whitespace
around them.
"""

from app.kimi.formats import CALL_STATES, Format, State
from app.kimi.output.call_readers import CallReader, ElementCallReader, IdCallReader
from app.kimi.output.calls import Call, CallIds, Reason
from app.kimi.output.lexer import Tag, TokenReader
from app.kimi.output.stops import DEFAULT_STOP_RULES, StopRules
from app.kimi.output.toolset import Toolset
from app.kimi.vocabulary import Vocabulary
from app.protocol.events import Event, Finish, Kind
from app.schema.coerce import Coercer, Shape


class TurnParser(TokenReader):
    def __init__(
        self,
        format: Format,
        vocabulary: Vocabulary,
        start: State,
        tools: Toolset,
        ids: CallIds,
        max_calls: int | None = None,
        stop: StopRules = DEFAULT_STOP_RULES,
        answer: Shape | None = None,
    ) -> None:
        super().__init__(format, vocabulary, stop)
        self._tools, self._ids, self._max_calls = tools, ids, max_calls
        self._state = start
        self._reasoning = start is State.REASONING
        self._tag: Tag | None = None  # while one is being read
        self._reader: CallReader | None = None  # while inside a call
        self._unclosed_reasoning: list[str] = []
        self._after_marker = True  # nothing but whitespace has come since the last marker
        self._whitespace: list[str] = []  # that whitespace, which is dropped if a marker follows
        self._marker_missing = False
        self._call_start = 0
        self._answer = Coercer(answer) if answer else None

    @property
    def call_tokens(self) -> int:
        return self.tokens - self._call_start if self._reader else 0

    def finish(self, cut: bool) -> tuple[list[Event], Finish]:
        cut = cut and not self.done
        if self._stop_string is None:
            if not cut:
                self._end_character()
                self._answer_from_reasoning()
            self._marker_missing = True
            self._leave(State.ENDED, cut)
            if not self.outcomes:
                self._content("".join(self._whitespace))
            if self._answer:
                super()._content(self._answer.close(cut=True))
            self._flush_stops()
        self.done = True
        if cut:
            return self._events, Finish("length")
        return self._events, Finish("tool_calls" if self.outcomes else "stop", self._stop_string)

    def _content(self, text: str) -> None:
        super()._content(self._answer.feed(text) if self._answer else text)

    def _on_text(self, text: str) -> None:
        state, reader = self._state, self._reader
        if self._tag:
            self._tag.pieces.append(text)
        elif state is State.REASONING:
            self._unclosed_reasoning.append(text)
            self._emit(Kind.REASONING, text)
        elif reader and state is State.JSON:
            reader.call.write_json(text)
        elif reader and state is not State.CALL:
            reader.write(text)
        elif self._after_marker and text.isspace():
            self._whitespace.append(text)
        else:
            if self._after_marker:
                text = "".join(self._whitespace) + text
                self._after_marker, self._whitespace = False, []
                self._state = State.CONTENT if state is State.MESSAGE else state
            if reader:
                reader.stray_text.append(text)
            else:
                self._content(text)

    def _on_control(self, name: str) -> None:
        tag = self._tag
        if name in self._format.brackets:
            self._tag = Tag(name)
        elif tag and name == self._format.tag_end:
            self._tag = None
            self._on_marker(tag.marker(), tag.attributes())
        else:
            self._on_marker(name, {})
        self._reasoning = self._state is State.REASONING and not self._tag

    def _on_marker(self, marker: str, attributes: dict[str, str]) -> None:
        format, source = self._format, self._state
        target = format.edges[source].get(marker)
        if target is None:
            return
        if marker in format.answer_ends:
            self._answer_from_reasoning()
        self._unclosed_reasoning = []
        self._marker_missing |= marker not in format.regular.get(source, ())
        opens_call = format.regular[State.TOOLS].get(marker) in CALL_STATES
        self._leave(State.TOOLS if opens_call else target, cut=False)
        self._flush_stops()
        self._after_marker = True
        if source is not State.CONTENT:
            self._whitespace = []
        self._state = target
        if opens_call:
            self._open_call(target, attributes)
        elif self._reader:
            self._reader.enter(target, attributes)

    def _open_call(self, state: State, attributes: dict[str, str]) -> None:
        if self._max_calls == 0 or self.done:  # what the model writes in the call comes out as text
            return
        call, self._call_start = Call(self._tools, self._ids, self._emit), self.tokens
        self._reader = IdCallReader(call) if state is State.CALL_ID else ElementCallReader(call)
        if attributes.get("tool"):
            call.open(attributes["tool"])

    def _leave(self, target: State, cut: bool) -> None:
        reader = self._reader
        if reader is None:
            return
        reader.leave(self._state, target, cut)
        if reader.abandoned:
            self._reader = None
        elif target not in CALL_STATES:
            if self._marker_missing and not reader.call.repair:
                reader.call.repair = Reason.MISSING_MARKER
            self.outcomes.append(reader.call.close(cut))
            self._reader, self._marker_missing = None, False
            self._content("".join(reader.stray_text))
            self.done |= len(self.outcomes) == self._max_calls

    def _answer_from_reasoning(self) -> None:
        """A model that ends its answer without having closed its reasoning wrote the answer there.

        A stream has already sent that text as reasoning, so it is sent again as content.
        """
        text, self._unclosed_reasoning = "".join(self._unclosed_reasoning), []
        if text.strip() and not (self.has_text or self.outcomes):
            self._content(text)
