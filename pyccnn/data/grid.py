"""Records on one time base for outputs and inputs, as solvers read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyccnn.data import piecewise, tabulation
from pyccnn.data.arrays import Array, Indices, to_columns
from pyccnn.data.series import Series


@dataclass(frozen=True)
class Grid:
    """Concatenated records. Their nodes are the outputs' times and the inputs' knots.

    Attributes:
        t: Time since the record's start, shape (nodes,).
        u: The inputs' polynomial from each node to the next, shape (nodes, inputs, terms).
        y: Shape (nodes, outputs), and NaN where not observed.
        rows: For each record, the nodes that are its samples.
    """

    t: Array
    u: Array
    y: Array
    rows: list[Indices]

    @staticmethod
    def from_records(
        records: Sequence[Series],
        holds: Sequence[str | None],
        output_count: int,
        interval: float = math.inf,
    ) -> Grid:
        """Build the grid in the user's units. `holds` are the defaults for sampled inputs.

        Functions are searched for pulses as short as `interval`, however sparse the samples are.
        """
        t, u, y, rows, node_count = [], [], [], [], 0
        for series in records:
            inputs, times = [], series.t
            for c, hold in zip(series.channels, holds, strict=True):
                dense = tabulation.densify_times(series.t, interval) if c.has_function else series.t
                inputs.append(c.to_piecewise(dense, hold))
                times = piecewise.merge_knots(times, inputs[-1].knots)
            samples = np.arange(len(times)) if times is series.t else times.searchsorted(series.t)
            t.append(times - times[0])
            channels = [np.zeros((len(times), 0, 1)), *(c.resample(times) for c in inputs)]
            u.append(piecewise.concatenate_channels(channels))
            y.append(np.full((len(times), output_count), np.nan))
            if series.y is not None:
                y[-1][samples] = to_columns(series.y)
            rows.append(node_count + samples)
            node_count += len(times)
        return Grid(np.concatenate(t), piecewise.concatenate_pieces(u), np.concatenate(y), rows)

    @property
    def first_nodes(self) -> Indices:
        return np.array([rows[0] for rows in self.rows])

    @property
    def last_nodes(self) -> Indices:
        return np.array([rows[-1] for rows in self.rows])

    @property
    def record_indices(self) -> Indices:
        """The record index of each node."""
        return np.repeat(np.arange(len(self.rows)), self.last_nodes - self.first_nodes + 1)

    def compute_median_step(self) -> float:
        """Return the time-weighted median of the interval lengths."""
        lengths = np.diff(self.t)
        lengths = np.sort(lengths[lengths > 0])
        if len(lengths) == 0:
            return 1.0
        return float(lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)])

    def truncate(self, ends: Indices) -> Grid:
        """Return each record up to its node in `ends`."""
        spans = [np.arange(rows[0], end + 1) for rows, end in zip(self.rows, ends, strict=True)]
        kept = np.concatenate(spans)
        rows = [np.searchsorted(kept, span) for span in spans]
        return Grid(self.t[kept], self.u[kept], self.y[kept], rows)

    def with_outputs(self, y: Array) -> Grid:
        return Grid(self.t, self.u, y, self.rows)

    def coarsen(self, step: float) -> tuple[Grid, Indices]:
        """Return a grid with about one node per `step`, and the indices of those nodes.

        Observed nodes are preferred. Between nodes the inputs keep their mean and linear trend.
        """
        first, observed = self.first_nodes, ~np.isnan(self.y).all(1)
        cell = np.floor(self.t / step + 1e-6) + self.record_indices * (self.t.max() // step + 2)
        order = np.lexsort((~observed, cell))
        kept = order[np.unique(cell[order], return_index=True)[1]]
        kept = np.union1d(kept, np.append(first, self.last_nodes))
        lengths, powers = np.maximum(np.diff(self.t, append=0), 0), np.arange(self.u.shape[2])
        elapsed = self.t - self.t[kept][np.searchsorted(kept, np.arange(len(self.t)), "right") - 1]
        areas = lengths[:, None] * (self.u @ (1 / (powers + 1)))
        moments = elapsed[:, None] * areas + lengths[:, None] ** 2 * (self.u @ (1 / (powers + 2)))
        spans = np.add.reduceat(lengths, kept)[:, None]
        spans[spans == 0] = np.inf
        mean = np.add.reduceat(areas, kept) / spans
        rise = 12 * (np.add.reduceat(moments, kept) / spans**2 - mean / 2)
        u = np.stack([np.where(np.isinf(spans), self.u[kept, :, 0], mean - rise / 2), rise], 2)
        rows = np.split(np.arange(len(kept)), np.searchsorted(kept, first[1:]))
        return Grid(self.t[kept], u, self.y[kept], rows), kept

    @cached_property
    def interpolants(self) -> Array:
        """The polynomials that interpolate the observed outputs, then those of the inputs."""
        outputs, t, record = np.zeros((*self.y.shape, 4)), self.t, self.record_indices
        lengths = np.append(np.where(np.diff(record), 0, np.diff(t)), 0)
        for c, y in enumerate(self.y.T):
            if len(observed := np.flatnonzero(~np.isnan(y))) == 0:
                continue
            gaps = np.where(np.diff(record[observed]), np.nan, np.diff(t[observed]))
            # A node uses its record's latest observation, or else holds the first one.
            piece = np.cumsum(~np.isnan(y)) - 1
            is_before = (piece < 0) | (record[observed[piece]] != record)
            piece = np.minimum(piece + is_before, len(observed) - 1)
            spans = np.where(is_before, np.inf, np.fmin(np.append(gaps, np.nan), np.inf)[piece])
            cubics = piecewise.fit_causal_cubic(gaps, y[observed])
            shift = (t - t[observed[piece]]) / spans
            outputs[:, c] = piecewise.restrict_pieces(cubics, piece, shift, lengths / spans)[:, 0]
            outputs[record[observed[piece]] != record, c] = 0  # unobserved in its record
        return piecewise.concatenate_channels([outputs, self.u])
