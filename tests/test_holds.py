"""Default holds at discontinuities, and the hold "next"."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plants import make_fit_with_weights, make_multisine, make_times
from scipy.interpolate import CubicSpline
from scipy.signal import butter, lfilter

import pyccnn
from pyccnn import Series, Signal
from pyccnn.data.grid import Grid
from pyccnn.data.regular import build_regular_grid
from pyccnn.data.series import append_future

T = make_times(200, 0.1)
SMOOTH = make_multisine(0)
NOISE = np.random.default_rng(0).standard_normal(200)


def evaluate_midpoints(series, default_hold="cubic"):
    return np.polynomial.polynomial.polyval(
        0.5, Grid.from_records([series], [default_hold], 0).u[:-1, 0].T
    )


@pytest.fixture(scope="module")
def lag_fit():
    """A fit of dy/dt = u - y whose hold was chosen for a smooth input."""
    model = pyccnn.NeuralODE(width=0, hidden=0, rate=10)
    fit = make_fit_with_weights(model, Series(T, np.sin(T), SMOOTH(T)))
    fit.structure.split_parameters(fit.parameters)["linear"][1:, 0] = [-0.1, 0.1]
    assert fit.layout.holds == ("cubic",)
    return fit


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda t: 1.0 * (t >= T[50]), id="step"),
        pytest.param(lambda t: 1.0 * (t >= T[2]), id="early_step"),
        pytest.param(lambda t: 1.0 * ((t >= T[50]) & (t < T[51])), id="pulse"),
        pytest.param(lambda t: np.maximum(t - T[50], 0), id="ramp"),
        pytest.param(lambda t: np.abs(t - T[50]), id="kink"),
        pytest.param(lambda t: np.sign(NOISE)[np.searchsorted(T, t, "right") - 1], id="prbs"),
        pytest.param(lambda t: SMOOTH(t) + 0.2 * (t >= T[50]) - (t >= T[65]), id="smooth_steps"),
        pytest.param(lambda t: SMOOTH(t) + ((t >= T[50]) & (t < T[51])), id="smooth_pulse"),
        pytest.param(lambda t: SMOOTH(t) + ((t >= T[50]) & (t < T[52])), id="smooth_two_samples"),
        pytest.param(lambda t: SMOOTH(t) + ((t >= T[50]) & (t < T[54])), id="smooth_four_samples"),
        pytest.param(lambda t: (t >= T[50]) * np.exp(T[50] - t), id="decay"),
    ],
)
def test_default_cubic_hold_does_not_ring(function):
    midpoints, series = T[:-1] + 0.05, Series(T, u=function(T))
    assert_allclose(evaluate_midpoints(series), function(midpoints), atol=0.03)
    assert_allclose(evaluate_midpoints(series)[:49], function(midpoints[:49]), atol=1e-4)


def test_noisy_staircase_does_not_ring():
    levels = np.repeat(np.arange(50) % 3, 4)
    actual = evaluate_midpoints(Series(T, u=levels + 0.002 * NOISE))
    assert_allclose(actual, levels[:-1], atol=0.02)


@pytest.mark.parametrize("is_uneven", [False, True])
@pytest.mark.parametrize("sample_count", [2, 3, 4, 9, 200])
def test_smooth_and_noisy_inputs_keep_spline(sample_count, is_uneven):
    t = make_times(200, 0.1, is_uneven)
    band_limited, bump = lfilter(*butter(4, 0.3), NOISE), np.exp(-((t - 10) ** 2))
    for values in SMOOTH(t), SMOOTH(t) + 0.05 * NOISE, band_limited, bump:
        times, u = t[-sample_count:], values[-sample_count:]
        expected = CubicSpline(times, u)((times[1:] + times[:-1]) / 2)
        assert_allclose(evaluate_midpoints(Series(times, u=u)), expected, atol=1e-10)


def test_explicit_cubic_hold_is_kept():
    u = 1.0 * (T > 5)
    actual = evaluate_midpoints(Series(T, u=u, hold="cubic"), "zero")
    assert_allclose(actual, CubicSpline(T, u)(T[:-1] + 0.05), atol=1e-10)


@pytest.mark.parametrize("t", [[0, 2.5, 4.9, 5, 7.5, 10], [0, 5, 10], np.arange(41) / 4], ids=len)
def test_step_after_fit_on_smooth_input(lag_fit, t):
    t = np.array(t)
    u, expected = 1.0 * (t >= 5), np.maximum(1 - np.exp(5 - t), 0)
    assert_allclose(lag_fit.simulate(Series(t, u=u)), expected, atol=1e-6)
    past = Series(T - T[-1] - 0.1, 0 * T, SMOOTH(T) * (T < 15))
    assert_allclose(lag_fit.forecast(past, t, u), expected, atol=1e-6)
    if len(t) > 3:
        assert_allclose(lag_fit.stream(lag_fit.rest()).push(t, u), expected, atol=1e-6)


@pytest.mark.parametrize("future", [np.full(20, 50.0), lambda t: 50.0], ids=["samples", "function"])
def test_future_inputs_do_not_change_past(lag_fit, future):
    past = Series(T[:100], T[:100], SMOOTH(T[:100]))
    combined = append_future(past, Series(T[100:120], u=future))
    past_grid, combined_grid = (
        Grid.from_records([series], ["cubic"], 1) for series in (past, combined)
    )
    assert_array_equal(combined_grid.u[:99], past_grid.u[:99])
    assert_allclose(build_regular_grid(lag_fit.layout, [combined], "TDNN").u[:100, 0, 0], past.u)


def test_pulse_between_sparse_forecast_times_is_found(lag_fit):
    past = Series(T - T[-1], 0 * T, 0 * T)
    actual = lag_fit.forecast(past, [200], lambda t: float(196.9 <= t < 197.1))
    assert_allclose(actual, np.exp(-2.9) - np.exp(-3.1), atol=1e-6)


def test_slow_tdnn_starts_at_rest_under_first_input():
    model, training = pyccnn.TDNN(window=0.1, width=0), pyccnn.Training(iterations=0, scale=False)
    fit = pyccnn.fit(Series(T, np.sin(T), SMOOTH(T)), model, training, progress=False)
    parameters = np.zeros_like(fit.parameters)
    fit.structure.split_parameters(parameters)["linear"][1:3, 0] = [0.999, 0.001]
    assert_allclose(
        replace(fit, parameters=parameters).simulate(Series(T, u=0 * T + 1)), 1, atol=1e-6
    )


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_next_hold_integral_and_feedthrough(origin):
    t, u = origin + np.array([0, 1, 3, 4, 8]), np.array([5, 1, 1, -2, 3])
    model = pyccnn.Equations(lambda u: u, ["x"], ["u"], outputs=lambda x, u: x + 10 * u)
    expected = np.array([0, 1, 3, 1, 13]) + 10 * u
    assert_allclose(pyccnn.solve(model, t, u, "next").y, expected, atol=1e-4)
    # A signal's first sample also covers the interval before it.
    actual = pyccnn.solve(model, t, Signal(t[1:], u[1:], "next")).y
    assert_allclose(actual[1:], expected[1:], atol=1e-4)


def test_next_hold_in_fit_forecast_and_stream():
    u, decay = np.repeat(NOISE[:50], 4), np.exp(-0.1)
    u[0] = 2
    y = lfilter([1 - decay], [1, -decay], u, zi=[decay * u[0]])[0]
    model = pyccnn.NeuralODE(width=0, hidden=0)
    fit = pyccnn.fit(Series(T, y, u, "next"), model, progress=False)
    assert_allclose(fit.simulate(Series(T, u=u)), y, atol=5e-3)
    assert_allclose(
        fit.forecast(Series(T[:100], y[:100], u[:100]), T[100:], u[100:]), y[100:], atol=5e-3
    )
    assert_allclose(fit.stream().push(T, u, np.where(T < 1, y, np.nan))[10:], y[10:], atol=5e-3)
    samples = build_regular_grid(fit.layout, [Series(T, y, u)], "TDNN").u[:, 0, 0]
    assert_allclose(samples * fit.layout.scales[1] + fit.layout.offsets[1], u)
