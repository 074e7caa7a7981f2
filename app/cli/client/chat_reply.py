"""Reading a chat completion, whole or streamed, from any OpenAI-style server."""

import json
from dataclasses import dataclass, field

from app.protocol.conversation import Json


@dataclass
class ReceivedCall:
    id: str
    name: str
    arguments: str = ""


@dataclass
class ChatReply:
    reasoning: str = ""
    content: str = ""
    calls: list[ReceivedCall] = field(default_factory=list)
    finish: str | None = None
    usage: Json = field(default_factory=dict)
    error: str | None = None
    error_code: str = ""  # of an error event
    _by_index: dict[int, ReceivedCall] = field(default_factory=dict, compare=False, repr=False)

    def read_line(self, line: bytes) -> bool:
        """Reads one line of a stream. Returns whether it carried output."""
        payload = line[5:].strip()
        if not line.startswith(b"data:") or payload in (b"", b"[DONE]"):
            return False
        try:
            return self.read(json.loads(payload))
        except (ValueError, AttributeError, TypeError):
            self.error = "an event that is not a chat chunk"
            return False

    def read(self, document: Json) -> bool:
        """Reads a chunk or a whole reply. Returns whether it carried output."""
        if error := document.get("error"):
            self.error = "an error event"
            self.error_code = str(error.get("code", "")) if isinstance(error, dict) else ""
        choice = (document.get("choices") or [{}])[0]
        self.usage = document.get("usage") or choice.get("usage") or self.usage
        self.finish = choice.get("finish_reason") or self.finish
        delta = choice.get("delta") or choice.get("message") or {}
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        self.reasoning += reasoning
        self.content += delta.get("content") or ""
        for fragment in delta.get("tool_calls") or ():
            self._read_fragment(fragment)
        return bool(reasoning or delta.get("content") or delta.get("tool_calls"))

    def _read_fragment(self, fragment: Json) -> None:
        """Some servers give every fragment index 0 and a fresh id, so only a name opens a call."""
        function, index = fragment.get("function") or {}, fragment.get("index") or 0
        if function.get("name"):
            self.calls.append(ReceivedCall(fragment.get("id") or "", function["name"]))
            self._by_index[index] = self.calls[-1]
        if not self.calls:
            self.error = "arguments before any call"
            return
        self._by_index.get(index, self.calls[-1]).arguments += function.get("arguments") or ""

    @property
    def cached_tokens(self) -> int:
        details = self.usage.get("prompt_tokens_details") or {}
        return details.get("cached_tokens") or self.usage.get("cached_tokens") or 0

    def message(self) -> Json:
        message: Json = {
            "role": "assistant",
            "content": self.content,
            "reasoning_content": self.reasoning,
        }
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in self.calls
            ]
        return message
