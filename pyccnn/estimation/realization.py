"""Estimate poles, output directions and a noise model from the covariance of lagged samples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
lazy from scipy import linalg, signal

from pyccnn.data.arrays import Array, Indices
from pyccnn.estimation.resampling import Mask, UniformData

type ComplexArray = NDArray[np.complex128]
type Method = Literal["arx", "cva", "ssarx"]

JITTER = 1e-11  # relative to unit variance; keeps noise-free covariances positive definite
MAX_ROW_COUNT = 8192  # bounds the work of one covariance
# Sampled feedback barely stabilises a faster pole. Such an estimate comes from acausal filtering.
MAX_UNSTABLE_POLE = 0.5
OBSERVER_LENGTH = 64  # past samples in a forecast's initial state; a power of 2


@dataclass(frozen=True)
class Modes:
    """The system `dz/dt = poles·z`, `y = Re(C z)`, with one pole of each conjugate pair.

    Attributes:
        gain: The change of `z` per innovation over `stride` samples, shape (modes, outputs).
        covariance: The innovations' covariance.
        observer: `z` as weights of past outputs, latest first, shape (modes, lags, outputs).
    """

    poles: ComplexArray
    C: ComplexArray
    gain: ComplexArray
    covariance: Array
    observer: ComplexArray
    stride: int

    @property
    def order(self) -> int:
        return len(self.poles) + int(np.count_nonzero(self.poles.imag))


def average_samples(values: Array, width: int) -> Array:
    """Return the causal moving average over `width` samples."""
    return signal.lfilter(np.ones(width) / width, [1.0], values, axis=0) if width > 1 else values


def select_windows(data: UniformData, usable: Mask, before: int, after: int) -> Indices:
    """Return each `k` whose samples from `k - before` to `k + after` are usable in one record."""
    rows, counts = np.arange(before, len(usable) - after), np.append(0, np.cumsum(~usable))
    is_usable = counts[rows + after + 1] == counts[rows - before]
    return rows[is_usable & (data.position[rows + after] >= before + after)]


def compute_covariance(
    data: UniformData, mask: Mask, lag_count: int, lead_count: int, stride: int, min_rows: int
) -> Array | None:
    """Return the covariance of the windows of [y, u] in `mask`, or None if under `min_rows` fit.

    A window has `lag_count` past and `lead_count` further averages of `stride` samples.
    """
    before, after = (lag_count + 1) * stride - 1, (lead_count - 1) * stride
    rows = select_windows(data, data.reliable & mask, before, after)
    if len(rows) < min_rows:
        return None
    if len(rows) > MAX_ROW_COUNT:  # random, because a fixed interval aliases with periodic inputs
        rows = np.random.default_rng(0).choice(rows, MAX_ROW_COUNT, replace=False)
    values = average_samples(np.hstack([data.y, data.drive]), stride)
    windows = values.take(rows[:, None] + stride * np.arange(-lag_count, lead_count), axis=0)
    windows = (windows - windows.mean(0)).reshape(len(rows), -1)
    return windows.T @ windows / len(rows) + JITTER * np.eye(windows.shape[1])


def regress(covariance: Array, regressors: Indices, targets: Indices) -> tuple[Array, Array]:
    """Return the least-squares weights (targets, regressors) and the residual covariance."""
    rows = covariance[regressors]
    weights = np.linalg.solve(rows[:, regressors], rows[:, targets]).T
    return weights, covariance[targets][:, targets] - weights @ rows[:, targets]


@dataclass(frozen=True)
class Realization:
    """Innovation models from the covariance of one window. `direct` lets u[k] explain y[k].

    "cva" is canonical variate analysis, and "ssarx" its variant for closed-loop data.
    """

    covariance: Array
    lag_count: int
    output_count: int
    input_count: int
    direct: bool
    method: Method

    @cached_property
    def _indices(self) -> tuple[Indices, Indices, Indices]:
        """The indices of the past, and of the future outputs and inputs by time."""
        index = np.arange(len(self.covariance)).reshape(-1, self.output_count + self.input_count)
        y, u = np.hsplit(index[self.lag_count :], [self.output_count])
        return index[: self.lag_count].ravel(), y, u

    @cached_property
    def _arx(self) -> tuple[Array, Array]:
        past, y, u = self._indices
        return regress(self.covariance, np.append(past, u[0, : self.direct * u.shape[1]]), y[0])

    @cached_property
    def _state_weights(self) -> Array:
        """The canonical variates of the past, by decreasing correlation with the future."""
        past, y, u = self._indices
        if self.method == "cva":
            joint = regress(self.covariance, u.ravel(), np.append(past, y))[1]
        else:  # SSARX: remove the ARX response to the future, which is unbiased in closed loop
            weights, channel_count = self._arx[0], y.shape[1] + u.shape[1]
            residual = np.zeros((*y.shape, len(self.covariance)))
            for lead, rows in enumerate(residual):
                size = lead * channel_count
                rows[:, len(past) : len(past) + size] = -weights[:, len(past) - size : len(past)]
                rows[:, y[lead]] = np.eye(y.shape[1])
                if self.direct:
                    rows[:, u[lead]] = -weights[:, len(past) :]
            transform = np.vstack([np.eye(len(past), len(self.covariance)), *residual])
            joint = transform @ self.covariance @ transform.T
        size = len(past)
        joint += JITTER * np.eye(len(joint))
        left, right = map(np.linalg.cholesky, (joint[:size, :size], joint[size:, size:]))
        correlation = linalg.solve_triangular(right, joint[size:, :size], lower=True)
        correlation = linalg.solve_triangular(left, correlation.T, lower=True)
        directions = np.linalg.svd(correlation, full_matrices=False)[0]
        return linalg.solve_triangular(left.T, directions).T

    def realize(self, order: int) -> tuple[Array, Array, Array, Array]:
        """Return A, C, the Kalman gain and the innovations' covariance."""
        past, y, u = self._indices
        p, m = self.output_count, self.input_count
        if self.method == "arx":  # the observer canonical form has lag_count·p states
            weights, covariance = self._arx
            gain = weights[:, : len(past)].reshape(p, -1, p + m)[:, ::-1, :p]
            gain = gain.transpose(1, 0, 2).reshape(-1, p)
            C = np.eye(p, len(gain))
            return np.eye(len(gain), k=p) + gain @ C, C, gain, covariance
        size = len(past) + p + m
        x, inputs, outputs, following = np.split(
            np.arange(2 * order + m + p), np.cumsum([order, m, p])
        )
        transform = np.zeros((2 * order + m + p, size))  # to x[k], u[k], y[k] and x[k + 1]
        transform[x, : len(past)] = transform[following, p + m :] = self._state_weights[:order]
        transform[inputs, u[0]] = transform[outputs, y[0]] = 1
        joint = transform @ self.covariance[:size, :size] @ transform.T
        weights, R = regress(joint, np.append(x, inputs[: m * self.direct]), outputs)
        update, Q = regress(joint, np.r_[x, inputs, outputs], following)
        C, F, gain = weights[:, x], update[:, x], update[:, outputs]
        # The regression's own observer F can be unstable if the order is too low.
        P = linalg.solve_discrete_are(F.T, C.T, (Q + Q.T) / 2, (R + R.T) / 2)
        return F + gain @ C, C, gain + F @ np.linalg.solve(C @ P @ C.T + R, C @ P).T, R


