"""A continuous-time linear model and its Kalman filter."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
lazy from scipy import linalg, special

from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.piecewise import Piecewise, merge_knots

INITIAL_VARIANCE = 10.0  # of the states, which have about unit size


@dataclass(frozen=True)
class LinearModel:
    """dx/dt = A x + B u(t - dead_times) + bias, y = C x + D u(t) + offset, in a grid's units.

    `A` is block diagonal, with blocks of size 1 and 2, and the states have about unit size.

    Attributes:
        noise_gain: The change of `x` per innovation, shape (order, outputs).
        noise_covariance: The innovations' covariance, for samples at intervals of `noise_step`.
        output_validation_errors: Each output's RMS error in cross-validated forecasts, pooled over
            horizons of up to about 2%, 8% and 30% of a record. NaN if none was held out.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    bias: Array
    offset: Array
    dead_times: Array
    noise_gain: Array
    noise_covariance: Array
    noise_step: float
    output_validation_errors: Array

    @property
    def order(self) -> int:
        return len(self.A)

    @property
    def parameter_count(self) -> int:
        """The degrees of freedom of the transfer function."""
        return self.B.size + self.C.size + int(np.count_nonzero(self.D))

    @property
    def validation_error(self) -> float:
        """The RMS of `output_validation_errors`."""
        return float(np.sqrt(np.nanmean(self.output_validation_errors**2)))

    def estimate_states(self, grid: Grid) -> Array:
        """Return the state at each node, given its record's outputs up to and including that node.

        The shape is (nodes, order). Before a record starts, inputs equal their first value.
        """
        spans = map(slice, grid.first_nodes, grid.last_nodes + 1, strict=True)
        return np.concatenate([self._filter_record(grid.t[s], grid.u[s], grid.y[s]) for s in spans])

    def _filter_record(self, t: Array, u: Array, y: Array) -> Array:
        times, (order, inputs), terms = t, self.B.shape, u.shape[2]
        for dead_time in self.dead_times:
            times = merge_knots(times, t + dead_time)
        drive = np.zeros((len(times), inputs + 1, terms))
        drive[:, -1, 0] = 1
        for channel, dead_time in enumerate(self.dead_times):
            pieces = Piecewise(t + dead_time, u[:, [channel]]).resample(times)[:, 0]
            drive[:, channel] = pieces
            drive[times < dead_time - 1e-9, channel] = u[0, channel, 0] * np.eye(terms)[0]
        drive = (drive * special.factorial(np.arange(terms))).transpose(0, 2, 1)
        drive = drive.reshape(len(times), -1)
        nodes, targets = np.searchsorted(times, t), np.full((len(times), y.shape[1]), np.nan)
        targets[nodes] = y - u[:, :, 0] @ self.D.T - self.offset

        @lru_cache(256)
        def discretize(interval: float) -> list[Array]:
            generator = np.eye(order + drive.shape[1], k=inputs + 1)
            generator[:order] = 0
            generator[:order, : order + inputs + 1] = interval * np.c_[self.A, self.B, self.bias]
            return np.hsplit(linalg.expm(generator)[:order], [order])

        L, R, observed = self.noise_gain, self.noise_covariance, ~np.isnan(targets)
        Q, intervals = L @ R @ L.T, np.diff(times, prepend=times[0]).round(9)
        repeats = (np.diff(intervals, prepend=-1) == 0) & (observed == np.roll(observed, 1, 0)).all(
            1
        )
        x, P, states = np.zeros(order), INITIAL_VARIANCE * np.eye(order), []
        gain, is_steady, elapsed = np.zeros((order, 0)), False, 0.0
        for index, (interval, mask) in enumerate(zip(intervals, observed, strict=True)):
            if not (is_steady and repeats[index]):
                (F, G), C = discretize(interval), self.C[mask]
                # The innovation at each observation moves the state; unobserved ones diffuse it.
                elapsed += interval
                P = (
                    F @ P @ F.T
                    + Q * np.clip(elapsed - self.noise_step, 0, interval) / self.noise_step
                )
                previous, gain, is_steady = gain, np.zeros((order, 0)), False
                if len(C):
                    cross = P @ C.T + L @ R[:, mask]
                    gain = np.linalg.solve(C @ P @ C.T + R[mask][:, mask], cross.T).T
                    P, elapsed = P + Q - gain @ cross.T, 0.0
                    P = (P + P.T) / 2
                    is_steady = repeats[index] and (
                        np.abs(gain - previous).max() < 1e-6 * np.abs(gain).max()
                    )
            if index:
                x = F @ x + G @ drive[index - 1]
            x = x + gain @ (targets[index, mask] - C @ x)
            states.append(x)
        return np.array(states)[nodes]
