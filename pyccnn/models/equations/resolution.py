"""Check that the `order` of each delay and convolution resolves the past of its signal."""

from collections.abc import Callable

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.engines.problem import Segments, Solution
from pyccnn.errors import SettingError
from pyccnn.models.equations.assembly import Assembly


def check_orders(
    assembly: Assembly,
    segments: Segments,
    outputs: Array,
    solve: Callable[..., Solution],
    reltol: float,
) -> None:
    """Raise `SettingError` if lower orders change `outputs` by more than the tolerance.

    The change may reach the tolerance times an output's range, plus 3 times the effect of
    scaling the windows by the tolerance, which distinguishes chaos from a low order.

    Args:
        solve: Takes segments, the nodes at which to keep states, and the perturbation factors.
    """
    tolerance = max(thresholds.HISTORY_TOLERANCE, reltol)
    counts = segments.node_counts
    offsets = np.cumsum(counts) - counts

    def compute_peaks(values: Array) -> Array:
        return np.maximum.reduceat(values, offsets)

    def compute_change(other: Solution) -> Array:
        """Return the RMS difference, or a tenth of the largest one if that is more."""
        with np.errstate(all="ignore"):
            squares = ((other.outputs - outputs) / scales) ** 2
            means = np.add.reduceat(squares, offsets) / counts[:, None]
            change = np.sqrt(np.maximum(means, compute_peaks(squares) / 100))
        return np.nan_to_num(change, nan=np.inf)

    ranges = compute_peaks(outputs) + compute_peaks(-outputs)
    ranges = np.maximum(ranges, 0.01 * compute_peaks(np.abs(outputs)))
    scales = np.repeat(np.where(ranges > 0, ranges, np.inf), counts, axis=0)
    errors = compute_change(solve(segments, order_factor=thresholds.HISTORY_ORDER_FACTOR))
    if (errors <= tolerance).all():
        return
    stretched = solve(segments, segments.get_nodes(), window_factor=1 + tolerance)
    errors = np.where(errors > tolerance + 3 * compute_change(stretched), errors, 0).max(1)
    # If a history's last coefficients are at the solver's noise level, so is its effect.
    orders: dict[int, None] = {}
    for key, offset in assembly.memories.items():
        peaks = compute_peaks(np.abs(stretched.states[:, offset : offset + key[2]]))
        is_resolved = peaks[:, -2:].max(1) <= 100 * max(reltol, 1e-8) * peaks.max(1)
        if key in assembly.histories and errors[~is_resolved].any():
            orders[key[2]] = None
    if orders:
        raise SettingError(
            f"A delay or convolve with order={' or '.join(map(str, orders))} does not resolve its "
            f"signal: a quarter fewer coefficients change the solution by {errors.max():.2g} of "
            f"its range, and the tolerance is {tolerance:g}. Raise order, up to 128, or "
            "split the delay into a chain of shorter ones."
        )
