"""Drops the oldest turns of a conversation, for the Responses API's `truncation: "auto"`."""

from collections.abc import Iterator
from itertools import takewhile

from app.protocol.conversation import Message, Part, Picture
from app.renderer.notices import HISTORY_CUT

_CHARS_PER_TOKEN = 4
_MESSAGE_CHARS = 20
_MAX_CHARS_PER_TOKEN = 8  # a history with more than this for each token of context is not tried


def shortened(messages: list[Message], context_length: int) -> Iterator[list[Message]]:
    """Ever shorter histories. Each keeps the opening system messages, the tool declarations, the
    last user message and the last exchange.

    The cuts are about a quarter of the context apart, and are measured from the start. So the next
    turns are cut at the same place, and keep the cached prefix.
    """
    opening = len(list(takewhile(lambda message: message.role == "system", messages)))
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=-1)
    cuts = [
        i for i in range(opening + 1, len(messages)) if messages[i].role in ("user", "assistant")
    ]
    sizes = list(map(_size, messages))
    remaining, dropped, start = sum(sizes), 0, opening
    for cut in cuts:
        size, start = sum(sizes[start:cut]), cut
        remaining, dropped = remaining - size, dropped + size
        may_fit = remaining <= _MAX_CHARS_PER_TOKEN * context_length
        if (dropped >= context_length and may_fit) or cut == cuts[-1]:
            kept = [messages[i] for i in range(opening, cut) if messages[i].tools or i == last_user]
            yield [*messages[:opening], *kept, HISTORY_CUT, *messages[cut:]]
        if dropped >= context_length:
            dropped = 0


def _chars(part: Part) -> int:
    if isinstance(part, Picture):
        return _CHARS_PER_TOKEN * part.tokens
    return len(part) if isinstance(part, str) else 0


def _size(message: Message) -> int:
    parts = sum(_chars(part) for part in message.parts)
    calls = sum(len(call.arguments) for call in message.calls)
    return _MESSAGE_CHARS + parts + calls + len(message.reasoning)
