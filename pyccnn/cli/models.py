"""The commands that fit and use models."""

import argparse
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

import pyccnn
from pyccnn._files import open_atomically
from pyccnn.analysis import metrics
from pyccnn.cli import settings
from pyccnn.data.arrays import to_columns
from pyccnn.data.io import times
from pyccnn.data.io.files import open_frame, require_times
from pyccnn.data.io.options import TableOptions
from pyccnn.data.io.table import Table
from pyccnn.data.layout import stack_outputs
from pyccnn.errors import SettingError
from pyccnn.results import frames

MAX_STEP_COUNT = 10**7


def run_fit(arguments: argparse.Namespace) -> int:
    """Fit a model to tables, and save it."""
    sections = settings.load_settings(arguments)
    fit_arguments = settings.build_fit_arguments(sections)
    options = TableOptions.from_arguments(**sections["data"])
    _check_output_path(arguments.output, *arguments.data, arguments.config)
    start = arguments.start and pyccnn.load(arguments.start)
    records: list[pyccnn.Series] = []
    for path in arguments.data:
        table, series = _read_table(path, options, start)
        records += series
        # Later files may have the same columns in another order.
        outputs = None if options.wide else table.columns.outputs
        options = replace(options, inputs=table.columns.inputs, outputs=outputs)
    fit = pyccnn.fit(records, start=start, **fit_arguments)
    fit.save(arguments.output)
    print(f"{fit}\nSaved to {arguments.output}")
    return 130 if fit.history.stopped == "interrupted" else 0


def run_simulate(arguments: argparse.Namespace) -> None:
    """Simulate a model under the inputs in a table, and write its outputs."""
    fit, options, solver_arguments = _load_fit(arguments, arguments.data)
    with open_frame(arguments.data, options, fit.layout.source.time) as frame:
        table = require_times(frames.match_table(frame, fit.layout, options))
        records = table.build_records()
    series = [record.series for record in records]
    results = fit.simulate(series, arguments.warmup, **solver_arguments)
    _write_table(frames.to_frame(table, records, results, fit.layout), table, arguments.output)
    if series[0].y is not None:
        y, measured = np.concatenate([to_columns(y) for y in results]), stack_outputs(series)
        if (~np.isnan(y - measured)).any():
            scores = (metrics.compute_scores(y, measured, metric) for metric in ("rmse", "nrmse"))
            for name, rmse, nrmse in zip(fit.layout.output_names, *scores, strict=True):
                print(f"{name}: RMSE {rmse:.4g}, NRMSE {nrmse:.2%}", file=sys.stderr)


def run_forecast(arguments: argparse.Namespace) -> None:
    """Continue the records in a table, and write the forecast."""
    fit, options, solver_arguments = _load_fit(arguments, arguments.data, arguments.future)
    past, records = _read_table(arguments.data, options, fit)
    if arguments.future:
        future, _ = _read_table(arguments.future, options, fit)
    elif inputs := list(fit.layout.input_names):
        raise SettingError(f"The model needs future values of its inputs {inputs}. Pass --future.")
    else:
        future = _extend_times(past, records, fit.layout.interval, arguments.steps)
    predict = partial(fit.forecast, quantiles=arguments.quantiles, **solver_arguments)
    result = frames.forecast_table(predict, past, future, fit.layout, arguments.quantiles)
    if arguments.quantiles:
        result.columns = [f"{pair[1]} q{pair[0]}" for pair in result.columns]
    _write_table(result, future, arguments.output)


def run_show(arguments: argparse.Namespace) -> None:
    """Describe a saved model."""
    print(pyccnn.load(arguments.model))


def _load_fit(
    arguments: argparse.Namespace, *data_paths: Path | None
) -> tuple[pyccnn.Fit, TableOptions, dict[str, Any]]:
    """Return the fit, the table options, and the arguments `solver` and `engine`."""
    _check_output_path(arguments.output, arguments.model, arguments.config, *data_paths)
    fit, sections = pyccnn.load(arguments.model), settings.load_settings(arguments)
    solver, engine = settings.build_solver(sections), sections["fit"].get("engine")
    options = TableOptions.from_arguments(**sections["data"])
    return fit, options, {"solver": solver, "engine": engine}


