"""Rebuild the paper's kernels `K(τ, t)` and field `m(t, τ)` from Legendre coefficients."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike

from pyccnn.data import arrays
from pyccnn.data.arrays import Array
from pyccnn.data.layout import Layout
from pyccnn.models.neural.structure import Structure


@dataclass(frozen=True)
class Kernels:
    """The kernels with which the dynamics read one level of memory, in the user's units."""

    structure: Structure
    layout: Layout
    parameters: Array
    level: int = 0

    @property
    def windows(self) -> Array:
        return self.structure.compute_windows(self.parameters)[self.level] * self.layout.interval

    def evaluate(self, tau: ArrayLike, t: float) -> Array:
        """Return `K(τ, t)`, shape (len(tau), units, channels). It is zero outside the window."""
        fraction = arrays.to_lags(tau)[:, None] / self.windows
        basis = legendre.legvander(2 * np.clip(fraction, 0, 1) - 1, self.structure.order - 1)
        basis *= ((fraction >= 0) & (fraction <= 1 + 1e-12))[:, :, None]
        time_basis = self._evaluate_time_basis(t)[0]
        return np.einsum("tci,k,kuci->tuc", basis, time_basis, self._compute_coefficients())

    def compute_field(self, states: Array, t: Array, tau: ArrayLike) -> Array:
        """Return `m(t, τ)` for the `states` at the times `t`, shape (len(t), len(tau), units)."""
        structure, layout, channels = self.structure, self.layout, self.structure.memory_channels
        memory = states[:, structure.get_memory_rows()[0, self.level] - 1]
        memory = memory * np.array(layout.scales)[channels, None]
        memory[:, :, 0] += np.array(layout.offsets)[channels]
        # Gauss-Legendre quadrature on [0, τ] is exact for the product of the two polynomials.
        nodes, weights = legendre.leggauss(structure.order)
        windows = self.windows[channels, None]
        lags = np.clip(arrays.to_lags(tau)[:, None, None], 0, windows)
        basis = legendre.legvander(lags * (nodes + 1) / windows - 1, structure.order - 1)
        overlap = np.einsum("tcq,tcqi,tcqj->tcij", lags * weights / 2, basis, basis)
        w, time_basis = self._compute_coefficients()[:, :, channels], self._evaluate_time_basis(t)
        return np.einsum("tcij,kuci,ncj,nk->ntu", overlap, w, memory, time_basis, optimize=True)

    def _evaluate_time_basis(self, t: float | Array) -> Array:
        """Return the Legendre polynomials of the time, shape (times, terms)."""
        duration = self.structure.duration * self.layout.interval
        return legendre.legvander(2 * np.atleast_1d(t) / duration - 1, self.structure.time_degree)

    def _compute_coefficients(self) -> Array:
        """Return the `w` in `K = Σ wₖᵢ Pₖ(t) Pᵢ(τ)`, shape (terms, units, channels, order)."""
        structure, layout = self.structure, self.layout
        weights, order = structure.split_parameters(self.parameters), structure.order
        scales = np.append(layout.scales[: structure.output_count], np.ones(structure.hidden_count))
        matrix = weights["linear"] * scales * structure.rate / layout.interval
        if "layer0" in weights:
            matrix = np.hstack([matrix, weights["layer0"]])
        dense = np.moveaxis(matrix[structure.get_memory_rows()[:, self.level]], 3, 1)
        w = np.zeros((*dense.shape[:2], len(layout.scales), order))
        w[:, :, structure.memory_channels] = dense
        # A dense weight on cᵢ is ∫ K Pᵢ dτ = T wᵢ / (2i + 1).
        return w * (2 * np.arange(order) + 1) / (self.windows * layout.scales)[:, None]
