"""End-to-end calls against closed forms."""

import numpy as np
import pytest
from numpy.polynomial import legendre
from plants import (
    build_transport_matrices,
    compute_zoh_response,
    make_fit_with_weights,
    make_multisine,
    make_times,
    simulate_duffing,
)
from scipy.integrate import quad

import pyccnn
from pyccnn import CCNN, NeuralODE, Series, Signal, Solver, State
from pyccnn.data.grid import Grid
from pyccnn.engines.messages import build_transport_request
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.selection import EMBEDDED

EXPLICIT_SOLVERS = [
    info.name for info in pyccnn.solvers() if "embedded" in info.engines and not info.stiff
]


def test_staircase_matches_matrix_exponential(engine):
    rng = np.random.default_rng(0)
    t, order = make_times(80, uneven=True), 4
    series = Series(t, rng.standard_normal(80), rng.standard_normal(80), "zero")
    linear = 0.3 * rng.standard_normal((1 + 2 + 2 * order + 1, 2))
    linear[0], linear[1:3] = 0, [[-1, -2], [2, -1]]
    model = CCNN(window=1.3, order=order, width=0, hidden=1, rate=1.0)
    fit = make_fit_with_weights(model, series, linear=linear)

    a, b = np.zeros((10, 10)), np.zeros((10, 1))
    a[:2], b[:2] = linear[1:11].T, linear[11:].T
    a[2:6, 2:6], a[2:6, :1] = a[6:, 6:], b[6:] = build_transport_matrices(order, 1.3)
    x = rng.standard_normal(10)
    y = fit.simulate(series, initial=State(x), engine=engine)
    np.testing.assert_allclose(
        y, compute_zoh_response(a, b, x, t, series.u)[:, 0], rtol=0, atol=1e-8
    )


@pytest.mark.parametrize("name", ["BS3", "DP5", "Tsit5"])
def test_dense_output_matches_matrix_exponential(name):
    a, x = np.array([[-0.1, 1], [-2, -0.2]]), np.array([1.0, 0])
    series = Series(make_times(30), np.random.default_rng(0).standard_normal((30, 2)))
    fit = make_fit_with_weights(
        NeuralODE(width=0, hidden=0, rate=1.0), series, linear=np.r_[[[0, 0]], a.T]
    )
    records = [Series(make_times(n, 5 / n, uneven=True, seed=n)) for n in (2, 10, 300, 2000)]
    grid = Grid.from_records(records, [], 2)
    segments = Segments.from_states(grid.first_nodes, grid.last_nodes, np.tile(x, (4, 1)))
    system = fit.structure.to_request() | {"rate": 1.0}
    with Problem(EMBEDDED, system, grid, segments, Solver(name, 1e-8), 0.01) as problem:
        problem.set_dense_output(True)
        assert problem.dense_output
        runs = np.split(problem.simulate(fit.parameters).outputs, grid.first_nodes[1:])
    for record, y in zip(records, runs, strict=True):
        expected = compute_zoh_response(
            a, np.zeros((2, 0)), x, record.t, np.zeros((len(record), 0))
        )
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-6)


def test_equations_resolve_one_sample_pulse():
    pulse = pyccnn.Equations(lambda t: np.where(abs(t - 70.5) < 0.5, 1, 0), {"x": 1.0})
    assert pyccnn.solve(pulse, np.arange(100.0)).y[-1] == pytest.approx(2, abs=1e-5)


@pytest.fixture(scope="module")
def double_integrator():
    series = Series(make_times(30), np.ones((30, 2)), np.ones(30))
    linear = [[0, 0], [0, 1], [0, 0], [1, 0]]
    return make_fit_with_weights(NeuralODE(width=0, hidden=0, rate=1.0), series, linear=linear)


def test_function_input_integral(double_integrator, engine):
    t = np.array([0, 0.3, 2.0, 5.0])
    y = double_integrator.simulate(
        Series(t, u=lambda t: t**2), None, State(np.zeros(2)), None, engine
    )
    np.testing.assert_allclose(y, np.c_[t**3 / 3, t**4 / 12], rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("u", "area"),
    [
        (Signal([0, 1.5, 2.5, 4], [1, -1, 2, 0], "zero"), 1.5 - 1 + 3),
        (Signal([0, 1.5, 2.5, 4], [1, -1, 2, 0], "linear"), 0 + 0.5 + 1.5),
        (Signal([-1, 0.5, 1.7, 3, 5], np.array([-1, 0.5, 1.7, 3, 5]) ** 3, "cubic"), 64),
        (Signal.function(lambda t: float(t > 1.1), jumps=[1.1]), 2.9),
        (lambda t: float(t >= np.pi), 4 - np.pi),
        (lambda t: np.sin(40 * t), (1 - np.cos(160)) / 40),
    ],
    ids=["zero", "linear", "cubic", "listed jump", "unlisted jump", "fast"],
)
def test_asynchronous_input_integral(double_integrator, engine, u, area):
    series = Series([0, 1, 4], u=u)
    y = double_integrator.simulate(series, initial=State(np.zeros(2)), engine=engine)
    assert y[-1, 0] == pytest.approx(area, abs=1e-9)


