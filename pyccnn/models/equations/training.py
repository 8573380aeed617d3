"""Fit equations to records, from one starting point or several."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pyccnn._logging import warn_caller
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.errors import DataError, SettingError
from pyccnn.models.equations.assembly import Assembly
from pyccnn.models.equations.estimation import Estimate, EstimationTask, compute_noise
from pyccnn.models.equations.fit import EquationsFit
from pyccnn.models.equations.initial_states import build_initial_segments, guess_initial_states
from pyccnn.models.equations.model import Equations
from pyccnn.models.equations.system import EquationsSystem, compute_digest
from pyccnn.results.ensemble import select_members
from pyccnn.symbolic.terms import Unknown
from pyccnn.training.history import History
from pyccnn.training.job import Job
from pyccnn.training.multistart import run_tasks
from pyccnn.training.objective import predict_nodes
from pyccnn.training.validation import ValidationSplit


def train(model: Equations, job: Job) -> EquationsFit:
    _check_options(model, job)
    is_measured = not model.costs or any(record.y is not None for record in job.records)
    layout = job.start.layout if job.start else _build_layout(model, job, is_measured=is_measured)
    job.log_choices(model, layout)
    task, estimates = _build_task(model, job, layout, is_measured=is_measured), list[Estimate]()
    guesses = [_draw_guess(task, job.rng) for _ in range((job.training.restarts or 1) - 1)]
    tasks = [task, *(replace(task, guess=guess, is_warm_start=False) for guess in guesses)]

    def work() -> None:
        for result in run_tasks(job, tasks):
            if isinstance(result, Estimate):
                estimates.append(result)
                estimates.sort(key=lambda estimate: estimate.loss)
        if not estimates and isinstance(result, ArithmeticError):
            raise result
        if not model.costs:
            with task.open(job, task.weights) as problem:
                job.check_outliers(task.grid, [predict_nodes(problem, estimates[0].parameters)])

    def get_best() -> Estimate | None:
        return estimates[0] if estimates else job.monitor.get_partial_result()

    best, history = job.run(work, get_best)
    fit = _build_fit(task, job, layout, best, history)
    errors = {name: e for name, e in fit.standard_errors.items() if name in model.parameters}
    if undetermined := [name for name, error in errors.items() if np.isinf(error)]:
        warn_caller(
            f"The data do not determine {', '.join(undetermined)}: other values fit as well. Make "
            "some of them known, measure more states, or vary the input more."
        )
    if task.system.assembly.histories and history.stopped == "finished":
        try:
            task.simulate(job, best.parameters)
        except SettingError as error:
            warn_caller(f"The estimates may be biased. {error}")
    if len(tasks) == 1 or model.costs or not model.has_network:
        return fit
    # Networks that fit equally well differ between the data, so their median predicts best.
    others = select_members(estimates, [math.sqrt(estimate.loss) for estimate in estimates])[1:]
    members = tuple(_build_fit(task, job, layout, each, History.create_empty()) for each in others)
    weights = 1 / np.array(layout.scales[: layout.output_count])
    with task.open(job, weights, task.validation_grid) as problem:
        noise = compute_noise(problem, best.parameters)
    return replace(fit, other_members=members, validation_errors=np.sqrt(noise))


def _check_options(model: Equations, job: Job) -> None:
    training = job.training
    job.reject_options(model, "precision", "batch")
    if model.costs:
        names, optimizers = ("segments", "horizon", "validation"), ["adam", "bfgs", "lbfgs"]
        job.reject_options(model, *names, optimizers=optimizers, when=" with a cost")
    if training.weight_decay and not model.has_network:
        job.reject_options(model, "weight_decay", when=" without a Network")
    if len(training.lengths) + (training.horizon is not None) > 1:
        raise SettingError(
            "Equations does not support several lengths in segments and horizon. Give one."
        )


def _build_layout(model: Equations, job: Job, *, is_measured: bool) -> Layout:
    """Return the channels under the equations' names."""
    records, names = job.records, model.outputs.names
    if not is_measured:
        shape = (len(names),) * (len(names) > 1)
        records = [
            Series(r.t, np.zeros((len(r), *shape)), r.u, r.hold, input_names=r.input_names)
            for r in records
        ]
    layout = Layout.from_records(records, scale=job.training.scale)
    if (layout.output_count, layout.input_count) != (len(names), len(model.inputs)):
        raise DataError(
            f"The equations have the outputs {list(names)} and the inputs {list(model.inputs)}, "
            f"but the series has {layout.output_count} and {layout.input_count} of them. Say what "
            "is measured with Equations(outputs=...), and pass each input in u."
        )
    aliases = layout.output_names + layout.input_names
    return replace(layout, output_names=names, input_names=model.inputs, aliases=aliases)


