"""Fits of neural models to irregular data, and their training options."""

import dataclasses

import numpy as np
import pytest
from plants import compute_zoh_response, make_times, simulate_duffing

import pyccnn
from pyccnn import (
    CCNN,
    DataError,
    NeuralODE,
    Series,
    SettingError,
    Signal,
    Solver,
    Training,
)
from pyccnn.engines import steps
from pyccnn.optimize.objective import Objective
from pyccnn.optimize.optimizers import run_optimizer

SMALL_MODEL = CCNN(window=1.5, order=4, width=3, hidden=1)
TRAIN, TEST = simulate_duffing(800), simulate_duffing(300, seed=1)


def fit_quietly(data=TRAIN, model=SMALL_MODEL, solver="Tsit5", engine="embedded", **training):
    return pyccnn.fit(data, model, Training(**training), solver, engine, progress=False)


def compute_nrmse(fit, test=TEST):
    return np.max(fit.score(test, warmup=40, metric="nrmse"))


def simulate_lag(t, u, gain=2.0):
    return compute_zoh_response(np.array([[-1.0]]), np.array([[gain]]), [0], t, u)[:, 0]


def make_staircase(sample_count, seed):
    return np.repeat(np.random.default_rng(seed).standard_normal(sample_count // 5 + 1), 5)[
        :sample_count
    ]


@pytest.fixture(scope="module")
def first_order():
    t, u = make_times(400), make_staircase(400, 0)
    return fit_quietly(
        Series(t, 10 + simulate_lag(t, u), u), CCNN(window=1.0, order=2, width=0, hidden=0)
    )


def test_default_fit_logs_choices(capsys):
    assert compute_nrmse(pyccnn.fit(TRAIN)) < 0.02
    stderr = capsys.readouterr().err
    assert "cubic hold" in stderr
    assert "CCNN(window=" in stderr


def test_uneven_times_and_missing_outputs():
    record = simulate_duffing(1500, uneven=True)
    y = np.where(np.random.default_rng(0).random(1500) < 0.5, np.nan, record.y)
    assert compute_nrmse(fit_quietly(Series(record.t, y, record.u))) < 0.04


def test_simulation_at_other_sampling_rate():
    coarse = Series(TEST.t[::2], TEST.y[::2], Signal(TEST.t, TEST.u))
    assert compute_nrmse(fit_quietly(), coarse) < 0.03


def test_records_with_different_time_bases():
    records = [
        simulate_duffing(n, seed, uneven=seed % 2) for seed, n in enumerate([40, 300, 90, 250], 2)
    ]
    records = [Series(r.t + 1000 * (-1) ** k, r.y, r.u) for k, r in enumerate(records)]
    assert compute_nrmse(fit_quietly(records)) < 0.04


def test_autonomous_oscillator_with_hidden_state():
    t = make_times(400)
    past, future = Series(t, np.exp(-0.02 * t) * np.sin(t)).split(at=60)
    fit = fit_quietly(past, NeuralODE(width=0, hidden=1))
    np.testing.assert_allclose(fit.forecast(past, future.t), future.y, atol=1e-3)


def test_asynchronous_inputs_and_two_outputs():
    a, b = np.array([[-1, 0.5], [-0.5, -0.4]]), np.array([[1.0, 0], [0.5, -1]])

    def make_record(seed):
        rng = np.random.default_rng(seed)
        t, fast, slow = (
            make_times(200, uneven=True, seed=seed),
            np.arange(0, 50, 0.07),
            np.arange(60.0),
        )
        u = [Signal(times, rng.standard_normal(len(times)), "zero") for times in (fast, slow)]
        merged_times = np.unique(np.concatenate([t, fast, slow]))
        levels = np.transpose(
            [s.values[np.searchsorted(s.t, merged_times, "right") - 1] for s in u]
        )
        return Series(
            t, compute_zoh_response(a, b, [0, 0], merged_times, levels)[np.isin(merged_times, t)], u
        )

    assert (
        compute_nrmse(fit_quietly(make_record(0), NeuralODE(width=0, hidden=0)), make_record(1))
        < 1e-4
    )


def test_inferred_zero_hold_is_kept(first_order):
    assert first_order.layout.holds == ("zero",)
    t = make_times(100)
    ramp = Series(t, 10 + simulate_lag(t, t / 10), t / 10)
    assert first_order.score(ramp) < 1e-3


def test_step_response_from_rest(first_order):
    t = make_times(30)
    step = Series(t, u=np.full(30, 1.5))
    np.testing.assert_allclose(first_order.simulate(step), 13, atol=1e-3)
    for rest, start in (
        (first_order.rest(), 10),
        (first_order.rest(u=1), 12),
        (first_order.rest(y=8), 8),
        (first_order.rest(y=9, u=-0.5), 9),
    ):
        y = first_order.simulate(step, initial=rest)
        np.testing.assert_allclose(y, 13 + (start - 13) * np.exp(-t), atol=5e-3)


def test_simulation_from_state(first_order):
    t, u = make_times(100), make_staircase(100, 1)
    past, future = Series(t, 10 + simulate_lag(t, u), u).split(at=t[50])
    state = first_order.state(past)
    y = first_order.simulate(Series(future.t, u=future.u), initial=state)
    np.testing.assert_allclose(y, future.y, atol=2e-3)
    restarted = first_order.simulate(Series(t[:51], u=u[49:]), initial=state)
    np.testing.assert_allclose(restarted[1:], future.y, atol=2e-3)


def test_forecast_of_several_records(first_order):
    pasts = [
        Series(make_times(n), np.full(n, 10 + 2 * u), np.full(n, u)) for n, u in ((20, 1), (9, -1))
    ]
    y = first_order.forecast(pasts, [5.0, 6.0], u=[lambda t: 1, [-1, -1]])
    np.testing.assert_allclose(y, [[12, 12], [8, 8]], atol=2e-3)


@pytest.mark.parametrize(
    ("optimizer", "iterations"),
    [("adam", 400), ("bfgs", 150), ("lbfgs", 200), (("adam", "lbfgs", "lm"), (30, 20, 10))],
)
def test_optimizer_converges(optimizer, iterations):
    options = {"learning_rate": 0.03, "batch": 16} if "adam" in optimizer else {}
    fit = fit_quietly(optimizer=optimizer, iterations=iterations, **options)
    assert compute_nrmse(fit) < 0.1
    assert {stage.split(",")[0] for stage in fit.history.stages} == set(np.ravel(optimizer))


@pytest.mark.parametrize("name", ["lm", "adam", "bfgs", "lbfgs"])
def test_diverging_trial_step_is_rejected(name):
    class DivergingObjective(Objective):
        """(p³ - 0.001)², which diverges just past its minimum at 0.1."""

        divergence_count = 0

        def compute_loss(self, p):
            self.divergence_count += p[0] > 0.11
            return np.inf if p[0] > 0.11 else (p[0] ** 3 - 1e-3) ** 2 * 1e8

        def compute_normal_equations(self, p):
            jacobian = 3e4 * p**2
            return (
                self.compute_loss(p),
                jacobian * 1e4 * (p**3 - 1e-3),
                np.outer(jacobian, jacobian),
            )

        def compute_gradient(self, p, *_):
            value, half_gradient, _ = self.compute_normal_equations(p)
            return value, 2 * half_gradient if np.isfinite(value) else np.full(1, np.nan)

    objective, iterates = DivergingObjective(), []
    run_optimizer(
        name, objective, np.array([0.035]), 300, lambda p, _: iterates.append(p), learning_rate=0.2
    )
    assert objective.divergence_count > 0
    assert iterates[-1] == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(
    "solver",
    ["Euler", "Midpoint", "Heun", "RK4", "BS3", "DP5", "Vern7", Solver("Tsit5", reltol=1e-6)],
    ids=str,
)
def test_fit_is_independent_of_step(solver):
    fit = fit_quietly(simulate_duffing(800, noise=0.02), solver=solver, iterations=20)
    exact = fit.simulate(TEST, 40, solver=Solver("Vern7", 1e-10))
    assert np.nanstd(fit.simulate(TEST, 40) - exact) < 0.5 * 0.02
    assert compute_nrmse(fit) < 0.15


def test_solver_override_refines_step():
    fit = fit_quietly(simulate_duffing(800, noise=0.02), iterations=20)
    difference = fit.simulate(TEST, solver="Euler") - fit.simulate(TEST)
    assert 0 < np.nanstd(difference) < 0.02


def test_float32():
    float32_fit = fit_quietly(precision="float32")
    assert compute_nrmse(float32_fit) < 0.03
    assert not np.array_equal(float32_fit.parameters, fit_quietly().parameters)


def test_validation_selects_iterate():
    y = np.append(TRAIN.y[:600], TRAIN.y[:599:-1])
    model = dataclasses.replace(SMALL_MODEL, rate=1.0)
    settings = {"validation": 0.3, "segments": 30, "weight_decay": 0, "iterations": 10}
    settings["solver"] = Solver("Tsit5", dt=0.2)
    clean, corrupted = (
        fit_quietly(Series(TRAIN.t, y, TRAIN.u), model, **settings) for y in (TRAIN.y, y)
    )
    np.testing.assert_allclose(corrupted.history.loss, clean.history.loss, rtol=1e-6)
    assert compute_nrmse(clean) < compute_nrmse(corrupted) / 2


def test_output_weights():
    series = Series(TRAIN.t, np.c_[TRAIN.y, TRAIN.y**2], TRAIN.u)
    model = NeuralODE(width=0, hidden=1)
    first, second = (fit_quietly(series, model, weights=w).score(series) for w in ([1, 0], [0, 1]))
    assert first[0] < second[0] / 2


def test_max_seconds_returns_best_iterate():
    fit = fit_quietly(optimizer="adam", iterations=10**9, max_seconds=0.5)
    assert fit.history.stopped == "out of time"
    assert np.isfinite(compute_nrmse(fit))


def test_divergence_reports_time(first_order):
    unstable = dataclasses.replace(first_order, parameters=-first_order.parameters)
    for solver in "Tsit5", Solver("Tsit5", 1e-6):
        with pytest.raises(pyccnn.DivergenceError, match=r"diverges at t = 10\d\d"):
            unstable.simulate(Series(1000 + TRAIN.t, TRAIN.y, TRAIN.u), solver=solver)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fit_quietly(solver="Tsit"), SettingError, "Did you mean 'Tsit5'"),
        (lambda: fit_quietly(engine="fast"), SettingError, "Unknown engine"),
        (lambda: fit_quietly(model=CCNN), SettingError, "pyccnn.CCNN"),
        (lambda: fit_quietly(data=TRAIN.y), DataError, r"Series\(t, y, u\)"),
        (lambda: fit_quietly(data=[]), DataError, "empty"),
        (lambda: fit_quietly(data=[TRAIN, Series(TRAIN.t, TRAIN.y)]), DataError, "Record 1 has"),
        (
            lambda: fit_quietly(data=Series([0, 1, 2], [1, np.nan, np.nan])),
            DataError,
            "two different times",
        ),
        (lambda: fit_quietly(optimizer="sgd"), SettingError, "Unknown optimizer"),
        (lambda: fit_quietly(weights=[1, 2]), SettingError, "each of 1 outputs"),
        (lambda: fit_quietly(model=CCNN(width=4096, depth=3)), SettingError, "limit"),
        (lambda: fit_quietly(solver=Solver("Tsit5", dt=1e-12)), SettingError, "limit"),
        (lambda: CCNN(window=-1), SettingError, "window must be a positive"),
        (lambda: CCNN(order=2.5), SettingError, "an integer"),
        (lambda: Solver("RK4", reltol=0), SettingError, "reltol"),
    ],
)
def test_invalid_fit_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f.simulate(TEST, warmup=300), DataError, "nothing to simulate"),
        (
            lambda f: f.simulate(Series(TEST.t, u=TEST.u), warmup=5),
            DataError,
            "No output is observed",
        ),
        (lambda f: f.simulate(TEST, initial=[1.0]), DataError, "state"),
        (lambda f: f.forecast(TEST, [1.0], u=[0.0]), DataError, "after the past"),
        (lambda f: f.forecast(TEST, [100.0]), DataError, "u="),
        (lambda f: f.score(TEST, metric="rsme"), SettingError, "Did you mean"),
        (lambda f: f.rest(y=[1, 2]), DataError, "1 finite"),
    ],
)
def test_invalid_call_arguments(first_order, call, error, message):
    with pytest.raises(error, match=message):
        call(first_order)


