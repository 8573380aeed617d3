"""Fitting equations, against SciPy's least squares and closed forms."""

import dataclasses
import json
import warnings
import zipfile

import numpy as np
import pytest
from plants import assert_close, estimate_jacobian, make_multisine
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit

import pyccnn
from pyccnn import (
    DataError,
    DivergenceError,
    Equations,
    Network,
    Series,
    SettingError,
    Solver,
    Spline,
    Training,
    Unknown,
    convolve,
    delay,
)
from pyccnn.data.simulated import chirp_system
from pyccnn.training import trainer

T = np.linspace(0, 4, 161)


def fit_quietly(data, model, *arguments, **options):
    return pyccnn.fit(data, model, *arguments, progress=False, **options)


def make_noise(scale, basis=T.shape, seed=0):
    return scale * np.random.default_rng(seed).standard_normal(basis)


def make_decay_model(k=None, x=None):
    return Equations(lambda x, k: -k * x, {"x": x or Unknown(1)}, [], {"k": k or Unknown(1)})


@pytest.mark.parametrize(("time", "scale"), [(1, 1), (3600, 1e-9), (1e-3, 1e7)])
def test_estimates_match_curve_fit_in_any_units(time, scale, engine):
    y = 3 * np.exp(-0.7 * T) + make_noise(0.05)
    values, covariance = curve_fit(lambda t, k, x: x * np.exp(-k * t), T, y)
    model = make_decay_model(Unknown(2 / time, lower=0), Unknown(scale))
    fit, units = fit_quietly(Series(time * T, scale * y), model, engine=engine), [1 / time, scale]
    np.testing.assert_allclose([*fit.estimates.values()], values * units, rtol=1e-5)
    errors = np.sqrt(np.diag(covariance)) * units
    np.testing.assert_allclose([*fit.standard_errors.values()], errors, rtol=0.1)
    assert "±" in repr(fit)


@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_standard_errors_with_unequal_noise(weights):
    model = Equations(lambda a, b, k: [-k * a, k * a], {"a": 1, "b": 0}, [], {"k": Unknown(1)})
    clean, scales = np.c_[np.exp(-T), 1 - np.exp(-T)], np.array([0.02, 0.1])
    records = [Series(T, clean + make_noise(scales, clean.shape, seed)) for seed in range(20)]
    fits = [fit_quietly(record, model, Training(weights=weights)) for record in records]
    w = 1 / scales**2 if weights is None else 1 / records[0].y.var(0)
    expected = np.linalg.norm(w * scales) / w.sum() / np.linalg.norm(T * np.exp(-T))
    assert np.median([f.standard_errors["k"] for f in fits]) == pytest.approx(expected, rel=0.15)
    assert np.std([f.estimates["k"] for f in fits]) == pytest.approx(expected, rel=0.4)


@pytest.mark.parametrize("optimizer", ["lm", "bfgs"])
@pytest.mark.parametrize(
    ("k", "expected"),
    [
        (Unknown(2, lower=1), 1),
        (Unknown(0.1, upper=0.5), 0.5),
        (Unknown(0.2, 0.1, 0.4), 0.4),
        (Unknown(0, lower=0), 0.7),
        (Unknown(5, 0, 5), 0.7),
        (Unknown(1, 0, 1e9), 0.7),
    ],
)
def test_parameter_bounds(k, expected, optimizer):
    y = 3 * np.exp(-0.7 * T)
    fit = fit_quietly(Series(T, y), make_decay_model(k), Training(optimizer=optimizer)).estimates
    basis = np.exp(-expected * T)
    assert k.lower <= fit["k"] <= k.upper
    assert [fit["k"], fit["x"]] == pytest.approx([expected, y @ basis / (basis @ basis)], 1e-4)


def test_initial_state_per_record(engine):
    starts = np.linspace(1, 3, 11)
    records = [
        Series(T[: 60 + 5 * i] + i, x * np.exp(-0.7 * T[: 60 + 5 * i]))
        for i, x in enumerate(starts)
    ]
    model = dataclasses.replace(make_decay_model(), outputs=lambda x: 2 * x)
    fit = fit_quietly(records, model, engine=engine)
    np.testing.assert_allclose(fit.estimates["x"], starts / 2, rtol=1e-6)
    assert fit.estimates["k"] == pytest.approx(0.7)


