"""Convert a frame, long or wide, to records."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from pyccnn.data.arrays import Array, Indices
from pyccnn.data.io import cells, local_time, times
from pyccnn.data.io.cells import Column
from pyccnn.data.io.columns import Columns
from pyccnn.data.io.options import TableOptions, to_list
from pyccnn.data.series import Series, Source
from pyccnn.data.signals import SampledChannel, Signal, find_outages, infer_hold
from pyccnn.errors import DataError


def is_frame(value: object) -> bool:
    """Return True if `value` is a DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def from_frame(frame: Any, *arguments: Any, **options: Any) -> Any:
    """Convert a pandas DataFrame to records.

    Args:
        frame: The table. Without a time column, its index holds the times.
        arguments, options: Those of `read_csv`.

    Returns:
        A `Series`, or a list of them if `id`, `wide` or `gaps` is given.

    Raises:
        DataError: `frame` is not a DataFrame, or a column or cell is invalid or ambiguous.
        SettingError: An argument is unknown or invalid.
    """
    if not is_frame(frame):
        raise DataError(f"from_frame needs a pandas DataFrame, not {type(frame).__name__}.")
    return Table(frame, TableOptions.from_arguments(*arguments, **options)).to_series()


class TableRecord(NamedTuple):
    """A record, and the position in the table of each of its samples."""

    series: Series
    rows: Indices


