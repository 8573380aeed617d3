"""A fitted WaveNet."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.interpolate import make_interp_spline
lazy from scipy.special import ndtri

from pyccnn import thresholds
from pyccnn.analysis import mixtures
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.series import Series
from pyccnn.engines.base import Engine
from pyccnn.engines.problem import Segments
from pyccnn.errors import DataError, SettingError
from pyccnn.models.wavenet.model import WaveNet, WaveNetStructure
from pyccnn.models.wavenet.problem import WaveNetProblem, build_segments
from pyccnn.results.discrete import DiscreteFit

MAX_PATH_LENGTH = 20_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WaveNetFit(DiscreteFit):
    model: WaveNet

    @cached_property
    def structure(self) -> WaveNetStructure:
        return self.model.build_structure(self.layout)

    @property
    def receptive_field(self) -> int:
        return self.structure.receptive_field

    def _predict(self, grid: Grid, known_counts: list[int], engine: Engine) -> list[Array]:
        with self._open_problem(grid, known_counts, engine) as problem:
            return self._predict_medians(problem)[0]

    def _forecast_quantiles(
        self, records: list[Series], known_counts: list[int], quantiles: Sequence[float]
    ) -> list[Array]:
        """Return the head's quantiles up to the horizon, and those of sample paths after it."""
        levels, horizon = mixtures.validate_quantiles(quantiles), self.structure.horizon
        if len(self.structure.quantiles) == 1:
            raise SettingError(
                "This WaveNet was fitted to the median alone, so it has no other quantiles. Fit "
                "WaveNet(quantiles=(0.1, 0.5, 0.9))."
            )
        length = int(np.subtract(list(map(len, records)), known_counts).max())
        if length > max(horizon, MAX_PATH_LENGTH):
            raise SettingError(
                f"quantiles beyond the horizon need t of at most {MAX_PATH_LENGTH:,} samples, "
                f"not {length:,}."
            )
        ranks = self._compute_ranks(ndtri(levels))
        below = np.clip(np.floor(ranks).astype(int), 0, len(self.structure.quantiles) - 2)
        results, grid = [], self._build_grid(records, known_counts)
        with self._open_problem(grid, known_counts, self._select_backend()[1]) as problem:
            segments = problem.segments
            for index, heads in enumerate(self._predict_medians(problem)[1]):
                low, high = heads[..., below], heads[..., below + 1]
                y = np.moveaxis(low + (ranks - below) * (high - low), -1, 0)
                if len(heads) > horizon:
                    paths = self._sample_paths(problem, segments, index)[:, horizon:]
                    y[:, horizon:] = np.quantile(paths, levels, axis=0)
                self._check_bounded(y.swapaxes(0, 1), records, index, known_counts[index])
                results.append(self.layout.unscale_outputs(y))
        return results

    def _open_problem(self, grid: Grid, known_counts: list[int], engine: Engine) -> WaveNetProblem:
        if self.structure.rescale and 0 in known_counts:
            raise DataError(
                f"rescale=True needs past outputs, and series {known_counts.index(0)} "
                "has none. Pass outputs and a warmup=, or fit WaveNet(rescale=False)."
            )
        origins = list(np.array(known_counts)[:, None])
        segments = build_segments(self.structure, grid, origins, len(grid.t))
        return WaveNetProblem(engine, self.structure.to_request(), grid, segments, {}, 1.0)

    def _predict_medians(self, problem: WaveNetProblem) -> tuple[list[Array], list[Array]]:
        """Return each record's point forecast, and the head's quantiles along it."""
        structure, segments = self.structure, problem.segments
        ends = np.cumsum(segments.last - segments.scored + 1)
        ranks = np.full((ends[-1], structure.output_count), structure.quantiles.index(0.5))
        outputs, quantiles = problem.generate_forecast(self.parameters, structure.horizon, ranks)
        return np.split(outputs, ends[:-1]), np.split(quantiles, ends[:-1])

    def _sample_paths(self, problem: WaveNetProblem, segments: Segments, index: int) -> Array:
        """Draw one record's future autoregressively, shape (paths, samples, outputs)."""
        count = thresholds.WAVENET_PATH_COUNT
        indices = np.full(count, index)
        first, scored, last = np.array([segments.first, segments.scored, segments.last])[:, indices]
        problem.set_segments(
            Segments(first, scored, last, segments.contexts[indices], encoded=False)
        )
        # Latin hypercube sampling: each step permutes the same evenly spaced levels.
        shape = (last[0] - scored[0] + 1, self.structure.output_count, count)
        scores = ndtri((np.arange(count, dtype=float) + 0.5) / count)
        sorted_ranks = np.broadcast_to(self._compute_ranks(scores), shape)
        ranks = np.moveaxis(np.random.default_rng(0).permuted(sorted_ranks, axis=2), 2, 0)
        outputs, _ = problem.generate_forecast(self.parameters, 1, ranks.reshape(-1, shape[1]))
        return outputs.reshape(ranks.shape)

    def _compute_ranks(self, scores: Array) -> Array:
        """Convert normal `scores` to fractional indices of the fitted levels, with normal tails."""
        knots = ndtri(self.structure.quantiles)
        return make_interp_spline(knots, np.arange(float(len(knots))), k=1)(scores)