def test_unidentifiable_parameters_warn():
    parameters = {"a": Unknown(1), "b": Unknown(2)}
    model = Equations(lambda x, a, b: -a * b * x, {"x": Unknown(1)}, [], parameters)
    with pytest.warns(pyccnn.FitWarning, match="a, b"):
        errors = fit_quietly(Series(T, np.exp(-T) + make_noise(0.01)), model).standard_errors
    assert errors["a"] == np.inf > errors["x"]


def test_growing_horizon_escapes_local_minimum():
    t = np.linspace(0, 40, 401)
    model = Equations(lambda x, v, k: [v, -k * x], {"x": 1, "v": 0}, [], {"k": Unknown(1)}, ["x"])
    data = Series(t, np.cos(2 * t) + make_noise(0.05, t.shape))
    assert fit_quietly(data, model).estimates["k"] == pytest.approx(4, rel=1e-3)
    assert fit_quietly(data, model, Training(optimizer="lm")).estimates["k"] != pytest.approx(
        4, rel=0.1
    )


def test_multiple_shooting_on_lorenz():
    def compute_lorenz_rhs(x, y, z, sigma=10, rho=28, beta=8 / 3):
        return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]

    t = np.arange(0, 30, 0.02)
    y = solve_ivp(lambda _, s: compute_lorenz_rhs(*s), (0, 30), [1, 5, 20], t_eval=t, rtol=1e-8).y.T
    guesses = {"sigma": Unknown(5), "rho": Unknown(20), "beta": Unknown(1)}
    model = Equations(compute_lorenz_rhs, {"x": 1, "y": 5, "z": 20}, [], guesses)
    fit = fit_quietly(Series(t, y + make_noise(0.3, y.shape)), model, Training(horizon=0.6))
    assert [*fit.estimates.values()] == pytest.approx([10, 28, 8 / 3], rel=0.01)


def test_network_with_window_learns_kernel():
    def make_record(seed):
        return chirp_system(
            np.arange(0, 30, 0.1), lambda t: make_multisine(seed)(3 * np.maximum(t, 0))
        )

    def compute_nrmse(network):
        model = Equations(lambda y, u, f: f(u) - y - y**3, ["y"], ["u"], {"f": network})
        return fit_quietly(train, model).score(test, metric="nrmse")

    train, test = make_record(0), make_record(1)
    assert compute_nrmse(Network((), window=1.0, order=6)) < 0.01 < 0.2 < compute_nrmse(Network(()))


def test_cost_reaches_known_optimum(engine):
    # With x' = u, the minimum of mean u² + 3 (x(1) - 1)² has u = 3/4 throughout.
    model = Equations(
        lambda u, t: u(t),
        ["x"],
        parameters={"u": Spline(0, 1, 2)},
        cost=lambda u, t: u(t) ** 2 - 5,
        final_cost=lambda x: 3 * (x - 1) ** 2,
    )
    t = np.linspace(0, 1, 501)
    fit = fit_quietly(Series(t), model, Training(iterations=30), engine=engine)
    np.testing.assert_allclose(fit.term("u", t), 0.75, atol=0.03)
    assert pyccnn.solve(fit.model, t, engine=engine).cost == pytest.approx(0.75 - 5, abs=2e-3)
    assert fit.history.loss[-1] == pytest.approx(0.75 - 5, abs=2e-3)


def compute_rhs_with_all_terms(x, v, u, t, k, lag, f, g):
    force = f(x, u)[0] * f(v, delay(u, 0.4, order=3))[1] + g(t + x) / (1 + k**2)
    memory = convolve(lambda tau: np.exp(-k * tau) * np.cos(t), v, lag, order=3)
    return [v + np.where(x < -9, np.sqrt(-x), 0), force - delay(np.sin(x), lag, order=4) - memory]


