"""The measured past, as the Legendre coefficients from which a model starts."""

import numpy as np

from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.base import Engine
from pyccnn.engines.messages import build_transport_request
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.selection import EMBEDDED
from pyccnn.engines.solvers import Solver

# This is part of reading the data, so it must not change with the solver or the engine.
_SOLVER = Solver("Tsit5")


def build_constant_memory(values: Array, order: int) -> Array:
    """The memory of signals that have always had `values`, shape (..., channels)."""
    return np.kron(values, np.eye(order)[0])


def compute_step(windows: Array, order: int) -> float:
    """The step with which memories are measured."""
    return 0.5 * _SOLVER.compute_stable_step(windows.min(initial=np.inf), order)


def build_contexts(
    engine: Engine,
    grid: Grid,
    window: float | Array,
    order: int,
    nodes: Indices,
    *,
    with_inputs: bool = False,
) -> Array:
    """For each of `nodes`: the outputs, each channel's memory, and optionally the inputs.

    `window` is one for all, or has shape (levels, channels). Before its record begins, a signal
    is taken to have been constant.
    """
    signals = grid.interpolants
    windows = np.ones((1, channels := signals.shape[1])) * window
    start = build_constant_memory(np.tile(signals[grid.first_nodes, :, 0], len(windows)), order)
    save_indices, back = np.unique(nodes, return_inverse=True)
    system = build_transport_request(channels, order, windows.ravel())
    inputs = Grid(grid.t, signals, grid.y[:, :0], grid.rows)
    segments = Segments.from_states(grid.first_nodes, grid.last_nodes, start)
    integrator = EMBEDDED.build_integrator_request(_SOLVER)
    with Problem(
        engine, system, inputs, segments, integrator, compute_step(windows, order)
    ) as problem:
        memory = problem.simulate(np.zeros(0), save_indices=save_indices).states
    outputs, current = np.hsplit(signals[nodes, :, 0], [grid.y.shape[1]])
    return np.hstack([outputs, memory[back], *[current] * with_inputs])
