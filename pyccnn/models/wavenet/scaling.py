"""Rolling means and standard deviations, which standardise records of different scales."""

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid


def compute_rolling_moments(y: Array, rows: Indices, length: int) -> tuple[Array, Array]:
    """Return the mean and standard deviation of the `length` samples before each of `rows`.

    If those contain fewer than two observations, all earlier samples are used.
    """
    is_observed = ~np.isnan(y)
    origin = np.nan_to_num(y[is_observed.argmax(0), np.arange(y.shape[1])])
    centred = np.where(is_observed, y - origin, 0)
    sums = np.pad(np.cumsum([is_observed, centred, centred**2], axis=1), ((0, 0), (1, 0), (0, 0)))

    def compute_moments(sums: Array) -> tuple[Array, Array]:
        mean, square = sums[1:] / np.maximum(sums[0], 1)
        return mean, np.sqrt(np.maximum(square - mean**2, 0))

    total = sums[:, rows]
    window = total - sums[:, np.maximum(rows - length, 0)]
    mean, std = compute_moments(np.where(window[0] > 1, window, total))
    std = np.maximum(std, thresholds.MIN_ROLLING_STD_RATIO * compute_moments(total)[1])
    std = np.where(std > 0, std, thresholds.CONSTANT_SIGNAL_STD)
    return np.where(total[0] > 0, origin + mean, 0), std


def have_different_scales(grid: Grid) -> bool:
    """Return True if the records' means or standard deviations differ widely."""
    records = [grid.y[rows] for rows in grid.rows]
    pairs = [compute_rolling_moments(y, np.array([len(y)]), len(y)) for y in records]
    means, stds = np.array(pairs)[:, :, 0].transpose(1, 0, 2)
    do_stds_differ = stds.max(0) > thresholds.MAX_RECORD_STD_RATIO * stds.min(0)
    return bool((do_stds_differ | (means.std(0) > np.median(stds, axis=0))).any())
