"""Assembling tool calls from the pieces that the parser finds."""

import json
import re
from collections.abc import Callable, Iterable
from hashlib import blake2b
from json.encoder import encode_basestring

from app.kimi.output.toolset import Toolset
from app.protocol.events import Kind
from app.schema.coerce import Coercer, load_json

Emit = Callable[..., None]
_NATIVE_ID = re.compile(r"(functions\.)?(.+):([0-9]+)", re.DOTALL)


class CallIds:
    """Ids that the conversation does not hold yet: clients drop a call whose id they know."""

    def __init__(self, history: Iterable[str], seed: str, opaque: bool) -> None:
        self._taken, self._seed, self._opaque = set(history), seed, opaque

    def new(self, name: str, written: str | None) -> str:
        number = len(self._taken)
        if self._opaque:
            suffix = blake2b(f"{self._seed}:{number}".encode(), digest_size=12).hexdigest()
            call_id = f"call_{suffix}"
        else:
            call_id = written or f"functions.{name}:{number}"
            while call_id in self._taken:
                call_id, number = f"functions.{name}:{number}", number + 1
        self._taken.add(call_id)
        return call_id


class Call:
    """One call. It streams as soon as its tool is known."""

    def __init__(self, tools: Toolset, ids: CallIds, emit: Emit) -> None:
        self._tools, self._ids, self._emit = tools, ids, emit
        self.name = ""
        self.recovery = ""  # the slip that had to be mended, if any
        self._coercer: Coercer | None = None
        self._sent: list[str] = []
        self._unnamed: list[str] = []  # arguments that wait for their tool to be worked out
        self._members = 0
        self._value: list[str] | None = None  # a typed value that is not streaming yet
        self._in_string = False

    def open_by_id(self, written: str) -> None:
        match = _NATIVE_ID.fullmatch(written)
        if match and match[1]:
            return self.open(match[2], written)
        self.recovery = "foreign_id"
        self.name = match[2] if match else written.removeprefix("functions.")
        name = self.name if self.name in self._tools else self._tools.named_in(written)
        if name or written.startswith("functions."):
            self.open(name or self.name)
        return None

    def open(self, name: str, written_id: str | None = None) -> None:
        self.name = name
        self._coercer = Coercer(self._tools.shape(name))
        self._emit(Kind.CALL, name, self._ids.new(name, written_id))

    def write_json(self, text: str) -> None:
        if self._coercer is None:
            self._unnamed.append(text)
        elif text := self._coercer.feed(text):
            self._sent.append(text)
            self._emit(Kind.ARGUMENTS, text)

    def open_value(self, key: str, kind: str) -> None:
        """Typed arguments become one JSON object, in the order of their elements."""
        self._in_string = kind == "string"
        self._value = None if self._in_string else []
        opening = ", " if self._members else "{"
        self.write_json(opening + encode_basestring(key) + (': "' if self._in_string else ": "))
        self._members += 1

    def write_value(self, text: str) -> None:
        if self._in_string:
            self.write_json(encode_basestring(text)[1:-1])
        elif self._value is None:
            self.write_json(text)
        elif not self._value and text.lstrip()[:1] in ("[", "{"):
            self._value = None
            self.write_json(text.lstrip())
        elif text := text if self._value else text.lstrip():
            self._value.append(text)

    def close_value(self, cut: bool) -> None:
        if self._value is not None:
            text = "".join(self._value)
            try:
                if not cut:
                    load_json(text)
            except ValueError:
                self.recovery = "mistyped_value"
                text = json.dumps(text, ensure_ascii=False)
            self.write_json(text.strip())
        elif self._in_string and not cut:
            self.write_json('"')

    def close(self, cut: bool) -> tuple[str, str]:
        """Ends the call, and returns its outcome and the reason for it."""
        if self._members and not cut:
            self.write_json("}")
        if self._coercer is None:
            arguments = "".join(self._unnamed)
            self.recovery = "nameless_id"
            self.open(self._tools.fitting(arguments) or self.name or "unknown")
            self.write_json(arguments)
        assert self._coercer is not None
        if rest := self._coercer.close(cut):
            self._sent.append(rest)
            self._emit(Kind.ARGUMENTS, rest)
        if cut:
            return "truncated", ""
        if self.name not in self._tools:
            return "invalid", "undeclared_tool"
        try:
            if not self._tools.accepts(self.name, load_json("".join(self._sent))):
                return "invalid", "schema"
        except ValueError:
            return "invalid", "json"
        if self.recovery:
            return "recovered", self.recovery
        return ("coerced" if self._coercer.changed else "clean"), ""