def test_integral_equation_closed_form(engine):
    # y' = -(π²/2) ∫₀¹ y(t - τ) dτ continues the history cos(πt).
    t = np.linspace(-8, 0, 1601)
    past, future = Series(t, np.cos(np.pi * t)), np.linspace(0.1, 6, 20)
    linear = np.zeros((14, 1))
    linear[2] = -(np.pi**2) / 2
    fit = make_fit_with_weights(
        CCNN(window=1.0, order=12, width=0, hidden=0, rate=1.0), past, linear=linear
    )
    y = fit.forecast(past, future, engine=engine)
    np.testing.assert_allclose(y, np.cos(np.pi * future), atol=1e-7)
    np.testing.assert_allclose(fit.kernel([0, 0.4, 1, 1.1])[:, 0, 0], [-(np.pi**2) / 2] * 3 + [0])


def test_field_satisfies_pde():
    # ∂m/∂τ = K(τ) s(t - τ) and m(t, 0) = 0, checked for the input, whose past is known exactly.
    record, u = simulate_duffing(300), make_multisine(0)
    series = Series(record.t, 5 * record.y + 2, lambda t: 3 * u(t) - 1)
    model = CCNN(window=1.5, order=12, width=2, hidden=0, output_memory=False)
    training, solver = pyccnn.Training(iterations=3), Solver("Vern7", 1e-9)
    fit = pyccnn.fit(series, model, training, solver, progress=False)
    tau, rows = np.linspace(0.05, 1.45, 8), slice(100, None, 20)
    above, below = fit.field(series, tau + 1e-4), fit.field(series, tau - 1e-4)
    past = 3 * u(series.t[rows, None] - tau) - 1
    expected = fit.kernel(tau)[:, :, 1] * past[:, :, None]
    derivative = (above - below)[rows] / 2e-4
    np.testing.assert_allclose(derivative, expected, atol=1e-5 * np.abs(expected).max())
    assert (fit.field(series, 0.0)[rows] == 0).all()


def test_kernel_reproduces_output():
    rng, u, t = np.random.default_rng(0), make_multisine(1), np.linspace(0, 12, 241)
    linear = np.vstack([[0], [0], rng.standard_normal((10, 1)), [0]])
    series = Series(t, 0 * t, u)
    model = CCNN(window=0.8, order=10, width=0, hidden=0, rate=2.0, output_memory=False)
    fit = make_fit_with_weights(model, series, linear=linear)
    y = fit.simulate(series, warmup=100)
    tau, weights = legendre.leggauss(30)
    tau, weights = 0.4 * (tau + 1), 0.4 * weights
    weighted = weights * fit.kernel(tau)[:, 0, 1]
    increment = quad(lambda time: weighted @ u(time - tau), t[100], t[-1])[0]
    assert y[-1] - y[100] == pytest.approx(increment, abs=1e-6)


@pytest.mark.parametrize("name", EXPLICIT_SOLVERS)
@pytest.mark.parametrize("order", [1, 2, 6, 16, 32])
def test_stable_step_bounds_transient_growth(name, order):
    solver, basis_norms = Solver(name), np.sqrt(2 * np.arange(order) + 1)
    dt = 1.02 * solver.compute_stable_step(1.0, order)
    t = np.arange(0, 4 + dt, dt)
    grid = Grid(t, np.zeros((len(t), 1, 1)), np.zeros((len(t), 0)), [np.arange(len(t))])
    # One initial state for each orthonormal basis vector gives the full transition matrix.
    segments = Segments.from_states(
        np.zeros(order, int), np.full(order, len(t) - 1), np.diag(basis_norms)
    )
    system = build_transport_request(1, order, np.ones(1))
    with Problem(EMBEDDED, system, grid, segments, solver, 2 * dt) as problem:
        states = problem.simulate(np.zeros(0), save_indices=np.arange(len(t))).states
    transitions = (states / basis_norms).reshape(order, len(t), order).transpose(1, 0, 2)
    growth = np.linalg.norm(transitions, 2, axis=(1, 2))
    assert growth.max() < 2
    assert growth[-1] < 0.5
