"""Scores of predictions against measurements."""

from collections.abc import Callable

import numpy as np

from pyccnn.data.arrays import Array
from pyccnn.errors import DataError

# Each takes one output's errors and measurements.
METRICS: dict[str, Callable[[Array, Array], np.floating]] = {
    "rmse": lambda e, _: np.sqrt(np.mean(e**2)),
    "mse": lambda e, _: np.mean(e**2),
    "mae": lambda e, _: np.mean(np.abs(e)),
    "nrmse": lambda e, y: np.sqrt(np.mean(e**2) / np.var(y)),
    "r2": lambda e, y: 1 - np.mean(e**2) / np.var(y),
}


def compute_scores(predicted: Array, measured: Array, metric: str) -> Array:
    """Return `metric` for each column, over the rows without NaN. NaN if there are none."""
    is_valid = ~np.isnan(predicted) & ~np.isnan(measured)
    if not is_valid.any():
        raise DataError(
            "No output is observed after the warm-up, so there is nothing to score. Lower warmup, "
            "or pass a longer record."
        )
    compute, columns = METRICS[metric], zip(predicted.T, measured.T, is_valid.T, strict=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = [compute(p[k] - y[k], y[k]) if k.any() else np.nan for p, y, k in columns]
    return np.array(scores)
