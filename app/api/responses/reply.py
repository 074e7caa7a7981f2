"""Serializes events as an OpenAI response, streamed or whole."""

import time

from msgspec import Raw
from msgspec.json import decode, encode

from app.api.responses import output
from app.api.responses.output import OutputItem, StreamEvent
from app.api.writer import ReplyWriter, named_event
from app.protocol.conversation import ClientTool, Json, ToolKind
from app.protocol.events import Event, Finish, Kind, Usage
from app.protocol.reply_spec import ReplySpec


class ResponsesWriter(ReplyWriter):
    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        super().__init__(spec, usage)
        self._echo = decode(spec.options.repeated_fields, type=dict[str, Raw])
        self._items: list[OutputItem] = []
        self._open_kind: Kind | None = None  # of the events that continue the last item
        self._delta_templates: list[bytes] = []
        self._sequence = -1
        self._status = "in_progress"

    def open(self) -> bytes:
        if not self.spec.stream:
            return b""
        fields = {"response": self._response()}
        return self._events([("created", fields), ("in_progress", fields)])

    def event(self, choice: int, event: Event) -> bytes:
        data = b""
        if event.kind is not self._open_kind:
            data = self._end_item("completed") + self._start_item(event)
            if event.kind is Kind.CALL:
                return data
        return data + self._delta(self._items[-1].add(event.text))

    def finish(self, choice: int, finish: Finish) -> bytes:
        self._status = "incomplete" if finish.reason == "length" else "completed"
        return self._end_item(self._status)

    def close(self) -> bytes:
        if not self.spec.stream:
            return encode(self._response())
        return self._events([(self._status, {"response": self._response()})])

    def _new_item(self, event: Event) -> OutputItem:
        options = self.spec.options
        if event.kind is Kind.REASONING:
            return output.ReasoningItem(options)
        if event.kind is Kind.TEXT:
            return output.CompactionItem() if options.compaction else output.TextItem()
        tool = options.tools.get(event.text) or ClientTool(ToolKind.FUNCTION, "", event.text)
        if tool.kind is ToolKind.FUNCTION:
            return output.FunctionCallItem(event.call_id, tool.name, tool.namespace)
        if tool.kind is ToolKind.CUSTOM:
            return output.CustomCallItem(event.call_id, tool.name, tool.namespace)
        return output.TypedCallItem(event.call_id, tool.kind)

    def _start_item(self, event: Event) -> bytes:
        item, index = self._new_item(event), len(self._items)
        self._items.append(item)
        self._open_kind = Kind.ARGUMENTS if event.kind is Kind.CALL else event.kind
        if not self.spec.stream:
            return b""
        self._delta_templates = [_template(*e) for e in self._about_last(item.delta_events())]
        added = {"output_index": index, "item": self._item(index, "in_progress")}
        return self._events(
            [("output_item.added", added), *self._about_last(item.opening_events())]
        )

    def _end_item(self, status: str) -> bytes:
        if not self._items:
            return b""
        item, index = self._items[-1], len(self._items) - 1
        data = self._delta(item.flush())
        if not self.spec.stream:
            return b""
        done = ("output_item.done", {"output_index": index, "item": self._item(index, status)})
        return data + self._events([*self._about_last(item.closing_events()), done])

    def _delta(self, text: str) -> bytes:
        data = b""
        for template in self._delta_templates if text else ():
            self._sequence += 1
            data += template % (self._sequence, encode(text))
        return data

    def _about_last(self, events: list[StreamEvent]) -> list[StreamEvent]:
        index = len(self._items) - 1
        address = {"item_id": self._item_id(index), "output_index": index}
        return [(name, address | fields) for name, fields in events]

    def _events(self, events: list[StreamEvent]) -> bytes:
        first, self._sequence = self._sequence + 1, self._sequence + len(events)
        return b"".join(
            named_event(f"response.{name}", sequence_number=number, **fields)
            for number, (name, fields) in enumerate(events, first)
        )

    def _item_id(self, index: int) -> str:
        return f"{self._items[index].id_prefix}_{self.spec.id}_{index}"

    def _item(self, index: int, status: str) -> Json:
        return {"id": self._item_id(index), "status": status} | self._items[index].fields()

    def _response(self) -> Json:
        usage, status, last = self.usage, self._status, len(self._items) - 1
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        sampling = self.spec.sampling
        incomplete = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return {
            "id": f"resp_{self.spec.id}",
            "object": "response",
            "created_at": self.spec.created,
            "model": self.spec.model,
            "status": status,
            "error": None,
            "incomplete_details": incomplete,
            "output": [
                self._item(i, status if i == last else "completed") for i in range(last + 1)
            ],
            "usage": counts,  # so far. OpenAI's schema has no null for it
            "completed_at": int(time.time()) if status == "completed" else None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty or 0,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "top_logprobs": 0,
            "service_tier": "default",
            "store": False,
            "background": False,
            "previous_response_id": None,
            **self._echo,
        }


def _template(name: str, fields: Json) -> bytes:
    """A delta event with gaps for its sequence number and text: one is sent for every token."""
    kind = f"response.{name}".encode()
    event = b'event: %b\ndata: {"type":"%b","sequence_number":%%d,%b,"delta":%%b}\n\n'
    return event % (kind, kind, encode(fields)[1:-1].replace(b"%", b"%%"))
