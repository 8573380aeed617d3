"""The speedup from a second thread, and the contention between NumPy's threads and Julia's.

    python benchmarks/threads.py DATA [--tasks gradient silverbox]

Each time is that of a new process with Julia started beforehand, and the best of three. The three
settings are interleaved, so that background load affects them equally.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import calls
import numpy as np
import records
from neural_ode import Workload

import pyccnn
from pyccnn.engines.selection import EMBEDDED

PUBLISHED = {"silverbox": "small", "wiener_hammerstein": "default"}
TASKS = "gradient", *PUBLISHED, *(name for name in calls.MODELS if name != "selection")
SETTINGS = {
    "one thread": {"PYCCNN_THREADS": "1"},
    "two": {"PYCCNN_THREADS": "2"},
    "two, and one for NumPy": {"PYCCNN_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"},
}


def prepare_task(task, directory):
    """Return a function that runs 20 gradients, or a fit to a published or generated data set."""
    if task == "gradient":
        gradient = Workload(16, 128, 256).build_gradient_function()
        return lambda: [gradient() for _ in range(20)]
    if task in PUBLISHED:
        train, settings = (
            records.load_records(directory / task, False)[0],
            records.SETTINGS[PUBLISHED[task]],
        )
        return lambda: pyccnn.fit(train, *settings[task], progress=False)
    rng = np.random.default_rng(0)
    train = [calls.generate_record(rng, 5000) for _ in range(64)]
    return lambda: pyccnn.fit(train, calls.MODELS[task], progress=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        EMBEDDED.wait_until_ready()
        run_task, start_time = prepare_task(arguments.child, arguments.data), time.perf_counter()
        run_task()
        print(time.perf_counter() - start_time)
        return
    print("task", *SETTINGS, "speedup", sep=" | ")
    for task in arguments.tasks:
        command = [sys.executable, __file__, arguments.data, "--child", task]
        rounds = [
            [float(subprocess.check_output(command, env=os.environ | s)) for s in SETTINGS.values()]
            for _ in range(3)
        ]
        best = np.min(rounds, axis=0)
        print(
            task, *(f"{s:.3g} s" for s in best), f"{best[0] / best[1]:.2f}", sep=" | ", flush=True
        )


if __name__ == "__main__":
    main()
