"""Token ids to plain text, for /v1/completions."""

from app.kimi.formats import Format
from app.kimi.output.lexer import TokenReader
from app.kimi.output.stops import StopRules
from app.kimi.vocabulary import Vocabulary
from app.protocol.events import Event, Finish


class RawParser(TokenReader):
    """Spells out the format's markers, as vLLM does, and other control tokens only on request."""

    def __init__(
        self, format: Format, vocabulary: Vocabulary, stop: StopRules, skip_special_tokens: bool
    ) -> None:
        super().__init__(format, vocabulary, stop)
        self._spelled = format.control_tokens if skip_special_tokens else vocabulary.control.keys()

    def finish(self, cut: bool) -> tuple[list[Event], Finish]:
        reason = Finish("length") if cut and not self.done else Finish("stop", self._stop_string)
        self._flush_stops()
        self.done = True
        return self._events, reason

    def _on_text(self, text: str) -> None:
        self._content(text)

    def _on_control(self, name: str) -> None:
        if name in self._spelled:
            self._content(name)
