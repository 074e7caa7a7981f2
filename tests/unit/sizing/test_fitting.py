"""The step-time model against measured runs."""

from dataclasses import astuple

import pytest

from app.sizing.fitting import fit_to, measured_runs
from app.sizing.hardware import Layout
from app.sizing.step_time import FITS, is_modelled
from app.standin import calibration
from tests.support import ROOT


@pytest.mark.parametrize(("gpu", "weights"), FITS)
def test_the_constants_come_from_some_runs_and_predict_the_others(gpu, weights):
    runs = measured_runs(gpu, weights)
    fit = fit_to([run for run in runs if not run.is_held_out])
    assert astuple(FITS[gpu, weights]) == pytest.approx(astuple(fit), rel=0.005)
    worst = max(abs(run.error()) for run in runs if run.is_held_out)
    assert worst < (0.10 if gpu == "H200" else 0.15)


def test_what_nobody_has_measured_is_not_modelled():
    int4 = Layout.of("k2.6", "", {"tensor_parallel_size": 8})
    assert is_modelled(int4, "h200")
    assert not is_modelled(int4, "H100")
    assert not is_modelled(int4.with_arguments(pipeline_parallel_size=2), "H200")
    assert not is_modelled(Layout.of("k2", "", {}), "H200")


def test_the_manual_shows_the_errors():
    assert calibration.tables() in (ROOT / "docs" / "sizing.md").read_text()
