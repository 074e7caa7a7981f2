"""The keys that link a request to the earlier turns of its session.

A follow-up's `previous_turn` must equal the `this_turn` of the request before it, although agents
edit their history between the two. So the keys leave out what agents are known to edit: reasoning,
reminders, system messages after the opening ones, and the tool results and images of earlier turns.
"""

import re
from hashlib import blake2b
from itertools import takewhile
from zlib import crc32

from app.protocol.context import RequestContext
from app.protocol.conversation import Document, Image, Message, Request
from app.protocol.messages import Affinity

_REMINDER_TAGS = ("system-reminder", "environment_details")
_REMINDER = re.compile(rf"<({'|'.join(_REMINDER_TAGS)})>(?:.*?</\1>|.*)", re.DOTALL)
_RAW_OPENING_BYTES = 1_024


def conversation_affinity(request: Request, context: RequestContext, salt: str) -> Affinity:
    messages = request.conversation.messages
    # Each of the assistant's turns starts where an earlier request ended.
    ends = [
        index
        for index in range(1, len(messages))
        if messages[index].role == "assistant" != messages[index - 1].role
    ]
    first = ends[0] if ends else len(messages)
    names, seed = _names(request, context, salt)
    system = takewhile(lambda message: message.role == "system", messages)
    opening = _extend(seed, [p for m in system for p in m.parts if isinstance(p, str)])
    opening = _extend(opening, _lasting_text(messages[:first]))
    affinity = Affinity(conversation=opening, names=names)
    if not ends:
        affinity.this_turn = _extend(opening, _passing_text(messages))
        return affinity
    earlier = _extend(opening, _lasting_text(messages[first : ends[-1]]))
    previous, current = messages[[0, *ends][-2] : ends[-1]], messages[ends[-1] :]
    affinity.previous_turn = _extend(earlier, _passing_text(previous))
    affinity.this_turn = _extend(earlier, _lasting_text(current) + _passing_text(current))
    return affinity


def raw_affinity(request: Request, context: RequestContext, salt: str, prompt: bytes) -> Affinity:
    """A raw prompt has no turns. Prompts that start alike still share an Engine's cache."""
    names, seed = _names(request, context, salt)
    opening = _hash(seed, prompt[:_RAW_OPENING_BYTES])
    return Affinity(opening, this_turn=_hash(seed, prompt), names=names)


def _names(request: Request, context: RequestContext, salt: str) -> tuple[tuple[int, ...], int]:
    """The session's names, and the seed of the other keys. All are private to the API key."""
    caller = _digest(f"{context.caller.name}\0{salt}".encode())
    given = context.session_names or ([request.cache_key.encode()] if request.cache_key else [])
    names = tuple(_digest(b"%d\0%b" % (caller, name)) for name in given)
    return names, names[0] if names else caller


def _digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest()) >> 1


def _lasting_text(messages: list[Message]) -> list[str]:
    """The replies, and what the user wrote. Text that trails tool results is often a reminder."""
    pieces, after_results = [], False
    for message in messages:
        role = message.role
        if role == "assistant":
            after_results = False
            pieces.append("\0")
            for call in message.calls:
                pieces += call.id, call.arguments
        after_results = after_results or role == "tool"
        if message.parts and role != "system" and not after_results:
            pieces += [_without_reminders(p) for p in message.parts if isinstance(p, str)]
    return pieces


def _passing_text(messages: list[Message]) -> list[str]:
    """Tool results and attachments, which agents clear from old turns to save context."""
    pieces = []
    for message in messages:
        for part in message.parts:
            if isinstance(part, Image | Document):
                pieces.append(part.url)
            elif message.role == "tool" and isinstance(part, str):
                pieces.append(_without_reminders(part))
    return pieces


def _without_reminders(text: str) -> str:
    return (_REMINDER.sub("", text) if "<" in text else text).strip()


def _extend(key: int, pieces: list[str]) -> int:
    return _hash(key, "".join(pieces).encode())


def _hash(key: int, data: bytes) -> int:
    """Continues a CRC in the low half of the key. The high half stays that of the seed."""
    high, low = divmod(key, 1 << 32)
    return high << 32 | crc32(data, low)
