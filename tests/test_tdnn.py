import dataclasses

import numpy as np
import pytest
from plants import (
    assert_close,
    compute_residuals,
    estimate_jacobian,
    make_multisine,
    simulate_duffing,
)
from scipy.integrate import quad_vec

import pyccnn
from pyccnn import TDNN, DataError, Series, SettingError, Training
from pyccnn.data.simulated import chirp, chirp_kernel, chirp_system
from pyccnn.training import trainer


def fit_quietly(data, model, training=None, **options):
    return pyccnn.fit(data, model, training, progress=False, **options)


def make_untrained_fit(series, model, **settings):
    return fit_quietly(series, model, Training(iterations=0, segments=2, horizon=2, **settings))


def make_convolution_record(step, duration=12.0, u=make_multisine(0)):  # noqa: B008
    """Return `y(t) = ∫₀¹ K(τ) u(t - τ) dτ`, by quadrature."""
    t = np.arange(0, duration, step)
    return Series(t, quad_vec(lambda tau: chirp_kernel(tau) * u(t - tau), 0, 1)[0], u(t))


def test_discrete_convolution_order():
    steps, errors = [1 / 10, 1 / 20, 1 / 40, 1 / 80, 1 / 160], []
    for step in steps:
        series, tau = make_convolution_record(step), np.linspace(0, 1, round(1 / step) + 1)
        untrained = make_untrained_fit(
            series, TDNN(window=1, output_window=0, width=0), scale=False
        )
        taps = dataclasses.replace(untrained, parameters=np.append(0, chirp_kernel(tau) * step))
        np.testing.assert_allclose(taps.kernel(tau)[:, 0, 1], chirp_kernel(tau))
        errors.append(taps.score(series))
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 1, atol=0.05)
    assert errors[-1] < 0.05 * series.y.std()


def test_kernel_uses_user_units():
    step, u = 0.05, 3 + 100 * np.random.default_rng(0).standard_normal(400)
    tau, y = step * np.arange(21), np.zeros(400)
    drive = np.convolve(u, chirp_kernel(tau) * step)
    for k in range(1, 400):
        y[k] = 0.6 * y[k - 1] + drive[k]
    series = Series(step * np.arange(350), y[50:], u[50:])
    fit = fit_quietly(series, TDNN(window=1, output_window=step, width=0))
    kernel = fit.kernel(tau)[:, 0]
    np.testing.assert_allclose(kernel[:, 1], chirp_kernel(tau), atol=1e-4)
    np.testing.assert_allclose(kernel[:, 0], 0.6 / step * (np.arange(21) == 1), atol=1e-4)
    assert not fit.kernel([-0.1, 1.1, 1e30]).any()


def make_multichannel_record(sample_count, seed=0):
    rng = np.random.default_rng(seed)
    return Series(np.arange(sample_count), *rng.standard_normal((2, sample_count, 2)))


def test_simulation_matches_recurrence():
    series = make_multichannel_record(90)
    untrained = make_untrained_fit(series, TDNN(window=3, output_window=2, width=3), scale=False)
    p = 0.2 * np.random.default_rng(1).standard_normal(len(untrained.parameters))
    w, y = untrained.structure.split_parameters(p), series.y.copy()
    for k in range(5, len(y)):
        a = np.concatenate([[1], *y[k - 2 : k][::-1], *series.u[k - 3 : k + 1][::-1]])
        y[k] = a @ w["linear"] + np.tanh(a @ w["layer0"]) @ w["output"]
    simulated = dataclasses.replace(untrained, parameters=p).simulate(series, 5)
    np.testing.assert_allclose(simulated[5:], y[5:], atol=1e-12)


