"""Find a table's columns by name, and assign the roles of time, input and output."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import pandas as pd

from pyccnn._validation import suggest_choice
from pyccnn.data.io import cells
from pyccnn.data.io.cells import Column
from pyccnn.data.io.options import TableOptions, to_list
from pyccnn.errors import DataError

_UNIT = r"(?:[num]?s|sec|seconds|min|minutes|h|hr|hours|d|days|utc|local)"
# Names of a time column, in order of priority. "T" is more often a temperature, so it is last.
_TIME_NAMES = (
    "t",
    "(?i)time",
    rf"t[ _/]+{_UNIT}|(?i:time[ _/]*(?:in )?{_UNIT}|date[ _/-]?time|time[ _]?stamp)",
    rf"(?i)(?:elapsed(?:[ _]?time)?|(?:test|run|total|unix)[ _]?time|epoch)(?:[ _/]+{_UNIT})?",
    "(?i)date|datum|zeit|temps|secs?|seconds|millis|milliseconds|minutes|hours|days",
    "(?i)minute|hour|day|week|month|year",
    "T",
)
_LAST_RANK = len(_TIME_NAMES) - 1
_COUNTER_NAME = r"(?i)#|index|idx|no\.?|nr\.?|row|sample|scan|record|unnamed: \d+"


def strip_unit(name: str) -> str:
    """Remove a trailing unit in brackets, as in "flow (l/min)"."""
    return re.sub(r"\s*[(\[].*[)\]]$", "", name.strip())


def rank_time_name(name: str) -> int | None:
    """Return the priority of `name` as a time column, with 0 the highest, or None."""
    if re.fullmatch(rf"T\s*[(\[]{_UNIT}[)\]]", name):
        return 1
    if (base := strip_unit(name)) == "T" and base != name:
        return None
    ranks = (rank for rank, pattern in enumerate(_TIME_NAMES) if re.fullmatch(pattern, base))
    return next(ranks, None)


def match_name(name: str, known: Sequence[str]) -> list[str]:
    """Return the `known` names that equal `name`: exactly, in any case, or without their unit."""
    folded = name.strip().lower()
    return (
        [other for other in known if other == name]
        or [other for other in known if other.strip().lower() == folded]
        or [other for other in known if strip_unit(other).lower() == folded]
    )


class Columns:
    """The columns of a frame, and their roles.

    Attributes:
        time: The time column. None stands for the frame's index.
        date: A column of dates that completes the times of day in `time`.
        id, inputs, outputs: The record label and the channels, as requested or else as found.
    """

    def __init__(self, frame: pd.DataFrame, options: TableOptions) -> None:
        self.frame = frame
        self.names = [str(name) for name in frame.columns]
        self.index_names = [str(name) for name in frame.index.names if name not in (None, "line")]
        self.id = None if options.id is None else self.find_column(options.id)
        self.inputs = [self._label_channel(name) for name in to_list(options.inputs)]
        self.outputs = [self._label_channel(name) for name in to_list(options.outputs)]
        assigned = {self.id, *map(self.find_column, self.inputs + self.outputs)}
        free = [name for name in self.names + self.index_names if name not in assigned]
        self.time = self.find_column(options.time) if options.time else self._find_time(free)
        self.date = self._find_date(free, options.date_format)
        free = [n for n in free if n and n in self.names and n not in (self.time, self.date)]
        self._assign_default_channels(free, options)
        self.unused = [name for name in free if name not in self.inputs + self.outputs]
        if options.inputs is None and options.outputs is None:
            self._check_no_unused_channel()

    def find_column(self, name: str) -> str:
        """Return the name in the frame of the one column that matches `name`."""
        known = self.names + self.index_names
        if not (found := match_name(name, known)):
            suggestion = suggest_choice(name, filter(None, known))
            raise DataError(f"There is no column {name!r}. {suggestion}")
        if self.names.count(found[0]) > 1 or len(set(found)) > 1:
            raise DataError(f"{len(found)} columns are named {name!r}. Rename all but one.")
        return found[0]

    def get_column(self, name: str | None) -> Column:
        """Return a column or an index level by its exact name. None is the last index level."""
        if name in self.names:
            return self.frame.iloc[:, self.names.index(name)]
        levels = [str(level) for level in self.frame.index.names]
        level = -1 if name is None else levels.index(name)
        return self.frame.index.get_level_values(level).to_series(self.frame.index)

    @property
    def has_row_numbers(self) -> bool:
        """Whether the index is integers without a name, as pandas and files number their rows."""
        return self.frame.index.dtype.kind in "iu" and not self.index_names

    def _check_no_likely_time(self, free: list[str], *, has_fallback: bool) -> None:
        """Reject a column of an unknown name that increases like a time base.

        Even spacing is always suspect. Uneven spacing is suspect unless the table `has_fallback`,
        which is another use for the column or another time column.
        """
        for name in free:
            column = self.get_column(name)
            is_named = re.fullmatch(r"(?i)T|[uy](\d*|_.*)", name)
            if is_named or column.dtype.kind not in "fiu" or column.count() < 4:
                continue
            steps = np.diff(column.dropna())
            low, median, high = np.quantile(steps, [0.25, 0.5, 0.75])
            is_even = low > 0 and high - low <= 0.1 * median
            is_increasing = not has_fallback and (steps > 0).all()
            if (is_even or is_increasing) and (steps != 1).any():
                raise DataError(
                    f"Column {name!r} increases like a time column. Pass time={name!r}, or list "
                    "it in inputs= or outputs=.",
                    table_option="time",
                )

    def _label_channel(self, name: Any) -> str:
        """Return the channel's name: the column's, less the unit if `name` omits it."""
        found = self.find_column(str(name))
        return found if found.lower() == str(name).lower() else strip_unit(found)

    def _find_time(self, free: list[str]) -> str | None:
        ranks = {name: rank for name in free if (rank := rank_time_name(name)) is not None}
        best_rank = min(ranks.values(), default=_LAST_RANK)
        found = [name for name, rank in ranks.items() if rank == best_rank]
        if best_rank > 1:
            if self.frame.index.dtype.kind in "Mm":
                return None
            dated = [name for name in free if self.get_column(name).dtype.kind in "Mm"]
            if not dated and not self.has_row_numbers and self.frame.index.dtype.kind in "fiu":
                found = [name for name in found if name in ("T", *self.index_names)]
            elif dated or best_rank >= _LAST_RANK - 1:
                dates = dated or self._select_columns(free, f"{cells.DATE}.*")
                found = dates or self._select_columns(free, cells.TIME_OF_DAY) or found
        if found in ([], ["T"]) and self.has_row_numbers and len(self.names) > 1:
            has_outputs = bool(self.outputs or match_name("y", free))
            self._check_no_likely_time(free, has_fallback=bool(found) or not has_outputs)
        if len(found) > 1:
            raise DataError(
                f"Any of {found} could be the time column. Name one with time=.",
                table_option="time",
            )
        if found and best_rank > 1 and self._select_columns(found, f"{cells.DATE}(?: 00:00:00)?"):
            times_of_day = self._select_columns(free, cells.TIME_OF_DAY)
            if times_of_day and not self.get_column(found[0]).is_unique:
                return times_of_day[0]
        return found[0] if found else None

    def _select_columns(self, names: list[str], pattern: str) -> list[str]:
        return [name for name in names if cells.starts_with(self.get_column(name), pattern)]

    def _find_date(self, free: list[str], date_format: str | None) -> str | None:
        pattern = f"{cells.TIME_OF_DAY}.*" + (r"|[\d.]{1,8}" if "%H" in (date_format or "") else "")
        if not cells.starts_with(self.get_column(self.time), pattern):
            return None
        free = [name for name in free if name != self.time]
        found = match_name("date", free) or self._select_columns(free, f"{cells.DATE}.*")
        return found[0] if found else None

    def _assign_default_channels(self, free: list[str], options: TableOptions) -> None:
        def select_by_letter(letter: str) -> list[str]:
            pattern = letter if options.wide else rf"{letter}(\d*|_.+)"
            return [name for name in free if re.fullmatch(pattern, strip_unit(name), re.I)]

        if options.inputs is None:
            self.inputs = select_by_letter("u")
        if options.outputs is None:
            free = [name for name in free if name not in self.inputs]
            has_y = not options.wide and bool(match_name("y", free))
            self.outputs = select_by_letter("y") if has_y else list(filter(self._is_channel, free))

    def _is_channel(self, name: str) -> bool:
        """Return False for text labels, further timestamps and row counters."""
        column = self.get_column(name)
        if re.fullmatch(_COUNTER_NAME, name) and column.dtype.kind in "fiu":
            return not (column.diff().dropna() >= 1).all()
        return cells.is_numeric(column)

    def _check_no_unused_channel(self) -> None:
        """Reject a numeric column that varies within a record and has no role."""
        labels = np.asarray([0] * len(self.frame) if self.id is None else self.get_column(self.id))
        channels = [
            name
            for name in self.unused
            if self._is_channel(name)
            and rank_time_name(name) in (None, _LAST_RANK)
            and cells.to_text(self.get_column(name)).groupby(labels).nunique().max() > 1
        ]
        if channels:
            raise DataError(
                f"The numeric columns {channels} have no role. List them in inputs= or outputs=, "
                f"or pass outputs={self.outputs} to ignore them.",
                table_option="inputs",
            )
