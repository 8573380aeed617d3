"""Writing and solving equations, against closed forms and SciPy."""

import dataclasses
import math

import numpy as np
import pytest
from plants import compute_zoh_response, run_python
from scipy.integrate import quad
from scipy.special import expit

import pyccnn
from pyccnn import (
    Equations,
    JuliaFunction,
    Network,
    Signal,
    Solver,
    Spline,
    Unknown,
    convolve,
    delay,
    solve,
)
from pyccnn.symbolic.expressions import FUNCTIONS

T = np.linspace(0, 3, 16)
LAG = Equations(lambda x, u, k: k * (u - x), ["x"], ["u"], {"k": 2})


def test_functions_match_numpy(engine):
    functions = {name: expit if name == "expit" else getattr(np, name) for name in FUNCTIONS}
    a, b = np.array([0.3, 0.9, 0.5, 0, -0.4, -0.7]), np.array([2.0, 0.2, 0.5, 1, -1.0, 3])
    positive = ("sqrt", "log", "log2", "log10", "power", "reciprocal")

    def compute_outputs(a, b):
        return {
            name: f(*(abs(a) + 0.1 if name in positive else a, b, b + 0.1)[: getattr(f, "nin", 3)])
            for name, f in functions.items()
        }

    table = Equations(lambda: 0, ["x"], ["a", "b"], outputs=compute_outputs)
    solution = solve(table, np.arange(6), {"b": b, "a": a}, "zero", engine=engine)
    for name, expected in compute_outputs(a, b).items():
        np.testing.assert_allclose(solution[name], expected, atol=1e-14, err_msg=name)


def test_symbol_arrays_match_matrix_exponential(engine):
    a, b = np.array([[-1, 2.0], [-3, -0.5]]), np.array([[1.0], [0.5]])
    model = Equations(lambda x, v, u: a @ [x, v] + b[:, 0] * u, {"x": 1, "v": 0}, ["u"])
    u = np.random.default_rng(0).standard_normal((len(T), 1))
    solution = solve(model, T, u, "zero", initial={"v": -1}, engine=engine)
    np.testing.assert_allclose(solution.x, compute_zoh_response(a, b, [1, -1], T, u), atol=1e-8)
    np.testing.assert_array_equal(solution["v"], solution.y[:, 1])


@pytest.mark.parametrize("kind", ["python", "listed", "julia"])
def test_input_jump_between_samples(kind, engine):
    u = {
        "python": lambda t: float(t >= 0.77),
        "listed": Signal.function(lambda t: float(t >= 0.77), jumps=[0.77]),
        "julia": JuliaFunction("t -> (print(' '); t >= 0.77)", engine),
    }[kind]
    x = solve(LAG, T, u, parameters={"k": 3}, engine=engine).y
    np.testing.assert_allclose(x, -np.expm1(-3 * np.maximum(T - 0.77, 0)), atol=1e-8)


def test_absolute_time_and_constant_input(engine):
    model = Equations(lambda t, u: u * t, ["x"], ["u"])
    np.testing.assert_allclose(solve(model, T + 5, 2, engine=engine).y, (T + 5) ** 2 - 25)


def test_small_state_accuracy():
    x = solve(Equations(lambda x: -3 * x, {"x": 1e-12}), [0, 1]).y
    assert x[1] == pytest.approx(1e-12 * math.exp(-3), rel=1e-7, abs=0)


def test_stiff_system_with_implicit_solver(engine):
    model = Equations(lambda x, t: -1e7 * (x - np.cos(t)) - np.sin(t), {"x": 1})
    solver = "TRBDF2" if engine == "embedded" else "Rodas5P"
    np.testing.assert_allclose(
        solve(model, T, solver=solver, engine=engine).y, np.cos(T), atol=1e-5
    )


def test_history_initializes_memory(engine):
    history = {"y": lambda t: np.cos(np.pi * t)}
    for rhs in (
        lambda y: -(np.pi**2) / 2 * convolve(lambda tau: 1, y, 1),
        lambda y: -np.pi * delay(y, 0.5),
    ):
        y = solve(Equations(rhs, history), T + 0.3, engine=engine).y
        np.testing.assert_allclose(y, np.cos(np.pi * (T + 0.3)), atol=1e-7)


def test_time_varying_kernel_and_lag(engine):
    def compute_kernel(tau, t):
        return np.exp(-2 * tau) * np.cos(3 * tau + t)

    def compute_outputs(s, t, window):
        return [
            convolve(lambda tau: compute_kernel(tau, t), s, window),
            delay(s, 1 + np.sin(t) / 2, window),
        ]

    model = Equations(
        lambda t: np.cos(t),
        {"s": lambda t: np.sin(t)},
        [],
        {"window": Unknown(1.5)},
        compute_outputs,
    )
    y = solve(model, T, engine=engine).y
    integrals = [quad(lambda a, t=t: compute_kernel(a, t) * np.sin(t - a), 0, 1.5)[0] for t in T]
    np.testing.assert_allclose(y, np.c_[integrals, np.sin(T - 1 - np.sin(T) / 2)], atol=1e-6)


