"""`pyccnn.solve` and its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyccnn._validation import check_choice
from pyccnn.data.arrays import Array
from pyccnn.data.series import Input, Series, match_equations
from pyccnn.data.signals import Signal
from pyccnn.engines.selection import select_engine
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DataError, SettingError
from pyccnn.models.equations.assembly import Assembly
from pyccnn.models.equations.initial_states import build_initial_segments
from pyccnn.models.equations.model import Equations, make_symbols
from pyccnn.models.equations.system import EquationsSystem
from pyccnn.symbolic.formula import Formula
from pyccnn.systems.base import Backend
from pyccnn.systems.simulation import simulate


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A solution. `trajectory["x"]` is the state or the output of that name.

    Attributes:
        t: The times, shape (samples,).
        x: The states, shape (samples, states).
        y: The outputs, shape (samples,) for one and else (samples, outputs).
        cost: The equations' cost, or None if they have none.
    """

    t: Array
    x: Array
    y: Array
    states: tuple[str, ...]
    outputs: tuple[str, ...]
    cost: float | None

    def __getitem__(self, name: str) -> Array:
        check_choice("state or output", name, self.states + self.outputs)
        if name in self.states:
            return self.x[:, self.states.index(name)]
        return self.y.reshape(len(self.t), -1)[:, self.outputs.index(name)]

    def __repr__(self) -> str:
        return (
            f"Trajectory({len(self.t)} samples from {self.t[0]:g} to {self.t[-1]:g}, "
            f"states {list(self.states)}, outputs {list(self.outputs)})"
        )


def solve(
    equations: Equations,
    t: ArrayLike,
    u: Input | Mapping[str, Any] | None = None,
    hold: str | None = None,
    *,
    initial: Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
    solver: Solver | str = "Tsit5",
    engine: str = "auto",
) -> Trajectory:
    """Solve equations from `t[0]`, and return the `Trajectory` at the times `t`.

    Args:
        equations: An `Unknown` in them stands for its value. For fitted ones, pass `fit.model`.
        u, hold: The inputs, as `Series` takes them, or as a dict by name. A number is a constant.
        initial: Other initial values, or histories as functions of `t`, for some states.
        parameters: Other values for some parameters.
        solver: A `Solver`, or a name, which is adaptive: reltol is 1e-8 above order 3, else 1e-6.
        engine: As in `pyccnn.fit`.

    Raises:
        SettingError, DataError: A name, `t` or `u` is invalid.
        DivergenceError, StepLimitError: The solver fails before `t[-1]`.
    """
    if not isinstance(equations, Equations):
        raise SettingError(
            f"equations must be Equations, not {type(equations).__name__}. For a fit, use "
            "fit.simulate(series), or solve(fit.model, t) if it is a fit of Equations."
        )
    for argument, kind, values, names in (
        ("initial", "state", initial, equations.states),
        ("parameters", "parameter", parameters, equations.parameters),
    ):
        if values is None:
            continue
        if not isinstance(values, Mapping):
            raise SettingError(f"{argument} must be a dict of values by name, not {values!r}.")
        for name in values:
            check_choice(kind, name, names)
        equations = equations.with_values(**values)
    series = Series(t, u=_build_inputs(equations, t, u), hold=hold)
    series, outputs = match_equations(series, (), equations.inputs), equations.outputs.names
    states = Formula.from_expressions(make_symbols(equations.states))
    count, costs = len(states.names) + len(outputs), equations.costs
    system = EquationsSystem(Assembly(equations), None, [states, equations.outputs], costs)
    chosen = Solver.coerce(solver)
    grid = system.build_grid([series])
    p = system.assembly.initialize_parameters()
    system.check_lags(p)
    backend = Backend(chosen, select_engine(engine, chosen))
    segments = build_initial_segments(grid, grid.first_nodes, grid.last_nodes)
    rows = simulate(system, p, backend, grid, segments).outputs[grid.rows[0]]
    x, y, cost_rows = np.split(rows, [len(states.names), count], axis=1)
    cost = cost_rows[:, 0].mean() if equations.cost else 0.0
    cost += cost_rows[-1, -1] if equations.final_cost else 0.0
    y = y[:, 0] if len(outputs) == 1 else y
    return Trajectory(series.t, x, y, states.names, outputs, float(cost) if costs else None)


def _build_inputs(equations: Equations, t: ArrayLike, u: Any) -> Any:
    def expand_constant(part: Any) -> Any:
        return Signal(t, np.full(np.shape(t), part), "zero") if np.isscalar(part) else part

    if not isinstance(u, Mapping):
        return expand_constant(u)
    for name in u:
        check_choice("input", name, equations.inputs)
    if missing := [name for name in equations.inputs if name not in u]:
        raise DataError(f"u has no entry for the input {missing[0]!r}.")
    parts = [expand_constant(u[name]) for name in equations.inputs]
    return [p if isinstance(p, Signal) or callable(p) else Signal(t, p) for p in parts] or None
