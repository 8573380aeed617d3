"""Choose fixed steps, so that a result is a property of the equation and not of the solver."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from pyccnn import thresholds
from pyccnn._logging import warn_caller
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.problem import Problem
from pyccnn.engines.solvers import Solver


def get_user_step(solver: Solver, time_unit: float) -> float | None:
    """Return the solver's `dt` or `dtmax` in units of `time_unit`, with a margin for rounding."""
    step = solver.dt or solver.options.get("dtmax")
    return step and step / time_unit * (1 + 1e-6)


def compute_first_step(solver: Solver, typical: float, time_unit: float, max_step: float) -> float:
    """Return the user's step, or else the `typical` interval, divided to below `max_step`."""
    slack = thresholds.STEP_SLACK
    divisor = max(1, math.ceil(typical / max_step / slack))
    return get_user_step(solver, time_unit) or slack * typical / divisor


def compute_record_steps(solver: Solver, grid: Grid, time_unit: float, max_step: float) -> Array:
    """Return each record's first step, which depends on no other record.

    It is the user's, or else `max_step`, halved while it still spans the record's typical interval.
    """
    if (step := get_user_step(solver, time_unit)) or math.isinf(max_step):
        return np.full(len(grid.rows), step or max_step)
    first = grid.first_nodes
    lengths = np.maximum(np.diff(grid.t, append=0), 0)
    slack = thresholds.STEP_SLACK
    durations, squares = np.add.reduceat(lengths, first), np.add.reduceat(lengths**2, first)
    ratios = np.divide(max_step * durations, squares, out=np.ones(len(first)), where=squares > 0)
    return slack * max_step / 2 ** np.floor(np.log2(np.maximum(slack * ratios, 1)))


def group_by_step(problem: Problem, dts: Array, subset: Indices) -> Iterator[Indices]:
    """Yield the members of `subset` that share a step in `dts`, with `problem.dt` set to it."""
    for dt in np.unique(dts[subset]):
        problem.dt = float(dt)
        yield subset[dts[subset] == dt]


def measure_step_errors(
    problem: Problem, p: Array, subset: Indices, outputs: Array, counts: Indices
) -> Array:
    """Solve `subset` at half the step, and return the RMS change in each run of `counts` rows."""
    problem.dt /= 2
    fine = problem.simulate(p, subset).outputs
    problem.dt *= 2
    return _compute_distances(outputs, fine, counts)


def refine_steps(
    problem: Problem,
    dts: Array,
    order: int,
    tolerance: float,
    estimate_errors: Callable[[Indices], Array],
) -> Array:
    """Return `dts`, each divided until its error is within `tolerance` or is not due to the step.

    `estimate_errors` gets the indices that share `problem.dt`. Its last call is at the final step.
    """
    dts, pending = dts.copy(), np.arange(len(dts))
    for attempt in range(thresholds.MAX_REFINEMENT_COUNT + 1):
        divisors = np.ones(len(dts))
        for group in group_by_step(problem, dts, pending):
            errors = estimate_errors(group)
            # One finer solve tells whether the equation diverges, or only the step.
            retry = np.where(errors < thresholds.DIVERGENCE_LIMIT, 0, 1 if attempt else 4)
            divisors[group] = np.where(retry, retry, _get_divisors(errors, tolerance, order))
        pending = np.flatnonzero(divisors > 1)
        if len(pending) == 0 or attempt == thresholds.MAX_REFINEMENT_COUNT:
            break
        dts /= divisors
    return dts


class StepController:
    """Refines the step during training. Otherwise a fit would learn the solver's error."""

    def __init__(
        self, solver: Solver, max_divisor: int = thresholds.MAX_TRAINING_STEP_DIVISOR
    ) -> None:
        self._solver, self._max_divisor, self.divisor = solver, max_divisor, 1

    def refine(
        self,
        problem: Problem,
        p: Array,
        subset: Indices,
        tolerance: float,
        *,
        is_quiet: bool = False,
    ) -> bool:
        """Return whether the solution of `subset` missed `tolerance`, so that the step changed."""
        if not (problem.dense_output or self._solver.has_automatic_step):
            return False
        subset = subset[:: 1 + len(subset) // thresholds.CHECKED_SEGMENT_COUNT]
        outputs = problem.simulate(p, subset).outputs
        counts = np.array([len(outputs)])
        if problem.dense_output:
            problem.set_dense_output(False)
            error = _compute_distances(outputs, problem.simulate(p, subset).outputs, counts)
            problem.set_dense_output(error.item() <= tolerance)
            return not problem.dense_output
        error = measure_step_errors(problem, p, subset, outputs, counts)
        if self.divide(problem, int(_get_divisors(error, tolerance, self._solver.order).item())):
            return True
        if error.item() > tolerance and not is_quiet:
            warn_caller(
                f"Even with {self.divisor} times finer steps, the fit depends on the step of "
                f"{self._solver.name}. Use a solver of higher order, or one for stiff systems."
            )
        return False

    def divide(self, problem: Problem, divisor: int) -> bool:
        """Divide the step by up to `divisor`, and return whether the limit allowed any."""
        max_divisor = self._max_divisor // self.divisor if self._solver.has_automatic_step else 1
        divisor = min(divisor, max_divisor)
        self.divisor, problem.dt = self.divisor * divisor, problem.dt / divisor
        return divisor > 1


def _compute_distances(coarse: Array, fine: Array, counts: Indices) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.add.reduceat(((coarse - fine) ** 2).mean(1), np.cumsum(counts) - counts)
    return np.where(np.isnan(sums), np.inf, np.sqrt(sums / counts))


def _get_divisors(errors: Array, tolerance: float, order: int) -> Array:
    required = np.ceil((1.2 * errors / tolerance) ** (1 / order))
    divisors = np.minimum(required, thresholds.MAX_STEP_DIVISOR)
    return np.select([errors <= tolerance, np.isinf(errors)], [1, 2], divisors)
