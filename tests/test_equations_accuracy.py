"""Tolerances in any units, breakpoints, delays and solver limits, against closed forms."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.special import gammainc

import pyccnn
from pyccnn import Equations, Series, Solver, Training, Unknown, convolve, delay, solve

DEAD_TIME = Equations(
    lambda x, u, k, lag: delay(u, lag) - k * x,
    states=["x"],
    inputs=["u"],
    parameters={"k": Unknown(0.5), "lag": Unknown(0.25, lower=0)},
)


def fit_quietly(*arguments, **options):
    return pyccnn.fit(*arguments, progress=False, **options)


def compute_step_responses(t, times, heights, k=1.0):
    """Return the solution of x' = u - k x from rest, where u steps by `heights` at `times`."""
    return -np.expm1(-k * np.maximum(t[:, None] - times, 0)) @ np.asarray(heights) / k


def make_dead_time_record(lag, k=1.0, noise=0.0):
    rng, t = np.random.default_rng(0), 0.25 * np.arange(60)
    u = np.repeat([0, *rng.standard_normal(11)], 5)
    y = compute_step_responses(t, t + lag, np.diff(u, prepend=0), k)
    return Series(t, y + noise * rng.standard_normal(60), u, "zero")


def make_robertson(unit):
    def compute_rhs(a, b, c):
        first, second, third = 0.04 * a, 3e7 / unit * b * b, 1e4 / unit * b * c
        return [third - first, first - second - third, second]

    return compute_rhs


@pytest.mark.parametrize("solver", ["Tsit5", Solver("Tsit5", reltol=1e-8)], ids=["name", "reltol"])
@pytest.mark.parametrize("scales", [(1e-12, 1e-12), (1e-30, 1e15), (1e12, 1)])
def test_zero_start_in_any_units(scales, solver, engine):
    t, (a, b) = np.linspace(0, 20, 11), scales
    model = Equations(lambda x, z, t: [a * np.sin(3 * t) - x, b - 0.01 * z], ["x", "z"])
    expected = [(np.sin(3 * t) - 3 * np.cos(3 * t) + 3 * np.exp(-t)) / 10, -np.expm1(-t / 100)]
    actual = solve(model, t, solver=solver, engine=engine).x / [a, 100 * b]
    assert_allclose(actual.T, expected, rtol=0, atol=1e-7)


def test_long_chain_from_zero(engine):
    names, t = [f"x{i}" for i in range(10)], np.linspace(0, 20, 21)
    model = Equations(lambda **x: -np.diff(np.array([1e-12, *(x[n] for n in names)])), names)
    assert_allclose(solve(model, t, engine=engine).x[:, -1], 1e-12 * gammainc(10, t), rtol=1e-5)


def test_growth_from_small_source_in_one_interval(engine):
    x = solve(Equations(lambda x: 1e-12 + x, ["x"]), [0, 30], engine=engine).y
    assert x[1] == pytest.approx(1e-12 * np.expm1(30), rel=1e-5)


def test_regrowth_from_near_extinction(engine):
    model = Equations(lambda x, t: x * t / 20 - 2 * x, {"x": 1})  # It falls to exp(-40).
    assert solve(model, [0, 80], engine=engine).y[1] == pytest.approx(1, rel=1e-5)


def test_equilibrium_with_rounding_noise(engine):
    model = Equations(lambda x, v: [v, 0.3 - 3 * x - 0.1 * v], {"x": 0.1, "v": 0})
    solution = solve(model, np.linspace(0, 100, 5), engine=engine)
    assert_allclose(solution.x, [[0.1, 0]] * 5, rtol=0, atol=1e-9)


@pytest.mark.parametrize("start", [0, 1e-30])
def test_state_switch_starts_resting_state(start):
    model = Equations(lambda s, x: [1, np.where(s > 2.3, 1e9, 0)], {"s": 0, "x": start})
    assert solve(model, [0, 1, 2, 3]).y[-1, 1] == pytest.approx(0.7e9, rel=1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e9])
@pytest.mark.parametrize("t", [[0, 1e11], [0, *np.logspace(-2, 11, 27)]], ids=["one", "many"])
def test_robertson_in_any_units(unit, t):
    rhs, options = make_robertson(1), {"method": "LSODA", "rtol": 1e-8, "atol": 1e-20}
    expected = solve_ivp(lambda _, x: rhs(*x), (0, 1e11), [1, 0, 0], t_eval=t, **options).y.T
    model = Equations(make_robertson(unit), {"a": unit, "b": 0, "c": 0})
    solver = Solver("TRBDF2", abstol=1e-14 * unit, reltol=1e-6)
    assert_allclose(solve(model, t, solver=solver).x / unit, expected, rtol=2e-3, atol=1e-13)
    assert_allclose(solve(model, t, solver="TRBDF2").x / unit, expected, rtol=2e-3, atol=1e-8)


