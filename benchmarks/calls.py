"""Time each call, for each model, on up to a million samples in one record or in 10,000.

    python benchmarks/calls.py [--models CCNN TDNN] [--sizes 1x100000]

Each row is a new process, with Julia started beforehand; memory is the peak of both together. A
dash is a call that the model does not support. A command's time includes starting Python and Julia.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from records import get_peak_megabytes
from scipy.signal import lfilter

import pyccnn
from pyccnn import Series, Unknown
from pyccnn.engines.selection import EMBEDDED

MODELS = {
    "CCNN": pyccnn.CCNN(order=4, width=4, hidden=1),
    "NeuralODE": pyccnn.NeuralODE(width=4, hidden=1),
    "Equations": pyccnn.Equations(
        lambda x, v, u, k, c, b: {"x": v, "v": b * u - k * x - c * v},
        states=["x", "v"],
        inputs=["u"],
        parameters={"k": Unknown(0.1), "c": Unknown(0.5), "b": Unknown(0.1)},
        outputs=lambda x: np.tanh(x),
    ),
    "LatentODE": pyccnn.LatentODE(),
    "TDNN": pyccnn.TDNN(),
    "WaveNet": pyccnn.WaveNet(),
    "selection": pyccnn.CCNN(),
}
SIZES = "1x100", "1x100000", "1x1000000", "10000x100"
CALLS = "read_csv", "fit", "simulate", "forecast", "stream", "solve", "save", "load"
COMMANDS = "pyccnn fit", "pyccnn simulate", "pyccnn forecast"
COLD_START_SCRIPT = """
import numpy as np, pyccnn
t = np.arange(200.0)
u = np.sin(t / 5) + np.sin(t / 11)
pyccnn.fit(pyccnn.Series(t, np.tanh(np.roll(u, 2)), u), pyccnn.{}, progress=False)
"""


def generate_record(rng, sample_count):
    u = np.repeat(rng.standard_normal(sample_count // 5), 5)
    y = np.tanh(lfilter([0, 0.1, 0.1], [1, -1.5, 0.7], u)) + 0.01 * rng.standard_normal(
        sample_count
    )
    return Series(np.arange(sample_count), y, u)


def time_call(call, *arguments, **options):
    start_time = time.perf_counter()
    result = call(*arguments, **options)
    print(f" | {time.perf_counter() - start_time:.3g}", end="", flush=True)
    return result


def time_if_supported(is_supported, call):
    time_call(call) if is_supported else print(" | -", end="")


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "pyccnn", *arguments], check=True, capture_output=True)


def format_model_options(model):
    """Return the `pyccnn fit` options that construct `model`."""
    defaults = vars(type(model)())
    changed = [f"--set=model.{k}={v}" for k, v in vars(model).items() if v != defaults[k]]
    return "--model", type(model).__name__, *changed


def run_row(name, size, directory):
    (count, sample_count), rng = map(int, size.split("x")), np.random.default_rng(0)
    model_path, data_path, future_path, output_path = (
        directory / n for n in ("m.ccnn", "data.csv", "next.csv", "out.csv")
    )
    data = [generate_record(rng, sample_count) for _ in range(count)]
    columns = {key: np.concatenate([getattr(s, key) for s in data]) for key in "tuy"}
    pd.DataFrame({"id": np.repeat(range(count), sample_count), **columns}).to_csv(
        data_path, index=False
    )
    future_columns = {
        "id": np.repeat(range(count), 20),
        "t": sample_count + np.tile(range(20), count),
        "u": 0,
    }
    pd.DataFrame(future_columns).to_csv(future_path, index=False)
    EMBEDDED.wait_until_ready()
    print(f"{name} | {size}", end="")
    data = time_call(pyccnn.read_csv, data_path, id="id")
    fit = time_call(pyccnn.fit, data, MODELS[name], progress=False)
    time_call(fit.simulate, data)
    time_call(fit.forecast, data, sample_count + np.arange(20), [np.zeros(20)] * count)
    time_if_supported(
        isinstance(fit.model, pyccnn.CCNN | pyccnn.NeuralODE),
        lambda: [fit.stream().push(s.t, s.u, s.y) for s in data],
    )
    time_if_supported(
        name == "Equations", lambda: [pyccnn.solve(fit.model, s.t, s.u) for s in data]
    )
    time_call(fit.save, model_path)
    time_call(pyccnn.load, model_path)
    fit_arguments = "fit", data_path, "--id", "id", "-o", model_path
    time_if_supported(
        name != "Equations",
        lambda: run_command(*fit_arguments, *format_model_options(MODELS[name])),
    )
    time_call(run_command, "simulate", model_path, data_path, "-o", output_path)
    time_call(
        run_command, "forecast", model_path, data_path, "--future", future_path, "-o", output_path
    )
    print(f" | {get_peak_megabytes():.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.row:
        with tempfile.TemporaryDirectory() as directory:
            run_row(*arguments.row, Path(directory))
        return
    EMBEDDED.wait_until_ready()
    print("a new process fits one CCNN to 200 samples, three times", end="")
    for _ in range(3):
        time_call(
            subprocess.run,
            [sys.executable, "-c", COLD_START_SCRIPT.format(MODELS["CCNN"])],
            check=True,
        )
    print("\nmodel | records x samples", *CALLS, *COMMANDS, "MB", sep=" | ", flush=True)
    for name in arguments.models:
        for size in arguments.sizes:
            subprocess.run([sys.executable, __file__, "--row", name, size], check=True)


if __name__ == "__main__":
    main()
