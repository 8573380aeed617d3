"""Estimate the unknowns of equations from one starting point, as a task for `run_tasks`."""

import itertools
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.problem import Problem, Segments
from pyccnn.errors import DivergenceError
from pyccnn.models.equations.objective import EquationsObjective, Penalty, invert_hessian
from pyccnn.models.equations.system import EquationsSystem
from pyccnn.systems.simulation import simulate
from pyccnn.training.job import Job
from pyccnn.training.segments import get_required_residual_count
from pyccnn.training.trainer import Trainer


@dataclass(frozen=True)
class Estimate:
    """`loss` ranks estimates. `penalty` and the residuals' `weights` are the last round's."""

    loss: float
    parameters: Array
    penalty: Penalty
    weights: Array


@dataclass(frozen=True)
class EstimationTask:
    """Fits the entries `free` of `guess`.

    Attributes:
        weights: They make the loss a mean of standardised squares, plus the costs.
        is_warm_start: Whether `guess` is an earlier fit.
    """

    system: EquationsSystem
    grid: Grid
    validation_grid: Grid | None
    segments: Segments
    weights: Array
    free: Indices
    guess: Array
    is_warm_start: bool

    @property
    def is_least_squares(self) -> bool:
        return not self.system.costs and len(self.free) <= thresholds.MAX_LM_PARAMETER_COUNT

    def open(self, job: Job, weights: Array, grid: Grid | None = None) -> Problem:
        return self.system.open(job.backend, grid or self.grid, self.segments, weights=weights)

    def simulate(self, job: Job, p: Array) -> None:
        """Raise the error, if any, that a simulation of the segments diagnoses."""
        simulate(self.system, p, job.backend, self.grid, self.segments)

    def __call__(self, job: Job) -> Estimate:
        training = job.training
        with ExitStack() as stack:
            validation = None
            if self.validation_grid:
                validation = stack.enter_context(self.open(job, self.weights, self.validation_grid))
            problem = stack.enter_context(self.open(job, self.weights))
            search = _Search(self, job, problem, validation)
            job.monitor.get_partial_result = search.get_best
            is_default = training.optimizer is None and training.iterations is None
            best = search.run(is_automatic=is_default and not self.is_warm_start)
            has_fixed_weights = training.weights or not training.scale or self.system.costs
            if len(self.weights) == 1 or has_fixed_weights:
                return best
            # Maximum likelihood weights each output by its own noise.
            search.trainer.schedule = search.trainer.schedule[-1:]
            for _ in range(2):
                noise = compute_noise(search.problem, best.parameters)
                noise *= (self.weights / best.weights) ** 2
                noise = np.maximum(noise, thresholds.MIN_NOISE_RATIO * noise.max() + 1e-300)
                weights = self.weights * np.sqrt(noise.mean() / noise)
                search.problem = stack.enter_context(self.open(job, weights))
                search.finished = replace(best, loss=math.inf)
                best = search.descend(best.parameters) or best
            return best if validation else replace(best, loss=float(np.exp(np.log(noise).mean())))

    def compute_standard_errors(self, job: Job, estimate: Estimate) -> Array:
        """Use `A⁻¹ (Σ σ² JᵀJ) A⁻¹`, where `A` is the Hessian and each output has its own noise `σ`.

        The errors grow with the ratio of the residuals' count to their effective sample size.
        """
        p, penalty, free = estimate.parameters, estimate.penalty, np.ix_(self.free, self.free)
        with self.open(job, estimate.weights) as problem:
            residuals = EquationsObjective(self.system.assembly, problem, self.free).residuals
            noise, hessian = compute_noise(problem, p), problem.compute_normal_equations(p)[2]
            count = residuals.residual_count
            independent_count = residuals.count_independent_residuals(p)
        scatter, errors = noise[0] * hessian, np.full(len(p), np.nan)
        if not np.isfinite(hessian).all():
            return errors
        if len(noise) > 1:
            with self.open(job, estimate.weights * np.sqrt(noise)) as problem:
                scatter = problem.compute_normal_equations(p)[2]
        inverse, is_undetermined = invert_hessian(penalty.add_to(hessian)[free])
        scatter += noise.mean() * penalty.add_to(0 * hessian)
        if (freedom := count - np.sum(inverse * hessian[free])) > 0.5:
            variances = np.abs(((inverse @ scatter[free]) * inverse).sum(1))
            errors[self.free] = np.sqrt(count**2 / freedom / independent_count * variances)
        errors[self.free[is_undetermined]] = np.inf
        return errors


