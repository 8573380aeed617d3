"""Classify table cells, and convert columns to numbers."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from pyccnn.data.arrays import Array
from pyccnn.errors import DataError

type Column = pd.Series[Any]
type Mask = NDArray[np.bool_]

# The public patterns must be valid for both `re` and Arrow's RE2.
NUMBER = r"[-+−]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?"
TIME_OF_DAY = r"-?\d+:\d\d(?::\d\d)?(?:[.,:]\d+)?(?:\s?[AaPp]\.?[Mm]\.?)?"
DATE = (
    r"(?:[A-Za-z]{3,9},? )?(?:\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?\w{0,2}[-/. ]*[A-Za-z]{3,9}"
    r"[-/., ]*\d{2,4}|[A-Za-z]{3,9}[-/. ]\d\d?\w{0,2}[-/, ]+\d{2,4}|\d{8}[T _]\d\d)"
)
# Numbers in which the mark cannot be a thousands separator.
DECIMAL_POINT, DECIMAL_COMMA = (
    rf"[-+]?(?:(?:0?|\d{{4,}}){mark}\d+|\d+{mark}(?:\d\d?|\d{{4,}}|\d+[eE][-+]?\d+))"
    for mark in (r"\.", ",")
)
EMPTY_VALUES = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None"]

_FLOAT = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d*)?"
_STATUS = r"(?i:\PN*|#DIV/0!|-?1\.#[a-z]+0*|(?:err|error|fault|alarm)\W*\d+)"
_BOOLEANS = {"false": 0.0, "true": 1.0, "off": 0.0, "on": 1.0}


def is_value(cell: str) -> bool:
    """Return True for a number, a date or a time of day, and False for a label."""
    return bool(re.fullmatch(f"{NUMBER}|(?:{DATE}|{TIME_OF_DAY}).*", cell))


def to_strings(column: Column) -> Column:
    """Return the stripped cells as Arrow strings."""
    try:
        text = column.astype("str")
    except UnicodeError:
        raise DataError(f"Column {column.name!r} holds binary data, not text.") from None
    return text.astype(pd.api.types.pandas_dtype("large_string[pyarrow]")).str.strip()


def to_text(column: Column) -> Column:
    """Return `to_strings(column)`, with null for every spelling of an empty cell."""
    text = to_strings(column)
    return text.mask(text.isin(EMPTY_VALUES))


def to_floats(text: Column, default: float = np.nan) -> Array:
    """Convert well-formed numbers, and give `default` for null cells."""
    return np.asarray(text.astype("float64[pyarrow]").to_numpy(dtype=float, na_value=default))


def match_cells(text: Column, pattern: str) -> Mask:
    """Return which cells match `pattern` in full."""
    return text.str.fullmatch(f"(?:{pattern})").to_numpy(dtype=bool, na_value=False)


def starts_with(column: Column, pattern: str) -> bool:
    """Return True if the first non-empty cell matches `pattern` in full."""
    return bool(match_cells(to_text(column.iloc[:100]).dropna().iloc[:1], pattern).any())


def is_numeric(column: Column) -> bool:
    """Return True if the column holds measurements, well-formed or not, rather than labels."""
    if column.dtype.kind != "O":
        return column.dtype.kind not in "Mm"
    text = to_text(column).dropna()
    has_numbers = match_cells(text, rf"\W{{0,2}}{NUMBER}\s?\D{{0,6}}").any()
    return bool(has_numbers or text.str.lower().isin(_BOOLEANS).all())


def describe_row(column: Column, index: Any) -> str:
    """Return "line 7" for a row of a file, or "row 7" with a frame's index label."""
    return f"{'line' if column.index.name == 'line' else 'row'} {column.index[int(index)]}"


def check_cells(column: Column, invalid: Mask, reason: str, option: str | None = None) -> None:
    """Raise a DataError that names the first `invalid` cell, and recommends `option`."""
    if invalid.any():
        index = int(invalid.argmax())
        raise DataError(
            f"{str(column.iloc[index])!r} on {describe_row(column, index)}, column "
            f"{column.name!r}, {reason}",
            table_option=option,
        )


