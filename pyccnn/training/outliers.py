"""A robust loss: squared errors, except for gross outliers, which get zero weight.

A model is first fitted to every sample. Outliers are then identified from its residuals, and
training restarts without them until the set is stable. A peak that the model predicts has a
small residual, so it is kept whatever its shape.
"""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.series import Series
from pyccnn.training.history import OUTLIER_DTYPE

type Mask = NDArray[np.bool_]

MAD_TO_STD = 1.4826


class OutliersChangedError(Exception):
    """Training must restart on `OutlierFilter.records`."""


class OutlierFilter:
    """The training records, with NaN for the outputs that are currently classified as outliers."""

    def __init__(self, records: list[Series], *, enabled: bool) -> None:
        self.original_records = self.records = records
        self._remaining_refits = thresholds.MAX_OUTLIER_REFIT_COUNT if enabled else 0
        self._mask: Mask = np.zeros((0, 0), dtype=bool)

    @property
    def is_active(self) -> bool:
        return self._remaining_refits > 0 and all(r.y is not None for r in self.original_records)

    def update(self, predictions: Sequence[Array]) -> None:
        """Classify as outliers the samples that none of the `predictions` explains.

        Args:
            predictions: For each of several models, its outputs at all samples of all records,
                in the user's units.

        Raises:
            OutliersChangedError: If the classification changed.
        """
        y = np.concatenate([to_columns(r.y) for r in self.original_records if r.y is not None])
        masks = [list(map(find_outliers, y.T, each.T, strict=True)) for each in predictions]
        mask = np.all(masks, axis=0).T
        if np.array_equal(np.argwhere(mask), np.argwhere(self._mask)):
            return
        self._mask, self.records = mask, [copy.copy(record) for record in self.original_records]
        self._remaining_refits -= 1
        parts = np.split(np.where(mask, np.nan, y), self._get_offsets()[1:-1])
        for record, part in zip(self.records, parts, strict=True):
            record.y = part[:, 0] if record.y is not None and record.y.ndim == 1 else part
        raise OutliersChangedError

    def to_array(self) -> NDArray[np.void]:
        """The outliers, as `History.outliers` lists them."""
        offsets, (rows, outputs) = self._get_offsets(), np.nonzero(self._mask)
        records = np.searchsorted(offsets, rows, side="right") - 1
        t = np.concatenate([record.t for record in self.original_records])[rows]
        fields = records, rows - offsets[records], outputs, t
        return np.array(list(zip(*fields, strict=True)), OUTLIER_DTYPE)

    def _get_offsets(self) -> NDArray[np.int64]:
        return np.cumsum([0, *map(len, self.original_records)])


def find_outliers(y: Array, predicted: Array) -> Mask:
    """Return which samples of one output have a residual far beyond the global and local scale."""
    mask, radius = np.zeros(len(y), dtype=bool), thresholds.OUTLIER_NEIGHBOR_COUNT
    rows = np.flatnonzero(np.isfinite(y) & (np.abs(predicted) < 1e150))
    if len(rows) <= 2 * radius:
        return mask
    predicted, residuals = predicted[rows], y[rows] - predicted[rows]
    sizes = np.abs(residuals - np.median(residuals))
    # The median of a small sample is uncertain, so its threshold is higher.
    factor = thresholds.OUTLIER_THRESHOLD * MAD_TO_STD * (1 + 2 * radius / len(rows))
    threshold = factor * np.median(sizes)
    min_size = thresholds.MIN_OUTLIER_RESIDUAL * predicted.std()
    found = np.flatnonzero(sizes > max(threshold, min_size))
    # Model error is serially correlated, so it also raises the neighbours' residuals.
    found = found[sizes[found] > factor * np.median(_get_windows(sizes, radius)[found], 1)]
    if len(found):
        # Model error also grows with the predicted excursion, as at the peak after a pulse.
        excursions = np.ptp(_get_windows(predicted, 2), axis=1)
        relative_error = threshold / max(np.median(excursions), threshold, 1e-300)
        found = found[sizes[found] > relative_error * excursions[found]]
    if len(found):
        losses = (sizes / sizes.max()) ** 2
        min_loss = thresholds.MIN_OUTLIER_LOSS_FRACTION * losses.sum()
        mask[rows[found]] = losses[found].sum() > min_loss
    return mask


def _get_windows(values: Array, radius: int) -> Array:
    return sliding_window_view(np.pad(values, radius, "reflect"), 2 * radius + 1)
