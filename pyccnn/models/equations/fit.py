"""Fitted equations."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyccnn._validation import check_choice
from pyccnn.analysis.equilibrium import StateSpace
from pyccnn.data import arrays
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.series import Series
from pyccnn.engines.solvers import Solver
from pyccnn.errors import SettingError
from pyccnn.models.equations.assembly import Assembly
from pyccnn.models.equations.model import Equations
from pyccnn.models.equations.system import EquationsSystem
from pyccnn.models.equations.trajectory import solve
from pyccnn.results.continuous import ContinuousFit
from pyccnn.symbolic.terms import Network, Term, Unknown
from pyccnn.systems.base import State
from pyccnn.systems.model import Model


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EquationsFit(ContinuousFit):
    """`model` holds the fitted values, so it can be solved, or changed and fitted again.

    A warm-up estimates the `Unknown` initial states from its outputs, and the known ones too if
    the outputs contradict them. By default there is none, unless an initial state is `Unknown`;
    then it is 50 samples, or half of a shorter series.

    Attributes:
        estimates: The value of each `Unknown`. With several records, an initial state has an array.
        standard_errors: Theirs: inf where the data do not determine a value, and NaN after a fit
            with a cost, or one that was stopped.
        record_digests, record_states: If an initial state is `Unknown`, each training record's
            `compute_digest` and fitted first state. Without a warm-up, it starts from there.
    """

    model: Equations
    estimates: dict[str, Any]
    standard_errors: dict[str, Any]
    record_digests: Indices = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    record_states: Array = field(default_factory=lambda: np.zeros((0, 0)))

    _has_fixed_steps = False

    def term(self, name: str, *arguments: ArrayLike) -> Array:
        """Evaluate the learned `Network` or `Spline` `name` at `arguments`, which are broadcast."""
        terms = {n: term for n, term in self.model.parameters.items() if isinstance(term, Term)}
        check_choice("learned term", name, terms)
        term, count = terms[name], self.model.count_term_inputs()[name]
        if isinstance(term, Network) and term.window is not None:
            raise SettingError(f"{name} depends on the past. Make it an output, and solve for it.")
        if len(arguments) != count:
            raise SettingError(f"{name} takes {count} argument(s), not {len(arguments)}.")
        points = np.broadcast_arrays(*(arrays.to_array("An argument", a) for a in arguments))
        inputs = [f"a{k}" for k in range(count)]
        table = Equations(
            lambda: 0, ["x"], inputs, {"f": term}, lambda f, **a: f(*(a[k] for k in inputs))
        )
        u = np.column_stack([point.ravel() for point in points])
        solver, engine = Solver("Euler", dt=1.0), self._select_backend().engine
        y = solve(table, np.arange(len(u)), u, "zero", solver=solver, engine=engine.name).y
        return y.reshape(points[0].shape + y.shape[1:])

    def check_continues(self, model: Model | None) -> None:
        def get_formulas(equations: Equations) -> list[Any]:
            return [equations.slopes, equations.outputs, equations.cost, equations.final_cost]

        if model is not None and not (
            isinstance(model, Equations)
            and get_formulas(model) == get_formulas(self.model)
            and all(
                isinstance(value, Unknown | Term) or value == self.model.parameters.get(name)
                for name, value in model.parameters.items()
            )
        ):
            raise SettingError(
                "start was fitted with other equations. Omit model=; or omit start=, and "
                "fit dataclasses.replace(start.model, ...)."
            )

    def __repr__(self) -> str:
        lines = [super().__repr__()]
        for name, values in self.estimates.items():
            pairs = zip(np.ravel(values), np.ravel(self.standard_errors[name]), strict=True)
            texts = [f"{x:.6g}" + ("" if np.isnan(e) else f" ± {e:.2g}") for x, e in pairs]
            label = f"initial {name}" if name in self.model.states else name
            lines.append(f"  {label:<11} {', '.join(texts[:4])}{', ...' * (len(texts) > 4)}")
        return "\n".join(lines)

    @cached_property
    def system(self) -> EquationsSystem:
        system = EquationsSystem(Assembly(self.model), self.layout)
        digests = self.record_digests.tolist()
        system.fitted_states = dict(zip(digests, self.record_states, strict=True))
        system.check_lags(system.assembly.initialize_parameters())
        return system

    def _get_system_parameters(self) -> Array:
        return self.system.assembly.initialize_parameters()

    def _get_analysis_system(self) -> EquationsSystem:
        return EquationsSystem(Assembly(self.model, shifts_inputs=False), self.layout)

    def _to_rest_state(self, model: StateSpace) -> State:
        """Start the equations from the named states, with a constant history."""
        values = dict(zip(self.model.states, model.x.tolist(), strict=False))
        system = EquationsSystem(Assembly(self.model.with_values(**values)), self.layout)
        series = Series([0.0], u=model.u[None] if len(model.u) else None)
        backend, grid = self._select_backend(), system.build_grid([series])
        p = self._get_system_parameters()
        segments = system.estimate_initial_states(backend, grid, [series], [0], p, {})
        return State(segments.contexts[0], inputs=model.u)
