"""Score WaveNet on NN5, M4 hourly and Wikipedia.

    python benchmarks/forecasting.py DATA [nn5 m4_hourly wikipedia] [--validation] [--seed 0]

With --validation the end of train.csv is forecast, and test.csv is not read. Use it for tuning.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pyccnn
from pyccnn import Series, Training, WaveNet
from pyccnn.engines.selection import EMBEDDED


def compute_mase(forecast, y, past):
    return np.mean(np.abs(forecast - y).mean(1) / np.abs(past[:, 7:] - past[:, :-7]).mean(1))


def compute_smape(forecast, y, _):
    return 200 * np.mean(np.abs(forecast - y) / (np.abs(forecast) + np.abs(y)))


def compute_count_smape(forecast, y, _):
    counts = np.round(forecast.clip(0))
    return 200 * np.mean(np.abs(counts - y) / np.maximum(0.6, counts + np.abs(y) + 0.1))


@dataclass(frozen=True)
class Task:
    """The forecast is the mean of `fit_count` fits. Its inputs are sinusoids of the `periods`."""

    model: WaveNet
    iteration_count: int
    fit_count: int
    metric: Callable
    baseline: Callable
    uses_logarithm: bool = True
    periods: tuple = ()
    weight_decay: float = 0.0
    masked_days: range = range(0)  # of each year from t = 0, which are passed as gaps


SHARED_OPTIONS = {"quantiles": (0.25, 0.5, 0.75), "rescale": True}
TASKS = {
    "nn5": Task(
        WaveNet(
            filters=8, dilations=(1, 2, 4, 7, 14, 28, 56, 56), head=16, horizon=56, **SHARED_OPTIONS
        ),
        iteration_count=2000,
        fit_count=8,
        metric=compute_mase,
        baseline=lambda past: np.tile(np.median(past[:, -112:].reshape(-1, 16, 7), axis=1), 8),
        uses_logarithm=False,
        periods=(30.44, 7, 7 / 2, 7 / 3),
        weight_decay=1e-4,
        masked_days=range(268, 298),  # the outliers around Christmas
    ),
    "m4_hourly": Task(
        WaveNet(dilations=(1, 24, 72, 168), kernel_size=3, horizon=48, **SHARED_OPTIONS),
        iteration_count=4000,
        fit_count=2,
        metric=compute_smape,
        baseline=lambda past: np.tile(past[:, -24:], 2),
    ),
    "wikipedia": Task(
        WaveNet(dilations=(1, 2, 4, 7, 14, 28, 56, 112), horizon=59, **SHARED_OPTIONS),
        iteration_count=3000,
        fit_count=2,
        metric=compute_count_smape,
        baseline=lambda past: np.median(past[:, -28:], axis=1, keepdims=True),
    ),
}


def read_matrix(path):
    return np.array([series.y for series in pyccnn.read_csv(path, wide=True)])


def compute_forecasts(task, past, seed):
    """Return the next `horizon` values of each row of `past`."""
    t = np.arange(past.shape[1] + task.model.horizon)
    angles = 2 * np.pi * t[:, None] / task.periods
    u = np.hstack([np.sin(angles), np.cos(angles)])

    def get_inputs(rows):
        return u[rows] if task.periods else None

    past_times, future_times = np.split(t, [past.shape[1]])
    past = np.where(np.isin(past_times % 365, task.masked_days), np.nan, past)
    records = []
    for y in np.log1p(past) if task.uses_logarithm else past:
        rows = past_times[np.argmax(~np.isnan(y)) :]
        records.append(Series(rows, y[rows], get_inputs(rows), hold="zero"))
    training = Training(
        iterations=task.iteration_count,
        batch=32,
        learning_rate=0.005,
        weight_decay=task.weight_decay,
        precision="float32",
    )
    forecasts = []
    for member in range(task.fit_count):
        fit = pyccnn.fit(
            records, task.model, training, seed=seed * task.fit_count + member, progress=False
        )
        forecasts.append(
            fit.forecast(records, future_times, [get_inputs(future_times)] * len(records))
        )
    return np.expm1(forecasts) if task.uses_logarithm else np.array(forecasts)


def get_cpu_seconds():
    EMBEDDED.stop()  # a child's time counts once it has ended
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--validation", "--held-back", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task, cpu, wall = TASKS[name], get_cpu_seconds(), time.perf_counter()
        past = read_matrix(arguments.data / name / "train.csv")
        if arguments.validation:
            past, y = np.hsplit(past, [-task.model.horizon])
        else:
            y = read_matrix(arguments.data / name / "test.csv")
        forecasts = compute_forecasts(task, past, arguments.seed)
        member_scores = [task.metric(member, y, past) for member in forecasts]
        print(
            f"{name}: {task.metric.__name__.removeprefix('compute_')} "
            f"{task.metric(forecasts.mean(0), y, past):.3f} "
            f"(single fits {min(member_scores):.3f} to {max(member_scores):.3f}; "
            f"baseline {task.metric(task.baseline(past), y, past):.3f}) in "
            f"{get_cpu_seconds() - cpu:.0f} CPU s and {time.perf_counter() - wall:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
