"""The examples of equations reproduce the results in docs/equations.md."""

import importlib
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(engine, monkeypatch):
    def run(name, **options):
        results, figure = importlib.import_module(name).main(engine=engine, **options)
        assert figure.axes[0].lines
        plt.close(figure)
        return list(results.values())

    monkeypatch.syspath_prepend(EXAMPLES)
    return run


def test_exogenous_input(run_example):
    function, closure = run_example("exogenous_input")
    assert max(function, closure) < 1e-10


@pytest.mark.parametrize("recipe", ["published", "own"])
def test_hammerstein(run_example, recipe):
    assert run_example("hammerstein", recipe=recipe)[0] < 1e-8


def test_hammerstein_staircase(run_example):
    assert run_example("hammerstein_staircase")[0] < 0.02


def test_optimal_control(run_example):
    assert 11 < run_example("optimal_control")[0] < 12.06


def test_unknown_input(run_example):
    assert run_example("unknown_input")[0] < 0.03


def test_cascaded_tanks(run_example, real_data):
    assert run_example("cascaded_tanks", directory=real_data / "cascaded_tanks")[0] < 0.25


def test_mackey_glass(run_example):
    error, lag = run_example("mackey_glass")
    assert error < 1e-3
    assert lag == pytest.approx(17, rel=0.02)


def test_example_command_line(tmp_path):
    options = ["--solver", "Vern7", "--engine", "embedded", "--output", tmp_path / "plot.png"]
    command = [sys.executable, EXAMPLES / "exogenous_input.py", *options]
    assert "Julia closure" in subprocess.run(command, capture_output=True, text=True).stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
