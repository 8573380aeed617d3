"""Score tables and diagnostic plots."""

import control
import matplotlib.pyplot as plt
import numpy as np
import pytest
from plants import compute_zoh_response, make_times, simulate_duffing

import pyccnn
from pyccnn import CCNN, NeuralODE, Series, Training

TRAIN, TEST = simulate_duffing(600, noise=0.01), simulate_duffing(600, seed=1, noise=0.01)


@pytest.fixture(scope="module")
def fits():
    models = {"first order": NeuralODE(width=0, hidden=0), "full": NeuralODE(width=3, hidden=1)}
    yield {
        name: pyccnn.fit(TRAIN, m, Training(iterations=30), progress=False)
        for name, m in models.items()
    }
    plt.close("all")


def test_compare_matches_scores(fits):
    table = pyccnn.compare(fits, TEST, warmup=40)
    for name, fit in fits.items():
        assert table.rmse[name, "y"] == pytest.approx(fit.score(TEST, 40))
        assert fit.report(TEST, 40).r2["y"] == pytest.approx(fit.score(TEST, 40, "r2"))
    assert table.nrmse.idxmin() == ("full", "y")


def test_residual_autocorrelation(fits):
    underfitted, fitted = (
        fit.plot_residuals(TEST).axes[0].lines[0].get_ydata() for fit in fits.values()
    )
    assert (underfitted[0], fitted[0]) == pytest.approx((1, 1))
    assert underfitted[1] > 0.9 > 0.5 > fitted[1]


def test_history_plot_has_every_iterate(fits):
    lines = fits["full"].plot_history().axes[0].lines
    plotted = np.concatenate([line.get_ydata() for line in lines])
    np.testing.assert_array_equal(plotted, fits["full"].history.loss)


def test_bode_plot_matches_python_control_and_plant():
    a, b, t = np.array([[0, 1], [-4, -0.8]]), np.array([[0], [12.0]]), make_times(800, 0.1)
    rng = np.random.default_rng(0)
    u = np.repeat(rng.standard_normal(400), 2)
    y = compute_zoh_response(a, b, [0, 0], t, u[:, None])[:, 0] + 0.01 * rng.standard_normal(800)
    fit = pyccnn.fit(Series(t, y, u), CCNN(width=0, hidden=1), progress=False)
    omega, plotted = fit.plot_bode().axes[0].lines[0].get_data()
    band = omega < 8
    true_gain = 20 * np.log10(np.abs(12 / (4 - omega**2 + 0.8j * omega)))
    control_gain = 20 * np.log10(np.abs(control.ss(*fit.linearize())(1j * omega)))
    np.testing.assert_allclose(plotted, control_gain, atol=1e-6)
    np.testing.assert_allclose(control_gain[band], true_gain[band], atol=0.5)
    plt.close("all")
