"""Refine the encoder's estimate of a first state, by Laplace's method.

An encoder errs on unusual records, and gives no correlations. Fisher scoring from its estimate
finds the mode of the model's own posterior, and the curvature there. States are in standard
deviations from the prior's mean, so the prior's term is `|ε|²`.
"""

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.models.latent.problem import LatentProblem
from pyccnn.models.latent.requests import LatentSegment
from pyccnn.optimize.least_squares import minimize_least_squares


def condition(problem: LatentProblem, p: Array, pieces: list[LatentSegment], draws: Array) -> Array:
    """Return `draws`, shape (pieces, count, latent), mapped to each informed piece's posterior."""
    if len(chosen := np.flatnonzero([piece.use_posterior for piece in pieces])) == 0:
        return draws
    first, scored, last = np.array([pieces[index][:3] for index in chosen]).T
    step, size = thresholds.FINITE_DIFFERENCE_STEP, draws.shape[2]

    def expand_posterior(index: int, point: Array, outputs: Array) -> tuple[float, Array, Array]:
        """Return twice the negative log density, half its gradient, and the Fisher information."""
        y = problem.grid.y[scored[index] : last[index] + 1, : problem.structure.channel_count]
        halves = np.split(outputs[:, scored[index] - first[index] :], 2, axis=2)
        means, log_stds = (half[:, ~np.isnan(y)] for half in halves)
        with np.errstate(all="ignore"):
            r = (means - y[~np.isnan(y)]) * np.exp(-log_stds[0])
        if not (np.abs(r) < 1e50).all():
            return np.inf, np.zeros(size), np.eye(size)
        mean_jacobian, std_jacobian = (r[1:] - r[0]) / step, (log_stds[1:] - log_stds[0]) / step
        return (
            point @ point + r[0] @ r[0] + 2 * log_stds[0].sum(),
            point + mean_jacobian @ r[0] + std_jacobian @ (1 - r[0] ** 2),
            np.eye(size) + mean_jacobian @ mean_jacobian.T + 2 * std_jacobian @ std_jacobian.T,
        )

    def linearize(points: Array, active: Indices) -> tuple[Array, Array, Array]:
        trials = points[:, None] + step * np.eye(size + 1, size, -1)
        outputs = problem.simulate_draws(p, first[active], scored[active], last[active], trials)
        expansions = map(expand_posterior, active, points, outputs, strict=True)
        losses, gradients, hessians = map(np.array, zip(*expansions, strict=True))
        return losses, gradients, hessians

    modes, model = minimize_least_squares(
        linearize,
        problem.infer_draws(p, first, scored, last),
        thresholds.MAX_POSTERIOR_ITERATIONS,
        relative_tolerance=0,
        absolute_tolerance=thresholds.POSTERIOR_TOLERANCE**2,
        initial_damping=1e-12,  # The prior makes the Hessian positive definite.
    )
    values, vectors = np.linalg.eigh(model.hessian)
    draws, axes = draws.copy(), vectors / np.sqrt(values.clip(1))[:, None]
    draws[chosen] = modes[:, None] + draws[chosen] @ axes @ vectors.mT
    return draws
