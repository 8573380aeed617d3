"""Train one system by multiple shooting, on segments that lengthen in stages."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.engines import steps
from pyccnn.engines.problem import Problem
from pyccnn.optimize.optimizers import run_optimizer
from pyccnn.systems.base import Accuracy, Backend, System
from pyccnn.training.data import TrainingData
from pyccnn.training.initial_states import InitialStateEstimator, is_leading
from pyccnn.training.job import Job
from pyccnn.training.objective import SegmentObjective, predict_nodes
from pyccnn.training.segments import get_required_residual_count, get_subsample_size
from pyccnn.training.stages import RunOptions, StageResult
from pyccnn.training.trainer import Trainer, get_least_squares_optimizers
from pyccnn.training.validation import ValidationSplit


class Shooting:
    """One training run."""

    def __init__(
        self,
        system: System,
        data: TrainingData,
        job: Job,
        options: RunOptions,
        optimizers: Sequence[str] = (),
    ) -> None:
        self.system, self.data, self.job, self.options = system, data, job, options
        self.trainer = Trainer(
            job, optimizers or get_least_squares_optimizers(system.parameter_count)
        )
        self.horizon = (job.training.horizon or math.inf) / system.time_unit
        self.residual_visit_count = 0
        self._steps = steps.StepController(
            system.resolve_solver(job.solver), options.max_step_divisor
        )
        self._initial_states = InitialStateEstimator(len(data.grid.rows))
        self._validation_problem: Problem | None = None
        self._result: StageResult | None = None
        self._length = 0.0

    def get_best(self) -> StageResult | None:
        """Return the result so far, which may be from an unfinished stage."""
        p = self.trainer.best
        return self._result if p is None else self._build_result(p, self.trainer.best_loss)

    def run(self, p: Array, lengths: Sequence[float], grid: Grid | None = None) -> StageResult:
        """Train from `p`, on the observations of `grid` if it is given, and else on all.

        The user's `segments` replace `lengths`.
        """
        data, training, options = self.data, self.job.training, self.options
        pending, last_length = list(training.lengths or lengths), 0.0
        extra_count = thresholds.MAX_EXTRA_STAGE_COUNT * (
            options.may_lengthen and not training.lengths
        )
        self._prior = self.system.get_prior(p)
        if options.is_anchored:
            self._prior = self._prior._replace(mean=p)
        with ExitStack() as stack:
            if training.validation and grid is None:
                grid, validation = ValidationSplit(
                    data.grid, 1 - training.validation
                ).split_observations()
                self._validation_problem = stack.enter_context(self.open(validation, p, pending[0]))
            grid = self._add_equilibrium_nodes(grid or data.grid)
            self.problem = stack.enter_context(self.open(grid, p, pending[0]))
            self.problem.set_dense_output(True)
            while pending:
                may_insert = not training.lengths and 0 < last_length < pending[0] / 3
                if (
                    may_insert
                    and not self._compute_error(p, pending[0]) < thresholds.MAX_STAGE_START_ERROR
                ):
                    pending.insert(0, pending[0] / math.sqrt(thresholds.LONG_SEGMENT_RATIO))
                    continue
                self._length = last_length = pending.pop(0)
                result = self._run_stage(p, is_final=not pending)
                p = result.parameters
                if not options.is_anchored:  # The hidden units are in use, and can now decay.
                    self._prior = self._prior._replace(mean=0.0)
                if self._result is None or result.improves_on(self._result):
                    self._result = result
                self.trainer.best = None
                may_extend = extra_count and last_length < min(
                    data.statistics.duration, self.horizon
                )
                if may_extend and not pending and self._result is result and result.has_drift:
                    pending, extra_count = [4 * last_length], extra_count - 1
            assert self._result is not None
            if self._result is not result and options.uses_all_data:
                # The kept stage ran with the loose tolerance and subsample of an early one.
                self._length = self._result.accuracy.span
                result = self._run_stage(self._result.parameters, is_final=True)
                self._result = result if result.improves_on(self._result) else self._result
                self.trainer.best = None
            if (
                options.iteration_factor
                and not training.lengths
                and (mask := self.system.get_encoder_mask()) is not None
            ):
                self._result = replace(
                    self._result, parameters=self._refit_encoder(self._result, mask)
                )
        return self._result

    def open(self, grid: Grid, p: Array, length: float) -> Problem:
        """Open the system on segments of `grid`, which has the training data's nodes."""
        training, segments = self.job.training, self.data.build_segments(self.system, p, length)
        weights = training.get_residual_weights(grid.y.shape[1])
        backend = Backend(self.job.solver, self.job.engine)
        return self.system.open(
            backend,
            grid,
            segments,
            self._get_step(p),
            precision=training.precision,
            weights=weights,
        )

    def build_objective(self, problem: Problem, *, with_leading: bool = False) -> SegmentObjective:
        """The leading segments need an estimated start, so only training includes them."""
        subset = np.flatnonzero(with_leading | ~is_leading(problem.segments))
        objective = SegmentObjective(problem, self.job.rng, subset)
        objective.subsamples_hessian = self.job.training.subsample
        if with_leading:
            objective.prior_weights, objective.prior_mean, objective.projection = self._prior
            objective.scales = self.system.get_scales(problem.segments.contexts)
        return objective

    def predict(self, result: StageResult) -> Array:
        """Return the outputs at every node, from short segments that overlap by half."""
        grid, p, length = self.data.grid, result.parameters, self.data.short_length
        segments = self.data.build_segments(
            self.system, p, length, math.ceil(2 * grid.t[grid.last_nodes].sum() / length)
        )
        with self.open(self._add_equilibrium_nodes(grid), p, length) as problem:
            problem.dt = min(problem.dt, result.accuracy.step)
            self._initial_states.update(
                problem, segments, np.arange(len(segments)), p, result.segment_error**2
            )
            return predict_nodes(problem, p)

    def _add_equilibrium_nodes(self, grid: Grid) -> Grid:
        duration = min(self.data.short_length, self.horizon)
        return self._initial_states.add_equilibrium_nodes(grid, duration)

    def _get_step(self, p: Array) -> float:
        system, solver = self.system, self.system.resolve_solver(self.job.solver)
        step = steps.compute_first_step(
            solver,
            self.data.grid.compute_median_step(),
            system.time_unit,
            system.get_max_step(p, solver),
        )
        return step / self._steps.divisor

    def _set_segments(self, p: Array, length: float) -> None:
        segments = self.data.build_segments(self.system, p, length)
        self.problem.dt = self._get_step(p)
        self._initial_states.apply(self.problem, segments)
        if self._validation_problem:
            self._validation_problem.set_segments(segments)
            self._validation_problem.dt = self.problem.dt

    def _compute_error(self, p: Array, length: float) -> float:
        self._set_segments(p, length)
        return self.build_objective(self.problem).compute_error(p)

    def _run_stage(self, p: Array, *, is_final: bool) -> StageResult:
        """Optimise on segments of one length: on ever larger subsamples, if there are many."""
        options = self.options
        self._set_segments(p, self._length)
        objective = self.build_objective(self.problem, with_leading=True)
        count = len(objective.subset)
        targets = (get_required_residual_count(len(p), final=final) for final in (False, True))
        sizes = [
            *(get_subsample_size(objective.residual_count, count, target) for target in targets),
            count,
        ]
        sizes = (
            sorted(set(sizes[: 3 if is_final and options.uses_all_data else 1]))
            if objective.subsamples_hessian
            else [count]
        )
        for index, size in enumerate(sizes):
            select = partial(
                self._select_segments, objective, size / count, int(self.job.rng.integers(2**32))
            )
            is_refined = True
            while is_refined:
                select(p)
                p = self._minimize(
                    objective, p, select, index, options.tolerance * (1 if is_final else 3)
                )
                result = self._build_result(p, objective.compute_error(p))
                is_refined = math.isfinite(result.segment_error) and self._steps.refine(
                    self.problem,
                    p,
                    objective.subset,
                    result.accuracy.tolerance,
                    is_quiet=options.is_quiet,
                )
        if options.uses_all_data:
            dense_output = self.problem.dense_output
            self.problem.set_dense_output(False)
            error = math.sqrt(self._compute_error(p, self.horizon))
            self.problem.set_dense_output(dense_output)
            result = replace(
                result, free_run_error=error if error < thresholds.DIVERGENCE_LIMIT else math.inf
            )
        if not options.is_quiet:
            self.job.monitor.log(
                f"segments of {result.accuracy.span:.0f} samples: error "
                f"{result.segment_error:.3g}, and {result.free_run_error:.3g} in a free run "
                "(standardised RMS)"
            )
        return result

    def _select_segments(
        self, objective: SegmentObjective, fraction: float, seed: int, p: Array
    ) -> None:
        self._set_segments(p, self._length)
        objective.select(np.arange(len(self.problem.segments)))
        shuffled = np.random.default_rng(seed).permutation(objective.subset)
        objective.select(np.sort(shuffled[: round(fraction * len(shuffled))]))

    def _minimize(
        self,
        objective: SegmentObjective,
        p: Array,
        select: partial[None],
        pass_index: int,
        tolerance: float,
    ) -> Array:
        """Run the optimisers. Later passes, on larger subsamples, start near the minimum."""
        is_first, validation = self.get_best() is None, self._validation_problem

        def prepare_round(p: Array, is_converged: bool) -> bool:
            nonlocal is_first
            if self.system.has_learned_contexts:
                select(p)
            error = last_error = objective.compute_error(p)
            while is_first and math.isinf(error) and self._steps.divide(self.problem, 2):
                error = last_error = objective.compute_error(p)
            # Model error would be mistaken for a transient, so rest is tested at convergence.
            if (
                is_converged
                or not self._initial_states.is_at_rest
                or (is_first and self.options.is_warm_start)
            ):
                segments = self.data.build_segments(self.system, p, self._length)
                self._initial_states.update(self.problem, segments, objective.subset, p, error)
                error = objective.compute_error(p)
            is_first, objective.decay = False, self._choose_decay(objective, p, error)
            return error < (1 - thresholds.MIN_ROUND_GAIN) * last_error

        def get_round_fractions(name: str) -> Sequence[float]:
            if self.system.has_learned_contexts:
                return thresholds.LEARNED_WINDOW_ROUND_FRACTIONS
            if name == "lm" and pass_index < 2:
                return thresholds.LM_ROUND_FRACTIONS
            return (0.2, 0.8) if is_first else (1,)

        length = min(self._length, self.data.statistics.duration)
        label = f"{len(objective.subset)} segments of {length:.0f}"
        report_count = self.trainer.report_count
        p = self.trainer.minimize(
            objective,
            p,
            label + self.options.label,
            validation=self.build_objective(validation).compute_error if validation else None,
            prepare_round=prepare_round,
            get_round_fractions=get_round_fractions,
            iteration_factor=self.options.iteration_factor
            * thresholds.PASS_ITERATION_FRACTIONS[pass_index],
            has_fallback=self._result is not None,
            tolerance=tolerance,
        )
        self.residual_visit_count += (
            self.trainer.report_count - report_count
        ) * objective.residual_count
        return p

    def _choose_decay(self, objective: SegmentObjective, p: Array, error: float) -> float:
        """By default, a prior of unit variance against what the residuals show of the noise."""
        if (decay := self.job.training.weight_decay) is not None:
            return decay
        variance = min(error, thresholds.MAX_NOISE_VARIANCE)
        return self.options.decay_factor * variance / objective.count_independent_residuals(p)

    def _build_result(self, p: Array, squared_error: float) -> StageResult:
        error = math.sqrt(max(squared_error, 0))
        floor = thresholds.MIN_STEP_TOLERANCES[self.job.training.precision]
        tolerance = max(thresholds.STEP_ERROR_FRACTION * min(error, 1), floor)
        return StageResult(
            p,
            Accuracy(self.problem.dt, tolerance, min(self._length, self.data.statistics.duration)),
            error,
        )

    def _refit_encoder(self, result: StageResult, mask: NDArray[np.bool_]) -> Array:
        """Long segments give the encoder few starts, and may not score them. Give it many."""
        data, iterates = self.data, [result.parameters]
        p = iterates[0]
        count = thresholds.ENCODER_START_COUNTS[data.is_long] * (
            1 + self.system.describe_contexts(iterates[0])[0]
        )
        has_few = data.grid.t[data.grid.last_nodes].sum() < count / 2 * result.accuracy.span
        if (has_few or data.is_long) and self.trainer.schedule == [("lm", None)]:
            segments = data.build_segments(self.system, p, data.short_length, count)
            self._initial_states.update(
                self.problem, segments, np.arange(len(segments)), p, result.segment_error**2
            )
            objective = self.build_objective(self.problem, with_leading=True)
            objective.scales, objective.prior_weights = mask * np.asarray(objective.scales), 1.0
            objective.decay = self._choose_decay(objective, p, objective.compute_error(p))
            run_optimizer(
                "lm",
                objective,
                p,
                4,
                lambda q, _: iterates.append(q),
                tolerance=0,
                initial_damping=thresholds.NEAR_MINIMUM_DAMPING,
            )
        return iterates[-1]
