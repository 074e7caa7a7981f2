"""A note at the end of a prompt that tells the replay worker how long a turn is, and how it ends.

It travels in the prompt, so it works the same through this server and through `vllm serve`.
"""

import re
from dataclasses import dataclass

TAIL_TOKENS = 64  # the worker looks at this many of the prompt's last tokens
_PATTERN = re.compile(r"\[replay tokens=(\d{1,7})(?: call=([\w.-]+))?\]")


@dataclass(frozen=True)
class Directive:
    tokens: int  # of the whole turn, markers and stop token included
    call: str  # the tool to call with no arguments; empty for an answer


def directive(tokens: int, call: str = "") -> str:
    return f"[replay tokens={tokens} call={call}]" if call else f"[replay tokens={tokens}]"


def find_directive(text: str) -> Directive | None:
    found = _PATTERN.findall(text)
    return Directive(int(found[-1][0]), found[-1][1]) if found else None
