"""Equilibria of a continuous system, and its linearisation there."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import null_space
lazy from scipy.optimize import least_squares

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.engines.problem import Problem
from pyccnn.errors import DataError
from pyccnn.systems.base import ContinuousSystem


class _Matrices(NamedTuple):
    A: Array
    B: Array
    C: Array
    D: Array


class StateSpace(_Matrices):
    """`x' = A x + B u` and `y = C x + D u`, for deviations from an operating point.

    Time, inputs and outputs are in the user's units. `control.ss(*model)` and
    `scipy.signal.StateSpace(*model)` take the four matrices.

    Attributes:
        state_names: The meaning of each entry of `x`.
        x, u, y: The operating point.
    """

    state_names: tuple[str, ...]
    x: Array
    u: Array
    y: Array

    @property
    def poles(self) -> np.ndarray:
        return np.linalg.eigvals(self.A)

    def response(self, omega: Array) -> np.ndarray:
        """Return the frequency response, shape (len(omega), outputs, inputs)."""
        shifted = 1j * np.ravel(omega)[:, None, None] * np.eye(len(self.A)) - self.A
        return self.C @ np.linalg.solve(shifted, self.B[None]) + self.D


def find_equilibrium(
    system: ContinuousSystem, problem: Problem, p: Array, y: Array, u: Array
) -> Array:
    """Return `[x; u]` after the signals have long been `y` and `u`. NaN levels are solved for.

    If both are given, the states that are outputs need not be stationary.
    """
    count, (guess, sizes) = len(system.state_names), system.guess_equilibrium(y, u)
    is_free = np.append(np.ones(count, dtype=bool), np.isnan(u))
    targets = np.append(np.zeros(count), y)
    is_balanced = np.isnan(y).any() or np.isnan(u).any()
    if not is_balanced:
        targets[system.output_states] = np.nan
    rows, rng = ~np.isnan(targets), np.random.default_rng(0)
    offsets = 2 * rng.standard_normal((thresholds.EQUILIBRIUM_RESTART_COUNT, len(guess))) * is_free
    offsets[1::2] = np.abs(offsets[1::2])

    def evaluate(offset: Array) -> tuple[Array, Array]:
        values, jacobian = problem.linearize(p, *np.split(guess + sizes * offset, [count]))
        return values, jacobian * sizes

    # Rows are normalised by their size at several points, so that no unit matters.
    probes = np.nan_to_num([evaluate(offset)[1] for offset in offsets[:2]], posinf=0, neginf=0)
    norms = np.linalg.norm(probes, axis=(0, 2))
    norms[norms == 0] = 1
    # Conserved linear combinations of the states keep their initial values.
    basis = null_space(np.hstack(list(probes / norms[:, None]))[:count].T, 1e-13).T
    invariants = basis / norms[:count] * sizes[:count]
    invariants /= np.linalg.norm(invariants, axis=1)[:, None]
    invariants = np.pad(invariants, ((0, 0), (0, len(u)))) * np.isnan(y).all()
    norms[count:] /= 1 if is_balanced else 1e3

    def compute_residuals(w: Array) -> Array:
        offset = embedding @ w
        return np.append(((evaluate(offset)[0] - targets) / norms)[rows], invariants @ offset)

    def compute_jacobian(w: Array) -> Array:
        jacobian = (evaluate(embedding @ w)[1] / norms[:, None])[rows]
        return np.vstack([jacobian, invariants])[:, is_free]

    embedding = np.eye(len(guess))[:, is_free]
    tolerances: dict[str, Any] = {"gtol": 1e-15, "xtol": 1e-14, "ftol": 1e-12}
    for start in [np.zeros(is_free.sum()), *offsets[:, is_free]]:
        if np.isfinite(compute_residuals(start)).all():
            found = least_squares(compute_residuals, start, compute_jacobian, **tolerances)
            terms = np.abs(np.asarray(found.jac)) @ (1 + np.abs(found.x))
            limits = thresholds.EQUILIBRIUM_TOLERANCE * np.minimum(terms, 1)
            if not is_balanced or (np.abs(found.fun) <= limits).all():
                return guess + sizes * (embedding @ found.x)
    raise DataError(
        "The model has no equilibrium there. Start it from both levels, with "
        "initial=fit.rest(y=..., u=...), or from measurements, with fit.state(past)."
    )


def linearize_system(
    system: ContinuousSystem, problem: Problem, p: Array, point: Array
) -> StateSpace:
    """Return the linearisation at `point = [x; u]`, which is in the model's units."""
    count = len(system.state_names)
    values, jacobian = problem.linearize(p, point[:count], point[count:])
    y_scales, u_scales = np.split(system.scales, [len(values) - count])
    jacobian *= np.append(np.full(count, 1 / system.time_unit), y_scales)[:, None]
    jacobian /= np.append(np.ones(count), u_scales)
    upper, lower = np.vsplit(jacobian, [count])
    result = StateSpace(*np.hsplit(upper, [count]), *np.hsplit(lower, [count]))
    levels = np.append(values[count:], point[count:]) * system.scales + system.offsets
    result.state_names, result.x = system.state_names, point[:count]
    result.y, result.u = np.split(levels, [len(y_scales)])
    return result
