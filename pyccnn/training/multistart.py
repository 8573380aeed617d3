"""Independent training tasks, which give the same results locally and on an executor."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, wait
from dataclasses import replace
from functools import partial

import numpy as np

from pyccnn.errors import DivergenceError, EngineError, StepLimitError
from pyccnn.systems.base import Backend
from pyccnn.training.checkpoint import CallLog
from pyccnn.training.history import History
from pyccnn.training.job import Job, limit_blas_threads
from pyccnn.training.monitor import Monitor
from pyccnn.training.options import Training


def run_tasks[R](job: Job, tasks: Sequence[Callable[[Job], R]]) -> Iterator[R | ArithmeticError]:
    """Yield each picklable task's result, or its solver failure, in order.

    Each task gets a job with its own random generator and call log.
    """
    seeds = job.rng.integers(2**63, size=len(tasks)).tolist()
    logs = [job.checkpoint.open_log() if job.checkpoint else CallLog() for _ in tasks]
    shared = Job([], job.training, job.solver, job.engine, job.monitor, job.rng)
    if job.executor is None:
        for task, seed, log in zip(tasks, seeds, logs, strict=True):
            yield _run_task(task, replace(shared, rng=np.random.default_rng(seed), call_log=log))
        return
    futures = []
    try:
        for task, seed, log in zip(tasks, seeds, logs, strict=True):
            calls = None if log.calls is None else log.calls.copy()
            run = partial(_run_on_worker, task, seed, CallLog(calls), job.training, job.backend)
            futures.append(job.executor.submit(run))
        for future, log in zip(futures, logs, strict=True):
            while not wait([future], timeout=0.2).done:
                job.monitor.check_deadline()
            result, history, finished_log = future.result()
            job.monitor.extend(history)
            if job.checkpoint and log.calls is not None:
                log.calls[:] = finished_log.calls or []
                job.checkpoint.save_periodically()
            yield result
    except BrokenExecutor as error:
        raise EngineError(f"The executor broke: {error} Dask's survives a lost worker.") from None
    finally:
        for future in futures:
            future.cancel()


def _run_task[R](task: Callable[[Job], R], job: Job) -> R | ArithmeticError:
    try:
        return task(job)
    except (DivergenceError, StepLimitError) as error:
        return error


def _run_on_worker[R](
    task: Callable[[Job], R], seed: int, log: CallLog, training: Training, backend: Backend
) -> tuple[R | ArithmeticError, History, CallLog]:
    backend.engine.start()
    job = Job([], training, *backend, Monitor(), np.random.default_rng(seed), call_log=log)
    with limit_blas_threads():
        return _run_task(task, job), job.monitor.to_history("finished"), log
