"""The simulation of every continuous system, with a checked step and a diagnosis of failures."""

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines import steps
from pyccnn.engines.problem import Problem, Segments, Solution
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DivergenceError, Error, StepLimitError
from pyccnn.systems.base import Backend, ContinuousSystem, Failures


def simulate(
    system: ContinuousSystem,
    p: Array,
    backend: Backend,
    grid: Grid,
    segments: Segments,
    save_indices: Indices | None = None,
    *,
    start_times: Array | None = None,
    failures: Failures | None = None,
) -> Solution:
    """Solve the segments, and keep the states at the nodes `save_indices`.

    Args:
        start_times: Each record's first time in the user's units, if `grid` counts from zero.
        failures: Receives the error of each record that fails. Without it, the first is raised.
    """
    saved = segments.first[:0] if save_indices is None else save_indices
    solver = system.resolve_solver(backend.solver)
    with system.open(backend, grid, segments) as problem:
        solution, step_limited = _solve(system, p, solver, problem, saved)
    is_bounded = (np.abs(solution.outputs) < system.output_limit).all(1)
    offsets = np.cumsum(segments.node_counts) - segments.node_counts
    for segment in np.flatnonzero(~np.logical_and.reduceat(is_bounded, offsets)).tolist():
        node = segments.first[segment] + np.argmin(is_bounded[offsets[segment] :])
        record = int(np.searchsorted(grid.last_nodes, node))
        start_time = 0 if start_times is None else start_times[record]
        time = float(grid.t[node] * system.time_unit + start_time)
        index = record if len(grid.rows) > 1 else None
        hint = f"{system.divergence_hint} The solver was {backend.solver}."
        error: Error = build_divergence_error(index, time, hint)
        if segment in step_limited:
            error = _build_step_limit_error(index, time, backend.solver, system.has_state_jumps)
        if failures is None:
            raise error
        failures.setdefault(record, error)
    if is_bounded.all():
        system.check_solution(backend, grid, segments, p, solution.outputs)
    return solution


def build_divergence_error(index: int | None, time: float, hint: str) -> DivergenceError:
    return DivergenceError(f"{_name_solution(index)} diverges at t = {time:.10g}. {hint}")


def _build_step_limit_error(
    index: int | None, time: float, solver: Solver, is_chattering: bool
) -> StepLimitError:
    cause = is_chattering * (
        " A slope is discontinuous, and probably chatters across its switch, as sticking friction "
        "does. Smooth it, such as np.tanh(v / 1e-4) for np.sign(v)."
    )
    return StepLimitError(
        f"{_name_solution(index)} reached the step limit before t = {time:.10g}, with {solver}."
        f"{cause} If the model is stiff, use solver='TRBDF2' or 'Rodas5P'. Otherwise raise "
        "Solver(..., maxiters=), the limit between two samples.",
        "chattering" if is_chattering else "step_limit",
        index or 0,
        time,
    )


def _name_solution(index: int | None) -> str:
    return "The solution" if index is None else f"The solution of series {index}"


def _solve(
    system: ContinuousSystem, p: Array, solver: Solver, problem: Problem, save_indices: Indices
) -> tuple[Solution, set[int]]:
    """Return the solution, and the segments that reached the step limit.

    A new input, time base or solver may need a finer step than training did. So short pieces of
    each segment are solved again, which unlike the whole run also converges for a chaotic system.
    """
    whole, grid = problem.segments, problem.grid
    accuracy = system.accuracy if solver.has_automatic_step else None
    dts = steps.compute_record_steps(solver, grid, system.time_unit, system.get_max_step(p, solver))
    dts, lengths = dts[np.searchsorted(grid.last_nodes, whole.first)], whole.node_counts
    owners = first = last = lengths[:0]
    if accuracy:
        owners, first, last = _select_pieces(whole, grid.t, accuracy.span)
    saved, shifts = np.union1d(save_indices, first), np.cumsum(lengths) - lengths - whole.first
    outputs = np.empty((lengths.sum(), grid.y.shape[1]))
    states = np.empty((len(saved), len(system.state_names)))
    saved_owners, step_limited = np.searchsorted(whole.last, saved), set[int]()

    def solve_group(group: Indices) -> Array:
        problem.set_segments(whole)
        rows = whole.get_nodes(group) + np.repeat(shifts[group], lengths[group])
        result = problem.simulate(p, group, saved)
        outputs[rows], states[np.isin(saved_owners, group)] = result
        step_limited.update(problem.step_limited.tolist())
        return result.outputs

    def estimate_errors(group: Indices) -> Array:
        is_bounded = (np.abs(solve_group(group)) < system.output_limit).all(1)
        is_bounded = np.logical_and.reduceat(is_bounded, np.cumsum(lengths[group]) - lengths[group])
        pieces = Segments.from_states(first, last, states[np.searchsorted(saved, first)])
        problem.set_segments(pieces)
        subset, sizes = np.flatnonzero(np.isin(owners, group)), pieces.node_counts
        rows = pieces.get_nodes(subset) + np.repeat(shifts[owners[subset]], sizes[subset])
        counts = np.bincount(owners, sizes)[group].astype(np.int64)
        errors = steps.measure_step_errors(problem, p, subset, outputs[rows], counts)
        return np.where(is_bounded, errors, np.inf)

    if accuracy:
        steps.refine_steps(problem, dts, solver.order, 2 * accuracy.tolerance, estimate_errors)
    else:
        for group in steps.group_by_step(problem, dts, np.arange(len(whole))):
            solve_group(group)
    return Solution(outputs, states[np.searchsorted(saved, save_indices)]), step_limited


def _select_pieces(whole: Segments, t: Array, span: float) -> tuple[Indices, Indices, Indices]:
    """Return the segment, first node and last node of pieces that last about `span`.

    They tile each segment, or else a limited number is spread over it.
    """
    sizes, durations = np.maximum(whole.last - whole.first, 1), t[whole.last] - t[whole.first]
    lengths = np.ceil(sizes * span / np.maximum(durations, span)).astype(np.int64)
    spacings = np.maximum(lengths, -(-sizes // thresholds.CHECKED_PIECE_COUNT))
    counts = -(-sizes // spacings)
    owners = np.repeat(np.arange(len(whole)), counts)
    ranks = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    first = whole.first[owners] + ranks * spacings[owners]
    return owners, first, np.minimum(first + lengths[owners], whole.last[owners])