ALL_TERMS_MODEL = Equations(
    compute_rhs_with_all_terms,
    {"x": lambda t, k: k * np.cos(t), "v": Unknown(0.3, -1, 2)},
    ["u"],
    {
        "k": Unknown(0.5, 0),
        "lag": Unknown(0.8, upper=3),
        "f": Network([3, 2], 2, gain=1),
        "g": Spline(-1, 3, 3),
    },
    lambda x, v, k, g: [np.arctan2(x, 2 + v) * k, (2 + x) ** k + g(v)],
)


@pytest.mark.parametrize(("records", "cost"), [(1, None), (3, None), (1, lambda x, k: k * x**3)])
def test_derivatives_of_all_terms(records, cost, engine, monkeypatch):
    class CheckCompleteError(Exception):
        pass

    def check_derivatives(name, objective, w, *_, **__):
        w = w + make_noise(0.02, w.shape)
        gradient = objective.compute_gradient(w)[1]
        assert_close(gradient, estimate_jacobian(objective.compute_loss, w), 1e-6)
        if cost is None:
            assert_close(2 * objective.compute_normal_equations(w)[1], gradient, 1e-6)
            problem, p = objective.problem, w
            jacobian = estimate_jacobian(
                lambda p: (problem.simulate(p).outputs * problem.weights).ravel(), p, 1e-4
            )
            assert_close(problem.compute_normal_equations(p)[2], jacobian.T @ jacobian, 1e-6)
        raise CheckCompleteError

    t = T[:60:6]
    data = [Series(t + i, make_noise(1, (10, 2), i), np.sin(t + i)) for i in range(records)]
    monkeypatch.setattr(trainer, "run_optimizer", check_derivatives)
    model = dataclasses.replace(ALL_TERMS_MODEL, cost=cost)
    with pytest.raises(CheckCompleteError):
        fit_quietly(data, model, solver=Solver("Vern7", 1e-12), engine=engine)


def test_saved_formulas_are_validated(tmp_path):
    data = Series(T[:20], make_noise(1, (20, 2)), pyccnn.JuliaFunction("t -> sin(t) # secret"))
    with warnings.catch_warnings(action="ignore", category=pyccnn.FitWarning):
        fit = fit_quietly(data, ALL_TERMS_MODEL, Training(iterations=1))
    fit.save(tmp_path / "good")
    loaded = pyccnn.load(tmp_path / "good")
    assert loaded.model == fit.model
    start = Series(T[:2], u=np.sin)  # The low orders resolve no more than this.
    np.testing.assert_array_equal(loaded.simulate(start), fit.simulate(start))
    with zipfile.ZipFile(tmp_path / "good") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    text = json.dumps(json.loads(members["model.json"]))
    assert "secret" not in text
    for old, new in (('"cos"', '"run"'), ('["lag"]', '["exit()"]'), ('["f", 1]', '["f", 9]')):
        assert old in text
        with zipfile.ZipFile(tmp_path / "bad", "w") as archive:
            for name, content in (members | {"model.json": text.replace(old, new)}).items():
                archive.writestr(name, content)
        with pytest.raises(pyccnn.ModelFileError):
            pyccnn.load(tmp_path / "bad")


def test_state_includes_memory(engine):
    model = Equations(
        lambda x, k: -k * delay(x, 0.5, order=8), {"x": Unknown(1)}, [], {"k": Unknown(3)}
    )
    data = Series(T[::2], np.cos(np.pi * T[::2]))
    fit = fit_quietly(data, model, Training(iterations=20), engine=engine)
    assert fit.estimates["k"] == pytest.approx(np.pi, rel=1e-4)
    past, future = data.split(at=2.2)
    y = fit.simulate(Series(future.t), initial=fit.state(past))
    np.testing.assert_allclose(y, future.y, atol=1e-3)


