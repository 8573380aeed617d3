"""Search for the structure of a linear model. Scores are penalised logs of squared errors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter

import numpy as np

from pyccnn.data.arrays import Array
from pyccnn.errors import DataError
from pyccnn.estimation.dead_time import MIN_DELAY
from pyccnn.estimation.evaluation import (
    FOLD_COUNT,
    Candidate,
    Evaluator,
    Structure,
    compute_loss,
)
from pyccnn.estimation.realization import MAX_UNSTABLE_POLE, Method
from pyccnn.estimation.resampling import UniformData

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 44, 60)
METHODS: tuple[Method, ...] = ("ssarx", "cva", "arx")
LAG_COUNTS = (4, 10, 24, 60)
STRIDES = (1, 3, 9, 27, 81)  # samples per lag; long ones resolve the poles of oversampled records
MAX_PAST_SIZE = 600  # lags times channels; bounds the cubic cost of a subspace estimate
SEARCH_TOLERANCE = 0.2  # a family whose score is further from the best is not searched further
STRIDE_TOLERANCE = 0.05  # a longer stride is tried only if this one is as close to the best
ORDER_TOLERANCE = 1.0  # the most that another order is expected to improve a score
MAX_NEIGHBOR_ROUNDS = 4  # bounds the work of the local search
# The winner under each further penalty per state is cross-validated. The last is the low-order one.
STATE_PENALTIES = (0, 0.01, 0.03, 0.1)
MIN_GROWTH_EXPONENT = 10  # only feedback keeps a record bounded while a mode grows by e^10
INSTABILITY_PENALTY = 0.5  # unstable poles must reduce the RMS error by 22%

get_score = attrgetter("score")


@dataclass(frozen=True)
class SearchOptions:
    """The alternatives to compare. The first of `delays` is all zeros."""

    feedthroughs: list[bool]
    delays: list[tuple[int, ...]]
    max_order: int
    allow_integrator: bool
    initial_order: int = 1


def start_search(data: UniformData, options: SearchOptions, stable: bool | None) -> StructureSearch:
    """Decide on stability and dead times, which determine the horizons and samples to score."""
    search = StructureSearch(data, options, stable is not False, 0.0)
    if not search.ranking:
        raise DataError(
            f"A linear model of {data.y.shape[1]} outputs and {data.u.shape[1]} inputs needs more "
            f"consecutive samples than the {data.reliable.sum()} that are usable. Use longer "
            "records or fewer channels."
        )
    best = search.best.structure
    delays = list(dict.fromkeys([options.delays[0], best.delays]))
    options = replace(options, delays=delays, initial_order=best.order)
    if not stable and (growth_rate := _estimate_growth_rate(data)):
        unstable = StructureSearch(data, options, False, growth_rate)
        reference = Evaluator(data, True, growth_rate, unstable.max_delay).fit_candidate(best)
        threshold = (
            reference.score - INSTABILITY_PENALTY if reference and stable is None else np.inf
        )
        if unstable.ranking and unstable.best.score < threshold:
            return unstable
    if max(best.delays, default=0) < search.max_delay:
        return StructureSearch(data, options, stable is not False, 0.0)
    return search


def _estimate_growth_rate(data: UniformData) -> float:
    """Return the growth rate per sample on which ARX models of two orders agree, or 0."""
    evaluator = Evaluator(data, False, 0, 0)
    fastest: list[complex] = []
    for lag_count in LAG_COUNTS[:3]:
        if fastest and lag_count * (data.y.shape[1] + data.u.shape[1]) > MAX_PAST_SIZE:
            break
        structure = Structure("arx", 1, lag_count, 0, (0,) * data.u.shape[1], False, False)
        if realization := evaluator.get_realization(structure, FOLD_COUNT):
            poles = np.log(np.linalg.eigvals(realization.realize(0)[0]) + 0j)
            poles = np.append(poles[(np.abs(poles) <= MAX_UNSTABLE_POLE) & (poles.imag >= 0)], 0)
            fastest.append(poles[np.argmax(poles.real)])
    fastest = fastest[-2:]  # measurement noise biases a low order towards stability
    if not fastest or abs(fastest[0] - fastest[-1]) > abs(fastest[-1]) / 2:
        return 0.0
    rate = float(np.min(np.real(fastest)))
    return rate if rate * data.position.max() > MIN_GROWTH_EXPONENT else 0.0


class StructureSearch:
    """A greedy search over `Structure`, which fits each at most once."""

    def __init__(
        self, data: UniformData, options: SearchOptions, stable: bool, growth_rate: float
    ) -> None:
        self.options, self.growth_rate, self.output_count = options, growth_rate, data.y.shape[1]
        self.max_delay = int(np.max(options.delays, initial=0))
        self.evaluator = Evaluator(data, stable, growth_rate, self.max_delay)
        self.max_lag_count = max(MAX_PAST_SIZE // (self.output_count + data.u.shape[1]), 2)
        self.candidates: dict[Structure, Candidate | None] = {}
        self._search_inputs(is_zero_hold=not data.pieces[:, :, 1:].any())

    @property
    def ranking(self) -> list[Candidate]:
        return sorted(filter(None, self.candidates.values()), key=get_score)

    @property
    def best(self) -> Candidate:
        return self.ranking[0]

    def score_structure(self, s: Structure) -> float:
        if s.method == "arx":
            s = replace(s, lag_count=-(-s.order // self.output_count))
            s = replace(s, order=s.lag_count * self.output_count)
        if s not in self.candidates:
            is_valid = 0 < s.order <= min(self.options.max_order, s.lag_count * self.output_count)
            candidate = self.evaluator.fit_candidate(s) if is_valid else None
            is_valid = candidate is not None and candidate.modes.order <= self.options.max_order
            self.candidates[s] = candidate if is_valid else None
        return candidate.score if (candidate := self.candidates[s]) else np.inf

    def search_orders(self, s: Structure, tolerance: float = np.inf) -> float:
        """Return the best score of the orders around `s.order`, unless it is beyond `tolerance`."""
        s = replace(s, lag_count=min(s.lag_count, self.max_lag_count))
        lag_limit = self.max_lag_count if s.method == "arx" else s.lag_count
        limit = min(self.options.max_order, lag_limit * self.output_count)
        orders = sorted({min(order, limit) for order in ORDERS})
        start = min(int(np.searchsorted(orders, s.order)), len(orders) - 1)
        best = self.score_structure(replace(s, order=orders[start]))
        if np.inf > best > tolerance + ORDER_TOLERANCE:
            return best
        # Scores are not monotonic in the order, so the upward search tolerates one failure.
        for sequence, max_failures in (orders[start + 1 :], 2), (orders[:start][::-1], 1):
            failure_count = 0
            for order in sequence:
                score = self.score_structure(replace(s, order=order))
                failure_count, best = (failure_count + 1) * (score >= best), min(best, score)
                if failure_count == max_failures or best > tolerance:
                    break
        return best

    def _search_inputs(self, is_zero_hold: bool) -> None:
        """Compare dead times and feedthrough in the first family that the data suffice for."""
        for lag_count in LAG_COUNTS[1], LAG_COUNTS[0], 2, 1:
            for delays, feedthrough in product(self.options.delays, self.options.feedthroughs):
                order = self.best.structure.order if self.ranking else self.options.initial_order
                direct = feedthrough or not is_zero_hold
                s = Structure("ssarx", 1, lag_count, order, delays, direct, feedthrough)
                self.search_orders(s, self.best.score + ORDER_TOLERANCE if self.ranking else np.inf)
            if {c.structure.delays for c in self.ranking} == set(self.options.delays):
                break

    def search_families(self) -> None:
        """Vary the method, the number of lags and the stride of the best structure."""
        base = self.best.structure
        for stride in STRIDES:
            scores = []
            for lag_count, method in product(LAG_COUNTS, METHODS):
                best = self.best.structure
                needs_long_past = (
                    best.lag_count >= LAG_COUNTS[-2] and 2 * best.order >= LAG_COUNTS[-2]
                )
                if lag_count == LAG_COUNTS[-1] and not needs_long_past:
                    continue
                if stride > 1 and method == "cva" and best.method != "cva":
                    continue
                direct = base.direct or stride > 1  # averaging mixes u[k] into y[k]
                s = Structure(
                    method, stride, lag_count, best.order, base.delays, direct, base.feedthrough
                )
                scores.append(self.search_orders(s, self.best.score + SEARCH_TOLERANCE))
            if min(scores) > self.best.score + STRIDE_TOLERANCE:
                break

    def search_neighbors(self) -> None:
        """Change one setting of the best structure at a time, while that improves it."""
        for _ in range(MAX_NEIGHBOR_ROUNDS):
            best = self.best
            for neighbor in self._iterate_neighbors(best.structure):
                self.score_structure(neighbor)
            if self.best is best:
                break

    def _iterate_neighbors(self, s: Structure) -> Iterator[Structure]:
        yield from (replace(s, order=s.order + change) for change in (-1, 1))
        yield replace(s, integrator=self.options.allow_integrator)
        yield replace(s, direct=bool(s.delays) and not s.direct)
        for feedthrough in self.options.feedthroughs:
            yield replace(s, feedthrough=feedthrough, direct=s.direct or feedthrough)
        for channel, delay in enumerate(s.delays):
            for other in sorted({0, delay - 1, delay + 1, *s.delays}):
                if other == 0 or MIN_DELAY <= other <= self.max_delay + 1:
                    yield replace(s, delays=(*s.delays[:channel], other, *s.delays[channel + 1 :]))

    def select_finalists(self) -> list[tuple[Candidate, Array]]:
        """Return the best candidate and its alternatives, with their cross-validation errors."""
        ranking = self.ranking
        finalists = [
            min(ranking, key=lambda c: c.score + penalty * c.modes.order)
            for penalty in STATE_PENALTIES
        ]
        low_order = finalists[-1]
        close = [c for c in ranking[::-1] if c.score < ranking[0].score + SEARCH_TOLERANCE]
        finalists += {c.structure.method: c for c in close}.values()
        finalists += {c.structure.stride: c for c in close}.values()
        undelayed = next((c for c in ranking if not any(c.structure.delays)), ranking[0])
        errors = {
            c: self.evaluator.cross_validate(c) for c in dict.fromkeys([*finalists, undelayed])
        }
        # The training loss counts too, since a fold may hold out the only excitation.
        ranked = sorted(errors, key=lambda c: (c.loss + compute_loss(errors[c])) / 2 + c.penalty)
        best = ranked[0]
        chosen = [c for c in ranked if any(c.structure.delays) != any(best.structure.delays)][:1]
        chosen += [best, low_order] if low_order.modes.order < best.modes.order else [best]
        return [(c, errors[c]) for c in ranked if c in chosen]
