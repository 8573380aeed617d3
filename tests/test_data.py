"""Series, signals and grids."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plants import make_multisine, make_times
from scipy.interpolate import CubicSpline

import pyccnn
from pyccnn import DataError, Series, SettingError, Signal
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.piecewise import fit_causal_cubic
from pyccnn.data.statistics import DataStatistics

T = np.arange(5.0)
time_arrays = st.lists(st.floats(0.01, 3), min_size=4, max_size=30).map(np.cumsum)


def evaluate_input(grid, origin, theta):
    """Return the times and the input values at the fraction `theta` of each interval."""
    t = origin + grid.t[:-1] + theta * np.diff(grid.t)
    return t, np.polynomial.polynomial.polyval(theta, grid.u[:-1, 0].T)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 2, 1], [1, 2, 3]), DataError, r"not sorted: t\[2\]"),
        (([0, 1, 1], [1, 2, 3]), DataError, r"t\[2\] repeats"),
        (([0, np.nan], [1, 2]), DataError, r"t\[1\] is nan"),
        (([], []), DataError, "at least one"),
        ((T, np.ones(4)), DataError, r"\(4,\), but there are 5"),
        ((T, np.ones((2, 5))), DataError, r"Pass y\.T"),
        ((T, [0, 1, np.inf, 3, 4]), DataError, r"y\[2\] is inf"),
        ((T, list("abcde")), DataError, "real numbers"),
        ((T, T * 1j), DataError, "imaginary"),
        ((T, T, [0, 1, np.nan, 3, 4]), DataError, r"u\[2\] is nan"),
        ((T, T, Signal([0, 3], [1, 2], "linear")), DataError, "ends at t=3"),
        ((T, T, Signal([0, 1], [1, 2], "zero")), DataError, "ends at t=1"),
        ((T, T, Signal([1, 9], [1, 2], "zero")), DataError, "starts at t=1"),
        ((T, T, lambda t: np.nan), DataError, "must be finite"),
        ((T, T, T, "zoh"), SettingError, "Unknown hold"),
    ],
)
def test_invalid_series(arguments, error, message):
    with pytest.raises(error, match=message):
        Series(*arguments)


def test_series_copies_arrays():
    y = np.ones(5)
    series = Series(T, y)
    y[0] = 7
    assert series.y[0] == 1


def test_masked_outputs_are_unobserved():
    assert np.isnan(Series(T, np.ma.masked_equal(T, 2)).y).tolist() == [0, 0, 1, 0, 0]


def test_dates_become_seconds():
    dates = np.array(["1970-01-01T00:01", "1970-01-02"], dtype="datetime64[m]")
    assert Series(dates, [1, 2]).t.tolist() == [60, 86400]


@given(time_arrays, st.integers(1, 3))
def test_split_preserves_samples(t, row):
    past, future = Series(t, 2 * t, [3 * t, np.sin], "linear").split(at=t[row])
    assert len(past) == row
    assert past.input_count == future.input_count == 2
    np.testing.assert_array_equal(np.append(past.y, future.y), 2 * t)
    np.testing.assert_array_equal(np.append(past.u[0], future.u[0]), 3 * t)


@given(time_arrays, time_arrays, st.sampled_from(["zero", "linear", "cubic"]), st.floats(0.1, 0.9))
def test_input_on_merged_grid(t, knots, hold, theta):
    knots = np.concatenate([[0], knots, [max(t[-1], knots[-1]) + 1]])
    values = np.cos(3 * knots)
    times, u = evaluate_input(
        Grid.from_records([Series(t, u=Signal(knots, values, hold))], [None], 0), t[0], theta
    )
    expected = {
        "zero": values[np.searchsorted(knots, times) - 1],
        "linear": np.interp(times, knots, values),
        "cubic": CubicSpline(knots, values)(times),
    }
    np.testing.assert_allclose(u, expected[hold], atol=1e-9)


def test_times_within_rounding_are_merged():
    t = np.arange(100) * 0.1
    grid = Grid.from_records(
        [Series(t, u=Signal(np.arange(100) / 10, np.arange(100), "zero"))], [None], 0
    )
    assert grid.u.ravel().tolist() == list(range(100))


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_function_tabulation_accuracy(origin):
    def f(t):
        return np.sin(3 * (t - origin)) + np.abs(t - origin - 4.321)

    times, u = evaluate_input(
        Grid.from_records([Series(origin + make_times(50), u=f)], [None], 0), origin, 0.37
    )
    np.testing.assert_allclose(u, f(times), atol=2e-5 if origin else 1e-10)


def test_noisy_function_is_rejected(monkeypatch):
    monkeypatch.setattr("pyccnn.data.tabulation.MAX_SPLIT_COUNT", 500)
    rng = np.random.default_rng(0)
    with pytest.raises(pyccnn.DataError, match="too rough"):
        Grid.from_records([Series(T, u=lambda t: rng.random())], [None], 0)


def test_output_interpolation_is_causal():
    t = make_times(30, uneven=False)
    cubic = np.polynomial.Polynomial([1, -2, 0.5, 0.3])
    pieces = fit_causal_cubic(np.diff(t), cubic(t))[:, 0]
    midpoints = np.polynomial.polynomial.polyval(0.5, pieces[2:-1].T)
    np.testing.assert_allclose(midpoints, cubic(t[2:-1] + 0.1))
    np.testing.assert_array_equal(
        fit_causal_cubic(np.diff(t[:20]), cubic(t[:20]))[:19, 0], pieces[:19]
    )


def test_default_hold():
    rng, t = np.random.default_rng(0), make_times(400)
    staircase, times_with_gap = np.repeat(rng.standard_normal(80), 5), np.append(t[:-1], 81.5)
    for times, u, hold in (
        (t, staircase, "zero"),
        (t, staircase + 0.005 * rng.standard_normal(400), "zero"),
        (t, rng.standard_normal(400), "zero"),
        (t, make_multisine(0)(t), "cubic"),
        (t, np.clip(make_multisine(0)(t), -0.3, 0.3), "cubic"),
        (times_with_gap, make_multisine(0)(times_with_gap), "linear"),
    ):
        assert Layout.from_records([Series(times, t, u)]).holds == (hold,)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("omega", [0.02, 0.9])
def test_characteristic_frequency_of_sinusoid(omega, noise):
    t = np.arange(5000.0)
    y = np.sin(omega * t) + noise * np.random.default_rng(0).standard_normal(5000)
    assert DataStatistics.from_grid(
        Grid.from_records([Series(t, y)], [], 1)
    ).characteristic_frequency == pytest.approx(omega, rel=0.15)
