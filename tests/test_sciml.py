"""The SciML engine, on the real packages."""

import dataclasses
import importlib.util
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from plants import assert_close, assert_stiff_plant_fits, run_python, simulate_duffing, start_python

import pyccnn
from pyccnn import CCNN, NeuralODE, Series, Solver, Training
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.sciml import packages
from pyccnn.engines.selection import EMBEDDED, SCIML

pytestmark = pytest.mark.sciml

SMALL_MODEL = CCNN(window=1.5, order=3, width=3, hidden=1)
TRAIN, TEST = simulate_duffing(600), simulate_duffing(120, seed=1)
ACCURATE_SOLVER = Solver("Vern7", 1e-10)
REPRESENTATIVE_SOLVERS = (
    "Euler Heun RK4 BS3 DP5 Tsit5 OwrenZen4 Vern6 Vern9 DP8 VCABM SSPRK43 ROCK4 Rosenbrock23 "
    "Rodas5P TRBDF2 KenCarp4 RadauIIA5 FBDF QNDF ABDF2 AutoTsit5"
)
ALL_SOLVERS = [info.name for info in pyccnn.solvers()]


def get_julia_base():
    SCIML.start()
    return sys.modules["juliacall"].Base


@pytest.fixture(scope="module")
def ode():
    return packages.load("OrdinaryDiffEq")


@pytest.fixture(scope="module")
def fit():
    return pyccnn.fit(TRAIN, SMALL_MODEL, Training(iterations=20), progress=False)


def open_problem(fit, engine, solver, hold="zero", uneven=True, count=11):
    """Open a problem on segments of unequal length."""
    record = simulate_duffing(50, seed=2, uneven=uneven)
    y = np.where(np.arange(50) % 7 == 3, np.nan, record.y)
    grid = fit.layout.build_grid([Series(record.t, y, record.u, hold)])
    first = 3 * np.arange(count)
    width = fit.structure.get_shapes()["encoder"][0] - 1
    contexts = 0.3 * np.random.default_rng(0).standard_normal((count, width))
    segments = Segments(first, first + 1, first + 8 + first % 4, contexts, encoded=True)
    engine.start()
    return Problem(engine, fit.structure.to_request(), grid, segments, solver, 0.5)


@pytest.mark.parametrize("count", [1, 11])
@pytest.mark.parametrize(("hold", "uneven"), [("zero", True), ("zero", False), ("cubic", False)])
def test_engines_agree(fit, hold, uneven, count):
    solver, p = Solver("Tsit5", 1e-10), fit.parameters
    with (
        open_problem(fit, EMBEDDED, solver, hold, uneven, count) as embedded,
        open_problem(fit, SCIML, solver, hold, uneven, count) as sciml,
    ):
        np.testing.assert_allclose(sciml.simulate(p)[0], embedded.simulate(p)[0], rtol=0, atol=1e-8)
        assert_close(sciml.compute_loss_gradient(p)[1], embedded.compute_loss_gradient(p)[1], 1e-6)
        for a, b in zip(
            sciml.compute_normal_equations(p), embedded.compute_normal_equations(p), strict=True
        ):
            assert_close(a, b, 1e-6)


def test_checkpointed_adjoint_on_long_record(fit):
    grid, start = fit.layout.build_grid([TRAIN]), np.zeros((1, fit.structure.state_count))
    segments, gradients = Segments.from_states(grid.first_nodes, grid.last_nodes, start), []
    SCIML.start()
    for engine in EMBEDDED, SCIML:
        with Problem(
            engine, fit.structure.to_request(), grid, segments, Solver("Tsit5", 1e-10), 1
        ) as problem:
            gradients.append(problem.compute_loss_gradient(fit.parameters)[1])
    assert_close(*gradients, 1e-6)


@pytest.mark.parametrize(
    ("name", "sensealg"),
    [("Tsit5", s) for s in ("Gauss", "Interpolating", "Quadrature", "Backsolve")]
    + [("Rodas5P", "Gauss")],
)
def test_adjoint_gradients(name, sensealg):
    fit = pyccnn.fit(TRAIN, NeuralODE(width=3), Training(iterations=3), progress=False)
    with (
        open_problem(fit, EMBEDDED, ACCURATE_SOLVER, "linear", False) as embedded,
        open_problem(fit, SCIML, Solver(name, 1e-10, sensealg=sensealg), "linear", False) as sciml,
    ):
        assert_close(
            sciml.compute_loss_gradient(fit.parameters)[1],
            embedded.compute_loss_gradient(fit.parameters)[1],
            1e-6,
        )


