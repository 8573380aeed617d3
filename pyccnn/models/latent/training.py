"""Train a latent ODE on the evidence lower bound (ELBO) of random segments of its records."""

import math

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines import steps
from pyccnn.engines.problem import Segments
from pyccnn.errors import DataError
from pyccnn.models.latent.fit import LatentFit
from pyccnn.models.latent.model import LatentODE
from pyccnn.models.latent.problem import LatentProblem, compute_initial_step
from pyccnn.optimize.objective import Objective
from pyccnn.training.job import Job
from pyccnn.training.trainer import Trainer
from pyccnn.training.validation import ValidationSplit


class SegmentSampler:
    """The segments that start at each observation, and at each record's first node.

    One lasts `length`, or until the next observation if that is later. Its entry in `weights` is
    proportional to the probability that a forecast from a random time starts there.
    """

    def __init__(self, grid: Grid, length: float) -> None:
        counts, parts = (~np.isnan(grid.y)).sum(1), []
        for begin, end in zip(grid.first_nodes, grid.last_nodes + 1, strict=True):
            if len(observed := begin + np.flatnonzero(counts[begin:end])):
                first, t = np.append(begin, observed[:-1]), grid.t[observed]
                reached = np.searchsorted(t, grid.t[first] + length, side="right") - 1
                last = np.maximum(observed[np.maximum(reached, 0)], observed)
                empty_weight = thresholds.EMPTY_PAST_ODDS * max(min(t[-1], length), 1)
                weights = np.append(empty_weight, np.diff(t))
                parts.append((first, np.append(begin, observed[:-1] + 1), observed, last, weights))
        fields = map(np.concatenate, zip(*parts, strict=True))
        self.first, self.scored, self._earliest_last, self.last, weights = fields
        self.weights = np.minimum(weights, length)
        self._counts_before = np.append(0, np.cumsum(counts))

    def draw_last_nodes(self, chosen: Indices, rng: np.random.Generator) -> Indices:
        early = rng.integers(self._earliest_last[chosen], self.last[chosen], endpoint=True)
        is_shortened = rng.random(len(chosen)) < thresholds.SHORTENED_FRACTION
        return np.where(is_shortened, early, self.last[chosen])

    def count_observations(self, segments: Segments) -> int:
        before = self._counts_before
        return int(np.sum(before[segments.last + 1] - before[segments.scored]))


class ElboObjective(Objective):
    """The negative ELBO for each observation, plus `decay * |p - baseline|²`.

    Without a batch size it uses one fixed draw of segments and first states, and so is smooth.
    """

    rng: np.random.Generator

    def __init__(
        self,
        problem: LatentProblem,
        sampler: SegmentSampler,
        subset: Indices,
        rng: np.random.Generator,
        decay: float = 0.0,
    ) -> None:
        self._problem, self._sampler, self._subset, self.rng = problem, sampler, subset, rng
        self._cumulative = np.cumsum(sampler.weights[subset] / sampler.weights[subset].sum())
        structure = problem.structure
        self._baseline = structure.build_baseline_parameters()
        self._decay = np.full(structure.parameter_count, decay)
        for name, matrix in structure.split_parameters(self._decay).items():
            if name.startswith("posterior"):
                matrix *= thresholds.POSTERIOR_DECAY_FRACTION
            if not name.endswith("output"):
                matrix[0] = 0  # Biases are not penalised.
        count = min(thresholds.LATENT_EVALUATION_COUNT, len(subset))
        self.fixed_segments = self._draw_segments(count)

    def _draw_segments(self, count: int) -> Segments:
        sampler, stratified = self._sampler, (np.arange(count) + self.rng.random(count)) / count
        chosen = self._subset[np.searchsorted(self._cumulative[:-1], stratified)]
        draws = self.rng.standard_normal((count, self._problem.structure.latent_count))
        last = sampler.draw_last_nodes(chosen, self.rng)
        first, scored = sampler.first[chosen], sampler.scored[chosen]
        return self._problem.build_segments(first, scored, last, draws, True)

    def compute_penalty(self, p: Array) -> float:
        return float(self._decay @ (p - self._baseline) ** 2)

    def compute_loss(self, p: Array) -> float:
        self._problem.set_segments(self.fixed_segments)
        count = self._sampler.count_observations(self.fixed_segments)
        return self._problem.compute_loss(p) / count + self.compute_penalty(p)

    def compute_gradient(self, p: Array, batch_size: int | None = None) -> tuple[float, Array]:
        segments = self._draw_segments(batch_size) if batch_size else self.fixed_segments
        self._problem.set_segments(segments)
        value, gradient = self._problem.compute_loss_gradient(p)
        count = self._sampler.count_observations(segments)
        gradient = gradient / count + 2 * self._decay * (p - self._baseline)
        return value / count + self.compute_penalty(p), gradient


def train(model: LatentODE, job: Job) -> LatentFit:
    job.reject_options(model, "restarts", "executor", "weights", optimizers=["adam"])
    training, layout, trainer = job.training, job.build_layout(), Trainer(job, ["adam"])
    grid = layout.build_grid(job.records)
    if np.isnan(grid.y).all():
        raise DataError("There are no observations to fit. Pass them as Series(t, y, u).")
    model = model if job.start else model.resolve_defaults(layout, grid)
    structure, controller = model.build_structure(layout), steps.StepController(job.solver)
    job.log_choices(model, layout)
    longest = min(structure.span, (training.horizon or math.inf) / layout.interval)
    default_lengths = (longest,) if job.start else (longest / 4, longest)
    lengths = [min(length, longest) for length in training.lengths or default_lengths]
    max_step, median_step = compute_initial_step(structure, job.solver), grid.compute_median_step()
    step = steps.compute_first_step(job.solver, median_step, layout.interval, max_step)

    def run_stage(problem: LatentProblem, p: Array, length: float, first_factor: float) -> Array:
        sampler, decay = SegmentSampler(grid, length), training.weight_decay
        split = ValidationSplit.from_last_records(grid, training.validation)
        subset, held_out = split.split_segments(sampler.scored, sampler.last)
        if decay is None:
            noise = np.mean(structure.compute_noise_std(p) ** 2)
            decay = thresholds.LATENT_WEIGHT_DECAY_SCALE * float(noise / np.isfinite(grid.y).sum())
        objective, validation = ElboObjective(problem, sampler, subset, job.rng, decay), None
        if len(held_out):
            validation = ElboObjective(problem, sampler, held_out, job.rng).compute_loss
        label, segments = f"segments of {length:.0f}", objective.fixed_segments
        for factor in first_factor, *[first_factor / 4] * thresholds.MAX_REFINEMENT_COUNT:
            p = trainer.minimize(
                objective, p, label, validation=validation, iteration_factor=factor
            )
            problem.set_segments(segments)
            tolerance = thresholds.LATENT_STEP_ERROR_FRACTION * structure.compute_noise_std(p).min()
            if not controller.refine(problem, p, np.arange(len(segments)), tolerance):
                break
        return p

    def work() -> None:
        p = job.start.parameters if job.start else structure.initialize_parameters(job.rng)
        arguments = job.engine, structure, grid, job.solver, step
        with LatentProblem(*arguments, precision=training.precision) as problem:
            problem.set_dense_output(True)
            for stage, length in enumerate(lengths, 1):
                factor = thresholds.LATENT_ITERATION_FACTOR / (1 if stage == len(lengths) else 4)
                p = run_stage(problem, p, length, factor)

    best, history = job.run(work, lambda: trainer.best)
    fields = job.get_fit_fields(layout, history)
    return LatentFit(model=model, parameters=best, step=step / controller.divisor, **fields)