class Table:
    """A frame whose columns have roles."""

    def __init__(self, frame: pd.DataFrame, options: TableOptions) -> None:
        if len(frame) == 0:
            raise DataError("There are no rows below the header.")
        self.frame, self.options, self.columns = frame, options, Columns(frame, options)

    @property
    def time_kind(self) -> str:
        """One of the kinds in `times`. Times of different kinds are not comparable."""
        kind = self._parsed_times[1]
        if self.columns.time is None and isinstance(self.frame.index, pd.RangeIndex):
            return times.ROW_NUMBERS
        return times.ZONED_DATES if kind == times.LOCAL_DATES and self.options.time_zone else kind

    def to_series(self) -> Any:
        """Return the result of `read_csv`."""
        series = [record.series for record in self.build_records()]
        return series if self.options.returns_list else series[0]

    def build_records(self, end_times: Mapping[Any, float] | None = None) -> list[TableRecord]:
        """Return the records. `end_times` has, by label, the last time of a past they continue."""
        columns = self.columns
        t, names = self._parsed_times[0].copy(), columns.outputs + columns.inputs
        values = np.empty((len(t), len(names)))
        for index, name in enumerate(names):
            values[:, index] = cells.parse_numbers(
                columns.get_column(columns.find_column(name)),
                self.options.decimal,
                to_list(self.options.missing_values),
                has_decimal_commas=self._has_decimal_commas,
                allow_status=index < len(columns.outputs),
            )
        groups: dict[Any, Any] = {None: np.arange(len(t))}
        if columns.id is not None:
            labels = cells.to_strings(self._get_complete(columns.id)).reset_index(drop=True)
            groups = labels.groupby(labels, sort=False).indices
        records = []
        for label, rows in groups.items():
            if t[rows[0]] > t[rows[-1]] and len(rows) > 2 and np.mean(np.diff(t[rows]) < 0) > 0.8:
                rows = rows[::-1]  # The newest row is first.
            t[rows] = self._correct_local_time(t[rows], rows, (end_times or {}).get(label))
            rows, merged = self._merge_repeats(t, rows, values[rows])
            for segment in self._split_at_outages(t, rows, merged[:, len(columns.outputs) :]):
                series = self._build_series(t[rows[segment]], merged[segment], label)
                records += [TableRecord(item, rows[segment]) for item in series]
        return records

    @cached_property
    def _has_decimal_commas(self) -> bool:
        columns = self.columns
        names = [columns.time, *map(columns.find_column, columns.outputs + columns.inputs)]
        return any(
            cells.match_cells(cells.to_text(column), cells.DECIMAL_COMMA).any()
            for column in map(columns.get_column, names)
            if column.dtype.kind == "O" and not cells.starts_with(column, f"{cells.DATE}.*")
        )

    @cached_property
    def _time_column(self) -> Column:
        return self._get_complete(self.columns.time)

    @cached_property
    def _parsed_times(self) -> tuple[Array, str]:
        dates = None if self.columns.date is None else self._get_complete(self.columns.date)
        return times.parse_times(
            self._time_column, dates, self.options, has_decimal_commas=self._has_decimal_commas
        )

    def _get_complete(self, name: str | None) -> Column:
        column = self.columns.get_column(name)
        if (is_empty := column.isna().to_numpy()).any():
            raise DataError(
                f"{'The index' if name is None else f'Column {name!r}'} is empty on "
                f"{cells.describe_row(column, is_empty.argmax())}. Fill or remove that row."
            )
        return column

    def _describe_row(self, index: Any) -> str:
        return cells.describe_row(self._time_column, index)

    def _correct_local_time(self, t: Array, rows: Indices, previous_time: float | None) -> Array:
        kind, time_zone = self._parsed_times[1], self.options.time_zone
        if kind == times.TIMES_OF_DAY and self._time_column.dtype.kind != "m":
            return local_time.unwrap_times_of_day(t, previous_time)
        if kind == times.LOCAL_DATES:
            if time_zone:
                return local_time.convert_to_utc(t, self._time_column.iloc[rows], time_zone)
            local_time.check_no_clock_change(t, self._time_column.iloc[rows])
        return t

    def _merge_repeats(self, t: Array, rows: Indices, values: Array) -> tuple[Indices, Array]:
        """Require increasing times, and aggregate rows with equal times as `repeats` specifies."""
        steps, repeats = np.diff(t[rows]), self.options.repeats
        if (invalid := steps < 0 if repeats else steps <= 0).any():
            previous, row = map(self._describe_row, rows[invalid.argmax() :][:2])
            subject = f"The time in {self.columns.time or 'the index'!r} on {row}"
            if steps[invalid.argmax()] == 0:
                raise DataError(
                    f"{subject} repeats that on {previous}. Pass repeats='mean', 'first' or "
                    "'last', or name another column with time=.",
                    table_option="repeats",
                )
            raise DataError(
                f"{subject} is earlier than that on {previous}. Sort the rows, or name the "
                "column of record labels with id=.",
                table_option="id",
            )
        if steps.all():
            return rows, values
        merged = pd.DataFrame(values).groupby(t[rows]).agg(repeats).to_numpy()
        return rows[np.append(True, steps > 0)], merged

    def _split_at_outages(self, t: Array, rows: Indices, u: Array) -> list[slice]:
        """Return the slices of `rows` in which every input is known or can be bridged."""
        options, inputs, is_known = self.options, self.columns.inputs, ~np.isnan(u)
        if not is_known.all() and options.missing is None:
            row, channel = np.argwhere(~is_known)[0]
            raise DataError(
                f"Input {inputs[channel]!r} is empty on {self._describe_row(rows[row])}. Pass "
                "missing='bridge' to interpolate it with the hold.",
                table_option="missing",
            )
        # `is_covered[k]` is True if the interval from row k to row k + 1 can be simulated.
        is_covered, t = np.ones(len(rows) - 1, dtype=bool), t[rows]
        masks = list(is_known.T) or [np.ones(len(rows), dtype=bool)] * (options.gaps is not None)
        for channel, known in enumerate(map(np.flatnonzero, masks)):
            if len(known) == 0:
                raise DataError(
                    f"Input {inputs[channel]!r} has no value in the record that starts on "
                    f"{self._describe_row(rows[0])}."
                )
            is_covered[: known[0]] = is_covered[known[-1] :] = False
            for index in find_outages(t[known], options.max_gap):
                is_covered[known[index] : known[index + 1]] = False
        if not is_covered.all() and options.gaps is None:
            start = int(is_covered.argmin())
            stop = start + int(np.append(is_covered[start:], True).argmax())
            raise DataError(
                f"An input is unknown from {self._describe_row(rows[start])} to "
                f"{self._describe_row(rows[stop])}, for {t[stop] - t[start]:g} time units. Pass "
                "gaps='split' to split the record there, or a longer max_gap= if the hold is "
                "valid across the gap.",
                table_option="gaps",
            )
        edges = np.flatnonzero(np.diff(np.concatenate([[0], is_covered, [0]]))).reshape(-1, 2)
        return [slice(start, stop + 1) for start, stop in edges] if len(rows) > 1 else [slice(1)]

    def _build_series(self, t: Array, values: Array, label: str | None) -> list[Series]:
        columns, options = self.columns, self.options
        y, u = np.split(values, [len(columns.outputs)], axis=1)
        inputs: Any = _squeeze_channels(u)
        if np.isnan(u).any() or options.max_gap:
            inputs = [_bridge_input(t, channel, options.hold) for channel in u.T] or None
        shared: dict[str, Any] = {"u": inputs, "hold": options.hold, "input_names": columns.inputs}
        if options.wide:
            channels = zip(y.T, columns.outputs, strict=True)
            records = [Series(t, channel, name=name, **shared) for channel, name in channels]
        else:
            outputs = _squeeze_channels(y)
            records = [Series(t, outputs, name=label, output_names=columns.outputs, **shared)]
        source = Source(columns.time, columns.id, options.wide, self.time_kind, options.time_zone)
        for series in records:
            series.source = source
        return records


def _squeeze_channels(values: Array) -> Array | None:
    return None if values.shape[1] == 0 else values[:, 0] if values.shape[1] == 1 else values


def _bridge_input(t: Array, values: Array, hold: str | None) -> Signal:
    """Return an input sampled at its known cells. Next to an outage it keeps the nearest value."""
    known = np.flatnonzero(~np.isnan(values))
    if len(known) == 0:
        raise DataError(f"An input has no value from t = {t[0]} to {t[-1]}, between two outages.")
    indices = np.union1d(known, [0, len(t) - 1])
    t, values = t[indices], values[np.clip(indices, known[0], known[-1])]
    # A gap that `max_gap` permits needs a hold that does not overshoot.
    default_hold = infer_hold([SampledChannel(t, values, None)]) if len(find_outages(t)) else None
    return Signal(t, values, hold or default_hold)
