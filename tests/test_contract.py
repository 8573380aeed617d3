"""The contract of every model, on every engine. Each model has an entry in `CASES`."""

import dataclasses
import pickle
from dataclasses import dataclass, field
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
from plants import assert_close, compute_residuals, estimate_jacobian, simulate_duffing

import pyccnn
from pyccnn import CCNN, TDNN, LatentODE, NeuralODE, Series, Solver, Training, WaveNet
from pyccnn.training import trainer
from pyccnn.training.objective import SegmentObjective


@dataclass(frozen=True)
class Case:
    """A small model. `calls` are the optional calls that it supports; the others raise."""

    model: object
    calls: set
    nrmse: float
    training: Training = field(default_factory=Training)
    is_continuous: bool = True  # it takes uneven times, holds and solvers
    has_jacobian: bool = True  # it can be fitted by Levenberg-Marquardt
    is_unit_invariant: bool = True  # its settings do not depend on the data's units


SHORT_TRAINING = Training(iterations=30)
CASES = {
    "CCNN": Case(
        CCNN(window=1.5, order=4, width=3, hidden=1),
        {"state", "rest", "kernel", "stream"},
        0.03,
        SHORT_TRAINING,
    ),
    "NeuralODE": Case(
        NeuralODE(width=3, hidden=1), {"state", "rest", "stream"}, 0.03, SHORT_TRAINING
    ),
    "ensemble": Case(
        NeuralODE(width=3, hidden=1),
        {"state", "rest", "stream", "quantiles"},
        0.03,
        Training(iterations=15, restarts=3),
    ),
    "Equations": Case(
        pyccnn.Equations(
            lambda x, v, u, k, f: [v, u - k * v - x + f(x)],
            {"x": pyccnn.Unknown(), "v": pyccnn.Unknown()},
            ["u"],
            {"k": pyccnn.Unknown(1, lower=0), "f": pyccnn.Network(2)},
            ["x"],
        ),
        {"state", "rest"},
        0.03,
        SHORT_TRAINING,
        is_unit_invariant=False,
    ),
    "LatentODE": Case(
        LatentODE(latent=3, units=3, width=3),
        {"smooth", "quantiles", "sample"},
        0.15,
        Training(iterations=300, batch=8, segments=(8, 24), learning_rate=0.03),
        has_jacobian=False,
    ),
    "TDNN": Case(TDNN(width=3), {"kernel"}, 0.03, SHORT_TRAINING, is_continuous=False),
    "WaveNet": Case(
        WaveNet(filters=4, dilations=(1, 2, 4, 8, 16), head=8, horizon=16),
        {"quantiles"},
        0.15,
        Training(iterations=400, batch=32),
        is_continuous=False,
        has_jacobian=False,
    ),
}
OPTIONAL_CALLS = {
    "state": lambda fit: fit.state(TEST),
    "rest": lambda fit: fit.rest(),
    "kernel": lambda fit: fit.kernel([0.0, 0.2]),
    "stream": lambda fit: fit.stream().push(TEST.t, TEST.u, TEST.y)[1:],
    "smooth": lambda fit: fit.smooth(TEST, TEST.t[30:40]),
    "sample": lambda fit: fit.sample(PAST, FUTURE.t, 2, FUTURE.u),
    "quantiles": lambda fit: fit.forecast(PAST, FUTURE.t, FUTURE.u, quantiles=[0.1, 0.9]),
}

TRAIN, TEST = simulate_duffing(800), simulate_duffing(200, seed=1)
PAST, FUTURE = TEST.split(at=TEST.t[60])
WARMUP = len(PAST)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def train(case, engine):
    def train(data=TRAIN, training=case.training, **options):
        return pyccnn.fit(data, case.model, training, engine=engine, progress=False, **options)

    return train


@pytest.fixture(scope="module")
def fit(train):
    return train()


def test_error_below_limit(case, fit, engine):
    assert fit.engine == engine
    assert fit.score(TEST, WARMUP, metric="nrmse") < case.nrmse
    assert fit.history.loss[-1] < fit.history.loss[0]
    assert type(case.model).__name__ in repr(fit)


def test_warmup_outputs_are_nan(fit):
    y = fit.simulate(TEST, WARMUP)
    assert y.shape == TEST.y.shape
    assert np.isnan(y[:WARMUP]).all()
    assert np.isfinite(y[WARMUP:]).all()
    is_warmup = np.isnan(fit.simulate(TEST))
    assert 0 < is_warmup.sum() == is_warmup.argmin()


@pytest.mark.parametrize("warmup", [WARMUP, None])
@pytest.mark.parametrize("replacement", [1e3, np.nan])
def test_outputs_after_warmup_are_ignored(fit, warmup, replacement):
    expected = fit.simulate(TEST, warmup)
    changed = Series(TEST.t, np.where(np.isnan(expected), TEST.y, replacement), TEST.u)
    np.testing.assert_array_equal(fit.simulate(changed, warmup), expected)


def test_score_matches_simulation(fit):
    errors = (fit.simulate(TEST, WARMUP) - TEST.y)[WARMUP:]
    assert fit.score(TEST, WARMUP) == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_forecast_matches_simulation(fit):
    expected = fit.simulate(TEST, WARMUP)[WARMUP:]
    np.testing.assert_allclose(fit.forecast(PAST, FUTURE.t, u=FUTURE.u), expected, atol=2e-3)