def test_fixed_implicit_steps_in_any_units():
    def solve_in_unit(unit):
        model = Equations(lambda x: -(x**3) / unit**2, {"x": unit})
        return solve(model, [0, 4], solver=Solver("TRBDF2", dt=0.5)).y[1] / unit

    assert solve_in_unit(1) == pytest.approx(1 / 3, rel=0.05)
    assert solve_in_unit(1e-15) == pytest.approx(solve_in_unit(1), rel=1e-10)


def test_many_cycles_in_one_interval():
    model = Equations(lambda x, v: [v, -x], {"x": 1, "v": 0})
    assert_allclose(solve(model, [0, 3e4]).x[1], [np.cos(3e4), -np.sin(3e4)], atol=1e-3)


@pytest.mark.parametrize(
    ("rate", "area"),
    [
        (lambda t: np.where((t >= 10) & (t < 10.001), 1, 0), 0.001),
        (lambda t: np.heaviside(t - 10, 0) - np.heaviside(2 * t - 20.002, 1), 0.001),
        (lambda t, start: 1 - np.sign(abs(t - start) - 0.001), 0.004),
        (lambda t: (t - 1) % 6 < 0.001, 0.004),
        (lambda t: np.floor(t / 7 + 0.001) - np.floor(t / 7), 0.021),
        (lambda t: np.maximum(0, 1 - 1000 * abs(t - 9)), 0.001),
        (lambda t: (t - 9) ** 2 < 1e-6, 0.002),
        (lambda t: np.sin(t) > np.cos(0.001), 0.008),
        (lambda t: t * (18 - t) > 81 - 1e-4, 0.02),
        (lambda t: np.exp(-(((t - 9) / 0.001) ** 2)), 0.001 * np.sqrt(np.pi)),
        (lambda t: np.tanh((t - 9) / 1e-4) - np.tanh((t - 9.01) / 1e-4), 0.02),
        (lambda t: delay(np.where(abs(t - 9) < 0.001, 1, 0), 2), 0.002),
    ],
)
def test_short_pulse_in_time(rate, area, engine):
    model = Equations(rate, ["x"], parameters={"start": 7.3})
    assert solve(model, [0, 4, 24], engine=engine).y[-1] == pytest.approx(area, rel=1e-5)


def test_periodic_dosing_with_fixed_steps(engine):
    model = Equations(
        lambda t: np.where(t % 8 < 0.25, 4, 0), ["x"], outputs=lambda x, t: [x, t < 8]
    )
    y = solve(model, [0, 8, 20], solver=Solver("RK4", dt=3), engine=engine).y
    assert_allclose(y, [[0, 1], [1, 0], [3, 0]], atol=1e-12)


def test_fit_resolves_pulse(engine):
    model = Equations(
        lambda c, t, k: np.where((t > 1) & (t < 1.01), 100, 0) - k * c, ["c"], [], {"k": Unknown(1)}
    )
    records = [
        Series(t, compute_step_responses(t, [1, 1.01], [100, -100], 0.3))
        for t in (np.arange(0, 12, 2.0), np.arange(0.5, 9, 3.0))
    ]
    assert fit_quietly(records, model, engine=engine).estimates["k"] == pytest.approx(0.3, 1e-6)


def test_too_many_switches():
    with pytest.raises(pyccnn.SettingError, match="switch"):
        solve(Equations(lambda t: t % 1e-9, ["x"]), [0, 1])


def test_delayed_input_is_shifted(engine):
    def compute_outputs(u, t):
        return [delay(u, 5), delay(t * delay(u, 2) ** 2, 3)]

    t, model = np.linspace(0, 20, 201), Equations(lambda: 0, ["x"], ["u"], outputs=compute_outputs)
    y = solve(model, t, lambda t: np.cos(13 * t), engine=engine).y
    shifted = np.cos(13 * np.maximum(t - 5, 0))
    assert_allclose(y, np.c_[shifted, (t - 3) * shifted**2], rtol=0, atol=1e-8)


def test_negative_lag():
    with pytest.raises(pyccnn.SettingError, match="lag of input 'u'"):
        solve(DEAD_TIME, [0, 1], 1, parameters={"lag": -1})


@pytest.mark.parametrize("optimizer", ["lm", "bfgs"])
def test_unknown_dead_time(optimizer, engine):
    training = Training(optimizer=optimizer, iterations=30)
    fit = fit_quietly(make_dead_time_record(0.61), DEAD_TIME, training, engine=engine)
    assert fit.estimates == pytest.approx({"k": 1, "lag": 0.61}, rel=1e-5)


