"""The output items of a response. Each knows its own JSON and the events that stream it."""

from abc import ABC, abstractmethod

from app.api.free_text import FreeText
from app.api.json_object import readable_object
from app.api.responses.items import CALL_ITEMS, REQUIRED_FIELDS
from app.api.responses.reasoning import pack_reasoning
from app.protocol.conversation import Json, ReplyOptions, ToolKind

StreamEvent = tuple[str, Json]  # its type without `response.`, and its own fields
_REASONING_STEMS = {"openai": "reasoning_text", "open_responses": "reasoning"}


class OutputItem(ABC):
    id_prefix: str

    def __init__(self) -> None:
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, text: str) -> str:
        """Takes what the model wrote, and returns the delta to stream."""
        self.pieces.append(text)
        return text

    def flush(self) -> str:
        """The last delta, when the item ends."""
        return ""

    def opening_events(self) -> list[StreamEvent]:
        return []

    def delta_events(self) -> list[StreamEvent]:
        """The events that each carry every delta."""
        return []

    def closing_events(self) -> list[StreamEvent]:
        return []

    @abstractmethod
    def fields(self) -> Json:
        """The item so far, without its id and status."""


class TextItem(OutputItem):
    id_prefix = "msg"

    def opening_events(self) -> list[StreamEvent]:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def delta_events(self) -> list[StreamEvent]:
        return [("output_text.delta", {"content_index": 0, "logprobs": []})]

    def closing_events(self) -> list[StreamEvent]:
        return [
            ("output_text.done", {"content_index": 0, "text": self.text, "logprobs": []}),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]

    def fields(self) -> Json:
        content = [self._part()] if self.pieces else []
        return {"type": "message", "role": "assistant", "content": content}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}


class ReasoningItem(OutputItem):
    """Clients keep different forms of the reasoning, so each form that is asked for has it all."""

    id_prefix = "rs"

    def __init__(self, options: ReplyOptions) -> None:
        super().__init__()
        self._encrypted = options.encrypted_reasoning
        stem = _REASONING_STEMS[options.reasoning_events]
        # For each form: the item's field, its part's type, and the stems of its events' types.
        self._forms = [("content", "reasoning_text", "content_part", stem)]
        if options.reasoning_summary:
            stems = ("reasoning_summary_part", "reasoning_summary_text")
            self._forms.append(("summary", "summary_text", *stems))

    def opening_events(self) -> list[StreamEvent]:
        return [
            (f"{part_stem}.added", {f"{field}_index": 0, "part": {"type": kind, "text": ""}})
            for field, kind, part_stem, _ in self._forms
        ]

    def delta_events(self) -> list[StreamEvent]:
        return [(f"{stem}.delta", {f"{field}_index": 0}) for field, _, _, stem in self._forms]

    def closing_events(self) -> list[StreamEvent]:
        events: list[StreamEvent] = []
        for field, kind, part_stem, text_stem in self._forms:
            index, text = {f"{field}_index": 0}, self.text
            events.append((f"{text_stem}.done", index | {"text": text}))
            events.append((f"{part_stem}.done", index | {"part": {"type": kind, "text": text}}))
        return events

    def fields(self) -> Json:
        item: Json = {"type": "reasoning", "summary": [], "content": []}
        if text := self.text:
            item |= {field: [{"type": kind, "text": text}] for field, kind, _, _ in self._forms}
            if self._encrypted:
                item["encrypted_content"] = pack_reasoning(text)
        return item


class CompactionItem(OutputItem):
    """The model's summary, in the form that the client sends back in place of the history."""

    id_prefix = "cmp"

    def fields(self) -> Json:
        return {"type": "compaction", "encrypted_content": pack_reasoning(self.text)}


class FunctionCallItem(OutputItem):
    id_prefix = "fc"
    _kind = ToolKind.FUNCTION
    _event_stem = "function_call_arguments"

    def __init__(self, call_id: str, name: str, namespace: str) -> None:
        super().__init__()
        self._name = {"name": name} | ({"namespace": namespace} if namespace else {})
        self._call_id = call_id

    def delta_events(self) -> list[StreamEvent]:
        return [(f"{self._event_stem}.delta", {})]

    def closing_events(self) -> list[StreamEvent]:
        return [(f"{self._event_stem}.done", self._name | {CALL_ITEMS[self._kind][1]: self.text})]

    def fields(self) -> Json:
        item_type, field = CALL_ITEMS[self._kind]
        return {"type": item_type, "call_id": self._call_id, **self._name, field: self.text}


class CustomCallItem(FunctionCallItem):
    id_prefix = "ctc"
    _kind = ToolKind.CUSTOM
    _event_stem = "custom_tool_call_input"

    def __init__(self, call_id: str, name: str, namespace: str) -> None:
        super().__init__(call_id, name, namespace)
        self._decoder = FreeText()

    def add(self, text: str) -> str:
        return super().add(self._decoder.feed(text))

    def flush(self) -> str:
        return super().add(self._decoder.close())


class TypedCallItem(OutputItem):
    """A call to one of OpenAI's client-run tools. Its arguments are an object, and come whole."""

    id_prefix = "call"

    def __init__(self, call_id: str, kind: ToolKind) -> None:
        super().__init__()
        self._call_id, self._kind = call_id, kind

    def fields(self) -> Json:
        item_type, field = CALL_ITEMS[self._kind]
        item: Json = {"type": item_type, "call_id": self._call_id}
        arguments = readable_object(self.text)
        if self._kind is ToolKind.TOOL_SEARCH:
            item["execution"] = "client"
        return item | {field: REQUIRED_FIELDS.get(self._kind, {}) | arguments}
