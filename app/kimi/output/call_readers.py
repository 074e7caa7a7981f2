"""The two syntaxes of a tool call. Each reader turns its syntax into a name and JSON arguments."""

import json
import re
from abc import ABC, abstractmethod
from enum import Enum, auto
from json.encoder import encode_basestring

from app.kimi.formats import CALL_STATES, State
from app.kimi.output.calls import Call, Reason
from app.schema.coerce import load_json

_NATIVE_ID = re.compile(r"(functions\.)?(.+):([0-9]+)", re.DOTALL)


class CallReader(ABC):
    def __init__(self, call: Call) -> None:
        self.call = call
        self.stray_text: list[str] = []  # it would split the arguments, so it is sent after them
        self.abandoned = False  # too little was written to make a call

    @abstractmethod
    def enter(self, state: State, attributes: dict[str, str]) -> None:
        """A marker has led to `state`, inside this call."""

    @abstractmethod
    def write(self, text: str) -> None:
        """Text in a state that only this syntax has: an id or a value."""

    @abstractmethod
    def leave(self, state: State, target: State, cut: bool) -> None:
        """`state` ends. The call ends too, unless `target` is inside it."""


class IdCallReader(CallReader):
    """The K2 line: an id such as `functions.NAME:N`, then the arguments as one JSON text."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._id: list[str] = []

    def enter(self, state: State, attributes: dict[str, str]) -> None:
        """K2's markers have no attributes."""

    def write(self, text: str) -> None:
        self._id.append(text)

    def leave(self, state: State, target: State, cut: bool) -> None:
        if state is not State.CALL_ID:
            return
        call_id, brace, arguments = "".join(self._id), "", ""
        if target is not State.JSON:  # with no marker before them, the arguments are in the id
            call_id, brace, arguments = call_id.partition("{")
            if not brace and (cut or not call_id.strip()):
                self.abandoned = True
                return
        self._open(call_id.strip())
        self.call.write_json(brace + arguments)

    def _open(self, written: str) -> None:
        call, match = self.call, _NATIVE_ID.fullmatch(written)
        if match and match[1]:
            call.open(match[2], written)
            return
        call.repair = Reason.FOREIGN_ID
        call.name = match[2] if match else written.removeprefix("functions.")
        name = call.name if call.name in call.tools else call.tools.named_in(written)
        if name or written.startswith("functions."):
            call.open(name or call.name)


class _Value(Enum):
    STRING = auto()  # raw text, which is escaped and streamed
    CONTAINER = auto()  # a JSON array or object, which is streamed
    HELD = auto()  # anything else, which is checked when it ends


class ElementCallReader(CallReader):
    """K3: the tool's name as an attribute, then one typed element for each argument."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._members = 0
        self._value = _Value.HELD
        self._held: list[str] = []

    def enter(self, state: State, attributes: dict[str, str]) -> None:
        if state is not State.VALUE:
            return
        is_string = attributes.get("type", "string") == "string"
        self._value, self._held = _Value.STRING if is_string else _Value.HELD, []
        key = encode_basestring(attributes.get("key", ""))
        self.call.write_json(
            (", " if self._members else "{") + key + (': "' if is_string else ": ")
        )
        self._members += 1

    def write(self, text: str) -> None:
        if self._value is _Value.STRING:
            self.call.write_json(encode_basestring(text)[1:-1])
        elif self._value is _Value.CONTAINER:
            self.call.write_json(text)
        elif self._held:
            self._held.append(text)
        elif (text := text.lstrip()).startswith(("[", "{")):
            self._value = _Value.CONTAINER
            self.call.write_json(text)
        elif text:
            self._held.append(text)

    def leave(self, state: State, target: State, cut: bool) -> None:
        if state is State.VALUE and self._value is _Value.HELD:
            self._write_held(cut)
        elif state is State.VALUE and self._value is _Value.STRING and not cut:
            self.call.write_json('"')
        if target not in CALL_STATES and self._members and not cut:
            self.call.write_json("}")

    def _write_held(self, cut: bool) -> None:
        text = "".join(self._held)
        try:
            if not cut:
                load_json(text)
        except ValueError:
            self.call.repair = Reason.MISTYPED_VALUE
            text = json.dumps(text, ensure_ascii=False)
        self.call.write_json(text.strip())
