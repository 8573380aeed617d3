"""Equilibria, linearisation and Bode plots of `Equations`, against closed forms and SciPy."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import pyccnn
from pyccnn import DataError, Equations, Series, SettingError, Training, Unknown

pytestmark = pytest.mark.filterwarnings("ignore:Input .* far outside")

T = np.linspace(0, 20, 101)
OSCILLATOR = Equations(
    lambda x, v, force, k: {"x": v, "v": force - k * x - 0.4 * v - x**3},
    states=["x", "v"],
    inputs=["force"],
    parameters={"k": Unknown(2.0)},
    outputs=lambda x, force: {"y": 3 * x + 0.5 * force},
)


def make_fit(model, u=None):
    """Return a fit that keeps the initial parameters of `model`."""
    series = pyccnn.solve(model, T, u)
    return pyccnn.fit(Series(T, series.y, u), model, Training(iterations=0), progress=False)


def make_scalar_fit(rhs, initial=1.0, **options):
    model = Equations(rhs, {"x": initial}, ["u"], {"k": Unknown(2.0)}, **options)
    return make_fit(model, 1 + 0.5 * np.sin(T))


@pytest.fixture(scope="module")
def oscillator():
    return make_fit(OSCILLATOR, 1 + np.sin(T))


@pytest.mark.parametrize("levels", [{"u": 3.0}, {"y": 4.5}, {"u": {"force": 3.0}}])
def test_linearize_closed_form(oscillator, levels):
    model = oscillator.linearize(**levels)  # 2 x + x³ = 3 at x = 1.
    expected = [[0, 1], [-5, -0.4]], [[0], [1]], [[3, 0]], [[0.5]]
    for actual, matrix in zip(model, expected, strict=True):
        assert_allclose(actual, matrix, atol=1e-8)
    assert model.state_names == ("x", "v")
    assert_allclose([*model.x, *model.u, *model.y], [1, 0, 3, 4.5], atol=1e-8)
    assert_allclose(np.sort(model.poles), np.sort(np.roots([1, 0.4, 5])))


def test_linearize_defaults_to_mean_input(oscillator):
    model = oscillator.linearize()
    assert_allclose(model.u, np.mean(1 + np.sin(T)), rtol=0.01)
    assert_allclose(2 * model.x[0] + model.x[0] ** 3, model.u)


def test_frequency_response_matches_scipy(oscillator):
    model = oscillator.linearize(u=3.0)
    transfer = signal.StateSpace(*model).to_tf()
    assert_allclose(transfer.num, [0.5, 0.2, 5.5])
    magnitude, phase = (axes.lines[0] for axes in oscillator.plot_bode(u=3.0).axes)
    plt.close("all")
    omega = magnitude.get_xdata()
    expected = signal.freqresp(transfer, omega)[1]
    assert_allclose(model.response(omega)[:, 0, 0], expected)
    assert_allclose(magnitude.get_ydata(), 20 * np.log10(np.abs(expected)))
    assert_allclose(phase.get_ydata(), np.degrees(np.unwrap(np.angle(expected))))


@pytest.mark.parametrize(
    ("rhs", "transfer"),
    [
        (lambda x, u, k: pyccnn.delay(u, 0.3) - k * x, lambda s: np.exp(-0.3 * s) / (s + 2)),
        (
            lambda x, u, k: u - k * pyccnn.delay(x, 0.3),
            lambda s: 1 / (s + 2 * np.exp(-0.3 * s)),
        ),
    ],
    ids=["input", "state"],
)
def test_linearize_and_rest_with_delay(rhs, transfer):
    fit, omega = make_scalar_fit(rhs), np.array([0.0, 0.5, 3.0])
    assert_allclose(fit.linearize().response(omega)[:, 0, 0], transfer(1j * omega), rtol=1e-5)
    y = fit.simulate(Series(T, u=np.full(len(T), 5.0)), initial=fit.rest(u=5.0))
    assert_allclose(y, 2.5, rtol=1e-6)


@pytest.mark.parametrize("levels", [{"u": 3.0}, {"y": 4.5}, {"y": 4.5, "u": 3.0}])
def test_rest_is_stationary(oscillator, levels):
    y = oscillator.simulate(Series(T, u=np.full(len(T), 3.0)), initial=oscillator.rest(**levels))
    assert_allclose(y, 4.5, rtol=1e-6)


def test_step_response_from_rest():
    fit = make_scalar_fit(lambda x, u, k: u - k * x)
    step = Series(T, u=np.full(len(T), 4.0))
    for levels, x0 in ({}, 0), ({"u": 1}, 0.5), ({"y": 3, "u": 4}, 3):
        expected = 2 + (x0 - 2) * np.exp(-2 * T)
        assert_allclose(fit.simulate(step, initial=fit.rest(**levels)), expected, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_equilibrium_is_unit_invariant(unit):
    fit = make_scalar_fit(lambda x, u, k: unit * (u - k * np.sqrt(x / unit)), unit)
    model = fit.linearize(u=6.0)
    assert_allclose([model.x[0] / unit, model.A[0, 0], model.B[0, 0] / unit], [9, -1 / 3, 1])


def test_equilibrium_preserves_conserved_sum():
    model = Equations(
        lambda a, b, k: {"a": b - k * a, "b": k * a - b}, {"a": 5, "b": 1}, [], {"k": Unknown(2.0)}
    )
    fit = make_fit(model)
    assert_allclose(fit.linearize().x, [2, 4])
    with pytest.raises(SettingError, match="plot_bode"):
        fit.plot_bode()


def test_no_equilibrium():
    fit = make_scalar_fit(lambda x, u, k: u - k * np.tanh(x))
    assert_allclose(fit.linearize(u=1.0).x, np.arctanh(0.5))
    for call in fit.rest, fit.linearize, fit.plot_bode:
        with pytest.raises(DataError, match="no equilibrium"):
            call(u=3.0)
