"""What the Ingress itself adds to a stream: keep-alives while it waits, and an error that ends it.

The reply's writer is in the Parser, which may be dead, so these work from the bytes already sent.
"""

from msgspec.json import decode, encode

from app.api.anthropic.reply import AnthropicWriter
from app.api.registry import APIS
from app.api.writer import ReplyWriter, named_event
from app.protocol.conversation import Json
from app.protocol.errors import ApiError

KEEP_ALIVE = b": waiting\n\n"  # a comment: enough for proxies, and for clients that count bytes
_DATA = b"\ndata: "


class OpenStream:
    """A stream of chat or text completions. They have no event that says nothing."""

    def note_sent(self, events: bytes) -> None:
        """Takes whole events of the reply."""

    def keep_alive_event(self) -> bytes:
        """For a client whose idle timer counts only events."""
        return KEEP_ALIVE

    def error_events(self, error: ApiError) -> bytes:
        """Ends the stream in a way that makes the API's SDK raise, and its agents retry."""
        return b"data: %b\n\n" % encode(ReplyWriter.error_body(error))


class MessagesStream(OpenStream):
    def keep_alive_event(self) -> bytes:
        return named_event("ping")

    def error_events(self, error: ApiError) -> bytes:
        details = AnthropicWriter.error_body(error)["error"]
        if error.status == 429:  # in a stream, Claude Code retries this type, and not a rate limit
            details["type"] = "overloaded_error"
        return named_event("error", error=details)


class ResponsesStream(OpenStream):
    def __init__(self) -> None:
        self._first = self._last = b""

    def note_sent(self, events: bytes) -> None:
        if _DATA in events:
            self._first, self._last = self._first or events, events

    def keep_alive_event(self) -> bytes:
        """OpenAI's own. The next number is the writer's to use, so this repeats the last one."""
        if not self._first:
            return KEEP_ALIVE  # the SDKs insist that `response.created` is the first event
        return named_event("keepalive", sequence_number=self._last_number())

    def error_events(self, error: ApiError) -> bytes:
        """OpenAI's SDKs raise on `error`, and Codex reads only `response.failed`."""
        number = self._last_number() + 1
        details = ReplyWriter.error_body(error)["error"]
        # Codex takes its delay from the message, and only under the first of these codes.
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        response = _event(self._first.partition(_DATA)[2]).get("response", {}) | failure
        return named_event(
            "error",
            sequence_number=number,
            code=details["type"],
            message=error.message,
            param=error.param,
            error=details,  # the SDKs raise only where this key is present
        ) + named_event("response.failed", sequence_number=number + 1, response=response)

    def _last_number(self) -> int:
        return _event(self._last.rpartition(_DATA)[2]).get("sequence_number", -1)


def open_stream(path: str) -> OpenStream:
    if path.startswith(APIS["responses"].path):
        return ResponsesStream()
    return MessagesStream() if path == APIS["messages"].path else OpenStream()


def _event(data: bytes) -> Json:
    return decode(data.partition(b"\n")[0]) if data else {}
