"""Locate the steps, pulses and kinks of a sampled input, at which a spline would ring."""

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices

type Mask = NDArray[np.bool_]

_PRECEDING = np.arange(-1, -33, -1)
_SURROUNDING = np.append(np.arange(-16, 0), np.arange(1, 17))


def is_staircase(values: Array) -> bool:
    """Return True if a quarter of the increments are zero, and most others are not in ramps."""
    rises = values[1:] - values[:-1]
    change_count = np.count_nonzero(rises)
    if 4 * change_count > 3 * len(rises):
        return False
    signs = np.sign(rises)
    return bool(3 * np.count_nonzero(signs[1:] * signs[:-1] > 0) <= change_count)


def find_breaks(t: Array, values: Array) -> Mask:
    """Return a mask of the intervals that a spline must not span."""
    rises = values[1:] - values[:-1]
    breaks = _find_plateaus(rises)
    if len(rises) < 3:
        return breaks
    sizes = np.abs(rises)
    tolerance = thresholds.DISCONTINUITY_TOLERANCE * sizes.max()
    # An isolated increment also reveals steps that are too close for the fourth differences.
    neighbours = np.maximum(sizes[:-2], sizes[2:])
    steps = np.flatnonzero(sizes[1:-1] > thresholds.DISCONTINUITY_RATIO * neighbours) + 1
    breaks[_select_outliers(sizes, steps, _SURROUNDING, tolerance)] = True
    if len(values) < 8:
        return breaks
    errors = _compute_fourth_differences(t, rises)
    indices = _find_extrapolation_failures(errors, tolerance)
    if len(indices):
        # Uneven times amplify noise by a varying gain, which alternating samples measure.
        gains = _compute_fourth_differences(t, np.resize([1.0, -1.0], len(rises))) / 8
        confirmed = _find_extrapolation_failures(errors / gains, tolerance)
        breaks[np.intersect1d(indices, confirmed)] = True
    return breaks


def compute_break_rises(t: Array, values: Array, breaks: Mask) -> Array:
    """Return the input's increment within each interval of `breaks`.

    At a kink it reaches the next sample. At a jump, whose slope is unlike both neighbours', the
    input keeps its preceding trend, and jumps at the next sample.
    """
    rises, lengths, indices = np.diff(values), np.diff(t), np.flatnonzero(breaks)
    slopes = np.pad(rises / lengths, 1, mode="reflect")
    left, right = (slopes[indices + 1] - slopes[indices + shift] for shift in (0, 2))
    is_jump = (left * right > 0) & (4 * abs(left) > abs(right)) & (4 * abs(right) > abs(left))
    trends = slopes[indices] * np.minimum(lengths[indices], lengths[indices - 1])
    trends[(indices == 0) | breaks[indices - 1]] = 0
    return np.where(is_jump, trends, rises[indices])


def _compute_fourth_differences(t: Array, rises: Array) -> Array:
    """Return the magnitudes of the fourth divided differences, in units of the mean interval."""
    unit = (t[-1] - t[0]) / len(rises)
    differences = rises * (unit / (t[1:] - t[:-1]))
    for order in 2, 3, 4:
        factors = order * unit / (t[order:] - t[:-order])
        differences = (differences[1:] - differences[:-1]) * factors
    return np.abs(differences)


def _find_extrapolation_failures(errors: Array, tolerance: float) -> Indices:
    """Return the intervals across which a cubic fails to extrapolate, in either direction.

    `errors` are fourth differences, which are the errors of extrapolating by one sample.
    """
    peaks = np.max([errors[:-2], errors[1:-1], errors[2:]], axis=0)
    limits = thresholds.DISCONTINUITY_RATIO * peaks
    forward = np.flatnonzero(errors[3:] > limits[:-1]) + 3
    backward = np.flatnonzero(errors[:-3] > limits[1:])
    forward = _select_outliers(errors, forward, _PRECEDING, tolerance) + 3
    return np.append(forward, _select_outliers(errors, backward, -_PRECEDING, tolerance))


def _find_plateaus(rises: Array) -> Mask:
    """Mark constant intervals and their neighbours. An isolated tie may be a smooth extremum."""
    is_flat = rises == 0
    if not is_flat.any():
        return is_flat
    padded = np.pad(is_flat, 2, constant_values=len(rises) < 8)
    plateaus = np.pad(is_flat & (padded[:-4] | padded[1:-3] | padded[3:-1] | padded[4:]), 1)
    return plateaus[:-2] | plateaus[1:-1] | plateaus[2:]


def _select_outliers(sizes: Array, indices: Indices, offsets: Indices, tolerance: float) -> Indices:
    """Return the `indices` whose size is far above the median of those at `offsets` from them."""
    if len(indices) == 0:
        return indices
    last = len(sizes) - 1
    reflected = last - np.abs((indices[:, None] + offsets) % (2 * last) - last)
    medians = np.sort(sizes[reflected], axis=1)[:, len(offsets) // 2]
    return indices[sizes[indices] > thresholds.DISCONTINUITY_RATIO * medians + tolerance]
