"""The Ingress's metrics. `docs/operations.md` explains each."""

import collections
import string
from urllib.parse import quote

from ray.util.metrics import Counter, Gauge, Histogram

from app.ingress.telemetry.record import RequestRecord
from app.util.metrics import open_requests

_SECONDS = [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]
_FAULTS = ("repetition", "empty")
_UNESCAPED = string.punctuation.replace("%", " ")
_COUNTERS = {
    "requests": ("Requests, by how they ended.", ("api", "outcome")),
    "tokens": ("Prompt, cached, completion and reasoning tokens.", ("kind",)),
    "key_requests": ("Requests, by the name of their key.", ("key", "outcome")),
    "key_tokens": ("Tokens, by the name of their key.", ("key", "kind")),
    "tool_calls": ("Tool calls, by outcome.", ("outcome", "reason")),
    "adaptations": ("Parts of requests that were left out or replaced.", ("kind",)),
    "faulty_turns": ("Turns that were ended for repetition, or were empty.", ("fault",)),
}


class IngressMetrics:
    """Counts are added up here and passed to Ray once a second, which costs less per request."""

    def __init__(self) -> None:
        self._counters = {name: Counter(f"kimi_{name}", *spec) for name, spec in _COUNTERS.items()}
        self._unflushed: collections.Counter[tuple[str, ...]] = collections.Counter()
        text = "Time to the first token: the total, and each wait in it."
        self._first_token = Histogram("kimi_first_token_seconds", text, _SECONDS, ("stage",))
        text = "1 while the keys file cannot be loaded, and the last good keys are in use."
        self._keys_file_broken = Gauge("kimi_keys_file_broken", text)

    def observe_first_token(self, record: RequestRecord) -> None:
        for stage, seconds in (record.waits | {"total": record.age_s}).items():
            self._first_token.observe(seconds, {"stage": stage})

    def count(self, record: RequestRecord) -> None:
        """Counts a request that has ended, in whatever way."""
        counts, key, usage = self._unflushed, record.key.name, record.progress.usage
        counts["requests", record.api, record.ending] += 1
        if key:
            counts["key_requests", key, record.ending] += 1
        for kind in usage.__struct_fields__:
            if tokens := getattr(usage, kind):
                counts["tokens", kind] += tokens
                counts["key_tokens", key, kind] += tokens
        for outcome, reason in record.progress.calls:
            counts["tool_calls", outcome, reason or "none"] += 1
        for adaptation in record.adaptations:
            counts["adaptations", adaptation] += 1
        for finish in record.progress.finishes:
            if finish in _FAULTS:
                counts["faulty_turns", finish] += 1

    def flush(self, *, open_count: int, keys_file_broken: bool) -> None:
        counts, self._unflushed = self._unflushed, collections.Counter()
        for (name, *labels), count in counts.items():
            tags = dict(zip(_COUNTERS[name][1], map(label, labels), strict=True))
            self._counters[name].inc(count, tags)
        open_requests().set(open_count, {"stage": "Ingress"})
        self._keys_file_broken.set(int(keys_file_broken))


def label(value: str) -> str:
    """Ray takes only ASCII, and a key's name can be any text."""
    return quote(value, safe=_UNESCAPED)
