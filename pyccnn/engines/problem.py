"""A system with its data, open in an engine."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines import messages
from pyccnn.engines.base import OBJECT_IDS, Engine
from pyccnn.engines.protocol import Message
from pyccnn.engines.solvers import Solver
from pyccnn.errors import SettingError, StepLimitError

_NO_INDICES: Indices = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Segments:
    """Ranges of a grid that are solved independently, from node `first` to node `last`.

    Residuals count from node `scored` on. `contexts` has a row for each segment: the input of the
    system's encoder if `encoded`, or else the initial state.
    """

    first: Indices
    scored: Indices
    last: Indices
    contexts: Array
    encoded: bool

    @staticmethod
    def from_states(first: Indices, last: Indices, states: Array) -> Segments:
        return Segments(first, first, last, states, encoded=False)

    def to_message(self) -> messages.SegmentsMessage:
        return {
            "first": self.first,
            "scored": self.scored,
            "last": self.last,
            "contexts": self.contexts,
            "encoded": self.encoded,
        }

    @property
    def node_counts(self) -> Indices:
        return self.last - self.first + 1

    def __len__(self) -> int:
        return len(self.first)

    def get_nodes(self, subset: Indices | slice = slice(None)) -> Indices:
        """Return the segments' nodes, in the order of a simulation's rows."""
        first, counts = self.first[subset], self.node_counts[subset]
        return np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)


class Solution(NamedTuple):
    """The outputs at the segments' nodes, and the states at those in `save_indices`."""

    outputs: Array
    states: Array


class Problem:
    """A context manager. Losses are sums of squared weighted residuals, and inf on divergence.

    `dt` is the maximum fixed step, or the first adaptive one. `subset` lists segment indices.
    """

    def __init__(
        self,
        engine: Engine,
        system: messages.SystemRequest,
        grid: Grid,
        segments: Segments,
        solver: Solver | messages.IntegratorRequest,
        dt: float,
        *,
        precision: str = "float64",
        weights: Array | None = None,
    ) -> None:
        self.engine, self.grid, self.dt = engine, grid, dt
        self._store_segments(segments)
        self.id, self.dense_output = next(OBJECT_IDS), False
        self.step_limited = _NO_INDICES  # Segments that exceeded maxiters in the last simulation.
        self.weights = np.ones(grid.y.shape[1]) if weights is None else weights
        if isinstance(solver, Solver):
            solver = engine.build_integrator_request(solver)
        request: messages.OpenProblem = {
            "operation": "open_problem",
            "precision": precision,
            "system": system,
            "integrator": solver,
            "grid": {"t": grid.t, "inputs": grid.u, "targets": grid.y, "weights": self.weights},
            "segments": segments.to_message(),
        }
        self._send(request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close_object(self.id)

    def set_segments(self, segments: Segments) -> None:
        if segments is not self.segments:
            self._send({"operation": "set_segments", "segments": segments.to_message()})
            self._store_segments(segments)

    def set_dense_output(self, allowed: bool) -> None:
        """Enable dense output if `allowed` and supported. Without it, steps end at every node."""
        reply = self._send({"operation": "set_dense_output", "allowed": bool(allowed)})
        self.dense_output = bool(reply["dense_output"])

    def simulate(
        self, p: Array, subset: Indices | None = None, save_indices: Indices = _NO_INDICES
    ) -> Solution:
        fields = self._build_solve_fields(p, subset)
        reply = self._send({"operation": "simulate", **fields, "save_indices": save_indices})
        self.step_limited = np.flatnonzero(reply["step_limited"])
        return Solution(reply["outputs"], reply["states"])

    def check_step_limit(self, solver: Solver) -> None:
        """Raise `StepLimitError` if the last simulation exceeded `maxiters`."""
        if len(self.step_limited):
            raise StepLimitError(
                f"{solver} reached its step limit between two samples. Raise maxiters, loosen the "
                "tolerances, or use solver='TRBDF2' if the model is stiff."
            )

    def get_solver_times(self, p: Array) -> Array:
        """Return the times at which the solver stops in the first segment."""
        return self.grid.t[self.segments.first[0] : self.segments.last[0] + 1].copy()

    def compute_loss(self, p: Array, subset: Indices | None = None) -> float:
        fields = self._build_solve_fields(p, subset)
        return self._send({"operation": "compute_loss", **fields})["loss"]

    def compute_loss_gradient(self, p: Array, subset: Indices | None = None) -> tuple[float, Array]:
        fields = self._build_solve_fields(p, subset)
        reply = self._send({"operation": "compute_loss_gradient", **fields})
        return reply["loss"], reply["gradient"]

    def compute_normal_equations(
        self, p: Array, subset: Indices | None = None
    ) -> tuple[float, Array, Array]:
        """Return the loss, `Jᵀr` and `JᵀJ`."""
        fields = self._build_solve_fields(p, subset)
        reply = self._send({"operation": "compute_normal_equations", **fields})
        return reply["loss"], reply["half_gradient"], reply["gram"]

    def compute_segment_grams(self, p: Array, trailing_count: int) -> Array:
        """Return `[J r]ᵀ [J r]` per segment, with `J` by the last `trailing_count` parameters."""
        fields = self._build_solve_fields(p, None)
        reply = self._send(
            {"operation": "compute_segment_grams", **fields, "trailing_count": trailing_count}
        )
        return reply["grams"]

    def linearize(self, p: Array, x: Array, u: Array) -> tuple[Array, Array]:
        """Return `[dx/dt; y]` at time zero, and its Jacobian by `[x; u]`."""
        request = messages.Linearize(operation="linearize", parameters=p, x=x, u=u, t=0.0)
        slopes = self._send(request)
        outputs = self._send({**request, "operation": "linearize_outputs"})
        jacobian = np.vstack([slopes["jacobian"], outputs["jacobian"]])
        return np.append(slopes["value"], outputs["value"]), jacobian[:, : len(x) + len(u)]

    def _store_segments(self, segments: Segments) -> None:
        self.segments, self._all_indices = segments, np.arange(len(segments))
        self._spans = self.grid.t[segments.last] - self.grid.t[segments.first]
        self._duration = float(self._spans.sum())

    def _build_solve_fields(self, p: Array, subset: Indices | None) -> messages.SolveFields:
        subset = self._all_indices if subset is None else subset
        limit = thresholds.MAX_STEP_COUNT
        is_long = self._duration > limit * self.dt  # This spares short solves the sum.
        if is_long and (count := self._spans[subset].sum() / self.dt) > limit:
            raise SettingError(
                f"The solve would take {count:.2g} steps; the limit is {limit:.0e}. Use a longer "
                "dt or window, or split the record at its long gaps."
            )
        return {"parameters": p, "subset": subset, "dt": float(self.dt)}

    def _send(self, request: messages.ProblemRequest) -> Message:
        return self.engine.send_request(self.id, request)
