"""A prompt that the caller has formatted, for /v1/completions."""

import re
from functools import cache

from app.kimi.prompt.writer import PromptWriter
from app.kimi.vocabulary import Vocabulary


def write_raw_text(out: PromptWriter, text: str, vocabulary: Vocabulary) -> None:
    """The caller owns the structure here, so a control token's name is that token, as in vLLM."""
    position = 0
    for name in _control_names(vocabulary).finditer(text):
        out.text(text[position : name.start()])
        out.control(name[0])
        position = name.end()
    out.text(text[position:])


@cache
def _control_names(vocabulary: Vocabulary) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(vocabulary.control, key=len, reverse=True))))
