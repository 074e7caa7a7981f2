"""Prints the error of the step-time model against published runs of vLLM.

    python -m app.standin.calibration

The first table is of the runs in `app/sizing/fitting.py`. No figure of the second is fitted. Its
K2 Thinking runs are from `moonshotai/Kimi-K2-Think.md` in vllm-project/recipes, and the others from
vLLM's blog posts of 26 May and 27 July 2026, whose GB200 and GB300 are taken for B200 and B300.
"""

from collections import deque
from dataclasses import dataclass

from app.sizing.fitting import measured_runs
from app.sizing.hardware import Layout
from app.sizing.step_time import FITS, StepTime, Work

_PROMPT_TOKENS = 8_000  # in both K2 Thinking runs
_SHORT_CONTEXT = 1_000  # the blog posts do not state theirs


@dataclass(frozen=True)
class Comparison:
    run: str
    figure: str
    published: float
    modelled: float

    @property
    def error(self) -> float:
        return self.modelled / self.published - 1


@dataclass
class _Request:
    length: int  # of the prompt and the whole output
    computed: int = 0


def _model(family: str, gpu: str, **engine: object) -> StepTime:
    checkpoint = "" if gpu == "H200" else "nvfp4"
    return StepTime(Layout.of(family, checkpoint, {"tensor_parallel_size": 8} | engine), gpu)


def _simulate(model: StepTime, outputs: list[int], cache_tokens: int) -> tuple[float, float]:
    """The duration and the mean time to first token of requests that all arrive at once. They are
    served in order with chunked prefill, and each reserves its whole length in the cache."""
    waiting = deque(_Request(_PROMPT_TOKENS + output) for output in outputs)
    running: list[_Request] = []
    now = first_tokens = 0.0
    while waiting or running:
        free = cache_tokens - sum(request.length for request in running)
        while waiting and waiting[0].length <= free:
            free -= waiting[0].length
            running.append(waiting.popleft())
        work, budget, prefilled = Work(), model.batch_tokens, 0
        for request in running:
            if request.computed >= _PROMPT_TOKENS:
                count = 1
                work.sequences += 1
                work.decode_context += request.computed
            else:
                count = min(budget, _PROMPT_TOKENS - request.computed)
                work.add_prefill(count, request.computed)
                prefilled += request.computed + count == _PROMPT_TOKENS
            request.computed += count
            budget -= count
            if not budget:
                break
        now += model.seconds(work)
        first_tokens += now * prefilled
        running = [request for request in running if request.computed < request.length - 1]
    return now, first_tokens / len(outputs)


def _mixed_outputs(requests: int, tokens: int) -> list[int]:
    """The K2 Thinking runs let replies end early, and publish only their total. Their median
    time per output token shows that most were short, so these are 20 or the limit of 4,000."""
    share = (tokens / requests - 20) / (4_000 - 20)
    return [4_000 if int((i + 1) * share) > int(i * share) else 20 for i in range(requests)]


def _k2_thinking() -> list[Comparison]:
    rows = []
    for dcp, cache, requests, tokens, duration, ttft, median_ms, p99_ms, peak in [
        (1, 715_072, 998, 388_750, 800.26, 271.2, 38.04, 490.93, 2_100),
        (8, 5_721_088, 994, 438_872, 631.35, 227.8, 43.97, 483.37, 2_618),
    ]:
        run = "K2 Thinking, 8 H200, TP8" + (" DCP8" if dcp > 1 else "")
        model = _model("k2-thinking", "H200", decode_context_parallel_size=dcp)
        batch = round(peak * median_ms / 1000)
        context = min(10_000, cache // batch)
        full = Work(sequences=batch, decode_context=batch * context)
        full.add_prefill(model.batch_tokens - batch, 0)
        seconds, first_token = _simulate(model, _mixed_outputs(requests, tokens), cache)
        decode_ms = model.decode_seconds(batch, context) * 1000
        rows += [
            Comparison(run, "decode step (median ITL), ms", median_ms, decode_ms),
            Comparison(run, "full step (P99 ITL), ms", p99_ms, model.seconds(full) * 1000),
            Comparison(run, "duration, s", duration, seconds),
            Comparison(run, "mean time to first token, s", ttft, first_token),
        ]
    return rows


def _one_user() -> list[Comparison]:
    def speed(family: str, gpu: str, gpus: int, drafts: int = 0) -> float:
        speculation = {"num_speculative_tokens": drafts}
        model = _model(family, gpu, tensor_parallel_size=gpus, speculative_config=speculation)
        return 1 / model.decode_seconds(1, _SHORT_CONTEXT)

    rate = "one user, tokens/s"
    gain = speed("k2.6", "B200", 4, drafts=3) / speed("k2.6", "B200", 4)
    return [
        Comparison("K3, GB300, TP8", rate, 111, speed("k3", "B300", 8)),
        Comparison("K3, GB300, TP16", rate, 118, speed("k3", "B300", 16)),
        Comparison("K3, GB300, TP8, DSpark", rate, 331, speed("k3", "B300", 8, drafts=7)),
        Comparison("K2.6, GB200, TP4, EAGLE 3.1", "one user, gain from drafts", 2.03, gain),
    ]


def tables() -> str:
    lines = ["| GPU | Weights | Runs fitted | Their errors | Runs held out | Their errors |"]
    lines.append("|---" * 6 + "|")
    for gpu, weights in FITS:
        runs, line = measured_runs(gpu, weights), f"| {gpu} | {weights} |"
        for held_out in (False, True):
            errors = [run.error() for run in runs if run.is_held_out == held_out]
            line += f" {len(errors)} | {min(errors):+.0%} to {max(errors):+.0%} |"
        lines.append(line)
    lines += ["", "| Run | Figure | Published | Modelled | Error |", "|---" * 5 + "|"]
    lines += [
        f"| {r.run} | {r.figure} | {r.published:.3g} | {r.modelled:.3g} | {r.error:+.0%} |"
        for r in _k2_thinking() + _one_user()
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(tables())
