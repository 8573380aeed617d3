"""Read records from CSV, Excel and Parquet files."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

lazy import pandas as pd

from pyccnn._validation import check_choice, check_path
from pyccnn.data.io.delimited import parse_delimited
from pyccnn.data.io.header import has_data_rows
from pyccnn.data.io.options import TableOptions
from pyccnn.data.io.table import Table
from pyccnn.errors import DataError


def read_csv(path: str | os.PathLike[str], *arguments: Any, **options: Any) -> Any:
    """Read records from a text table. Column names match in any letter case.

        read_csv(path, time=None, outputs=None, inputs=None, hold=None, id=None, wide=False,
                 repeats=None, missing=None, gaps=None, max_gap=None, date_format=None, *,
                 encoding="utf-8", time_zone=None, missing_values=(), decimal=None, sheet=None)

    Args:
        path: A file or a pipe. The delimiter is a comma, semicolon, tab, bar or space.
        time: The time column: numbers, or dates, which become seconds since 1970. The default is
            "t", "time", a similar name such as "time_s" or "timestamp", or a column of dates.
        outputs: The default is "y" with any "y1" or "y_name", or else every other numeric
            column. An empty cell or status text, such as "Bad", is unobserved.
        inputs: The default is every column named like "u", "u1" or "u_name".
        hold: As in `Series`.
        id: A column of record labels.
        wide: Whether each output column is a separate record.
        repeats: How to merge rows with the same time: "mean", "first" or "last".
        missing: With "bridge", the hold interpolates an input across its empty cells.
        gaps: With "split", an outage ends one record and starts another.
        max_gap: The longest time without an input sample that is not an outage. The default is
            20 typical sample intervals.
        date_format: The `strptime` format of ambiguous dates or times.
        encoding: The text encoding, such as "cp1252" or "utf-16".
        time_zone: The IANA time zone of dates without a UTC offset. The default is UTC.
        missing_values: Numbers or strings that stand for an empty cell, such as -9999.
        decimal: The decimal mark, "." or ",", of ambiguous numbers such as 1.001.
        sheet: The name of the worksheet, if several hold data.

    Returns:
        A `Series`, or a list of them if `id`, `wide` or `gaps` is given.

    Raises:
        DataError: The file is unreadable, or a column or cell is invalid or ambiguous.
        SettingError: An argument is unknown or invalid.
    """
    return read_table(path, *arguments, **options)


def read_table(path: str | os.PathLike[str], *arguments: Any, **options: Any) -> Any:
    """Read records from an Excel workbook, a Parquet file or a text table.

    Args:
        path: The suffixes .xlsx, .xlsm and .parquet select the format. Any other file is text.
        arguments, options: Those of `read_csv`.

    Returns:
        A `Series`, or a list of them if `id`, `wide` or `gaps` is given.

    Raises:
        DataError: The file is unreadable, or a column or cell is invalid or ambiguous.
        SettingError: An argument is unknown or invalid.
    """
    table_options = TableOptions.from_arguments(*arguments, **options)
    with open_frame(path, table_options) as frame:
        return require_times(Table(frame, table_options)).to_series()


@contextmanager
def open_frame(
    path: str | os.PathLike[str], options: TableOptions, likely_time: str | None = None
) -> Iterator[pd.DataFrame]:
    """Yield the file's table, and prefix any DataError in the block with `path`.

    `likely_time` is a column name that identifies the header, if `options` names none.
    """
    check_path(path)
    try:
        yield _read_frame(Path(path), replace(options, time=options.time or likely_time))
    except DataError as error:
        raise DataError(f"{path}: {error}", table_option=error.table_option) from None


def require_times(table: Table) -> Table:
    """Return `table`, unless its only times are row numbers."""
    if table.columns.time is None and table.columns.has_row_numbers:
        raise DataError(
            f"None of the columns {table.columns.names} is a time column. Name it with time=.",
            table_option="time",
        )
    return table


def _read_frame(path: Path, options: TableOptions) -> pd.DataFrame:
    try:
        content = io.BytesIO(path.read_bytes())  # A pipe can be read only once.
    except OSError as error:
        raise DataError(f"{error.strerror}. Check the path.") from None
    if (suffix := path.suffix.lower()) not in (".parquet", ".xlsx", ".xlsm"):
        return parse_delimited(_decode_text(content, options.encoding), options)
    try:
        if suffix == ".parquet":
            return pd.read_parquet(content)
        sheets = pd.read_excel(
            content, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # The readers have no common exception class.
        raise DataError(f"The file is corrupt or not in {suffix} format ({error}).") from error
    if options.sheet is not None:
        check_choice("sheet", options.sheet, sheets)
        sheets = {options.sheet: sheets[options.sheet]}
    # A worksheet has the same titles, units and text cells as its CSV export.
    texts = {
        name: sheet.to_csv(header=False, index=False, lineterminator="\n")
        for name, sheet in sheets.items()
    }
    names = [name for name, text in texts.items() if has_data_rows(text)]
    if len(names) > 1:
        raise DataError(
            f"The sheets {names} all hold data. Name one with sheet=.", table_option="sheet"
        )
    return parse_delimited(texts[names[0]] if names else next(iter(texts.values()), ""), options)


def _decode_text(content: io.BytesIO, encoding: str) -> str:
    try:
        text = io.TextIOWrapper(content, encoding).read()
    except UnicodeError as error:
        reason = str(error)
    else:
        # A logger that loses power pads its file with NUL, and DOS ends a file with Ctrl-Z.
        if "\0" not in (text := text.rstrip("\0\x1a")):
            return text
        reason = "it contains NUL characters"
    raise DataError(
        f"The file is not {encoding} text ({reason}). Pass its encoding=, such as 'cp1252' or "
        "'utf-16'. Save a binary table as CSV, .xlsx or .parquet.",
        table_option="encoding",
    )