def compute_noise(problem: Problem, p: Array) -> Array:
    """Return each output's mean squared weighted residual."""
    residuals = problem.simulate(p).outputs - problem.grid.y[problem.segments.get_nodes()]
    return np.nanmean((problem.weights * residuals) ** 2, axis=0)


class _Search:
    def __init__(
        self, task: EstimationTask, job: Job, problem: Problem, validation: Problem | None
    ) -> None:
        self.task, self.job, self.problem, self.validation = task, job, problem, validation
        quasi_newton = "bfgs" if len(task.free) <= thresholds.MAX_LM_PARAMETER_COUNT else "lbfgs"
        first_order = ["adam"] * task.system.assembly.model.has_network + [quasi_newton]
        self.trainer = Trainer(job, ["lm"] if task.is_least_squares else first_order)
        self.residual_count = self._build_objective().residuals.residual_count
        self.finished = Estimate(math.inf, task.guess, Penalty(len(task.guess)), task.weights)

    def get_best(self) -> Estimate:
        p, loss = self.trainer.best, self.trainer.best_loss
        if p is None or self.finished.loss < loss:
            return self.finished
        return replace(self.finished, loss=loss, parameters=p)

    def run(self, *, is_automatic: bool) -> Estimate:
        """Fit whole segments. If the residuals are correlated, retry with a growing horizon.

        An oscillation that is out of phase has many local minima, but its first cycle has few.
        """
        task, guess = self.task, self.task.guess
        start = self._fit_subsample(guess) if is_automatic else guess
        damping = thresholds.INITIAL_DAMPING if start is guess else thresholds.NEAR_MINIMUM_DAMPING
        best = self.descend(start, damping)
        may_retry = is_automatic and not task.system.costs
        if may_retry and not (best and self._has_white_residuals(best.parameters)):
            best = self.descend(self._grow_horizon(guess))
        if best is None:
            try:
                task.simulate(self.job, guess)
            except DivergenceError as error:
                raise DivergenceError(
                    f"The equations have no finite solution from their starting values. {error}"
                ) from None
            raise DivergenceError("The equations have no finite loss from their starting values.")
        return best

    def descend(self, p: Array, damping: float = thresholds.INITIAL_DAMPING) -> Estimate | None:
        """Fit the whole segments from `p`, and return the best estimate so far."""
        objective = self._build_objective()
        if math.isfinite(self.problem.compute_loss(p)):
            p = self._minimize(objective, p, "all data", initial_damping=damping)
            loss = self.validation.compute_loss(p) if self.validation else self.trainer.best_loss
            if loss < self.finished.loss:
                self.finished = Estimate(loss, p, objective.penalty, self.problem.weights)
        self.trainer.best = None
        return self.finished if math.isfinite(self.finished.loss) else None

    def _build_objective(self, subset: Indices | None = None) -> EquationsObjective:
        return EquationsObjective(self.task.system.assembly, self.problem, self.task.free, subset)

    def _minimize(
        self,
        objective: EquationsObjective,
        p: Array,
        label: str,
        proximal_weight: float = 0.0,
        **options: Any,
    ) -> Array:
        """With a `proximal_weight`, what the data barely determine stays near `p`."""
        is_lm = self.trainer.schedule[-1][0] == "lm"
        has_terms = bool(objective.networks or objective.splines)
        fractions = thresholds.TERM_ROUND_FRACTIONS if has_terms and not proximal_weight else (1.0,)
        decay, countdown = self.job.training.weight_decay, itertools.count(1 - len(fractions))
        decay = decay if is_lm else decay or 0.0
        update = partial(objective.update, is_least_squares=self.task.is_least_squares)

        def prepare_round(p: Array, is_converged: bool) -> bool:
            if (index := next(countdown)) <= 0 or len(self.trainer.schedule) > 1:
                update(p, decay, proximal_weight, is_last=index >= 0)
            return False

        is_coarse = proximal_weight or objective.networks
        validation = None if proximal_weight else self.validation
        return self.trainer.minimize(
            objective,
            p,
            label,
            validation=validation.compute_loss if validation else None,
            prepare_round=prepare_round,
            history_scale=self.residual_count / max(objective.residuals.residual_count, 1),
            get_round_fractions=lambda name: fractions if name == "lm" else (1,),
            tolerance=thresholds.STAGE_TOLERANCE if is_coarse else thresholds.ESTIMATE_TOLERANCE,
            **options,
        )

    def _has_white_residuals(self, p: Array) -> bool:
        objective = self._build_objective()
        residuals, fraction = objective.residuals, thresholds.NEGLIGIBLE_LOSS_FRACTION
        if residuals.count_independent_residuals(p) > residuals.residual_count / 2:
            return True
        return self.problem.compute_loss(p) < fraction * objective.compute_baseline_loss()

    def _fit_subsample(self, guess: Array) -> Array:
        """Return the fit to a part of a large data set, if it beats `guess` on the whole."""
        whole, divisor, subset = self.problem.segments, thresholds.SUBSAMPLE_DIVISOR, None
        required_count = get_required_residual_count(len(self.task.free), final=False)
        is_large = self.residual_count > divisor * required_count
        if not (is_large and self.task.is_least_squares and self.job.training.subsample):
            return guess
        if len(whole) >= divisor * thresholds.MIN_SEGMENT_COUNT:
            subset = np.arange(0, len(whole), divisor)
        else:
            last = whole.scored + (whole.last - whole.scored) // divisor
            self.problem.set_segments(replace(whole, last=last))
        objective, p = self._build_objective(subset), guess
        count = objective.residuals.residual_count
        if count and 0 < (loss := objective.compute_loss(guess)) < math.inf:
            p = self._minimize(objective, guess, "a part of the data", loss / count)
        self.problem.set_segments(whole)
        return p if self.problem.compute_loss(p) < self.problem.compute_loss(guess) else guess

    def _grow_horizon(self, guess: Array) -> Array:
        """Fit ever longer beginnings of the segments."""
        whole, p, schedule = self.problem.segments, guess, self.trainer.schedule
        observed = np.flatnonzero(~np.isnan(self.problem.grid.y).all(1))
        first = np.searchsorted(observed, whole.first)
        length = thresholds.FIRST_HORIZON_SAMPLE_COUNT
        self.trainer.schedule = schedule[-1:]
        while 1.5 * length <= (np.searchsorted(observed, whole.last) - first).max():
            ends = observed[np.minimum(first + length, len(observed) - 1)]
            self.problem.set_segments(replace(whole, last=np.clip(ends, whole.scored, whole.last)))
            objective = self._build_objective()
            candidates = [(self.problem.compute_loss(start), start) for start in (p, guess)]
            loss, p = min(candidates, key=lambda pair: pair[0])
            if 0 < loss < math.inf:
                weight, label = loss / objective.residuals.residual_count, f"first {length} samples"
                p = self._minimize(
                    objective, p, label, weight, iteration_factor=0.1, is_provisional=True
                )
            length *= 2
        self.problem.set_segments(whole)
        self.trainer.schedule = schedule
        return p