def test_records_are_independent(fit):
    records = [
        TEST,
        simulate_duffing(90, seed=2),
        simulate_duffing(150, seed=3),
        simulate_duffing(70, seed=4),
    ]
    for record, y in zip(records, fit.simulate(records, WARMUP), strict=True):
        np.testing.assert_allclose(y, fit.simulate(record, WARMUP), atol=1e-5)


def test_save_and_pickle_round_trip(fit, tmp_path):
    fit.save(tmp_path / "model.ccnn")
    for copy in pyccnn.load(tmp_path / "model.ccnn"), pickle.loads(pickle.dumps(fit)):
        assert (copy.model, copy.solver, repr(copy)) == (fit.model, fit.solver, repr(fit))
        np.testing.assert_array_equal(copy.history.loss, fit.history.loss)
        np.testing.assert_array_equal(copy.simulate(TEST), fit.simulate(TEST))


def test_seed_determines_fit(case, train):
    short_training = dataclasses.replace(case.training, iterations=2)
    first, repeated, other = (
        train(TEST, short_training, seed=seed).parameters for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("time", "gain"),
    [(lambda t: t / 3600, 1), (lambda t: t + 1.7e9, 1), (lambda t: t, 1e6)],
    ids=["hours", "epoch", "outputs"],
)
def test_unit_invariance(case, fit, engine, time, gain):
    def convert(series):
        return Series(time(series.t), gain * (series.y + 3), series.u)

    if not case.is_unit_invariant:
        pytest.skip("the equations depend on the data's units")
    model = case.model
    if getattr(model, "window", None) and case.is_continuous:
        model = dataclasses.replace(model, window=time(model.window) - time(0.0))
    other = pyccnn.fit(convert(TRAIN), model, case.training, engine=engine, progress=False)
    assert other.score(convert(TEST), WARMUP) / gain < 1.25 * fit.score(TEST, WARMUP)


@pytest.mark.parametrize("hold", ["zero", "linear", "cubic"])
def test_derivatives_match_central_differences(case, train, engine, hold, monkeypatch):
    class CheckCompleteError(Exception):
        pass

    def check_derivatives(name, objective, p, *_, **__):
        p = p + 0.05 * np.random.default_rng(0).standard_normal(len(p))
        value, gradient = objective.compute_gradient(p)
        assert value == pytest.approx(objective.compute_loss(p))
        assert_close(gradient, estimate_jacobian(objective.compute_loss, p), 1e-6)
        if case.has_jacobian:
            half_gradient = objective.compute_normal_equations(p)[1]
            assert_close(2 * half_gradient, gradient, 1e-6)
            problem, subset = objective.problem, objective.subset
            segment_objective = SegmentObjective(problem, None, subset)
            jacobian = estimate_jacobian(partial(compute_residuals, segment_objective), p)
            assert_close(
                problem.compute_normal_equations(p, subset)[2], jacobian.T @ jacobian, 1e-6
            )
        raise CheckCompleteError

    record = simulate_duffing(60, uneven=case.is_continuous)
    y = np.where(np.random.default_rng(0).random(60) < 0.25, np.nan, record.y)
    # Only the embedded engine's derivatives are exact at any step.
    options = {"solver": Solver("Vern7", 1e-11)} if case.is_continuous and engine == "sciml" else {}
    monkeypatch.setattr(trainer, "run_optimizer", check_derivatives)
    with pytest.raises(CheckCompleteError):
        train(Series(record.t, y, record.u, hold), **options)


def test_warm_start(case, train, fit):
    continued = train(training=dataclasses.replace(case.training, iterations=2), start=fit)
    assert continued.layout == fit.layout
    assert continued.score(TEST, WARMUP, metric="nrmse") < 2 * case.nrmse


@pytest.mark.parametrize("call", OPTIONAL_CALLS)
def test_optional_call_support(case, fit, call):
    if call in case.calls:
        assert np.isfinite(getattr(result := OPTIONAL_CALLS[call](fit), "values", result)).all()
    else:
        with pytest.raises(
            pyccnn.SettingError, match=f"{type(case.model).__name__} does not .*{call}"
        ):
            OPTIONAL_CALLS[call](fit)


def test_plot_matches_simulation(fit):
    figure = fit.plot(TEST, WARMUP)
    (line,) = (line for line in figure.axes[0].lines if line.get_label() == "simulated")
    np.testing.assert_array_equal(line.get_ydata(), fit.simulate(TEST, WARMUP))
    plt.close(figure)


def test_channel_count_mismatch(fit):
    with pytest.raises(pyccnn.DataError, match="1 input"):
        fit.simulate(Series(TEST.t, TEST.y))
    with pytest.raises(pyccnn.DataError, match="1 output"):
        fit.simulate(Series(TEST.t, np.c_[TEST.y, TEST.y], TEST.u))


def test_no_observations(train):
    for y in None, np.full(len(TEST), np.nan):
        with pytest.raises(pyccnn.DataError, match="no observations"):
            train(Series(TEST.t, y, TEST.u))
