"""Reasoning as `encrypted_content`, the one form that some clients send back.

It is encoded, not encrypted: the same reply holds the text in the clear, and any Renderer can read
it without a key or stored state.
"""

import base64

_PREFIX = "kimi1."


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.urlsafe_b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """The text, or nothing if another server wrote this or it is damaged."""
    if not (isinstance(packed, str) and packed.startswith(_PREFIX)):
        return ""
    try:
        return base64.urlsafe_b64decode(packed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
