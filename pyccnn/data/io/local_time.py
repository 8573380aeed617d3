"""Make one record's wall-clock times monotonic across midnight and daylight saving changes."""

import numpy as np
lazy import pandas as pd

from pyccnn._logging import warn_caller
from pyccnn.data import arrays
from pyccnn.data.arrays import Array
from pyccnn.data.io.cells import Column, check_cells, describe_row
from pyccnn.data.io.times import DAY, HOUR


def unwrap_times_of_day(t: Array, previous_time: float | None = None) -> Array:
    """Add a day at each midnight. `previous_time` is the end of a record that `t` continues."""
    if t.max() > DAY:
        return t
    steps = np.diff(t)
    # Times in the format mm:ss wrap after an hour.
    period = HOUR if t.max() < HOUR else DAY
    wraps = (steps < -period / 2) & (steps + period <= 2 * steps.max(initial=0))
    t = t + period * np.append(0, np.cumsum(wraps))
    return t if previous_time is None else t + DAY * max(round((previous_time - t[0]) / DAY), 0)


def convert_to_utc(t: Array, column: Column, time_zone: str) -> Array:
    """Convert local times to UTC. The order of the rows resolves a repeated hour."""
    local = pd.to_datetime(np.floor(t), unit="s")
    zoned = (local.tz_localize(time_zone, np.full(len(t), dst), "NaT") for dst in (True, False))
    first, second = np.sort([arrays.to_seconds(dates) + t % 1 for dates in zoned], axis=0)
    reason = f"does not exist in time_zone={time_zone!r}, because daylight saving time skips it."
    check_cells(column, np.isnan(first), reason, "time_zone")
    ambiguous = np.flatnonzero(first != second)
    for rows in np.split(ambiguous, np.flatnonzero(np.diff(t[ambiguous]) > DAY) + 1):
        if len(rows) == 0:
            break
        steps = np.diff(t[rows])
        if (steps <= 0).any():
            rows = rows[steps.argmin() + 1 :]
        else:  # Only one pass through the hour has samples. Choose the more even spacing.
            window = slice(max(rows[0] - 1, 0), rows[-1] + 2)
            if (np.diff(first[window]) ** 2).sum() <= (np.diff(second[window]) ** 2).sum():
                continue
        first[rows] = second[rows]
    return first


def check_no_clock_change(t: Array, column: Column) -> None:
    """Diagnose local times that jump by an hour on a night when daylight saving can change."""
    if len(steps := np.diff(t)) < 2:
        return
    jumps = steps - np.median(steps)
    for index in np.flatnonzero((np.abs(np.abs(jumps) - HOUR) <= 60) & (np.abs(steps) <= 2 * HOUR)):
        after = pd.Timestamp(t[index + 1], unit="s")
        is_sunday_night = after.day_name() == "Sunday" and after.hour <= 4
        is_spring = after.month == 3 or (9, 24) <= (after.month, after.day) <= (10, 7)
        # In hourly data the repeated hour is a duplicate time, which has other causes too.
        is_duplicate = steps[index] == 0 and is_sunday_night and after.month in (4, 10, 11)
        if is_duplicate or (steps[index] < 0 and after.hour <= 3):
            reason = (
                "repeats an hour, as at the end of daylight saving time. Pass time_zone=, such as "
                "'Europe/Berlin'."
            )
            check_cells(column, np.arange(len(t)) == index + 1, reason, "time_zone")
        if jumps[index] > 0 and is_sunday_night and is_spring and after.hour >= 2:
            warn_caller(
                f"The times skip an hour before {describe_row(column, index + 1)} ({after}), as at "
                "the start of daylight saving time. Pass time_zone=, such as 'Europe/Berlin', or "
                "'UTC' if the gap is real."
            )
