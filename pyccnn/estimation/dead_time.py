"""Estimate each input's dead time from ARX models with a sliding window of input lags."""

import numpy as np

from pyccnn.data.arrays import Array, Indices
from pyccnn.estimation.realization import JITTER, MAX_ROW_COUNT, regress, select_windows
from pyccnn.estimation.resampling import UniformData

MIN_DELAY, MAX_DELAY = 4, 256  # in samples; additional states represent a shorter one
WINDOW_LENGTH = 8  # lags of each signal; covers the numerator of a typical plant
MAX_COMPONENT_COUNT = 3  # principal components of the outputs; bounds the regressor count


def estimate_delays(data: UniformData, feedthrough: bool) -> tuple[int, ...]:
    """Return, in samples, the lag before which each input has no significant effect.

    With `feedthrough` the most recent lags are always regressors, since they then have an effect.
    """
    inputs, length = data.u.shape[1], WINDOW_LENGTH
    limit = min(MAX_DELAY, max(record.stop - record.start for record in data.records) // 3)
    rows = select_windows(data, data.reliable, length, 0)[:MAX_ROW_COUNT]
    if limit <= MIN_DELAY or len(rows) < 3 * length * (inputs + 1):
        return (0,) * inputs

    def stack_lags(values: Array, start: int, count: int) -> Array:
        lags = np.minimum(start + np.arange(count), data.position[rows, None])
        return values[rows[:, None] - lags].reshape(len(rows), -1)

    y = data.y @ np.linalg.eigh(data.y.T @ data.y)[1][:, -MAX_COMPONENT_COUNT:]
    outputs, starts, delays = y.shape[1], [0] * inputs, [0] * inputs
    for channel in [*range(inputs)] * min(inputs, 2):  # the second pass knows the other delays
        u = data.drive[:, channel]
        others = [stack_lags(data.drive[:, c], starts[c], length + 1) for c in range(inputs)]
        others[channel] = stack_lags(y, 1, length)
        recent = stack_lags(data.u[:, channel], 0, 1 + length * feedthrough)
        covariance = np.cov(np.c_[y[rows], stack_lags(u, 1, limit + length), recent, *others].T)
        covariance += JITTER * np.eye(len(covariance))
        kept, removed = np.split(np.arange(len(covariance)), [outputs + limit + length])
        covariance = regress(covariance, removed, kept)[1]
        start = int(np.argmin(_compute_deviances(covariance, outputs, np.arange(limit), length)))
        penalty = outputs * np.log(len(rows)) / len(rows)  # per lag, by Schwarz's criterion
        criteria = [
            _compute_deviances(covariance, outputs, np.array([start + k]), length - k) - k * penalty
            for k in range(length + 1)
        ]
        dropped, starts[channel] = int(np.argmin(criteria)), start
        delays[channel] = (start + dropped) * (dropped < length and start + dropped >= MIN_DELAY)
    return tuple(delays)


def _compute_deviances(covariance: Array, outputs: int, starts: Indices, count: int) -> Array:
    """Return the log-determinant of the outputs' covariance given `count` lags from each start."""
    index = np.c_[outputs + starts[:, None] + np.arange(count), [range(outputs)] * len(starts)]
    factors = np.linalg.cholesky(covariance[index[:, :, None], index[:, None]])
    return 2 * np.log(np.diagonal(factors, 0, 1, 2)[:, count:]).sum(1)
