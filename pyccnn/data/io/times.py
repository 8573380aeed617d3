"""Convert a time column to numbers: dates to seconds since 1970, and times of day to seconds."""

import contextlib
import re
from functools import partial

import numpy as np
lazy import pandas as pd

from pyccnn.data import arrays
from pyccnn.data.arrays import Array
from pyccnn.data.io import cells
from pyccnn.data.io.cells import Column, check_cells
from pyccnn.data.io.options import TableOptions
from pyccnn.errors import DataError, SettingError

# The kinds of time base. Model files store these strings.
NUMBERS, ROW_NUMBERS, TIMES_OF_DAY = "numbers", "row numbers", "times of day"
LOCAL_DATES, ZONED_DATES = "dates", "dates with a zone"

HOUR, DAY = 3600, 86400

_TIMESTAMP = (
    r"^(?P<date>.*?)[T_, -]*(?:(?P<hour>\d+):(?P<minute>\d\d)(?::(?P<second>\d\d))?"
    r"(?:[.,:](?P<fraction>\d+))?\s?(?:(?P<meridiem>[AaPp])\.?[Mm]\.?)?\s?(?P<zone>[A-Z]{1,5})?"
    r"(?:(?P<offset_hour>[-+]\d\d?):?(?P<offset_minute>\d\d)?)?(?P<year> \d{4})?)?$"
)
_COMPACT = (
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
    r"(?:[T _-]?([01]\d|2[0-4])([0-5]\d)?([0-5]\d)?(\.\d+)?(Z?))?"
)
# Formats of a date after its separators are replaced by spaces.
_DATE_FORMATS = [
    "%Y %m %d",
    *(f"{order} {year}" for order in ("%d %m", "%m %d", "%d %b", "%b %d") for year in ("%Y", "%y")),
    *("%y %m %d", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y", "%Y%m%d"),
]
_INVALID_DATE = "is not a date or time like the others. Correct it, or pass date_format=."


def parse_times(
    column: Column, dates: Column | None, options: TableOptions, *, has_decimal_commas: bool
) -> tuple[Array, str]:
    """Return the times, and their kind. Local dates are counted as if they were in UTC.

    `dates` is a column that completes the times of day in `column`.
    """
    if column.dtype.kind == "m":
        return arrays.to_seconds(column), TIMES_OF_DAY
    if column.dtype.kind == "M":
        time_zone = getattr(column.iloc[0], "tzinfo", None)
        return arrays.to_seconds(column), LOCAL_DATES if time_zone is None else ZONED_DATES
    date_format = options.date_format
    if date_format is None and dates is None:
        if cells.starts_with(column, r"\d{4}-\d\d-\d\d([T ][\d:.]+)?"):
            with contextlib.suppress(ValueError):  # A fast path for the most common format.
                iso_dates = pd.to_datetime(column, format="ISO8601", cache=False)
                return arrays.to_seconds(iso_dates), LOCAL_DATES
        is_compact = cells.starts_with(column, _COMPACT)
        if is_compact and cells.match_cells(text := cells.to_text(column), _COMPACT).all():
            return _parse_timestamps(_expand_compact(text), None)
        if cells.starts_with(column, r"-?\d+ days?,? \+?\d+:.*|PT?\d.*"):
            durations = pd.to_timedelta(column.astype(object), errors="coerce")
            check_cells(column, durations.isna().to_numpy(), "is not a duration like the others.")
            return arrays.to_seconds(durations), TIMES_OF_DAY
        if not cells.starts_with(column, rf"{cells.DATE}.*|.*\d[-/:]\d.*|[A-Za-z]+ \d+"):
            t = cells.parse_numbers(column, options.decimal, has_decimal_commas=has_decimal_commas)
            check_cells(column, np.isnan(t), "is not a time.")
            _check_not_sexagesimal(column, t)
            return t, NUMBERS
    text = cells.to_text(column)
    if date_format and re.fullmatch(r"%H[^:%]?(%M[^:%]?(%S)?)?", date_format):  # without colons
        seconds = _apply_format(text.str.zfill(len(date_format)), date_format) % DAY
        clock = pd.to_datetime(seconds, unit="s").strftime("%H:%M:%S")
        text, date_format = cells.to_text(pd.Series(clock, text.index, name=text.name)), None
    if dates is not None:
        days = cells.to_text(dates).str.removesuffix(" 00:00:00")
        text = (days + " " + text).rename(str(column.name))
    return _parse_timestamps(text, date_format, options.time_zone)


def _expand_compact(text: Column) -> Column:
    """Rewrite YYYYMMDDhhmmss, and its prefixes, with separators."""
    text = text.str.replace(f"^{_COMPACT}$", r"\1-\2-\3 \4:\5:\6\7\8", regex=True)
    text = text.str.replace(" ::", "").str.replace("::", ":00")
    return text.str.replace(r":(Z?)$", r"\1", regex=True)


def _check_not_sexagesimal(column: Column, t: Array) -> None:
    """Reject integers such as 1058, 1059, 1100, which are evenly spaced only as clock readings."""
    if column.dtype.kind not in "iu" or t.max() >= 240000 or (t % 100 >= 60).any():
        return
    steps = np.diff(t // 10000 * HOUR + t // 100 % 100 * 60 + t % 100)
    steps = steps[steps > 0]
    rollover_count = np.count_nonzero(np.diff(t // 100))
    if rollover_count > 1 and len(steps) and np.ptp(steps) == 0 and np.ptp(np.diff(t)) > 0:
        reason = "may be a time of day without colons. Pass date_format='%H%M%S' or '%H%M'."
        check_cells(column, t >= 0, reason, "date_format")


def _parse_timestamps(
    text: Column, date_format: str | None, time_zone: str | None = None
) -> tuple[Array, str]:
    has_date = bool(date_format and re.search("%[dmbBYyjGV]", date_format))
    has_time = bool(date_format and re.search("%[HIMS]", date_format))
    if date_format and has_date == has_time:
        is_zoned = re.search("%[zZ]", date_format) or cells.starts_with(text, r".*:\d\d(Z|[-+].*)")
        return _apply_format(text, date_format), ZONED_DATES if is_zoned else LOCAL_DATES
    parts = text.str.extract(_TIMESTAMP).fillna("")
    dates = (parts["date"] + parts["year"]).rename(str(text.name))
    is_dated = bool((dates != "").any())
    seconds = _parse_time_of_day(text, parts, date_format if has_time else None, is_dated)
    if not is_dated:
        return np.where(cells.match_cells(text, "-.*"), -seconds, seconds), TIMES_OF_DAY
    if date_format and has_date:
        t = _apply_format(dates, date_format) + seconds
    else:
        t = _parse_dates(text, dates, seconds)
    has_offset = cells.match_cells(parts["zone"] + parts["offset_hour"], r"Z|UTC|GMT|.*\d")
    if not has_offset.all():
        reason = "has an ambiguous zone abbreviation. Pass time_zone=, such as 'Europe/Berlin'."
        is_abbreviated = cells.match_cells(parts["zone"], ".+") & ~has_offset
        check_cells(text, is_abbreviated & (time_zone is None), reason, "time_zone")
        if is_abbreviated.any() or not has_offset.any():
            return t, LOCAL_DATES
    check_cells(text, ~has_offset, "has no UTC offset, unlike other cells. Add it.")
    sign = np.where(cells.match_cells(parts["offset_hour"], "-.*"), -1, 1)
    hours, minutes = _parse_digits(parts["offset_hour"]), _parse_digits(parts["offset_minute"])
    return t - (HOUR * hours + 60 * sign * minutes), ZONED_DATES


def _parse_digits(digits: Column) -> Array:
    return cells.to_floats(digits.mask(digits == ""), 0)


def _apply_format(text: Column, date_format: str) -> Array:
    try:
        dates = pd.to_datetime(text, format=date_format, utc=True, errors="coerce")
    except (ValueError, re.PatternError) as error:
        raise SettingError(f"date_format={date_format!r} is invalid: {error}.") from None
    reason = f"does not match date_format={date_format!r}."
    check_cells(text, dates.isna().to_numpy(), reason, "date_format")
    return arrays.to_seconds(dates)


def _parse_time_of_day(
    text: Column, parts: pd.DataFrame, time_format: str | None, is_dated: bool
) -> Array:
    """Return the seconds since midnight, from the groups of `_TIMESTAMP`."""
    hour, minute, second = (_parse_digits(parts[name]) for name in ("hour", "minute", "second"))
    fraction = _parse_digits("0." + parts["fraction"])
    is_12_hour = cells.match_cells(parts["meridiem"], ".")
    check_cells(text, (minute > 59) | (second > 60), _INVALID_DATE, "date_format")
    if not (is_dated or is_12_hour.any() or cells.match_cells(parts["second"], ".+").any()):
        passes_midnight = hour.max() == 23 and (np.diff(hour) < -12).any()
        is_minutes = not re.search("%[HI]", time_format) if time_format else fraction.any()
        if is_minutes:
            return 60 * hour + minute + fraction
        if not (time_format or passes_midnight):
            reason = "may be hh:mm or mm:ss. Pass date_format='%H:%M' or '%M:%S'."
            check_cells(text, hour >= 0, reason, "date_format")
    invalid = (is_12_hour & (hour > 12)) | (is_dated & (hour > 24))
    check_cells(text, invalid, _INVALID_DATE, "date_format")
    hour = np.where(is_12_hour, hour % 12 + 12 * cells.match_cells(parts["meridiem"], "[Pp]"), hour)
    return HOUR * hour + 60 * minute + second + fraction


def _parse_dates(text: Column, dates: Column, seconds: Array) -> Array:
    """Return `dates` plus `seconds`, in the one format that fits every row."""
    codes, unique_dates = pd.factorize(dates)
    normalized = [_normalize_date(date) for date in unique_dates]
    parse = partial(pd.to_datetime, normalized, errors="coerce")
    candidates = {name: arrays.to_seconds(parse(format=name)) for name in _DATE_FORMATS}
    best = min(candidates.values(), key=lambda days: np.isnan(days).sum())
    check_cells(text, np.isnan(best)[codes], _INVALID_DATE, "date_format")
    valid = {name: days for name, days in candidates.items() if not np.isnan(days).any()}
    if "." in unique_dates[0][:3] and any(name.startswith("%d") for name in valid):
        valid = {name: days for name, days in valid.items() if name[1] != "m"}  # day-first locales
    if len(valid) > 1 and "%y %m %d" in valid and "-" not in unique_dates[0]:
        # A leading two-digit year is rare, so it counts only if it gives the shortest span.
        spans = {name: np.ptp(days) for name, days in valid.items()}
        if spans.pop("%y %m %d") >= min(spans.values()):
            del valid["%y %m %d"]
    results = [days[codes] + seconds for days in np.unique(list(valid.values()), axis=0)]
    if len(results) > 1:
        # Only the right order of day and month is continuous at midnight.
        longest_step = np.abs(np.diff(seconds))[np.diff(codes) == 0].max(initial=0)
        results = [t for t in results if np.abs(np.diff(t)).max(initial=1) <= 2 * longest_step]
    if len(results) != 1:
        raise DataError(
            f"{text.iloc[0]!r} on {cells.describe_row(text, 0)} is ambiguous in the order of day, "
            "month and year. Pass date_format=, such as '%d/%m/%Y'.",
            table_option="date_format",
        )
    return results[0]


def _normalize_date(date: str) -> str:
    """Return the fields separated by spaces, without weekday, ordinal suffix or long month name."""
    tokens = (word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[^\W\d_]+", date))
    ignored = re.compile("(?i)mon|tue|wed|thu|fri|sat|sun|st|nd|rd|th")
    return " ".join(token for token in tokens if not ignored.fullmatch(token))
