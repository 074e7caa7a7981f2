"""Each output format, described once. The parser and the grammar both run on these tables.

A format is a state machine. Ordinary tokens are the body of the current state; a marker moves to
another state. `regular` edges are what a well-behaved model writes, and all that the grammar
allows. `tolerated` edges are mistakes that the parser follows too. Other markers are dropped.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from app.protocol.events import State as State

Edges = dict[State, dict[str, State]]
CALL_STATES = frozenset({State.CALL_ID, State.CALL, State.JSON, State.VALUE})


@dataclass(frozen=True, eq=False)
class Format:
    regular: Edges
    tolerated: Edges
    stop_tokens: tuple[str, ...]  # the first is the usual end of a turn
    may_stop: frozenset[State]  # where the grammar lets a turn end
    # A marker is one control token, or, in a format with tags, BRACKET + NAME: the control token
    # BRACKET, then NAME and any attributes as ordinary tokens, then the control token `tag_end`.
    brackets: tuple[str, ...] = ()
    tag_end: str = ""
    answer_ends: tuple[str, ...] = ()  # markers which show that the text before them is the answer

    @cached_property
    def edges(self) -> Edges:
        return {s: self.tolerated.get(s, {}) | self.regular.get(s, {}) for s in State}

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """The control tokens that its markers are made of."""
        markers = (marker for edges in self.edges.values() for marker in edges)
        return frozenset(filter(None, [self.tag_end, *(self.split(m)[0] for m in markers)]))

    def marker(self, source: State, target: State) -> str:
        """The regular way from one state to another."""
        return next(m for m, state in self.regular[source].items() if state is target)

    def split(self, marker: str) -> tuple[str, str]:
        """A marker's control token and tag name."""
        for bracket in self.brackets:
            if marker.startswith(bracket):
                return bracket, marker.removeprefix(bracket)
        return marker, ""


def _each(states: Iterable[State], edges: dict[str, State]) -> Edges:
    return dict.fromkeys(states, edges)


THINK, THINK_END = "<think>", "</think>"
SECTION, SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"
ARGUMENTS = "<|tool_call_argument_begin|>"

K2 = Format(
    regular={
        State.MESSAGE: {THINK: State.REASONING, SECTION: State.TOOLS},
        State.REASONING: {THINK_END: State.CONTENT, SECTION: State.TOOLS},
        State.CONTENT: {SECTION: State.TOOLS},
        State.TOOLS: {CALL: State.CALL_ID, SECTION_END: State.CONTENT},
        State.CALL_ID: {ARGUMENTS: State.JSON},
        State.JSON: {CALL_END: State.TOOLS},
    },
    tolerated=_each([State.MESSAGE, State.REASONING, State.CONTENT], {CALL: State.CALL_ID})
    | _each(
        [State.CALL_ID, State.JSON],
        {
            CALL: State.CALL_ID,
            CALL_END: State.TOOLS,
            SECTION: State.TOOLS,
            SECTION_END: State.CONTENT,
        },
    ),
    stop_tokens=("<|im_end|>", "[EOS]"),
    may_stop=frozenset({State.MESSAGE, State.REASONING, State.CONTENT}),
)

OPEN, CLOSE, SEP = "<|open|>", "<|close|>", "<|sep|>"
_K3_ANYWHERE = {
    OPEN + "response": State.CONTENT,
    OPEN + "tools": State.TOOLS,
    OPEN + "call": State.CALL,
    CLOSE + "message": State.ENDED,
}
_K3_IN_TOOLS = _K3_ANYWHERE | {CLOSE + "call": State.TOOLS, CLOSE + "tools": State.MESSAGE}

K3 = Format(
    regular={
        State.MESSAGE: {
            OPEN + "response": State.CONTENT,
            OPEN + "tools": State.TOOLS,
            CLOSE + "message": State.ENDED,
        },
        State.REASONING: {CLOSE + "think": State.MESSAGE, OPEN + "tools": State.TOOLS},
        State.CONTENT: {
            CLOSE + "response": State.MESSAGE,
            OPEN + "tools": State.TOOLS,
            CLOSE + "message": State.ENDED,
        },
        State.TOOLS: {OPEN + "call": State.CALL, CLOSE + "tools": State.MESSAGE},
        State.CALL: {OPEN + "argument": State.VALUE, CLOSE + "call": State.TOOLS},
        State.VALUE: {CLOSE + "argument": State.CALL},
    },
    tolerated={
        State.MESSAGE: _K3_ANYWHERE | {OPEN + "think": State.REASONING},
        State.REASONING: _K3_ANYWHERE | {CLOSE + "response": State.MESSAGE},
        State.CONTENT: _K3_ANYWHERE,
        State.ENDED: _K3_ANYWHERE,
        State.TOOLS: _K3_IN_TOOLS,
        State.CALL: _K3_IN_TOOLS | {OPEN + "json": State.JSON},
        State.VALUE: _K3_IN_TOOLS | {OPEN + "argument": State.VALUE},
        State.JSON: _K3_IN_TOOLS | {CLOSE + "json": State.CALL},
    },
    stop_tokens=("<|end_of_msg|>", "[EOS]"),
    may_stop=frozenset({State.ENDED}),
    brackets=(OPEN, CLOSE),
    tag_end=SEP,
    answer_ends=(CLOSE + "response", CLOSE + "message"),
)


def escape_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape_attribute(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")
