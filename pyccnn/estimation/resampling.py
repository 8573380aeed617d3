"""Resample a grid to the uniform time base that discrete-time estimators require."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.interpolate import Akima1DInterpolator

from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.piecewise import Piecewise, merge_knots

type Mask = NDArray[np.bool_]

MAX_SAMPLE_COUNT = 32_768  # bounds the work; more samples barely reduce a linear model's variance
MAX_RECORD_COUNT = 128  # bounds the work: each record has its own initial state
MAX_GAP = 256  # in steps; a longer interval without observations splits its record
MAX_STEP_COUNT = 10  # input changes in a step test, too few to separate B from the initial state
MAX_REST_PADDING = 256  # samples; covers the longest window and dead time
EXCERPT_COUNT = 4  # excerpts of a long record, which cover its operating range
MAX_INTERPOLATION_DISTANCE = 2  # from an observation, in the output's median intervals


@dataclass(frozen=True)
class UniformData:
    """Records end to end, sampled at intervals of `step`.

    Attributes:
        y: Outputs, interpolated where missing, shape (samples, outputs).
        observed: Whether an observation is within half a step, with the shape of `y`.
        reliable: Whether a sample's interpolated outputs are usable, shape (samples,).
        u: Inputs at the sample times, shape (samples, inputs).
        pieces: Inputs over each interval, shape (samples, inputs, terms).
        drive: The inputs of discrete-time models: one value per interval and channel.
        position: Each sample's index within its record.
        rest_count: For each sample, how many its record spends at rest before a step test.
    """

    step: float
    y: Array
    observed: Mask
    reliable: Mask
    u: Array
    pieces: Array
    drive: Array
    position: Indices
    rest_count: Indices

    @cached_property
    def records(self) -> list[slice]:
        starts = np.flatnonzero(self.position == 0)
        return list(map(slice, starts, [*starts[1:], len(self.y)], strict=True))

    def delay_inputs(self, delays: tuple[int, ...], feedthrough: bool) -> UniformData:
        """Delay each input by whole samples, and exclude the samples whose input is unknown.

        With `feedthrough`, `drive` also keeps the undelayed inputs.
        """
        if not any(delays):
            return self
        rows = np.arange(len(self.y))[:, None] - np.minimum(delays, self.position[:, None])
        index, known = (rows, np.arange(len(delays))), self.position >= max(delays)
        return replace(
            self,
            observed=self.observed & known[:, None],
            reliable=self.reliable & known,
            pieces=self.pieces[index],
            drive=np.hstack([self.drive[index], self.u[:, np.greater(delays, 0) & feedthrough]]),
        )


def resample_grid(grid: Grid) -> UniformData:
    """Resample at the median interval between observations. Long data are excerpted."""
    nodes = np.flatnonzero(~np.isnan(grid.y).all(1))
    intervals, record = np.diff(grid.t[nodes]), grid.record_indices
    is_inner = np.diff(record[nodes]) == 0
    step = float(np.median(intervals[is_inner])) if is_inner.any() else 1.0
    runs = np.split(nodes, 1 + np.flatnonzero(~is_inner | (intervals > MAX_GAP * step)))
    runs = sorted(runs, key=len, reverse=True)[:MAX_RECORD_COUNT]
    counts = [int((grid.t[run[-1]] - grid.t[run[0]]) / step + 1e-6) + 1 for run in runs]
    fraction, parts = min(MAX_SAMPLE_COUNT / sum(counts), 1), []
    excerpt_count = max(EXCERPT_COUNT // len(runs), 1) if fraction < 1 else 1
    for run, count in zip(runs, counts, strict=True):
        length = max(int(count * fraction / excerpt_count), 1)
        for offset in np.linspace(0, count - length, excerpt_count).round():
            times = grid.t[run[0]] + step * (offset + np.arange(length))
            parts.append(_resample_record(grid, slice(run[0], run[-1] + 1), times, step))
    y, observed, nearby, *others = map(np.concatenate, zip(*parts, strict=True))
    reliable = nearby.all(1) if nearby.all(1).mean() > 0.5 else nearby.any(1)
    return UniformData(step, y, observed, reliable, *others)


def _count_rest_samples(y: Array, u: Array) -> int:
    """Return the number of samples before the first step if this is a step test from rest, or 0."""
    changes = 1 + np.flatnonzero((np.abs(np.diff(u, axis=0)) > 1e-9).any(1))
    if not 0 < len(changes) <= MAX_STEP_COUNT:
        return 0
    noise = np.median(np.abs(np.diff(y, axis=0)), axis=0)  # about one standard deviation
    return int(changes[0]) * bool((y[: changes[0]].std(0) <= 2 * noise + 0.02 * y.std(0)).all())


def _resample_record(
    grid: Grid, nodes: slice, times: Array, step: float
) -> tuple[NDArray[Any], ...]:
    t, y, u = grid.t[nodes], grid.y[nodes], grid.u[nodes]
    nearest = np.rint(np.interp(times, t, np.arange(len(t)))).astype(int)
    times = np.where(np.abs(t[nearest] - times) < 1e-4 * step, t[nearest], times)
    outputs, distance = np.zeros((2, len(times), y.shape[1]))
    spacing = np.full(y.shape[1], step)
    for channel, values in enumerate(y.T):
        knots, values = t[~np.isnan(values)], values[~np.isnan(values)]
        if len(knots) < 2:
            distance[:, channel] = np.inf
            continue
        spline = Akima1DInterpolator(knots, values, method="makima")
        outputs[:, channel] = spline(np.clip(times, knots[0], knots[-1]))
        index = np.rint(np.interp(times, knots, np.arange(len(knots)))).astype(int)
        distance[:, channel] = np.abs(knots[index] - times)
        spacing[channel] = np.median(np.diff(knots))
    knots = merge_knots(times, t)
    pieces = Piecewise(t, u).resample(knots)
    rows = np.searchsorted(knots, times)
    values = drive = pieces[rows, :, 0]
    if len(knots) > len(times):  # keep each interval's mean and trend
        marker = np.where(np.isin(knots, times), 0.0, np.nan)[:, None]
        cells = np.interp(knots, times, np.arange(len(times)))
        pieces = Grid(cells, pieces, marker, [rows]).coarsen(1)[0].u
        drive = pieces @ [1, 0.5]
    pieces = np.pad(pieces, [(0, 0), (0, 0), (0, max(u.shape[2], 2) - pieces.shape[2])])
    nearby = distance <= MAX_INTERPOLATION_DISTANCE * spacing
    # A step test's rest is extended into the past, by repeating its samples in random order.
    rest_count = _count_rest_samples(outputs, values)
    padding = max(min(len(times) // 2, MAX_REST_PADDING) - rest_count, 0) if rest_count else 0
    rows = np.append(np.random.default_rng(0).choice(rest_count, padding), np.arange(len(times)))
    columns = outputs, distance <= step / 2, nearby, values, pieces, drive
    position = np.arange(len(rows))
    return *(column[rows] for column in columns), position, np.full(len(rows), rest_count + padding)