@pytest.mark.parametrize("lengths", [[150], [150, 30, 64, 70]], ids=["one", "lanes"])
@pytest.mark.parametrize("output_window", [0, 2])
def test_free_run_derivatives(lengths, output_window, monkeypatch):
    checked = []

    def check_derivatives(name, objective, p, *_, **__):
        p = 0.15 * np.random.default_rng(0).standard_normal(len(p))
        jacobian = estimate_jacobian(lambda p: compute_residuals(objective, p), p)
        residuals = compute_residuals(objective, p)
        _, half_gradient, hessian = objective.compute_normal_equations(p)
        assert_close(half_gradient, jacobian.T @ residuals / objective.residual_count, 1e-7)
        assert_close(hessian, jacobian.T @ jacobian / objective.residual_count, 1e-7)
        assert_close(objective.compute_gradient(p)[1], 2 * half_gradient, 1e-10)
        checked.append(name)

    monkeypatch.setattr(trainer, "run_optimizer", check_derivatives)
    records = [make_multichannel_record(n, seed=n) for n in lengths]
    model = TDNN(window=1, output_window=output_window, width=2, depth=2)
    fit_quietly(records, model, Training(segments=np.inf, weight_decay=0))
    assert set(checked) == {"lm"}


@pytest.mark.parametrize(("dropped", "noise", "nrmse"), [(0.8, 0.0, 0.01), (0.0, 0.2, 0.06)])
def test_chirp_system_with_gaps_and_noise(dropped, noise, nrmse):
    t, rng = np.arange(0, 50, 0.05), np.random.default_rng(0)
    clean, test = chirp_system(t, chirp(0.05, 2, 50)), chirp_system(t[:500], chirp(1.5, 0.1, 25))
    y = clean.y + noise * clean.y.std() * rng.standard_normal(len(t))
    y[rng.random(len(t)) < dropped] = np.nan
    fit = fit_quietly(Series(t, y, clean.u), TDNN(window=1, width=3), Training(iterations=40))
    assert fit.score(test, metric="nrmse") < nrmse
    from_rest = fit.simulate(Series(test.t, u=test.u))
    assert_close(from_rest, test.y, 2 * nrmse)


def test_henon_map_forecast():
    y = [0.1, 0.1]
    for _ in range(600):
        y.append(1 - 1.4 * y[-1] ** 2 + 0.3 * y[-2])
    past, future = Series(np.arange(len(y)), y).split(at=590)
    forecast = fit_quietly(past, TDNN(window=2)).forecast(past, future.t[:4])
    np.testing.assert_allclose(forecast, future.y[:4], atol=0.02)


def test_validation_on_short_record():
    fit = fit_quietly(simulate_duffing(300), TDNN(width=2), Training(validation=0.2, iterations=20))
    assert fit.score(simulate_duffing(200, seed=1), metric="nrmse") < 0.05


def test_divergence_reports_time():
    series = make_convolution_record(0.1)
    untrained = make_untrained_fit(series, TDNN(window=0.1, output_window=0.1, width=0))
    with pytest.raises(pyccnn.DivergenceError, match="diverges at t = "):
        dataclasses.replace(untrained, parameters=np.array([0, 3.0, 1, 1])).simulate(series)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: fit_quietly(simulate_duffing(50, uneven=True), TDNN()),
            DataError,
            "evenly spaced.*CCNN",
        ),
        (
            lambda: make_untrained_fit(simulate_duffing(50), TDNN()).simulate(
                make_convolution_record(0.1)
            ),
            DataError,
            "0.2 apart",
        ),
        (
            lambda: fit_quietly(simulate_duffing(50), TDNN(), solver="RK4"),
            SettingError,
            "TDNN does not support solver",
        ),
        (
            lambda: fit_quietly(simulate_duffing(50), TDNN(window=1e9)),
            SettingError,
            "the limit is 10,000",
        ),
        (
            lambda: fit_quietly(Series([0, 1, 2], [1, 2, 4]), TDNN(output_window=0)),
            SettingError,
            "nothing to read",
        ),
        (
            lambda: fit_quietly(simulate_duffing(50), TDNN(), Training(restarts=3)),
            SettingError,
            "not support restarts",
        ),
        (lambda: TDNN(window=-1), SettingError, "window must be"),
    ],
)
def test_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
