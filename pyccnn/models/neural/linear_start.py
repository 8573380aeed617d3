"""Express a linear estimate as the initial parameters of a neural model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.polynomial import legendre
lazy from scipy import linalg

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.estimation.linear_model import LinearModel
from pyccnn.models.neural.model import NeuralModel
from pyccnn.systems import memory
from pyccnn.training.data import TrainingData


class LinearStart:
    """A linear estimate in the coordinates `z = [y - D u; hidden]`, with an encoder for them.

    Dead times become kernels on the inputs' memory. The encoder is a regression of the estimate's
    Kalman filter on the contexts.
    """

    def __init__(self, estimate: LinearModel, layout: Layout, data: TrainingData) -> None:
        self.estimate, self._layout, self._statistics = estimate, layout, data.statistics
        self.has_feedthrough = bool(estimate.D.any())
        self.has_dead_time = bool(estimate.dead_times.any())
        output_count, order = estimate.C.shape
        # Outputs that the states do not span get decaying states of their own.
        directions, singular_values, _ = np.linalg.svd(estimate.C)
        rank = np.sum(singular_values > thresholds.MIN_OUTPUT_RANK_RATIO * singular_values[0])
        C = np.hstack([estimate.C, directions[:, rank:]])
        transform = np.vstack([C, linalg.null_space(C).T])
        decay = data.statistics.characteristic_frequency * np.eye(output_count - rank)
        A = linalg.block_diag(estimate.A, -decay)
        self._A = transform @ np.linalg.solve(transform.T, A.T).T
        self._from_modes = transform[:, :order]
        self._offset = np.pad(estimate.offset, (0, len(transform) - output_count))
        self._window, self._order, self._encoder = self._fit_encoder(data)

    def build(
        self, model: NeuralModel, rng: np.random.Generator, **settings: Any
    ) -> tuple[NeuralModel, Array]:
        """Return `model` with the estimate's sizes, and parameters whose nonlinearity is zero."""
        layout, estimate = self._layout, self.estimate
        model = replace(model, feedthrough=self.has_feedthrough).fill_defaults(
            hidden=len(self._A) - len(estimate.C),
            window=self._window * layout.interval,
            order=self._order,
            output_memory=False,
            input_memory=self.has_dead_time,
            **settings,
        )
        model = model.resolve_defaults(layout, self._statistics)
        structure = model.build_structure(layout)
        p = structure.build_decay_target(structure.initialize_parameters(rng))
        weights = structure.split_parameters(p)
        linear, B = weights["linear"], self._from_modes @ estimate.B
        linear[0] = self._from_modes @ estimate.bias - self._A @ self._offset
        linear[1 : 1 + len(B)] = self._A.T
        for channel, dead_time in enumerate(estimate.dead_times):
            if dead_time:
                kernel = legendre.legvander(2 * dead_time / self._window - 1, self._order - 1)[0]
                linear[structure.get_memory_rows()[0, 0, channel]] = np.outer(kernel, B[:, channel])
            else:
                linear[1 + structure.state_count + channel] = B[:, channel]
        linear /= structure.rate
        weights["encoder"][:] = self._encoder
        if self.has_feedthrough:
            weights["readout.linear"][1 + len(B) :] = estimate.D.T
        return model, p

    def _list_memories(self) -> list[tuple[float, int]]:
        """Return the windows and orders to try, shortest first."""
        s, (output_count, state_count) = self._statistics, self.estimate.C.shape
        order = max(thresholds.LOW_ORDER, 2 + math.ceil(1.5 * state_count / output_count))
        if self.has_dead_time:
            window = max(self.estimate.dead_times.max(), s.encoder_window)
            order += round(
                thresholds.DEAD_TIME_ORDER_PER_RADIAN * window * s.characteristic_frequency
            )
            return [(window, min(order, round(window) + 2, thresholds.MAX_DEAD_TIME_ORDER))]
        longest = min(
            s.duration / thresholds.MIN_WINDOWS_PER_RECORD,
            thresholds.MAX_WARMUP_OBSERVATION_COUNT * s.observation_interval,
        )
        windows = sorted(
            {max(min(s.encoder_window * 2**k, longest), s.encoder_window) for k in range(4)}
        )
        return [(w, min(order, round(w) + 1, thresholds.MAX_DEAD_TIME_ORDER)) for w in windows]

    def _list_equilibria(self) -> tuple[Array, Array]:
        """Return states that span the equilibria, and their outputs and inputs."""
        m = self.estimate
        dynamics, observe = np.c_[m.A, m.B], np.c_[m.C, m.D]
        observe = np.vstack([observe, np.eye(m.B.shape[1], observe.shape[1], m.order)])
        directions = linalg.null_space(dynamics).T
        directions /= np.linalg.norm(directions @ observe.T, axis=1, keepdims=True) + 1e-12
        centre = np.linalg.lstsq(dynamics, -m.bias)[0]
        points = centre + np.vstack([0 * centre, directions, -directions])
        signals = points @ observe.T + np.pad(m.offset, (0, m.B.shape[1]))
        return points[:, : m.order] @ self._from_modes.T + self._offset, signals

    def _fit_encoder(self, data: TrainingData) -> tuple[float, int, Array]:
        """Return the shortest memory that reproduces the filter about as well as any."""
        grid, output_count = _take_excerpt(data.grid), len(self.estimate.C)
        states = self.estimate.estimate_states(grid) @ self._from_modes.T + self._offset
        memories = self._list_memories()
        nodes = np.flatnonzero(~np.isnan(grid.y).all(1))
        nodes = nodes[grid.t[nodes] >= min(memories[-1][0], np.median(grid.t[nodes]))]
        # An error in a state counts by its effect on the outputs over the next cycles.
        times = np.geomspace(1, data.lengths[-1], 12) - 1
        effects = np.vstack([linalg.expm(self._A * t)[:output_count] for t in times])
        # A record with few changes of input does not show the encoder every state of rest.
        rest_states, signals = self._list_equilibria()
        weights = np.ones((len(nodes) + len(signals), 1))
        weights[len(nodes) :] = math.sqrt(len(nodes) / len(signals))
        fits = []
        for window, order in memories:
            contexts = memory.build_contexts(
                data.engine, grid, window, order, nodes, with_inputs=self.has_feedthrough
            )
            levels = [signals[:, :output_count], memory.build_constant_memory(signals, order)]
            levels += [signals[:, output_count:]] * self.has_feedthrough
            contexts = np.vstack([contexts, np.hstack(levels)])
            targets = np.vstack([states[nodes], rest_states])
            targets[:, :output_count] -= contexts[:, :output_count]
            features = np.c_[np.ones(len(contexts)), contexts]
            encoder, error = _solve_ridge(weights * features, weights * targets, effects)
            fits.append((error, window, order, encoder))
        floor = thresholds.MAX_ENCODER_ERROR_RATIO * self.estimate.validation_error
        limit = np.fmax(thresholds.ENCODER_ERROR_SLACK * min(fit[0] for fit in fits), floor)
        return next((fit for fit in fits if fit[0] <= limit), fits[0])[1:]


