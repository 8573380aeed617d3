"""Released model files of the less common forms. Never regenerate the files or their results."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyccnn

DIRECTORY = Path(__file__).with_name("models") / "format-1" / "forms"
DATA, EXPECTED = np.load(DIRECTORY.parent / "expected.npz"), np.load(DIRECTORY / "expected.npz")


def load_model(name):
    return pyccnn.load(DIRECTORY / f"{name}.ccnn")


def make_dated_series():
    dates = pd.date_range("2026-03-01", periods=len(DATA["t"]), freq="min")
    columns = {"when": dates, "force": DATA["u"], "position": DATA["y"], "energy": DATA["y"] ** 2}
    return pyccnn.from_frame(pd.DataFrame(columns), time="when", inputs="force", hold="zero")


@pytest.mark.parametrize("name", sorted(path.stem for path in DIRECTORY.glob("*.ccnn")))
def test_released_model_reproduces_simulation(name):
    fit, series = load_model(name), pyccnn.Series(DATA["t"], DATA["y"], DATA["u"])
    assert_array_equal(fit.parameters, EXPECTED[f"{name}.parameters"])
    series = make_dated_series() if name == "named_ensemble" else series
    assert_allclose(fit.simulate(series, 40), EXPECTED[name], atol=1e-4)


def test_released_spline_reproduces_values():
    actual = load_model("spline").term("spring", np.linspace(-1, 1, 5))
    assert_allclose(actual, EXPECTED["spline.term"], atol=1e-12)


def test_released_estimates_keep_one_value_per_record():
    fit = load_model("several_records")
    assert_array_equal(fit.estimates["v"], EXPECTED["several_records.estimates"])
    assert_array_equal(fit.standard_errors["v"], EXPECTED["several_records.standard_errors"])


def test_released_ensemble_reproduces_quantiles():
    series = make_dated_series()
    past, future = series.split(at=series.t[60])
    actual = load_model("named_ensemble").forecast(past, future.t, future.u, [0.1, 0.9])
    assert_allclose(actual, EXPECTED["named_ensemble.quantiles"], atol=1e-4)
