"""A tool call as it is sent to the client: its id, its coerced arguments and its outcome."""

from collections.abc import Iterable
from enum import StrEnum, auto
from hashlib import blake2b
from typing import NamedTuple, Protocol

from app.kimi.output.toolset import Toolset
from app.protocol.events import Kind
from app.schema.coerce import Coercer, load_json


class Outcome(StrEnum):
    CLEAN = auto()
    COERCED = auto()  # an argument was converted to the schema's type
    RECOVERED = auto()  # the call's syntax was wrong, and was repaired
    INVALID = auto()  # passed on as it is, so that the client's error lets the model recover
    TRUNCATED = auto()


class Reason(StrEnum):
    """Why a call was recovered or invalid."""

    NONE = ""
    FOREIGN_ID = auto()
    NAMELESS_ID = auto()
    MISSING_MARKER = auto()
    MISTYPED_VALUE = auto()
    UNDECLARED_TOOL = auto()
    SCHEMA = auto()
    JSON = auto()


class CallResult(NamedTuple):
    outcome: Outcome
    reason: Reason = Reason.NONE


class Emit(Protocol):
    def __call__(self, kind: Kind, text: str, call_id: str = "") -> None: ...


class CallIds:
    """Makes ids that the conversation does not hold yet: clients drop a call whose id they know."""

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
        self.tools, self._ids, self._emit = tools, ids, emit
        self.name = ""
        self.repair = Reason.NONE
        self._coercer: Coercer | None = None
        self._sent: list[str] = []
        self._waiting: list[str] = []  # arguments that came before their tool was known

    def open(self, name: str, written_id: str | None = None) -> Coercer:
        self.name = name
        self._coercer = Coercer(self.tools.shape(name))
        self._emit(Kind.CALL, name, self._ids.new(name, written_id))
        return self._coercer

    def write_json(self, text: str) -> None:
        if self._coercer is None:
            self._waiting.append(text)
        elif text := self._coercer.feed(text):
            self._sent.append(text)
            self._emit(Kind.ARGUMENTS, text)

    def close(self, cut: bool) -> CallResult:
        coercer = self._coercer
        if coercer is None:
            arguments, self.repair = "".join(self._waiting), Reason.NAMELESS_ID
            coercer = self.open(self.tools.fitting(arguments) or self.name or "unknown")
            self.write_json(arguments)
        if rest := coercer.close(cut):
            self._sent.append(rest)
            self._emit(Kind.ARGUMENTS, rest)
        if cut:
            return CallResult(Outcome.TRUNCATED)
        if self.name not in self.tools:
            return CallResult(Outcome.INVALID, Reason.UNDECLARED_TOOL)
        try:
            if not self.tools.accepts(self.name, load_json("".join(self._sent))):
                return CallResult(Outcome.INVALID, Reason.SCHEMA)
        except ValueError:
            return CallResult(Outcome.INVALID, Reason.JSON)
        if self.repair:
            return CallResult(Outcome.RECOVERED, self.repair)
        return CallResult(Outcome.COERCED if coercer.changed else Outcome.CLEAN)
