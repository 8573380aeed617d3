"""Parse delimited text: the rows below the header, without those that hold no data."""

import io
import itertools
import re
import warnings
from typing import Any

import numpy as np
lazy import pandas as pd

from pyccnn.data.io import cells
from pyccnn.data.io.columns import match_name
from pyccnn.data.io.header import Header, Row, find_header
from pyccnn.data.io.options import TableOptions
from pyccnn.errors import DataError

MAX_PREAMBLE_LINES = 1000
_SUMMARY_LABEL = r"(?i:total|sum|mean|average|avg|median|min|max|minimum|maximum|std|stdev|count):?"


def parse_delimited(text: str, options: TableOptions) -> pd.DataFrame:
    """Return the table in `text`, indexed by line number."""
    lines = text.removeprefix("\ufeff").split("\n", MAX_PREAMBLE_LINES)
    header = find_header(lines[:MAX_PREAMBLE_LINES], options.time)
    names = header.row.cells
    unit_rows = itertools.takewhile(lambda row: _is_unit_row(row, header), header.sample)
    skipped_count = [header.row, *unit_rows][-1].line_number
    body = "\n".join(lines[skipped_count:])
    if "#" in body:
        body = re.sub(r"(?m)^# .*", "", body)
    # Labels such as 007 and NA must stay as they are written.
    labels = [names.index(name) for name in match_name(options.id, names)] if options.id else []
    sample = [cell for row in header.sample for cell in row.cells]
    # The C parser would take the thousands separator in 1.001 for a decimal point.
    needs_text = options.decimal == "," or (
        header.delimiter != "," and not any(re.fullmatch(cells.DECIMAL_POINT, c) for c in sample)
    )
    empty_values: Any = {i: [""] if i in labels else cells.EMPTY_VALUES for i in range(len(names))}
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(
                # The empty lines make the parser's messages count lines as the file does.
                io.BytesIO(("\n" * skipped_count + body).encode()),
                sep=r"\s+" if header.delimiter == " " else header.delimiter,
                skiprows=skipped_count,
                names=range(len(names)),
                index_col=False,
                dtype=str if needs_text else dict.fromkeys(labels, str),
                keep_default_na=False,
                na_values=empty_values,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise DataError(
            f"The rows do not match the header on line {header.row.line_number}, which has "
            f"{len(names)} cells: {str(error).strip()}"
        ) from None
    frame.index = (frame.index + skipped_count + 1).rename("line")
    frame = frame.dropna(how="all")
    if header.time_index is not None:
        frame = _drop_annotation_rows(frame, header)
    for index, column in frame.items() if needs_text else ():
        if index not in labels and cells.match_cells(column, r"0|-?[1-9]\d{0,17}").all():
            frame[index] = column.astype("int64[pyarrow]").astype("int64")
    names = [
        name or (f"Unnamed: {index}" if frame[index].notna().any() else "")
        for index, name in enumerate(names)
    ]
    return frame.set_axis(names, axis=1)


def _is_unit_row(row: Row, header: Header) -> bool:
    """Return True for a row of labels, among which "1" is the unit of a dimensionless channel."""
    time_cell = "".join(row.cells[header.time_index or 0 :][:1])
    return row.value_count == row.cells.count("1") and not re.search(r"\d", time_cell)


def _drop_annotation_rows(frame: pd.DataFrame, header: Header) -> pd.DataFrame:
    """Drop repeated headers, messages and a footer of summary statistics."""
    if (time := frame[header.time_index]).dtype.kind != "O" and time.notna().all():
        return frame
    if time.dtype == "str" and time.between("0", ":").all():  # Every cell starts with a digit.
        return frame
    is_label = ~cells.match_cells(cells.to_text(time), rf"\W?[-+.,]?\d.*|{cells.DATE}.*|PT?\d.*")
    if is_label.all() or not is_label.any():
        return frame
    rows = frame[is_label].apply(cells.to_text)
    has_number = np.any([cells.match_cells(rows[i], cells.NUMBER) for i in rows], axis=0)
    is_summary = np.any([cells.match_cells(rows[i], _SUMMARY_LABEL) for i in rows], axis=0)
    is_footer = rows.index > frame.index[~is_label][-1]
    names = [name for name in header.row.cells if name]
    for line_number, *row in rows[~has_number].itertuples():
        found = [cell for cell in row if pd.notna(cell)]
        if found != names and len(found) > 1 and header.row.cells[header.time_index or 0] in found:
            raise DataError(
                f"Line {line_number} starts a second table, with the columns {found}. Save each "
                "table in its own file."
            )
    return frame.drop(rows.index[~has_number | (is_summary & is_footer)])
