"""The keys that link a request to the earlier turns of its conversation.

A follow-up's `previous_turn` must equal the `this_turn` of the request before it, although agents
edit their history between the two. So the keys leave out what agents are known to edit: reasoning,
reminders, system messages after the opening ones, and the tool results and images of earlier turns.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from zlib import crc32

from app.protocol.conversation import Document, Image, Message, Request
from app.protocol.messages import Affinity

_REMINDER_TAGS = ("system-reminder", "environment_details")
_REMINDER = re.compile(rf"<({'|'.join(_REMINDER_TAGS)})>(?:.*?</\1>|.*)", re.DOTALL)
_RAW_OPENING_BYTES = 1_024


def conversation_affinity(request: Request, salt: str) -> Affinity:
    messages = request.conversation.messages
    system = list(takewhile(lambda message: message.role == "system", messages))
    key = crc32(f"{salt}\0{request.cache_key or ''}".encode())
    history = _extend(key, [p for m in system for p in m.parts if isinstance(p, str)])
    *earlier, current = _exchanges(messages[len(system) :])
    previous_turn = opening = 0
    for index, exchange in enumerate([*earlier, current]):
        history = _extend(history, list(_lasting_text(exchange)))
        if index == 0:
            opening = history
        if index == len(earlier) - 1:
            previous_turn = _extend(history, list(_passing_text(exchange)))
    this_turn = _extend(history, list(_passing_text(current)))
    return Affinity(key if request.cache_key else opening, previous_turn, this_turn)


def raw_affinity(request: Request, salt: str, prompt: bytes) -> Affinity:
    """A raw prompt has no turns. Prompts that start alike still share an Engine's cache."""
    opening = request.cache_key.encode() if request.cache_key else prompt[:_RAW_OPENING_BYTES]
    seed = crc32(salt.encode())
    return Affinity(crc32(opening, seed), this_turn=crc32(prompt, seed))


def _exchanges(messages: list[Message]) -> list[list[Message]]:
    """What each request added: first the opening, then a reply and the input that followed it."""
    exchanges: list[list[Message]] = [[]]
    last_role = "assistant"
    for message in messages:
        if message.role == "assistant" and last_role != "assistant":
            exchanges.append([])
        exchanges[-1].append(message)
        last_role = message.role
    return exchanges


def _lasting_text(exchange: list[Message]) -> Iterator[str]:
    """The reply, and what the user wrote. Text that trails tool results is often a reminder."""
    yield "\0"
    for message in exchange:
        if message.role == "tool":
            return
        if message.role != "system":
            yield from map(_without_reminders, (p for p in message.parts if isinstance(p, str)))
        for call in message.calls:
            yield call.id
            yield call.arguments


def _passing_text(exchange: list[Message]) -> Iterator[str]:
    """Tool results and attachments, which agents clear from old turns to save context."""
    for message in exchange:
        for part in message.parts:
            if isinstance(part, Image):
                yield part.url
            elif isinstance(part, Document):
                yield part.data
            elif message.role == "tool":
                yield _without_reminders(part)


def _without_reminders(text: str) -> str:
    return (_REMINDER.sub("", text) if "<" in text else text).strip()


def _extend(key: int, pieces: list[str]) -> int:
    return crc32("".join(pieces).encode(), key)
