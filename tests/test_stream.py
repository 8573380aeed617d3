"""Streams, against the batch calls."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest
from plants import simulate_duffing

import pyccnn
from pyccnn import CCNN, Series, Solver, Training
from pyccnn.engines.selection import EMBEDDED

TRAIN, TEST = simulate_duffing(600), simulate_duffing(150, seed=1, uneven=True)
FINE_SOLVER = Solver("Tsit5", dt=0.05)


def make_fit(hold="causal", output_count=1, restarts=None, **form):
    y = np.c_[TRAIN.y, np.roll(TRAIN.y, 1)] if output_count == 2 else TRAIN.y
    model = CCNN(window=1.5, order=4, width=3, hidden=1, **form)
    training = Training(iterations=10, restarts=restarts)
    fit = pyccnn.fit(Series(TRAIN.t, y, TRAIN.u, hold), model, training, progress=False)
    return dataclasses.replace(fit, solver=FINE_SOLVER)


@pytest.fixture(scope="module")
def fit():
    return make_fit()


@pytest.mark.parametrize(
    "settings",
    [{"hold": "zero"}, {"hold": "linear"}, {}, {"levels": 2}, {"time_degree": 1}, {"restarts": 3}],
    ids=str,
)
def test_stream_matches_batch(settings, engine):
    fit = dataclasses.replace(make_fit(**settings), engine=engine)
    y = np.where(np.arange(150) < 40, TEST.y, np.nan)
    expected = fit.simulate(Series(TEST.t + 99, y, TEST.u), warmup=40)
    chunked_stream, scalar_stream = fit.stream(), fit.stream()
    parts = [
        chunked_stream.push(TEST.t[r] + 99, TEST.u[r], y[r])
        for r in np.split(np.arange(150), [7, 90])
    ]
    scalar_outputs = [
        scalar_stream.push(*sample) for sample in zip(TEST.t + 99, TEST.u, y, strict=True)
    ]
    np.testing.assert_array_equal(np.concatenate(parts), scalar_outputs)
    np.testing.assert_allclose(scalar_outputs[40:], expected[40:], atol=1e-9)


def test_push_matches_one_step_forecast():
    fit, rng = make_fit(output_count=2), np.random.default_rng(0)
    y = np.where(rng.random((150, 2)) < 0.3, np.nan, np.c_[TEST.y, np.roll(TEST.y, 1)])
    y[0] = TEST.y[0]
    pushed = fit.stream().push(TEST.t, TEST.u, y)
    assert np.isnan(pushed[0]).all()
    for row in 20, 77, 149:
        past = Series(TEST.t[:row], y[:row], TEST.u[:row])
        expected = fit.forecast(past, TEST.t[row : row + 1], TEST.u[row : row + 1])[0]
        np.testing.assert_allclose(pushed[row], expected, atol=1e-4)


def test_forecast_does_not_advance_stream(fit):
    stream = fit.stream()
    stream.push(TEST.t[:40], TEST.u[:40], TEST.y[:40])
    forecast = stream.forecast(TEST.t[40:], TEST.u[40:])
    np.testing.assert_array_equal(forecast, stream.push(TEST.t[40:], TEST.u[40:]))


def test_stream_from_state(fit):
    expected = fit.simulate(Series(TEST.t, u=TEST.u), initial=fit.rest())
    np.testing.assert_allclose(fit.stream(fit.rest()).push(TEST.t, TEST.u), expected, atol=1e-8)


def test_observation_after_long_free_run(fit):
    t = 0.2 * np.arange(10_000)
    y = np.where((t < 2) | (t > 1996), 0.3 * np.sin(t), np.nan)
    stream = fit.stream()
    stream.push(t, np.sin(t), y)
    expected = fit.forecast(Series(t, y, np.sin(t)), [2000.0], [0.5])
    assert stream.push(2000.0, 0.5) == pytest.approx(expected[0], abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_usage_is_bounded():
    def get_resident_bytes():
        return int(Path(f"/proc/{EMBEDDED.pid}/statm").read_text().split()[1]) * 4096

    stream, sizes = make_fit().stream(solver="Tsit5"), []
    for start in range(0, 2_000_000, 20_000):
        t = 0.2 * np.arange(start, start + 20_000)
        stream.push(t, np.sin(t), np.where(t < 5, 0, np.nan))
        sizes.append(get_resident_bytes())
    # Keeping the second million would take 48 MB. Uncollected garbage makes the size fluctuate.
    assert max(sizes[50:]) < max(sizes[:50]) + 24e6


def test_rejected_push_keeps_state(fit):
    stream, reference = fit.stream(), fit.stream()
    with pytest.raises(pyccnn.DataError, match="no output yet"):
        stream.forecast(1.0, 0.0)
    for each_stream in stream, reference:
        each_stream.push([0, 1], [0, 1], [0.1, 0.2])
    for arguments, message in (
        ((1.0, 0.0), "does not come after"),
        ((2.0, np.nan), "is nan"),
        ((2.0, 0.0, np.inf), "is inf"),
        ((2.0,), "u needs 1"),
        (([3, 2], [0, 0]), "not sorted"),
        ((2, [1, 2]), "u needs 1"),
    ):
        with pytest.raises(pyccnn.DataError, match=message):
            stream.push(*arguments)
    assert stream.push(2, 0.5) == reference.push(2.0, 0.5)


def test_stopped_julia_is_reported(fit):
    stream = fit.stream()
    EMBEDDED.stop()
    with pytest.raises(pyccnn.EngineError, match=r"fit\.stream"):
        stream.push(0.0, 0.0, 0.0)
