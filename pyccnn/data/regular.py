"""Grids for discrete-time models: one node for each sample, evenly spaced."""

from collections.abc import Sequence

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import get_resolution
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.errors import DataError


def build_regular_grid(layout: Layout, records: Sequence[Series], model_name: str) -> Grid:
    """Return the records in the model's units, with the inputs at the sample times only."""
    for index, series in enumerate(records):
        steps = np.diff(series.t)
        tolerance = thresholds.EVEN_INTERVAL_TOLERANCE * layout.interval + get_resolution(series.t)
        is_uneven = np.abs(steps - layout.interval) > tolerance
        if is_uneven.any():
            row = int(np.argmax(is_uneven))
            raise DataError(
                f"{model_name} needs evenly spaced times, {layout.interval:.6g} apart, but "
                f"{f'series {index}' if len(records) > 1 else 'the series'} steps by "
                f"{steps[row]:.6g} after t = {series.t[row]:.10g}. Check the time unit, fill a "
                "gap with rows of NaN, or use a continuous model, such as pyccnn.CCNN()."
            )
    grid = layout.build_grid(records)
    nodes, counts = np.concatenate(grid.rows), [len(series) for series in records]
    t = np.concatenate([np.arange(float(count)) for count in counts])
    rows = np.split(np.arange(len(t)), np.cumsum(counts)[:-1])
    return Grid(t, grid.u[nodes, :, :1], grid.y[nodes], rows)
