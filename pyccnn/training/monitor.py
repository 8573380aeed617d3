"""Record the history of a fit, show its progress, and enforce its time budget."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from tqdm import tqdm

from pyccnn._logging import log_progress
from pyccnn.engines.base import TrainingTimeoutError
from pyccnn.training.history import History


class Monitor:
    """`get_partial_result` returns the running task's best result so far, or None."""

    def __init__(self, *, progress: bool = False, max_seconds: float | None = None) -> None:
        self._progress, self._start_time = progress, time.perf_counter()
        self._max_seconds = max_seconds or math.inf
        self.deadline = max_seconds and self._start_time + max_seconds
        self.get_partial_result: Callable[[], Any] = lambda: None
        self._rows: list[tuple[int, float, float]] = []
        self._stages: list[str] = []
        self._bar: Any = None

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def spent_fraction(self) -> float:
        return self.elapsed_seconds / self._max_seconds

    def log(self, message: str) -> None:
        self.close_bar()
        log_progress(message, show=self._progress)

    def begin_stage(self, name: str, report_count: int) -> None:
        self._stages.append(name)
        if self._progress:
            self.close_bar()
            # With None, tqdm draws only on a terminal, which a notebook is not.
            disable = False if "ipykernel" in sys.modules else None
            label = name if len(name) <= 40 else f"{name[:39]}…"
            self._bar = tqdm(None, label, report_count, leave=False, disable=disable, delay=0.2)

    def record(self, loss: float) -> None:
        self._rows.append((len(self._stages) - 1, loss, self.elapsed_seconds))
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.3g}", refresh=False)
            self._bar.update()
        self.check_deadline()

    def extend(self, history: History) -> None:
        """Append the history of a task that ran on an executor."""
        for stage, loss in zip(history.stage.tolist(), history.loss.tolist(), strict=True):
            self._rows.append((len(self._stages) + stage, loss, self.elapsed_seconds))
        self._stages += history.stages

    def check_deadline(self) -> None:
        """Raise a timeout if the budget is spent and there is an iterate to return."""
        if self._rows and self.spent_fraction > 1:
            raise TrainingTimeoutError

    def to_history(self, stopped: str) -> History:
        stage, loss, seconds = np.array(self._rows, dtype=float).reshape(-1, 3).T
        return History(loss, seconds, stage.astype(np.int64), tuple(self._stages), stopped)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
