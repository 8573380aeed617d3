"""Fit a neural model: select its structure, and then train an ensemble."""

from dataclasses import replace

import numpy as np

from pyccnn import thresholds
from pyccnn._logging import warn_caller
from pyccnn.data.arrays import Array
from pyccnn.data.statistics import DataStatistics
from pyccnn.models.neural.candidates import build_candidates
from pyccnn.models.neural.fit import NeuralFit
from pyccnn.models.neural.model import NeuralModel
from pyccnn.models.neural.runs import Run, RunResult, Start
from pyccnn.models.neural.selection import LONG, Candidate, ModelSelection
from pyccnn.models.neural.system import NeuralSystem
from pyccnn.results import ensemble
from pyccnn.training.data import TrainingData
from pyccnn.training.history import History
from pyccnn.training.job import Job
from pyccnn.training.multistart import run_tasks
from pyccnn.training.shooting import Shooting
from pyccnn.training.stages import RunOptions, warn_if_diverging

THOROUGH_OPTIONS = RunOptions(1.5, is_quiet=True)
RESTART_OPTIONS = RunOptions(0.4, 3e-3, max_step_divisor=8, is_quiet=True)
FINE_TUNING_OPTIONS = RunOptions(0.05, 1e-2, is_quiet=True)


def train(model: NeuralModel, job: Job) -> NeuralFit:
    training = _EnsembleTraining(model, job)
    members, history = job.run(training.run, training.get_members)
    warn_if_diverging(history, diverges=not training.has_bounded_error(members[0]))
    if training.is_mean_only:
        warn_caller(
            "No candidate predicts validation data better than the mean does, so this model only "
            "settles to the mean. Use a longer record, validate over shorter runs with "
            "Training(horizon=...), or set the model's width and hidden to skip model selection."
        )
    if len(members) > 2 and history.stopped == "finished":
        members.insert(
            0,
            members.pop(ensemble.find_central_member(np.array([*map(training.predict, members)]))),
        )
    errors = training.validation_errors
    training_error = np.median([m.stage.segment_error for m in members])
    if errors is None and (len(members) > 1 or (job.training.restarts or 1) > 1):
        errors = np.full(training.layout.output_count, training_error)
    elif errors is not None and job.start:
        errors = np.maximum(errors, training_error)  # The new data may be noisier than the old.
    fields = job.get_fit_fields(training.layout, History.create_empty())
    first, *others = (
        NeuralFit(model=m.model, parameters=m.stage.parameters, accuracy=m.stage.accuracy, **fields)
        for m in members
    )
    return replace(first, history=history, other_members=tuple(others), validation_errors=errors)