def _take_excerpt(grid: Grid) -> Grid:
    """Return the first nodes of `grid`, which are enough for a regression."""
    rows = [nodes[nodes < thresholds.MAX_ENCODER_NODE_COUNT] for nodes in grid.rows]
    rows = [nodes for nodes in rows if len(nodes)]
    end = rows[-1][-1] + 1
    return Grid(grid.t[:end], grid.u[:end], grid.y[:end], rows)


def _solve_ridge(features: Array, targets: Array, effects: Array) -> tuple[Array, float]:
    """Return the weights with the least generalised cross-validation error, and that RMS error."""
    left, values, right = np.linalg.svd(features, full_matrices=False)
    projected, weighted = left.T @ targets, targets @ effects.T
    energies = np.sum((projected @ effects.T) ** 2, axis=1)
    shrinkages = values**2 / (values**2 + len(features) * np.logspace(-9, -1, 9)[:, None])
    squares = np.sum(weighted**2) - (shrinkages * (2 - shrinkages)) @ energies
    freedoms = np.maximum(
        1 - thresholds.RIDGE_FREEDOM_FACTOR * shrinkages.sum(1) / len(features), 1e-3
    )
    best = np.argmin(errors := np.sqrt(np.abs(squares) / weighted.size) / freedoms)
    gains = shrinkages[best] / np.maximum(values, 1e-300)
    return right.T @ (gains[:, None] * projected), float(errors[best])
