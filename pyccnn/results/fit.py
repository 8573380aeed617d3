"""The calls of every fitted model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, overload

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from pyccnn import _serialization
from pyccnn._validation import check_choice, check_count
from pyccnn.analysis import metrics
from pyccnn.data import plausibility
from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.io.table import is_frame
from pyccnn.data.layout import Layout
from pyccnn.data.names import DefaultNames
from pyccnn.data.series import Input, Records, Series, append_future, to_records
from pyccnn.engines.selection import select_engine
from pyccnn.engines.solvers import Solver, SolverLike
from pyccnn.errors import DataError, SettingError
from pyccnn.results import diagnostics, frames, plots
from pyccnn.results.requests import (
    SimulationRequest,
    broadcast_inputs,
    broadcast_times,
    broadcast_to_records,
)
from pyccnn.systems.base import Backend, State
from pyccnn.systems.model import Model
from pyccnn.training.history import History, describe_outliers

MODEL_SPECIFIC_CALLS = {"state", "rest", "linearize", "plot_bode", "problem", "stream", "smooth"}
MODEL_SPECIFIC_CALLS |= {"kernel", "field", "plot_kernels", "plot_field", "sample"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit:
    """A fitted model. Wherever it takes a `Series`, a list of them gives a list of results.

    `simulate` and `forecast` also take pandas frames and then return them; `score`, `report` and
    the plots take them too.

    Attributes:
        model: The model's description, with every default resolved.
        layout: The channels' names, holds and scales.
        parameters: The flat vector of fitted values.
        solver, engine: Those that it was fitted with.
        history: The losses, stages and outliers of training.
    """

    model: Model
    layout: Layout
    parameters: Array
    solver: Solver
    engine: str
    history: History

    # Whether a solver that is given by name alone takes a step for each training interval.
    _has_fixed_steps: ClassVar[bool] = True

    @overload
    def simulate(
        self,
        series: Series,
        warmup: int | None = None,
        initial: State | None = None,
        solver: SolverLike = None,
        engine: str | None = None,
    ) -> Array: ...

    @overload
    def simulate(
        self,
        series: Sequence[Series],
        warmup: int | None = None,
        initial: State | Sequence[State] | None = None,
        solver: SolverLike = None,
        engine: str | None = None,
    ) -> list[Array]: ...

    @overload
    def simulate(
        self,
        series: pd.DataFrame,
        warmup: int | None = None,
        initial: State | Sequence[State] | None = None,
        solver: SolverLike = None,
        engine: str | None = None,
    ) -> pd.DataFrame: ...

    def simulate(
        self,
        series: Any,
        warmup: int | None = None,
        initial: State | Sequence[State] | None = None,
        solver: SolverLike = None,
        engine: str | None = None,
    ) -> Any:
        """Simulate the model in a free run under the series' inputs.

        Args:
            series: A `Series`, a list of them, or a frame.
            warmup: The number of leading samples whose outputs start the model. No later output
                is read, and these rows come back as NaN. By default they span the model's memory.
            initial: A state from `state` or `rest` to start from instead. A series with no
                outputs starts at rest under its first input.
            solver, engine: They replace those of the fit.

        Returns:
            The outputs, shape (samples,) or (samples, outputs) as in the series.

        Raises:
            DataError: The channels or the time base differ from those of training.
            DivergenceError, StepLimitError: The solve failed. The message gives the time.
        """
        if is_frame(series):
            parts = frames.build_records(table := frames.match_table(series, self.layout))
            runs = self.simulate([part.series for part in parts], warmup, initial, solver, engine)
            return frames.to_frame(table, parts, runs, self.layout)
        records = self._check_records(series, warmup, solver)
        states = None
        if initial is not None:
            states = broadcast_to_records("initial", initial, records, State)
        for state, record in zip(states or (), records, strict=False):
            if isinstance(state, State) and state.past and record.t[0] > state.past.t[-1]:
                self._check_duration(state.past.t[-1], record.t[0], 1, solver)
        request = SimulationRequest(records, [warmup] * len(records), states, solver, engine)
        return self._shape_results(series, self._simulate(request))

    def forecast(
        self,
        past: Any,
        t: Any,
        u: Any = None,
        quantiles: Sequence[float] | None = None,
        solver: SolverLike = None,
        engine: str | None = None,
    ) -> Any:
        """Continue `past` to the later times `t`, under the inputs `u`.

        Args:
            past: A `Series` with outputs, a list of them, or a frame.
            t: For a list, shared times or an array for each. For a frame, it may be a frame of
                the later times and inputs.
            u: In any form that `Series` takes; for a list of pasts, a list.
            quantiles: Levels between 0 and 1, which become the result's first axis.

        Returns:
            The outputs, with a row for each of `t`. The exceptions are those of `simulate`.
        """
        if is_frame(past):
            predict = partial(self.forecast, quantiles=quantiles, solver=solver, engine=engine)
            if isinstance(u, Mapping):
                u = self.layout.match_series(Series(t, u=u)).u
            table = frames.match_table(past, self.layout)
            future = frames.build_future_table(t, u, self.layout)
            return frames.forecast_table(predict, table, future, self.layout, quantiles)
        records = to_records(past)
        if any(record.y is None for record in records):
            raise DataError("A forecast needs a past with outputs. Pass Series(t, y, u).")
        inputs = broadcast_inputs(past, u)
        joined = self._continue_records(records, broadcast_times(past, t), inputs, solver)
        warmups = [len(record) for record in records]
        if quantiles is not None:
            chosen, backend = self._select_backend(solver, engine)
            fit = replace(self, solver=chosen, engine=backend.name)
            return self._shape_results(past, fit._forecast_quantiles(joined, warmups, quantiles))
        runs = self._simulate(SimulationRequest(joined, warmups, None, solver, engine))
        return self._shape_results(past, [y[n:] for y, n in zip(runs, warmups, strict=True)])

    def score(
        self,
        series: Records | pd.DataFrame,
        warmup: int | None = None,
        metric: str = "rmse",
        **options: Any,
    ) -> Any:
        """Return the error of `simulate`, which takes the `options`, on the observed outputs.

        `metric` is "rmse", "mse", "mae", "nrmse" (over the measurements' standard deviation) or
        "r2". The score is a number for one output, and an array for several.
        """
        check_choice("metric", metric, metrics.METRICS)
        for name in options:
            check_choice("argument", name, ("warmup", "metric", "initial", "solver", "engine"))
        series = frames.to_series(series, self.layout)
        records, scores = to_records(series), []
        for record, y in zip(records, self.simulate(records, warmup, **options), strict=True):
            if record.y is None:
                raise DataError("A score needs measured outputs. Pass Series(t, y, u).")
            values = metrics.compute_scores(to_columns(y), to_columns(record.y), metric)
            scores.append(float(values[0]) if len(values) == 1 else values)
        return scores[0] if isinstance(series, Series) else scores

    def plot(self, series: Records | pd.DataFrame, warmup: int | None = None) -> Any:
        """Return a figure of the measured and simulated outputs, the error and the inputs."""
        series = frames.to_series(series, self.layout)
        records = [self.layout.match_series(record) for record in to_records(series)]
        figures: list[Figure] = [
            plots.plot_simulation(record, to_columns(y), self.layout)
            for record, y in zip(records, self.simulate(records, warmup), strict=True)
        ]
        return figures[0] if isinstance(series, Series) else figures

    def report(self, series: Any, warmup: int | None = None) -> Any:
        """Return a table of scores with a row for each output, pooled over the records."""
        return diagnostics.compare({"": self}, series, warmup).loc[""].drop(columns="parameters")

    def plot_residuals(self, series: Any, warmup: int | None = None, lags: int = 50) -> Figure:
        """Plot the residuals' autocorrelation and their cross-correlation with the inputs."""
        return diagnostics.plot_residuals(self, frames.to_series(series, self.layout), warmup, lags)

    def plot_history(self) -> Figure:
        """Return a figure of the training loss."""
        return diagnostics.plot_history(self.history)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file of arrays and JSON. On a `ModelFileError`, an older file is unchanged."""
        _serialization.save(self, path)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Another model's call raises a `SettingError` that names it."""
            if name in MODEL_SPECIFIC_CALLS:
                return lambda *arguments, **options: self._raise_unsupported(name)
            return super().__getattribute__(name)

    def check_continues(self, model: Model | None) -> None:
        """Require that `model`, passed beside `start=`, does not contradict this fit's."""
        if model is None:
            return
        if type(model) is not type(self.model) or any(
            getattr(model, f.name) not in (None, getattr(self.model, f.name)) for f in fields(model)
        ):
            raise SettingError(f"start was fitted as {self.model}, not {model}. Omit model=.")

    def __repr__(self) -> str:
        layout, history = self.layout, self.history
        holds = zip(layout.input_names, layout.holds, strict=True)
        inputs = [f"{name} ({hold} hold)" if hold else name for name, hold in holds]
        lines = [
            f"Fit of {self.model}",
            f"  outputs     {', '.join(layout.output_names)}",
            f"  inputs      {', '.join(inputs) or 'none'}",
            f"  parameters  {len(self.parameters)}",
            f"  solver      {self.solver.name}, on the {self.engine} engine",
        ]
        if len(history):
            lines.append(f"  training    {history.stopped} after {history.seconds[-1]:.3g} s")
        if len(history.outliers):
            lines.append(f"  discounted  {describe_outliers(history.outliers)}")
        return "\n".join(lines)

    def _check_records(
        self, series: Records, warmup: int | None = None, solver: SolverLike = None
    ) -> list[Series]:
        """Return the records with their channels in the model's order, and diagnose their data."""
        records = [self.layout.match_series(record) for record in to_records(series)]
        check_count("warmup", warmup, 0)
        if warmup is not None and warmup >= (length := min(map(len, records))):
            raise DataError(
                f"warmup={warmup} leaves nothing to simulate in a series of {length} samples. Use "
                "a shorter warm-up."
            )
        for record in records:
            self._check_duration(record.t[0], record.t[-1], len(record), solver)
        plausibility.check_records(self.layout, records)
        return records

    def _check_record(self, call: str, series: Series, warmup: int | None) -> Series:
        if not isinstance(series, Series):
            raise DataError(f"{call} takes one Series, not {type(series).__name__}.")
        return self._check_records(series, warmup)[0]

    def _check_duration(
        self, start: float, end: float, sample_count: int, solver: SolverLike = None
    ) -> None:
        solver = self.solver if solver is None else solver
        if self._has_fixed_steps and Solver.coerce(solver).has_automatic_step:
            plausibility.check_duration(self.layout, start, end, sample_count)

    def _continue_records(
        self,
        pasts: list[Series],
        times: list[Array],
        inputs: list[Input | None],
        solver: SolverLike = None,
    ) -> list[Series]:
        """Return each past, continued over its `times` under its `inputs`, and diagnose both."""
        layout, matched, futures = self.layout, [], []
        for past, t, u in zip(pasts, times, inputs, strict=True):
            matched.append(layout.match_series(past))
            future = Series(t, u=u, hold=past.hold)
            if future.input_count != past.input_count:
                raise DataError(
                    f"The past has the inputs {list(past.input_names)}, but the future has "
                    f"{list(future.input_names)}. Pass the future inputs as u=."
                )
            if isinstance(future.input_names, DefaultNames):
                future.input_names = past.input_names
            futures.append(layout.match_series(future))
            self._check_duration(past.t[0], t[-1], len(past) + len(t), solver)
        plausibility.check_records(layout, matched, futures)
        return list(map(append_future, matched, futures, strict=True))

    def _simulate(self, request: SimulationRequest) -> list[Array]:
        """Return results of shape (samples, outputs), which are NaN in the warm-up."""
        raise NotImplementedError

    def _forecast_quantiles(
        self, records: list[Series], warmups: list[int], quantiles: Sequence[float]
    ) -> list[Array]:
        """Return quantiles after each record's warm-up, shape (quantiles, samples, outputs)."""
        self._raise_unsupported("forecasts with quantiles")

    def _select_backend(self, solver: SolverLike = None, engine: str | None = None) -> Backend:
        chosen = self.solver if solver is None else Solver.coerce(solver)
        default = self.engine if solver is None else "embedded"
        name = "auto" if engine is None else engine
        return Backend(chosen, select_engine(name, chosen, self.model.sciml_requirement, default))

    def _shape_results(self, given: Records, results: list[Array]) -> Any:
        """Return the results in the form and the channel order of the `given` series."""
        shaped = []
        for record, y in zip(to_records(given), results, strict=True):
            is_flat = self.layout.is_flat if record.y is None else record.y.ndim == 1
            shaped.append(y[..., 0] if is_flat else self.layout.to_series_order(y, record))
        return shaped[0] if isinstance(given, Series) else shaped

    def _raise_unsupported(self, call: str) -> NoReturn:
        raise SettingError(f"{type(self.model).__name__} does not support {call}.")
