"""Serializes events as an Anthropic message, streamed or whole."""

from msgspec.json import encode

from app.api.json_object import readable_object
from app.api.writer import ReplyWriter, named_event, retry_hint
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.events import Block, Event, Finish, Kind, Usage, fold
from app.protocol.reply_spec import ReplySpec

_SIGNATURE = "unsigned"  # clients expect one, and drop thinking that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":'
_DELTAS = {
    Kind.REASONING: _DELTA + b'{"type":"thinking_delta","thinking":%b}}\n\n',
    Kind.TEXT: _DELTA + b'{"type":"text_delta","text":%b}}\n\n',
    Kind.ARGUMENTS: _DELTA + b'{"type":"input_json_delta","partial_json":%b}}\n\n',
}


class AnthropicWriter(ReplyWriter):
    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        super().__init__(spec, usage)
        self._blocks: list[Block] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def open(self) -> bytes:
        return named_event("message_start", message=self._message()) if self.spec.stream else b""

    def event(self, choice: int, event: Event) -> bytes:
        opened = fold(self._blocks, event)
        if not self.spec.stream:
            return b""
        index, data = len(self._blocks) - 1, b""
        if opened:
            empty = _content(Block(event.kind, [], event.text, event.call_id))
            data = self._end_block(index - 1)
            data += named_event("content_block_start", index=index, content_block=empty)
        if event.kind is Kind.CALL:
            return data
        return data + _DELTAS[event.kind] % (index, encode(event.text))

    def finish(self, choice: int, finish: Finish) -> bytes:
        self._stop = {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}
        if finish.reason == "stop" and finish.stop_string:
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
        return self._end_block(len(self._blocks) - 1) if self.spec.stream else b""

    def close(self) -> bytes:
        if not self.spec.stream:
            return encode(self._message())
        delta = named_event("message_delta", delta=self._stop, usage=self._usage())
        return delta + named_event("message_stop")

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {
            "type": "error",
            "error": {"type": kind, "message": error.message} | retry_hint(error),
        }

    def _end_block(self, index: int) -> bytes:
        if index < 0:
            return b""
        data = b""
        if self._blocks[index].kind is Kind.REASONING:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            data = named_event("content_block_delta", index=index, delta=delta)
        return data + named_event("content_block_stop", index=index)

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.spec.id}",
            "type": "message",
            "role": "assistant",
            "model": self.spec.model,
            "content": [_content(block) for block in self._blocks],
            **self._stop,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion,
        }


def _content(block: Block) -> Json:
    text = block.text
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": text}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": readable_object(text),
    }
