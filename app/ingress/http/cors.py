"""CORS headers, for pages whose origin is in `cors_origins`.

Starlette's middleware cannot be used: it edits the response's first message, which `Exchange`
has to seal.
"""

from collections.abc import Mapping

from app.ingress.http.exchange import Headers


class Cors:
    def __init__(self, origins: list[str]) -> None:
        self._origins = {origin.encode() for origin in origins}

    def allows(self, request: Mapping[bytes, bytes]) -> bool:
        origin = request.get(b"origin")
        return origin is not None and (b"*" in self._origins or origin.lower() in self._origins)

    def headers(self, request: Mapping[bytes, bytes]) -> Headers:
        """For every response, errors too, so that a page can read why it was refused."""
        if not self._origins:
            return []
        if not self.allows(request):
            return [(b"vary", b"origin")]
        return [
            (b"vary", b"origin"),
            (b"access-control-allow-origin", request[b"origin"]),
            (b"access-control-expose-headers", b"*"),
        ]

    @staticmethod
    def preflight_headers(request: Mapping[bytes, bytes]) -> Headers:
        asked_for = request.get(b"access-control-request-headers", b"authorization")
        return [
            (b"access-control-allow-methods", b"GET, HEAD, POST"),
            (b"access-control-allow-headers", asked_for),
            (b"access-control-max-age", b"600"),
        ]
