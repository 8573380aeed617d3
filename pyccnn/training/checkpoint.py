"""Resume a fit that was killed.

A fit is a deterministic set of tasks, and each task is a sequence of optimiser calls. A checkpoint
stores each call's best iterate. A second attempt skips the finished calls and continues the rest.
"""

import hashlib
import json
import math
import os
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn._files import open_atomically
from pyccnn._validation import check_path
from pyccnn.data.arrays import Array
from pyccnn.errors import ModelFileError
from pyccnn.optimize.objective import Objective
from pyccnn.optimize.optimizers import Callback


@dataclass
class OptimizerCall:
    best: Array
    start_digest: str
    completed_fraction: float = 0.0
    rng_state: Any = None


@dataclass
class CallLog:
    """One task's optimiser calls. With `calls` None, nothing is recorded."""

    calls: list[OptimizerCall] | None = None
    on_progress: Callable[[], None] | None = None
    _cursor: int = field(default=0, init=False)

    def resume(
        self,
        run: Callable[[Array, int, Callback], None],
        objective: Objective,
        p: Array,
        iteration_count: int,
        report_count: int,
        callback: Callback,
    ) -> None:
        """Do the part of `run(p, iteration_count, callback)` that no earlier attempt finished."""
        if iteration_count == 0:
            return
        if self.calls is None:
            run(p, iteration_count, callback)
            return
        digest, rng, min_value = hashlib.sha256(p.tobytes()).hexdigest(), objective.rng, math.inf
        if self._cursor == len(self.calls) or self.calls[self._cursor].start_digest != digest:
            self.calls[self._cursor :] = [OptimizerCall(p, digest)]
        call, self._cursor = self.calls[self._cursor], self._cursor + 1
        if call.best is not p:
            if rng and call.rng_state:
                rng.bit_generator.state = call.rng_state
            callback(call.best, min_value := objective.compute_loss(call.best))

        def record(trial: Array, value: float) -> None:
            nonlocal min_value
            if value < min_value:
                call.best, min_value = trial, value
            call.completed_fraction += 1 / report_count
            call.rng_state = rng and rng.bit_generator.state
            if self.on_progress:
                self.on_progress()
            callback(trial, value)

        if call.completed_fraction < 1:
            run(call.best, math.ceil((1 - call.completed_fraction) * iteration_count), record)
            call.completed_fraction, call.rng_state = 1.0, rng and rng.bit_generator.state


class Checkpoint:
    """The call logs of the fit that the arrays and reprs in `identity` describe."""

    def __init__(self, path: str | os.PathLike[str], *identity: Any) -> None:
        check_path(path)
        digest = hashlib.sha256()
        for part in identity:
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
        self._path, self._fingerprint, self._task_count = Path(path), digest.hexdigest(), 0
        self._tasks: list[list[OptimizerCall]] = self._read() if self._path.exists() else []
        self.save()

    def open_log(self) -> CallLog:
        """Return the next task's log."""
        self._task_count += 1
        self._tasks += [[]] * (self._task_count > len(self._tasks))
        return CallLog(self._tasks[self._task_count - 1], self.save_periodically)

    def save_periodically(self) -> None:
        if time.monotonic() - self._saved_at > thresholds.CHECKPOINT_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        tasks = [[[*vars(call).values()][1:] for call in calls] for calls in self._tasks]
        index = json.dumps({"fingerprint": self._fingerprint, "tasks": tasks})
        with open_atomically(self._path) as file:
            np.savez(file, *(call.best for calls in self._tasks for call in calls), index=index)
        self._saved_at = time.monotonic()

    def _read(self) -> list[list[OptimizerCall]]:
        try:
            with np.load(self._path, allow_pickle=False) as file:
                index = json.loads(file["index"].item())
                arrays = (file[f"arr_{k}"] for k in range(len(file)))
                if index["fingerprint"] == self._fingerprint:
                    return [[OptimizerCall(next(arrays), *c) for c in t] for t in index["tasks"]]
        except OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile:
            message = "exists and is no checkpoint. Name another file."
        else:
            message = (
                "is the checkpoint of other data or settings. Delete it, or name another file."
            )
        raise ModelFileError(f"{self._path} {message}")
