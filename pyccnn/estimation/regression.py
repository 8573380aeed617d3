"""Fit B, D, the bias and the offset of continuous-time modes by generalised least squares."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
lazy from scipy import signal

from pyccnn.data.arrays import Array, Indices
from pyccnn.estimation.realization import ComplexArray, Modes
from pyccnn.estimation.resampling import Mask, UniformData

PRIOR_STD = 3.0  # of one regressor's contribution to a unit-variance output; limits cancellation
MIN_VARIANCE = 1e-10  # of the residuals; keeps noise-free problems well conditioned
WHITENING_ORDER = 4  # of the autoregressive noise model; covers drift and one resonance

_nodes, _weights = np.polynomial.legendre.leggauss(8)  # exact to rounding for |pole| ≤ π
QUADRATURE_NODES, QUADRATURE_WEIGHTS = (_nodes + 1) / 2, _weights / 2


@dataclass(frozen=True)
class Solution:
    """`B` and `D` end with a column for the constant 1. `states` is (modes, samples)."""

    B: ComplexArray
    D: Array
    states: ComplexArray
    residuals: Array


@dataclass(frozen=True)
class RowGroup:
    """The `rows` of one record that observe `outputs`, and which windows of them have no gap."""

    outputs: list[int]
    rows: Indices
    contiguous: Mask


def group_rows(data: UniformData, mask: Mask) -> list[list[RowGroup]]:
    """Group each record's samples in `mask` by outputs with the same observation times."""
    records = []
    for record in data.records:
        patterns: dict[bytes, list[int]] = {}
        for output, column in enumerate(data.observed[record].T):
            patterns.setdefault(column.tobytes(), []).append(output)
        groups = []
        for outputs in patterns.values():
            rows = record.start + np.flatnonzero(data.observed[record, outputs[0]] & mask[record])
            spans = rows[WHITENING_ORDER:] - rows[:-WHITENING_ORDER]
            groups.append(
                RowGroup(outputs, rows, spans < 4 * np.median(spans if len(spans) else 0))
            )
        records.append(groups)
    return records


def simulate_modes(data: UniformData, poles: ComplexArray) -> ComplexArray:
    """Return each mode's exact response to each input, to a constant 1 and to an initial state.

    The shape is (modes, inputs + 2, samples). The state is not reset between records, since the
    fitted initial states absorb it.
    """
    count, inputs, terms = data.pieces.shape
    kernel = np.exp(np.outer(poles, 1 - QUADRATURE_NODES)) * QUADRATURE_WEIGHTS
    integrals = kernel @ QUADRATURE_NODES[:, None] ** np.arange(terms)
    responses = np.zeros((len(poles), inputs + 2, count), complex)
    responses[:, :inputs] = np.tensordot(integrals, data.pieces.T, 1)
    responses[:, inputs] = integrals[:, :1]
    for pole, rows in zip(poles, responses, strict=True):
        # An unstable mode is integrated backwards, so that its response is bounded.
        direction = -1 if pole.real > 0 else 1
        factor, forced = np.exp(direction * pole), rows[:-1, ::direction]
        forced[:] = signal.lfilter([0, 1] if direction > 0 else [-factor], [1, -factor], forced)
        length = int(min(count, 30 / (abs(pole.real) + 1e-9)))  # e^-30 is negligible
        decay = np.exp(direction * pole * np.arange(length))
        for record in data.records:
            free = rows[-1, record][::direction]
            free[:length] = decay[: len(free)]
    return responses


