"""Refine a grid for equations: add nodes at their breakpoints, and channels for delayed inputs.

A time in a record is the complex key `record + 1j * t`. NumPy orders complex numbers
lexicographically, so one sort or search serves all records.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data import piecewise
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.messages import GridMessage, OpenProblem, ProblemRequest
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.protocol import Message
from pyccnn.models.equations.assembly import Assembly
from pyccnn.symbolic.switches import evaluate_nodes

type Keys = NDArray[np.complexfloating]

_DISTANT_PAST = -1e300


@dataclass(frozen=True)
class InputTable:
    """The inputs' polynomials `u` from each of the sorted `keys` to the next, as in a `Grid`."""

    keys: Keys
    u: Array

    @classmethod
    def from_grid(cls, grid: Grid) -> Self:
        return cls(grid.record_indices + 1j * grid.t, grid.u)

    def merge(self, other: InputTable) -> InputTable:
        keys = np.append(self.keys, other.keys)
        order = np.argsort(keys, kind="stable")
        return InputTable(keys[order], piecewise.concatenate_pieces([self.u, other.u])[order])

    def resample(self, keys: Keys, resolutions: Array) -> Array:
        """Return the polynomials for `keys`, a superset of `self.keys` up to rounding."""
        lengths, margins = _get_lengths(keys), resolutions[keys.real.astype(int)]
        margins = np.where(lengths > 0, np.minimum(lengths / 2, margins), margins)
        piece = np.searchsorted(self.keys, keys + 1j * margins, "right") - 1
        spans = _get_lengths(self.keys)[piece]
        spans[spans == 0] = np.inf
        shift = (keys.imag - self.keys.imag[piece]) / spans
        return piecewise.restrict_pieces(self.u, piece, shift, lengths / spans)


def _get_lengths(keys: Keys) -> Array:
    """Return the time to the next key, and zero for a record's last."""
    steps = np.diff(keys, append=keys[-1])
    return np.where(steps.real == 0, steps.imag, 0)


def _insert_keys(keys: Keys, extra: Keys, resolutions: Array) -> Keys:
    """Add those of `extra` that lie within a record and are distinct from all other keys."""
    extra = np.unique(extra)
    after = np.searchsorted(keys, extra).clip(1, len(keys) - 1)
    margins, gaps = resolutions[extra.real.astype(int)], np.diff(extra, prepend=-1)
    is_new = (gaps.real != 0) | (gaps.imag > margins)
    for distance in (extra - keys[after - 1], keys[after] - extra):
        is_new &= (distance.real == 0) & (distance.imag > margins)
    return np.insert(keys, after[is_new], extra[is_new])


def _prepare_channel(
    table: InputTable, column: int, resolutions: Array, *, with_ramps: bool
) -> InputTable:
    """Return one input and its time derivative, extended as a constant into the past."""
    u = piecewise.concatenate_pieces([table.u[:, column, None], np.zeros((0, 1, 2))])
    keys = table.keys
    first = np.flatnonzero(np.diff(keys.real, prepend=-1))
    past = InputTable(keys.real[first] + 1j * _DISTANT_PAST, u[first, :, :1])
    table = InputTable(keys, u).merge(past)
    keys, u = table.keys, table.u
    is_inner, is_constant = np.diff(keys.real) == 0, ~u[:, 0, 1:].any(1)
    jumps = np.where(is_inner, u[1:, 0, 0] - u[:-1, 0].sum(1), 0)
    before = np.flatnonzero(np.abs(jumps) > 1e-10 * np.abs(u[:-1, 0]).sum(1))
    lengths, ends = _get_lengths(keys)[before], keys[before + 1]
    # A knot within a constant interval would only add steps.
    is_kept = np.append(True, ~(is_inner & is_constant[1:] & is_constant[:-1] & (jumps == 0)))
    keys, u = keys[is_kept], u[is_kept]
    if with_ramps:
        table = InputTable(keys, u)
        min_widths = 1e3 * resolutions[ends.real.astype(int)]
        widths = np.maximum(thresholds.RAMP_FRACTION * lengths, min_widths)
        keys = _insert_keys(keys, ends - 1j * np.minimum(widths, lengths / 2), 0 * resolutions)
        u = table.resample(keys, 0 * resolutions)
        u[np.searchsorted(keys, ends) - 1, 0, 1] += jumps[before]
    lengths = _get_lengths(keys)[:, None, None]
    rates = u[:, :, 1:] * np.arange(1, u.shape[2]) / np.where(lengths > 0, lengths, np.inf)
    return InputTable(keys, piecewise.concatenate_channels([u, rates]))