def test_dead_time_standard_error():
    fit = fit_quietly(make_dead_time_record(0.61, noise=0.01), DEAD_TIME)
    k, lag = fit.estimates.values()
    columns = [
        make_dead_time_record(lag + b, k + a).y - make_dead_time_record(lag - b, k - a).y
        for a, b in 5e-7 * np.eye(2)
    ]
    expected = 1e-8 * np.sqrt(np.diag(np.linalg.inv(np.inner(columns, columns))))
    assert_allclose([*fit.standard_errors.values()], expected, rtol=0.3)


def test_state_keeps_delayed_input():
    record = make_dead_time_record(0.61)
    fit, (past, future) = fit_quietly(record, DEAD_TIME), record.split(at=5.5)
    assert_allclose(fit.simulate(future, initial=fit.state(past)), future.y, atol=1e-5)


@pytest.mark.parametrize(
    "read_past",
    [
        lambda x, order: delay(x, 5, order=order),
        lambda x, order: delay(x, 5, window=5, order=order),
        lambda x, order: convolve(lambda tau: 1, x, 5, order=order),
    ],
)
def test_unresolved_history_names_order(read_past, engine):
    def solve_with_order(order):
        states = {"x": lambda t: np.sin(12 * t)}
        model = Equations(
            lambda t: 12 * np.cos(12 * t), states, [], {}, lambda x: read_past(x, order)
        )
        return solve(model, t, engine=engine).y

    t = np.linspace(0, 8, 41)
    with pytest.raises(pyccnn.SettingError, match="order=16"):
        solve_with_order(16)
    delayed, integral = np.sin(12 * (t - 5)), (np.cos(12 * (t - 5)) - np.cos(12 * t)) / 12
    y = solve_with_order(64)
    assert min(np.abs(y - delayed).max(), np.abs(y - integral).max()) < 1e-5


def test_chaos_passes_order_check():
    model = Equations(lambda x: 0.2 * delay(x, 17) / (1 + delay(x, 17) ** 10) - 0.1 * x, {"x": 1.2})
    x = solve(model, np.arange(4000.0)).y[500:]
    assert [x.min(), x.max()] == pytest.approx([0.42, 1.32], abs=0.01)


def test_estimated_history_passes_order_check():
    model = Equations(lambda x: -np.pi / 2 * delay(x, 1), {"x": Unknown(1)})
    t = np.linspace(0, 12, 61)
    record = Series(t, np.cos(np.pi * t / 2) + 0.02 * np.random.default_rng(0).standard_normal(61))
    fit = fit_quietly(record, model)
    assert_allclose(fit.simulate(record, warmup=0), np.cos(np.pi * t / 2), atol=0.06)


def test_fit_warns_of_low_order():
    t = np.linspace(0, 4, 41)
    model = Equations(lambda x, k: -k * delay(x, 1, order=2), {"x": 1}, [], {"k": Unknown(1)})
    with pytest.warns(pyccnn.FitWarning, match="order=2"):
        fit_quietly(Series(t, np.cos(1.5 * t)), model)


def test_step_limit_status(engine):
    model, solver = Equations(lambda x, v: [v, -x], {"x": 1, "v": 0}), Solver("Tsit5", maxiters=99)
    with pytest.raises(pyccnn.StepLimitError, match="maxiters") as caught:
        solve(model, [0, 1, 1000], solver=solver, engine=engine)
    assert (caught.value.status, caught.value.time) == ("step_limit", 1000)


def test_neural_step_limit():
    series = Series(np.arange(40.0), np.sin(np.arange(40.0)))
    fit = fit_quietly(series, pyccnn.NeuralODE(width=2, hidden=1), Training(iterations=2))
    with pytest.raises(pyccnn.StepLimitError, match="maxiters"):
        fit.simulate(series, solver=Solver("Heun", 1e-12, maxiters=2))


def test_chattering_status(engine):
    model = Equations(lambda x, v: [v, -x - 0.3 * np.sign(v)], {"x": 2, "v": 0})
    with pytest.raises(pyccnn.StepLimitError, match="discontinuous") as caught:
        solve(model, np.arange(20.0), engine=engine)
    assert (caught.value.status, caught.value.time) == ("chattering", 10)  # It sticks at 3π.


def test_max_seconds_interrupts_solve(engine):
    model = Equations(lambda x, k: -k * x, {"x": 1}, [], {"k": Unknown(2)})
    series, solver = Series([0, 1, 2], [1, 0.4, 0.1]), Solver("Vern7", dt=1.1e-9)  # 2e9 steps
    fit = fit_quietly(series, model, Training(max_seconds=0.01), solver, engine)
    assert (fit.history.stopped, fit.estimates) == ("out of time", {"k": 2})
    assert_allclose(fit.simulate(series, solver="Tsit5"), np.exp(-2 * series.t), rtol=1e-7)


