"""Fetches a caller's URL, without letting the caller reach the server's own network."""

import signal
import socket
import ssl
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from app.renderer.media.content import Unreadable

MAX_REDIRECTS = 5
_NAT64, _IPV6_UNICAST = ip_network("64:ff9b::/96"), ip_network("2000::/3")
# `is_global` holds for these in some Python versions. The first is a service of Azure's hosts.
_INTERNAL = [ip_network(n) for n in ("168.63.129.16/32", "192.0.0.0/24", "2002::/16", "2001::/32")]


def is_web_address(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64:
        return is_public(IPv4Address(int(address) & 0xFFFF_FFFF))
    if isinstance(address, IPv6Address) and address not in _IPV6_UNICAST:
        return False
    return address.is_global and not (address.is_multicast or any(address in n for n in _INTERNAL))


def fetch(url: str, hosts: list[str], most_bytes: int, seconds: int) -> tuple[bytes, str]:
    """The body, up to about `most_bytes`, and its type. It takes the process's alarm signal.

    Only the `hosts` are asked. One that is listed without a wildcard need not be public.
    """

    def give_up(*_: object) -> None:
        raise Unreadable(f"its URL took over {seconds} s (limits.fetch_seconds)")

    if not hosts:
        raise Unreadable("this server fetches no URLs; send it as base64")
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        return _follow(httpx.URL(url), [host.lower() for host in hosts], most_bytes, seconds)
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise Unreadable(f"its URL could not be fetched ({type(error).__name__})") from None
    finally:
        signal.alarm(0)


def _follow(url: httpx.URL, hosts: list[str], most_bytes: int, seconds: int) -> tuple[bytes, str]:
    transport = httpx.HTTPTransport(verify=ssl.create_default_context(), trust_env=False)
    for _ in range(MAX_REDIRECTS + 1):
        response = _get(transport, url, _checked_addresses(url, hosts), seconds)
        if not response.has_redirect_location:
            break
        response.close()
        url = url.join(response.headers["location"])
    else:
        raise Unreadable(f"its URL redirects more than {MAX_REDIRECTS} times")
    if response.status_code != 200:
        raise Unreadable(f"its URL gave the status {response.status_code}")
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) >= most_bytes:
            break
    return bytes(body), response.headers.get("content-type", "")


def _checked_addresses(url: httpx.URL, hosts: list[str]) -> list[str]:
    host = url.raw_host.decode()
    if url.scheme not in ("http", "https") or not host:
        raise Unreadable("its URL leads to no http or https address")
    if not any(fnmatchcase(host, pattern) for pattern in hosts):
        raise Unreadable("its URL leads to a host that is not in allowed_url_hosts")
    try:
        found = [str(info[4][0]) for info in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        found = []
    is_listed = host in hosts and "*" not in host
    # One message for both, or a caller could learn which internal names exist.
    if not (found and (is_listed or all(is_public(ip_address(a)) for a in found))):
        raise Unreadable("its URL leads to no public address")
    return found


def _get(
    transport: httpx.HTTPTransport, url: httpx.URL, addresses: list[str], seconds: int
) -> httpx.Response:
    """Connects to an address that was checked. A second look-up could give another."""
    request = httpx.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={"host": url.netloc.decode(), "user-agent": "kimi-serve", "connection": "close"},
        extensions={
            "sni_hostname": url.raw_host.decode(),  # the certificate is checked against it too
            "timeout": {"connect": seconds / len(addresses)},
        },
    )
    try:
        return transport.handle_request(request)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if len(addresses) == 1:
            raise
        return _get(transport, url, addresses[1:], seconds)