class RefinedProblem(Problem):
    """A problem whose engine solves a refined grid. Callers see only the original nodes.

    The refinement depends on the parameters that are lags or switch times, so it is rebuilt when
    one of them changes.

    Args:
        history: The inputs before each record, if they were not constant.
        with_ramps: Whether derivatives by a lag must include those of an input's jumps.
    """

    def __init__(
        self,
        assembly: Assembly,
        history: InputTable | None,
        *arguments: Any,
        with_ramps: bool,
        **options: Any,
    ) -> None:
        self.assembly, self.history, self.with_ramps = assembly, history, with_ramps
        self._timing: list[float] | None = None
        super().__init__(*arguments, **options)

    def refine(self, p: Array) -> NDArray[np.floating]:
        """Open the refined grid for the parameters `p`, and return its times."""
        lags = [float(evaluate_nodes(lag, p)) for _, lag, _ in self.assembly.lags]
        timing = [*lags, *p[self.assembly.switches.parameter_indices]]
        if timing != self._timing:
            self._keys, u = self._build_inputs(p, lags)
            self._nodes = np.searchsorted(self._keys, self._table.keys)
            y = np.full((len(u), self.grid.y.shape[1]), np.nan)
            y[self._nodes] = self.grid.y
            t = self._keys.imag.astype(float)
            grid = GridMessage(t=t, inputs=u, targets=y, weights=self.weights)
            segments = self._map_segments(self.segments).to_message()
            super()._send({**self._open_request, "grid": grid, "segments": segments})
            self._timing = timing
        return self._keys.imag

    def get_solver_times(self, p: Array) -> Array:
        t, segments = self.refine(p), self._map_segments(self.segments)
        return t[segments.first[0] : segments.last[0] + 1].astype(np.float64)

    def linearize(self, p: Array, x: Array, u: Array) -> tuple[Array, Array]:
        """Without lags, the only further input is the time that switches read."""
        values, jacobian = super().linearize(p, x, np.append(u, 0.0))
        return values, jacobian[:, : len(x) + len(u)]

    def _build_inputs(self, p: Array, lags: list[float]) -> tuple[Keys, Array]:
        """Return the refined keys, and the channels in the order of `Assembly.to_request`."""
        keys, resolutions, switches = self._table.keys, self._resolutions, self.assembly.switches
        starts, ends = self._limits
        breakpoints = switches.find_breakpoints(p, starts, ends, self.grid.t)
        first = np.searchsorted(breakpoints, starts)
        counts = np.searchsorted(breakpoints, ends) - first
        records = np.repeat(np.arange(len(counts)), counts)
        indices = np.arange(len(records)) + (first - np.cumsum(counts) + counts)[records]
        shifted = []
        for channel, lag in zip(self._channels, lags, strict=True):
            if 0 <= lag < np.inf:
                shifted.append(InputTable(channel.keys + 1j * lag, channel.u))
            else:  # A negative lag would read the future. It makes the solution NaN.
                shifted.append(InputTable(channel.keys, channel.u * np.nan))
        extra = np.concatenate([records + 1j * breakpoints[indices], *(c.keys for c in shifted)])
        keys = _insert_keys(keys, extra, resolutions)
        channels = [self._table.resample(keys, resolutions)]
        for table, lag in zip(shifted, lags, strict=True):
            channels += table.resample(keys, resolutions), np.full((len(keys), 1, 1), lag)
        if switches.events:
            # The first midpoint after a breakpoint serves until the next, so no other node jumps.
            middles = keys.imag + _get_lengths(keys) / 2
            runs = keys.real + 1j * np.searchsorted(breakpoints, middles)
            channels.append(middles[np.searchsorted(runs, runs), None, None])
        return keys, piecewise.concatenate_channels(channels)

    def _map_segments(self, segments: Segments) -> Segments:
        first, scored, last = self._nodes[[segments.first, segments.scored, segments.last]]
        return Segments(first, scored, last, segments.contexts, segments.encoded)

    def _open(self, request: OpenProblem) -> None:
        grid, self._open_request = self.grid, request
        self._table = InputTable.from_grid(grid)
        self._limits = grid.t[[grid.first_nodes, grid.last_nodes]]
        self._resolutions = 8 * np.spacing(np.abs(self._limits).max(0))
        table = self._table.merge(self.history) if self.history else self._table
        self._channels = [
            _prepare_channel(table, c, self._resolutions, with_ramps=self.with_ramps and is_unknown)
            for c, _, is_unknown in self.assembly.lags
        ]
        self.refine(self.assembly.initialize_parameters(np.random.default_rng(0)))

    def _send(self, request: ProblemRequest) -> Message:
        if request["operation"] == "open_problem":
            self._open(request)
            return {}
        if request["operation"] == "set_segments":
            request["segments"] = self._map_segments(Segments(**request["segments"])).to_message()
        elif request["operation"] != "set_dense_output":
            self.refine(request["parameters"])
        if request["operation"] != "simulate":
            return super()._send(request)
        request["save_indices"] = self._nodes[request["save_indices"]]
        reply = super()._send(request)
        is_original = np.zeros(len(self._keys), dtype=bool)
        is_original[self._nodes] = True
        rows: Indices = self._map_segments(self.segments).get_nodes(request["subset"])
        return {**reply, "outputs": reply["outputs"][is_original[rows]]}
