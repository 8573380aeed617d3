"""Train a time-delay network on its free-run error, by multiple shooting."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.regular import build_regular_grid
from pyccnn.data.statistics import DataStatistics
from pyccnn.engines.base import Engine
from pyccnn.engines.messages import SystemRequest
from pyccnn.engines.solvers import Solver
from pyccnn.models.tdnn.fit import TDNNFit
from pyccnn.models.tdnn.model import TDNN, TDNNStructure
from pyccnn.systems.base import System
from pyccnn.training.data import TrainingData
from pyccnn.training.job import Job
from pyccnn.training.shooting import Shooting
from pyccnn.training.stages import RunOptions, StageResult, warn_if_diverging


class _TDNNSystem(System):
    """Its state is the shift registers."""

    has_encoder = False

    def __init__(self, structure: TDNNStructure, interval: float) -> None:
        self._structure, self.time_unit = structure, interval
        self.parameter_count = structure.parameter_count

    def to_request(self) -> SystemRequest:
        return self._structure.to_request()

    def resolve_solver(self, solver: Solver) -> Solver:
        return Solver("Tsit5", dt=self.time_unit)  # Julia ignores it, and steps between samples.

    def build_contexts(self, engine: Engine, grid: Grid, nodes: Indices, p: Array) -> Array:
        return self._structure.build_states(grid, nodes)

    def get_lead(self, p: Array) -> float:
        return self._structure.history_length

    def describe_contexts(self, p: Array) -> tuple[int, Hashable]:
        return self._structure.get_shapes()["linear"][0], None


def train(model: TDNN, job: Job) -> TDNNFit:
    job.reject_options(model, "restarts", "executor")
    training, layout = job.training, job.build_layout()
    grid = build_regular_grid(layout, job.records, "TDNN")
    data = TrainingData(grid, DataStatistics.from_grid(grid), job.engine)
    model = model.resolve_defaults(layout, data.statistics)
    job.monitor.log(f"fitting {model}")
    system = _TDNNSystem(structure := model.build_structure(layout), layout.interval)
    p = job.start.parameters if job.start else structure.initialize_parameters(job.rng)
    options = RunOptions(may_lengthen=False, is_warm_start=bool(job.start))
    runs = [Shooting(system, data, job, options)]
    is_searching = training.search and training.weight_decay is None and not job.start
    if is_searching and runs[0].trainer.schedule[-1][0] == "lm":
        factors = thresholds.TDNN_DECAY_FACTORS
        runs = [Shooting(system, data, job, replace(options, decay_factor=f)) for f in factors]
    longest = min(runs[0].horizon, data.statistics.duration)
    lengths = sorted({min(n, longest) for n in (1, *(data.cycle_length * 6**k for k in range(3)))})
    results: list[tuple[float, StageResult]] = []

    def work() -> None:
        for run in runs:
            result = run.run(p, lengths[-1:] if job.start else lengths)
            results.append((_compute_bic(run, result) if len(runs) > 1 else 0, result))
            results.sort(key=lambda pair: pair[0])
        predictions = (layout.unscale_outputs(runs[0].predict(best)) for _, best in results[:1])
        job.check_outliers(grid, predictions)

    best, history = job.run(work, lambda: results[0][1] if results else runs[0].get_best())
    warn_if_diverging(history, diverges=math.isinf(best.free_run_error))
    return TDNNFit(model=model, parameters=best.parameters, **job.get_fit_fields(layout, history))


def _compute_bic(run: Shooting, result: StageResult) -> float:
    """Return Schwarz's criterion for each independent residual, with the determined weights."""
    error, p, grid = result.free_run_error**2, result.parameters, run.data.grid
    if not 0 < error < thresholds.UNPREDICTIVE_ERROR**2 * np.nanvar(grid.y):
        return -math.inf if error == 0 else math.inf
    with run.open(grid, p, result.accuracy.span) as problem:
        objective = run.build_objective(problem)
        count = objective.count_independent_residuals(p)
        hessian = objective.compute_normal_equations(p)[2]
    if not np.isfinite(hessian).all():
        return math.inf
    spectrum = np.linalg.eigvalsh(hessian).clip(0)
    determined_count = np.sum(spectrum / (spectrum + run.options.decay_factor * error / count))
    return float(math.log(error) + math.log(count) * determined_count / count)
