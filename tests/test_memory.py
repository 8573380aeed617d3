"""CCNN forms: time-varying kernels, the bare form, learned windows and depth."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest
from plants import (
    assert_close,
    compute_zoh_response,
    estimate_jacobian,
    make_multisine,
    make_times,
    simulate_duffing,
)

import pyccnn
from pyccnn import CCNN, Series, Training
from pyccnn.data.simulated import chirp, chirp_kernel, chirp_system
from pyccnn.training import trainer


def fit_quietly(data, model, **training):
    return pyccnn.fit(data, model, Training(**training), progress=False)


def simulate_lags(t, u, *time_constants, delay=0.0):
    """Return the states of first-order lags under the staircase `u`, delayed by `delay`."""
    merged_times = np.union1d(t, t + delay)
    delayed_u = np.append(0, u)[np.searchsorted(t + delay, merged_times, side="right")]
    rates = 1 / np.array(time_constants)
    x = compute_zoh_response(
        np.diag(-rates), rates[:, None], 0 * rates, merged_times, delayed_u[:, None]
    )
    return x[np.isin(merged_times, t)]


@pytest.fixture(scope="module")
def chirp_fit():
    train = chirp_system(np.linspace(0, 60, 3001), chirp(0.02, 3.0, 60))
    model = CCNN(
        window=1.0,
        order=16,
        kernel_order=8,
        width=6,
        hidden=0,
        affine=True,
        output_memory=False,
        direct_input=False,
    )
    return fit_quietly(train, model), train


def test_kernel_recovery(chirp_fit):
    tau = np.linspace(0, 1, 101)
    assert_close(chirp_fit[0].kernel(tau)[:, 0, 1], chirp_kernel(tau), 0.02)


def test_kernel_and_field_plots(chirp_fit):
    fit, train = chirp_fit
    figure = fit.plot_kernels()
    tau, plotted = figure.axes[0].lines[-1].get_data()
    np.testing.assert_array_equal(plotted, fit.kernel(tau)[:, 0, 1])
    mesh = fit.plot_field(train).axes[0].collections[0].get_array()
    np.testing.assert_allclose(mesh[-1, 500:], fit.field(train, 1.0)[500:, 0, 0])
    plt.close("all")


def test_time_varying_kernel_forecasts_chirp():
    t = np.linspace(0, 44, 1101)
    past, future = Series(t, chirp(0.3, 1.0, 44)(t)).split(at=40)
    errors = []
    for degree in 0, 3:
        model = CCNN(window=0.3, order=3, width=0, hidden=0, time_degree=degree)
        fit = fit_quietly(past, model)
        errors.append(np.std(fit.forecast(past, future.t) - future.y) / future.y.std())
    assert errors[1] < 0.05 < 0.5 < errors[0]
    continued = fit.simulate(Series(future.t), initial=fit.state(past))
    np.testing.assert_allclose(continued, fit.forecast(past, future.t), atol=1e-3)


def test_time_varying_kernel_tracks_gain():
    # y' = -y + (1 + t / 50) ∫₀¹ u(t - τ) dτ, so K(τ, t) = 1 + t / 50.
    from scipy.integrate import solve_ivp

    t, u = make_times(1001, 0.1), make_multisine(0)
    tau, weights = np.polynomial.legendre.leggauss(12)

    def compute_rhs(time, y):
        return -y + (1 + time / 50) * weights @ u(time - (tau + 1) / 2) / 2

    y = solve_ivp(compute_rhs, (0, 100), [0], t_eval=t, rtol=1e-9, atol=1e-9).y[0]
    model = CCNN(
        window=1.0,
        order=6,
        kernel_order=2,
        width=0,
        hidden=0,
        time_degree=1,
        output_memory=False,
        direct_input=False,
    )
    fit = fit_quietly(Series(t, y, u), model, scale=False)
    for time in 10, 80:
        assert fit.kernel(0.5, t=time)[0, 0, 1] == pytest.approx(1 + time / 50, rel=0.03)


def test_bare_form_reads_only_memory():
    train = simulate_duffing(800)
    fit = fit_quietly(train, CCNN(window=1.0, order=4, width=3, bare=True), search=False)
    assert fit.score(simulate_duffing(200, seed=1), metric="nrmse") < 0.05
    weights = fit.structure.split_parameters(fit.parameters)
    for matrix in weights["linear"], weights["layer0"]:
        assert not matrix[[1, -1]].any()  # the rows of y and of u


@pytest.mark.parametrize("guess", [0.185, 0.74])
def test_fractional_dead_time_recovery(guess):
    rng, t = np.random.default_rng(0), make_times(1000, 0.1)
    u = np.repeat(rng.standard_normal(200), 5)
    y = simulate_lags(t, u, 0.8, delay=0.37)[:, 0] + 0.005 * rng.standard_normal(1000)
    settings = {"order": 8, "width": 0, "hidden": 0, "output_memory": False}
    fit = fit_quietly(
        Series(t, y, u), CCNN(window=guess, delay=True, learn_window=True, **settings)
    )
    assert fit.layout.holds == ("zero",)
    assert fit.windows["u"] == pytest.approx(0.37, rel=0.02)


def test_window_per_channel():
    rng, t = np.random.default_rng(1), make_times(1000, 0.1)
    u = np.repeat(rng.standard_normal((200, 2)), 5, axis=0)
    y = (
        simulate_lags(t, u[:, 0], 0.8, delay=0.33)[:, 0]
        - simulate_lags(t, u[:, 1], 0.8, delay=0.86)[:, 0]
    )
    settings = {"order": 8, "width": 0, "hidden": 0, "output_memory": False}
    fit = fit_quietly(Series(t, y, u), CCNN(window=0.5, delay=True, learn_window=True, **settings))
    assert fit.windows == pytest.approx({"u0": 0.33, "u1": 0.86}, rel=0.02)


def test_levels_capture_slow_time_scale():
    def make_record(seed):
        rng, t = np.random.default_rng(seed), make_times(3000, 0.5)
        u = np.repeat(rng.standard_normal(1000), 3) + np.repeat(rng.standard_normal(20), 150)
        return Series(t, simulate_lags(t, u, 1.0, 40.0) @ [1, 2], u, "zero")

    errors, train, test = [], make_record(0), make_record(1)
    for levels in 1, 5:
        model = CCNN(window=8.0, order=2, width=0, hidden=0, levels=levels, output_memory=False)
        fit = fit_quietly(train, model, iterations=15)
        errors.append(fit.score(test, 400, metric="nrmse"))
    assert errors[1] < errors[0] / 5
    assert fit.structure.state_count == 1 + 2 * 5
    rest = fit.simulate(Series(test.t[:200], u=np.full(200, 0.5)))
    np.testing.assert_allclose(rest, 1.5, atol=0.15)
    assert np.ptp(rest) < 1e-4


def test_readout_learns_nonlinear_output():
    def make_record(seed):
        t, u = make_times(600), make_multisine(seed)
        return Series(t, np.abs(simulate_lags(t, u(t), 1.0)[:, 0]), u(t), "zero")

    model = pyccnn.NeuralODE(width=0, hidden=1, readout=4)
    fit = fit_quietly(make_record(0), model, restarts=3)
    assert fit.score(make_record(1), metric="nrmse") < 0.1
    steady_output = fit.simulate(
        Series(make_times(20), u=np.full(20, -0.4)), initial=fit.rest(u=-0.4)
    )
    np.testing.assert_allclose(steady_output, 0.4, atol=0.03)


@pytest.mark.parametrize(
    "form",
    [
        {"time_degree": 2},
        {"levels": 3},
        {"learn_window": True, "delay": True},
        {"bare": True},
        {"affine": True, "readout": 2, "hidden": 1},
        {"feedthrough": True, "hidden": 1},
    ],
    ids=lambda form: next(iter(form)),
)
def test_form_derivatives_and_round_trip(form, engine, monkeypatch, tmp_path):
    checked = []

    def check_derivatives(name, objective, p, iterations, callback, *_, **__):
        if not checked:
            p = p + 0.05 * np.random.default_rng(0).standard_normal(len(p))
            gradient = objective.compute_gradient(p)[1]
            assert_close(gradient, estimate_jacobian(objective.compute_loss, p), 1e-6)
            assert_close(2 * objective.compute_normal_equations(p)[1], gradient, 1e-6)
            checked.append(name)

    monkeypatch.setattr(trainer, "run_optimizer", check_derivatives)
    series = simulate_duffing(60, uneven=True)
    model = dataclasses.replace(CCNN(window=0.8, order=2, width=2, hidden=0), **form)
    solver = pyccnn.Solver("Tsit5", 1e-11) if engine == "sciml" else "Tsit5"
    training = Training(segments=10, horizon=2)
    fit = pyccnn.fit(series, model, training, solver, engine, progress=False)
    assert checked
    fit.save(tmp_path / "form.ccnn")
    copy = pyccnn.load(tmp_path / "form.ccnn")
    np.testing.assert_array_equal(copy.simulate(series), fit.simulate(series))


def test_linearize_gain_and_pole():
    rng, t = np.random.default_rng(0), make_times(600, 7.0)
    u = 50 + 9 * np.repeat(rng.standard_normal(200), 3)
    series = Series(t, 1e3 + 4 * simulate_lags(t, u - 50, 30.0)[:, 0], u)
    a, b, c, d = model = fit_quietly(
        series, CCNN(window=20, order=3, width=0, hidden=0)
    ).linearize()
    for s in 0, 0.01j, 0.1j:
        gain = c @ np.linalg.solve(s * np.eye(len(a)) - a, b) + d
        assert gain[0, 0] == pytest.approx(4 / (30 * s + 1), rel=0.01)
    assert model.poles.real.max() == pytest.approx(-1 / 30, rel=0.01)