@pytest.mark.parametrize(
    ("noise", "reltol", "dense_output"), [(0.05, 1e-6, True), (0, 1e-3, False)]
)
def test_dense_output_requires_accuracy(noise, reltol, dense_output, monkeypatch):
    refine, dense_output_flags = steps.StepController.refine, []

    def record_refinement(self, problem, *arguments, **options):
        changed = refine(self, problem, *arguments, **options)
        dense_output_flags.append(problem.dense_output)
        return changed

    monkeypatch.setattr(steps.StepController, "refine", record_refinement)
    t = np.linspace(0, 30, 301)
    y = np.c_[np.sin(t), np.cos(t)]
    series = Series(t, y + noise * np.random.default_rng(0).standard_normal(y.shape))
    model, solver = NeuralODE(width=0, hidden=0), Solver("Tsit5", reltol=reltol)
    fit = pyccnn.fit(series, model, solver=solver, progress=False)
    assert dense_output_flags[-1] == dense_output
    exact = fit.simulate(Series(t, y), warmup=50, solver=Solver("Vern7", 1e-11))[50:]
    np.testing.assert_allclose(exact, y[50:], atol=2 * noise + 1e-5)
    np.testing.assert_allclose(fit.simulate(Series(t, y), warmup=50)[50:], exact, atol=1e-6)
