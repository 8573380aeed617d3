"""A fitted latent ODE."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn._validation import check_count
from pyccnn.analysis import mixtures
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.series import Series, to_records
from pyccnn.engines import steps
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DataError, SettingError
from pyccnn.models.latent import posterior
from pyccnn.models.latent.model import LatentODE, LatentStructure
from pyccnn.models.latent.problem import LatentProblem, compute_initial_step
from pyccnn.models.latent.requests import LatentSegment, PredictionRequest
from pyccnn.results.fit import Fit
from pyccnn.results.requests import SimulationRequest, broadcast_inputs, broadcast_times
from pyccnn.systems.base import ContinuousSystem
from pyccnn.systems.simulation import build_divergence_error

# The limit on the values of one call, and the approximate size of one batch.
MAX_VALUE_COUNT, BATCH_VALUE_COUNT = 2**26, 2**21

# Maps the means and noise deviations, of shape (draws, times, outputs), to a result.
type Reducer = Callable[[Array, Array], Array]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LatentFit(Fit):
    """A fitted latent ODE. `step` is the largest accurate step, in the model's units.

    A result without quantiles is the trajectory from the most likely initial state.
    """

    model: LatentODE
    step: float

    @cached_property
    def structure(self) -> LatentStructure:
        return self.model.build_structure(self.layout)

    def smooth(self, series: Any, t: Any, quantiles: Sequence[float] | None = None) -> Any:
        """Return the outputs at the times `t`, estimated from all observations of `series`.

        For a list of series, `t` is shared or a list with an array for each. With `quantiles`,
        which include the observation noise, the result has a first axis for them.
        """
        requests = self._build_smoothing_requests(to_records(series), broadcast_times(series, t))
        if quantiles is None:
            return self._shape_results(series, self._predict_modes(requests, None, None))
        return self._shape_results(series, self._predict_quantiles(requests, quantiles))

    def sample(
        self,
        series: Any,
        t: Any,
        count: int = 1,
        u: Any = None,
        *,
        noise: bool = True,
        seed: int = 0,
    ) -> Any:
        """Return `count` random trajectories at the times `t`, shape (count, times[, outputs]).

        If `t` starts after the series, they are draws of `forecast` under the inputs `u`, and
        otherwise of `smooth`. A series without observations gives draws of the prior. `noise` adds
        the observation noise.
        """
        check_count("count", 0 if count is None else count, 1, MAX_VALUE_COUNT)
        check_count("seed", seed, 0)
        records, times = to_records(series), broadcast_times(series, t)
        _check_size(count * self.structure.channel_count * sum(map(len, times)))
        inputs = broadcast_inputs(series, u)
        requests = []
        for record, query_times, future in zip(records, times, inputs, strict=True):
            if query_times[0] > record.t[-1]:
                (extended,) = self._continue_records([record], [query_times], [future])
                requests.append(PredictionRequest.for_forecast(extended, len(record)))
            elif future is None:
                requests += self._build_smoothing_requests([record], [query_times])
            else:
                raise DataError("u needs t to start after the series. Omit u, or pass later t.")
        state_rng, noise_rng = np.random.default_rng(seed).spawn(2)

        def draw(segment_count: int) -> Array:
            return state_rng.standard_normal((segment_count, count, self.structure.latent_count))

        def reduce_draws(means: Array, stds: Array) -> Array:
            return means + stds * noise_rng.standard_normal(means.shape) if noise else means

        return self._shape_results(series, self._predict(requests, count, draw, reduce_draws))

    def _build_smoothing_requests(
        self, records: list[Series], times: list[Array]
    ) -> list[PredictionRequest]:
        records = self._check_records(records)
        requests = list(map(PredictionRequest.for_smoothing, records, times, strict=True))
        for request in requests:
            t = request.record.t
            self._check_duration(t[0], t[-1], len(t))
        return requests

    def _simulate(self, request: SimulationRequest) -> list[Array]:
        if request.initial is not None:
            self._raise_unsupported("initial")
        counts = request.resolve_warmups(self._get_default_warmup)
        requests = list(map(PredictionRequest.for_forecast, request.records, counts, strict=True))
        runs = self._predict_modes(requests, request.solver, request.engine)
        pairs = zip(counts, runs, strict=True)
        return [np.pad(y, ((count, 0), (0, 0)), constant_values=np.nan) for count, y in pairs]

    def _forecast_quantiles(
        self, records: list[Series], known_counts: list[int], quantiles: Sequence[float]
    ) -> list[Array]:
        requests = list(map(PredictionRequest.for_forecast, records, known_counts, strict=True))
        return self._predict_quantiles(requests, quantiles)

    def _get_default_warmup(self, series: Series) -> int:
        """Return the samples in the first half of the record, or of a shorter span."""
        lead = min(series.t[-1] - series.t[0], self.structure.span * self.layout.interval) / 2
        return int(np.searchsorted(series.t, series.t[0] + lead))

    def _predict_modes(
        self, requests: list[PredictionRequest], solver: Solver | str | None, engine: str | None
    ) -> list[Array]:
        def draw_zeros(segment_count: int) -> Array:
            return np.zeros((segment_count, 1, self.structure.latent_count))

        return self._predict(requests, 1, draw_zeros, lambda means, _: means[0], solver, engine)

    def _predict_quantiles(
        self, requests: list[PredictionRequest], quantiles: Sequence[float]
    ) -> list[Array]:
        levels, count = mixtures.validate_quantiles(quantiles), thresholds.LATENT_DRAW_COUNT
        draws = mixtures.draw_sobol_normals(count, self.structure.latent_count)

        def reduce_draws(means: Array, stds: Array) -> Array:
            return np.stack([mixtures.compute_quantile(means, stds, level) for level in levels])

        return self._predict(requests, count, lambda n: np.tile(draws, (n, 1, 1)), reduce_draws)

    def _predict(
        self,
        requests: list[PredictionRequest],
        count: int,
        draw: Callable[[int], Array],
        reduce_draws: Reducer,
        solver: Solver | str | None = None,
        engine: str | None = None,
    ) -> list[Array]:
        """Solve from `count` initial states for each request, and reduce the outputs.

        `draw(segment_count)` returns them standardised, shape (segments, count, latent).
        """
        structure, channels = self.structure, self.structure.channel_count
        grid = self.layout.build_grid([request.record for request in requests])
        indexed = [
            (index, segment)
            for index, (request, samples) in enumerate(zip(requests, grid.rows, strict=True))
            for segment in request.build_segments(grid, samples, structure.span)
        ]
        nodes = np.array([segment.last - segment.first + 1 for _, segment in indexed])
        posterior_count = structure.latent_count + 1
        solve_counts = [max(count, s.use_posterior * posterior_count) for _, s in indexed]
        sizes = solve_counts * (2 * channels * nodes + structure.latent_count)
        _check_size(sizes.max())
        boundaries = np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_VALUE_COUNT)) + 1
        chosen, backend = self._select_backend(solver, engine)
        max_step = min(compute_initial_step(structure, chosen), self.step)
        dt = steps.get_user_step(chosen, self.layout.interval) or max_step
        results: list[list[Array]] = [[] for _ in requests]
        with LatentProblem(backend, structure, grid, chosen, dt) as problem:
            for begin, end in itertools.pairwise([0, *boundaries, len(indexed)]):
                segments = [segment for _, segment in indexed[begin:end]]
                solutions = self._solve(problem, segments, draw(len(segments)), chosen, dt)
                for (index, segment), y in zip(indexed[begin:end], solutions, strict=True):
                    is_bounded = (np.abs(y) < thresholds.DIVERGENCE_LIMIT).all((0, 2))
                    if not is_bounded.all():
                        problem.check_step_limit(chosen)
                        time = grid.t[segment.first + np.argmin(is_bounded)] * self.layout.interval
                        raise build_divergence_error(
                            index if len(requests) > 1 else None,
                            requests[index].record.t[0] + time,
                            f"{ContinuousSystem.divergence_hint} If so, train a longer span.",
                        )
                    means, log_stds = np.split(y[:, segment.requested - segment.first], 2, axis=2)
                    results[index].append(reduce_draws(means, np.exp(log_stds)))
        return [self.layout.unscale_outputs(np.concatenate(parts, axis=-2)) for parts in results]

    def _solve(
        self,
        problem: LatentProblem,
        segments: list[LatentSegment],
        draws: Array,
        solver: Solver,
        dt: float,
    ) -> list[Array]:
        """Return each segment's outputs, shape (draws, nodes, 2 * channels), at its own step."""
        p = self.parameters
        first, scored, last, use_posterior = np.array([segment[:4] for segment in segments]).T
        problem.set_segments(
            problem.build_segments(first, scored, last, 0 * draws[:, 0], use_posterior)
        )
        noise_std = self.structure.compute_noise_std(p).min()
        tolerance = thresholds.LATENT_STEP_ERROR_FRACTION * noise_std
        dts, solutions = np.full(len(segments), dt), dict[int, Array]()

        def estimate_errors(group: Indices) -> Array:
            outputs, counts = problem.simulate(p, group).outputs, (last - first + 1)[group]
            if draws.shape[1] == 1 and not draws.any():  # This solve is the prior mean's forecast.
                parts = np.split(outputs[None], np.cumsum(counts)[:-1], axis=1)
                pairs = zip(group, parts, strict=True)
                solutions.update((i, y) for i, y in pairs if not use_posterior[i])
            return steps.measure_step_errors(problem, p, group, outputs, counts)

        if solver.has_automatic_step:
            dts = steps.refine_steps(problem, dts, solver.order, tolerance, estimate_errors)
        pending = np.setdiff1d(range(len(segments)), [*solutions])
        for group in steps.group_by_step(problem, dts, pending):
            batch = [segments[i] for i in group]
            conditioned = posterior.condition(problem, p, batch, draws[group])
            paths = problem.simulate_draws(p, first[group], scored[group], last[group], conditioned)
            solutions.update(zip(group, paths, strict=True))
        return [solutions[index] for index in range(len(segments))]


def _check_size(value_count: int) -> None:
    if value_count > MAX_VALUE_COUNT:
        raise SettingError(
            f"count and t need {value_count:,} values; the limit is {MAX_VALUE_COUNT:,}."
        )
