"""Serializes events as an OpenAI chat completion, streamed or whole."""

from msgspec.json import encode

from app.api.choices import LOGPROBS_PER_CHUNK, ChoicesWriter, finite_logprob
from app.api.free_text import FreeText, free_text
from app.protocol.conversation import Json, ToolKind
from app.protocol.events import Block, Event, Finish, Kind, Logprob, Usage, fold
from app.protocol.reply_spec import ReplySpec


class ChatWriter(ChoicesWriter):
    _no_text = {"delta": {}}

    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        object_type = "chat.completion.chunk" if spec.stream else "chat.completion"
        super().__init__(spec, usage, "chatcmpl", object_type)
        self._custom_tools = {
            name for name, tool in spec.options.tools.items() if tool.kind is ToolKind.CUSTOM
        }
        self._call_counts = [0] * spec.n
        self._inputs: dict[int, FreeText] = {}  # of the choices that are in a custom tool's call
        self._blocks: list[list[Block]] = [[] for _ in range(spec.n)]
        self._logprobs: list[list[Json]] = [[] for _ in range(spec.n)]

    def open(self) -> bytes:
        first = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self._chunk(choice, first) for choice in range(self.spec.n))

    def event(self, choice: int, event: Event) -> bytes:
        if not self.spec.stream:
            fold(self._blocks[choice], event)
            return b""
        kind, text = event.kind, encode(event.text)
        if kind is Kind.REASONING:
            delta = b'{"reasoning_content":%b}' % text
        elif kind is Kind.TEXT:
            delta = b'{"content":%b}' % text
        elif kind is Kind.CALL:
            return self._end_input(choice) + self._start_call(choice, event)
        elif choice in self._inputs:
            return self._input_chunk(choice, self._inputs[choice].feed(event.text))
        else:
            index = self._call_counts[choice] - 1
            delta = b'{"tool_calls":[{"index":%d,"function":{"arguments":%b}}]}' % (index, text)
        return b'%b"delta":%b,"finish_reason":null}]}\n\n' % (self._starts[choice], delta)

    def logprobs(self, choice: int, entries: list[Logprob]) -> bytes:
        rows = [_logprob(e) | {"top_logprobs": list(map(_logprob, e.top))} for e in entries]
        if not self.spec.stream:
            self._logprobs[choice] += rows
            return b""
        groups = (rows[i : i + LOGPROBS_PER_CHUNK] for i in range(0, len(rows), LOGPROBS_PER_CHUNK))
        return b"".join(
            self._chunk(choice, {"delta": {}, "logprobs": {"content": g, "refusal": None}})
            for g in groups
        )

    def finish(self, choice: int, finish: Finish) -> bytes:
        self._finishes[choice] = finish
        fields: Json = {"delta": {}, **self._ending(choice)}
        if len(self._finishes) == self.spec.n and not self.spec.options.include_usage:
            fields["usage"] = self._usage()  # Moonshot's clients read it here, without asking
        return self._end_input(choice) + self._chunk(choice, fields)

    def _start_call(self, choice: int, event: Event) -> bytes:
        call = {"index": self._call_counts[choice]} | self._call(event.call_id, event.text, "")
        self._call_counts[choice] += 1
        if event.text in self._custom_tools:
            self._inputs[choice] = FreeText()
        return self._chunk(choice, {"delta": {"tool_calls": [call]}})

    def _input_chunk(self, choice: int, text: str) -> bytes:
        fragment = {"index": self._call_counts[choice] - 1, "custom": {"input": text}}
        return self._chunk(choice, {"delta": {"tool_calls": [fragment]}}) if text else b""

    def _end_input(self, choice: int) -> bytes:
        decoder = self._inputs.pop(choice, None)
        return self._input_chunk(choice, decoder.close()) if decoder else b""

    def _call(self, call_id: str, name: str, arguments: str) -> Json:
        if name in self._custom_tools:
            custom = {"name": name, "input": free_text(arguments)}
            return {"id": call_id, "type": "custom", "custom": custom}
        function = {"name": name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _whole_choice(self, choice: int) -> Json:
        blocks = self._blocks[choice]
        text = {kind: "".join(b.text for b in blocks if b.kind is kind) for kind in Kind}
        calls = [self._call(b.call_id, b.name, b.text) for b in blocks if b.kind is Kind.CALL]
        message: Json = {"role": "assistant", "content": text[Kind.TEXT], "refusal": None}
        if text[Kind.REASONING]:
            message["reasoning_content"] = text[Kind.REASONING]
        if calls:
            message["tool_calls"] = calls
        logprobs = {"content": self._logprobs[choice], "refusal": None}
        return {"message": message, "logprobs": logprobs if self.spec.options.logprobs else None}


def _logprob(entry: Logprob) -> Json:
    return {
        "token": entry.token.decode(errors="replace"),
        "logprob": finite_logprob(entry),
        "bytes": list(entry.token),
    }
