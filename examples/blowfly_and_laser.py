"""Forecast two records that have no input: Nicholson's blowflies and the Santa Fe laser.

    python examples/blowfly_and_laser.py DATA

DATA holds blowfly/data.csv and santafe_laser/data.csv, each with the columns t and y. Both
have a short predictability horizon, so they are scored on many short forecasts of validation data.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pyccnn
from pyccnn import CCNN, Series, Training


def compute_forecasts(fit, series, first, horizon):
    """Return the rows and values of consecutive `horizon`-sample forecasts from row `first`."""
    starts = range(first, len(series) - horizon + 1, horizon)
    pasts = [series.split(at=series.t[row])[0] for row in starts]
    rows = np.array(starts)[:, None] + np.arange(horizon)
    return rows, np.array(fit.forecast(pasts, list(series.t[rows])))


def evaluate_model(panel, name, series, first, horizon, cycle, model, training):
    fit = pyccnn.fit(series.split(at=series.t[first])[0], model, training, progress=False)
    rows, y = compute_forecasts(fit, series, first, horizon)
    # The baseline repeats the last cycle before each forecast.
    repeated = series.y[rows[:, :1] - cycle + np.arange(horizon) % cycle]
    model_error, baseline_error = (
        np.sqrt(np.mean((v - series.y[rows]) ** 2)) / series.y.std() for v in (y, repeated)
    )
    print(
        f"{name}: NRMSE {model_error:.2f} over {horizon} samples; "
        f"repeating the last cycle {baseline_error:.2f}"
    )
    plotted_rows = rows[: max(1, 400 // horizon)]
    span = slice(first - 2 * cycle, plotted_rows.max() + 1)
    panel.plot(series.t[span], series.y[span], ".-", color="0.6", linewidth=0.6, label="measured")
    panel.plot(series.t[plotted_rows].T, y[: len(plotted_rows)].T, color="C0")[0].set_label(
        "forecasts"
    )
    panel.set(title=name, xlabel="time")


def main(data, output):
    figure, (upper, lower) = plt.subplots(2, figsize=(10, 6), layout="constrained")
    flies = pyccnn.read_csv(data / "blowfly" / "data.csv")
    # The variance of a count grows with its mean, and a square root stabilises it.
    flies, step = Series(flies.t, np.sqrt(flies.y)), flies.t[1] - flies.t[0]
    # Today's adults were laid as eggs about half a cycle ago, so the window spans that.
    model = CCNN(window=12 * step, order=5, width=3, hidden=0)
    evaluate_model(upper, "Blowflies (√count)", flies, 130, 10, 19, model, Training(restarts=9))

    laser = pyccnn.read_csv(data / "santafe_laser" / "data.csv")
    model = CCNN(window=16.0, order=10, width=16, hidden=0)
    evaluate_model(
        lower, "Laser", laser, 8000, 40, 8, model, Training(segments=(8, 24), horizon=40)
    )
    upper.legend(frameon=False, ncols=2)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", default="blowfly-and-laser.png")
    main(**vars(parser.parse_args()))
