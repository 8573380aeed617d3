"""Split training data into the part that is fitted and the part that validates."""

import numpy as np
from numpy.typing import NDArray

from pyccnn.data.arrays import Indices
from pyccnn.data.grid import Grid
from pyccnn.errors import DataError


class ValidationSplit:
    """The observed nodes between the fractions `start` and `stop` of them are validation data.

    The fractions refer to all records end to end, or with `per_record` to each one.
    """

    def __init__(
        self, grid: Grid, start: float, stop: float = 1, *, per_record: bool = False
    ) -> None:
        self._grid, self._fraction = grid, stop - start
        counts = np.append(0, np.cumsum(~np.isnan(grid.y).all(1)))
        before, after = counts[[0, -1]]
        if per_record:
            before, after = counts[[grid.first_nodes, grid.last_nodes + 1]][:, grid.record_indices]
        ranks, total = counts[1:] - before, after - before
        self._mask: NDArray[np.bool_] = (ranks > start * total) & (ranks <= stop * total)

    @staticmethod
    def from_last_records(grid: Grid, fraction: float) -> ValidationSplit:
        """Validate on `fraction` of the records, or of the observations if they are too few."""
        if not 0 < (count := round((1 - fraction) * len(grid.rows))) < len(grid.rows):
            return ValidationSplit(grid, 1 - fraction)
        is_observed = ~np.isnan(grid.y).all(1)
        training_count = is_observed[: grid.first_nodes[count]].sum()
        return ValidationSplit(grid, (training_count + 0.5) / is_observed.sum())

    def split_observations(self) -> tuple[Grid, Grid]:
        """Return the grid with only the training observations, and with only the others."""
        grid, mask = self._grid, self._mask[:, None]
        training, validation = np.where(mask, np.nan, grid.y), np.where(mask, grid.y, np.nan)
        training_count, validation_count = np.isfinite([training, validation]).sum((1, 2))
        self._check_counts(training_count, validation_count, "observation")
        return grid.with_outputs(training), grid.with_outputs(validation)

    def split_segments(self, scored: Indices, last: Indices) -> tuple[Indices, Indices]:
        """Return the segments that score only training nodes, and those that score only others."""
        counts = np.diff(np.append(0, np.cumsum(self._mask))[[scored, last + 1]], axis=0)[0]
        training, validation = np.flatnonzero(counts == 0), np.flatnonzero(counts > last - scored)
        self._check_counts(len(training), len(validation), "whole segment")
        return training, validation

    def _check_counts(self, training_count: int, validation_count: int, unit: str) -> None:
        if training_count == 0 or (validation_count == 0 and self._fraction):
            raise DataError(
                f"validation={self._fraction:.3g} leaves no {unit} for "
                f"{'validation' if training_count else 'training'}. Use another fraction, shorter "
                "segments, or Training(validation=0)."
            )
