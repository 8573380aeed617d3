"""The calls of every fitted continuous system, and of an ensemble of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from pyccnn._logging import warn_caller
from pyccnn.analysis.equilibrium import StateSpace, find_equilibrium, linearize_system
from pyccnn.analysis.mixtures import validate_quantiles
from pyccnn.data import arrays, plausibility
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.names import order_sample
from pyccnn.data.series import Records, Series, append_future
from pyccnn.engines.problem import Segments, Solution
from pyccnn.engines.selection import SCIML
from pyccnn.errors import DataError
from pyccnn.results import diagnostics
from pyccnn.results.ensemble import compute_quantiles, join_states, stack_successful_runs
from pyccnn.results.fit import Fit
from pyccnn.results.requests import SimulationRequest
from pyccnn.systems.base import Backend, ContinuousSystem, Failures, State
from pyccnn.systems.simulation import simulate


class SimulationPlan(NamedTuple):
    """`records` include the past of a state that they continue."""

    system: ContinuousSystem
    backend: Backend
    records: list[Series]
    grid: Grid
    segments: Segments
    warmups: list[int]

    @property
    def start_times(self) -> Array:
        return np.array([r.t[0] for r in self.records]) - self.grid.t[self.grid.first_nodes]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ContinuousFit(Fit):
    """A fitted ODE. An ensemble predicts the pointwise median of its `members`.

    The fields of an ensemble are those of its first member, which serves the calls that describe
    one system, such as `linearize` and `problem`.

    Attributes:
        other_members: The rest of an ensemble.
        validation_errors: Each output's standardised RMS error, on which quantiles are based.
    """

    other_members: tuple[Self, ...] = ()
    validation_errors: Array | None = None

    @property
    def system(self) -> ContinuousSystem:
        raise NotImplementedError

    @cached_property
    def members(self) -> list[Self]:
        """The single fits whose median is the prediction."""
        if not self.other_members:
            return [self]
        shared: dict[str, Any] = {"solver": self.solver, "engine": self.engine, "other_members": ()}
        return [replace(fit, **shared) for fit in (self, *self.other_members)]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties. A key to a Lux network holds only in this process."""
        return {k: v for k, v in vars(self).items() if k in self.__dataclass_fields__}

    def __repr__(self) -> str:
        count = len(self.other_members) + 1
        return super().__repr__() + f"\n  ensemble    the median of {count} fits" * (count > 1)

    @overload
    def state(self, past: Series) -> State: ...

    @overload
    def state(self, past: Sequence[Series]) -> list[State]: ...

    def state(self, past: Records) -> State | list[State]:
        """Return the `State` at the last time of `past`, estimated from all of its outputs."""
        records, values = self._check_records(past), []
        request = SimulationRequest(records, [0 if r.y is None else len(r) for r in records])
        for member in self.members:
            plan = member._plan(request)
            values.append(member._solve(plan, plan.grid.last_nodes).states)
        states = [join_states([State(x[i], r) for x in values]) for i, r in enumerate(records)]
        return states[0] if isinstance(past, Series) else states

    def rest(self, y: ArrayLike | None = None, u: ArrayLike | None = None) -> State:
        """Return the `State` after the outputs have long been `y` and the inputs `u`.

        Args:
            y, u: A number, or one for each channel, in order or by name. Whichever is omitted is
                solved for, so that the model is in equilibrium. With neither, the inputs are zero.

        Raises:
            DataError: The model has no equilibrium there.
        """
        levels = self._check_levels(y, u, np.zeros(self.layout.input_count))
        members, models, errors = self.members, {}, []
        for index, member in enumerate(members):
            try:
                models[index] = member._linearize_at(levels)
            except DataError as error:
                errors.append(error)
        if 2 * len(errors) >= len(members):
            raise errors[0]
        # A member without an equilibrium there takes the levels at which the others rest.
        levels = np.median([np.append(model.y, model.u) for model in models.values()], axis=0)
        rests = [(m, models.get(i) or m._linearize_at(levels)) for i, m in enumerate(members)]
        return join_states([member._to_rest_state(model) for member, model in rests])

    def linearize(self, y: ArrayLike | None = None, u: ArrayLike | None = None) -> StateSpace:
        """Return the matrices `(A, B, C, D)` about `rest(y, u)`, memory included.

        With neither level, the inputs are at their training means. The result also has `poles`,
        `state_names`, and the operating point `x`, `u` and `y`.
        """
        means = self.layout.offsets[self.layout.output_count :]
        return self._linearize_at(self._check_levels(y, u, means))

    def plot_bode(self, y: ArrayLike | None = None, u: ArrayLike | None = None) -> Figure:
        """Return a Bode plot of `linearize(y, u)`, up to the Nyquist frequency."""
        if not self.layout.input_names:
            self._raise_unsupported("plot_bode without inputs")
        linear, nyquist = self.linearize(y, u), np.pi / self.layout.interval
        slowest = np.clip(np.abs(linear.poles).min(), 1e-4 * nyquist, 0.1 * nyquist)
        omega = np.geomspace(slowest / 10, nyquist, 300)
        return diagnostics.plot_bode(self, omega, linear.response(omega))

    def problem(
        self, series: Series, warmup: int | None = None, initial: State | None = None
    ) -> Any:
        """Return the `ODEProblem` that `simulate` solves, for diffeqpy's solvers and callbacks.

        Its time and its leading states, the outputs or the named states, are in the user's units.
        """
        series = self._check_record("problem", series, warmup)
        states = initial and self._split_state(initial)[:1]
        request = SimulationRequest([series], [warmup], states or None, None, "sciml")
        plan, p = self.members[0]._plan(request), self._get_system_parameters()
        system, count = plan.system, len(plan.system.output_states)
        with system.open(plan.backend, plan.grid, plan.segments) as problem:
            times = problem.get_solver_times(p) * system.time_unit + plan.start_times[0]
            if len(times) < 2:
                raise DataError(f"warmup={plan.warmups[0]} leaves nothing to solve. Shorten it.")
            # Solvers compare times exactly, so rounding must not move the samples.
            samples = plan.records[0].t[plan.grid.rows[0] >= plan.segments.first[0]]
            times[np.searchsorted((times[1:] + times[:-1]) / 2, samples)] = samples
            offsets, scales = system.offsets[:count], system.scales[:count]
            return SCIML.create_ode_problem(problem.id, p, times, offsets, scales)

    def _get_system_parameters(self) -> Array:
        return self.parameters

    def _get_analysis_system(self) -> ContinuousSystem:
        """Return the system as finitely many ODEs, if `system` is not."""
        return self.system

    def _to_rest_state(self, model: StateSpace) -> State:
        return State(model.x)

    def _linearize_at(self, levels: Array) -> StateSpace:
        system, p = self._get_analysis_system(), self._get_system_parameters()
        count = self.layout.output_count
        y, u = np.split((levels - system.offsets) / system.scales, [count])
        with system.open_without_data(self._select_backend(), count) as problem:
            return linearize_system(system, problem, p, find_equilibrium(system, problem, p, y, u))

    def _check_levels(self, y: ArrayLike | None, u: ArrayLike | None, default: ArrayLike) -> Array:
        """Return `[y; u]`, with NaN for unknown levels. If both are None, `u` is `default`."""
        layout, u = self.layout, default if y is None and u is None else u
        count, aliases = layout.output_count, layout.aliases
        y = to_constants(
            "y", order_sample("output", y, layout.output_names, aliases[:count]), count
        )
        ordered = order_sample("input", u, layout.input_names, aliases[count:])
        inputs = to_constants("u", ordered, layout.input_count)
        for channel, level in enumerate(() if u is None else inputs, len(y)):
            warn_caller(plausibility.describe_values(layout, channel, [np.array([level])]))
        return np.append(y, inputs)

    def _split_state(self, state: State) -> list[State]:
        parts = [state, *state.others] if isinstance(state, State) else []
        shapes = [(len(member.system.state_names),) for member in self.members]
        if [np.shape(part.values) for part in parts] != shapes:
            raise DataError("initial must come from this fit's state(past) or rest().")
        return [replace(part, others=()) for part in parts]

    def _plan(self, request: SimulationRequest, failures: Failures | None = None) -> SimulationPlan:
        """Find a single fit's initial states. `failures` is as in `simulate`."""
        system, records = self.system, request.records
        backend = self._select_backend(request.solver, request.engine)
        warmups = request.resolve_warmups(self._get_default_warmup)
        if request.initial is None:
            grid, errors = system.build_grid(records), {} if failures is None else failures
            p = self._get_system_parameters()
            segments = system.estimate_initial_states(backend, grid, records, warmups, p, errors)
            if errors and failures is None:
                raise errors[min(errors)]
            return SimulationPlan(system, backend, records, grid, segments, warmups)
        records, rows, placed = [*records], [0] * len(records), {}
        for index, (state, series) in enumerate(zip(request.initial, request.records, strict=True)):
            if state.past and series.t[0] > state.past.t[-1]:
                records[index], rows[index] = append_future(state.past, series), len(state.past) - 1
            else:
                placed[index] = state
        grid = system.build_grid(records)
        first = np.array([nodes[row] for nodes, row in zip(grid.rows, rows, strict=True)])
        values = np.array([state.values for state in request.initial])
        segments = Segments.from_states(first, grid.last_nodes, values)
        system = system.with_input_history(grid, placed)
        return SimulationPlan(system, backend, records, grid, segments, warmups)

    def _solve(
        self, plan: SimulationPlan, save_indices: Indices | None = None, **options: Any
    ) -> Solution:
        system, backend, _, grid, segments, _ = plan
        p, options["start_times"] = self._get_system_parameters(), plan.start_times
        return simulate(system, p, backend, grid, segments, save_indices, **options)

    def _get_default_warmup(self, series: Series) -> int:
        return self.system.get_default_warmup(series, self._lead)

    @cached_property
    def _lead(self) -> float:
        """An ensemble needs the longest warm-up of its members."""
        return max(member.system.get_lead(member.parameters) for member in self.members)

    def _simulate(self, request: SimulationRequest) -> list[Array]:
        if not self.other_members:
            return self._simulate_member(request, None)
        return [np.median(y, axis=0) for y in self._simulate_members(request)]

    def _simulate_member(
        self, request: SimulationRequest, failures: Failures | None
    ) -> list[Array]:
        if request.initial:
            request = replace(request, initial=[self._split_state(s)[0] for s in request.initial])
        plan = self._plan(request, failures)
        y, count = np.full_like(plan.grid.y, np.nan), plan.grid.y.shape[1]
        outputs, system = self._solve(plan, failures=failures).outputs, plan.system
        with np.errstate(over="ignore"):  # In the records among `failures`.
            y[plan.segments.get_nodes()] = outputs * system.scales[:count] + system.offsets[:count]
        results = []
        for rows, record, warmup in zip(plan.grid.rows, request.records, plan.warmups, strict=True):
            results.append(y[rows[-len(record) :]])
            results[-1][:warmup] = np.nan
        return results

    def _simulate_members(self, request: SimulationRequest) -> list[Array]:
        """Return, for each record, the outputs of the members that can simulate it."""
        states = [self._split_state(state) for state in request.initial or ()]
        request = replace(request, warmups=request.resolve_warmups(self._get_default_warmup))
        runs, failures = [], list[Failures]()
        for index, member in enumerate(self.members):
            own_request = replace(request, initial=[parts[index] for parts in states] or None)
            failures.append({})
            runs.append(member._simulate_member(own_request, failures[-1]))
        return stack_successful_runs(runs, failures)

    def _forecast_quantiles(
        self, records: list[Series], warmups: list[int], quantiles: Sequence[float]
    ) -> list[Array]:
        if self.validation_errors is None:
            call = "forecasts with quantiles, unless it has restarts or model selection"
            self._raise_unsupported(call)
        levels = validate_quantiles(arrays.to_array("quantiles", quantiles).ravel().tolist())
        errors = self.validation_errors * self.layout.scales[: len(self.validation_errors)]
        runs = self._simulate_members(SimulationRequest(records, warmups))
        pairs = zip(runs, warmups, strict=True)
        return [compute_quantiles(y[:, warmup:], errors, levels) for y, warmup in pairs]


def to_constants(name: str, values: ArrayLike | None, count: int) -> Array:
    """Return `count` finite numbers, or NaN if `values` is None."""
    if values is None:
        return np.full(count, np.nan)
    levels = arrays.to_array(name, values).ravel()
    if len(levels) not in (1, count) or len(levels) > count or not (np.abs(levels) < 1e100).all():
        raise DataError(f"{name} must be {count} finite number(s), not {values!r}.")
    return np.broadcast_to(levels, count)