def parse_numbers(
    column: Column,
    decimal: str | None = None,
    missing_values: Sequence[str | float] | None = None,
    *,
    has_decimal_commas: bool = False,
    allow_status: bool = False,
) -> Array:
    """Convert a column to floats, with NaN for empty cells and for `missing_values`.

    Args:
        decimal: The decimal mark, if the user named it.
        missing_values: None for a time column, which has none.
        has_decimal_commas: Whether any column of the table has an unambiguous decimal comma.
        allow_status: Whether status text, such as "Bad" or "#VALUE!", also becomes NaN.
    """
    markers = [str(value).strip() for value in missing_values or ()]
    option = None if missing_values is None else "missing_values"
    remedy = "Correct it, or " + (f"list it in {option}=." if option else "pass date_format=.")
    if column.dtype.kind in "fiub":
        values = column.to_numpy(dtype=float, na_value=np.nan)
    else:
        text = to_text(column)
        text = text.mask(text.isin(markers))
        if starts_with(text, r"\D+") and text.dropna().str.lower().isin(_BOOLEANS).all():
            return to_floats(text.str.lower().map(_BOOLEANS))
        text = _normalize_numbers(text, decimal, has_decimal_commas)
        is_number = match_cells(text, _FLOAT)
        invalid = text.notna().to_numpy() & ~is_number
        if allow_status and invalid.any() and is_number.any():
            # A lone O, I or l is a mistyped digit.
            invalid &= ~match_cells(text, _STATUS) | match_cells(text, "[oOIl]")
        check_cells(column, invalid, f"is not a number. {remedy}", option)
        values = to_floats(text.where(is_number))
    for marker in markers:
        with contextlib.suppress(ValueError):
            values = np.where(values == float(marker.replace(",", ".")), np.nan, values)
    check_cells(column, np.isinf(values), f"is not finite. {remedy}", option)
    return values


def _normalize_numbers(text: Column, decimal: str | None, has_decimal_commas: bool) -> Column:
    """Remove thousands separators, and make the decimal mark a point."""
    if match_cells(text, ".*[^-+.,0-9eE].*").any():
        text = text.str.replace("−", "-").str.replace(r'^(?:="|\')([^"]*)"?$', r"\1", regex=True)
        spaces = " \xa0\u202f'’"
        is_spaced = match_cells(text, _GROUPED.format(spaces, ".,"))
        text = text.mask(is_spaced, text.str.replace(f"[{spaces}]", "", regex=True))
    numbers = text.where(match_cells(text, NUMBER))
    decimal = decimal or _infer_decimal_mark(numbers, has_decimal_commas)
    separator = "," if decimal == "." else "."
    if (has_separator := _contains_mark(numbers, separator)).any():
        invalid = has_separator & ~match_cells(text, _GROUPED.format(separator, decimal))
        reason = f"is not a number with the decimal mark {decimal!r} of the other cells."
        check_cells(text, invalid, reason)
        text = text.mask(has_separator, text.str.replace(separator, ""))
    return text if decimal == "." else text.str.replace(",", ".")


def _contains_mark(text: Column, mark: str) -> Mask:
    return text.str.contains(mark, regex=False).to_numpy(dtype=bool, na_value=False)


def _infer_decimal_mark(numbers: Column, has_decimal_commas: bool) -> str:
    """Return the column's decimal mark. Raise a DataError if it may be a thousands separator."""
    commas, points = _contains_mark(numbers, ","), _contains_mark(numbers, ".")
    for decimal, separator, has_separator in (".", ",", commas), (",", ".", points):
        pattern = rf".*[{separator}]\d{{3}}[.,]\d+"
        if has_separator.any() and match_cells(numbers, pattern).any():
            return decimal
    three_decimals = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
    if commas.any():
        is_grouped = match_cells(numbers[commas], three_decimals).all()
        is_ambiguous = is_grouped and (points.any() or not has_decimal_commas)
        decimal, marked = "," if commas.sum() > points.sum() else ".", commas
    else:
        is_ambiguous, decimal, marked = False, ".", points
        if points.any() and match_cells(numbers[points], three_decimals).all():
            # 999 beside 1.001 suggests a separator, and 120 beside 120.125 does not.
            hundreds = match_cells(numbers, r"[-+]?\d{3}")
            is_ambiguous = has_decimal_commas or (
                hundreds.any() and match_cells(numbers[points], r"[-+]?\d\d?\..*").all()
            )
    reason = "may have a thousands separator. Pass decimal='.' or decimal=','."
    check_cells(numbers, marked & is_ambiguous, reason, "decimal")
    return decimal
