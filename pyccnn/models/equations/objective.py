"""The penalised loss of equations, and the automatic choice of its scales and penalties."""

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.engines.problem import Problem
from pyccnn.models.equations.assembly import Assembly
from pyccnn.optimize.objective import Objective
from pyccnn.symbolic.terms import Network, Spline, Unknown
from pyccnn.training.objective import SegmentObjective


class Penalty:
    """A quadratic form: `decay` on each parameter, and a matrix on each spline's weights."""

    def __init__(self, size: int) -> None:
        self.decay, self.blocks = np.zeros(size), list[tuple[slice, Array]]()

    def multiply(self, p: Array) -> Array:
        product = self.decay * p
        for indices, matrix in self.blocks:
            product[indices] += matrix @ p[indices]
        return product

    def add_to(self, hessian: Array) -> Array:
        total = hessian + np.diag(self.decay)
        for indices, matrix in self.blocks:
            total[indices, indices] += matrix
        return total


class EquationsObjective(Objective):
    """`loss(p) + pᵀ penalty p + proximal_weight |(p - start) / scales|²`, over `p[free]`."""

    def __init__(
        self, assembly: Assembly, problem: Problem, free: Indices, subset: Indices | None = None
    ) -> None:
        self.assembly, self.problem, self.free = assembly, problem, free
        self.penalty = Penalty(assembly.parameter_count)
        self.subset = np.arange(len(problem.segments)) if subset is None else subset
        self.residuals = SegmentObjective(problem, np.random.default_rng(0), self.subset)
        lower, upper = assembly.get_bounds()
        self.bounds, self._start, self._proximal = (lower, upper), np.zeros(1), np.zeros(1)
        values, slices = assembly.model.parameters, assembly.parameter_slices
        self.networks = [slices[name] for name in slices if isinstance(values[name], Network)]
        self.splines = [slices[name] for name in slices if isinstance(values[name], Spline)]

    def compute_penalty(self, p: Array) -> float:
        return float(p @ self.penalty.multiply(p) + np.sum(self._proximal * (p - self._start) ** 2))

    def compute_loss(self, p: Array) -> float:
        return self.problem.compute_loss(p, self.subset) + self.compute_penalty(p)

    def compute_gradient(self, p: Array, batch_size: int | None = None) -> tuple[float, Array]:
        value, gradient = self.problem.compute_loss_gradient(p, self.subset)
        return value + self.compute_penalty(p), gradient + 2 * self._get_half_penalty_gradient(p)

    def compute_normal_equations(self, p: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = self.problem.compute_normal_equations(p, self.subset)
        hessian = self.penalty.add_to(hessian)
        hessian[np.diag_indices(len(p))] += self._proximal
        gradient = gradient + self._get_half_penalty_gradient(p)
        return value + self.compute_penalty(p), gradient, hessian

    def compute_baseline_loss(self) -> float:
        """Return the loss of a model that predicts the mean."""
        y = self.problem.grid.y
        mean = np.nansum(y, axis=0) / np.maximum((~np.isnan(y)).sum(0), 1)
        return float(np.nansum(((y - mean) * self.problem.weights) ** 2))

    def update(
        self,
        p: Array,
        decay: float | None,
        proximal_weight: float,
        *,
        is_least_squares: bool,
        is_last: bool,
    ) -> None:
        """Choose the scales and the penalty at `p`. A `decay` of None follows the residuals."""
        values, linear = self.assembly.model.parameters.values(), None
        has_zero_guess = any(isinstance(value, Unknown) and value.value == 0 for value in values)
        has_free_states = self.free[-1] >= self.assembly.shared_count
        if is_least_squares and (self.splines or has_zero_guess or has_free_states):
            linear = self.problem.compute_normal_equations(p, self.subset)
        scales = self._choose_scales(p, None if linear is None else np.diag(linear[2]))
        self.scales = np.zeros(len(p))
        self.scales[self.free] = np.minimum(scales, self.bounds[1] - self.bounds[0])[self.free]
        self._start, self._proximal, self.penalty = p, proximal_weight / scales**2, Penalty(len(p))
        if decay is None and self.networks:
            # The weights are of unit size unless they show otherwise, and the residuals are noise.
            # Their correlation counts only at the end, or a poor fit could not improve.
            weights = np.concatenate([p[indices] for indices in self.networks])
            count: float = self.residuals.residual_count
            if is_last:
                count = self.residuals.count_independent_residuals(p)
            max_error = thresholds.MAX_NOISE_VARIANCE * self.compute_baseline_loss()
            error = min(self.problem.compute_loss(p, self.subset), max_error)
            decay = error / count / max(1.0, float(np.mean(weights**2)))
        for indices in self.networks:
            self.penalty.decay[indices] = decay
        if self.splines and linear is not None and np.isfinite(linear[2]).all():
            self._choose_smoothing(p, *linear)

    def _get_half_penalty_gradient(self, p: Array) -> Array:
        return self.penalty.multiply(p) + self._proximal * (p - self._start)

    def _choose_scales(self, p: Array, curvatures: Array | None) -> Array:
        """Return each value's size, or else the change that moves the outputs by their spread."""
        scales = np.where(p == 0, 1.0, np.abs(p))
        curvatures = np.zeros_like(p) if curvatures is None else np.nan_to_num(curvatures, posinf=0)
        for indices in self.splines:
            scales[indices] = np.abs(p[indices]).max() or 1.0
            curvatures[indices] = curvatures[indices].mean()
        for name, indices in self.assembly.parameter_slices.items():
            if isinstance(value := self.assembly.model.parameters[name], Unknown) and value.value:
                scales[indices] = max(abs(value.value), abs(p[indices.start]))
                curvatures[indices] = 0
        for indices in self.networks:
            scales[indices], curvatures[indices] = 1.0, 0
        if (is_known := curvatures > 0).any():
            scales[is_known] = np.sqrt((self.compute_baseline_loss() or 1.0) / curvatures[is_known])
        return scales

    def _choose_smoothing(self, p: Array, loss: float, gradient: Array, hessian: Array) -> None:
        """Penalise each spline's third differences, by MacKay's evidence iteration."""
        penalty, free, matrices = self.penalty, np.ix_(self.free, self.free), []
        for indices in self.splines:
            differences = np.diff(np.eye(indices.stop - indices.start), 3, axis=0)
            matrices.append(differences.T @ differences * np.diag(hessian)[indices].mean())
        strengths, inverse = np.full(len(matrices), 1e-2), np.zeros_like(hessian)
        for _ in range(thresholds.SMOOTHING_ITERATION_COUNT):
            blocks = zip(self.splines, strengths, matrices, strict=True)
            penalty.blocks = [(indices, strength * matrix) for indices, strength, matrix in blocks]
            inverse[free] = invert_hessian(penalty.add_to(hessian)[free])[0]
            step = -inverse @ (gradient + penalty.multiply(p))
            remaining = max(loss + float(step @ (2 * gradient + hessian @ step)), 1e-4 * loss)
            noise = remaining / max(self.residuals.residual_count - np.sum(inverse * hessian), 1)
            for k, (indices, block) in enumerate(penalty.blocks):
                determined_count = len(block) - 3 - np.sum(inverse[indices, indices] * block)
                roughness = (p + step)[indices] @ block @ (p + step)[indices]
                if roughness > 0:
                    strengths[k] *= max(determined_count, 1e-3) * noise / roughness
            strengths = strengths.clip(1e-10, 1e6)


def invert_hessian(hessian: Array) -> tuple[Array, NDArray[np.bool_]]:
    """Return the pseudo-inverse, in any units, and which parameters it leaves undetermined."""
    sizes = np.sqrt(np.diag(hessian))
    sizes = np.outer(*[np.where(sizes > 0, sizes, 1)] * 2)
    values, vectors = np.linalg.eigh(hessian / sizes)
    kept = values > 1e-12 * max(values[-1], 1)
    inverse = (vectors[:, kept] / values[kept]) @ vectors[:, kept].T / sizes
    return inverse, (vectors[:, ~kept] ** 2).sum(1) > 1e-6
