"""Diagnostics for time units, input ranges and sentinels. Any other FitWarning fails a test."""

from dataclasses import replace

import numpy as np
import pytest
from plants import compute_zoh_response

import pyccnn
from pyccnn import DataError, FitWarning, Series
from pyccnn.data import plausibility
from pyccnn.data.layout import Layout

T = 0.1 * np.arange(300)
U = np.repeat(np.random.default_rng(0).uniform(-1, 1, 60), 5)
Y = compute_zoh_response(-np.eye(1), np.eye(1), [0], T, U)[:, 0]
TRAIN, PAST = Series(T, Y, U), Series(T[:200], Y[:200], U[:200])
MODEL, NO_TRAINING = pyccnn.NeuralODE(width=0, hidden=0), pyccnn.Training(iterations=0)


@pytest.fixture(scope="module")
def fit():
    return pyccnn.fit(TRAIN, MODEL, progress=False)


def push_samples(fit, t, u, y):
    stream = fit.stream()
    return [stream.push(*sample) for sample in zip(t, u, y, strict=True)]


def replace_rows(values, count, value):
    return np.concatenate([values[:150], np.full(count, value), values[150 + count :]])


def assert_warns_once(pattern, call):
    with pytest.warns(FitWarning, match=pattern) as caught:
        call()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("factor", [1000, 60, 1 / 60, 1 / 1000])
def test_other_time_unit_warns(fit, factor):
    series = Series(factor * T, Y, U)
    assert_warns_once("time unit", lambda: fit.score([TRAIN, series, series], 30))
    assert_warns_once("time unit", lambda: fit.simulate(Series(series.t, u=U)))
    assert_warns_once("time unit", lambda: fit.state(series))
    assert_warns_once("time unit", lambda: fit.stream().push(series.t, U, Y))
    assert_warns_once("time unit", lambda: push_samples(fit, series.t, U, Y))


@pytest.mark.parametrize("factor", [1000, 60])
def test_forecast_in_other_time_unit_warns(fit, factor):
    assert_warns_once("time unit", lambda: fit.forecast(PAST, factor * T[200:], lambda t: 0))
    with pytest.raises(FitWarning, match="time unit"):
        fit.forecast(PAST, factor * T[200:], U[200:])
    (stream := fit.stream()).push(PAST.t, PAST.u, PAST.y)
    assert_warns_once("time unit", lambda: stream.forecast(factor * T[200:], U[200:]))


def test_very_long_solve_raises(fit):
    (stream := fit.stream()).push(PAST.t, PAST.u, PAST.y)
    for call in (
        lambda: fit.simulate(Series(1e9 * T, Y, U)),
        lambda: fit.forecast(PAST, np.array(["2026-03-01"], "datetime64[s]"), lambda t: 0),
        lambda: fit.simulate(Series(T + 1.7e9, u=U, hold="zero"), initial=fit.state(PAST)),
        lambda: stream.push(1.7e9, 0.0),
        lambda: pyccnn.fit(Series(1e9 * T, Y, U), start=fit),
    ):
        with pytest.raises(DataError, match="time unit"):
            call()


@pytest.mark.parametrize("interval", [1e-4, 0.1 / 60, 0.01, 0.3, 1.0])
def test_other_sampling_rate_is_silent(fit, interval):
    t = np.arange(0, 20, interval)
    plausibility.check_records(fit.layout, [Series(t, np.sin(t) / 2, np.cos(t))])


def test_sparse_times_are_silent(fit):
    for t in [500], [30, 100, 1000], 20 + 6 * np.arange(1, 25):
        assert fit.forecast(PAST, t, lambda t: 0.5)[-1] == pytest.approx(0.5, abs=0.01)
    fit.simulate(Series(np.linspace(0, 100, 11), u=lambda t: float(t > 50)))


@pytest.mark.parametrize("has_ranges", [True, False])
def test_input_outside_training_range_warns(fit, has_ranges):
    fit = fit if has_ranges else replace(fit, layout=replace(fit.layout, input_ranges=()))
    pattern = "'u' reaches .* training range"
    assert_warns_once(pattern, lambda: fit.simulate(Series(T, Y, 5 * U)))
    assert_warns_once(pattern, lambda: fit.forecast(PAST, T[200:], lambda t: 10))
    assert_warns_once(pattern, lambda: push_samples(fit, T, 5 * U, Y))
    assert_warns_once(pattern, lambda: fit.linearize(u=10))
    fit.simulate(Series(T, Y, 1.5 * U))


def test_continued_training_extends_range(fit):
    larger = Series(T, 5 * Y, 5 * U)
    continued = pyccnn.fit(larger, training=NO_TRAINING, start=fit, progress=False)
    assert continued.score(larger, metric="nrmse") < 0.01


def test_pulses_and_heavy_tails_are_silent():
    rng = np.random.default_rng(0)
    pulses = [amplitude * (np.arange(300) % 100 == 7) for amplitude in (1, 999, 65535)]
    pairs = [(u, u) for u in pulses] + list(rng.standard_t(3, (50, 2, 300)))
    for train, test in pairs:
        plausibility.check_training_records([Series(T, Y, train)])
        plausibility.check_records(Layout.from_records([Series(T, Y, train)]), [Series(T, Y, test)])
    with pytest.warns(FitWarning, match="training range"):
        plausibility.check_records(
            Layout.from_records([Series(T, Y, pulses[0])]), [Series(T, Y, 5 * pulses[0])]
        )


@pytest.mark.parametrize(("value", "count"), [(-9999, 1), (-999.9, 20), (32767, 100)])
def test_sentinel_warns(fit, value, count):
    corrupted_u, corrupted_y = replace_rows(U, count, value), replace_rows(Y, count, value)
    for label, series in (
        ("Input 'u'", Series(T, Y, corrupted_u)),
        ("Output 'y'", Series(T, corrupted_y, U)),
    ):
        pattern = f"{label} is {value} in .* sentinel"
        assert_warns_once(pattern, lambda s=series: fit.score(s))
        assert_warns_once(pattern, lambda s=series: push_samples(fit, T, s.u, s.y))
        with pytest.raises(FitWarning, match=f"{label} is {value} in {count} sample"):
            pyccnn.fit([TRAIN, series], MODEL, progress=False)


def test_value_of_sentinel_within_data_is_silent():
    plausibility.check_training_records([Series(T, np.clip(1010 + 30 * Y, 999, None), U)])


def test_invalid_arguments_raise_package_errors(fit):
    for error, call in (
        (pyccnn.SettingError, lambda: fit.score(TRAIN, warm_up=3)),
        (pyccnn.SettingError, lambda: fit.plot_residuals(TRAIN, lags=-1)),
        (pyccnn.SettingError, lambda: pyccnn.compare([TRAIN], TRAIN)),
        (DataError, lambda: fit.forecast(PAST, [[30, 31], [32]], U[:2])),
        (DataError, lambda: fit.stream().push([[30, 31], [32]], U[:2])),
        (DataError, lambda: fit.rest(y=1e308)),
    ):
        with pytest.raises(error):
            call()
