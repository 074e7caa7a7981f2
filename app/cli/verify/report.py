"""Runs a check to its verdict, and presents the verdicts and speeds."""

import time
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from app.cli.client.http import RequestFailed
from app.cli.verify.checks import Check, Speeds
from app.cli.verify.examiner import CheckFailed, CheckSkipped, Examiner
from app.protocol.conversation import Json

MAX_REPORTED_CHARS = 2_000  # of one string in a failed exchange
SLOW_SHARE = 0.5


class CheckVerdict(StrEnum):
    PASS = "pass"
    FAIL = "FAIL"
    SKIP = "skip"


@dataclass(frozen=True)
class CheckResult:
    name: str
    verdict: CheckVerdict
    detail: str
    seconds: float
    request_ids: list[str]
    failed_exchange: object = field(default_factory=dict)

    def line(self) -> str:
        detail = self.detail
        if self.verdict is CheckVerdict.FAIL and self.request_ids:
            detail += f" (request {self.request_ids[-1]})"
        return f"{self.verdict}  {self.name:<16} {detail}"


def run_check(check: Check, session: Examiner) -> CheckResult:
    started, request_ids = time.monotonic(), session.connection.request_ids
    request_ids.clear()
    exchange: Json = {}
    try:
        if check.needs_kimi and not session.model.is_kimi:
            raise CheckSkipped("needs Kimi's weights, and this server runs a stand-in")
        verdict, detail = CheckVerdict.PASS, check.run()
    except CheckSkipped as reason:
        verdict, detail = CheckVerdict.SKIP, str(reason)
    except (CheckFailed, RequestFailed) as fault:
        verdict, detail, exchange = CheckVerdict.FAIL, str(fault), session.last_exchange
    return CheckResult(
        name=check.name,
        verdict=verdict,
        detail=detail,
        seconds=round(time.monotonic() - started, 2),
        request_ids=list(request_ids),
        failed_exchange=_shortened(exchange),
    )


def summary(results: list[CheckResult]) -> str:
    counts = Counter(result.verdict for result in results)
    passed, failed, skipped = (counts[verdict] for verdict in CheckVerdict)
    return f"{passed} passed, {failed} failed, {skipped} skipped"


def speed_line(name: str, measured: float, predicted: float) -> str:
    """Slowness is no failure: the prediction is a model, and other traffic slows a request."""
    line = f"{name:<8} " + (f"{measured:,.0f} tokens/s" if measured else "not measured")
    if measured and predicted:
        line += f", {measured / predicted:.0%} of the predicted {predicted:,.0f}"
        if measured < SLOW_SHARE * predicted:
            line += ": slow, unless the server is busy"
    return line


def speed_lines(measured: Speeds, predicted: Speeds) -> list[str]:
    return [
        speed_line("Prefill:", measured.prefill, predicted.prefill),
        speed_line("Decode:", measured.decode, predicted.decode),
    ]


def _shortened(value: object) -> object:
    if isinstance(value, dict):
        return {key: _shortened(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_shortened(member) for member in value]
    if isinstance(value, str) and len(value) > MAX_REPORTED_CHARS:
        return f"{value[:MAX_REPORTED_CHARS]}... ({len(value):,} characters)"
    return value
