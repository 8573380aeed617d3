"""Locate the header row of delimited text, and infer the delimiter."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from pyccnn.data.io.cells import is_value
from pyccnn.data.io.columns import match_name, rank_time_name
from pyccnn.errors import DataError

_SAMPLE_ROW_COUNT = 20


class Row(NamedTuple):
    """A non-empty row, the number of its last line, and how many of its cells are values."""

    cells: list[str]
    line_number: int
    value_count: int

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_data(self) -> bool:
        return len(self.cells) > 1 and 2 * self.value_count > self.width


class Header(NamedTuple):
    """A header row, with the index of its time column and the first rows below it."""

    row: Row
    time_index: int | None
    delimiter: str
    sample: list[Row]


def find_header(lines: list[str], time_name: str | None) -> Header:
    """Return the header under the delimiter that turns the largest share of cells into values."""

    def score_header(header: Header) -> tuple[bool, bool, float]:
        value_count = sum(row.value_count for row in header.sample if len(row.cells) > 1)
        cell_count = sum(row.width for row in header.sample)
        return value_count > 0, header.time_index is not None, value_count / max(cell_count, 1)

    marks = [mark for mark in ",;\t|" if any(mark in line for line in lines)]
    headers = [h for mark in marks if (h := _find_delimited_header(lines, mark, time_name))]
    if not any(score_header(header)[0] for header in headers):
        headers += filter(None, [_find_delimited_header(lines, " ", time_name)])
    if not headers:
        first_line = next((line.strip() for line in lines if line.strip()), None)
        raise DataError(
            "There is no header row with two or more column names, such as 't,u,y'. "
            + (f"The first line is {first_line[:200]!r}." if first_line else "The file is empty.")
        )
    return max(headers, key=score_header)


def has_data_rows(text: str) -> bool:
    """Return True if comma-separated `text` has several rows with two values, unlike notes."""
    rows = (row for row in _split_rows(text.split("\n"), ",") if row.value_count > 1)
    return len(list(itertools.islice(rows, 2))) == 2


def _find_delimited_header(
    lines: list[str], delimiter: str, time_name: str | None
) -> Header | None:
    """Prefer a row that names a time column, and otherwise take the labels above the data."""
    rows: list[Row] = []
    candidates: dict[int, tuple[float, int]] = {}  # row index -> rank and index of its time name
    for row in _split_rows(lines, delimiter):
        rows.append(row)
        ranks = [(_rank_name(name, time_name), index) for index, name in enumerate(row.cells)]
        if row.width > 1 and min(ranks)[0] < math.inf and not (candidates and row.is_data):
            candidates[len(rows) - 1] = min(ranks)
        if candidates and len(rows) > max(candidates) + 3 and all(r.is_data for r in rows[-3:]):
            break
    data_width = rows[-1].width if rows and rows[-1].is_data else 0

    def is_title(row: Row) -> bool:
        """A title, such as "Time,10:00", is narrower than the data or holds a value."""
        return len(row.cells) < data_width or row.value_count > 0

    preamble = itertools.takewhile(lambda row: not row.is_data, rows)
    labels = [i for i, row in enumerate(preamble) if len(row.cells) > 1 and not is_title(row)]
    best = min(candidates, key=lambda i: (is_title(rows[i]), candidates[i][0]), default=None)
    if best is not None and not (is_title(rows[best]) and labels and labels[-1] > best):
        row, time_index = rows[best], candidates[best][1]
    elif labels:  # Of equally wide rows, the first has the names and the others the units.
        row, time_index = max((rows[i] for i in labels), key=lambda row: row.width), None
    else:
        return None
    below = (r for r in _split_rows(lines, delimiter) if r.line_number > row.line_number)
    return Header(row, time_index, delimiter, list(itertools.islice(below, _SAMPLE_ROW_COUNT)))


def _rank_name(name: str, time_name: str | None) -> float:
    if time_name and match_name(time_name, [name]):
        return -1
    return math.inf if (rank := rank_time_name(name)) is None else rank


def _split_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    """Yield the non-empty rows, without the marks that comment a line out."""
    uncommented = (re.sub(r"^(#+|%|//) *(?=[A-Za-z\"])", "", line) for line in lines)
    if delimiter == " ":
        uncommented = (" ".join(line.split()) for line in uncommented)
    terminated = (line + "\n" for line in uncommented)
    reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(row := [" ".join(cell.split()) for cell in row]):
                yield Row(row, reader.line_num, sum(map(is_value, row)))
    except csv.Error:
        return  # A cell exceeds the size limit, so this is not the delimiter.
