"""Training uses every sample, discounts only gross outliers, and survives failing candidates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import pyccnn
from pyccnn import TDNN, NeuralODE, Series, Training, Unknown
from pyccnn.data.grid import Grid
from pyccnn.training import segments, shooting
from pyccnn.training.outliers import find_outliers

SECOND_ORDER = [2], [3, 4, 1]
LINEAR = NeuralODE(width=0, hidden=1)
EQUATIONS = pyccnn.Equations(
    lambda x, v, u, gain, damping: [v, (gain * u - x - damping * v) / 3],
    states=["x", "v"],
    inputs=["u"],
    parameters={"gain": Unknown(1.0), "damping": Unknown(2.0, lower=0)},
    outputs=["x"],
)


def make_record(u, noise=0.0, plant=SECOND_ORDER, interval=0.1):
    t = interval * np.arange(len(u))
    y = signal.lsim(plant, u, t, interp=False)[1]
    return Series(t, y + noise * np.random.default_rng(0).standard_normal(len(t)), u, "zero")


def make_staircase(sample_count, seed):
    return np.repeat(np.random.default_rng(seed).uniform(-1, 1, sample_count // 15), 15)


@pytest.mark.parametrize(("model", "step"), [(None, 10), (LINEAR, 5), (TDNN(width=0), 10)], ids=str)
def test_early_step_identifies_gain(model, step):
    train, test = (make_record(1.0 * (np.arange(200) >= k), e) for k, e in ((step, 0.01), (60, 0)))
    fit = pyccnn.fit(train, model, Training(restarts=1), progress=False)
    assert fit.score(test, warmup=40, metric="nrmse") < 0.05


@pytest.mark.parametrize("model", [LINEAR, TDNN(width=0)], ids=str)
@pytest.mark.parametrize(("length", "tolerance"), [(600, 5e-4), (40, 4e-3)])
def test_transient_start_does_not_bias_fit(model, length, tolerance):
    full_record = make_record(make_staircase(645, 0), 1e-4)
    rows = np.arange(37, 637).reshape(-1, length)
    records = [Series(full_record.t[k], full_record.y[k], full_record.u[k], "zero") for k in rows]
    fit = pyccnn.fit(records, model, progress=False)
    assert fit.score(make_record(make_staircase(300, 1)), 100, "nrmse") < tolerance


@given(st.integers(0, 1000), st.floats(1, 50), st.floats(0.5, 30), st.sampled_from([0, 4]))
def test_segments_score_every_observation(seed, length, lead, burn_in):
    rng, records = np.random.default_rng(seed), []
    for count in rng.integers(2, 400, 3):
        y = np.where(rng.random((count, 2)) < 0.4, np.nan, 1)
        y[[0, -1]] = 1
        records.append(Series(rng.exponential(1, count).cumsum(), y))
    grid = Grid.from_records(records, [], 2)
    unscored = ~np.isnan(grid.y).all(1)
    for _, scored, last in zip(*segments.cut_segments(grid, length, lead, burn_in), strict=True):
        unscored[scored : last + 1] = False
    assert not unscored.any()


@pytest.mark.parametrize("model", [LINEAR, TDNN(width=0), EQUATIONS], ids=str)
@pytest.mark.parametrize("errors", [(10, -10, 10, 8, 9), (1e6, 3, -3, 40, 2)])
def test_gross_outliers_are_discounted_and_reported(model, errors):
    clean, rows = make_record(make_staircase(300, 0), 0.01), [31, 77, 150, 151, 260]
    y = clean.y.copy()
    y[rows] += errors
    fit = pyccnn.fit(Series(clean.t, y, clean.u), model, progress=False)
    assert fit.history.outliers["sample"].tolist() == rows
    assert "5 outlier(s) at t = 3.1, 7.7" in str(fit)
    assert fit.score(make_record(make_staircase(300, 1)), 100, "nrmse") < 0.04


def test_outliers_are_kept_on_request():
    clean = make_record(make_staircase(300, 0), 0.01)
    series = Series(clean.t, clean.y + 30 * (np.arange(300) == 100), clean.u)
    fit = pyccnn.fit(series, EQUATIONS, Training(drop_outliers=False), progress=False)
    assert len(fit.history.outliers) == 0
    assert abs(fit.estimates["gain"] - 2) > 0.05


def test_pulse_responses_are_not_outliers():
    def make_pulse_record(seed, noise):
        rng, u = np.random.default_rng(seed), np.zeros(300)
        u[np.arange(15, 290, 25) + rng.integers(0, 8, 11)] = rng.uniform(0.5, 1.5, 11)
        return make_record(u, noise, ([1], [0.7, 1]), 1.0)

    fit = pyccnn.fit(make_pulse_record(0, 0.003), NeuralODE(width=0, hidden=0), progress=False)
    assert len(fit.history.outliers) == 0
    assert fit.score(make_pulse_record(1, 0), warmup=40, metric="nrmse") < 0.05


def test_peaks_after_doses_are_not_outliers():
    t, starts = 2.0 * np.arange(121), 1 + 24.0 * np.arange(10)
    elapsed = np.maximum(t[:, None] - starts, 0)
    responses = np.exp(-1.2 * np.maximum(elapsed - 1, 0)) - np.exp(-1.2 * elapsed)
    y = 100 / 12 * responses.sum(1) + 0.02 * np.random.default_rng(0).standard_normal(121)
    knots = np.unique([0, *starts, *(starts + 1), 240])
    model = pyccnn.Equations(
        lambda c, rate, k, volume: rate / volume - k * c,
        states=["c"],
        inputs=["rate"],
        parameters={"k": Unknown(0.5, lower=0), "volume": Unknown(5, lower=0.1)},
    )
    infusion = pyccnn.Signal(knots, 100.0 * np.isin(knots, starts), "zero")
    fit = pyccnn.fit(Series(t, y, infusion), model, progress=False)
    assert fit.estimates == pytest.approx({"k": 1.2, "volume": 10}, rel=0.03)


def test_model_error_is_not_an_outlier():
    rng, peaks = np.random.default_rng(0), 1.0 * (np.arange(300) % 25 == 7)
    noise, burst = 0.003 * rng.standard_normal(300), np.arange(300) > 250
    assert not find_outliers(1.6 * peaks + noise, peaks).any()
    assert not find_outliers(noise * (1 + 100 * burst), np.zeros(300))[255:].any()


def test_failing_candidates_are_skipped(monkeypatch):
    run = shooting.Shooting.run

    def fail_unless_linear(self, *arguments, **options):
        if self.system.structure.widths or self.system.structure.readout_width:
            raise pyccnn.DivergenceError("The candidate diverges.")
        return run(self, *arguments, **options)

    monkeypatch.setattr(shooting.Shooting, "run", fail_unless_linear)
    fit = pyccnn.fit(make_record(make_staircase(300, 0), 0.01), progress=False)
    assert fit.model.width == 0
    assert fit.score(make_record(make_staircase(300, 1)), 100, "nrmse") < 0.05
