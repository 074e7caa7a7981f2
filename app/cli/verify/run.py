"""One run of `kimi-serve verify`, from its options to its report."""

import json
import re
import sys
import uuid
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pydantic import ValidationError

from app.cli.client.http import EngineFacts, HttpClient, RequestFailed, ServedModel
from app.cli.verify.api_checks import ApiChecks
from app.cli.verify.cache_checks import CacheChecks
from app.cli.verify.examiner import CONCURRENT_REQUESTS, Check, Examiner
from app.cli.verify.report import CheckVerdict, run_check, summary
from app.cli.verify.speeds import Speed, measure_speeds
from app.config.document import load_config
from app.protocol.conversation import Json
from app.protocol.errors import ConfigError
from app.sizing.hardware import MODELS, Layout, gpu_memory_gib
from app.sizing.step_time import StepTime, is_modelled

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
    evict: bool


def verify(options: VerifyOptions) -> bool:
    """Prints each verdict as it comes, and returns whether no check failed."""
    step_time = _step_time_of_config(options.config, options.gpu)
    with HttpClient(options.url, options.key, options.timeout_s) as connection:

        def say(line: str) -> None:
            examiner.progress.clear()
            stream = sys.stderr if options.report == STANDARD_OUTPUT else sys.stdout
            print(connection.without_key(line), file=stream, flush=True)

        connection.wait_until_healthy(options.wait_s)
        model, (server, engine) = connection.served_model(), _about_the_server(connection)
        step_time = step_time or _step_time_of_server(model, engine)
        examiner = Examiner(connection, model, options.wait_s)
        tokens = min(options.long_prompt_tokens, model.context_length // 2)
        session = f"verify-{uuid.uuid4()}"
        speeds: list[Speed] = []
        checks = [  # the timed ones come last, when the Engine's kernels are warm
            *ApiChecks(examiner).all(),
            *CacheChecks(examiner, engine, tokens, session, options.evict).all(),
            Check("speed", partial(_time, examiner, step_time, tokens, session, options, speeds)),
        ]
        selected, results = _select(checks, options.only), []
        say(f"Server:  {connection.url} {json.dumps(server)}")
        say(f"Model:   {model.model_dump_json()}\n")
        for number, check in enumerate(selected, 1):
            examiner.progress.begin(f"[{number}/{len(selected)}] {check.name}")
            results.append(run_check(check, examiner, engine.arguments if engine else None))
            say(results[-1].line())

    if speeds:
        say("\n".join(["", *map(Speed.line, speeds)]))
        if not model.is_kimi:
            say("These are the speeds of a stand-in, not of Kimi on a GPU.")
        elif not (step_time or engine or options.config):
            say("Add --config and --gpu to compare these with the predicted speeds.")
    say(f"\n{summary(results)}")
    passed = all(result.verdict is not CheckVerdict.FAIL for result in results)
    if options.report:
        report = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "client_version": version("kimi-serve"),
            "server_version": server,
            "model": model.model_dump(),
            "gpu": options.gpu or (engine.gpu if engine else ""),
            "passed": passed,
            "checks": [asdict(result) for result in results],
            "tokens_per_s": [asdict(speed) for speed in speeds],
        }
        _write(options.report, connection.without_key(json.dumps(report, indent=2)))
    elif not passed:
        say("Add --report FILE for a report to attach to a bug.")
    return passed


def _time(
    examiner: Examiner,
    step_time: StepTime | None,
    tokens: int,
    session: str,
    options: VerifyOptions,
    speeds: list[Speed],
) -> str:
    """Adds to `speeds` as it goes, so that a failure keeps what was measured before it."""
    lengths, batch = [tokens], 1
    if options.report:
        longest = min(4 * tokens, examiner.model.context_length // 2)
        lengths, batch = sorted({tokens // 16, tokens // 4, tokens, longest}), CONCURRENT_REQUESTS
    for length in lengths:
        examiner.progress.note(f"{length:,} tokens")
        speeds += measure_speeds(examiner, step_time, length, batch, session)
    return f"timed at {', '.join(f'{length:,}' for length in lengths)} tokens"


def _step_time_of_config(config: str, gpu: str) -> StepTime | None:
    if bool(config) != bool(gpu):
        raise ConfigError("--config and --gpu predict the speeds together: pass both")
    if not config:
        return None
    settings = load_config(config).settings
    layout = Layout.of(settings.family, settings.model, settings.engine)
    gpu_memory_gib(gpu)  # refuses a name that is no GPU's
    return StepTime(layout, gpu) if is_modelled(layout, gpu) else None


def _step_time_of_server(model: ServedModel, engine: EngineFacts | None) -> StepTime | None:
    if engine and model.family in MODELS:
        layout = Layout.of(model.family, model.root, engine.arguments)
        for word in re.findall(r"\w+", engine.gpu):  # such as "NVIDIA B300 SXM6"
            if is_modelled(layout, word):
                return StepTime(layout, word)
    return None


def _select(checks: list[Check], names: list[str]) -> list[Check]:
    known = [check.name for check in checks]
    for name in names:
        if name not in known:
            raise ConfigError(f"there is no check {name!r}; use one of {', '.join(known)}")
    return [check for check in checks if not names or check.name in names]


def _about_the_server(connection: HttpClient) -> tuple[Json, EngineFacts | None]:
    try:
        server = connection.get("/version")
    except RequestFailed:  # a gateway may pass on only /v1
        return {}, None
    try:
        return server, EngineFacts.model_validate(server.get("engine"))
    except ValidationError:
        return server, None


def _write(destination: str, text: str) -> None:
    if destination == STANDARD_OUTPUT:
        print(text)
        return
    try:
        Path(destination).write_text(f"{text}\n")
    except OSError as error:
        print(text)  # the run took minutes, so its report is not thrown away
        raise ConfigError(f"cannot write {destination}: {error.strerror}") from None
