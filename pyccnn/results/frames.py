"""Predict from frames and return frames. Columns are matched by the fit's channel names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pandas as pd

from pyccnn.data import arrays
from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.io import times
from pyccnn.data.io.columns import match_name
from pyccnn.data.io.options import TableOptions
from pyccnn.data.io.table import Table, TableRecord, is_frame
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.errors import DataError


def match_table(frame: Any, layout: Layout, options: TableOptions | None = None) -> Table:
    """Return `frame` with the fit's inputs, and with its outputs if it has any of them.

    What `options` leaves unset is taken from the training table.
    """
    source, options = layout.source, options or TableOptions()
    names = [str(name) for name in (*frame.columns, *frame.index.names)]
    time, key = (n if n and match_name(n, names) else None for n in (source.time, source.id))
    wide = options.wide or (source.wide and options.id is None)
    has_outputs = any(match_name(name, names) for name in layout.output_names)
    options = replace(
        options,
        time=options.time or time,
        outputs=None if wide else layout.output_names if has_outputs else (),
        inputs=layout.input_names,
        id=options.id or (None if wide else key),
        wide=wide,
        time_zone=options.time_zone or source.time_zone,
    )
    table = Table(frame, options)
    if table.columns.time is None and table.columns.has_row_numbers:
        _check_index_is_time(table, layout)
    return table


def _check_index_is_time(table: Table, layout: Layout) -> None:
    """Reject an unnamed integer index, unless it can be the time base of the training data."""
    source, steps = layout.source, np.diff(table.frame.index)
    is_on_grid = len(steps) == 0 or np.isclose(np.median(steps), layout.interval)
    was_index = source.time is None and source.time_kind is not None
    if source.time or not (is_on_grid or (was_index and table.time_kind != times.ROW_NUMBERS)):
        raise DataError(
            f"The table has no time column, and row numbers are not times (the training sample "
            f"interval is {layout.interval:g}). Name the time column {source.time or 't'!r}."
        )


def build_records(table: Table) -> list[TableRecord]:
    """Return the records of a frame that was passed to a fit, which takes no table options."""
    try:
        return table.build_records()
    except DataError as error:
        if error.table_option is None:
            raise
        raise DataError(
            f"{error} Pass {error.table_option}= to pyccnn.from_frame, and its result to this call."
        ) from None


def to_series(data: Any, layout: Layout) -> Any:
    """Return the series in `data` if it is a frame, and otherwise `data` itself."""
    if not is_frame(data):
        return data
    table = match_table(data, layout)
    series = [record.series for record in build_records(table)]
    return series if table.options.returns_list else series[0]


def to_frame(
    table: Table, records: list[TableRecord], results: list[Array], layout: Layout
) -> pd.DataFrame:
    """Return a frame with the table's index, and each record's result in its rows."""
    wide = table.options.wide
    names = dict.fromkeys(str(r.series.name) for r in records) if wide else layout.output_names
    indices = {name: index for index, name in enumerate(names)}
    values = np.full((len(table.frame), len(names)), np.nan)
    for record, y in zip(records, results, strict=True):
        if wide:
            values[record.rows, indices[str(record.series.name)]] = y.ravel()
        else:
            values[record.rows] = to_columns(y)
    return pd.DataFrame(values, table.frame.index, list(names))


def forecast_table(
    predict: Callable[[list[Series], list[Array], list[Any]], list[Array]],
    past: Table,
    future: Table,
    layout: Layout,
    quantiles: Any = None,
) -> pd.DataFrame:
    """Continue each record of `past` over the rows of `future` with the same label.

    With `quantiles`, the columns get a first level for them.
    """
    wide = past.options.wide
    pasts = {record.series.name: record.series for record in past.build_records()}
    end_times = {None if wide else name: series.t[-1] for name, series in pasts.items()}
    future_inputs = Table(future.frame, replace(future.options, wide=False, outputs=()))
    records = future_inputs.build_records(end_times)
    if wide:
        records = [
            TableRecord(Series(series.t, u=series.u, hold=series.hold, name=name), rows)
            for name in pasts
            for series, rows in records
        ]
    futures = [record.series for record in records]
    if missing_names := [series.name for series in futures if series.name not in pasts]:
        raise DataError(f"Record {missing_names[0]!r} is in the future table, but not in the past.")
    if len({series.name for series in futures}) < len(futures):
        raise DataError("The future inputs have a gap over max_gap. End the forecast there.")
    kinds = past.time_kind, future_inputs.time_kind
    if kinds[0] != kinds[1] and {*kinds} & {times.LOCAL_DATES, times.ZONED_DATES}:
        raise DataError(f"The past has {kinds[0]}, but the future has {kinds[1]}.")
    continued = [pasts[series.name] for series in futures]
    results = predict(continued, [s.t for s in futures], [s.u for s in futures])
    if quantiles is None:
        return to_frame(future, records, results, layout)
    levels = enumerate(np.ravel(quantiles).tolist())
    parts = {q: to_frame(future, records, [y[k] for y in results], layout) for k, q in levels}
    return pd.concat(parts, axis=1)


def build_future_table(t: Any, u: Any, layout: Layout) -> Table:
    """Return the table of a forecast's times and inputs. `t` is a frame, or times with `u`."""
    if is_frame(t):
        return match_table(t, layout)
    if np.asarray(t, dtype=object).ndim > 1:
        raise DataError("With a frame for the past, t must be a frame or have shape (samples,).")
    index = pd.Index(t if pd.api.types.is_list_like(t) else [t])
    if u is not None and not is_frame(u):
        values = to_columns(np.atleast_1d(arrays.to_array("u", u)))
        if values.shape[1:] == (layout.input_count,):
            u = pd.DataFrame(values, columns=list(layout.input_names))
    if u is not None and not (is_frame(u) and len(u) == len(index)):
        raise DataError(
            f"With a frame for the past, u must have shape ({len(index)}, {layout.input_count})."
        )
    if index.dtype.kind in "iu":  # These integers are times, not row numbers.
        index = index.rename(index.name or "t")
    return match_table(pd.DataFrame(index=index) if u is None else u.set_axis(index), layout)
