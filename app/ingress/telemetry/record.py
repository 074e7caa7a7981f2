"""What is known about one request, and its one line in the log.

Neither the line nor the trace holds a prompt, a reply, a key, or an error's message, which may
quote the request.
"""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from msgspec.structs import asdict

from app.ingress.access.keys import Key
from app.ingress.http.exchange import Exchange
from app.protocol.context import Caller, RequestContext
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.progress import Phase, Progress, Wait
from app.util.tracing import Attributes

MAX_LOGGED_CHARS = 128  # of any text that the caller chose
MAX_LOGGED_CALLS = 64
CLIENT_CLOSED = 499  # the status that proxies log when a client leaves before the response
# Claude Code's, Codex's, and opencode's, whose subagents have a name of their own too.
SESSION_HEADERS = (
    b"x-claude-code-session-id",
    b"session-id",
    b"x-session-id",
    b"x-parent-session-id",
)
MAX_PATIENCE_S = 600
_PREFER_WAIT = re.compile(rb"\bwait=(\d{1,9})")  # RFC 7240
UNIDENTIFIED = Key("")


class Ending(StrEnum):
    """The `outcome` of a request in logs and metrics."""

    OK = auto()
    INVALID = auto()
    UNAUTHORIZED = auto()
    OVER_QUOTA = auto()
    OVERLOADED = auto()
    UNAVAILABLE = auto()
    FAILED = auto()
    DISCONNECTED = auto()
    CANCELLED = auto()
    SLOW_CLIENT = auto()
    UPLOAD_TIMEOUT = auto()


_ENDINGS = {
    401: Ending.UNAUTHORIZED,
    403: Ending.UNAUTHORIZED,
    408: Ending.UPLOAD_TIMEOUT,
    429: Ending.OVERLOADED,
    500: Ending.FAILED,
    503: Ending.UNAVAILABLE,
}


