"""The routes of `/admin`, and the console's files."""

from functools import cache
from hashlib import sha256
from importlib.resources import files

from msgspec.json import encode

from app.ingress.admin.live import LiveView
from app.ingress.admin.usage import UsageRoutes
from app.ingress.http.endpoint import Endpoint
from app.ingress.telemetry.record import RequestRecord

_FILES = {
    "/console": ("index.html", b"text/html; charset=utf-8"),
    "/console/console.js": ("console.js", b"text/javascript; charset=utf-8"),
    "/console/console.css": ("console.css", b"text/css; charset=utf-8"),
    "/console/icon.svg": ("icon.svg", b"image/svg+xml"),
}
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def admin_routes(live: LiveView, usage: UsageRoutes) -> dict[str, Endpoint]:
    async def status(request: RequestRecord) -> bytes:
        return encode(await live.status(request.key))

    async def sessions(request: RequestRecord) -> bytes:
        return encode(await live.sessions(request.key))

    async def end_session(request: RequestRecord) -> bytes:
        return encode(await live.end_session(request.key, _id_in(request)))

    async def cancel_request(request: RequestRecord) -> bytes:
        return encode(await live.cancel_request(request.key, _id_in(request)))

    async def drain(request: RequestRecord) -> bytes:
        is_on = request.exchange.method == "POST"
        return encode(await live.drain(request.key, _id_in(request), is_on))

    async def get_or_delete_usage(request: RequestRecord) -> bytes | None:
        return await (usage.get if request.exchange.method == "GET" else usage.delete)(request)

    page = Endpoint(("GET", "HEAD"), _file, needs_key=False, polled=True)
    return dict.fromkeys(_FILES, page) | {
        "/console/": Endpoint(("GET", "HEAD"), _redirect, needs_key=False, polled=True),
        "/admin/status": Endpoint(("GET",), status, polled=True, is_private=True),
        "/admin/sessions": Endpoint(("GET",), sessions, polled=True, is_private=True),
        "/admin/sessions/{id}/end": Endpoint(("POST",), end_session, is_private=True),
        "/admin/requests/{id}/cancel": Endpoint(("POST",), cancel_request, is_private=True),
        "/admin/engines/{id}/drain": Endpoint(("POST", "DELETE"), drain, is_private=True),
        "/admin/usage": Endpoint(("GET", "DELETE"), get_or_delete_usage, is_private=True),
    }


def _id_in(request: RequestRecord) -> str:
    return request.exchange.path.split("/")[3]


async def _redirect(request: RequestRecord) -> None:
    request.exchange.response_headers.append((b"location", b"../console"))
    await request.exchange.respond(b"", 308)


async def _file(request: RequestRecord) -> None:
    exchange = request.exchange
    name, content_type = _FILES[exchange.path]
    data, tag = _read(name)
    exchange.response_headers += [
        (b"content-security-policy", _POLICY),
        (b"x-content-type-options", b"nosniff"),
        (b"referrer-policy", b"same-origin"),
        (b"cache-control", b"no-cache"),
        (b"etag", tag),
    ]
    is_current = exchange.headers.get(b"if-none-match") == tag
    await exchange.respond(b"" if is_current else data, 304 if is_current else 200, content_type)


@cache
def _read(name: str) -> tuple[bytes, bytes]:
    data = (files("app") / "console" / "static" / name).read_bytes()
    return data, b'"%b"' % sha256(data).hexdigest()[:16].encode()