def test_backsolve_with_memory_is_rejected():
    with pytest.raises(pyccnn.SettingError, match="unstable for a model with memory"):
        pyccnn.fit(TRAIN, SMALL_MODEL, solver=Solver("Tsit5", sensealg="BacksolveAdjoint"))


@pytest.mark.parametrize(
    "name", ALL_SOLVERS if os.environ.get("PYCCNN_EVERY_SOLVER") else REPRESENTATIVE_SOLVERS.split()
)
def test_named_solver_accuracy(fit, name):
    exact = fit.simulate(TEST, solver=ACCURATE_SOLVER)
    y = fit.simulate(TEST, solver=name, engine="sciml")
    assert 0 < np.nanmax(np.abs(y - exact)) < 5e-3


def test_solver_options_and_objects(fit, ode, tmp_path):
    exact = fit.simulate(TEST, solver=ACCURATE_SOLVER)
    for solver in (
        Solver("FBDF", 1e-9, max_order=get_julia_base().Val(3), dtmax=0.05),
        Solver(ode.Rodas5P(), 1e-9),
    ):
        np.testing.assert_allclose(fit.simulate(TEST, solver=solver), exact, atol=1e-5)
    with pytest.warns(pyccnn.FitWarning, match="will load with"):
        dataclasses.replace(fit, solver=solver).save(tmp_path / "model.ccnn")
    assert pyccnn.load(tmp_path / "model.ccnn").solver == Solver("Rodas5P", 1e-9)


def test_invalid_solvers(fit, ode):
    for create_solver, message in (
        (lambda: Solver("Vern9", colour="run(`false`)"), "does not take .'colour'."),
        (lambda: Solver("AB3", 1e-6), "takes no tolerances"),
        (lambda: ode.ODEProblem, "not an ODE solver"),
    ):
        with pytest.raises(pyccnn.SettingError, match=message) as caught:
            fit.simulate(TEST, solver=create_solver())
        assert "Stacktrace" not in str(caught.value)


@pytest.mark.parametrize(
    ("optimizer", "iterations"), [("lm", 20), ("adam", 300), ("bfgs", 100), ("lbfgs", 150)]
)
def test_optimizer_converges_and_fit_is_portable(optimizer, iterations):
    options = {"learning_rate": 0.03, "batch": 16} if optimizer == "adam" else {}
    training = Training(optimizer=optimizer, iterations=iterations, **options)
    fit = pyccnn.fit(TRAIN, SMALL_MODEL, training, engine="sciml", progress=False)
    assert fit.score(TEST, metric="nrmse") < 0.15
    np.testing.assert_allclose(fit.simulate(TEST, engine="embedded"), fit.simulate(TEST), atol=1e-6)


@pytest.mark.parametrize("name", ["Rodas5P", "TRBDF2"])
def test_stiff_fit(name):
    assert_stiff_plant_fits(name, "sciml")


def test_divergence_error(fit):
    unstable = dataclasses.replace(fit, parameters=-3 * fit.parameters)
    for solver in "Tsit5", Solver("Tsit5", 1e-6):
        with pytest.raises(pyccnn.DivergenceError):
            unstable.simulate(TRAIN, solver=solver, engine="sciml")


def test_exported_ode_problem(fit, ode):
    series = Series(500 + TEST.t, TEST.y, TEST.u, "zero")
    expected, problem = (
        fit.simulate(series, 30, solver=ACCURATE_SOLVER),
        fit.problem(series, warmup=30),
    )
    assert get_julia_base().isa(problem, ode.ODEProblem)
    for solver in ode.Tsit5(), ode.Rodas5P():
        solution = ode.solve(problem, solver, abstol=1e-10, reltol=1e-10)
        np.testing.assert_allclose(
            [solution(t)[0] for t in series.t[30:]], expected[30:], atol=1e-7
        )

    stop = ode.ContinuousCallback(lambda x, t, _: x[0] - 0.1, ode.SciMLBase.terminate_b)
    stopped = ode.solve(problem, ode.Tsit5(), callback=stop)
    crossing = 30 + np.flatnonzero(np.diff(expected[30:] > 0.1))[0]
    assert series.t[crossing] < stopped.t[-1] < series.t[crossing + 1]

    ensemble = ode.solve(
        ode.EnsembleProblem(problem), ode.Tsit5(), ode.SciMLBase.EnsembleSerial(), trajectories=2
    )
    assert ensemble.u[1].u[-1][0] == pytest.approx(expected[-1], abs=1e-3)


