"""API keys: who a caller is, and what that caller may use."""

import asyncio
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from hashlib import sha256
from pathlib import Path

from app.ingress.access.keys_file import Entry, parse_keys_file, still_listed
from app.protocol.errors import ApiError, ConfigError, ErrorCode

KEYS_VARIABLE = "KIMI_API_KEYS"
FILE_VARIABLE = "KIMI_API_KEYS_FILE"
RELOAD_PERIOD_S = 1.0
READS_TO_REVOKE = 5  # a broken or empty file that has not changed in so many is not being written
logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Key:
    """What the server knows about a key. It does not hold the key itself."""

    name: str
    cache_salt: str = ""  # requests share cached prompts only if their salts are equal
    priority: int = 0
    max_open_requests: int | None = None
    tokens_per_minute: int | None = None
    strict_api: bool = False
    admin: bool = False
    tokens_per_month: int | None = None
    expires: date | None = None  # it works until the end of that day, in UTC
    owner: str = "anonymous"  # of what it stores. Unlike a name, this never passes to another key

    @property
    def has_quota(self) -> bool:
        return bool(self.max_open_requests or self.tokens_per_minute)


ANONYMOUS = Key("anonymous", admin=True)  # every caller of a server that has no keys


class Keys:
    """The keys in `KIMI_API_KEYS` and in the keys file. With neither, the server is open."""

    def __init__(self, share_cache: bool) -> None:
        self.by_name: dict[str, Key] = {}
        self.file_is_broken = False
        self._by_digest: dict[bytes, Key] = {}
        self._share_cache = share_cache
        self._listed = _listed_entries()
        self._path = os.environ.get(FILE_VARIABLE)
        if self._path == "":
            raise ConfigError(f"{FILE_VARIABLE} is set but empty; unset it, or name a file")
        self._from_file: list[Entry] = []
        self._handled = self._last_read = self._read()
        self._equal_reads = 0
        self._load(self._handled)

    def identify(self, headers: Mapping[bytes, bytes]) -> Key:
        if not (self._path or self._listed):
            return ANONYMOUS
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for sent in (bearer * (scheme.lower() == b"bearer"), headers.get(b"x-api-key", b"")):
            # The lookup's timing can reveal only something about a hash, not about a key.
            if key := self._by_digest.get(sha256(sent.strip()).digest()):
                if key.expires and key.expires < datetime.now(UTC).date():
                    message = f"The API key {key.name!r} expired on {key.expires}."
                    raise ApiError(401, message, code=ErrorCode.INVALID_API_KEY)
                return key
        message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
        raise ApiError(401, message, code=ErrorCode.INVALID_API_KEY)

    def with_owner(self, owner: str) -> Key | None:
        keys = self.by_name.values() or [ANONYMOUS]
        return next((key for key in keys if key.owner == owner), None)

    async def watch(self) -> None:
        """Polls, since file events miss the symlink swap with which Kubernetes updates a Secret."""
        while self._path:
            await asyncio.sleep(RELOAD_PERIOD_S)
            await asyncio.to_thread(self.reload)

    def reload(self) -> None:
        """Applies a change once two reads in a row agree, so as not to load half a write."""
        previous, self._last_read = self._last_read, self._read()
        self._equal_reads = self._equal_reads + 1 if self._last_read == previous else 1
        if self.file_is_broken and self._equal_reads == READS_TO_REVOKE:
            self._revoke_removed_keys()
        if self._last_read != previous or self._last_read == self._handled:
            return
        self._handled = self._last_read
        try:
            self._load(self._handled)
        except ConfigError as error:
            self.file_is_broken = True
            logger.error("Keeping the last good API keys that the file still has. %s", error)
        else:
            self.file_is_broken = False
            logger.info("Reloaded the API keys: %d in all.", len(self.by_name))

    def _revoke_removed_keys(self) -> None:
        """A mistake elsewhere in the file must not keep a key alive that was taken out of it."""
        if isinstance(self._last_read, bytes):
            self._from_file = still_listed(self._from_file, self._last_read)
            self._install(self._listed + self._from_file)

    def _read(self) -> bytes | str:
        """The file's contents, or the reason why it cannot be read."""
        try:
            return Path(self._path).expanduser().read_bytes() if self._path else b""
        except OSError as error:
            return f"it cannot be read: {error.strerror}"

    def _load(self, contents: bytes | str) -> None:
        try:
            if isinstance(contents, str):
                raise ConfigError(contents)
            from_file = parse_keys_file(contents) if self._path else []
            self._install(self._listed + from_file)
            self._from_file = from_file
        except ConfigError as error:
            raise ConfigError(f"{FILE_VARIABLE} ({self._path}): {error}") from None

    def _install(self, entries: list[Entry]) -> None:
        by_name: dict[str, Key] = {}
        by_digest: dict[bytes, Key] = {}
        for entry in entries:
            if entry.name in by_name:
                raise ConfigError(f"two entries have the name {entry.name!r}")
            # The file may give a name and quotas to a key that is also in the variable.
            if (twin := by_digest.get(entry.digest)) is not None:
                if not any(twin.name == listed.name for listed in self._listed):
                    raise ConfigError(f"{twin.name!r} and {entry.name!r} have the same key")
                del by_name[twin.name]
            by_name[entry.name] = by_digest[entry.digest] = Key(
                name=entry.name,
                cache_salt="" if self._share_cache else _cache_salt(entry),
                owner=sha256(b"owner" + entry.digest).hexdigest()[:32],
                priority=entry.priority,
                admin=entry.admin,
                tokens_per_month=entry.tokens_per_month,
                expires=entry.expires,
                max_open_requests=entry.max_open_requests,
                tokens_per_minute=entry.tokens_per_minute,
                strict_api=entry.strict_api,
            )
        self.by_name, self._by_digest = by_name, by_digest


def _listed_entries() -> list[Entry]:
    """The keys in `KIMI_API_KEYS`, named by their position."""
    listed = os.environ.get(KEYS_VARIABLE)
    keys = dict.fromkeys(key.strip() for key in (listed or "").split(",") if key.strip())
    if listed is not None and not keys:  # an empty Secret must not open the server
        raise ConfigError(f"{KEYS_VARIABLE} is set but holds no key; unset it to serve without")
    return [Entry(name=f"env-{number}", key=key) for number, key in enumerate(keys, 1)]


def _cache_salt(entry: Entry) -> str:
    owner = b"group" + entry.cache_group.encode() if entry.cache_group else b"salt" + entry.digest
    return sha256(owner).hexdigest()[:32]
