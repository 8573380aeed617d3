"""A latent ODE and its records, open in an engine."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.base import Engine
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.solvers import Solver
from pyccnn.models.latent.model import LatentStructure
from pyccnn.systems import memory


def compute_initial_step(structure: LatentStructure, solver: Solver) -> float:
    dynamics = structure.dynamics
    if dynamics.memory_channels:
        return min(1 / dynamics.rate, solver.compute_stable_step(dynamics.window, dynamics.order))
    return 1 / dynamics.rate


class LatentProblem(Problem):
    """Its loss is the negative evidence lower bound of the scored nodes, given those before.

    Outputs are each channel's mean, and then the log of its noise's standard deviation. States
    are the Kullback-Leibler divergence, then `z`, then any memory.
    """

    def __init__(
        self, engine: Engine, structure: LatentStructure, grid: Grid, *args: Any, **options: Any
    ) -> None:
        """`args` and `options` are the solver, the step and the options of `Problem`."""
        self.structure, dynamics = structure, structure.dynamics
        self._memory = np.zeros((len(grid.t), 0))
        if dynamics.input_memory and dynamics.input_count:
            inputs, nodes = grid.with_outputs(grid.y[:, :0]), np.arange(len(grid.t))
            self._memory = memory.build_contexts(
                engine, inputs, dynamics.window, dynamics.order, nodes
            )
        node = grid.first_nodes[:1]
        grid = grid.with_outputs(np.hstack([grid.y, np.full_like(grid.y, np.nan)]))
        first = self.build_segments(node, node, node, np.zeros((1, structure.latent_count)), False)
        super().__init__(engine, structure.to_request(), grid, first, *args, **options)

    def build_segments(
        self, first: Indices, scored: Indices, last: Indices, draws: Array, use_posterior: ArrayLike
    ) -> Segments:
        """Return segments that start `draws` standard deviations from the mean of `z`.

        That Gaussian is inferred from the nodes before `scored`, and if `use_posterior` from all.
        """
        contexts = np.column_stack([np.full(len(first), use_posterior), draws, self._memory[first]])
        return Segments(first, scored, last, contexts, encoded=True)

    def simulate_draws(
        self, p: Array, first: Indices, scored: Indices, last: Indices, draws: Array
    ) -> list[Array]:
        """Return each segment's outputs, shape (count, nodes, outputs), for `draws` of the prior.

        `draws` has shape (segments, count, latent).
        """
        count = draws.shape[1]
        ends = np.cumsum(count * (last - first + 1))
        first, scored, last = np.repeat([first, scored, last], count, axis=1)
        self.set_segments(
            self.build_segments(first, scored, last, draws.reshape(len(first), -1), False)
        )
        outputs = self.simulate(p).outputs
        return [part.reshape(count, -1, outputs.shape[1]) for part in np.split(outputs, ends[:-1])]

    def infer_draws(self, p: Array, first: Indices, scored: Indices, last: Indices) -> Array:
        """Return the posterior means, standardised by the prior."""
        latent, save_indices = self.structure.latent_count, np.unique(first)

        def encode(draw: float, ends: Indices, use_posterior: bool) -> Array:
            draws = np.full((len(first), latent), draw)
            self.set_segments(self.build_segments(first, scored, ends, draws, use_posterior))
            counts = save_indices.searchsorted(ends, "right") - save_indices.searchsorted(first)
            states = self.simulate(p, save_indices=save_indices).states
            return states[np.cumsum(counts) - counts, 1 : 1 + latent]

        mean = encode(0.0, first, False)
        std = np.maximum(encode(1.0, first, False) - mean, 1e-12)
        return (encode(0.0, last, True) - mean) / std
