"""Reference records from SciPy or closed forms, fits with given weights, and test utilities."""

import dataclasses
import subprocess
import sys
import textwrap

import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import pyccnn


def make_times(sample_count, step=0.2, uneven=False, seed=0):
    intervals = np.random.default_rng(seed).uniform(0.5, 1.5, sample_count - 1) if uneven else 1.0
    return np.append(0, np.cumsum(np.broadcast_to(step * intervals, sample_count - 1)))


def make_multisine(seed):
    rng = np.random.default_rng(seed)
    omega, phase = rng.uniform(0.1, 2.5, 12), rng.uniform(0, 2 * np.pi, 12)
    return lambda t: np.sin(np.multiply.outer(t, omega) + phase).sum(-1) / 4


def simulate_duffing(sample_count=500, seed=0, uneven=False, noise=0.002):
    """Return a record of a Duffing oscillator whose position is measured."""
    t, u = make_times(sample_count, uneven=uneven, seed=seed), make_multisine(seed)

    def compute_rhs(time, x):
        return [x[1], u(time) - x[0] - 0.8 * x[1] - 0.3 * x[0] ** 3]

    y = solve_ivp(compute_rhs, t[[0, -1]], [0, 0], "DOP853", t, rtol=1e-8, atol=1e-9).y[0]
    return pyccnn.Series(
        t, y + noise * np.random.default_rng(seed).standard_normal(sample_count), u(t)
    )


def compute_zoh_response(a, b, x, t, u):
    """Return the exact states of `x' = a x + b u` at `t`, when `u[k]` is held from `t[k]` on."""
    n, states = len(a), [np.asarray(x, dtype=float)]
    augmented = np.block([[a, b], [np.zeros((b.shape[1], n + b.shape[1]))]])
    for length, level in zip(np.diff(t), u, strict=False):
        states.append((expm(augmented * length) @ np.append(states[-1], level))[:n])
    return np.array(states)


def build_transport_matrices(order, window):
    i, j = np.ogrid[:order, :order]
    a = (2 * i + 1) * np.where(i < j, -1.0, (-1.0) ** (i - j + 1))
    return a / window, (2 * i + 1) * (-1.0) ** i / window


def make_fit_with_weights(model, series, **weights):
    """Return an unscaled fit of `model` whose weights are zero, except for those given."""
    training = pyccnn.Training(
        iterations=0, scale=False, segments=4, horizon=series.t[2] - series.t[0]
    )
    fit = pyccnn.fit(series, model, training, pyccnn.Solver("Tsit5", 1e-6), progress=False)
    parameters = np.zeros_like(fit.parameters)
    for name, matrix in weights.items():
        fit.structure.split_parameters(parameters)[name][:] = matrix
    layout = dataclasses.replace(fit.layout, input_ranges=())  # the weights hold for any input
    return dataclasses.replace(
        fit, layout=layout, parameters=parameters, solver=pyccnn.Solver("Vern7", 1e-12)
    )


def estimate_jacobian(f, p, step=1e-5):
    """Return the Jacobian of `f` at `p`, with a last axis for the parameters."""
    return np.stack([(f(p + d) - f(p - d)) / (2 * step) for d in step * np.eye(len(p))], axis=-1)


def assert_close(actual, expected, tolerance):
    """Assert that the error's norm is within `tolerance` of the norm of `expected`."""
    error, norm = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    assert error <= tolerance * norm, f"relative error {error / norm:.2g}"


def start_python(code, **options):
    """Start a fresh interpreter on `code`, with `pyccnn`, `np` and `plants` imported."""
    prelude = f"import sys; sys.path[:0] = {sys.path!r}\nimport numpy as np, pyccnn, plants\n"
    command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def run_python(code, **options):
    stdout, stderr = (process := start_python(code, **options)).communicate(timeout=600)
    assert process.returncode == 0, stderr
    return stdout


def assert_stiff_plant_fits(solver, engine):
    """Fit a plant with time constants 1e-3 and 10, and assert that both are recovered."""
    a, b = np.array([[-1000.0, 0], [0.1, -0.1]]), np.array([[1000.0], [0]])
    # Each step of the input is followed by logarithmically spaced samples.
    t = (np.arange(0, 120, 6)[:, None] + np.append(0, np.geomspace(3e-4, 4.5, 11))).ravel()
    u = np.repeat(np.random.default_rng(0).standard_normal(20), 12)
    series = pyccnn.Series(t, compute_zoh_response(a, b, [0, 0], t, u[:, None]), u, "zero")
    model = pyccnn.NeuralODE(width=0, hidden=0, order=1)
    solver = pyccnn.Solver(solver, abstol=1e-6, reltol=1e-5)
    fit = pyccnn.fit(series, model, solver=solver, engine=engine, progress=False)
    matrix = fit.structure.split_parameters(fit.parameters)["linear"][1:3] * fit.model.rate
    np.testing.assert_allclose(np.sort(-1 / np.linalg.eigvals(matrix)), [1e-3, 10], rtol=0.02)


def compute_residuals(objective, p):
    """Return the weighted residuals that `objective` scores, as a vector."""
    residuals = objective.compute_residuals(p) * objective.problem.weights
    return residuals[~np.isnan(residuals)]
