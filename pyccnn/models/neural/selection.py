"""Rank candidate structures by blocked cross-validation, with successive elimination."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.data.layout import Layout
from pyccnn.models.neural.model import NeuralModel
from pyccnn.models.neural.runs import Run, RunResult, Start
from pyccnn.training.data import TrainingData
from pyccnn.training.job import Job
from pyccnn.training.multistart import run_tasks
from pyccnn.training.objective import compute_lag_correlation
from pyccnn.training.stages import RunOptions, exceeds_predictability_horizon
from pyccnn.training.validation import ValidationSplit

FOLD_OPTIONS = RunOptions(
    0.35, 5e-3, uses_all_data=False, may_lengthen=False, max_step_divisor=4, is_quiet=True
)
# Indices into a `RunResult`'s lists.
SHORT, LONG = 0, 1


@dataclass(eq=False)
class Candidate:
    """A structure, and its results so far.

    Attributes:
        leakage: Parameters for each observation, of a start that has seen the validation data.
        build_linear_start: Draws new hidden layers in each call. Without it, starts are random.
        free_parameter_count: The degrees of freedom, if they are fewer than the parameters.
    """

    model: NeuralModel
    leakage: float = 0.0
    build_linear_start: Callable[[], Start] | None = None
    free_parameter_count: int | None = None
    score_multiplier: float = 1.0
    fold_results: list[RunResult] = field(default_factory=list)

    def build_start(self) -> Start:
        return self.build_linear_start() if self.build_linear_start else Start(self.model)

    def _compute_optimism(self, length: int) -> float:
        """Return Akaike's correction. Correlated residuals of an untrained start count as fewer."""
        ratio, folds = self.leakage, self.fold_results
        if folds[0].origin == "fixed":
            r = np.concatenate([*fold.validation_residuals[length] for fold in folds])
            correlation = compute_lag_correlation(r[np.abs(r) < thresholds.MAX_VALIDATION_ERROR])
            ratio *= (1 + correlation) / (1 - correlation)
        ratio = min(ratio, thresholds.MAX_LEAKAGE)
        return math.sqrt((1 + ratio) / (1 - ratio))

    def compute_output_errors(self, length: int) -> Array:
        """Return the RMS validation errors, shape (folds, outputs)."""
        return self._compute_optimism(length) * np.array(
            [[*map(_compute_rms, fold.validation_residuals[length])] for fold in self.fold_results]
        )

    def compute_error(self, length: int) -> float:
        """Return the geometric mean over folds, since a median of restarts tolerates a poor one."""
        return _compute_geometric_mean([*map(_compute_rms, self.compute_output_errors(length))])

    def compute_disagreement(self, length: int) -> float:
        """Estimate the error under a perturbed input, from the two folds that agree best."""
        responses = [fold.perturbed_input_responses[length] for fold in self.fold_results]
        with np.errstate(invalid="ignore", over="ignore"):
            distances = [
                _compute_rms(a - b) for i, a in enumerate(responses) for b in responses[:i]
            ]
        return min(distances, default=0.0) / math.sqrt(2)

    def compute_score(self, length: int) -> float:
        """Validation data from a closed loop favours a model that has learned the controller.

        Its folds disagree by more than that error once the input stops following the outputs.
        That is measured on short segments, since any model of an integrator drifts on long ones.
        The training error counts too, since no fold validates on the first quarter.
        """
        stages = [fold.stage for fold in self.fold_results]
        training_error = min(stage.segment_error for stage in stages) * (length == LONG)
        error = max(self.compute_error(length), self.compute_disagreement(SHORT), training_error)
        size = self.free_parameter_count or len(stages[0].parameters)
        return error * self.score_multiplier * size**thresholds.SIZE_PENALTY_EXPONENT


