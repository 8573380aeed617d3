"""Piecewise polynomials: the representation of every input in a solver."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg.lapack import dgtsv

from pyccnn import thresholds
from pyccnn.data import discontinuities
from pyccnn.data.arrays import Array, Indices, get_resolution


@dataclass(frozen=True)
class Piecewise:
    """From `knots[k]` on, channel `c` is `Σ coefficients[k, c, d] θᵈ`.

    `θ` reaches 1 at the next knot. The last piece is constant.
    """

    knots: Array
    coefficients: Array

    def resample(self, t: Array) -> Array:
        """Return the coefficients for the knots `t`, which include all `knots` in their range."""
        if t is self.knots or np.array_equal(t, self.knots):
            return self.coefficients
        lengths, margin = np.diff(t, append=t[-1]), get_resolution(t)
        inside = t + np.where(lengths > 0, np.minimum(lengths / 2, margin), margin)
        piece = np.maximum(np.searchsorted(self.knots, inside, side="right") - 1, 0)
        spans = np.diff(self.knots, append=np.inf)[piece]
        shift, scale = (t - self.knots[piece]) / spans, lengths / spans
        return restrict_pieces(self.coefficients, piece, shift, scale)


def restrict_pieces(coefficients: Array, pieces: Indices, shift: Array, scale: Array) -> Array:
    """Return the coefficients of `p(shift + scale θ)` for each polynomial `p` in `pieces`."""
    result, degree = coefficients[pieces], coefficients.shape[2] - 1
    for order in range(degree):  # Horner's scheme
        for d in range(degree - 1, order - 1, -1):
            result[:, :, d] += shift[:, None] * result[:, :, d + 1]
    for d in range(1, degree + 1):
        result[:, :, d:] *= scale[:, None, None]
    return result


def interpolate_samples(
    t: Array, values: Array, hold: str, *, detect_breaks: bool = False
) -> Piecewise:
    """Interpolate one channel by `hold`. `detect_breaks` ends a spline at each discontinuity."""
    if hold == "causal":
        return Piecewise(t, fit_causal_cubic(np.diff(t), values))
    if hold == "zero" or len(t) == 1:
        return Piecewise(t, values[:, None, None])
    if hold == "linear":
        return Piecewise(t, np.stack([values, np.diff(values, append=values[-1])], 1)[:, None])
    if hold == "next":
        changes = np.flatnonzero(np.diff(values))
        knots = np.insert(t, changes + 1, t[changes] + compute_switch_delays(t)[changes])
        return Piecewise(knots, np.insert(values, changes + 1, values[changes + 1])[:, None, None])

    breaks = discontinuities.find_breaks(t, values) if detect_breaks else np.zeros(len(t) - 1, bool)
    coefficients = _fit_splines(t, values, breaks)
    if breaks.any():
        coefficients[:-1, 1][breaks] = discontinuities.compute_break_rises(t, values, breaks)
    return Piecewise(t, coefficients[:, None])


def compute_switch_delays(t: Array) -> Array:
    """Return, for each interval, a negligible delay after which its own value begins.

    Pieces are right-continuous. A piece of this length lets outputs, initial states and discrete
    models read the value that ends at a sample's time.
    """
    lengths = np.diff(t)
    return np.minimum(np.maximum(1e-9 * lengths, 4 * get_resolution(t)), lengths / 2)


def _fit_splines(t: Array, values: Array, breaks: discontinuities.Mask) -> Array:
    """Return the coefficients of not-a-knot splines between the intervals in `breaks`.

    Those intervals are linear. One tridiagonal system gives all second derivatives, divided by 6.
    """
    rises, h = values[1:] - values[:-1], (t[1:] - t[:-1]) * (len(breaks) / (t[-1] - t[0]))
    slopes, diagonal, right = rises / h, np.ones(len(t)), np.zeros(len(t))
    is_inner = ~(breaks[:-1] | breaks[1:])
    lower, upper = np.zeros((2, len(h)))
    lower[:-1], upper[1:] = h[:-1] * is_inner, h[1:] * is_inner
    diagonal[1:-1], right[1:-1] = 2 * (h[:-1] + h[1:]), (slopes[1:] - slopes[:-1]) * is_inner
    padded = np.concatenate([[False], is_inner, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    first, last = edges[::2], edges[1::2]  # the first and last interval of each spline
    is_cubic = last - first > 1  # two intervals give a parabola
    for knot, end, shift, band in (first, first, 1, upper), (last + 1, last, -1, lower):
        outer, inner = h[end], h[end + shift]
        diagonal[knot] = np.where(is_cubic, outer - inner, 1)
        band[end] = np.where(is_cubic, inner + 2 * outer, -1)
        right[knot] = is_cubic * outer * right[knot + shift] / (outer + inner)
    curvatures = dgtsv(lower, diagonal, upper, right[:, None])[3][:, 0]
    squares = h * h * ~breaks
    start, stop = curvatures[:-1] * squares, curvatures[1:] * squares
    coefficients = np.zeros((4, len(t)))
    coefficients[0], coefficients[1, :-1] = values, rises - 2 * start - stop
    coefficients[2, :-1], coefficients[3, :-1] = 3 * start, stop - start
    return np.ascontiguousarray(coefficients.T)


def fit_causal_cubic(lengths: Array, values: Array) -> Array:
    """Interpolate measurements so that no piece depends on a sample after its own end.

    A piece is the cubic through its ends and the two samples before. Where those are unevenly
    spaced a cubic would overshoot, so the piece is a line. `lengths` are the times between the
    samples, and NaN from one record to the next.
    """
    coefficients, rises = np.zeros((len(values), 1, 4)), np.diff(values)
    coefficients[:, 0, 0], coefficients[:-1, 0, 1] = values, np.where(lengths > 0, rises, 0)
    h, before, _ = spacings = np.stack([lengths[2:], lengths[1:-1], lengths[:-2]])
    second = np.diff(rises / lengths) / (lengths[1:] + lengths[:-1])
    third = np.diff(second) / spacings.sum(0)
    is_even = spacings.max(0) <= thresholds.MAX_CAUSAL_CUBIC_INTERVAL_RATIO * spacings.min(0)
    # Newton's form adds θ(θ - 1)(a + bθ) to the line.
    a, b = np.where(is_even, [h**2 * (second[1:] + third * before), h**3 * third], 0)
    coefficients[2:-1, 0, 1:] += np.stack([-a, a - b, b], 1)
    return coefficients


def concatenate_channels(parts: Sequence[Array]) -> Array:
    return np.concatenate(_pad_degrees(parts), axis=1)


def concatenate_pieces(parts: Sequence[Array]) -> Array:
    return np.concatenate(_pad_degrees(parts), axis=0)


def _pad_degrees(parts: Sequence[Array]) -> list[Array]:
    term_count = max(part.shape[2] for part in parts)
    return [
        np.concatenate([part, np.zeros((*part.shape[:2], term_count - part.shape[2]))], axis=2)
        if part.shape[2] < term_count
        else part
        for part in parts
    ]


def merge_knots(t: Array, knots: Array) -> Array:
    """Return the union of `t` and the `knots` within its range, up to rounding."""
    if t is knots or np.array_equal(t, knots):
        return t
    inside = knots[(knots > t[0]) & (knots < t[-1])]
    after = np.searchsorted(t, inside)
    is_new = np.minimum(t[after] - inside, inside - t[after - 1]) > get_resolution(t)
    return np.insert(t, after[is_new], inside[is_new])