class Regression:
    """The least-squares problem in B, D and the initial states, for fixed `modes`.

    Column i of its design matrix is Σⱼ signals[index[j, i]] ⊗ directions[:, j, i], so the normal
    equations follow from the signals' moments at a cost that is independent of the output count.
    """

    def __init__(self, data: UniformData, modes: Modes, feedthrough: bool) -> None:
        self.data, self.modes = data, modes
        self.responses = simulate_modes(data, modes.poles)
        (_, width, count), outputs = self.responses.shape, len(modes.C)
        self.direct = np.c_[data.u[:, : data.u.shape[1] * feedthrough], np.ones(count)]
        flat = self.responses.reshape(-1, count)
        self.pairs = np.flatnonzero(np.repeat(modes.poles.imag != 0, width))
        self.signals = np.vstack([flat.real, flat.imag[self.pairs], self.direct.T, data.y.T])

        # The columns are Re B, Im B of conjugate pairs, D and the outputs themselves.
        size, direct_count = len(flat) + len(self.pairs), self.direct.shape[1]
        source, partner = np.append(np.arange(len(flat)), self.pairs), np.arange(len(flat))
        partner[self.pairs] = np.arange(len(flat), size)
        others = size + np.append(
            np.arange(outputs * direct_count) % direct_count, direct_count + np.arange(outputs)
        )
        self.index = np.concatenate([source, others, partner[source], others])
        vectors = modes.C[:, source // width] * np.where(np.arange(size) < len(flat), 1, 1j)
        unit = np.hstack([np.repeat(np.eye(outputs), direct_count, 1), np.eye(outputs)])
        imaginary = -vectors.imag * (partner != np.arange(len(flat)))[source]
        self.directions = np.hstack([vectors.real, unit, imaginary, 0 * unit])

        power = np.vecdot(flat, flat).real[source] / count * np.max(np.abs(vectors), axis=0) ** 2
        self.precision = np.append(power + 1e-100, np.ones(unit.shape[1])) / PRIOR_STD**2
        is_initial = np.append(source % width == width - 1, np.zeros(outputs * direct_count, bool))
        self.initial, self.shared = np.flatnonzero(is_initial), np.flatnonzero(~is_initial)

    def solve(self, records: list[list[RowGroup]], residuals: Array | None = None) -> Solution:
        """Minimise the simulation error, whitened by a noise model of `residuals` if given."""
        variance, whitener = self.modes.covariance.diagonal() + MIN_VARIANCE, None
        if residuals is not None:
            whitener, variance = _fit_whitener(residuals, records)
        directions, outputs = self.directions / np.sqrt(variance)[:, None], len(variance)
        size, split = len(self.precision), len(self.initial)
        order = np.concatenate([self.initial, self.shared])
        normal, eliminations = np.diag(np.append(self.precision[self.shared], 0))[:-1], []
        for groups in records:
            terms = np.zeros((2 * size, 2 * size))
            for group in groups:
                values = self.signals.take(group.rows, axis=1)
                if whitener is not None:
                    values = (
                        np.convolve(values.ravel(), whitener)[: values.size]
                        if values.size
                        else values
                    )
                    values = (
                        values.reshape(len(self.signals), -1)[:, WHITENING_ORDER:]
                        * group.contiguous
                    )
                vectors = directions[group.outputs]
                terms += (values @ values.T)[self.index][:, self.index] * (vectors.T @ vectors)
            gram = terms.reshape(2, size, 2, size).sum((0, 2))[order]
            gram = np.hstack([gram[:, order], gram[:, -outputs:].sum(1, keepdims=True)])
            gram.flat[:: len(order) + 2] *= 1 + 1e-12  # exceeds the rounding error
            block = gram[:split, :split] + np.diag(self.precision[self.initial])
            eliminations.append(np.linalg.solve(block, gram[:split, split:]))
            normal += gram[split:, split:] - gram[split:, :split] @ eliminations[-1]
        shared = np.linalg.solve(normal[:, :-1], normal[:, -1])

        parameters, (modes, width, count) = np.zeros(len(order)), self.responses.shape
        states, D_start = np.zeros((modes, count), complex), modes * width + len(self.pairs)
        for record, elimination in zip(self.data.records, eliminations, strict=True):
            parameters[order] = np.append(elimination[:, -1] - elimination[:, :-1] @ shared, shared)
            B = parameters[: modes * width].astype(complex)
            B.imag[self.pairs] = parameters[modes * width : D_start]
            states[:, record] = (B.reshape(modes, 1, width) @ self.responses[:, :, record])[:, 0]
        D = parameters[D_start:].reshape(outputs, -1)
        residuals = self.data.y - (self.modes.C @ states).real.T - self.direct @ D.T
        return Solution(B.reshape(modes, width)[:, :-1], D, states, residuals)


def _fit_whitener(residuals: Array, records: list[list[RowGroup]]) -> tuple[Array, Array]:
    """Return one whitening filter for all outputs, and each output's whitened variance."""
    lags, outputs = np.arange(WHITENING_ORDER + 1), residuals.shape[1]
    moments, counts = np.zeros((outputs, len(lags), len(lags))), np.ones((outputs, 1, 1))
    for group in chain.from_iterable(records):
        rows = group.rows[np.flatnonzero(group.contiguous) + lags[::-1, None]]
        windows = residuals.T[group.outputs].take(rows, axis=1)
        moments[group.outputs] += windows @ windows.mT
        counts[group.outputs] += rows.shape[1]
    moments = moments / counts + MIN_VARIANCE * np.eye(len(lags))
    pooled = np.sum(moments / moments[:, :1, :1], axis=0)
    whitener = np.append(1, -np.linalg.solve(pooled[1:, 1:], pooled[1:, 0]))
    return whitener, moments @ whitener @ whitener
