"""Bounded Levenberg-Marquardt, against `scipy.optimize.least_squares`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import pyccnn
from pyccnn import Equations, Series, Unknown
from pyccnn.optimize.least_squares import minimize_least_squares

T = np.linspace(0, 4, 40)
Y = 2 * np.exp(-1.3 * T) + 0.5 + 0.01 * np.random.default_rng(0).standard_normal(len(T))
TOLERANCES = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}


def compute_residuals(p):
    return p[0] * np.exp(-p[1] * T) + p[2] - Y


def linearize_batch(points, indices):
    decay = np.exp(-points[:, 1:2] * T)
    jacobian = np.stack([decay, -points[:, :1] * T * decay, np.ones_like(decay)], axis=1)
    residuals = np.array([*map(compute_residuals, points)])
    return (residuals**2).sum(1), np.matvec(jacobian, residuals), jacobian @ jacobian.mT


@pytest.mark.parametrize(
    ("lower", "upper", "active_count"),
    [
        ([0, 0, 0], [5, 5, 5], 0),
        ([0, 0, 0], [5, 1, 5], 1),
        ([2.5, 0, 0], [5, 5, 0.3], 2),
        ([0, 2, 0], [1, 5, 0.1], 3),
    ],
)
def test_batch_with_active_bounds(lower, upper, active_count):
    starts = np.vstack([np.random.default_rng(0).uniform(lower, upper, (6, 3)), lower, upper])
    bounds = lower, upper
    expected = least_squares(compute_residuals, starts[0], bounds=bounds, **TOLERANCES)
    assert np.count_nonzero(expected.active_mask) == active_count
    solutions, model = minimize_least_squares(
        linearize_batch, starts, 200, bounds=bounds, relative_tolerance=1e-12
    )
    assert_allclose(solutions, np.broadcast_to(expected.x, starts.shape), atol=1e-5)
    assert_allclose(model.loss, 2 * expected.cost)


def test_equations_with_active_bound():
    parameters = {"rate": Unknown(0.5, upper=1.0), "level": Unknown(1.0)}
    model = Equations(
        lambda x, rate, level: rate * (level - x), {"x": Unknown(1.0)}, [], parameters
    )
    fit = pyccnn.fit(Series(T, Y), model, pyccnn.Training(drop_outliers=False), progress=False)
    bounds = -np.inf, [np.inf, 1, np.inf]
    gain, rate, level = least_squares(compute_residuals, [1, 0.5, 1], bounds=bounds, **TOLERANCES).x
    expected = {"rate": rate, "level": level, "x": gain + level}
    assert fit.estimates == pytest.approx(expected, rel=1e-4)