def convert_to_modes(
    A: Array, C: Array, gain: Array, covariance: Array, stride: int, stable: bool, integrator: bool
) -> Modes:
    """Convert an innovation model with a time step of `stride` samples to continuous time.

    A negative real eigenvalue becomes a conjugate pair. Poles are limited to a magnitude of π,
    and if `stable`, reflected into the left half-plane. `integrator` moves the slowest pole to 0,
    if it is real.
    """
    eigenvalues, vectors = np.linalg.eig(A)
    eigenvalues, vectors = eigenvalues.astype(complex), vectors.astype(complex)
    kept = eigenvalues.imag >= 0
    projection = (np.linalg.inv(vectors) * np.where(eigenvalues.imag > 0, 2, 1)[:, None])[kept]
    poles = np.log(np.abs(eigenvalues[kept]) + 1e-12) + 1j * np.abs(np.angle(eigenvalues[kept]))
    poles /= stride
    poles.real[(poles.real > 0) & (stable | (np.abs(poles) > MAX_UNSTABLE_POLE))] *= -1
    poles *= np.pi / np.maximum(np.abs(poles), np.pi)
    if integrator and not poles[slowest := np.argmin(np.abs(poles))].imag:
        poles[slowest] = 0
    response, power = gain, A - gain @ C
    while response.shape[1] < OBSERVER_LENGTH * len(C):
        response, power = np.hstack([response, power @ response]), power @ power
    observer = (projection @ response).reshape(len(poles), -1, len(C))
    return Modes(poles, C @ vectors[:, kept], projection @ gain, covariance, observer, stride)
