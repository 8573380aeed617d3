"""Estimate the initial states of equations from the outputs that follow them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import fdtri

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DataError, DivergenceError
from pyccnn.models.equations.assembly import Assembly
from pyccnn.optimize.least_squares import minimize_least_squares


def build_initial_segments(
    grid: Grid, first: Indices, last: Indices, shift_count: int = 0
) -> Segments:
    """Return segments from the equations' initial states, with `shift_count` zero corrections."""
    known = [np.arange(len(first)), grid.u[first, :, 0], grid.t[first]]
    contexts = np.column_stack([*known, np.zeros((len(first), shift_count))])
    return Segments(first, first, last, contexts, encoded=True)


def guess_initial_states(assembly: Assembly, grid: Grid, segments: Segments, p: Array) -> Array:
    """Return initial states for each segment, with observed states at their first observation."""
    guess = assembly.get_initial_states(p) + np.zeros((len(segments), 1))
    for y, output in zip(grid.y.T, assembly.model.outputs.to_expressions(), strict=False):
        name = output.data[0] if output.operation == "name" else None
        if name in assembly.estimated_names and not assembly.has_history(name):
            observed = np.append(np.flatnonzero(~np.isnan(y)), len(y))
            nodes = observed[np.searchsorted(observed, segments.first)]
            is_found = nodes <= segments.last
            guess[is_found, assembly.estimated_names.index(name)] = y[nodes[is_found]]
    return np.clip(guess, *map(assembly.get_initial_states, assembly.get_bounds()))


def estimate_initial_states(
    assembly: Assembly, problem: Problem, solver: Solver, records: Indices
) -> Array:
    """Return the least-squares initial states of the problem's segments, one for each of `records`.

    The segments are independent problems in one batch. One with correlated residuals is retried
    with a growing horizon. Known states keep their values if an estimate fits no better, yet
    changes the outputs by more than the noise.
    """
    grid, segments = problem.grid, problem.segments
    estimator, indices = _StateEstimator(assembly, problem), np.arange(len(records))
    if not estimator.counts.all():
        raise DataError(
            f"No output is observed in the warm-up of series {records[estimator.counts == 0][0]}, "
            "so its initial state cannot be estimated. Use a longer warmup=, or warmup=0."
        )
    guess = guess_initial_states(assembly, grid, segments, assembly.initialize_parameters())
    estimator.truncate_segments(guess)
    best, loss = estimator.minimize(guess, indices)
    if len(retried := np.flatnonzero(~estimator.has_white_residuals(best, loss))):
        start = estimator.grow_horizon(guess[retried], retried)
        candidates, losses = estimator.minimize(start, retried)
        rows = np.flatnonzero(losses < loss[retried])
        best[retried[rows]], loss[retried[rows]] = candidates[rows], losses[rows]
    if not all(assembly.is_unknown):
        restricted, restricted_loss = estimator.minimize_unknown(guess, assembly)
        accepted = estimator.test_restriction(restricted_loss, loss, assembly.is_unknown)
        if len(kept := np.flatnonzero(accepted & np.isfinite(loss))):
            # Where the warm-up barely determines a state, its estimate amplifies the noise.
            change = estimator.compare_predictions(best[kept], restricted[kept], kept)
            kept = kept[~(change <= loss[kept] / estimator.counts[kept])]
            best[kept] = restricted[kept]
    if not np.isfinite(loss).all():
        estimator.set_segments(best, indices).simulate(estimator.p)
        problem.check_step_limit(solver)
        raise DivergenceError(
            "The equations have no finite solution over the warm-up of series "
            f"{records[np.argmax(loss)]}, from their starting values. Try pyccnn.solve on "
            "them, and give better values, or bounds, or a stiff solver."
        )
    estimator.set_segments(best, indices, 1)
    return problem.simulate(estimator.p, save_indices=segments.first).states


