"""The penalised mean squared error of a set of segments."""

import zlib
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.engines.problem import Problem
from pyccnn.optimize.objective import Objective
from pyccnn.training.segments import get_required_residual_count, get_subsample_size


class SegmentObjective(Objective):
    """`mean(residuals²) + penalty` over the segments `subset` of an open problem.

    The penalty is `decay * prior_weights * ((p - prior_mean) / scales)²` for small weights. For
    large ones it grows as a logarithm, so that it allows the sharp features that data require.

    Attributes:
        projection: A symmetric matrix that confines the parameters to a subspace, or None.
        subsamples_hessian: Whether a random draw of the segments may estimate the Hessian.
    """

    rng: np.random.Generator
    decay, subsamples_hessian = 0.0, False
    projection: Any = None
    prior_weights: Array | float = 1.0
    prior_mean: Array | float = 0.0

    def __init__(
        self, problem: Problem, rng: np.random.Generator, subset: Indices | None = None
    ) -> None:
        self.problem, self.rng = problem, rng
        self.select(np.arange(len(problem.segments)) if subset is None else subset)

    def select(self, subset: Indices) -> None:
        """Use those of the problem's current segments in `subset` that score an observation."""
        segments = self.problem.segments
        before = np.append(0, np.cumsum((~np.isnan(self.problem.grid.y)).sum(1)))
        self._counts = before[segments.last + 1] - before[segments.scored]
        self.subset = subset[self._counts[subset] > 0]
        self.residual_count = int(self._counts[self.subset].sum())

    def compute_error(self, p: Array) -> float:
        """Return the mean squared error, without the penalty."""
        loss = self.problem.compute_loss(self._project(p), self.subset)
        return loss / max(self.residual_count, 1)

    def compute_penalty(self, p: Array) -> float:
        terms = self.prior_weights * np.log1p(self._get_squared_sizes(p))
        return self.decay * thresholds.LARGE_WEIGHT**2 * float(terms.sum())

    def compute_loss(self, p: Array) -> float:
        return self.compute_error(p) + self.compute_penalty(p)

    def compute_gradient(self, p: Array, batch_size: int | None = None) -> tuple[float, Array]:
        subset = self.draw_batch(batch_size) if batch_size else self.subset
        value, gradient = self.problem.compute_loss_gradient(self._project(p), subset)
        count = self._counts[subset].sum()
        penalty_gradient = 2 * self._get_penalty_curvature(p) * (p - self.prior_mean)
        gradient = self._project(gradient) / count + penalty_gradient
        return value / count + self.compute_penalty(p), gradient

    def draw_batch(self, size: int) -> Indices:
        if size >= len(self.subset):
            return self.subset
        return self.rng.choice(self.subset, size, replace=False)

    def compute_normal_equations(self, p: Array) -> tuple[float, Array, Array]:
        """The gradient decides where the steps end and costs little, so it uses every segment."""
        subset, count = self.subset, self.residual_count
        required_count = get_required_residual_count(len(p), final=False)
        size = get_subsample_size(count, len(subset), required_count)
        if self.subsamples_hessian and size < len(subset):
            # The iterate is the seed, so that a resumed fit draws the same segments.
            rng = np.random.default_rng(zlib.crc32(p.tobytes()))
            subset = np.sort(rng.choice(subset, size, replace=False))
        value, gradient, hessian = self.problem.compute_normal_equations(self._project(p), subset)
        if subset is not self.subset:
            value, gradient = self.problem.compute_loss_gradient(self._project(p), self.subset)
            gradient /= 2
        curvature = self._get_penalty_curvature(p)
        hessian = self._project(self._project(hessian).T) / self._counts[subset].sum()
        hessian[np.diag_indices(len(p))] += curvature
        gradient = self._project(gradient) / count + curvature * (p - self.prior_mean)
        return value / count + self.compute_penalty(p), gradient, hessian

    def compute_residuals(self, p: Array) -> Array:
        """Return the errors at the segments' nodes: NaN where unscored, and inf on divergence."""
        segments, subset = self.problem.segments, self.subset
        nodes, lengths = segments.get_nodes(subset), segments.node_counts[subset]
        outputs = self.problem.simulate(self._project(p), subset).outputs
        residuals = np.where(np.isnan(outputs), np.inf, outputs) - self.problem.grid.y[nodes]
        residuals[nodes < np.repeat(segments.scored[subset], lengths)] = np.nan
        return residuals

    def count_independent_residuals(self, p: Array) -> float:
        """Return the effective sample size of the residuals, from their lag-one correlation."""
        is_covered = np.zeros(len(self.problem.grid.t), dtype=bool)
        is_covered[self.problem.segments.get_nodes(self.subset)] = True
        counts, total = (~np.isnan(self.problem.grid.y[is_covered])).sum(0), 0.0
        for r, count in zip(self.compute_residuals(p).T, counts, strict=True):
            r = r[np.isfinite(r)]
            if len(r) > 1 and 0 < (largest := np.abs(r).max()) < 1e100:
                correlation = compute_lag_correlation(r / largest)
                total += count * (1 - correlation) / (1 + correlation)
        return max(total, 1.0)

    def _get_squared_sizes(self, p: Array) -> Array:
        return self._get_precisions() * ((p - self.prior_mean) / thresholds.LARGE_WEIGHT) ** 2

    def _get_precisions(self) -> Array:
        return np.where(self.scales, self.scales, np.inf) ** -2.0

    def _get_penalty_curvature(self, p: Array) -> Array:
        """The penalty's gradient is twice this times `p - prior_mean`."""
        precisions = self.decay * self.prior_weights * self._get_precisions()
        return precisions / (1 + self._get_squared_sizes(p))

    def _project(self, values: Array) -> Array:
        return values if self.projection is None else self.projection @ values


def predict_nodes(problem: Problem, p: Array) -> Array:
    """Return each node's outputs from the earliest segment that scores it, or NaN if none does."""
    segments, y = problem.segments, np.full_like(problem.grid.y, np.nan)
    nodes, counts = segments.get_nodes(), segments.node_counts
    rows = np.argsort(-np.repeat(segments.first, counts), kind="stable")
    rows = rows[(nodes >= np.repeat(segments.scored, counts))[rows]]
    y[nodes[rows]] = problem.simulate(p).outputs[rows]
    return y


def compute_lag_correlation(residuals: Array) -> float:
    """Return the lag-one correlation, clipped to the range of an effective sample size."""
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-300)
    return float(np.clip(correlation, 0, thresholds.MAX_RESIDUAL_CORRELATION))
