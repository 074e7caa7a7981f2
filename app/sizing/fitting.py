"""Fits the step-time model to measured runs, and compares it with runs that the fit has not seen.

`measured_runs.csv` has figures from NVIDIA's `silicon_sample.csv`, in ai-dynamo/aiconfigurator
(Apache-2.0); the runs are those of SemiAnalysis's InferenceX. Each is Kimi K2.5 under vLLM, in a
closed loop. Left out are data-parallel rows, which repeat other rows' times, and one run that took
four times as long as its twin.
"""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from app.sizing.hardware import Layout
from app.sizing.step_time import Fit, StepTime, Work

HELD_OUT_USERS = (8, 32)
_MEAN_LENGTH = 0.9  # a run's lengths are uniform between 0.8 and 1 times those given
# Assuming ten requests a user, of which the first and the last meet half of the others' prefills.
_PREFILLS_MET = 0.9


@dataclass(frozen=True)
class MeasuredRun:
    gpu: str
    weights: str
    tensor: int
    prompt_tokens: int
    output_tokens: int
    users: int
    per_token_ms: float

    @property
    def is_held_out(self) -> bool:
        return self.users in HELD_OUT_USERS

    def modelled_ms(self, fit: Fit | None = None) -> float:
        """A stream's steps all decode, and while it lasts every other user has one prefill."""
        layout = Layout.of("k2.5", "", {"tensor_parallel_size": self.tensor})
        if self.weights == "fp4":  # vLLM's recipe gives that checkpoint an fp8 cache
            layout = Layout.of("k2.5", "nvfp4", {**layout.engine, "kv_cache_dtype": "fp8"})
        model = StepTime(layout, self.gpu, fit)
        prompt, output = _MEAN_LENGTH * self.prompt_tokens, _MEAN_LENGTH * self.output_tokens
        context = round(self.users * (prompt + output / 2))
        decode_s = model.seconds(Work(sequences=self.users, decode_context=context))
        mixed = Work(sequences=self.users - 1, decode_context=context).add_prefill(round(prompt), 0)
        prefills = _PREFILLS_MET * (self.users - 1)
        return 1000 * (decode_s + prefills * (model.seconds(mixed) - decode_s) / output)

    def error(self) -> float:
        return self.modelled_ms() / self.per_token_ms - 1


def measured_runs(gpu: str, weights: str) -> list[MeasuredRun]:
    rows = csv.DictReader(Path(__file__).with_name("measured_runs.csv").read_text().splitlines())
    runs = msgspec.convert(list(rows), list[MeasuredRun], strict=False)
    return [run for run in runs if (run.gpu, run.weights) == (gpu, weights)]


def fit_to(runs: list[MeasuredRun]) -> Fit:
    """By least squares of the relative errors. The time is linear in the two latencies and in the
    inverses of the two efficiencies."""
    inf = math.inf
    nothing = Fit(0, inf, inf, 0)
    units = Fit(1, inf, inf, 0), Fit(0, 1, inf, 0), Fit(0, inf, 1, 0), Fit(0, inf, inf, 1)
    measured = np.array([run.per_token_ms for run in runs])
    rest = np.array([run.modelled_ms(nothing) for run in runs])
    terms = np.array([[run.modelled_ms(unit) for run in runs] for unit in units]) - rest
    solution = np.linalg.lstsq((terms / measured).T, 1 - rest / measured, rcond=None)[0]
    layer_s, expert, matmul, prefill_s = map(float, solution)
    return Fit(layer_s, 1 / expert, 1 / matmul, prefill_s)