def test_warmup_estimates_unobserved_state():
    model = Equations(lambda x, v, k: [v, -k * x], {"x": 1, "v": 0}, [], {"k": Unknown(3)})
    y = np.c_[np.cos(2 * T), -2 * np.sin(2 * T)]
    fit = fit_quietly(Series(T, y), model)
    later = Series(T[40:], np.where([True, False], y[40:], np.nan))
    np.testing.assert_allclose(fit.simulate(later, warmup=10)[10:], y[50:], atol=1e-6)
    np.testing.assert_allclose(fit.simulate(Series(T)), y, atol=1e-6)


def test_initial_states_match_curve_fit(engine):
    def compute_position(t, x, v):
        return np.tanh(x * np.cos(2 * t) + v / 2 * np.sin(2 * t))

    states = {"x": Unknown(0.5), "v": Unknown(0.1, lower=0)}
    model = Equations(lambda x, v: [v, -4 * x], states, outputs=lambda x: np.tanh(x))
    fit, rng, pasts = (
        fit_quietly(Series(T, compute_position(T, 1, 1)), model),
        np.random.default_rng(0),
        [],
    )
    for k in range(11):
        t = np.append(0, np.sort(rng.uniform(0, 3, 20 + 5 * k)))
        y = compute_position(t, *rng.uniform(-1, 1, 2)) + make_noise(0.02, t.shape, k)
        pasts.append(Series(t, np.where(rng.random(t.shape) < 0.2, np.nan, y)))
    bounds, later = ([-np.inf, 0], np.inf), np.array([3.5, 4.0])
    starts = [
        curve_fit(compute_position, s.t, s.y, bounds=bounds, nan_policy="omit")[0] for s in pasts
    ]
    assert 2 < sum(v < 1e-6 for _, v in starts) < 9
    expected = [compute_position(later, *start) for start in starts]
    np.testing.assert_allclose(fit.forecast(pasts, later, engine=engine), expected, atol=2e-4)


def test_warmup_estimates_phase():
    model = Equations(lambda x, w: [w, 0], {"x": Unknown(), "w": 3}, outputs=lambda x: np.sin(x))
    fit, t, frequencies = fit_quietly(Series(T, np.sin(3 * T)), model), 10 * T, [2.2, 3.0, 3.9]
    runs = fit.simulate([Series(t, np.sin(w * t + 0.3)) for w in frequencies], warmup=150)
    expected = np.sin(np.outer(frequencies, t) + 0.3)
    np.testing.assert_allclose(np.array(runs)[:, 150:], expected[:, 150:], atol=1e-6)


def test_warmup_with_fast_state_at_rest():
    model = Equations(lambda x, z: [z - x, -50 * z], {"x": Unknown(1), "z": 0}, outputs=["x"])
    fit, t = fit_quietly(Series(T, np.exp(-T)), model), np.linspace(0, 200, 101)
    y = 2 * np.exp(-t) + make_noise(1e-3, t.shape)
    assert fit.simulate(Series(t, y), warmup=90)[90:] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_warmup_unit_invariance(scale):
    def make_sinusoid(a, b):
        return Series(T, scale * (a * np.cos(2 * T) + b * np.sin(2 * T)))

    model = Equations(
        lambda x, v: [v, -4 * x], {"x": Unknown(scale), "v": Unknown()}, outputs=["x"]
    )
    fit, other = (
        fit_quietly(make_sinusoid(1, 0.3), model, Training(scale=False)),
        make_sinusoid(0.4, 1),
    )
    np.testing.assert_allclose(fit.simulate(other)[50:], other.y[50:], atol=1e-5 * scale)


def test_warmup_error_names_series():
    model = Equations(lambda x, k: k * x**2, {"x": 0.1}, [], {"k": Unknown(0.5)})
    valid = Series(T, 1 / (10 - T))
    fit = fit_quietly(valid, model)
    with pytest.raises(pyccnn.DivergenceError, match="series 2"):
        fit.simulate([valid, valid, Series(T, np.full_like(T, 1e3)), valid], warmup=10)
    with pytest.raises(pyccnn.DataError, match="series 1"):
        fit.simulate([valid, Series(T, np.where(T < 1, np.nan, valid.y))], warmup=10)


