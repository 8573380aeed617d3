"""A fitted time-delay network."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from pyccnn import thresholds
from pyccnn.data.arrays import Array, to_lags
from pyccnn.data.grid import Grid
from pyccnn.engines.base import Engine
from pyccnn.engines.problem import Problem, Segments
from pyccnn.models.tdnn.model import TDNN, TDNNStructure
from pyccnn.results.discrete import DiscreteFit


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TDNNFit(DiscreteFit):
    model: TDNN

    @cached_property
    def structure(self) -> TDNNStructure:
        return self.model.build_structure(self.layout)

    @property
    def receptive_field(self) -> int:
        return self.structure.history_length

    def kernel(self, tau: ArrayLike) -> Array:
        """Return the taps nearest to `tau` over the interval Δ, shape (len(tau), units, channels).

        A unit computes `Σ K(jΔ) s(t - jΔ) Δ`, which tends to `∫ K(τ) s(t - τ) dτ` as Δ shrinks.
        The channels are the outputs and then the inputs. The first units add directly to the
        outputs, and the rest feed the network's first layer.
        """
        structure, scales = self.structure, np.array(self.layout.scales)
        count, weights = structure.output_count, structure.split_parameters(self.parameters)
        rows = weights["linear"] * scales[:count]
        if "layer0" in weights:
            rows = np.hstack([rows, weights["layer0"]])
        # The last lag stays zero, and serves every τ outside the window.
        taps = np.zeros((structure.history_length + 2, len(scales), rows.shape[1]))
        y_taps = taps[1 : 1 + structure.output_lag_count, :count]
        u_taps = taps[: 1 + structure.input_lag_count, count:]
        y_taps.flat, u_taps.flat = np.split(rows[1:].ravel(), [y_taps.size])
        lags = np.round(to_lags(tau) / self.layout.interval).clip(-1, len(taps) - 1)
        return taps[lags.astype(int)].transpose(0, 2, 1) / scales / self.layout.interval

    def _predict(self, grid: Grid, known_counts: list[int], engine: Engine) -> list[Array]:
        first, is_cold = grid.first_nodes, np.equal(known_counts, 0)
        for index in np.flatnonzero(~is_cold).tolist():
            is_observed = ~np.isnan(grid.y[grid.rows[index]]).all(1)
            first[index] += np.flatnonzero(is_observed)[-1]
        states = self.structure.build_states(grid, first)
        if is_cold.any():
            states[is_cold] = self._settle_states(states[is_cold], grid.u[first[is_cold]], engine)
        starts = Segments.from_states(first, grid.last_nodes, states)
        y = np.empty_like(grid.y)
        with Problem(engine, self.structure.to_request(), grid, starts, {}, 1.0) as problem:
            y[starts.get_nodes()] = problem.simulate(self.parameters).outputs
        return [y[rows[count:]] for rows, count in zip(grid.rows, known_counts, strict=True)]

    def _settle_states(self, states: Array, u: Array, engine: Engine) -> Array:
        """Return the steady state from each of `states`, under the constant inputs `u`."""
        length = thresholds.SETTLING_WINDOW_COUNT * self.structure.history_length
        t = np.tile(np.arange(float(length)), len(states))
        y = np.full((len(t), self.structure.output_count), np.nan)
        grid = Grid(t, np.repeat(u, length, 0), y, np.split(np.arange(len(t)), len(states)))
        runs = Segments.from_states(grid.first_nodes, grid.last_nodes, states)
        states, changes = states.copy(), np.full(len(states), np.inf)
        with Problem(engine, self.structure.to_request(), grid, runs, {}, 1.0) as problem:
            pending = np.arange(len(states))
            for attempt in range(thresholds.MAX_SETTLING_ROUND_COUNT):
                problem.set_segments(
                    Segments.from_states(grid.first_nodes, grid.last_nodes, states)
                )
                final = problem.simulate(self.parameters, pending, grid.last_nodes).states
                change = np.abs(final - states[pending]).max(1, initial=0)
                # An integrator or a limit cycle has no steady state.
                is_converging = change < thresholds.SETTLING_RATE * changes[pending]
                is_converging |= attempt == 0
                states[pending[is_converging]], changes[pending] = final[is_converging], change
                is_large = (change > thresholds.SETTLING_TOLERANCE) & np.isfinite(change)
                pending = pending[is_converging & is_large]
                if len(pending) == 0:
                    break
        return states
