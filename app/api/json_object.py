"""A call's arguments for an API that carries them as an object, not as text."""

import json
import re

from msgspec.json import encode

from app.kimi.output.toolset import read_cut_object
from app.protocol.conversation import Json

_HALF_PAIR = re.compile("[\ud800-\udfff]")


def readable_object(arguments: str) -> Json:
    """An object has no room for broken JSON, so it gets what can be read and serialized. Half a
    surrogate pair, which a cut inside an escaped emoji leaves, becomes U+FFFD."""
    try:
        text = json.dumps(read_cut_object(arguments), ensure_ascii=False)
        value = json.loads(_HALF_PAIR.sub("\ufffd", text))
        encode(value)
    except (ValueError, RecursionError):  # absurd depth
        return {}
    return value
