"""All that training, simulation and analysis know of a model."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.series import Series
from pyccnn.engines import steps
from pyccnn.engines.base import Engine
from pyccnn.engines.messages import SystemRequest
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.solvers import Solver
from pyccnn.errors import Error

type Failures = dict[int, Error]


class Backend(NamedTuple):
    solver: Solver
    engine: Engine


@dataclass(frozen=True)
class State:
    """A value for `initial=`, from `fit.state(past)` or `fit.rest()`.

    If a series begins after `past` ends, the model runs on from there. Otherwise the state is
    placed at the series' first time.

    Attributes:
        values: In the model's own units, shape (states,).
        past: The record at whose last time the state holds.
        inputs: The constant inputs of a state at rest, in the model's own units.
        others: The states of an ensemble's other members.
    """

    values: Array
    past: Series | None = None
    inputs: Array | None = None
    others: tuple[State, ...] = ()


@dataclass(frozen=True)
class Accuracy:
    """Halving `step` changes the outputs by under `tolerance` over `span`, in the model's units."""

    step: float
    tolerance: float
    span: float


class Prior(NamedTuple):
    """The regularisation of the parameters; see `SegmentObjective`."""

    weights: Array | float = 1.0
    mean: Array | float = 0.0
    projection: Any = None


class System:
    """A model with every size chosen. Its methods take the parameter vector as `p`.

    Attributes:
        time_unit: The model's unit of time, in the user's units.
        has_encoder: Whether Julia maps a context to the first state. Otherwise they are equal.
        has_learned_contexts: Whether `build_contexts` depends on `p`.
    """

    parameter_count: int
    time_unit: float = 1.0
    has_encoder, has_learned_contexts = True, False

    def to_request(self) -> SystemRequest:
        """Return the fields from which Julia builds the system."""
        raise NotImplementedError

    def resolve_solver(self, solver: Solver) -> Solver:
        """Return what `solver` means for this system, if it is given by name alone."""
        return solver

    def get_max_step(self, p: Array, solver: Solver) -> float:
        return math.inf

    def open(
        self,
        backend: Backend,
        grid: Grid,
        segments: Segments,
        dt: float | None = None,
        **options: Any,
    ) -> Problem:
        """Open a `Problem`, which takes the `options`. By default a step is a whole interval."""
        solver = self.resolve_solver(backend.solver)
        dt = dt or self.get_default_step(solver)
        return Problem(backend.engine, self.to_request(), grid, segments, solver, dt, **options)

    def get_default_step(self, solver: Solver) -> float:
        return steps.get_user_step(solver, self.time_unit) or math.inf

    # Multiple shooting needs the methods below.

    def build_contexts(self, engine: Engine, grid: Grid, nodes: Indices, p: Array) -> Array:
        """Return what the system reads of the measured past at each of `nodes`."""
        raise NotImplementedError

    def get_lead(self, p: Array) -> float:
        """Return the duration of the past that a context needs."""
        return 0.0

    def describe_contexts(self, p: Array) -> tuple[int, Hashable]:
        """Return a context's size, and a key that is equal for systems with equal contexts."""
        raise NotImplementedError

    def get_prior(self, initial_p: Array) -> Prior:
        return Prior()

    def get_scales(self, contexts: Array) -> Array | float:
        """Return each parameter's typical size."""
        return 1.0

    def get_encoder_mask(self) -> NDArray[np.bool_] | None:
        """Return which parameters map a context to the first state, if any do."""
        return None


class ContinuousSystem(System):
    """`dx/dt = f(x, u, t)` and `y = h(x, u, t)`, where a signal is `(value - offset) / scale`.

    Attributes:
        offsets, scales: For the outputs and then the inputs.
        accuracy: What training found of the fixed step, if it used one.
        output_limit: The magnitude beyond which an output has diverged.
        output_states: The indices of the states that are outputs.
        has_state_jumps: Whether `f` is discontinuous in `x`.
    """

    state_names: tuple[str, ...]
    offsets: Array
    scales: Array
    output_states: Indices
    accuracy: Accuracy | None = None
    output_limit: float = thresholds.DIVERGENCE_LIMIT
    has_state_jumps = False
    divergence_hint = "Check that the inputs have the units and range of the training data."

    def build_grid(self, records: list[Series]) -> Grid:
        raise NotImplementedError

    def get_default_warmup(self, series: Series, lead: float) -> int:
        """Return the number of leading samples that determine the state, given `get_lead`."""
        raise NotImplementedError

    def estimate_initial_states(
        self,
        backend: Backend,
        grid: Grid,
        records: list[Series],
        warmups: list[int],
        p: Array,
        failures: Failures,
    ) -> Segments:
        """Return a segment for each record, which reads no output after the record's warm-up."""
        raise NotImplementedError

    def guess_equilibrium(self, y: Array, u: Array) -> tuple[Array, Array]:
        """Return `[x; u]` near an equilibrium, and its typical sizes. Unknown levels are NaN."""
        raise NotImplementedError

    def with_input_history(self, grid: Grid, states: dict[int, State]) -> Self:
        """Return the system for records that start from `states` whose past is not in `grid`."""
        return self

    def check_solution(
        self, backend: Backend, grid: Grid, segments: Segments, p: Array, outputs: Array
    ) -> None:
        """Raise an error if `outputs` are inaccurate for a reason other than the solver's step."""

    def open_without_data(self, backend: Backend, output_count: int) -> Problem:
        """Open a problem for `linearize` and `observe`."""
        u, y = np.zeros((2, len(self.scales) - output_count, 1)), np.zeros((2, output_count))
        grid, x = Grid(np.arange(2.0), u, y, [np.arange(2)]), np.zeros((1, len(self.state_names)))
        return self.open(backend, grid, Segments.from_states(grid.first_nodes, grid.first_nodes, x))