class _EnsembleTraining:
    def __init__(self, model: NeuralModel, job: Job) -> None:
        self.model, self.job, self.layout = model, job, job.build_layout()
        grid = self.layout.build_grid(job.records)
        self.data = TrainingData(grid, DataStatistics.from_grid(grid), job.engine)
        self.selection, self.members = ModelSelection([]), list[RunResult]()
        self.validation_errors: Array | None = job.start and job.start.validation_errors
        self.is_predictable, self.is_mean_only = True, False

    def run(self) -> None:
        job, model, data = self.job, self.model, self.data
        has_open_sizes = (model.width is None or model.hidden is None) and model.network is None
        if (
            has_open_sizes
            and job.training.search
            and data.statistics.observation_count >= thresholds.MIN_SELECTION_OBSERVATION_COUNT
        ):
            job.log_choices(model, self.layout)
            self._select_and_train()
        else:
            model = model.resolve_defaults(self.layout, data.statistics)
            restarts = job.training.restarts or 1
            job.log_choices(model, self.layout)
            members = job.start.members if job.start else []
            starts = [Start(m.model, m.parameters, is_trained=True) for m in members]
            self._train_members(
                starts + [Start(model)] * (restarts - len(starts)),
                data,
                RunOptions(is_quiet=restarts > 1),
            )
            self._retry_with_weight_decay(model)
        self._check_outliers(self.members)

    def get_members(self) -> list[RunResult] | None:
        """Return the members of the fit so far."""
        errors = [
            m.stage.free_run_error if self.is_predictable else m.stage.segment_error
            for m in self.members
        ]
        members = ensemble.select_members(self.members, errors)
        if members := [member for member in members if self.has_bounded_error(member)] or members:
            return members
        ranked, partial = self.selection.rank_candidates(), self.job.monitor.get_partial_result()
        if ranked and (self.validation_errors is None or not partial or partial.origin != "random"):
            return ranked[0].fold_results[:1]
        return partial and [partial]

    def has_bounded_error(self, result: RunResult) -> bool:
        scale = max(1.0, float(np.nanstd(self.data.grid.y)))
        return result.stage.free_run_error < thresholds.MAX_FREE_RUN_ERROR * scale

    def predict(self, result: RunResult) -> Array:
        system = NeuralSystem(result.model, self.layout)
        return Shooting(system, self.data, self.job, RunOptions(), ["adam"]).predict(result.stage)

    def _check_outliers(self, results: list[RunResult]) -> None:
        best = sorted(results, key=lambda result: result.stage.segment_error)[:3]
        self.job.check_outliers(
            self.data.grid, (self.layout.unscale_outputs(self.predict(r)) for r in best)
        )

    def _select_and_train(self) -> None:
        job = self.job
        candidates = build_candidates(self.model, self.layout, self.data, job)
        self.selection = ModelSelection(candidates)
        # A coarse grid averages the inputs, so it does not have their values at the samples.
        has_feedthrough = any(candidate.model.feedthrough for candidate in candidates)
        coarse = self.data if has_feedthrough else self.data.coarsen()
        winners = self.selection.run(job, self.layout, coarse, self._check_outliers)[:3]
        best, length = winners[0], self.selection.deciding_length
        self.is_predictable = length == LONG
        if job.training.scale and self.selection.is_worse_than_mean(best, coarse):
            p = best.model.build_structure(self.layout).build_decaying_parameters()
            stage = replace(
                best.fold_results[0].stage, parameters=p, segment_error=1.0, free_run_error=1.0
            )
            self.members, self.is_mean_only = [RunResult(best.model, stage)], True
            self.validation_errors = np.ones(self.layout.output_count)
            return
        self.validation_errors = np.median(best.compute_output_errors(length), axis=0)
        job.monitor.log(
            f"chose {best.model} from {len(self.selection.candidates)} candidates, with a "
            f"validation error of {best.compute_error(length):.3g} (standardised RMS)"
        )
        if (first := candidates[0]).fold_results and first.fold_results[0].origin == "fixed":
            job.monitor.log(f"the linear estimate's error is {first.compute_error(length):.3g}")
        restarts = job.training.restarts or _count_restarts(winners, length, coarse)
        folds = [*sorted(c.fold_results, key=lambda r: r.stage.segment_error) for c in winners]
        starts = [fold.to_start() for fold in folds]
        starts += [winners[k % len(winners)].build_start() for k in range(restarts - len(starts))]
        self._train_members(
            starts[:restarts],
            coarse,
            THOROUGH_OPTIONS if restarts < 3 or coarse.is_long else RESTART_OPTIONS,
        )
        self.members = self.members or best.fold_results[:1]
        if self.is_predictable and not best.build_linear_start:
            self._retry_with_weight_decay(best.model)
        if self.is_predictable and not any(map(self.has_bounded_error, self.members)):
            self._add_bounded_member(candidates[0].build_start(), RunOptions(is_quiet=True), coarse)
        if coarse is not self.data:
            self._train_members(
                [member.to_start() for member in self.members],
                self.data,
                FINE_TUNING_OPTIONS,
            )

    def _train_members(
        self,
        starts: list[Start],
        data: TrainingData,
        options: RunOptions,
    ) -> None:
        """Train on all observations of `data`. Each result becomes a member, or replaces one."""
        runs, is_replacing = [], bool(self.members)
        for index, start in enumerate(starts, 1):
            lengths = data.lengths[start.is_trained :] if self.is_predictable else data.lengths[:1]
            label = f", member {index}" * (len(starts) > 1)
            own_options = replace(options, may_lengthen=self.is_predictable, label=label)
            runs.append(Run(start, self.layout, data, own_options, lengths))
        for index, result in enumerate(run_tasks(self.job, runs)):
            if isinstance(result, RunResult):
                self.members[index : index + is_replacing] = [result]
        if not (self.members or self.selection.candidates) and isinstance(result, ArithmeticError):
            raise result

    def _retry_with_weight_decay(self, model: NeuralModel) -> None:
        """While every member diverges on the training record, start again with more decay."""
        training = self.job.training
        if training.weight_decay is not None or training.iterations is not None or self.job.start:
            return
        for factor in thresholds.RETRY_DECAY_FACTORS:
            if not any(map(self.has_bounded_error, self.members)):
                options = RunOptions(
                    decay_factor=factor, is_quiet=True, label=", more weight decay"
                )
                self._add_bounded_member(Start(model), options, self.data)

    def _add_bounded_member(self, start: Start, options: RunOptions, data: TrainingData) -> None:
        for result in run_tasks(self.job, [Run(start, self.layout, data, options, data.lengths)]):
            if isinstance(result, RunResult) and self.has_bounded_error(result):
                self.members.append(result)


def _count_restarts(winners: list[Candidate], length: int, data: TrainingData) -> int:
    """Restarts help as far as they disagree. A long record gets few, which are trained further."""
    if all(
        c.compute_disagreement(length)
        < thresholds.MIN_DISAGREEMENT_FRACTION * c.compute_error(length)
        for c in winners
    ):
        return 1
    affordable = thresholds.RESTART_WORK / max(1, *(c.fold_results[-1].work for c in winners))
    return 3 if data.is_long else int(np.clip(affordable, 3, thresholds.MAX_RESTART_COUNT))
