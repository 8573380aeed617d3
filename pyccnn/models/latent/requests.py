"""Prediction requests to a latent ODE, and the segments whose solutions cover them."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyccnn.data import arrays, piecewise
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.series import Series


class LatentSegment(NamedTuple):
    """A segment of a `LatentProblem`, and its requested nodes."""

    first: int
    scored: int
    last: int
    use_posterior: bool
    requested: Indices


@dataclass(frozen=True)
class PredictionRequest:
    """The outputs at the `rows` of a record, given its first `known_count` samples or all."""

    record: Series
    rows: Indices
    known_count: int | None

    @staticmethod
    def for_forecast(record: Series, known_count: int) -> PredictionRequest:
        return PredictionRequest(record, np.arange(known_count, len(record)), known_count)

    @staticmethod
    def for_smoothing(record: Series, t: Array) -> PredictionRequest:
        tolerance = arrays.get_resolution(record.t)
        early, late = t[t < record.t[0] - tolerance], t[t > record.t[-1] + tolerance]
        extended = copy.copy(record)
        times = np.concatenate([early, piecewise.merge_knots(record.t, t), late])
        extended.t, extended.u = times, None
        if record.y is not None:
            extended.y = np.full((len(times), *record.y.shape[1:]), np.nan)
            extended.y[np.searchsorted(times, record.t)] = record.y
        rows = np.searchsorted(times[:-1] + np.diff(times) / 2, t)
        return PredictionRequest(extended, rows, None)

    def build_segments(self, grid: Grid, samples: Indices, span: float) -> list[LatentSegment]:
        """Split the record, whose nodes are `samples`, into segments.

        A forecast starts at the last observation. Smoothing starts with the record, and restarts at
        an observation wherever a segment would exceed `span`.
        """
        requested, past = samples[self.rows], samples[: self.known_count]
        observed = past[(~np.isnan(grid.y[past])).any(1)]
        first = scored = int(samples[0])
        if self.known_count is not None:
            if len(observed):
                first, scored = observed[-1], observed[-1] + 1
            return [LatentSegment(first, scored, requested[-1], False, requested)]
        segments, t = [], grid.t[observed]
        while len(t) > 1 and t[-1] > grid.t[first] + span:
            end = max(np.searchsorted(t, grid.t[first] + span, side="right") - 1, 0)
            if end == len(t) - 1:
                break
            current, requested = np.split(requested, [np.searchsorted(requested, observed[end])])
            segments.append(LatentSegment(first, scored, observed[end], True, current))
            first, scored = observed[end], observed[end] + 1
            observed, t = observed[end + 1 :], t[end + 1 :]
        segments.append(LatentSegment(first, scored, samples[-1], len(observed) > 0, requested))
        return [segment for segment in segments if len(segment.requested)]
