"""The validated arguments of `pyccnn.fit`, which every model's `train` function receives."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy from threadpoolctl import threadpool_limits

from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.data.signals import SampledChannel
from pyccnn.engines.base import DEADLINE, Engine, TrainingTimeoutError
from pyccnn.engines.solvers import Solver
from pyccnn.errors import SettingError
from pyccnn.systems.base import Backend
from pyccnn.systems.model import Model
from pyccnn.training.checkpoint import CallLog, Checkpoint
from pyccnn.training.history import History
from pyccnn.training.monitor import Monitor
from pyccnn.training.options import OPTIMIZERS, Training
from pyccnn.training.outliers import OutlierFilter


@dataclass(frozen=True)
class Job:
    """`start` is the `Fit` to continue from, or None. `records` have NaN for their outliers."""

    records: list[Series]
    training: Training
    solver: Solver
    engine: Engine
    monitor: Monitor
    rng: np.random.Generator
    start: Any = None
    executor: Executor | None = None
    checkpoint: Checkpoint | None = None
    call_log: CallLog = field(default_factory=CallLog)
    outliers: OutlierFilter | None = None

    @property
    def backend(self) -> Backend:
        return Backend(self.solver, self.engine)

    def build_layout(self) -> Layout:
        if self.start:
            return self.start.layout
        return Layout.from_records(self.records, scale=self.training.scale)

    def reject_options(
        self, model: Model, *names: str, optimizers: Sequence[str] = OPTIMIZERS, when: str = ""
    ) -> None:
        """Raise a `SettingError` if any of the named options, or another optimiser, is set."""
        values, subject = vars(self.training) | {"executor": self.executor}, type(model).__name__
        for name in names:
            default = getattr(Training, name, None)
            if values[name] != default and (name, values[name]) != ("restarts", 1):
                raise SettingError(f"{subject}{when} does not support {name}=. Omit it.")
        if others := set(self.training.optimizer or ()) - set(optimizers):
            raise SettingError(
                f"{subject}{when} does not support optimizer={others.pop()!r}. "
                f"Use one of {list(optimizers)}."
            )

    def log_choices(self, model: Model, layout: Layout) -> None:
        self.monitor.log(f"fitting {model}")
        channels = self.records[0].channels
        for name, hold, channel in zip(layout.input_names, layout.holds, channels, strict=True):
            if isinstance(channel, SampledChannel) and channel.hold is None:
                self.monitor.log(f"chose a {hold} hold for the input {name}")

    def check_outliers(self, grid: Grid, predictions: Iterable[Array]) -> None:
        """Restart training if the residuals of `predictions` change the set of outliers.

        Each prediction is one model's outputs at the nodes of `grid`, in the user's units.
        """
        if self.outliers and self.outliers.is_active:
            self.outliers.update([y[np.concatenate(grid.rows)] for y in predictions])

    def run[R](
        self, work: Callable[[], object], get_best: Callable[[], R | None]
    ) -> tuple[R, History]:
        """Call `work`, and return `get_best()`. Ctrl-C and a timeout stop it early."""
        stopped = "finished"
        try:
            with DEADLINE.set(self.monitor.deadline):
                work()
        except KeyboardInterrupt:
            if get_best() is None:
                raise
            self.monitor.log("interrupted; keeping the best parameters so far")
            stopped = "interrupted"
        except TrainingTimeoutError:
            stopped = "out of time"
        if (best := get_best()) is None:
            raise SettingError(
                f"max_seconds={self.training.max_seconds} ran out before the first iteration. "
                "Allow more time."
            )
        return best, self.monitor.to_history(stopped)

    def get_fit_fields(self, layout: Layout, history: History) -> dict[str, Any]:
        """Return the fields of a `Fit` that do not depend on the model."""
        solver, engine = self.backend
        return {"layout": layout, "solver": solver, "engine": engine.name, "history": history}


_BLAS_LIMITS: list[Any] = []
_BLAS_LOCK = threading.Lock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """BLAS's threads would compete with Julia's, and its sums would depend on their number."""
    import scipy.linalg  # noqa: F401 - The limit applies only to loaded libraries.

    # Concurrent fits end in any order, so the last one restores the first one's limit.
    with _BLAS_LOCK:
        _BLAS_LIMITS.append(None if _BLAS_LIMITS else threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _BLAS_LOCK:
            if limit := _BLAS_LIMITS.pop():
                limit.restore_original_limits()
