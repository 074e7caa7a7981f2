"""Chat requests that have the sizes of a trace's turns.

The history is filler, whatever the model wrote, so every server gets the same prompts. It is kept
as serialized JSON and only appended to or truncated: a turn costs the load generator one copy.
"""

import copy
import json
from dataclasses import dataclass
from functools import cache
from random import Random

from app.protocol.conversation import Json
from app.sizing.traces import TraceTurn
from app.standin.replay.directive import directive

CALLED_TOOL = "run_tests"  # it has no required parameter, so the replay worker can call it
MIN_TOOLS = 8  # of `workload.tools`, so that those which a history calls are declared
MIN_MAX_TOKENS = 32  # room for the markers of a call

# With its leading space, each word is one token of Kimi's vocabulary and four bytes.
_WORDS = (
    "the and for not def let var int str len max min sum map key row col get set add run try new "
    "old use end log src out err arg obj num val all any one two top pop put raw ref res req url"
)
_BYTES_PER_TOKEN = 4
_FILLER_TOKENS = 1 << 19

# What Kimi K2.6's prompt format adds around the filler. A unit test holds these to the Renderer.
_EIGHT_TOOLS_TOKENS, _TOKENS_PER_FURTHER_TOOL = 386, 52.4
_SYSTEM_OVERHEAD, _TASK_OVERHEAD, _CALL_OVERHEAD, _ANSWER_OVERHEAD = 4, 24, 37, 12
_ASK_FOR_CALL_TOKENS, _ASK_FOR_ANSWER_TOKENS = 15, 9
# Traces count the repeated prefix in whole blocks of 64 tokens, and the last one may include the
# end of the request. A prefix that falls short by no more than this is the whole previous prompt.
_ROUNDING_TOKENS = 128


@cache
def _filler() -> bytes:
    words = [f" {word}".encode() for word in _WORDS.split()]
    return b"".join(Random(0).choices(words, k=_FILLER_TOKENS))


@dataclass(frozen=True)
class _Text:
    """Where a message's filler lies, and how many tool calls come before its end."""

    start_byte: int
    start_token: int
    tokens: int
    calls: int


class History:
    """One conversation. Call `advance` with each turn of a trace, then send `body`."""

    def __init__(self, rng: Random, system_tokens: int, fields: Json) -> None:
        """`fields` holds every field of the request but `messages` and `max_tokens`."""
        self._rng, self._system_tokens = rng, system_tokens
        self._task = f"Task {rng.randrange(10**14, 10**15)}: a test fails. Fix it."
        self._json = bytearray(json.dumps(fields | {"messages": []}).encode()[:-2])
        further_tools_tokens = round(_TOKENS_PER_FURTHER_TOOL * (len(fields["tools"]) - MIN_TOOLS))
        self._tokens = _EIGHT_TOOLS_TOKENS + further_tools_tokens + _SYSTEM_OVERHEAD
        self._json += b'{"role": "system", "content": "'
        self._texts = [_Text(len(self._json), self._tokens, tokens=0, calls=0)]
        self._after_call = False
        self._max_tokens = 0

    def advance(self, turn: TraceTurn) -> None:
        if not self._max_tokens or self._tokens - turn.repeated_tokens > _ROUNDING_TOKENS:
            self._truncate(turn.repeated_tokens)
        if len(self._texts) == 1:
            self._finish_system_prompt(min(self._system_tokens, turn.prompt_tokens))
            opening, overhead = f'{{"role": "user", "content": "{self._task}', _TASK_OVERHEAD
        elif self._after_call:
            opening, overhead = _call_and_result(self._texts[-1].calls), _CALL_OVERHEAD
        else:
            opening, overhead = _ANSWER_AND_QUESTION, _ANSWER_OVERHEAD
        calls = self._texts[-1].calls + (len(self._texts) > 1 and self._after_call)
        ending, ending_tokens = _ending(turn)
        self._json += f", {opening}".encode()
        self._tokens += overhead
        tokens = max(0, turn.prompt_tokens - self._tokens - ending_tokens)
        self._texts.append(_Text(len(self._json), self._tokens, tokens, calls))
        self._write_filler(tokens)
        self._json += f'{ending}"}}'.encode()
        self._tokens += ending_tokens
        self._after_call = bool(turn.ends_in_call)
        self._max_tokens = max(MIN_MAX_TOKENS, turn.output_tokens)

    def body(self) -> bytes:
        return b"".join((self._json, b'], "max_tokens": %d}' % self._max_tokens))

    def fork(self) -> "History":
        fork = copy.copy(self)
        fork._rng, fork._json, fork._texts = Random(), self._json.copy(), self._texts.copy()
        return fork

    def _truncate(self, tokens: int) -> None:
        """Keeps the first `tokens` of the prompt. The system message is left open."""
        while len(self._texts) > 1 and self._texts[-1].start_token > tokens:
            self._texts.pop()
        text = self._texts.pop()
        kept = max(0, min(text.tokens, tokens - text.start_token))
        del self._json[text.start_byte + kept * _BYTES_PER_TOKEN :]
        self._json += b'"}' if self._texts else b""
        self._texts.append(_Text(text.start_byte, text.start_token, kept, text.calls))
        self._tokens = text.start_token + kept

    def _finish_system_prompt(self, total_tokens: int) -> None:
        self._write_filler(max(0, total_tokens - self._tokens))
        self._json += b'"}'
        text = self._texts[0]
        self._texts[0] = _Text(
            text.start_byte, text.start_token, self._tokens - text.start_token, 0
        )

    def _write_filler(self, tokens: int) -> None:
        self._tokens += tokens
        self._json += _some_filler(self._rng, tokens)


def one_shot_body(fields: Json, turn: TraceTurn) -> bytes:
    """A lone question, without tools."""
    text = _some_filler(Random(), turn.prompt_tokens).decode() + _ending(turn)[0]
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": turn.output_tokens}
    return json.dumps({k: v for k, v in fields.items() if k != "tools"} | request).encode()


def _some_filler(rng: Random, tokens: int) -> bytes:
    pieces = []
    while tokens:
        start = rng.randrange(_FILLER_TOKENS)
        end = min(start + tokens, _FILLER_TOKENS)
        pieces.append(_filler()[start * _BYTES_PER_TOKEN : end * _BYTES_PER_TOKEN])
        tokens -= end - start
    return b"".join(pieces)


_ANSWER_AND_QUESTION = '{"role": "assistant", "content": "Done."}, {"role": "user", "content": "'


def _ending(turn: TraceTurn) -> tuple[str, int]:
    """The last words of a prompt, and their tokens: a sentence for a model to follow, and a
    directive that gives the replay worker's turn its length."""
    tokens = max(1, turn.output_tokens)
    extra = tokens >= 1_000  # a token holds three digits
    if turn.ends_in_call:
        text = f" Now call a tool. {directive(tokens, call=CALLED_TOOL).strip()}"
        return text, _ASK_FOR_CALL_TOKENS + extra
    return f" Now answer. {directive(tokens).strip()}", _ASK_FOR_ANSWER_TOKENS + extra


def _call_and_result(number: int) -> str:
    """An assistant's tool call, and the tool's message up to the start of its content."""
    call_id = f"functions.read_file:{number}"
    function = {"name": "read_file", "arguments": '{"path": "src/app.py"}'}
    call = {"id": call_id, "type": "function", "function": function}
    assistant = json.dumps({"role": "assistant", "content": "", "tool_calls": [call]})
    return f'{assistant}, {{"role": "tool", "tool_call_id": "{call_id}", "content": "'