def _build_task(model: Equations, job: Job, layout: Layout, *, is_measured: bool) -> EstimationTask:
    training, outputs, validation = job.training, [model.outputs] * is_measured, None
    grid = EquationsSystem(Assembly(model), layout, outputs, model.costs).build_grid(job.records)
    if training.validation:  # Each record's initial state needs that record's start.
        split = ValidationSplit(grid, 1 - training.validation, per_record=True)
        grid, validation = split.split_observations()
    count = layout.output_count * is_measured
    observation_count = max((~np.isnan(grid.y)).sum(), 1)
    weights = training.get_residual_weights(count) / math.sqrt(observation_count)
    weights /= layout.scales[:count]
    for cost, nodes in (model.cost, np.concatenate(grid.rows)), (model.final_cost, grid.last_nodes):
        if cost is not None:  # A cost's column is zero where it counts.
            grid.y[nodes, len(weights)], weights = 0, np.append(weights, 1 / len(nodes))
    length = training.lengths[0] * layout.interval if training.lengths else training.horizon
    first, last = _split_records(grid, length or math.inf)
    is_leading = np.isin(first, grid.first_nodes)
    estimated = model.unknown_states if is_leading.all() else [*model.states]
    assembly = Assembly(model, estimated, len(first))
    if len(free := assembly.find_free_indices(is_leading)) == 0:
        raise SettingError(
            "The equations have nothing to fit: a plain number is taken as known. Write "
            "pyccnn.Unknown(guess) for a parameter or an initial state that is to be estimated."
        )
    # A segment begins at the last sample of the one before, which must be scored only once.
    segments = replace(build_initial_segments(grid, first, last), scored=first + ~is_leading)
    p = assembly.initialize_parameters(job.rng)
    if is_measured:
        states = guess_initial_states(assembly, grid, segments, p)
        p[free] = np.append(p[: assembly.shared_count], states)[free]
    if job.start and len(job.start.parameters) == len(p):
        p = job.start.parameters
    system = EquationsSystem(assembly, layout, outputs, model.costs, is_training=True)
    return EstimationTask(system, grid, validation, segments, weights, free, p, bool(job.start))


def _split_records(grid: Grid, length: float) -> tuple[Indices, Indices]:
    """Return the first and last nodes of equal segments of each record, of about `length`."""
    first, last = [], []
    for rows in grid.rows:
        t = grid.t[rows]
        count = int(np.clip(round((t[-1] - t[0]) / length), 1, len(t)))
        boundaries = np.searchsorted(t, np.linspace(t[0], t[-1], count + 1)[1:-1])
        boundaries = np.unique(boundaries[boundaries < len(t) - 1])
        first.append(rows[np.append(0, boundaries)])
        last.append(rows[np.append(boundaries, len(t) - 1)])
    return np.concatenate(first), np.concatenate(last)


def _draw_guess(task: EstimationTask, rng: np.random.Generator) -> Array:
    """Draw each unknown parameter between its bounds, or else around its guess, and new weights."""
    assembly, p = task.system.assembly, task.guess.copy()
    p[: assembly.shared_count] = assembly.initialize_parameters(rng)[: assembly.shared_count]
    for name, indices in assembly.parameter_slices.items():
        if isinstance(unknown := assembly.model.parameters[name], Unknown):
            lower, upper, normal = unknown.lower, unknown.upper, rng.standard_normal()
            if math.isinf(upper - lower):
                p[indices] = np.clip(unknown.value * math.exp(normal) or normal, lower, upper)
            elif lower > 0:
                p[indices] = lower * (upper / lower) ** rng.random()
            else:
                p[indices] = rng.uniform(lower, upper)
    return p


def _build_fit(
    task: EstimationTask, job: Job, layout: Layout, estimate: Estimate, history: History
) -> EquationsFit:
    assembly, p, first = task.system.assembly, estimate.parameters, task.segments.first
    model = assembly.model
    is_leading = np.isin(first, task.grid.first_nodes)
    errors = np.full(len(p), np.nan)
    names = [n for n, v in (model.parameters | model.states).items() if isinstance(v, Unknown)]
    if names and history.stopped == "finished" and task.is_least_squares:
        errors = task.compute_standard_errors(job, estimate)
    fields = job.get_fit_fields(layout, history)
    if model.unknown_states:
        segments = build_initial_segments(task.grid, first, first)
        with replace(task, segments=segments).open(job, task.weights) as problem:
            fields["record_states"] = problem.simulate(p, np.flatnonzero(is_leading), first).states
        records = job.outliers.original_records if job.outliers else job.records
        fields["record_digests"] = np.array([compute_digest(record) for record in records])

    def map_names(values: Array) -> dict[str, Any]:
        rows = {
            name: values[assembly.get_slice(name)][is_leading if name in model.states else ...]
            for name in names
        }
        return {name: float(row[0]) if len(row) == 1 else row for name, row in rows.items()}

    fields |= {"estimates": map_names(p), "standard_errors": map_names(errors)}
    return EquationsFit(model=assembly.to_model(p), parameters=p, **fields)
