"""A user's equations as a continuous system. They stay in the user's own units and time."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DataError, SettingError
from pyccnn.models.equations.assembly import Assembly
from pyccnn.models.equations.initial_states import build_initial_segments, estimate_initial_states
from pyccnn.models.equations.refinement import InputTable, RefinedProblem
from pyccnn.models.equations.resolution import check_orders
from pyccnn.symbolic.formula import Formula
from pyccnn.symbolic.switches import evaluate_nodes
from pyccnn.systems.base import Backend, ContinuousSystem, Failures, State

# It is added to a tolerance that follows each state's magnitude, and keeps that above zero.
MIN_ABSTOL = 1e-290


class EquationsSystem(ContinuousSystem):
    """The solver's outputs are the results of `outputs`, and then `costs`.

    Attributes:
        is_training: Whether an optimiser chooses the parameters and differentiates by them.
        fitted_states: The first states of training records, by their `compute_digest`.
    """

    output_limit = np.inf
    divergence_hint = (
        "Look for growth without bound, or a root or logarithm of a negative number. If the "
        "equations are stiff, use solver='TRBDF2' or 'Rodas5P'."
    )

    def __init__(
        self,
        assembly: Assembly,
        layout: Layout | None = None,
        outputs: Sequence[Formula] | None = None,
        costs: Sequence[Formula] = (),
        *,
        is_training: bool = False,
    ) -> None:
        model, self.fitted_states = assembly.model, dict[int, Array]()
        self.assembly, self.layout, self.is_training = assembly, layout, is_training
        self.costs = costs
        self.outputs = [model.outputs] if outputs is None else outputs
        self.parameter_count = assembly.parameter_count
        self._output_count = sum(len(formula.names) for formula in self.outputs)
        self.offsets = np.zeros(count := (self._output_count + len(model.inputs)))
        self.scales = np.ones(count)
        orders = [order for _, _, order in assembly.memories]
        memories = [f"memory[{k}, {i}]" for k, order in enumerate(orders) for i in range(order)]
        self.state_names = (*model.states, *memories)
        names = [n.data[0] for n in model.outputs.to_expressions() if n.operation == "name"]
        self.output_states = np.flatnonzero([name in names for name in model.states])
        self.has_state_jumps = assembly.switches.has_state_jumps
        self._input_history: InputTable | None = None

    def resolve_solver(self, solver: Solver) -> Solver:
        """Equations have corners, and their speed depends on their parameters, so steps adapt."""
        if not (solver.abstol or solver.reltol or solver.dt):
            solver = replace(solver, reltol=1e-8 if solver.order > 3 else 1e-6)
        if solver.abstol is None and solver.tolerances:
            return replace(solver, abstol=MIN_ABSTOL, reltol=solver.tolerances[1])
        return solver

    def open(
        self,
        backend: Backend,
        grid: Grid,
        segments: Segments,
        dt: float | None = None,
        perturbation: dict[str, Any] | None = None,
        **options: Any,
    ) -> Problem:
        assembly, solver = self.assembly, self.resolve_solver(backend.solver)
        fields = self._describe_error_control(solver) | (perturbation or {})
        request = assembly.to_request(self.outputs, self.costs, **fields)
        dt = dt or self.get_default_step(solver)
        arguments = backend.engine, request, grid, segments, solver, dt
        try:
            if assembly.lags or assembly.switches.events:
                options["with_ramps"] = self.is_training
                return RefinedProblem(assembly, self._input_history, *arguments, **options)
            return Problem(*arguments, **options)
        except SettingError as error:
            if backend.solver.tolerances or error.code != "no_error_estimate":
                raise
            raise SettingError(
                f"{solver.name} cannot choose its own steps here. Give it one, as in "
                f"Solver({solver.name!r}, dt=0.01), or use another solver."
            ) from None

    def _describe_error_control(self, solver: Solver) -> dict[str, Any]:
        """Return the request fields that tolerances.jl and `get_step_limit` read."""
        ratios, model = np.zeros(0), self.assembly.model
        if solver.abstol == MIN_ABSTOL and solver.reltol:
            ratios = np.full(self.assembly.state_count, thresholds.MEMORY_PEAK_FRACTION)
            ratios[: len(model.states)] = thresholds.PEAK_FRACTION
            ratios[model.find_proportional_states()] = thresholds.PROPORTIONAL_PEAK_FRACTION
            ratios *= solver.reltol
        # A poor iterate, or a chattering switch, would spend the whole budget and still fail.
        is_limited = self.is_training or self.has_state_jumps or "maxiters" in solver.options
        return {"peak_ratios": ratios, "step_budget": 0 if is_limited else thresholds.STEP_BUDGET}

    def build_grid(self, records: list[Series]) -> Grid:
        """The grid keeps the records' own times, since those are the `t` of the equations."""
        input_count = len(self.assembly.model.inputs)
        if wrong := [record.input_count for record in records if record.input_count != input_count]:
            raise DataError(
                f"The equations have {input_count} input(s), but u has {wrong[0]}. Pass one for "
                "each as u=."
            )
        holds = self.layout.holds if self.layout else [None] * input_count
        grid = Grid.from_records(records, holds, self._output_count)
        for record, rows in zip(records, grid.rows, strict=True):
            grid.t[rows[0] : rows[-1] + 1] += record.t[0]
            grid.t[rows] = record.t
        y = np.pad(grid.y, ((0, 0), (0, len(self.costs))), constant_values=np.nan)
        return grid.with_outputs(y)

    def get_default_warmup(self, series: Series, lead: float) -> int:
        has_unknown = bool(self.assembly.model.unknown_states)
        return min(thresholds.EQUATIONS_WARMUP, len(series) // 2) if has_unknown else 0

    def estimate_initial_states(
        self,
        backend: Backend,
        grid: Grid,
        records: list[Series],
        warmups: list[int],
        p: Array,
        failures: Failures,
    ) -> Segments:
        for rows, warmup in zip(grid.rows, warmups, strict=True):
            grid.y[rows[warmup:]] = np.nan
        first, last = grid.first_nodes, grid.last_nodes
        with self.open(backend, grid, build_initial_segments(grid, first, first)) as problem:
            states = problem.simulate(p, save_indices=first).states
        for index in np.flatnonzero(np.equal(warmups, 0) * bool(self.fitted_states)).tolist():
            states[index] = self.fitted_states.get(compute_digest(records[index]), states[index])
        if len(indices := np.flatnonzero(warmups)) and self.layout:
            model = self.assembly.model
            weights = 1 / np.array(self.layout.scales[: self._output_count])
            assembly = Assembly(model, [*model.states], is_shifted=True)
            shift_count, system = len(assembly.estimated_indices), EquationsSystem(assembly)
            segments = build_initial_segments(grid, first[indices], last[indices], shift_count)
            with system.open(backend, grid, segments, weights=weights) as problem:
                estimates = estimate_initial_states(assembly, problem, backend.solver, indices)
            states[indices] = estimates
        return Segments.from_states(first, last, states)

    def guess_equilibrium(self, y: Array, u: Array) -> tuple[Array, Array]:
        assert self.layout is not None
        named = [getattr(value, "value", value) for value in self.assembly.model.states.values()]
        x = np.zeros(len(self.state_names))
        x[: len(named)] = [value if isinstance(value, float) else 0 for value in named]
        offsets, scales, count = self.layout.offsets, self.layout.scales, len(y)
        u = np.where(np.isnan(u), offsets[count:], u)
        default = np.abs(x).max() or np.max(np.abs(offsets[:count]) + scales[:count])
        return np.append(x, u), np.append(np.where(x, np.abs(x), default), scales[count:])

    def with_input_history(self, grid: Grid, states: dict[int, State]) -> Self:
        """Delayed inputs read each state's past, shifted to end where its record starts."""
        system = copy.copy(self)
        for index, state in states.items() if self.assembly.lags else ():
            if state.past is not None:
                past = self.build_grid([state.past])
                ages, u = past.t[:-1] - past.t[-1], past.u[:-1]
            else:
                ages, u = -np.ones(1), np.asarray(state.inputs).reshape(1, -1, 1)
            table = InputTable(index + 1j * (grid.t[grid.rows[index][0]] + ages), u)
            history = system._input_history
            system._input_history = table.merge(history) if history else table
        return system

    def check_solution(
        self, backend: Backend, grid: Grid, segments: Segments, p: Array, outputs: Array
    ) -> None:
        """Check the orders of delays and convolutions.

        Data determine an estimated history only roughly, so its check skips the first half.
        """

        def solve(segments: Segments, saved: Indices = segments.first[:0], **factors: float) -> Any:
            with self.open(backend, grid, segments, perturbation=factors) as problem:
                return problem.simulate(p, save_indices=saved)

        if not (assembly := self.assembly).histories:
            return
        is_observed = np.logical_or.reduceat(~np.isnan(grid.y).all(1), segments.first)
        has_unknown = bool(assembly.model.unknown_states or assembly.estimated_indices)
        is_estimated = (is_observed & (not segments.encoded)) | has_unknown
        if is_estimated.any():
            first = segments.first + (segments.last - segments.first) // 2 * is_estimated
            states = solve(replace(segments, last=first), first).states
            segments = Segments.from_states(first, segments.last, states)
            outputs = solve(segments).outputs
        _, reltol = self.resolve_solver(backend.solver).tolerances or (0, 0)
        check_orders(assembly, segments, outputs, solve, reltol)

    def check_lags(self, p: Array) -> None:
        for column, program, _ in self.assembly.lags:
            if not (lag := evaluate_nodes(program, p)) >= 0:
                name = self.assembly.model.inputs[column]
                raise SettingError(f"The lag of input {name!r} must be at least 0, not {lag:g}.")


def compute_digest(record: Series) -> int:
    """Return a 64-bit hash of the record's times and outputs."""
    data = record.t.tobytes() + (b"" if record.y is None else record.y.tobytes())
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)
