"""The base class of every API's reply writer."""

from abc import ABC, abstractmethod

from msgspec.json import encode

from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.events import Event, Finish, Logprob, Usage
from app.protocol.reply_spec import ReplySpec

_ERROR_TYPES = {  # Moonshot's
    401: "invalid_authentication_error",
    404: "resource_not_found_error",
    429: "engine_overloaded_error",
    500: "server_error",
    503: "server_unavailable",
}


class ReplyWriter(ABC):
    """Serializes a turn's events. For a whole reply, every method but `close` returns no bytes."""

    def __init__(self, spec: ReplySpec, usage: Usage) -> None:
        self.spec = spec
        self.usage = usage  # kept current by the caller

    @abstractmethod
    def open(self) -> bytes: ...

    @abstractmethod
    def event(self, choice: int, event: Event) -> bytes: ...

    def logprobs(self, choice: int, entries: list[Logprob]) -> bytes:
        """Only an API that lets a request ask for them gets any, or any `token_ids`."""
        raise NotImplementedError

    def token_ids(self, choice: int, ids: list[int]) -> bytes:
        raise NotImplementedError

    @abstractmethod
    def finish(self, choice: int, finish: Finish) -> bytes: ...

    @abstractmethod
    def close(self) -> bytes: ...

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        if error.code is ErrorCode.RATE_LIMIT_EXCEEDED:
            kind = "rate_limit_reached_error"
        fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
        return {"error": fields | retry_hint(error)}


def retry_hint(error: ApiError) -> Json:
    """The seconds of `Retry-After`, for a stream whose headers have already been sent."""
    return {"retry_after": error.retry_after_s} if error.status in (429, 503) else {}


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))
