"""A client's connection to a live server, and what the server says about its model."""

import json
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import httpx
from pydantic import BaseModel, PositiveInt, ValidationError

from app.protocol.conversation import Json
from app.protocol.errors import ConfigError
from app.sizing.hardware import MODELS

CONNECT_TIMEOUT_S = 10.0


class RequestFailed(Exception):
    """The server could not be reached, refused the request, or sent something unreadable."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ServerFull(RequestFailed):
    """The server works, but has no room for this request, or the key has used its quota."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message, 429)
        self.retry_after_s = int(retry_after) if retry_after.isdecimal() else 1


class ServedModel(BaseModel):
    """An entry of `/v1/models`."""

    id: str
    context_length: PositiveInt
    supports_image_in: bool
    supports_reasoning: bool
    family: str
    worker: str
    root: str = ""  # the checkpoint

    @property
    def is_kimi(self) -> bool:
        return self.worker == "gpu" and self.family in MODELS


class EngineFacts(BaseModel):
    """The `engine` of `/version`. Cache sizes are for one replica."""

    gpu: str
    replicas: int
    gpu_cache_tokens: int
    host_cache_tokens: int
    arguments: Json


@dataclass(frozen=True)
class TimedEvent:
    """A server-sent event, and the time from the start of its request to its arrival."""

    data: Json
    elapsed_s: float


class HttpClient:
    def __init__(self, url: str, key: str, timeout_s: float) -> None:
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL as error:
            raise ConfigError(f"the server's URL is not valid: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise ConfigError("the server's URL must start with http:// or https://")
        if address.userinfo or address.query:
            raise ConfigError("the server's URL may hold no password or query; use --api-key")
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("the API key must be printable ASCII")
        self.url = str(address).rstrip("/")
        # The server's log has a line for each. They are kept apart by the thread that asked.
        self.request_ids: dict[int, list[str]] = defaultdict(list)
        self._key, self._timeout_s = key, timeout_s
        self._http = httpx.Client(
            base_url=address,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout_s, connect=CONNECT_TIMEOUT_S),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, path: str) -> Json:
        with self._request("GET", path) as response:
            return self._read_object(response.read())

    def get_text(self, path: str, method: str = "GET") -> str:
        with self._request(method, path) as response:
            return response.read().decode(errors="replace")

    def post(self, path: str, body: Json, session: str = "") -> Json:
        with self._request("POST", path, body, session) as response:
            return self._read_object(response.read())

    def stream(self, path: str, body: Json, session: str = "") -> Iterator[TimedEvent]:
        started, pending = time.monotonic(), b""
        with self._request("POST", path, body | {"stream": True}, session) as response:
            # httpx's iter_lines also splits at U+2028 and the like, which JSON strings may hold.
            for received in response.iter_bytes():
                elapsed_s = time.monotonic() - started
                if elapsed_s > self._timeout_s:  # keep-alive comments defeat the read timeout
                    raise RequestFailed(f"{path} did not finish in {self._timeout_s:g} s")
                *lines, pending = (pending + received).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        yield TimedEvent(self._read_object(line[5:]), elapsed_s)

    def wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                self.get("/health")
                return
            except RequestFailed as error:
                if time.monotonic() >= deadline:
                    raise ConfigError(f"{self.url} is not ready: {error}") from None
            time.sleep(1)

    def served_model(self) -> ServedModel:
        """The server's model. Whatever keeps it from being read is the user's to correct."""
        try:
            return ServedModel.model_validate(self.get("/v1/models")["data"][0])
        except RequestFailed as error:
            hint = " Set KIMI_API_KEY, or pass --api-key." if error.status == 401 else ""
            raise ConfigError(f"{self.url}: {error}{hint}") from None
        except (LookupError, TypeError, ValidationError):
            raise ConfigError(
                f"{self.url}/v1/models lists no model with a context length: the Engine is still "
                "loading, or the server is not kimi-serve"
            ) from None

    def without_key(self, text: str) -> str:
        """A gateway's error may quote the key."""
        if not self._key:
            return text
        return re.sub(rf"(?<![\w-]){re.escape(self._key)}(?![\w-])", "[key]", text)

    @contextmanager
    def _request(
        self, method: str, path: str, body: Json | None = None, session: str = ""
    ) -> Iterator[httpx.Response]:
        headers = {"x-session-id": session} if session else {}
        try:
            with self._http.stream(method, path, json=body, headers=headers) as response:
                if request_id := response.headers.get("x-request-id"):
                    self.request_ids[threading.get_ident()].append(request_id)
                if (status := response.status_code) != 200:
                    response.read()
                    text = " ".join(self.without_key(response.text).split())[:300]
                    text = "".join(filter(str.isprintable, text))
                    problem = f"{method} {path} gave HTTP {status}: {text}"
                    if status == 429:
                        raise ServerFull(problem, response.headers.get("retry-after", ""))
                    raise RequestFailed(problem, status)
                yield response
        except httpx.HTTPError as error:
            raise RequestFailed(f"{method} {path}: {type(error).__name__}: {error}") from None

    def _read_object(self, data: bytes) -> Json:
        try:
            value = json.loads(data)
        except ValueError:
            value = None
        if not isinstance(value, dict):
            text = self.without_key(data.decode(errors="replace"))
            raise RequestFailed(f"expected a JSON object, and got {text[:100]!r}")
        return value
