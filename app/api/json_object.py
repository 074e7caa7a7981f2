"""A call's arguments for an API that carries them as an object, not as text."""

from msgspec.json import encode

from app.kimi.output.toolset import read_cut_object
from app.protocol.conversation import Json


def readable_object(arguments: str) -> Json:
    """An object has no place for broken JSON, so it gets what can be read and serialized."""
    try:
        value = read_cut_object(arguments)
        encode(value)
    except (ValueError, RecursionError):  # half a surrogate pair, or absurd depth
        return {}
    return value
