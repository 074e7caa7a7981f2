"""Who may use a server that has no keys: programs on its own machines, and no site's page.

With keys there is nothing to do: a browser holds no cookie that it would send for a page.
"""

import socket
import time
from collections.abc import Callable, Iterable, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

import psutil

from app.cluster.haproxy import CLIENT_HEADER
from app.config.ingress import IngressSettings
from app.protocol.errors import ApiError, ErrorCode

ADDRESSES_LIFE_S = 5.0
_REMEDY = "Give it API keys, or set args.allow_anonymous to true."
Address = IPv4Address | IPv6Address


class AnonymousAccess:
    def __init__(
        self,
        settings: IngressSettings,
        node_addresses: Callable[[], Iterable[str]] = tuple,
        clients_are_hidden: bool = False,
    ) -> None:
        self._is_open, self._origins = settings.allow_anonymous, settings.cors_origins
        self._node_addresses, self._clients_are_hidden = node_addresses, clients_are_hidden
        self._own: set[Address | None] = set()
        self._listed_at = -ADDRESSES_LIFE_S
        self._own_names = {"localhost", socket.gethostname().lower()}

    def check(self, peer: str, headers: Mapping[bytes, bytes], is_private: bool) -> None:
        """`peer` is the address of the connection, which is usually HAProxy's."""
        if not self._is_open:
            self._refuse_other_machines(peer, _text(headers, CLIENT_HEADER.encode()) or peer)
        self._refuse_other_sites(headers, is_private)

    def _refuse_other_machines(self, peer: str, client: str) -> None:
        if self._clients_are_hidden:
            raise _forbidden(
                "This server has no keys, and cannot tell where a client is, since Serve was "
                f"started without the shipped configs' controller_options. {_REMEDY}"
            )
        if not (self._is_own(peer) and self._is_own(client)):
            raise _forbidden(
                f"This server has no keys, so it answers only its own machine. {_REMEDY}"
            )

    def _is_own(self, text: str) -> bool:
        if (address := _address(text)) is None:
            return False
        if address.is_loopback or address in self._own:
            return True
        if time.monotonic() > self._listed_at + ADDRESSES_LIFE_S:
            here = (each.address for nic in psutil.net_if_addrs().values() for each in nic)
            self._own = set(map(_address, (*here, *self._node_addresses())))
            self._listed_at = time.monotonic()
        return address in self._own

    def _refuse_other_sites(self, headers: Mapping[bytes, bytes], is_private: bool) -> None:
        """A page can POST anywhere, but its browser then names it in `Origin`. By DNS rebinding it
        can also read a GET, which has no `Origin`, but then `Host` has the page's own domain."""
        origin, host = _text(headers, b"origin"), _text(headers, b"host")
        if origin and ("*" in self._origins or origin in self._origins):
            return
        is_a_page = origin.startswith(("http:", "https:", "null"))
        is_a_browser = is_a_page or _text(headers, b"user-agent").startswith("mozilla/")
        # Programs reach a server that is open to all under names that it does not know.
        takes_any_name = self._is_open and not (is_a_browser or is_private)
        is_foreign = is_a_page and origin.partition("://")[2] != host
        if is_foreign or not (takes_any_name or self._cannot_be_rebound(host)):
            raise _forbidden(
                "This server has no keys, so it answers no other site's page, and only under "
                "localhost, its host name or an IP address. Give it API keys, or list the page "
                "in args.cors_origins."
            )

    def _cannot_be_rebound(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
        except ValueError:
            return False
        return name in self._own_names or _address(name) is not None


def _address(text: str) -> Address | None:
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _text(headers: Mapping[bytes, bytes], name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


def _forbidden(message: str) -> ApiError:
    return ApiError(403, message, code=ErrorCode.FORBIDDEN)
