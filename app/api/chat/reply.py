"""Events as an OpenAI chat completion, streamed or whole."""

import math

from msgspec.json import encode

from app.api.writer import Writer
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.events import Block, Event, Finish, Kind, Logprob, Usage, fold
from app.protocol.reply_spec import ReplySpec

_LOGPROBS_A_CHUNK = 16  # keeps an SSE line short


class ChatWriter(Writer):
    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        super().__init__(spec, usage)
        self._head = {
            "id": f"chatcmpl-{spec.id}",
            "object": "chat.completion.chunk" if spec.stream else "chat.completion",
            "created": spec.created,
            "model": spec.model,
        }
        start = b"data: " + encode(self._head)[:-1]
        self._starts = [b'%b,"choices":[{"index":%d,"delta":' % (start, i) for i in range(spec.n)]
        self._calls = [0] * spec.n
        self._blocks: list[list[Block]] = [[] for _ in range(spec.n)]
        self._logprobs: list[list[Json]] = [[] for _ in range(spec.n)]
        self._finishes: dict[int, Finish] = {}

    def open(self) -> bytes:
        first = {"role": "assistant", "content": ""}
        return b"".join(self._chunk(choice, first) for choice in range(self.spec.n))

    def event(self, choice: int, event: Event) -> bytes:
        if not self.spec.stream:
            fold(self._blocks[choice], event)
            return b""
        # The three deltas that every token passes through are written without a dictionary.
        kind, text = event.kind, encode(event.text)
        if kind is Kind.REASONING:
            delta = b'{"reasoning_content":%b}' % text
        elif kind is Kind.TEXT:
            delta = b'{"content":%b}' % text
        elif kind is Kind.ARGUMENTS:
            index = self._calls[choice] - 1
            delta = b'{"tool_calls":[{"index":%d,"function":{"arguments":%b}}]}' % (index, text)
        else:
            call = {"index": self._calls[choice]} | _call(event.call_id, event.text, "")
            delta = encode({"tool_calls": [call]})
            self._calls[choice] += 1
        return b'%b%b,"finish_reason":null}]}\n\n' % (self._starts[choice], delta)

    def logprobs(self, choice: int, entries: list[Logprob]) -> bytes:
        worded = [_logprob(e) | {"top_logprobs": list(map(_logprob, e.top))} for e in entries]
        if not self.spec.stream:
            self._logprobs[choice] += worded
            return b""
        return b"".join(
            self._chunk(choice, {}, logprobs={"content": worded[i : i + _LOGPROBS_A_CHUNK]})
            for i in range(0, len(worded), _LOGPROBS_A_CHUNK)
        )

    def finish(self, choice: int, finish: Finish) -> bytes:
        self._finishes[choice] = finish
        if len(self._finishes) < self.spec.n or self.spec.options["include_usage"]:
            return self._chunk(choice, {}, finish_reason=finish.reason)
        # Moonshot's clients read usage from the finishing choice, whether they asked or not.
        return self._chunk(choice, {}, finish_reason=finish.reason, usage=self._usage())

    def close(self) -> bytes:
        if not self.spec.stream:
            choices = [self._choice(choice) for choice in range(self.spec.n)]
            return encode(self._head | {"choices": choices, "usage": self._usage()})
        done = b"data: [DONE]\n\n"
        if not self.spec.options["include_usage"]:
            return done
        return _data(self._head | {"choices": [], "usage": self._usage()}) + done

    @classmethod
    def error_event(cls, error: ApiError, last_sent: bytes) -> bytes:
        return _data(cls.error_body(error))

    def _chunk(self, choice: int, delta: Json, **fields: object) -> bytes:
        if not self.spec.stream:
            return b""
        entry = {"index": choice, "delta": delta, "finish_reason": None, **fields}
        usage = {"usage": fields["usage"]} if "usage" in fields else {}
        return _data(self._head | {"choices": [entry]} | usage)

    def _choice(self, choice: int) -> Json:
        blocks = self._blocks[choice]
        text = {kind: "".join(b.text for b in blocks if b.kind is kind) for kind in Kind}
        calls = [_call(b.call_id, b.name, b.text) for b in blocks if b.kind is Kind.CALL]
        message: Json = {"role": "assistant", "content": text[Kind.TEXT]}
        if text[Kind.REASONING]:
            message["reasoning_content"] = text[Kind.REASONING]
        if calls:
            message["tool_calls"] = calls
        return {
            "index": choice,
            "message": message,
            "logprobs": {"content": self._logprobs[choice]}
            if self.spec.options["logprobs"]
            else None,
            "finish_reason": self._finishes[choice].reason,
        }

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "cached_tokens": usage.cached,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def _data(document: object) -> bytes:
    return b"data: %b\n\n" % encode(document)


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprob(entry: Logprob) -> Json:
    return {
        "token": entry.token.decode(errors="replace"),
        "logprob": entry.value if math.isfinite(entry.value) else -9999.0,
        "bytes": list(entry.token),
    }
