"""One training run of a neural model, as a task for `run_tasks`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.errors import DivergenceError
from pyccnn.models.neural.model import NeuralModel
from pyccnn.models.neural.system import NeuralSystem
from pyccnn.training.data import TrainingData
from pyccnn.training.job import Job
from pyccnn.training.shooting import Shooting
from pyccnn.training.stages import RunOptions, StageResult
from pyccnn.training.validation import ValidationSplit

# The source of a model's first parameters. A "fixed" linear estimate is evaluated, and not trained.
type Origin = Literal["random", "linear", "fixed"]


class Start(NamedTuple):
    """Without `parameters` they are random. `is_trained` ones have had their short segments."""

    model: NeuralModel
    parameters: Array | None = None
    origin: Origin = "random"
    is_trained: bool = False


@dataclass(frozen=True)
class RunResult:
    """The lists have an entry for short and for long segments, if the run had validation data.

    Attributes:
        work: A count of its arithmetic. Unlike its time, that is the same in every run.
        validation_residuals: An array for each output.
        perturbed_input_responses: The outputs under an input that differs from the training input.
    """

    model: NeuralModel
    stage: StageResult
    origin: Origin = "random"
    work: float = 0.0
    validation_residuals: list[list[Array]] = field(default_factory=list)
    perturbed_input_responses: list[Array] = field(default_factory=list)

    def to_start(self) -> Start:
        return Start(self.model, self.stage.parameters, self.origin, is_trained=True)


@dataclass(frozen=True)
class Run:
    """Trains from `start`, on segments of the given `lengths`."""

    start: Start
    layout: Layout
    data: TrainingData
    options: RunOptions
    lengths: Sequence[float]
    validation_range: tuple[float, float] | None = None

    def __call__(self, job: Job) -> RunResult:
        model, p, origin, _ = self.start
        system = NeuralSystem(model, self.layout)
        structure, max_growth = system.structure, math.inf
        if p is not None and origin != "random":
            poles = structure.compute_linear_poles(p)
            max_step = min(1 / structure.rate, thresholds.MAX_STEP_RADIANS / np.abs(poles).max())
            system = NeuralSystem(model, self.layout, max_step=max_step)
            # Segments are too short to show a slow instability of a mode that is barely observable.
            if not structure.widths and poles.real.max() <= 1 / self.data.statistics.duration:
                max_growth = 1 / self.data.statistics.duration
        options = replace(
            self.options,
            iteration_factor=self.options.iteration_factor * (origin != "fixed"),
            is_warm_start=p is not None,
            is_anchored=origin != "random",
        )
        optimizers = () if model.network is None else ("adam", "lbfgs")
        shooting = Shooting(system, self.data, job, options, optimizers)
        job.monitor.get_partial_result = lambda: (
            (best := shooting.get_best()) and RunResult(model, best, origin)
        )
        p = system.initialize_parameters(job.rng) if p is None else p
        training = validation = None
        if self.validation_range:
            split = ValidationSplit(self.data.grid, *self.validation_range)
            training, validation = split.split_observations()
        stage = shooting.run(p, self.lengths, training)
        if structure.compute_linear_poles(stage.parameters).real.max() > max_growth:
            raise DivergenceError("Training made a stable linear estimate unstable.")
        if validation is None:
            return RunResult(model, stage, origin)
        sensitive_count = (
            structure.learned_state_count
            + structure.order * structure.output_count * structure.output_memory
        )
        step_count = max(1, self.data.statistics.observation_interval / stage.accuracy.step)
        row_work = (
            len(p) ** 2 / 2
            + 20 * step_count * sensitive_count * (len(p) + 150) / structure.output_count
        )
        result = RunResult(model, stage, origin, shooting.residual_visit_count * row_work)
        p = stage.parameters
        lengths = job.training.lengths or self.data.lengths
        for length in np.minimum([lengths[0], lengths[-1]], shooting.horizon).tolist():
            with shooting.open(validation, p, length) as problem:
                residuals = shooting.build_objective(problem).compute_residuals(p)
            with shooting.open(_perturb_inputs(self.data.grid), p, length) as problem:
                subset = np.arange(0, len(problem.segments), 1 + len(problem.segments) // 64)
                result.perturbed_input_responses.append(problem.simulate(p, subset).outputs)
            result.validation_residuals.append([r[~np.isnan(r)] for r in residuals.T])
        return result


def _perturb_inputs(grid: Grid) -> Grid:
    """Mix the inputs with a copy from another time, which keeps their size and spectrum."""
    angle = thresholds.INPUT_PERTURBATION
    shifted = np.roll(grid.u, round(0.382 * len(grid.u)), axis=0)
    return Grid(grid.t, math.cos(angle) * grid.u + math.sin(angle) * shifted, grid.y, grid.rows)