@dataclass
class ModelSelection:
    candidates: list[Candidate]

    @property
    def deciding_length(self) -> int:
        """Long segments decide, unless only the short ones can be predicted."""
        short, long = (
            min(c.compute_error(k) for c in self.candidates if c.fold_results)
            for k in (SHORT, LONG)
        )
        return (
            SHORT
            if short < thresholds.PREDICTIVE_ERROR and exceeds_predictability_horizon(long, short)
            else LONG
        )

    def rank_candidates(self, min_fold_count: int = 1) -> list[Candidate]:
        trained = [c for c in self.candidates if len(c.fold_results) >= min_fold_count]
        length = self.deciding_length if trained else LONG
        return sorted(trained, key=lambda candidate: candidate.compute_score(length))

    def is_worse_than_mean(self, candidate: Candidate, data: TrainingData) -> bool:
        """A model without inputs forecasts, and is useful even if only short horizons are good."""
        errors = []
        for validation_range, _ in thresholds.FOLDS[: len(candidate.fold_results)]:
            training, validation = ValidationSplit(
                data.grid, *validation_range
            ).split_observations()
            residuals = validation.y - np.ma.masked_invalid(training.y).mean(0).filled(0)
            errors.append(
                _compute_rms(np.array([_compute_rms(r[~np.isnan(r)]) for r in residuals.T]))
            )
        lengths = [self.deciding_length] if data.grid.u.shape[1] else [SHORT, LONG]
        return min(map(candidate.compute_error, lengths)) > _compute_geometric_mean(errors)

    def run(
        self,
        job: Job,
        layout: Layout,
        data: TrainingData,
        inspect: Callable[[list[RunResult]], None],
    ) -> list[Candidate]:
        """Return the remaining candidates, best first. `inspect` gets the first fold's results."""
        remaining = self.candidates
        for fold, (validation_range, margin) in enumerate(thresholds.FOLDS, 1):
            runs = [
                Run(
                    c.build_start(),
                    layout,
                    data,
                    replace(FOLD_OPTIONS, label=f", fold {fold} of {c.model}"),
                    data.lengths,
                    validation_range,
                )
                for c in remaining
            ]
            for candidate, result in zip(remaining, run_tasks(job, runs), strict=True):
                if isinstance(result, RunResult):
                    candidate.fold_results.append(result)
                is_late = job.monitor.spent_fraction > thresholds.SELECTION_TIME_FRACTION
                if is_late and self.rank_candidates():
                    break
            ranked = self.rank_candidates(fold)
            if fold == 1 and not ranked and isinstance(result, ArithmeticError):
                raise result
            if fold == 1:
                inspect([candidate.fold_results[0] for candidate in ranked])
            if is_late or not ranked or len(self.candidates) == 1:
                ranked = [c for c in self.rank_candidates() if c in remaining]
                return ranked[:1] if is_late else ranked
            limit = margin * ranked[0].compute_score(length := self.deciding_length)
            for c in ranked:
                if c.fold_results[0].origin == "fixed":
                    slack = thresholds.MAX_SCORES_OVER_LINEAR[fold - 1]
                    limit = min(limit, slack * c.compute_score(length))
            remaining = [c for c in ranked if c.compute_score(length) <= limit]
            if sum(c.fold_results[-1].work for c in remaining) > thresholds.RESTART_WORK:
                del remaining[thresholds.MAX_SURVIVOR_COUNTS[fold - 1] :]
            if fold == 1:
                # One fold cannot reveal a closed loop, where constrained models lose and are right.
                constrained = [c for c in ranked if c.model.affine or not c.model.width]
                remaining += [c for c in constrained[:2] if c not in remaining]
            elif len(remaining) == 1:
                break
        return remaining


def _compute_rms(values: Array) -> float:
    limit = thresholds.MAX_VALIDATION_ERROR
    return (
        float(np.sqrt(np.mean(np.nan_to_num(values, nan=limit).clip(-limit, limit) ** 2)))
        if values.size
        else 0.0
    )


def _compute_geometric_mean(errors: list[float]) -> float:
    return float(np.exp(np.mean(np.log(np.add(errors, 1e-12)))))
