"""Validate arguments. Each check raises a `SettingError` that names the argument."""

import difflib
import math
import os
from collections.abc import Collection, Hashable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from pyccnn.errors import SettingError


def suggest_choice(name: object, options: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `options`, or else lists them."""
    folded = {option.lower(): option for option in options}
    if matches := difflib.get_close_matches(str(name).lower(), folded, n=1):
        return f"Did you mean {folded[matches[0]]!r}?"
    return f"Choose from {', '.join(folded.values())}."


def check_choice(parameter: str, name: object, options: Collection[str]) -> None:
    if not isinstance(name, str) or name not in options:
        raise SettingError(f"Unknown {parameter} {name!r}. {suggest_choice(name, options)}")


def check_count(parameter: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    """Require None or an integer from `minimum` to `maximum`."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (is_integer and minimum <= int(value) <= maximum):
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise SettingError(f"{parameter} must be an integer {bounds}, not {value!r}.")


def to_counts(parameter: str, values: object, maximum: int) -> tuple[int, ...]:
    """Return one or more positive integers as a tuple."""
    counts = np.array(values, dtype=object).ravel()
    for count in counts:
        check_count(f"Each of {parameter}", 0 if count is None else count, 1, maximum)
    return tuple(map(int, counts))


def check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise SettingError(f"path must be a str or a pathlib.Path of a file, not {path!r:.80}.")


def check_bool(parameter: str, value: object) -> None:
    """Require None, True or False. The string "false" would be truthy."""
    if not isinstance(value, Hashable) or value not in (None, True, False):
        raise SettingError(f"{parameter} must be True or False, not {value!r}.")


def check_positive(parameter: str, value: object, *, allow_zero: bool = False) -> None:
    """Require None or a finite positive number."""
    if value is None or (allow_zero and isinstance(value, Real) and float(value) == 0):
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        kind = "zero or a positive" if allow_zero else "a positive"
        raise SettingError(f"{parameter} must be {kind} number, not {value!r}.")
