"""Train a WaveNet by Adam, on windows drawn from every record."""

import math
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Indices
from pyccnn.data.grid import Grid
from pyccnn.data.regular import build_regular_grid
from pyccnn.engines.problem import Problem, Segments
from pyccnn.errors import DataError, SettingError
from pyccnn.models.wavenet.fit import WaveNetFit
from pyccnn.models.wavenet.model import WaveNet, WaveNetStructure
from pyccnn.models.wavenet.problem import WaveNetProblem, build_segments
from pyccnn.training.job import Job
from pyccnn.training.objective import SegmentObjective
from pyccnn.training.options import Training
from pyccnn.training.trainer import Trainer
from pyccnn.training.validation import ValidationSplit


class WindowObjective(SegmentObjective):
    """Minibatches come from all of `pool`, and whole losses from a fixed sample of it."""

    def __init__(self, problem: Problem, rng: np.random.Generator, pool: Indices) -> None:
        self._pool, self.rng = pool, rng
        sample = self.draw_batch(thresholds.WAVENET_EVALUATION_COUNT)
        super().__init__(problem, rng, np.sort(sample))

    def draw_batch(self, size: int) -> Indices:
        return self.rng.choice(self._pool, min(size, len(self._pool)), replace=False)


def train(model: WaveNet, job: Job) -> WaveNetFit:
    job.reject_options(model, "restarts", "executor", "horizon", optimizers=["adam"])
    training, layout, trainer = job.training, job.build_layout(), Trainer(job, ["adam"])
    grid = build_regular_grid(layout, job.records, "WaveNet")
    model = model.resolve_defaults(grid)
    stack = model.build_structure(layout)
    segments = _build_windows(stack, grid, length := _get_window_length(stack, grid, training))
    job.monitor.log(f"fitting {model}, with a receptive field of {stack.receptive_field} samples")
    split = ValidationSplit(grid, 1 - training.validation, per_record=True)
    pool, validation = split.split_segments(segments.scored, segments.last)
    weights = training.get_residual_weights(stack.output_count) ** 2  # The loss is not a square.
    p = job.start.parameters if job.start else stack.initialize_parameters(job.rng)

    def work() -> None:
        arguments: Any = job.engine, stack.to_request(), grid, segments, {}, 1.0
        with WaveNetProblem(*arguments, precision=training.precision, weights=weights) as problem:
            objective = WindowObjective(problem, job.rng, pool)
            objective.decay = training.weight_decay or 0.0
            held_out = WindowObjective(problem, job.rng, validation) if len(validation) else None
            trainer.minimize(
                objective,
                p,
                f"{len(pool)} windows of {length}",
                validation=held_out.compute_error if held_out else None,
                iteration_factor=thresholds.WAVENET_ITERATION_FACTOR,
                loss_slack=thresholds.WAVENET_LOSS_SLACK,
            )

    best, history = job.run(work, lambda: trainer.best)
    return WaveNetFit(model=model, parameters=best, **job.get_fit_fields(layout, history))


def _get_window_length(stack: WaveNetStructure, grid: Grid, training: Training) -> int:
    """Return the number of samples that a window scores."""
    if len(training.lengths) > (stack.horizon == 1):
        raise SettingError(
            "A WaveNet's windows are as long as its horizon. Only WaveNet(horizon=1) takes "
            "Training(segments=...), and then one length."
        )
    length = training.lengths[0] if training.lengths else max(stack.receptive_field // 2, 16)
    length = stack.horizon if stack.horizon > 1 else math.ceil(min(length, grid.t.max() + 1))
    stack.check_length(length)
    return length


def _build_windows(stack: WaveNetStructure, grid: Grid, length: int) -> Segments:
    """Return a window from each observed sample."""
    origins, scale_rows = [], []
    for nodes in grid.rows:
        y = grid.y[nodes]
        rows = np.flatnonzero(~np.isnan(y).all(1))
        origins.append(rows := rows if len(rows) > 1 else rows[:0])
        # A short past gives a poor scale, and a constant one makes any change enormous.
        lead = max(min(stack.receptive_field // 2, len(rows) // 4), 1)
        has_changed = np.fmax.accumulate(y) > np.fmin.accumulate(y)
        first_row = max(rows[lead : lead + 1].sum(), has_changed.argmax(0).max() + 1)
        scale_rows.append(rows.clip(first_row))
    if not any(map(len, origins)):
        raise DataError("No record has observations at two different times. Pass longer records.")
    return build_segments(stack, grid, origins, length, scale_rows)
