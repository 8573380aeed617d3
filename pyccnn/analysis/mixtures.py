"""Quantiles of Gaussian mixtures."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
lazy from scipy.special import ndtr, ndtri
lazy from scipy.stats import qmc

from pyccnn.data.arrays import Array
from pyccnn.errors import SettingError


def validate_quantiles(quantiles: Sequence[float]) -> Array:
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        values = np.array(quantiles, dtype=float)
        if values.ndim == 1 and len(values) and ((values > 0) & (values < 1)).all():
            return values
    raise SettingError(
        f"quantiles must list levels between 0 and 1, such as [0.05, 0.95], not {quantiles!r}."
    )


def draw_sobol_normals(count: int, dimension_count: int) -> Array:
    """Return fixed standard normal points: `count / 2` Sobol points and their negatives."""
    half = ndtri(qmc.Sobol(dimension_count, seed=np.random.default_rng(0)).random(count // 2))
    half /= np.sqrt(np.mean(half**2, axis=0))
    return np.vstack([half, -half])


def compute_quantile(means: Array, stds: Array, level: float) -> Array:
    """Return a quantile of the equal-weight mixture along axis 0, by bracketed Newton steps."""
    shape = means.shape[1:]
    means, stds = means.reshape(len(means), -1), stds.reshape(len(means), -1)
    bounds = means + ndtri(level) * stds
    low, high = bounds.min(0), bounds.max(0)
    std = np.sqrt(means.var(0) + np.mean(stds**2, axis=0))
    x = np.clip(means.mean(0) + ndtri(level) * std, low, high)
    active = np.arange(len(x))
    for _ in range(60):
        current, scale = x[active], stds[:, active]
        z = (current - means[:, active]) / scale
        excess = ndtr(z).mean(0) - level
        density = np.mean(np.exp(-z * z / 2) / scale, axis=0) / math.sqrt(2 * math.pi)
        high[active[excess > 0]], low[active[excess < 0]] = current[excess > 0], current[excess < 0]
        newton = current - excess / np.maximum(density, 1e-200)
        inside = (low[active] <= newton) & (newton <= high[active])
        x[active] = np.where(inside, newton, (low[active] + high[active]) / 2)
        active = active[np.abs(x[active] - current) > 1e-6 * std[active]]
        if len(active) == 0:
            break
    return x.reshape(shape)
