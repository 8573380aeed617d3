"""Bounded Levenberg-Marquardt, for one problem or for a batch of independent ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices


class QuadraticModel(NamedTuple):
    """The loss after a step `s` is about `loss + 2 gradient·s + s·hessian·s`.

    For residuals `r` with Jacobian `J`, the fields are `rᵀr`, `Jᵀr` and `JᵀJ`.
    """

    loss: Array
    gradient: Array
    hessian: Array


def minimize_least_squares(
    linearize: Callable[[Array, Indices], tuple[Array, Array, Array]],
    start: Array,
    max_iterations: int,
    *,
    bounds: tuple[ArrayLike, ArrayLike] = (-np.inf, np.inf),
    relative_tolerance: float = 1e-5,
    absolute_tolerance: Array | float = 0.0,
    initial_damping: float = thresholds.INITIAL_DAMPING,
    compute_loss: Callable[[Array, Indices], Array] | None = None,
    callback: Callable[[Array, Array], None] | None = None,
) -> tuple[Array, QuadraticModel]:
    """Take damped Gauss-Newton steps, with Nielsen's update of the damping.

    Args:
        linearize: Maps points and their problems' indices to the fields of a `QuadraticModel`.
        start: Shape (problems, variables). The variables should have similar scales.
        max_iterations: The limit on each problem's accepted steps.
        relative_tolerance: A problem stops when its recent steps gain this fraction each.
        absolute_tolerance: It also stops when an undamped step would gain less than this.
        initial_damping: Relative to the Hessian's mean diagonal entry.
        compute_loss: Evaluates trial points, if that is cheaper than `linearize`.
        callback: Gets the accepted points and their losses.

    Returns:
        The solutions and their quadratic models. With `compute_loss`, only the losses are current.
    """
    x, active = start.copy(), np.arange(len(start))
    loss, gradient, hessian = model = QuadraticModel(*linearize(x, active))
    lower, upper = (np.broadcast_to(bound, x.shape) for bound in bounds)
    damping, growth = initial_damping * _get_mean_diagonal(hessian), np.full(len(x), 2.0)
    recent_losses = np.full((len(x), thresholds.STALL_ITERATION_COUNT), np.inf)
    step_counts = np.zeros(len(x), dtype=np.int64)
    while True:
        size = _get_mean_diagonal(hessian)
        is_valid = np.isfinite(loss + size) & (size > 0) & (damping / 1e8 < size)
        if len(active := active[is_valid[active] & (step_counts[active] < max_iterations)]) == 0:
            return x, model
        damping, point = np.maximum(damping, 1e-14 * size), x[active]
        # A variable stays at its bound while the gradient points out of the feasible region.
        is_free = np.where(gradient[active] > 0, point > lower[active], point < upper[active])
        g, h = gradient[active] * is_free, hessian[active] * is_free[:, None] * is_free[..., None]
        step = _solve_damped(h, g, damping[active])
        min_gain = (relative_tolerance / 100 * np.abs(loss) + absolute_tolerance)[active]
        if (is_done := -np.vecdot(g, step) <= min_gain).any():
            is_done &= -np.vecdot(g, _solve_damped(h, g, 1e-14 * size[active])) <= min_gain
        trial = np.clip(point + step, lower[active], upper[active])
        predicted = -np.vecdot(trial - point, 2 * g + np.matvec(h, trial - point))
        active, trial, predicted = active[~is_done], trial[~is_done], predicted[~is_done]
        if len(active) == 0:
            return x, model
        evaluated = (compute_loss(trial, active),) if compute_loss else linearize(trial, active)
        is_accepted = (gain := loss[active] - evaluated[0]) > 0
        accepted, rejected, gain = active[is_accepted], active[~is_accepted], gain[is_accepted]
        ratio = gain / np.maximum(predicted[is_accepted], gain)
        damping[accepted] *= np.maximum(1 / 5, 1 - (2 * ratio - 1) ** 3)
        damping[rejected] *= growth[rejected]
        growth[accepted], growth[rejected] = 2, 2 * growth[rejected]
        if len(accepted) == 0:
            continue
        x[accepted] = trial[is_accepted]
        for field, values in zip(model, evaluated, strict=False):
            field[accepted] = values[is_accepted]
        if callback:
            callback(x[accepted], loss[accepted])
        slots = accepted, step_counts[accepted] % thresholds.STALL_ITERATION_COUNT
        min_gain = thresholds.STALL_ITERATION_COUNT * relative_tolerance * np.abs(loss[accepted])
        is_stalled = recent_losses[slots] - loss[accepted] < min_gain
        recent_losses[slots] = loss[accepted]
        step_counts[accepted] += np.where(is_stalled, max_iterations, 1)
        if compute_loss and len(moved := accepted[step_counts[accepted] < max_iterations]):
            loss[moved], gradient[moved], hessian[moved] = linearize(x[moved], moved)


def _get_mean_diagonal(hessians: Array) -> Array:
    return np.einsum("sii->s", hessians) / hessians.shape[1]


def _solve_damped(hessians: Array, gradients: Array, damping: Array) -> Array:
    damped = hessians + damping[:, None, None] * np.eye(hessians.shape[1])
    return -np.linalg.solve(damped, gradients[..., None])[..., 0]
