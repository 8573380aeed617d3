"""`pyccnn.fit`."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict, replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from pyccnn._validation import check_bool, check_count
from pyccnn.data import plausibility
from pyccnn.data.grid import Grid
from pyccnn.data.io.table import from_frame, is_frame
from pyccnn.data.layout import align_records
from pyccnn.data.series import Series, match_equations, to_records
from pyccnn.engines.selection import select_engine
from pyccnn.engines.solvers import Solver
from pyccnn.errors import SettingError
from pyccnn.models.equations import training as equations
from pyccnn.models.equations.fit import EquationsFit
from pyccnn.models.equations.model import Equations
from pyccnn.models.latent import training as latent
from pyccnn.models.latent.fit import LatentFit
from pyccnn.models.latent.model import LatentODE
from pyccnn.models.neural import training as neural
from pyccnn.models.neural.fit import NeuralFit
from pyccnn.models.neural.model import CCNN, NeuralModel
from pyccnn.models.tdnn import training as tdnn
from pyccnn.models.tdnn.fit import TDNNFit
from pyccnn.models.tdnn.model import TDNN
from pyccnn.models.wavenet import training as wavenet
from pyccnn.models.wavenet.fit import WaveNetFit
from pyccnn.models.wavenet.model import WaveNet
from pyccnn.results import frames
from pyccnn.results.fit import Fit
from pyccnn.systems.model import DiscreteModel, Model
from pyccnn.training.checkpoint import Checkpoint
from pyccnn.training.history import describe_outliers
from pyccnn.training.job import Job, limit_blas_threads
from pyccnn.training.monitor import Monitor
from pyccnn.training.options import Training
from pyccnn.training.outliers import OutlierFilter, OutliersChangedError

TRAINERS: dict[type, Callable[[Any, Job], Fit]] = {
    NeuralModel: neural.train,
    Equations: equations.train,
    LatentODE: latent.train,
    TDNN: tdnn.train,
    WaveNet: wavenet.train,
}


class _Options(TypedDict, total=False):
    engine: str
    seed: int
    progress: bool
    executor: Executor | None
    checkpoint: str | os.PathLike[str] | None


type _Training = Training | None
type _Solver = Solver | str | None


# fmt: off
@overload
def fit[F: Fit](data: Any, model: Model | None = ..., training: _Training = ...,
                solver: _Solver = ..., *, start: F, **options: Unpack[_Options]) -> F: ...
@overload
def fit(data: Any, model: NeuralModel | None = ..., training: _Training = ...,
        solver: _Solver = ..., **options: Unpack[_Options]) -> NeuralFit: ...
@overload
def fit(data: Any, model: Equations, training: _Training = ...,
        solver: _Solver = ..., **options: Unpack[_Options]) -> EquationsFit: ...
@overload
def fit(data: Any, model: LatentODE, training: _Training = ...,
        solver: _Solver = ..., **options: Unpack[_Options]) -> LatentFit: ...
@overload
def fit(data: Any, model: TDNN, training: _Training = ...,
        **options: Unpack[_Options]) -> TDNNFit: ...
@overload
def fit(data: Any, model: WaveNet, training: _Training = ...,
        **options: Unpack[_Options]) -> WaveNetFit: ...
@overload
def fit(data: Any, model: Model | None = ..., training: _Training = ..., solver: _Solver = ...,
        engine: str = ..., seed: int = ..., progress: bool = ..., start: Fit | None = ...,
        executor: Executor | None = ...,
        checkpoint: str | os.PathLike[str] | None = ...) -> Fit: ...
# fmt: on


def fit(
    data: Any,
    model: Model | None = None,
    training: Training | None = None,
    solver: Solver | str | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
    start: Fit | None = None,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    """Fit a model to one record, or to several records of the same system.

    Args:
        data: A `Series`, a list of them, or a frame that `from_frame` reads with no arguments.
        model: The model's description; `CCNN()` by default.
        training: A `Training`.
        solver: A `Solver` or a name from `pyccnn.solvers()`; "Tsit5" by default.
        engine: "embedded", "sciml", or "auto" for the first of them that supports the call.
        seed: The same seed gives the same fit, unless a time budget stops it.
        progress: Whether to show the choices and the progress on standard error.
        start: A fit to continue from. Its model, scaling and solver are kept.
        executor: A `concurrent.futures` executor for model selection and restarts. The result is
            the same as without one.
        checkpoint: A file that stores the progress. If the fit is killed or stopped, the same call
            resumes from it. It is deleted when the fit finishes.

    Returns:
        The model's kind of `Fit`. After Ctrl-C it is the best fit so far.

    Raises:
        DataError: The records cannot be fitted.
        SettingError: An argument is invalid, or the model does not support it.
        DivergenceError, StepLimitError: The model has no solution from any starting point.
    """
    if is_frame(data):
        data = frames.to_series(data, start.layout) if isinstance(start, Fit) else from_frame(data)
    records, training = to_records(data), Training() if training is None else training
    for name, value, kind, example in (
        ("model", model, Model, "pyccnn.CCNN()"),
        ("training", training, Training, "pyccnn.Training()"),
        ("start", start, Fit, "the result of pyccnn.fit or pyccnn.load"),
        ("executor", executor, Executor, "a concurrent.futures.Executor, or client.get_executor()"),
    ):
        if value is not None and not isinstance(value, kind):
            raise SettingError(f"{name} must be like {example}, not {value!r}.")
    check_count("seed", seed, 0)
    check_bool("progress", progress)
    if start is not None:
        start.check_continues(model)
    model = start.model if start else model or CCNN()
    records = _match_records(records, model, start)
    start = start and replace(start, layout=start.layout.extend_ranges(records))
    if isinstance(model, DiscreteModel):
        model.check_call(solver)
    solver = Solver.coerce(solver if solver is not None else start.solver if start else "Tsit5")
    if not (trainers := [train for kind, train in TRAINERS.items() if isinstance(model, kind)]):
        raise SettingError(f"{type(model).__name__} is not a model that can be fitted.")
    backend = select_engine(engine, solver, model.sciml_requirement)
    if executor is not None and backend.name != "embedded":
        raise SettingError(f"executor needs the embedded engine, not {backend.name!r}.")
    backend.wait_until_ready()  # The time budget excludes installing and compiling.
    monitor = Monitor(progress=progress, max_seconds=training.max_seconds)
    rng = np.random.default_rng(seed)
    job = Job(records, training, solver, backend, monitor, rng, start, executor)
    if checkpoint is not None:
        grids = [Grid.from_records([r], [None] * r.input_count, r.output_count) for r in records]
        arrays = [array for grid in grids for array in (grid.t, grid.u, grid.y)]
        # The repr of Equations names only their variables.
        description = asdict(model) if isinstance(model, Equations) else model
        settings = description, replace(training, max_seconds=None), solver, seed
        store = Checkpoint(checkpoint, *arrays, *settings, start and start.parameters)
        job = replace(job, checkpoint=store, call_log=store.open_log())
    try:
        with limit_blas_threads():
            result = _train_without_outliers(trainers[0], model, job)
    finally:
        monitor.close_bar()
        if job.checkpoint:
            job.checkpoint.save()
    if checkpoint is not None and result.history.stopped == "finished":
        os.remove(checkpoint)
    return result


def _match_records(records: list[Series], model: Model, start: Fit | None) -> list[Series]:
    """Return the records with their channels in one order, and diagnose their data."""
    if start is not None:
        records = [start.layout.match_series(record) for record in records]
        for record in records:
            start._check_duration(record.t[0], record.t[-1], len(record))
        plausibility.check_time_units(start.layout, records)
    else:
        records = align_records(records)
        if isinstance(model, Equations):
            records = [match_equations(r, model.outputs.names, model.inputs) for r in records]
    plausibility.check_training_records(records)
    return records


def _train_without_outliers(train: Callable[[Any, Job], Fit], model: Model, job: Job) -> Fit:
    """Call `train`, and again whenever its `job.check_outliers` changes the set of outliers."""
    outliers = OutlierFilter(job.records, enabled=job.training.drop_outliers)
    while True:
        try:
            fit = train(model, replace(job, records=outliers.records, outliers=outliers))
        except OutliersChangedError:
            job.monitor.log(f"refitting without {describe_outliers(outliers.to_array())}")
            job.monitor.get_partial_result = lambda: None
        else:
            return replace(fit, history=replace(fit.history, outliers=outliers.to_array()))
