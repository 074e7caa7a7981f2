"""Keeping other sites' pages away from a server that has no keys.

With keys there is nothing to do: a browser holds no cookie that it would send for a page.
"""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from app.protocol.errors import ApiError, ErrorCode


def refuse_other_sites(
    headers: Mapping[bytes, bytes], origins: list[str], is_private: bool
) -> None:
    """A page can POST anywhere, but its browser then names it in `Origin`. By DNS rebinding it can
    also read a GET, which has no `Origin`, but then `Host` has the page's own domain name."""
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    host = headers.get(b"host", b"").decode("latin-1").lower()
    if origin and ("*" in origins or origin in origins):
        return
    if origin.startswith(("http:", "https:", "null")):
        is_allowed = origin.partition("://")[2] == host and _cannot_be_rebound(host)
    else:
        is_allowed = not is_private or _cannot_be_rebound(host)
    if not is_allowed:
        message = (
            "This server has no keys, so it answers a web page only from its own address, given as "
            "localhost or an IP address. Give it keys, or list the page in cors_origins."
        )
        raise ApiError(403, message, code=ErrorCode.FORBIDDEN)


def _cannot_be_rebound(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or "localhost"
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
