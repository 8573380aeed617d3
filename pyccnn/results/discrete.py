"""The base class of fits in discrete time."""

from dataclasses import dataclass

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.grid import Grid
from pyccnn.data.regular import build_regular_grid
from pyccnn.data.series import Series
from pyccnn.engines.base import Engine
from pyccnn.errors import DataError
from pyccnn.results.fit import Fit
from pyccnn.results.requests import SimulationRequest
from pyccnn.systems.base import ContinuousSystem
from pyccnn.systems.model import DiscreteModel
from pyccnn.systems.simulation import build_divergence_error


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DiscreteFit(Fit):
    model: DiscreteModel

    @property
    def receptive_field(self) -> int:
        """The number of past samples that one prediction reads."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return super().__repr__().replace(f"solver      {self.solver.name},", "solver      none,")

    def _predict(self, grid: Grid, known_counts: list[int], engine: Engine) -> list[Array]:
        """Return each record's outputs after its known samples, in the model's units."""
        raise NotImplementedError

    def _simulate(self, request: SimulationRequest) -> list[Array]:
        self.model.check_call(request.solver)
        if request.initial is not None:
            self._raise_unsupported("initial=")
        records, known_counts = request.records, request.resolve_warmups(self._get_default_warmup)
        grid = self._build_grid(records, known_counts)
        runs = self._predict(grid, known_counts, self._select_backend(None, request.engine)[1])
        results = []
        for index, (run, count) in enumerate(zip(runs, known_counts, strict=True)):
            self._check_bounded(run, records, index, count)
            results.append(np.full((len(records[index]), run.shape[1]), np.nan))
            results[-1][count:] = self.layout.unscale_outputs(run)
        return results

    def _get_default_warmup(self, series: Series) -> int:
        """Return the samples that fill the receptive field, or half of a shorter record."""
        assert series.y is not None
        first_row = int((~np.isnan(to_columns(series.y))).argmax(0).max())
        warmup = first_row + min(self.receptive_field, max((len(series) - first_row) // 2, 1))
        return min(warmup, len(series) - 1)

    def _build_grid(self, records: list[Series], known_counts: list[int]) -> Grid:
        """Return the records' grid, without the outputs after the known samples."""
        grid = build_regular_grid(self.layout, records, type(self.model).__name__)
        for index, (rows, count) in enumerate(zip(grid.rows, known_counts, strict=True)):
            grid.y[rows[count:]] = np.nan
            if count and np.isnan(grid.y[rows]).all():
                raise DataError(
                    f"No output is observed in the first {count} samples of series {index}, so "
                    "its state cannot be estimated. Use a longer warmup= or past."
                )
        return grid

    def _check_bounded(self, run: Array, records: list[Series], index: int, start: int) -> None:
        y, scales = records[index].y, self.layout.scales[: run.shape[-1]]
        past = np.zeros(0) if y is None else to_columns(y)[:start] / scales
        # A series may be far larger than any that the model was fitted to.
        bound = thresholds.DIVERGENCE_LIMIT * np.nanmax(np.abs(past), initial=1)
        is_bounded = (np.abs(run) < bound).reshape(len(run), -1).all(1)
        if not is_bounded.all():
            time = records[index].t[start + np.argmin(is_bounded)]
            hint = ContinuousSystem.divergence_hint
            raise build_divergence_error(index if len(records) > 1 else None, time, hint)
