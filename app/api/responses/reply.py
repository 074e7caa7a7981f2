"""Events as an OpenAI response, streamed or whole."""

import re

from msgspec.json import encode

from app.api.writer import Writer, named_event
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.events import Block, Event, Finish, Kind, Usage, fold
from app.protocol.reply_spec import ReplySpec

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_STREAMS = {
    Kind.REASONING: "response.reasoning_text",
    Kind.TEXT: "response.output_text",
    Kind.CALL: "response.function_call_arguments",
}
_SEQUENCE_NUMBER = re.compile(rb'^data: \{"type":"[\w.]+","sequence_number":(\d+)', re.MULTILINE)


class ResponsesWriter(Writer):
    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        super().__init__(spec, usage)
        self._blocks: list[Block] = []
        self._sequence = -1
        self._status = "in_progress"
        self._delta = b""  # the open block's delta event, as a template

    def open(self) -> bytes:
        if not self.spec.stream:
            return b""
        names = ("response.created", "response.in_progress")
        return b"".join(self._event(name, response=self._response()) for name in names)

    def event(self, choice: int, event: Event) -> bytes:
        opened = fold(self._blocks, event)
        if not self.spec.stream:
            return b""
        index = len(self._blocks) - 1
        data = self._end_item(index - 1) + self._start_item(index) if opened else b""
        if event.kind is Kind.CALL:
            return data
        self._sequence += 1
        return data + self._delta % (self._sequence, encode(event.text))

    def finish(self, choice: int, finish: Finish) -> bytes:
        self._status = "incomplete" if finish.reason == "length" else "completed"
        return self._end_item(len(self._blocks) - 1) if self.spec.stream else b""

    def close(self) -> bytes:
        if not self.spec.stream:
            return encode(self._response())
        return self._event(f"response.{self._status}", response=self._response())

    @classmethod
    def error_event(cls, error: ApiError, last_sent: bytes) -> bytes:
        numbers = _SEQUENCE_NUMBER.findall(last_sent)
        details = cls.error_body(error)["error"]
        return named_event(
            "error",
            sequence_number=int(numbers[-1]) + 1 if numbers else 0,
            code=details["type"],
            message=error.message,
            param=error.param,
            error=details,  # the SDK raises only where this key is present
        )

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return named_event(name, sequence_number=self._sequence, **fields)

    def _id(self, index: int) -> str:
        return f"{_ID_PREFIXES[self._blocks[index].kind]}_{self.spec.id}_{index}"

    def _place(self, index: int) -> Json:
        place = {"item_id": self._id(index), "output_index": index}
        return place if self._blocks[index].kind is Kind.CALL else place | {"content_index": 0}

    def _start_item(self, index: int) -> bytes:
        kind, place = self._blocks[index].kind, self._place(index)
        name = f"{_STREAMS[kind]}.delta".encode()
        fields = encode(place | {"logprobs": []} if kind is Kind.TEXT else place)[1:-1]
        self._delta = (
            b'event: %b\ndata: {"type":"%b","sequence_number":%%d,%b,"delta":%%b}\n\n'
        ) % (name, name, fields)
        item = self._item(index, empty=True)
        data = self._event("response.output_item.added", output_index=index, item=item)
        if kind is not Kind.CALL:
            data += self._event("response.content_part.added", **place, part=_part(kind, ""))
        return data

    def _end_item(self, index: int) -> bytes:
        if index < 0:
            return b""
        block, place = self._blocks[index], self._place(index)
        name, text = f"{_STREAMS[block.kind]}.done", block.text
        if block.kind is Kind.CALL:
            data = self._event(name, **place, name=block.name, arguments=text)
        else:
            logprobs: Json = {"logprobs": []} if block.kind is Kind.TEXT else {}
            data = self._event(name, **place, text=text, **logprobs)
            data += self._event("response.content_part.done", **place, part=_part(block.kind, text))
        item = self._item(index)
        return data + self._event("response.output_item.done", output_index=index, item=item)

    def _item(self, index: int, empty: bool = False) -> Json:
        block = self._blocks[index]
        status = self._status if index == len(self._blocks) - 1 else "completed"
        item = {"id": self._id(index), "status": status}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        content = [] if empty else [_part(block.kind, block.text)]
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _response(self) -> Json:
        usage, status = self.usage, self._status
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        return {
            "id": f"resp_{self.spec.id}",
            "object": "response",
            "created_at": self.spec.created,
            "model": self.spec.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(index) for index in range(len(self._blocks))],
            "usage": None if status == "in_progress" else counts,
            "store": False,
            **self.spec.options,
        }


def _part(kind: Kind, text: str) -> Json:
    if kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
