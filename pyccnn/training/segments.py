"""Cut records into the segments of multiple shooting."""

import math

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.errors import DataError


def get_required_residual_count(parameter_count: int, *, final: bool) -> int:
    ratio, minimum = thresholds.FINAL_STAGE_RESIDUALS if final else thresholds.EARLY_STAGE_RESIDUALS
    return max(ratio * parameter_count, minimum)


def get_subsample_size(residual_count: int, segment_count: int, target_count: int) -> int:
    """Return how many segments, in full lanes, hold `target_count` residuals, if under half."""
    if target_count >= residual_count / 2 or segment_count <= 2 * thresholds.MIN_SEGMENT_COUNT:
        return segment_count
    size = math.ceil(target_count / residual_count * segment_count / 16) * 16
    return max(size, thresholds.MIN_SEGMENT_COUNT)


def cut_segments(
    grid: Grid, length: float, lead: float, burn_in: float, target_count: int | None = None
) -> tuple[Indices, Indices, Indices]:
    """Return the first, first scored and last nodes of segments that last `length`.

    A segment starts at an observation, after `lead` of measured past (or a quarter of a shorter
    record), and is scored after `burn_in` more. The segments are spaced to give `target_count` of
    them. By default they overlap if they would not fill the lanes.

    One leading segment for each record comes last. It scores the record's first samples, from a
    past that is not measured; see `initial_states`.
    """
    duration, tolerance = grid.t[grid.last_nodes].sum(), thresholds.BOUNDARY_TOLERANCE
    is_large = len(grid.t) >= thresholds.SMALL_GRID_NODE_COUNT
    overlap = thresholds.MIN_SEGMENT_COUNT / (1 + is_large) / max(duration / length, 1e-9)
    overlap = np.clip(np.floor(overlap), 1, thresholds.MAX_SEGMENT_OVERLAP)
    spacing = duration / target_count if target_count else length / overlap
    channels = (~np.isnan(grid.y)).sum(1)
    counts = np.add.reduceat(channels > 0, grid.first_nodes)
    if len(observed := np.flatnonzero((channels > 0) & (counts >= 2)[grid.record_indices])) == 0:
        raise DataError("No record has observations at two different times. Pass longer records.")
    # From here on, indices count the observed nodes of the records that have two or more.
    t, channels, counts = grid.t[observed], channels[observed], counts[counts >= 2]
    record, ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - 1
    begins = ends - counts + 1
    earliest = t[begins] + np.minimum(lead, (t[ends] - t[begins]) / 4)
    # The more outputs a node has, the less of the first state is interpolated.
    is_full = channels == np.maximum.reduceat(channels, begins)[record]
    is_sparse = np.add.reduceat(is_full, begins) < np.maximum(2, counts / 8)
    starts = np.flatnonzero(is_full | is_sparse[record])
    slots = np.floor((t[starts] - earliest[record[starts]] + tolerance) / min(spacing, 1e300))
    is_new = (np.diff(slots, prepend=0) != 0) | (np.diff(record[starts], prepend=-1) != 0)
    first = starts[is_new & (slots >= 0) & (starts < ends[record[starts]])]
    first = np.sort(np.append(first, np.delete(begins, record[first])))
    owner, keys = record[first], _to_sort_keys(record, t)
    start = t[first] + np.minimum(burn_in, (t[ends] - earliest) / 4)[owner]
    last = np.searchsorted(keys, _to_sort_keys(owner, start + length + tolerance), side="right") - 1
    last = np.maximum(last, first + 1)
    scored = np.searchsorted(keys, _to_sort_keys(owner, start - tolerance)).clip(first + 1, last)
    # On an uneven time base, a segment extends to where the next one is scored.
    is_final = np.diff(owner, append=-1) != 0
    if spacing <= length:
        last = np.maximum(last, np.where(is_final, ends[owner], np.roll(scored, -1) - 1))
    leading = [begins, begins, scored[np.roll(is_final, 1)] - 1]
    first, scored, last = observed[np.hstack([[first, scored, last], leading])]
    return first, scored, last


def _to_sort_keys(records: Indices, t: Array) -> Array:
    """NumPy sorts complex numbers lexicographically: by record, and then by time."""
    return np.column_stack([records, t]).view(complex)[:, 0]