@pytest.fixture(scope="module")
def network():
    lux, tanh = packages.load("Lux"), get_julia_base().tanh
    return lambda inputs, outputs, width=3: lux.Chain(
        lux.Dense(inputs, width, tanh), lux.Dense(width, outputs, use_bias=False)
    )


def test_lux_derivatives_match_builtin_network(fit, network):
    # Lux stores a layer's weights and then its bias; our layers have the bias first.
    indices = fit.structure.split_parameters(np.arange(len(fit.parameters)))
    indices["layer0"] = np.roll(indices["layer0"], -1, axis=0)
    order = np.concatenate([matrix.ravel() for matrix in indices.values()])
    model = dataclasses.replace(fit.model, width=0, network=network)
    lux, solver = dataclasses.replace(fit, model=model), Solver("Tsit5", 1e-10)
    lux = dataclasses.replace(lux, parameters=fit.parameters[order])
    with (
        open_problem(fit, EMBEDDED, solver, "linear", False, 3) as embedded,
        open_problem(lux, SCIML, solver, "linear", False, 3) as sciml,
    ):
        assert_close(
            sciml.compute_loss_gradient(lux.parameters)[1],
            embedded.compute_loss_gradient(fit.parameters)[1][order],
            1e-6,
        )
        expected = embedded.compute_normal_equations(fit.parameters)[2][order][:, order]
        assert_close(sciml.compute_normal_equations(lux.parameters)[2], expected, 1e-6)


def test_lux_network_round_trip(network, tmp_path):
    model = dataclasses.replace(SMALL_MODEL, width=None, network=network)
    training = Training(iterations=30, learning_rate=0.03, segments=20)
    fit = pyccnn.fit(simulate_duffing(300), model, training, progress=False)
    assert fit.engine == "sciml"
    assert fit.score(TEST, metric="nrmse") < 0.3
    fit.save(path := tmp_path / "lux.ccnn")
    np.testing.assert_array_equal(
        pyccnn.load(path, network(9, 2)).simulate(TEST), fit.simulate(TEST)
    )
    with pytest.raises(pyccnn.ModelFileError, match="network again"):
        pyccnn.load(path)
    for invalid_network, message in (
        (network(9, 2, width=4), "network that it was fitted with"),
        (network(8, 2), "map 9 inputs to 2 outputs"),
    ):
        with pytest.raises(pyccnn.SettingError, match=message):
            pyccnn.load(path, invalid_network)


def test_lux_layer_julia_tests():
    SCIML.load_lux()
    from juliacall import Main

    Main.include(str(pyccnn.engines.julia.PACKAGE_DIRECTORY / "test" / "lux.jl"))
    assert Main.LUX_TESTS.n_passed >= 3


def test_call_from_other_thread_raises(fit):
    SCIML.start()
    caught = []

    def call():
        with pytest.raises(pyccnn.EngineError, match="thread") as error:
            fit.simulate(TEST, engine="sciml")
        caught.append(error)

    (thread := threading.Thread(target=call)).start()
    thread.join()
    assert caught


@pytest.mark.parametrize("module", ["scipy.optimize", "torch"])
@pytest.mark.parametrize("first", [True, False])
def test_import_order(module, first):
    if module == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    use = {"torch": "torch.ones(64, 64).matmul(torch.ones(64, 64))", "scipy.optimize": "None"}
    load = f"import {module}; {use[module]}\n"
    run = "training = pyccnn.Training(iterations=2)\n"
    run += "pyccnn.fit(plants.simulate_duffing(60), training=training, engine='sciml')\n"
    assert run_python((load + run if first else run + load + run) + "print('done')") == "done\n"


def test_sigint_stops_between_iterations():
    process = start_python("""
        from pyccnn.training.monitor import Monitor
        record = Monitor.record
        def print_once(self, loss):
            Monitor.record = record
            print("training")
        Monitor.record = print_once
        def fit(iterations):
            training = pyccnn.Training(optimizer="adam", iterations=iterations)
            return pyccnn.fit(plants.simulate_duffing(200), training=training, engine="sciml")
        print(fit(10**9).history.stopped, fit(2).history.stopped)
    """)
    assert process.stdout.readline() == "training\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=120)
    assert out == "interrupted finished\n", err
