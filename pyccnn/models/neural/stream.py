"""Predict as samples arrive."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyccnn import thresholds
from pyccnn.data import arrays, plausibility
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.names import match_names, order_sample
from pyccnn.data.series import Series, unpack_channels
from pyccnn.engines.solvers import Solver
from pyccnn.engines.streams import OpenStreams
from pyccnn.errors import DataError, DivergenceError
from pyccnn.systems.base import State


class Stream:
    """Online prediction in constant memory. Get one from `fit.stream()`.

    It runs free between observed outputs, and re-estimates its state at each. A "cubic" hold
    becomes "causal".
    """

    def __init__(
        self, streams: OpenStreams, layout: Layout, initial: State | None, solver: Solver
    ) -> None:
        self._streams, self._layout, self._is_running = streams, layout, initial is not None
        self._past = initial.past if initial else None
        self._output_count, self._input_count = layout.output_count, layout.input_count
        self._origin, self._last_time = math.nan, -math.inf
        scales, offsets = layout.scales[: self._output_count], layout.offsets[: self._output_count]
        self._limit = max(
            thresholds.DIVERGENCE_LIMIT * s + abs(o) for s, o in zip(scales, offsets, strict=True)
        )
        self._has_fixed_steps, self._checker = (
            solver.has_automatic_step,
            plausibility.StreamChecker(layout),
        )

    def push(self, t: ArrayLike, u: ArrayLike | None = None, y: ArrayLike | None = None) -> Any:
        """Add one sample or a chunk, and return the prediction at `t`, made before `y` is used.

        `y` may be omitted or contain NaN. Without an initial state, predictions are NaN until an
        output has been observed. They have shape ([samples,] [outputs]).

        Raises:
            DataError: `t` does not increase, or a value is invalid. The stream is unchanged.
            DivergenceError: The prediction diverges.
        """
        return self._advance(t, u, y, keep=True)

    def forecast(self, t: ArrayLike, u: ArrayLike | None = None) -> Any:
        """Predict like `push` at the later times `t`, without changing the stream."""
        if not self._is_running:
            raise DataError("The stream has no output yet. Push y, or pass initial= to fit.stream.")
        return self._advance(t, u, None, keep=False)

    def _advance(self, t: Any, u: Any, y: Any, *, keep: bool) -> Any:
        is_scalar = isinstance(t, float) or not np.iterable(t)
        rows = self._build_row(t, u, y) if is_scalar else None
        if rows is None:
            rows = self._build_rows(t, u, y, is_scalar)
        first, last = float(rows[0, 0]), float(rows[-1, 0])
        previous = self._last_time if self._past is None else self._past.t[-1]
        if self._has_fixed_steps:
            start = previous if -math.inf < previous < first else first
            plausibility.check_duration(self._layout, start, last, len(rows))
        if first > self._last_time:  # else the push is rejected below
            self._checker.check_rows(rows, previous, keep=keep)
        if self._past is not None and first > self._past.t[-1]:
            self._replay(self._past)
        self._past = None if keep else self._past
        if first <= self._last_time:
            raise DataError(f"t = {first} does not come after the last push, at {self._last_time}.")
        origin = first if math.isnan(self._origin) else self._origin
        times = 0 if is_scalar else slice(None)  # arithmetic on a scalar is far faster
        rows[times, 0] = (rows[times, 0] - origin) / self._layout.interval
        members = self._streams.push(rows, update_state=keep)
        predictions = members[0] if len(members) == 1 else _compute_median(members)
        was_running, y_end = self._is_running, 1 + self._output_count
        if keep:
            self._origin, self._last_time = origin, last
            self._is_running = was_running or not np.isnan(rows[:, 1:y_end]).all()
        largest = abs(predictions.item()) if predictions.size == 1 else abs(predictions).max()
        if was_running and not largest < self._limit:
            raise DivergenceError(
                f"The stream diverges by t = {last}. Check that the inputs have the units and "
                "range of the training data. An observed output reinitialises it."
            )
        predictions = predictions[:, 0] if self._layout.is_flat else predictions
        return predictions[0] if is_scalar else predictions

    def _replay(self, past: Series) -> None:
        """Push the history of the initial state, so that the stream continues from its end."""
        grid = Grid.from_records([past], self._layout.holds, self._output_count)
        rows = np.column_stack([grid.t / self._layout.interval, grid.y, grid.u[:, :, 0]])
        self._streams.push(rows, update_state=True)
        self._origin, self._last_time, self._past = past.t[0], past.t[-1], None

    def _build_row(self, t: Any, u: Any, y: Any) -> Array | None:
        """Return the row for valid floats, as a fast path, and otherwise None."""
        outputs = [math.nan] * self._output_count if y is None else [y]
        values = [t, *outputs] if u is None else [t, *outputs, u]
        is_valid = (
            (len(outputs), u is not None) == (self._output_count, self._input_count)
            and all(isinstance(value, float) for value in values)
            and math.isfinite(t + (u or 0.0))
            and not math.isinf(y or 0.0)
        )
        return np.array([values]) if is_valid else None

    def _build_rows(self, t: Any, u: Any, y: Any, is_scalar: bool) -> Array:
        times = arrays.to_times("t", [arrays.to_seconds(t)] if is_scalar else t)
        rows, layout = [times], self._layout
        for name, kind, values, names in (
            ("y", "output", y, layout.output_names),
            ("u", "input", u, layout.input_names),
        ):
            count = len(names)
            if values is None:
                block = np.full((len(times), count if name == "y" else 0), np.nan)
            else:
                if is_scalar:
                    values, labels = [order_sample(kind, values, names)], None
                else:
                    values, labels = unpack_channels(name, values, len(times))
                block = arrays.to_samples(name, values, len(times), allow_nan=name == "y")
                if labels:
                    block = arrays.to_columns(block)[:, match_names(kind, names, labels)]
            if arrays.to_columns(block).shape[1] != count:
                raise DataError(f"{name} needs {count} value(s) for each time.")
            rows.append(block)
        return np.column_stack(rows)


def _compute_median(members: Array) -> Array:
    """Return the members' median. Sorting puts the NaN of a diverged member last."""
    ordered, count = np.sort(members, axis=0), len(members)
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
