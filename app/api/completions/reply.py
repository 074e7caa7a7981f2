"""Serializes text as an OpenAI completion, streamed or whole."""

from msgspec.json import encode

from app.api.choices import LOGPROBS_PER_CHUNK, ChoicesWriter, finite_logprob
from app.protocol.conversation import Json
from app.protocol.events import Event, Finish, Logprob, Usage
from app.protocol.reply_spec import ReplySpec


class CompletionsWriter(ChoicesWriter):
    _no_text = {"text": "", "logprobs": None}

    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        super().__init__(spec, usage, "cmpl", "text_completion")
        self._texts: list[list[str]] = [[] for _ in range(spec.n)]
        self._logprobs: list[list[Logprob]] = [[] for _ in range(spec.n)]
        self._offsets = [0] * spec.n

    def open(self) -> bytes:
        """A benchmark takes the first chunk for the first token, so only a comment goes first."""
        return b": admitted\n\n" if self.spec.stream else b""

    def event(self, choice: int, event: Event) -> bytes:
        if not self.spec.stream:
            self._texts[choice].append(event.text)
            return b""
        chunk = b'%b"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'
        return chunk % (self._starts[choice], encode(event.text))

    def logprobs(self, choice: int, entries: list[Logprob]) -> bytes:
        if not self.spec.stream:
            self._logprobs[choice] += entries
            return b""
        starts = range(0, len(entries), LOGPROBS_PER_CHUNK)
        tables = (self._table(choice, entries[i : i + LOGPROBS_PER_CHUNK]) for i in starts)
        return b"".join(self._chunk(choice, {"text": "", "logprobs": table}) for table in tables)

    def finish(self, choice: int, finish: Finish) -> bytes:
        self._finishes[choice] = finish
        return self._chunk(choice, {"text": "", "logprobs": None, **self._ending(choice)})

    def _whole_choice(self, choice: int) -> Json:
        wanted = self.spec.options.logprobs
        logprobs = self._table(choice, self._logprobs[choice]) if wanted else None
        return {"text": "".join(self._texts[choice]), "logprobs": logprobs}

    def _table(self, choice: int, entries: list[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in entry.token)  # characters
        return {
            "tokens": list(map(_spelling, entries)),
            "token_logprobs": [finite_logprob(e) if e.scored else None for e in entries],
            "top_logprobs": [
                {_spelling(other): finite_logprob(other) for other in (*e.top, e)}
                if e.scored
                else None
                for e in entries
            ],
            "text_offset": offsets,
        }


def _spelling(entry: Logprob) -> str:
    """Part of a character is spelled as OpenAI does, which keeps the keys of a table distinct."""
    try:
        return entry.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)
