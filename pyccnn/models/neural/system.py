"""A CCNN or a neural ODE as a continuous system, in standardised units and sample intervals."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.analysis.equilibrium import find_equilibrium
from pyccnn.data.arrays import Array, Indices, to_columns
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.engines.base import Engine
from pyccnn.engines.messages import SystemRequest
from pyccnn.engines.problem import Segments
from pyccnn.engines.selection import SCIML
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DataError
from pyccnn.models.neural.model import NeuralModel
from pyccnn.systems import memory
from pyccnn.systems.base import Accuracy, Backend, ContinuousSystem, Failures, Prior


class NeuralSystem(ContinuousSystem):
    """`max_step` is the step that training found accurate, if it chose one."""

    divergence_hint = (
        f"{ContinuousSystem.divergence_hint} If so, omit dt, or train on longer segments."
    )

    def __init__(
        self,
        model: NeuralModel,
        layout: Layout,
        accuracy: Accuracy | None = None,
        max_step: float | None = None,
    ) -> None:
        self.model = model
        self.layout = layout
        self.accuracy = accuracy
        structure = model.build_structure(layout)
        if model.network is not None:
            key, weights = SCIML.register_lux_network(
                model.network, structure.feature_count, structure.learned_state_count, 0
            )
            structure = replace(structure, network=(key, len(weights)))
        self.structure = structure
        self.parameter_count = structure.parameter_count
        self._max_step = max_step or 1 / structure.rate
        self.offsets = np.array(layout.offsets)
        self.scales = np.array(layout.scales)
        self.time_unit = layout.interval
        self.output_states = np.arange(structure.output_count)
        self.has_learned_contexts = structure.learn_window
        channels = [
            (layout.output_names + layout.input_names)[c] for c in structure.memory_channels
        ]
        self.state_names = (
            *(layout.output_names if not structure.readout_width else ()),
            *(
                f"hidden[{i}]"
                for i in range(
                    structure.learned_state_count
                    if structure.readout_width
                    else structure.hidden_count
                )
            ),
            *(
                f"memory[{level}, {name}, {i}]"
                for level in range(structure.level_count)
                for name in channels
                for i in range(structure.order)
            ),
        )

    def initialize_parameters(self, rng: np.random.Generator) -> Array:
        structure, p = self.structure, self.structure.initialize_parameters(rng)
        if self.model.network is not None:
            arguments = (
                self.model.network,
                structure.feature_count,
                structure.learned_state_count,
                int(rng.integers(2**32)),
            )
            structure.split_parameters(p)["network"][:, 0] = SCIML.register_lux_network(*arguments)[
                1
            ]
        return p

    def to_request(self) -> SystemRequest:
        return self.structure.to_request()

    def get_max_step(self, p: Array, solver: Solver) -> float:
        shortest = self.structure.compute_windows(p)[0, self.structure.memory_channels].min(
            initial=np.inf
        )
        return min(self._max_step, solver.compute_stable_step(shortest, self.structure.order))

    def build_contexts(self, engine: Engine, grid: Grid, nodes: Indices, p: Array) -> Array:
        windows, order = self.structure.compute_windows(p), self.structure.order
        with_inputs = self.structure.feedthrough_count > 0
        return memory.build_contexts(engine, grid, windows, order, nodes, with_inputs=with_inputs)

    def get_lead(self, p: Array) -> float:
        return thresholds.LEAD_WINDOW_COUNT * float(self.structure.compute_windows(p).max())

    def describe_contexts(self, p: Array) -> tuple[int, Hashable]:
        structure = self.structure
        size = structure.get_shapes()["encoder"][0] - 1
        return size, (structure.compute_windows(p).tobytes(), structure.order, size)

    def get_prior(self, initial_p: Array) -> Prior:
        return Prior(
            self.structure.build_decay_weights(),
            self.structure.build_decay_target(initial_p),
            self.structure.build_projection(),
        )

    def get_scales(self, contexts: Array) -> Array:
        return self.structure.compute_metric(contexts) ** -0.5

    def get_encoder_mask(self) -> NDArray[np.bool_]:
        mask = np.zeros(self.parameter_count, dtype=bool)
        self.structure.split_parameters(mask)["encoder"][:] = True
        return mask

    def build_grid(self, records: list[Series]) -> Grid:
        return self.layout.build_grid(records)

    def get_default_warmup(self, series: Series, lead: float) -> int:
        """Return the samples that fill the memory, or half of a record that is too short."""
        assert series.y is not None
        is_observed = ~np.isnan(to_columns(series.y))
        start = series.t[is_observed.argmax(0).max()]
        row = np.searchsorted(
            series.t, start + min(lead * self.time_unit, (series.t[-1] - start) / 2)
        )
        # The model starts from an observation, so the warm-up ends on one.
        later = np.flatnonzero(is_observed[row:-1].any(1))
        return int(row + later[0] + 1 if len(later) else min(row + 1, len(series) - 1))

    def estimate_initial_states(
        self,
        backend: Backend,
        grid: Grid,
        records: list[Series],
        warmups: list[int],
        p: Array,
        failures: Failures,
    ) -> Segments:
        """A record starts at the last observation in its warm-up, or else at rest."""
        first, is_observed = grid.first_nodes, ~np.isnan(grid.y).all(1)
        for index, (rows, warmup) in enumerate(zip(grid.rows, warmups, strict=True)):
            if len(observed := rows[:warmup][is_observed[rows[:warmup]]]):
                first[index] = observed[-1]
            elif warmup:
                raise DataError(
                    f"No output is observed in the first {warmup} samples of series {index}, so "
                    "the model has no initial state. Use a longer warmup=, or initial=."
                )
        past = grid.truncate(first)
        points = Segments(
            past.last_nodes,
            past.last_nodes,
            past.last_nodes,
            self.build_contexts(backend.engine, past, past.last_nodes, p),
            encoded=True,
        )
        with self.open(backend._replace(solver=Solver("Tsit5")), past, points) as problem:
            states = problem.simulate(p, save_indices=past.last_nodes).states
            y = np.full(grid.y.shape[1], np.nan)
            for index in np.flatnonzero(np.equal(warmups, 0)).tolist():
                try:
                    states[index] = find_equilibrium(
                        self, problem, p, y, grid.u[first[index], :, 0]
                    )[: states.shape[1]]
                except DataError as error:
                    failures[index] = error
        return Segments.from_states(first, grid.last_nodes, states)

    def guess_equilibrium(self, y: Array, u: Array) -> tuple[Array, Array]:
        structure, levels = self.structure, np.nan_to_num(np.append(y, u))
        memories = memory.build_constant_memory(
            np.tile(levels[structure.memory_channels], structure.level_count), structure.order
        )
        guess = np.concatenate(
            [levels[: len(y)], np.zeros(structure.hidden_count), memories, levels[len(y) :]]
        )
        return guess, np.ones(len(guess))
