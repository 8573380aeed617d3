"""Convert user arguments to validated, time-major arrays."""

from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyccnn.errors import DataError

Array = NDArray[np.float64]
Indices = NDArray[np.int64]


def to_array(name: str, values: ArrayLike) -> Array:
    """Return a read-only copy, so that later changes to `values` cannot affect a record."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("pass the real and imaginary parts as two channels")
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        array = np.array(values, dtype=np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of real numbers: {error}.") from None
    array.flags.writeable = False
    return array


def to_seconds(values: Any) -> Any:
    """Convert dates to seconds since 1970, and durations to seconds. Return others unchanged."""
    if isinstance(values, datetime | timedelta) and hasattr(values, "asm8"):
        values = values.asm8  # A pandas scalar has nanoseconds, which `datetime` lacks.
    elif isinstance(values, datetime):
        return (values if values.tzinfo else values.replace(tzinfo=UTC)).timestamp()
    elif isinstance(values, date):
        values = np.datetime64(values)
    elif isinstance(values, timedelta):
        return values.total_seconds()
    kind = getattr(getattr(values, "dtype", None), "kind", None)
    if isinstance(values, list | tuple) or (kind == "O" and np.ndim(values)):
        time_types = date | timedelta | np.datetime64 | np.timedelta64
        is_time = isinstance(next(iter(values), None), time_types)
        return [to_seconds(value) for value in values] if is_time else values
    if kind not in ("M", "m"):
        return values
    dtype = values.dtype
    if not isinstance(dtype, np.dtype):  # It belongs to pandas, and may have a time zone.
        dtype = f"{kind}8[{getattr(dtype, 'unit', 'ns')}]"
    ticks = np.asarray(values, dtype=dtype)
    seconds = ticks.astype(f"{kind}8[s]")
    if np.datetime_data(ticks.dtype)[0] in ("Y", "M"):
        ticks = seconds
    # Whole seconds and their fraction are converted separately, so that only the sum is rounded.
    second = np.timedelta64(1, "s")
    return (seconds - np.zeros((), seconds.dtype)) / second + (ticks - seconds) / second


def to_times(name: str, values: ArrayLike) -> Array:
    """Return finite, strictly increasing times. Dates and durations become seconds."""
    t = to_array(name, to_seconds(values))
    if t.ndim != 1 or len(t) == 0:
        raise DataError(f"{name} must have shape (samples,) with at least one, not {t.shape}.")
    if not np.isfinite(t).all():
        row = np.argmin(np.isfinite(t))
        raise DataError(f"{name}[{row}] is {t[row]}. Times must be finite; drop that row.")
    steps = np.diff(t)
    if (steps <= 0).any():
        row = np.argmax(steps <= 0) + 1
        if steps[row - 1] == 0:
            raise DataError(
                f"{name}[{row}] repeats the time {t[row]}. Drop or average the repeated rows."
            )
        raise DataError(
            f"{name} is not sorted: {name}[{row}] = {t[row]} comes after {t[row - 1]}. Sort the "
            "rows by time, or pass separate records as a list of Series."
        )
    return t


def to_samples(name: str, values: ArrayLike, count: int, *, allow_nan: bool = False) -> Array:
    """Return `count` rows of finite values, or of NaN if `allow_nan`."""
    array = to_array(name, values)
    if array.ndim not in (1, 2) or len(array) != count or array.size == 0:
        transposed = array.ndim == 2 and array.shape[1] == count
        raise DataError(
            f"{name} has shape {array.shape}, but there are {count} times. It must be "
            f"({count},) or ({count}, channels)." + (f" Pass {name}.T." if transposed else "")
        )
    invalid = np.isinf(array) if allow_nan else ~np.isfinite(array)
    if invalid.any():
        index = tuple(np.argwhere(invalid)[0])
        remedy = (
            "Use NaN for an output that was not observed."
            if allow_nan
            else "Inputs must be finite. Pass the valid samples as "
            "Signal(t, values, hold), or split the record at the gap."
        )
        raise DataError(f"{name}[{', '.join(map(str, index))}] is {array[index]}. {remedy}")
    return array


def to_columns(array: Array) -> Array:
    """Return `array` with shape (samples, channels)."""
    return array[:, None] if array.ndim == 1 else array


def get_resolution(t: Array) -> float:
    """Return the difference below which two times of `t` are equal up to rounding."""
    return 4 * float(np.spacing(max(abs(t[0]), abs(t[-1]))))


def to_lags(tau: ArrayLike) -> Array:
    lags = np.atleast_1d(to_array("tau", tau))
    if lags.ndim != 1 or not np.isfinite(lags).all():
        raise DataError(f"tau must be finite and at most one-dimensional, not {tau!r:.80}.")
    return lags
