"""One run of `kimi-serve verify`, from its options to its report."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from app.cli.client.http import HttpClient, RequestFailed
from app.cli.verify.checks import Check, Checks, Speeds
from app.cli.verify.examiner import Examiner
from app.cli.verify.report import CheckVerdict, run_check, speed_lines, summary
from app.config.document import load_config
from app.protocol.conversation import Json
from app.protocol.errors import ConfigError
from app.sizing.step_time import StepTime

STANDARD_OUTPUT = "-"


@dataclass(frozen=True)
class VerifyOptions:
    url: str
    key: str
    config: str
    gpu: str
    report: str
    only: list[str]
    wait_s: float
    timeout_s: float
    long_prompt_tokens: int


def verify(options: VerifyOptions) -> bool:
    """Prints each verdict as it comes, and returns whether no check failed."""
    predict = _predictor(options.config, options.gpu)
    with HttpClient(options.url, options.key, options.timeout_s) as connection:

        def say(line: str) -> None:
            stream = sys.stderr if options.report == STANDARD_OUTPUT else sys.stdout
            print(connection.without_key(line), file=stream, flush=True)

        connection.wait_until_healthy(options.wait_s)
        model, server_version = connection.served_model(), _server_version(connection)
        session = Examiner(connection, model)
        checks = Checks(session, options.long_prompt_tokens)
        selected = _select(checks.all(), options.only)
        say(f"Server:  {connection.url} {json.dumps(server_version)}")
        say(f"Model:   {model.model_dump_json()}\n")
        results = []
        for check in selected:
            results.append(run_check(check, session))
            say(results[-1].line())

    predicted = predict(checks.measured_prompt_tokens)
    say("\n".join(["", *speed_lines(checks.speeds, predicted)]))
    if not model.is_kimi:
        say("These are the speeds of a stand-in, not of Kimi on a GPU.")
    elif not options.config:
        say("Add --config and --gpu to compare these with the predicted speeds.")
    say(f"\n{summary(results)}")
    passed = all(result.verdict is not CheckVerdict.FAIL for result in results)
    if options.report:
        report = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "client_version": version("kimi-serve"),
            "server_version": server_version,
            "model": model.model_dump(),
            "gpu": options.gpu,
            "passed": passed,
            "checks": [asdict(result) for result in results],
            "long_prompt_tokens": checks.measured_prompt_tokens,
            "measured_tokens_per_s": asdict(checks.speeds),
            "predicted_tokens_per_s": asdict(predicted),
        }
        _write(options.report, connection.without_key(json.dumps(report, indent=2)))
    elif not passed:
        say("Add --report FILE for a report to attach to a bug.")
    return passed


def _predictor(config: str, gpu: str) -> Callable[[int], Speeds]:
    """The predicted speeds by a prompt's length. Bad options raise now, before any check runs."""
    if not config and not gpu:
        return lambda prompt_tokens: Speeds()
    if not (config and gpu):
        raise ConfigError("--config and --gpu predict the speeds together: pass both")
    steps = StepTime.for_layout(load_config(config).settings, gpu)
    return lambda prompt_tokens: Speeds(
        prefill=prompt_tokens / steps.prefill_seconds(prompt_tokens),
        decode=1 / steps.decode_seconds(sequences=1, context=prompt_tokens),
    )


def _select(checks: list[Check], names: list[str]) -> list[Check]:
    known = [check.name for check in checks]
    for name in names:
        if name not in known:
            raise ConfigError(f"there is no check {name!r}; use one of {', '.join(known)}")
    return [check for check in checks if not names or check.name in names]


def _server_version(connection: HttpClient) -> Json:
    try:
        return connection.get("/version")
    except RequestFailed:  # an earlier release, or a gateway that passes on only /v1
        return {}


def _write(destination: str, text: str) -> None:
    if destination == STANDARD_OUTPUT:
        print(text)
        return
    try:
        Path(destination).write_text(f"{text}\n")
    except OSError as error:
        print(text)  # the run took minutes, so its report is not thrown away
        raise ConfigError(f"cannot write {destination}: {error.strerror}") from None