def test_max_seconds_interrupts_neural_solve():
    t, training = np.arange(40.0), Training(max_seconds=0.01)
    model = pyccnn.NeuralODE(width=8, hidden=1)
    with pytest.raises(pyccnn.SettingError, match="max_seconds"):
        fit_quietly(Series(t, np.sin(t)), model, training, Solver("Vern7", dt=1e-6))


@pytest.mark.parametrize("solver", ["Tsit5", "TRBDF2"])
@pytest.mark.filterwarnings("ignore::pyccnn.FitWarning")  # The others have extreme scales.
def test_record_is_independent_of_list(solver, engine):
    model = Equations(
        lambda x, u, t, k: delay(u, 0.3) * (t % 2 < 1) - k * x**3, ["x"], ["u"], {"k": Unknown(1)}
    )
    t = np.linspace(0, 5, 6)
    record = Series(t, solve(model, t, np.cos(t), "linear").y, np.cos(t), "linear")
    fit, options = fit_quietly(record, model), {"solver": solver, "engine": engine}
    others = [Series(t * s + 1, u=np.sin(t) * a) for s, a in [(1e-3, 1e-9), (7, 1), (0.1, 50)]]
    batched = fit.simulate([*others, record], **options)[-1]
    assert_allclose(batched, fit.simulate(record, **options), rtol=1e-13)


def test_training_records_start_from_fitted_states(tmp_path):
    t = np.linspace(0, 4, 21)
    records = [Series(t, start * np.exp(-t)) for start in (1, -2, 3)]
    model = Equations(lambda x, k: -k * x, {"x": Unknown()}, [], {"k": Unknown(2)})
    fit_quietly(records, model).save(tmp_path / "fit")
    actual = pyccnn.load(tmp_path / "fit").simulate(records[::-1], warmup=0)
    assert_allclose(actual, [record.y for record in records[::-1]], atol=1e-6)


@pytest.mark.parametrize("warmup", [None, 50])
def test_warmup_keeps_known_states(warmup):
    model = Equations(
        lambda depot, c: {"depot": -0.2 * depot, "c": 0.2 * depot, "baseline": 0},
        states={"depot": 10, "c": 0, "baseline": Unknown(1)},
        outputs=lambda c, baseline: c + baseline,
    )
    t = np.append(0.002 * np.arange(50), np.linspace(1, 40, 60))
    expected, noise = 3 - 10 * np.expm1(-0.2 * t), np.random.default_rng(0).standard_normal(110)
    fit = fit_quietly(Series(t, expected - 2), model)
    assert_allclose(
        fit.simulate(Series(t, expected + 0.1 * noise), warmup)[50:], expected[50:], 0.02
    )


@pytest.mark.parametrize(
    "bounds", [{"max": 1, "min": 0}, {"a_max": 1, "a_min": 0}, {"max": 1}, {"min": 0}]
)
def test_clip_keywords(bounds):
    u, model = [-0.5, 0.25, 1.5], Equations(lambda: 0, "x", "u", {}, lambda u: np.clip(u, **bounds))
    assert_array_equal(solve(model, [0, 1, 2], u, "zero").y, np.clip(u, **bounds))


def test_annotations_are_not_evaluated():
    def compute_rhs(x: Undefined) -> Undefined:  # noqa: F821
        return -x

    assert solve(Equations(compute_rhs, {"x": 1}), [0, 1]).y[1] == pytest.approx(np.exp(-1))


def test_solver_replace():
    replaced = dataclasses.replace(Solver("Tsit5", 1e-10, 1e-3, maxiters=50), reltol=1e-9)
    assert replaced == Solver("Tsit5", 1e-10, 1e-9, maxiters=50)


@pytest.mark.parametrize(
    "changes",
    [
        {"slopes": lambda x, u, k, lag: delay(u, lag) - k * x**3},
        {"states": {"x": 1}},
        {"parameters": DEAD_TIME.parameters | {"k": 0.5}},
    ],
)
def test_checkpoint_identifies_equations(changes, tmp_path):
    record, path = make_dead_time_record(0.61), tmp_path / "checkpoint"
    fit_quietly(record, DEAD_TIME, Training(max_seconds=1e-9), checkpoint=path)
    with pytest.raises(pyccnn.ModelFileError, match="checkpoint"):
        fit_quietly(record, dataclasses.replace(DEAD_TIME, **changes), checkpoint=path)
    assert fit_quietly(record, DEAD_TIME, checkpoint=path).estimates["k"] == pytest.approx(1)
