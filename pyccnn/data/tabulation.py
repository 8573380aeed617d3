"""Tabulate a Python function as a piecewise polynomial, so that no solver step calls Python."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev
from numpy.typing import ArrayLike

from pyccnn import thresholds
from pyccnn.data.arrays import Array, get_resolution, to_array, to_columns
from pyccnn.data.piecewise import Piecewise, merge_knots
from pyccnn.errors import DataError

DEGREE = 9
MAX_SPLIT_COUNT = 200_000
MAX_ADDED_TIME_COUNT = 20_000

_NODES = (1 - np.cos(np.linspace(0, np.pi, DEGREE + 3))) / 2


def evaluate_function(f: Callable[[float], ArrayLike], t: Array) -> Array:
    """Return `f` at the times `t`, shape (samples, channels)."""
    evaluate = getattr(f, "evaluate_at_times", None)
    results = evaluate(t) if evaluate else [f(time) for time in t.tolist()]
    values = to_array("The input function's value", results)  # type: ignore[arg-type]
    if values.ndim > 2:
        raise DataError(
            f"The input function returned shape {values.shape[1:]}. For one time it must return "
            "a number, or one number for each channel."
        )
    values = to_columns(values)
    if not np.isfinite(values).all():
        row = np.argmin(np.isfinite(values).all(1))
        raise DataError(f"The input function is {values[row]} at t = {t[row]}. It must be finite.")
    return values


def densify_times(t: Array, interval: float) -> Array:
    """Add times about `interval` apart to sparse times `t`, so that no pulse is missed."""
    if len(t) == 1 or np.diff(t).max() <= 2 * interval:
        return t
    count = min((t[-1] - t[0]) / interval, MAX_ADDED_TIME_COUNT)
    return merge_knots(t, np.linspace(t[0], t[-1], round(count) + 1))


def tabulate_function(f: Callable[[float], ArrayLike], jumps: Array, t: Array) -> Piecewise:
    """Approximate `f` over `t` by polynomials, bisecting each piece until it is accurate."""
    last = evaluate_function(f, t[-1:])
    if len(t) == 1:
        return Piecewise(t, last[:, :, None])
    edges = np.unique(np.append(t[::4], t[-1])) if len(t) > 64 else t
    if len(edges) <= 16:
        edges = merge_knots(edges, np.linspace(t[0], t[-1], 17))
    edges, time_tolerance = merge_knots(edges, jumps), get_resolution(t)
    starts, stops = edges[:-1], edges[1:]
    knots, series = [t[-1:]], [np.pad(last[:, :, None], ((0, 0), (0, 0), (0, DEGREE)))]
    magnitude, split_count = np.abs(last[0]), 0
    to_chebyshev = np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, len(_NODES) - 1))
    while len(starts):
        lengths = (stops - starts)[:, None]
        # The ends are read just inside the piece, since a jump may be left- or right-continuous.
        margin = np.minimum(time_tolerance, lengths / 2)
        times = starts[:, None] + np.clip(lengths * _NODES, margin, lengths - margin)
        values = evaluate_function(f, times.ravel()).reshape(*times.shape, -1).transpose(0, 2, 1)
        magnitude = np.maximum(magnitude, np.abs(values).max((0, 2)))
        terms = values @ to_chebyshev.T
        rounding = 2 * time_tolerance / lengths * np.ptp(values, axis=2)
        tolerance = thresholds.TABULATION_TOLERANCE * magnitude + rounding
        is_fitted = (np.abs(terms[:, :, DEGREE + 1 :]).max(2) <= tolerance).all(1)
        knots.append(starts[is_fitted])
        series.append(terms[is_fitted, :, : DEGREE + 1])
        middles = (starts[~is_fitted] + stops[~is_fitted]) / 2
        starts = np.append(starts[~is_fitted], middles)
        stops = np.append(middles, stops[~is_fitted])
        split_count += len(middles)
        if split_count > MAX_SPLIT_COUNT + 4 * len(t):
            raise DataError(
                f"The input function is too rough to tabulate near t = {starts[0]}. List its jumps "
                "in Signal.function(f, jumps=...), or pass samples as Signal(t, values, hold)."
            )
    order = np.argsort(np.concatenate(knots))
    coefficients = _to_monomials(np.concatenate(series)[order], magnitude)
    return Piecewise(np.concatenate(knots)[order], coefficients)


def _to_monomials(series: Array, magnitude: Array) -> Array:
    """Convert Chebyshev series on [0, 1] to powers of θ, and drop negligible degrees."""
    needed = (np.abs(series) > thresholds.TABULATION_TOLERANCE * magnitude[:, None]).any((0, 1))
    count = int(np.flatnonzero(needed).max(initial=0)) + 1
    powers = np.zeros((count, count))
    for k in range(count):
        powers[k, : k + 1] = Chebyshev.basis(k, domain=[0, 1]).convert(kind=Polynomial).coef
    return series[:, :, :count] @ powers
