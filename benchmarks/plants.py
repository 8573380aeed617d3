"""Fit each record of a directory with no settings, and score the forecast of its continuation.

    python benchmarks/plants.py DATA/plants [--seeds 5] [--max-seconds 60] [NAME ...]

Each subdirectory has `train.csv` and `test.csv`, with the columns `t`, `u…` and `y…`.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pyccnn


def read_record(path):
    frame = pd.read_csv(path)
    return pyccnn.Series(frame["t"], *(frame.filter(regex=f"^{c}").to_numpy() for c in "yu"))


def score_forecast(directory, training, seed):
    """Return the NRMSE, averaged over the outputs, the fit's time, and the fit."""
    train, test = (read_record(directory / f"{name}.csv") for name in ("train", "test"))
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=pyccnn.FitWarning):
        fit = pyccnn.fit(train, training=training, seed=seed, progress=False)
        seconds = time.perf_counter() - start
        errors = fit.forecast(train, test.t, u=test.u) - test.y
    return np.mean(np.sqrt(np.mean(errors**2, 0)) / test.y.std(0)), seconds, fit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--max-seconds", type=float)
    arguments = parser.parse_intermixed_args()
    training = pyccnn.Training(max_seconds=arguments.max_seconds)
    for name in arguments.names or sorted(path.name for path in arguments.directory.iterdir()):
        for seed in range(arguments.seeds):
            try:
                error, seconds, fit = score_forecast(arguments.directory / name, training, seed)
                outliers = len(fit.history.outliers)
                print(f"{name:20} {error:8.4g} {seconds:5.0f} s {outliers:3} outliers {fit.model}")
            except pyccnn.Error as failure:
                print(f"{name:20} {type(failure).__name__}: {failure}")


if __name__ == "__main__":
    main()