def test_divergence_reports_time(engine):
    with pytest.raises(pyccnn.DivergenceError, match=r"diverges at t = 1(\.2)?\. "):
        solve(Equations(lambda x: x**2, {"x": 0.95}), T, engine=engine)


def test_invalid_julia_function():
    for code in ("t -> nonsense(t)", "t ->", '"text"'):
        with pytest.raises(pyccnn.DataError, match="JuliaFunction"):
            solve(LAG, T, JuliaFunction(code))


def test_multichannel_julia_function():
    model = Equations(lambda a, b: a * b, ["x"], ["a", "b"])
    np.testing.assert_allclose(solve(model, T, JuliaFunction("t -> (t, 2)")).y, T**2, atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slopes": lambda x, rates: -x}, "'rates'.*Did you mean 'rate'"),
        ({"slopes": lambda x: -k * x}, "name 'k'"),  # noqa: F821
        ({"slopes": lambda x: {"xx": x}}, "'xx'.*Did you mean 'x'"),
        ({"slopes": lambda x: {}}, "nothing for x"),
        ({"slopes": lambda x: [x, x]}, "2 value"),
        ({"slopes": lambda x: None}, "for x.*None"),
        ({"slopes": lambda x: {"x": np.ones(2) * x}}, "single number"),
        ({"slopes": lambda x: x[0]}, "single number"),
        ({"slopes": lambda x: 1j * x}, "single number"),
        ({"slopes": lambda x: math.sin(x)}, "np.sin"),
        ({"slopes": lambda x: x if x > 0 else 0}, "np.where"),
        ({"slopes": lambda x: max(x, 0)}, "np.maximum"),
        ({"slopes": lambda x: np.i0(x)}, "cannot use np.i0"),
        ({"slopes": lambda x: delay(x, -1)}, "positive"),
        ({"slopes": lambda x: delay(x, x)}, "window="),
        ({"slopes": lambda x: delay(x, 1, order=1000)}, "order"),
        ({"slopes": "-x"}, "give a function"),
        ({"states": ["x", "rate"]}, "used twice"),
        ({"states": ["x); run(`ls`"]}, "Python variables"),
        ({"states": {"x": math.nan}}, "finite"),
        ({"states": {"x": lambda x: x}}, "initial x"),
        ({"outputs": ["y"]}, "'y'"),
        ({"parameters": {"rate": "1"}}, "rate"),
        ({"parameters": {"rate": 1, "unused": Unknown()}}, "unused appears in no"),
        ({"slopes": lambda f: f, "parameters": {"f": Network()}}, "Call it"),
        ({"slopes": lambda x, f: f(x) + f(x, x), "parameters": {"f": Network()}}, "same number"),
        ({"slopes": lambda x, f: f(x, x), "parameters": {"f": Spline(0, 1)}}, "one argument"),
    ],
)
def test_invalid_equations(changes, message):
    valid_arguments = {
        "slopes": lambda x, rate: -rate * x,
        "states": ["x"],
        "parameters": {"rate": 1},
    }
    with pytest.raises(pyccnn.SettingError, match=message):
        Equations(**valid_arguments | changes)


def test_invalid_solve_arguments_do_not_start_julia():
    code = """
        import pytest
        from pyccnn.engines.selection import EMBEDDED
        model = pyccnn.Equations(lambda x, u, k: k * u - x, ["x"], ["u"], {"k": 1})
        learned = pyccnn.Equations(lambda x, f: f(x), ["x"], [], {"f": pyccnn.Network()})
        for equations, options, error, message in (
            (model, {}, pyccnn.DataError, "1 input"),
            (model, {"u": {"w": 1}}, pyccnn.SettingError, "input 'w'"),
            (model, {"u": 1, "initial": {"k": 1}}, pyccnn.SettingError, "state 'k'"),
            (model, {"u": 1, "parameters": [1]}, pyccnn.SettingError, "by name"),
            (learned, {}, pyccnn.SettingError, "not been learned"),
        ):
            with pytest.raises(error, match=message):
                pyccnn.solve(equations, [0, 1], **options)
        assert EMBEDDED.pid is None
    """
    run_python(code)


def test_equations_equality():
    assert (
        dataclasses.replace(LAG)
        == LAG
        == Equations(lambda k, u, x: k * (u - x), "x", "u", {"k": 2})
    )
    assert LAG.with_values(k=3) != LAG
    with pytest.raises(pyccnn.SettingError, match="between a number and a function"):
        LAG.with_values(k=Network())


@pytest.mark.sciml
def test_sciml_unsupported_settings():
    with pytest.raises(pyccnn.SettingError, match="dt="):
        solve(LAG, T, 1, solver="SSPRK22")
    x = solve(LAG, T, 1, solver=Solver("SSPRK22", dt=0.001)).y
    np.testing.assert_allclose(x, -np.expm1(-2 * T), atol=1e-5)
    model = Equations(lambda x, k: -k * delay(x, 1), {"x": 1}, [], {"k": Unknown(1)})
    solver, training = Solver("Tsit5", sensealg="Backsolve"), pyccnn.Training(optimizer="adam")
    with pytest.raises(pyccnn.SettingError, match="memory"):
        pyccnn.fit(pyccnn.Series(T, np.cos(T)), model, training, solver, progress=False)