class _StateEstimator:
    """`values` has one row of initial states for each of the problem's segments in `subset`.

    A segment is fitted on its first `counts` observed nodes, or on at most `horizon` of them.
    """

    def __init__(self, assembly: Assembly, problem: Problem) -> None:
        self.problem, self.segments = problem, problem.segments
        self.p = assembly.initialize_parameters()
        assembly.get_initial_states(self.p)[:] = 0
        self.bounds = assembly.get_bounds()[:, assembly.shared_count :]
        self.observed = np.flatnonzero(~np.isnan(problem.grid.y).all(1))
        self.offsets = np.searchsorted(self.observed, self.segments.first)
        self.counts = np.searchsorted(self.observed, self.segments.last, "right") - self.offsets
        self._last = self.segments.last.copy()  # The last node that the initial state affects.
        self.variance = _compute_baseline_losses(problem) / self.counts.clip(1)

    def set_segments(self, values: Array, subset: Indices, horizon: int | None = None) -> Problem:
        first, contexts = self.segments.first[subset], self.segments.contexts[subset]
        contexts[:, -values.shape[1] :] = values
        last = self.observed[self.offsets[subset] + np.clip(self.counts[subset], 1, horizon) - 1]
        self.problem.set_segments(Segments(first, first, last, contexts, encoded=True))
        return self.problem

    def compute_grams(self, values: Array, subset: Indices, horizon: int | None = None) -> Array:
        """Return each segment's `[J r]ᵀ [J r]`. On divergence it is zero, with an infinite loss."""
        grams = self.set_segments(values, subset, horizon).compute_segment_grams(
            self.p, values.shape[1]
        )
        # Error control ignores a fast state at equilibrium, so its sensitivity alone can
        # overflow. Such a state is held fixed.
        is_finite = np.isfinite(np.einsum("sii->si", grams))
        is_finite &= is_finite[:, -1:]
        grams = np.where(is_finite[:, None] & is_finite[..., None], grams, 0)
        grams[~is_finite[:, -1], -1, -1] = np.inf
        return grams

    def truncate_segments(self, guess: Array) -> None:
        """End a segment once 4 times as many observations add no information on its state."""
        count, information = 256, np.full(guess.shape, np.nan)
        while len(active := np.flatnonzero(4 * count < self.counts)):
            previous = information[active]
            grams = self.compute_grams(guess[active], active, count)
            information[active] = current = np.einsum("sii->si", grams)[:, :-1]
            is_saturated = ((current > 0) & (current <= (1 + 1e-9) * previous)).all(1)
            self.counts[saturated := active[is_saturated]] = count
            self._last[saturated] = self.observed[self.offsets[saturated] + count - 1]
            count *= 4

    def has_white_residuals(self, values: Array, loss: Array) -> NDArray[np.bool_]:
        """Whether residuals are negligible, or their effective sample size is over half."""
        problem, count = self.set_segments(values, np.arange(len(values))), len(values)
        residuals = problem.simulate(self.p).outputs - problem.grid.y[problem.segments.get_nodes()]
        surplus = np.zeros(count)
        with np.errstate(all="ignore"):
            for r, indices in _iterate_observations(residuals, problem.segments):
                lagged = np.bincount(indices[1:], r[1:] * r[:-1] * (np.diff(indices) == 0), count)
                correlation = np.nan_to_num(lagged / np.bincount(indices, r**2, count)).clip(0, 1)
                efficiency = (1 - correlation) / (1 + correlation)
                surplus += np.bincount(indices, minlength=count) * (efficiency - 0.5)
        is_negligible = loss < thresholds.NEGLIGIBLE_LOSS_FRACTION * self.variance * self.counts
        return np.isfinite(loss) & (is_negligible | (surplus > 0))

    def grow_horizon(self, guess: Array, subset: Indices) -> Array:
        """Fit doubling horizons, each from the previous result or from the guess."""
        values, horizon = guess.copy(), thresholds.FIRST_HORIZON_SAMPLE_COUNT
        while len(active := np.flatnonzero(1.5 * horizon < self.counts[subset])):
            rows = subset[active]
            kept, guessed = (self.compute_grams(v[active], rows, horizon) for v in (values, guess))
            start = np.where(guessed[:, -1, -1:] < kept[:, -1, -1:], guess[active], values[active])
            values[active] = self.minimize(start, rows, horizon)[0]
            horizon *= 2
        return values

    def minimize_unknown(self, guess: Array, assembly: Assembly) -> tuple[Array, Array]:
        """Return the best values and their losses, with the known states held as given."""
        values = assembly.get_initial_states(assembly.initialize_parameters())[0]
        start, bounds = (np.where(assembly.is_unknown, x, values) for x in (guess, self.bounds))
        return self.minimize(start, np.arange(len(guess)), bounds=bounds)

    def compare_predictions(self, values: Array, others: Array, subset: Indices) -> Array:
        """Return the mean squared weighted difference of the outputs from two initial states."""
        problem, last, outputs = self.problem, self._last[subset], []
        for start in (values, others):
            problem.set_segments(replace(self.set_segments(start, subset).segments, last=last))
            outputs.append(problem.simulate(self.p).outputs * problem.weights)
        counts = problem.segments.node_counts
        with np.errstate(all="ignore"):
            squares = ((outputs[0] - outputs[1]) ** 2).sum(1)
        return (
            np.add.reduceat(squares, np.cumsum(counts) - counts) / self.segments.node_counts[subset]
        )

    def test_restriction(
        self, restricted_loss: Array, loss: Array, unknown: list[bool]
    ) -> NDArray[np.bool_]:
        """Whether an F-test accepts the known states. It needs more residuals than states."""
        totals = np.append(0, np.cumsum((~np.isnan(self.problem.grid.y[self.observed])).sum(1)))
        dof = totals[self.offsets + self.counts] - totals[self.offsets] - len(unknown)
        known_count = unknown.count(False)
        with np.errstate(all="ignore"):
            quantile = fdtri(known_count, dof, 1 - thresholds.KNOWN_STATE_SIGNIFICANCE)
            return restricted_loss <= np.where(dof > 0, 1 + quantile * known_count / dof, 1) * loss

    def minimize(
        self, start: Array, subset: Indices, horizon: int | None = None, bounds: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the best values and their losses. A `horizon` adds a proximal penalty."""
        counts = np.clip(self.counts[subset], 1, horizon)
        first, baseline = self.compute_grams(start, subset, horizon), self.variance[subset] * counts
        # A value's scale is the change that would add its segment's baseline loss.
        scales = np.where(start, np.abs(start), 1.0)
        curvatures = np.einsum("sii->si", first)[:, :-1]
        np.divide(np.sqrt(baseline)[:, None], np.sqrt(curvatures), out=scales, where=curvatures > 0)
        proximal = np.nan_to_num(first[:, -1, -1], posinf=0) / counts * bool(horizon)
        lower, upper = self.bounds if bounds is None else bounds

        def linearize(w: Array, active: Indices) -> tuple[Array, Array, Array]:
            s, weight, grams = scales[active], proximal[active], first[active]
            if w.any():
                grams = self.compute_grams(start[active] + s * w, subset[active], horizon)
            hessian = grams[:, :-1, :-1] * s[:, None] * s[..., None]
            hessian += weight[:, None, None] * np.eye(w.shape[1])
            gradient = grams[:, :-1, -1] * s + weight[:, None] * w
            return grams[:, -1, -1] + weight * np.vecdot(w, w), gradient, hessian

        w, model = minimize_least_squares(
            linearize,
            np.zeros_like(start),
            thresholds.ITERATIONS["lm"] // (10 if horizon else 1),
            bounds=((lower - start) / scales, (upper - start) / scales),
            absolute_tolerance=1e-22 * baseline,
        )
        return np.clip(start + scales * w, lower, upper), model.loss


def _compute_baseline_losses(problem: Problem) -> Array:
    """Return each segment's loss for the mean predictor, or if that is exact, for zero."""
    segments, count = problem.segments, len(problem.segments)
    variation, energy = np.zeros((2, count))
    with np.errstate(over="ignore"):
        weighted = problem.grid.y[segments.get_nodes()] * problem.weights
        for y, indices in _iterate_observations(weighted, segments):
            means = np.bincount(indices, y, count) / np.bincount(indices, minlength=count).clip(1)
            variation += np.bincount(indices, (y - means[indices]) ** 2, count)
            energy += np.bincount(indices, y**2, count)
    return np.select([variation > 1e-24 * energy, energy > 0], [variation, energy], 1.0)


def _iterate_observations(values: Array, segments: Segments) -> Iterator[tuple[Array, Indices]]:
    """Yield the observed entries of each column of `values`, and their segment indices."""
    indices = np.repeat(np.arange(len(segments)), segments.node_counts)
    for column in values.T:
        yield column[~np.isnan(column)], indices[~np.isnan(column)]
