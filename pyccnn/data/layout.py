"""The channels, holds and scaling of the training data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.grid import Grid
from pyccnn.data.names import DefaultNames, match_names
from pyccnn.data.series import Series, Source
from pyccnn.data.signals import SampledChannel, infer_hold
from pyccnn.errors import DataError


@dataclass(frozen=True)
class Layout:
    """A model works on `(signal - offset) / scale`, with `interval` as its time unit.

    Attributes:
        holds: Each input's hold, or None for a function.
        offsets, scales: Those of the outputs and then the inputs.
        is_flat: Whether the outputs had shape (samples,).
        source: The table options of the first training record.
        input_ranges: Each input's minimum and maximum in training. Empty in format 1.
        aliases: The training records' output and input names, if the model has its own.
    """

    output_names: tuple[str, ...]
    input_names: tuple[str, ...]
    holds: tuple[str | None, ...]
    offsets: tuple[float, ...]
    scales: tuple[float, ...]
    interval: float
    is_flat: bool
    source: Source
    input_ranges: tuple[tuple[float, float], ...] = ()
    aliases: tuple[str, ...] = ()

    @property
    def output_count(self) -> int:
        return len(self.output_names)

    @property
    def input_count(self) -> int:
        return len(self.input_names)

    @staticmethod
    def from_records(records: Sequence[Series], *, scale: bool = True) -> Layout:
        """Compute the layout of training records. Without `scale`, the scaling is the identity."""
        records = align_records(records)
        first, y = records[0], stack_outputs(records)
        for name, count in zip(first.output_names, (~np.isnan(y)).sum(0), strict=True):
            if count == 0:
                raise DataError(
                    f"There are no observations of output {name!r}: all values are NaN. Remove "
                    "it, or use a record in which it was measured."
                )
        holds = tuple(_select_hold(records, c) for c in range(first.input_count))
        u = Grid.from_records(records, holds, first.output_count).u[:, :, 0]
        offsets = np.append(np.nanmean(y, axis=0), u.mean(0))
        stds = np.append(np.nanstd(y, axis=0), u.std(0))
        # A constant channel's deviation is rounding error.
        is_varying = stds > 1e-13 * np.abs(offsets)
        scales = np.where(is_varying, stds, np.where(offsets == 0, 1, np.abs(offsets)))
        lengths = np.concatenate([np.diff(r.t) for r in records])
        if len(lengths) == 0:
            raise DataError("Each record has a single sample. A fit needs at least 2.")
        return Layout(
            tuple(first.output_names),
            tuple(first.input_names),
            holds,
            tuple((offsets if scale else 0 * offsets).tolist()),
            tuple((scales if scale else scales**0).tolist()),
            float(np.median(lengths)),
            first.y is not None and first.y.ndim == 1,
            first.source,
            tuple(zip(u.min(0).tolist(), u.max(0).tolist(), strict=True)),
        )

    def get_input_range(self, index: int) -> tuple[float, float]:
        """Return an input's training range, or an estimate from its mean and deviation."""
        if self.input_ranges:
            return self.input_ranges[index]
        channel = self.output_count + index
        offset, scale = self.offsets[channel], self.scales[channel]
        # A fit with `scale=False` has no statistics.
        radius = 2.5 * scale if any(self.offsets) or set(self.scales) != {1} else math.inf
        return offset - radius, offset + radius

    def extend_ranges(self, records: Sequence[Series]) -> Layout:
        """Return the layout whose `input_ranges` also cover the matched `records`."""
        ranges = []
        for c, bounds in enumerate(self.input_ranges):
            u = np.concatenate([bounds, *(r.channels[c].get_samples(r.t) for r in records)])
            ranges.append((float(u.min()), float(u.max())))
        return replace(self, input_ranges=tuple(ranges))

    def match_series(self, series: Series) -> Series:
        """Return `series` with its channels in the model's order. Outputs may be absent."""
        expected, actual = self.source.time_kind, series.source.time_kind
        kinds = {expected, actual}
        if expected and actual and len(kinds) > 1 and kinds != {"numbers", "row numbers"}:
            raise DataError(
                f"The time base was {expected} in training, but this table has {actual}. Convert "
                "its time column."
            )
        has_same_outputs = series.output_names in (self.output_names, ())
        if has_same_outputs and series.input_names == self.input_names:
            return series
        return series.match_channels(self.output_names, self.input_names, self.aliases)

    def to_series_order(self, y: Array, series: Series) -> Array:
        """Return outputs of shape (..., outputs) with their columns in the order of `series`."""
        count = self.output_count
        if count == 1 or series.output_names in (self.output_names, ()):
            return y
        order = match_names("output", self.output_names, series.output_names, self.aliases[:count])
        return y[..., np.argsort(order)]

    def build_grid(self, records: Sequence[Series]) -> Grid:
        """Return the records' grid in the model's units."""
        records = [self.match_series(series) for series in records]
        count = self.output_count
        grid = Grid.from_records(records, self.holds, count, self.interval)
        u = grid.u
        u[:, :, 0] -= self.offsets[count:]
        u /= np.array(self.scales[count:])[:, None]
        y = (grid.y - self.offsets[:count]) / self.scales[:count]
        return Grid(grid.t / self.interval, u, y, grid.rows)

    def unscale_outputs(self, y: Array) -> Array:
        """Convert outputs of shape (..., outputs) to the user's units."""
        return y * self.scales[: self.output_count] + self.offsets[: self.output_count]


def stack_outputs(records: Sequence[Series]) -> Array:
    if any(record.y is None for record in records):
        raise DataError("A series has no observations (y=None). Pass Series(t, y, u).")
    return np.concatenate([to_columns(record.y) for record in records if record.y is not None])


def align_records(records: Sequence[Series]) -> list[Series]:
    """Return `records` with their channels in the order of the first record that names them."""

    def select_names(candidates: list[tuple[str, ...]]) -> tuple[str, ...]:
        return min(candidates, key=lambda names: (not names, isinstance(names, DefaultNames)))

    outputs = select_names([record.output_names for record in records])
    inputs = select_names([record.input_names for record in records])
    aligned = list(records)
    for index, record in enumerate(records):
        if (record.output_names, record.input_names) != (outputs, inputs):
            try:
                aligned[index] = record.match_channels(outputs, inputs)
            except DataError as error:
                raise DataError(
                    f"Record {index} has other channels than the rest. {error} Use NaN for an "
                    "output that was not measured."
                ) from None
    return aligned


def _select_hold(records: Sequence[Series], channel: int) -> str | None:
    sampled = [c for series in records if isinstance(c := series.channels[channel], SampledChannel)]
    explicit_holds = [c.hold for c in sampled if c.hold]
    return explicit_holds[0] if explicit_holds else infer_hold(sampled) if sampled else None
