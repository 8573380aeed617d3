"""Estimate the unmeasured past from which each record's leading segment starts.

A record is taken to start at rest: every signal was constant before it. If the residuals reject
that, its context is estimated instead, with the distribution of the measured contexts as prior.
So a step test keeps its constraint, and a start during a transient does not bias the parameters.
"""

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.problem import Problem, Segments
from pyccnn.optimize.least_squares import minimize_least_squares


class InitialStateEstimator:
    """Keeps each record's estimate between the rounds of an optimiser, and refines it."""

    def __init__(self, record_count: int) -> None:
        self._is_transient = np.zeros(record_count, dtype=bool)
        # The prior, and each record's context in its coordinates.
        self._mean = self._basis = self._coefficients = np.zeros(0)
        # The first of each record's equilibrium nodes, or zero if it has none.
        self._equilibrium_nodes = np.zeros(record_count, dtype=np.int64)

    @property
    def is_at_rest(self) -> bool:
        return not self._is_transient.any()

    def add_equilibrium_nodes(self, grid: Grid, duration: float) -> Grid:
        """Return `grid` with nodes that hold a record's first sample for `duration`.

        A few samples before a step do not show that the model stays at rest there. These
        pseudo-observations do, for each record that starts with constant inputs.
        """
        first, second = grid.first_nodes, np.minimum(grid.first_nodes + 1, grid.last_nodes)
        is_held = (grid.u[first] == grid.u[second]).all((1, 2)) & (grid.u.shape[1] > 0)
        nodes, count = np.repeat(first[is_held], 3), is_held.sum()
        self._equilibrium_nodes[is_held] = len(grid.t) + 3 * np.arange(count)
        t = np.append(grid.t, np.tile([0, duration / 2, duration], count))
        return Grid(
            t, np.vstack([grid.u, grid.u[nodes]]), np.vstack([grid.y, grid.y[nodes]]), grid.rows
        )

    def apply(self, problem: Problem, segments: Segments) -> None:
        """Give `problem` the `segments` with their estimated contexts, and equilibrium segments."""
        records, contexts = _get_records(problem, segments), segments.contexts.copy()
        is_transient = self._is_transient[records]
        if (chosen := is_leading(segments) & is_transient).any():
            contexts[chosen] = self._mean + self._coefficients[records[chosen]] @ self._basis
        held = np.flatnonzero(is_leading(segments) & (self._equilibrium_nodes[records] > 0))
        nodes = self._equilibrium_nodes[records[held]]
        # A start at rest is exact, so it is also followed through the next segment.
        last, at_rest = segments.last.copy(), held[~is_transient[held]]
        last[at_rest] = last[np.searchsorted(records[~is_leading(segments)], records[at_rest])]
        # Once rest is rejected the segment scores nothing, but keeps its index.
        problem.set_segments(
            Segments(
                np.append(segments.first, nodes),
                np.append(segments.scored, nodes + 3 * is_transient[held]),
                np.append(last, nodes + 2),
                np.vstack([contexts, segments.contexts[held]]),
                segments.encoded,
            )
        )

    def update(
        self, problem: Problem, segments: Segments, subset: Indices, p: Array, variance: float
    ) -> None:
        """Test and refine the starts of the leading segments in `subset`, then `apply` them.

        `variance` is the mean squared weighted residual of all segments.
        """
        leading = np.intersect1d(subset, np.flatnonzero(is_leading(segments)))
        records = _get_records(problem, segments)
        if len(leading) and 0 < variance < np.inf:
            contexts = segments.contexts[leading, None]
            nodes = self._equilibrium_nodes[records[leading]]
            spans = segments.first[leading], segments.last[leading]
            rest = _compute_residuals(problem, segments, *spans, contexts, p)
            drift = _compute_residuals(
                problem, segments, nodes, nodes + 2 * (nodes > 0), contexts, p
            )
            rest = np.concatenate([rest, drift * (nodes > 0)[:, None, None]], axis=2)
            counts = np.count_nonzero(rest, axis=(1, 2))
            rejected = (rest**2).sum((1, 2)) > thresholds.MAX_REST_ERROR_RATIO * variance * counts
            new = leading[rejected & ~self._is_transient[records[leading]]]
            self._is_transient[records[leading]] = rejected
            if len(new) and not self._basis.size:
                regular = segments.contexts[
                    np.intersect1d(subset, np.flatnonzero(~is_leading(segments)))
                ]
                self._fit_prior(np.vstack([regular, segments.contexts[new[0]]]))
            batch_count = rest.size * (len(self._basis) + 1) // thresholds.MAX_BATCH_VALUES + 1
            for batch in filter(len, np.array_split(leading[rejected], batch_count)):
                self._refine(problem, segments, batch, p, variance)
        self.apply(problem, segments)

    def _fit_prior(self, contexts: Array) -> None:
        contexts = contexts[:: -1 - len(contexts) // thresholds.MAX_PRIOR_CONTEXT_COUNT]
        self._mean, size = contexts.mean(0), min(contexts.shape[1], thresholds.MAX_PRIOR_DIMENSION)
        # Too few contexts do not span every direction, so a unit prior is added to them.
        padding = np.eye(size * (len(contexts) <= size), contexts.shape[1])
        deviations = np.vstack([contexts - self._mean, padding])
        _, values, axes = np.linalg.svd(deviations, full_matrices=False)
        spreads = thresholds.PRIOR_INFLATION * values / np.sqrt(len(contexts))
        self._basis = (spreads[:, None] * axes)[: thresholds.MAX_PRIOR_DIMENSION]
        self._coefficients = np.zeros((len(self._is_transient), len(self._basis)))

    def _refine(
        self, problem: Problem, segments: Segments, batch: Indices, p: Array, variance: float
    ) -> None:
        """Take two steps towards each segment's maximum of the posterior."""
        step, size = thresholds.FINITE_DIFFERENCE_STEP, len(self._basis)

        def linearize(points: Array, active: Indices) -> tuple[Array, Array, Array]:
            trials, chosen = points[:, None] + step * np.eye(size + 1, size, -1), batch[active]
            contexts = self._mean + trials @ self._basis
            r = _compute_residuals(
                problem, segments, segments.first[chosen], segments.last[chosen], contexts, p
            )
            r = np.concatenate([r / np.sqrt(variance), trials], axis=2)
            jacobian = (r[:, 1:] - r[:, :1]) / step
            return np.vecdot(r[:, 0], r[:, 0]), np.matvec(jacobian, r[:, 0]), jacobian @ jacobian.mT

        records = _get_records(problem, segments)[batch]
        self._coefficients[records] = minimize_least_squares(
            linearize, self._coefficients[records], 2, absolute_tolerance=0.1, initial_damping=1e-12
        )[0]


def is_leading(segments: Segments) -> NDArray[np.bool_]:
    """Whether each segment starts a record. No other scores the sample that it starts from."""
    return segments.first == segments.scored


def _get_records(problem: Problem, segments: Segments) -> Indices:
    return np.searchsorted(problem.grid.last_nodes, segments.first)


def _compute_residuals(
    problem: Problem, segments: Segments, first: Indices, last: Indices, contexts: Array, p: Array
) -> Array:
    """Map `contexts` of shape (batch, trials, size) to weighted residuals, padded with zeros."""
    first, last = np.repeat([first, last], contexts.shape[1], axis=1)
    problem.set_segments(
        Segments(first, first, last, contexts.reshape(len(first), -1), segments.encoded)
    )
    y = problem.grid.y[problem.segments.get_nodes()]
    errors = np.nan_to_num(problem.simulate(p).outputs, nan=np.inf).clip(-1e30, 1e30) - y
    inside = np.arange((last - first).max() + 1) <= (last - first)[:, None]
    padded = np.zeros((*inside.shape, y.shape[1]))
    padded[inside] = np.where(np.isnan(y), 0, errors) * problem.weights
    return padded.reshape(*contexts.shape[:2], -1)