def _read_table(
    path: Path, options: TableOptions, fit: pyccnn.Fit | None
) -> tuple[Table, list[pyccnn.Series]]:
    """Return a file's table and records. With `fit`, they have its channels."""
    with open_frame(path, options, fit.layout.source.time if fit else None) as frame:
        table = frames.match_table(frame, fit.layout, options) if fit else Table(frame, options)
        return table, [record.series for record in require_times(table).build_records()]


def _extend_times(
    past: Table, records: list[pyccnn.Series], interval: float, step_count: int
) -> Table:
    """Return a table of `step_count` further times for each record, of the kind that `past` has."""
    if not 1 <= step_count <= MAX_STEP_COUNT:
        raise SettingError(f"--steps must be from 1 to {MAX_STEP_COUNT:,}, not {step_count}.")
    end_times = {None if past.options.wide else record.name: record.t[-1] for record in records}
    t: Any = np.add.outer(list(end_times.values()), interval * np.arange(1, step_count + 1)).ravel()
    if past.time_kind in (times.LOCAL_DATES, times.ZONED_DATES):
        zone = (past.options.time_zone or "UTC") if past.time_kind == times.ZONED_DATES else None
        t, recent = (
            pd.to_datetime(seconds, unit="s", utc=True).round("us").tz_convert(zone)
            for seconds in (t, records[-1].t[-12:])
        )
        # Months differ in length, so follow a regular calendar where there is one.
        with warnings.catch_warnings(action="ignore"):  # about a change of the return type
            frequency = len(end_times) == 1 and len(recent) > 2 and pd.infer_freq(recent)
        if frequency:
            t = pd.date_range(recent[-1], periods=step_count + 1, freq=frequency)[1:]
    elif past.time_kind == times.TIMES_OF_DAY:
        t = [
            f"{s // 3600:02.0f}:{s // 60 % 60:02.0f}:{s % 60:09.6f}".removesuffix(".000000")
            for s in t.round(6)
        ]
    key, time = past.columns.id, past.columns.time or "t"
    labels = {key: np.repeat(np.array(list(end_times)), step_count)} if key else {}
    options = replace(past.options, time=time, outputs=(), date_format=None)
    return Table(pd.DataFrame(labels | {time: t}), options)


def _check_output_path(output: Path | None, *input_paths: Path | None) -> None:
    """Reject an unusable output path before the computation starts."""
    if output is None:
        return
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise SettingError(f"Cannot write {output}: it must be a file in an existing directory.")
    if output.is_file() and any(p and p.exists() and output.samefile(p) for p in input_paths):
        raise SettingError(f"{output} is also read by this command. Write to another file.")


def _write_table(result: pd.DataFrame, table: Table, output: Path | None) -> None:
    """Write the results beside the table's labels and times, in the format of the suffix."""
    roles = table.columns
    result.insert(0, roles.time or "t", roles.get_column(roles.time), allow_duplicates=True)
    if roles.date:
        result.insert(0, roles.date, roles.get_column(roles.date))
    if roles.id:
        result.insert(0, roles.id, roles.get_column(roles.id).map(_escape_formula))
    result = result.rename(columns=_escape_formula)
    if output is None:
        result.to_csv(sys.stdout, index=False, lineterminator="\n")
        return
    with open_atomically(output) as file:
        if output.suffix.lower() == ".parquet":
            result.to_parquet(file, index=False)
        elif output.suffix.lower() == ".xlsx":
            # Excel has no time zones.
            zoned = dict.fromkeys(result.select_dtypes("datetimetz"), str)
            result.astype(zoned).to_excel(file, index=False, engine="openpyxl")
        else:
            result.to_csv(file, index=False, lineterminator="\n")


def _escape_formula(label: Any) -> str:
    """Prefix a label that a spreadsheet would evaluate as a formula."""
    text = str(label)
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not text[1:].isdecimal()
    return f"'{text}" if is_formula else text