@pytest.mark.parametrize("rate", [1.0, 1e-3])
def test_state_estimate_from_long_record(rate):
    model = Equations(lambda x, k: rate * k * (1 - x), {"x": 0}, [], {"k": Unknown(1)})
    fit = fit_quietly(Series(T / rate, 1 - np.exp(-T)), model)
    t = 0.1 * np.arange(20_000)
    basis, y = np.exp(-rate * t), 1 + 2 * np.exp(-rate * t) + make_noise(0.1, t.shape)
    expected = 1 + basis * (basis @ (y - 1)) / (basis @ basis)  # linear least squares
    assert fit.state(Series(t, y)).values[0] == pytest.approx(expected[-1], abs=1e-5)


@pytest.mark.parametrize("records", [1, 600])
def test_subsample_precedes_full_fit(records, monkeypatch):
    t = np.linspace(0, 4, 150_000 // records)
    y = np.exp(-0.7 * t) + make_noise(0.05, (records, len(t)))
    data = [Series(t, row) for row in y]
    fit = fit_quietly(data, make_decay_model(x=1), Training(drop_outliers=False))
    assert fit.history.stages[0] == "lm, a part of the data"
    (expected,), _ = curve_fit(lambda t, k: np.exp(-k * t), t, y.mean(0))
    assert fit.estimates["k"] == pytest.approx(expected, abs=fit.standard_errors["k"] / 10)
    losses, stages = fit.history.loss, fit.history.stage
    assert losses[stages == 0][-1] == pytest.approx(losses[-1], rel=0.1)

    def interrupt(*arguments, run=trainer.run_optimizer, **options):
        run(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "run_optimizer", interrupt)
    stopped = fit_quietly(data, make_decay_model(x=1))
    assert stopped.history.stopped == "interrupted"
    assert stopped.estimates["k"] == pytest.approx(0.7, rel=0.02)


def test_stopped_fit_returns_best_iterate(monkeypatch):
    def interrupt(name, objective, w, iterations, callback, *_, **__):
        callback(w - 0.1, objective.compute_loss(w - 0.1))
        raise KeyboardInterrupt

    data = Series(T, np.exp(-0.7 * T))
    assert (
        fit_quietly(data, make_decay_model(), Training(max_seconds=1e-9)).history.stopped
        == "out of time"
    )
    monkeypatch.setattr(trainer, "run_optimizer", interrupt)
    fit = fit_quietly(data, make_decay_model(x=1))
    assert (fit.history.stopped, fit.estimates) == ("interrupted", {"k": pytest.approx(0.9)})


@pytest.mark.parametrize(
    ("model", "training", "error", "message"),
    [
        (make_decay_model(1, 1), Training(), SettingError, "nothing to fit"),
        (make_decay_model(), Training(batch=8), SettingError, "not support batch"),
        (make_decay_model(), Training(precision="float32"), SettingError, "not support precision"),
        (
            dataclasses.replace(make_decay_model(), cost=lambda x: x),
            Training(optimizer="lm"),
            SettingError,
            "cost",
        ),
        (
            dataclasses.replace(make_decay_model(), outputs=lambda x: [x, x]),
            Training(),
            DataError,
            "outputs=",
        ),
        (
            dataclasses.replace(make_decay_model(), slopes=lambda x, k: np.log(-k * x)),
            Training(),
            DivergenceError,
            "finite",
        ),
    ],
)
def test_invalid_fit(model, training, error, message):
    with pytest.raises(error, match=message):
        fit_quietly(Series(T, np.exp(-T)), model, training)


@pytest.mark.sciml
def test_ode_problem_uses_user_units():
    data = Series(T + 2, 3 * np.exp(-0.7 * T))
    problem = fit_quietly(data, make_decay_model()).problem(data)
    from diffeqpy import ode

    solution = ode.solve(problem, ode.Tsit5(), abstol=1e-10, reltol=1e-10)
    assert solution(5.0)[0] == pytest.approx(3 * np.exp(-2.1), rel=1e-6)