@dataclass(eq=False, slots=True)
class RequestRecord:
    exchange: Exchange
    api: str
    traceparent: str = ""
    key: Key = UNIDENTIFIED
    progress: Progress = field(default_factory=Progress)
    adaptations: Sequence[str] = ()
    seconds: dict[str, float] = field(default_factory=dict)  # the steps that the Ingress times
    first_token_s: float | None = None
    ending: Ending = Ending.DISCONNECTED  # a cancelled request never gets to set it
    error: ApiError | None = None
    charged_tokens: int = 0
    metered: Counter[str] = field(default_factory=Counter)
    conversation: int = 0  # `Affinity.conversation`, once it is rendered
    hold_bytes: Callable[[int], None] = field(init=False)  # in `Capacity.bodies`
    keep_bytes: Callable[[int], None] = field(init=False)  # in `Capacity.kept`

    @property
    def context(self) -> RequestContext:
        key = self.key
        caller = Caller(key.name, key.cache_salt, key.priority, key.strict_api)
        wait = _PREFER_WAIT.search(self.exchange.headers.get(b"prefer", b""))
        patience_s = min(MAX_PATIENCE_S, int(wait[1])) if wait else 0
        return RequestContext(
            self.exchange.id, caller, self.traceparent, self.session_names, patience_s
        )

    @property
    def session_names(self) -> tuple[bytes, ...]:
        return tuple(filter(None, map(self.exchange.headers.get, SESSION_HEADERS)))

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.exchange.arrived

    @property
    def status(self) -> int:
        return self.exchange.status or CLIENT_CLOSED

    @property
    def waits(self) -> dict[str, float]:
        """The parts of the time to first token, by name."""
        return self.seconds | {str(wait): s for wait, s in self.progress.waits.items()}

    def end_step(self, name: str) -> None:
        """Notes the time since the previous step ended."""
        self.seconds[name] = self.age_s - sum(self.seconds.values())

    def fail(self, error: ApiError) -> None:
        over_quota = error.code in (ErrorCode.RATE_LIMIT_EXCEEDED, ErrorCode.INSUFFICIENT_QUOTA)
        self.ending = (
            Ending.OVER_QUOTA if over_quota else _ENDINGS.get(error.status, Ending.INVALID)
        )
        if error.code is ErrorCode.CANCELLED:
            self.ending = Ending.CANCELLED
        self.error = error

    def take_uncharged_tokens(self, *, ended: bool) -> int:
        """What the request has added to its key's `tokens_per_minute` since the last call."""
        usage, owed = self.progress.usage, 0
        if self._owes_tokens(ended):
            owed = usage.prompt - usage.cached + usage.completion
        uncharged, self.charged_tokens = owed - self.charged_tokens, owed
        return uncharged

    def take_unmetered_usage(self, *, ended: bool) -> Counter[str]:
        """What the request has added to its key's usage since the last call. Tokens count when
        they would against a quota."""
        counts: Counter[str] = Counter()
        if self._owes_tokens(ended):
            counts.update({f"{kind}_tokens": n for kind, n in asdict(self.progress.usage).items()})
        if ended:
            counts["requests"] = 1
            counts["refusals"] = self.ending in (Ending.OVERLOADED, Ending.OVER_QUOTA)
            counts["waited_ms"] = round(1000 * self._waited_s())
        unmetered = counts - self.metered
        self.metered += unmetered
        return unmetered

    def _owes_tokens(self, ended: bool) -> bool:
        """The cached share is known only with the first token. Leaving before it does not make a
        prefill free, but an error of the server's does."""
        return self.first_token_s is not None or (ended and self.error is None)

    def _waited_s(self) -> float:
        """For a quota, for a place and in vLLM's queue."""
        if self.progress.phase is Phase.WAITING:
            return self.age_s - sum(self.seconds.values())
        return sum(self.waits.get(wait, 0.0) for wait in ("quota", Wait.ADMISSION, Wait.QUEUE))

    def log_line(self) -> str:
        """JSON in ASCII, so that no text of the caller's can break the line or drive a terminal."""
        exchange, progress, error = self.exchange, self.progress, self.error
        headers = exchange.headers
        client_id = headers.get(b"x-client-request-id") or headers.get(b"x-request-id", b"")
        line = {
            "event": "request",
            "id": exchange.id,
            "client_id": client_id[:MAX_LOGGED_CHARS].decode(errors="replace"),
            "trace_id": self.traceparent[3:35],
            "key": self.key.name,
            "api": self.api,
            "path": exchange.path[:MAX_LOGGED_CHARS],
            "status": self.status,
            "outcome": self.ending,
            "error": error and _describe(error),
            "phase": progress.phase not in (Phase.NEW, Phase.COMPLETE) and progress.phase.value,
            "tokens": progress.usage.prompt and asdict(progress.usage),
            "seconds": {name: round(seconds, 4) for name, seconds in self.times().items()},
            "failovers": progress.failovers,
            "finishes": progress.finishes,
            "calls": self._calls(),
            "adaptations": Counter(self.adaptations),
        }
        return json.dumps({name: value for name, value in line.items() if value})

    def span_attributes(self, model: str) -> Attributes:
        """Named by OpenTelemetry's conventions for HTTP and GenAI, where those have a name."""
        usage = self.progress.usage
        attributes: Attributes = {
            "http.request.method": self.exchange.method,
            "http.route": self.exchange.path,
            "http.response.status_code": self.status,
            "gen_ai.operation.name": "text_completion" if self.api == "completions" else "chat",
            "gen_ai.provider.name": "moonshot_ai",
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.response.id": self.exchange.id,
            "gen_ai.response.finish_reasons": list(map(str, self.progress.finishes)),
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.output_tokens": usage.completion,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
            "kimi.key": self.key.name,
            "kimi.outcome": self.ending.value,
            "kimi.failovers": self.progress.failovers,
            "kimi.adaptations": sorted(set(map(str, self.adaptations))),
        }
        times = {f"kimi.seconds.{name}": seconds for name, seconds in self.times().items()}
        if self.first_token_s is not None:
            times["gen_ai.response.time_to_first_chunk"] = self.first_token_s
        return {**attributes, **times}

    def times(self) -> dict[str, float]:
        times, age_s = self.waits, self.age_s
        if self.first_token_s is not None:
            times |= {"first_token": self.first_token_s, "decode": age_s - self.first_token_s}
        return times | {"total": age_s}

    def _calls(self) -> list[str]:
        return [":".join(filter(None, call)) for call in self.progress.calls[:MAX_LOGGED_CALLS]]


def _describe(error: ApiError) -> dict[str, object]:
    param = error.param and error.param[:MAX_LOGGED_CHARS]
    return {"status": error.status, "code": error.code, "param": param}
