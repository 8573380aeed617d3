"""The default fit: model selection, the ensemble and its intervals."""

import dataclasses

import numpy as np
import pytest
from plants import make_times, simulate_duffing

import pyccnn
from pyccnn import CCNN, NeuralODE, Series, Training
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.statistics import DataStatistics
from pyccnn.models.neural.candidates import build_candidates
from pyccnn.models.neural.runs import RunResult
from pyccnn.models.neural.selection import LONG, SHORT, Candidate, ModelSelection
from pyccnn.training import segments
from pyccnn.training.data import TrainingData

TRAIN, TEST = simulate_duffing(400, noise=0.03), simulate_duffing(600, seed=1, noise=0.03)


@pytest.fixture(scope="module")
def fit():
    return pyccnn.fit(TRAIN, training=Training(restarts=5), progress=False)


def test_selection_beats_linear_model(fit):
    linear = pyccnn.fit(TRAIN, NeuralODE(width=0, hidden=1), progress=False)
    assert fit.score(TEST) < 0.8 * linear.score(TEST)


def test_prediction_is_member_median(fit):
    each = [member.simulate(TEST, 40) for member in fit.members]
    assert len(each) > 2
    np.testing.assert_array_equal(fit.simulate(TEST, 40), np.median(each, axis=0))


def test_divergent_member_is_ignored(fit):
    divergent = dataclasses.replace(
        fit.other_members[0], parameters=-9 * fit.other_members[0].parameters
    )
    with pytest.raises(pyccnn.DivergenceError):
        divergent.simulate(TEST)
    extended = dataclasses.replace(fit, other_members=(*fit.other_members, divergent))
    np.testing.assert_array_equal(extended.simulate(TEST), fit.simulate(TEST))


def test_interval_coverage(fit):
    past, future = TEST.split(at=TEST.t[50])
    low, middle, high = fit.forecast(past, future.t, future.u, quantiles=[0.05, 0.5, 0.95])
    np.testing.assert_array_equal(middle, fit.forecast(past, future.t, future.u))
    assert 0.8 < np.mean((low < future.y) & (future.y < high)) < 0.995
    with pytest.raises(pyccnn.SettingError, match="between 0 and 1"):
        fit.forecast(past, future.t, future.u, quantiles=[5, 95])


def test_ensemble_initial_states(fit):
    past, future = TEST.split(at=TEST.t[50])
    y = fit.simulate(Series(future.t, u=future.u), initial=fit.state(past))
    np.testing.assert_allclose(y, fit.forecast(past, future.t, future.u), atol=1e-6)
    # y + 0.3 y³ = u at rest.
    held = fit.simulate(Series(make_times(50), u=np.full(50, 0.5375)), initial=fit.rest(u=0.5375))
    np.testing.assert_allclose(held, 0.5, atol=0.04)
    with pytest.raises(pyccnn.DataError, match="this fit's"):
        fit.simulate(future, initial=fit.members[0].rest())


def test_fallback_to_mean():
    rng, t = np.random.default_rng(0), make_times(200)
    train, test = (Series(t, *rng.normal(5, 1, (2, 200))) for _ in range(2))
    with pytest.warns(pyccnn.FitWarning, match="better than the mean"):
        fit = pyccnn.fit(train, progress=False)
    np.testing.assert_allclose(fit.simulate(test)[100:], train.y.mean(), rtol=1e-3)
    assert fit.score(test, metric="nrmse") < 1.05


@pytest.mark.parametrize(("short", "long", "expected"), [(0.05, 1.2, SHORT), (0.75, 1.2, LONG)])
def test_deciding_length(short, long, expected):
    residuals = [[np.array([short])], [np.array([long])]]
    fold = RunResult(CCNN(), None, validation_residuals=residuals)
    assert ModelSelection([Candidate(CCNN(), fold_results=[fold])]).deciding_length == expected


def test_unstable_plant_in_closed_loop():
    rng, t, x, u = np.random.default_rng(0), 0.1 * np.arange(600), [0.0], []
    for target in np.repeat(rng.uniform(-1, 1, 60), 10):
        u.append(3 * (target - x[-1]))
        x.append(np.exp(0.1) * x[-1] + np.expm1(0.1) * u[-1])  # dx/dt = x + u
    with pytest.warns(pyccnn.FitWarning, match="diverges in a free run"):
        fit = pyccnn.fit(Series(t, x[:-1] + rng.normal(0, 0.005, 600), u), progress=False)
    assert fit.linearize().poles.real.max() == pytest.approx(1, rel=0.1)


def test_timeout_during_selection():
    fit = pyccnn.fit(
        TRAIN, training=Training(max_seconds=0.5, restarts=256, iterations=10**4), progress=False
    )
    assert fit.history.stopped == "out of time"
    assert np.isfinite(fit.simulate(TEST.split(at=TEST.t[60])[0], 50)[50:]).all()


def test_candidates_keep_user_settings():
    layout = Layout.from_records([TRAIN])
    grid = layout.build_grid([TRAIN])
    data = TrainingData(grid, DataStatistics.from_grid(grid), None)
    models = [c.model for c in build_candidates(CCNN(window=2.0, hidden=3), layout, data, None)]
    assert len(models) > 1
    assert all((m.window, m.hidden) == (2.0, 3) for m in models)
    assert all(m.output_memory or m.input_memory for m in models)


def test_segment_boundaries():
    values = [np.ones(400), [np.nan, 1, np.nan], np.where(np.arange(25) % 3, np.nan, 1), [1, 1]]
    grid = Grid.from_records([Series(np.arange(len(y)), y) for y in values], [], 1)
    first, scored, last = segments.cut_segments(grid, length=10, lead=2, burn_in=0)
    assert first.tolist() == [*range(2, 400, 10), 406, 415, 428, 0, 403, 428]
    assert scored.tolist() == [*range(3, 400, 10), 409, 418, 429, 0, 403, 428]
    assert last.tolist() == [*range(12, 400, 10), 399, 415, 427, 429, 2, 406, 428]


def test_coarse_grid_preserves_input_moments():
    rng, t = np.random.default_rng(0), make_times(101, uneven=True)
    grid = Grid.from_records([Series(t, t, u := rng.standard_normal(101), "zero")] * 2, [None], 1)
    coarse, kept = grid.coarsen(1.5)
    assert len(coarse.t) < 35
    np.testing.assert_array_equal(coarse.y, grid.y[kept])
    rows = coarse.rows[1]
    start, span, (level, rise) = (
        coarse.t[rows[:-1]],
        np.diff(coarse.t[rows]),
        coarse.u[rows[:-1], 0].T,
    )
    area = span * (level + rise / 2)
    assert area.sum() == pytest.approx(np.diff(t) @ u[:-1])
    moment = start @ area + span**2 @ (level / 2 + rise / 3)
    assert moment == pytest.approx(np.diff(t**2 / 2) @ u[:-1])
