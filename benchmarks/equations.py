"""The benchmarks in docs/equations.md: the examples, over five seeds.

python benchmarks/equations.py [--engine sciml] [--data DIRECTORY] [name ...]
"""

import argparse
import contextlib
import importlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pyccnn

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))


def time_call(function, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        return function(*arguments, **options), time.perf_counter() - start


def print_results(name, rows):
    for key in rows[0]:
        values = [row[key] for row in rows]
        print(f"{name}, {key}: {' '.join(f'{value:.5g}' for value in values)}", flush=True)


def run_example(name, seeds=(), **options):
    """Print an example's results, and its run time including the plot."""
    rows = []
    for seed_option in [{"seed": seed} for seed in seeds] or [{}]:
        (results, _), seconds = time_call(
            importlib.import_module(name).main, **seed_option, **options
        )
        rows.append(results | {"seconds": seconds})
        plt.close("all")
    print_results(name, rows)


def run_hammerstein(seeds, engine):
    train = importlib.import_module("hammerstein").train_model
    for recipe in ("published", "own"):
        rows = []
        for seed in seeds:
            runs = [time_call(train, recipe, engine=engine, seed=seed) for _ in range(3)]
            (data, fit), seconds = min(runs, key=lambda run: run[1])
            remaining_seconds = (
                fit.history.seconds[-1] - fit.history.seconds[fit.history.loss < 1e-8]
            )
            seconds_to_target = seconds - remaining_seconds[0] if len(remaining_seconds) else np.nan
            loss = fit.score(data, metric="mse")
            rows.append({"loss": loss, "seconds": seconds, "seconds to 1e-8": seconds_to_target})
        print_results(f"hammerstein, {recipe}", rows)
    code = f"import hammerstein; hammerstein.train_model('own', engine={engine!r})"
    command = [sys.executable, "-c", code]
    cold = [time_call(subprocess.run, command, cwd=EXAMPLES, check=True)[1] for _ in range(3)]
    print_results("hammerstein, own", [{"seconds in a new process": seconds} for seconds in cold])


def cross_validate_tanks(directory, engine):
    """Hold out every fourth block of 128 training samples in turn."""
    example = importlib.import_module("cascaded_tanks")
    train, solver = pyccnn.read_csv(directory / "train.csv"), pyccnn.Solver("Tsit5", reltol=1e-5)
    for width in (2, 4, 8):
        model, errors = (
            example.equations.with_values(correction=pyccnn.Network(width, outputs=2)),
            [],
        )
        for fold in range(8):
            is_validation = (np.arange(len(train)) // 128 % 4 == fold % 4) & (
                np.arange(len(train)) >= 20
            )
            training_series = pyccnn.Series(
                train.t, np.where(is_validation, np.nan, train.y), train.u
            )
            fit = pyccnn.fit(
                training_series, model, pyccnn.Training(optimizer="lm"), solver, engine, fold, False
            )
            errors.append(
                np.mean((pyccnn.solve(fit.model, train.t, train.u).y - train.y)[is_validation] ** 2)
            )
        print_results(f"tanks_validation, width {width}", [{"RMSE (V)": np.sqrt(np.mean(errors))}])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--engine", default="embedded")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="the directory that holds cascaded_tanks/")
    arguments = parser.parse_args()
    engine, seeds = arguments.engine, range(arguments.seeds)
    jobs = {
        "exogenous_input": lambda: run_example("exogenous_input", engine=engine),
        "hammerstein": lambda: run_hammerstein(seeds, engine),
        "mackey_glass": lambda: run_example("mackey_glass", engine=engine),
    }
    for name in ("hammerstein_staircase", "optimal_control", "unknown_input"):
        jobs[name] = lambda name=name: run_example(name, seeds, engine=engine)
    if arguments.data:
        directory = arguments.data / "cascaded_tanks"
        jobs["cascaded_tanks"] = lambda: run_example(
            "cascaded_tanks", seeds, directory=directory, engine=engine
        )
        jobs["tanks_validation"] = lambda: cross_validate_tanks(directory, engine)
    if unknown_names := set(arguments.names) - set(jobs):
        parser.error(f"{sorted(unknown_names)} are not among {list(jobs)}; the tanks need --data")
    importlib.import_module("hammerstein").train_model("published", engine=engine)  # start Julia
    for name in arguments.names or jobs:
        jobs[name]()
    if hasattr(os, "getloadavg"):
        print(f"load: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
