"""The training data of multiple shooting, and the segments that its runs share."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.statistics import DataStatistics
from pyccnn.engines.base import Engine
from pyccnn.engines.problem import Segments
from pyccnn.systems.base import System
from pyccnn.training.segments import cut_segments


@dataclass(frozen=True)
class TrainingData:
    """A coarsened grid has a `source`: the fine grid, and the index of each of its nodes there."""

    grid: Grid
    statistics: DataStatistics
    engine: Engine
    source: tuple[Grid, Indices] | None = None
    _cache: dict[Any, Segments] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def coarsen(self) -> TrainingData:
        """Return the data without the samples that only add cost to a model search."""
        s, radians = self.statistics, thresholds.SEARCH_SAMPLE_RADIANS
        step = max(
            min(radians / s.characteristic_frequency, s.duration / 1000),
            min(s.observation_interval / 4, 5 * radians / s.characteristic_frequency),
        )
        if step < 2 * self.grid.compute_median_step():
            return self
        grid, kept = self.grid.coarsen(step)
        s = replace(
            s,
            observation_count=int((~np.isnan(grid.y)).sum()),
            observation_interval=max(s.observation_interval, step),
        )
        return TrainingData(grid, s, self.engine, (self.grid, kept))

    @property
    def is_long(self) -> bool:
        return self.statistics.duration > thresholds.LONG_RECORD_SEGMENT_COUNT * self.short_length

    @property
    def cycle_length(self) -> float:
        return thresholds.SHORT_SEGMENT_RADIANS * max(
            1 / self.statistics.characteristic_frequency, self.statistics.observation_interval
        )

    @property
    def short_length(self) -> float:
        s = self.statistics
        return min(
            self.cycle_length,
            max(s.duration / thresholds.MIN_SHORT_SEGMENT_COUNT, 3 * s.observation_interval),
        )

    @property
    def lengths(self) -> list[float]:
        """Segments of about one cycle, and of several."""
        return [self.short_length, thresholds.LONG_SEGMENT_RATIO * self.short_length]

    def build_segments(
        self, system: System, p: Array, length: float, target_count: int | None = None
    ) -> Segments:
        """Return the result of `cut_segments`, with the contexts that `system` starts from."""
        (context_size, context_key) = system.describe_contexts(p)
        s = self.statistics
        short = self.short_length
        if (key := (context_key, length, target_count)) not in self._cache:
            # Across wide gaps the interpolated past is poor, and so is the first state.
            is_sparse = (
                s.observation_interval > 1.5
                and length > 1
                and (
                    s.observation_interval * s.characteristic_frequency > 0.9
                    or not system.has_encoder
                )
            )
            burn_in = 4 * s.observation_interval * is_sparse
            # A long record can spare the start of a long segment, where the encoder's error lies.
            if self.is_long and target_count is None and 4 * short < length < math.inf:
                burn_in = max(burn_in, short)
            max_count = thresholds.MAX_CONTEXT_VALUES // context_size
            if length < short and self.grid.t[self.grid.last_nodes].sum() > length * max_count:
                target_count = max_count
            first, scored, last = cut_segments(
                self.grid, length, system.get_lead(p), burn_in, target_count
            )
            grid, nodes = (
                (self.source[0], self.source[1][first]) if self.source else (self.grid, first)
            )
            contexts = system.build_contexts(self.engine, grid, nodes, p)
            if len(self._cache) >= 24:
                self._cache.clear()
            self._cache[key] = Segments(first, scored, last, contexts, system.has_encoder)
        return self._cache[key]
