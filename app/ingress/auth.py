"""API keys."""

import hmac
import os
from hashlib import sha256

from app.protocol.errors import ApiError, ConfigError, ErrorCode

KEYS_VARIABLE = "KIMI_API_KEYS"


class Keys:
    def __init__(self, share_cache: bool) -> None:
        listed = os.environ.get(KEYS_VARIABLE)
        keys = [key.strip() for key in (listed or "").split(",") if key.strip()]
        if listed is not None and not keys:  # an empty Secret must not open the server
            raise ConfigError(f"{KEYS_VARIABLE} is set but holds no key; unset it to serve without")
        self._digests = [sha256(key.encode()).digest() for key in keys]
        self._share_cache = share_cache

    def salt_for(self, headers: dict[bytes, bytes]) -> str:
        """Checks the caller's key, and returns what keeps its caches apart from other keys'."""
        if not self._digests:
            return ""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for key in (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            digest = sha256(key.strip()).digest()
            if sum(hmac.compare_digest(digest, known) for known in self._digests):
                return "" if self._share_cache else sha256(b"salt" + digest).hexdigest()[:32]
        message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
        raise ApiError(401, message, code=ErrorCode.INVALID_API_KEY)
