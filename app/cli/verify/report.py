"""Runs a check to its verdict, and presents the verdicts."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from app.cli.client.http import RequestFailed, ServerFull
from app.cli.verify.advice import first_to_try
from app.cli.verify.examiner import Check, CheckFailed, CheckSkipped, Examiner, Garbled
from app.protocol.conversation import Json

MAX_REPORTED_CHARS = 2_000  # of one string in a failed exchange


class CheckVerdict(StrEnum):
    PASS = "pass"
    FAIL = "FAIL"
    SKIP = "skip"
    FULL = "full"  # the server had no room for the check


@dataclass(frozen=True)
class CheckResult:
    name: str
    verdict: CheckVerdict
    detail: str
    try_first: str
    seconds: float
    request_ids: list[str]
    failed_exchange: object

    def line(self) -> str:
        detail = self.detail
        if self.verdict is CheckVerdict.FAIL and self.request_ids:
            detail += f" (request {self.request_ids[-1]})"
        if self.try_first:
            detail += f"\n{'':<24}Try first: {self.try_first}"
        return f"{self.verdict}  {self.name:<17} {detail}"


def run_check(check: Check, examiner: Examiner, arguments: Json | None) -> CheckResult:
    """`arguments` are the server's engine arguments, if they are known."""
    started, request_ids = time.monotonic(), examiner.connection.request_ids
    request_ids.clear()
    exchange: Json = {}
    try_first = ""
    try:
        if check.needs_kimi and not examiner.model.is_kimi:
            raise CheckSkipped("needs Kimi's weights, and this server runs a stand-in")
        verdict, detail = CheckVerdict.PASS, check.run()
    except CheckSkipped as reason:
        verdict, detail = CheckVerdict.SKIP, str(reason)
    except ServerFull as refusal:
        verdict, detail = CheckVerdict.FULL, str(refusal)
    except (CheckFailed, RequestFailed) as fault:
        verdict, detail, exchange = CheckVerdict.FAIL, str(fault), examiner.last_exchange
        if isinstance(fault, CheckFailed):
            try_first = first_to_try(check.name, isinstance(fault, Garbled), arguments)
    return CheckResult(
        name=check.name,
        verdict=verdict,
        detail=detail,
        try_first=try_first,
        seconds=round(time.monotonic() - started, 2),
        request_ids=request_ids[threading.get_ident()],
        failed_exchange=_shortened(exchange),
    )


def summary(results: list[CheckResult]) -> str:
    counts = Counter(result.verdict for result in results)
    passed, failed, skipped, full = (counts[verdict] for verdict in CheckVerdict)
    line = f"{passed} passed, {failed} failed, {skipped} skipped"
    if full:
        line += (
            f", {full} not run: the server is full, or the key has used its quota. That is no "
            "fault. Add --wait SECONDS to queue for a place."
        )
    return line


def _shortened(value: object) -> object:
    if isinstance(value, dict):
        return {key: _shortened(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_shortened(member) for member in value]
    if isinstance(value, str) and len(value) > MAX_REPORTED_CHARS:
        return f"{value[:MAX_REPORTED_CHARS]}... ({len(value):,} characters)"
    return value
