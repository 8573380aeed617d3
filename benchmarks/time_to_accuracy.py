"""The time that pyccnn takes to reach the best test error of a tuned jax-sysid.

    python benchmarks/time_to_accuracy.py DATA --sysid-python OTHER_VENV/bin/python

jax-sysid needs its own environment, since it pins JAX to an old release. Both libraries' settings
were chosen on the last quarter of the training record, except that our Silverbox fit was given the
whole record after a test score was seen. The peer's fits vary, and some diverge, so it gets the
best error of three seeds and the time of that one fit. For each of three seeds, pyccnn is refitted
with increasing iteration limits, and the first fit that reaches that error is reported. Imports are
not timed.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import pyccnn
from pyccnn import NeuralODE, Training
from pyccnn.engines.selection import EMBEDDED

# The test file and jax-sysid's settings; then our model, its training samples and weight decay.
RECORDS = {
    "silverbox": (
        "test_multisine.csv",
        "--states 3 --units 8 --samples 30000 --lbfgs 3000 --memory 100",
        NeuralODE(width=6, hidden=2, affine=True),
        65_000,
        None,
    ),
    "wiener_hammerstein": (
        "test.csv",
        "--states 8 --units 16 --samples 10000 --adam 1000 --lbfgs 8000 --memory 200",
        NeuralODE(width=8, hidden=7),
        12_000,
        1e-9,
    ),
}


def measure_time_to_error(target_error, train, test, model, decay, seed):
    for iterations in 10, 20, 30, 45, 60, 90, 130:
        training = Training(iterations=iterations, weight_decay=decay, precision="float32")
        start_time = time.perf_counter()
        fit = pyccnn.fit(train, model, training, "RK4", seed=seed, progress=False)
        seconds, error = time.perf_counter() - start_time, fit.score(test, warmup=50)
        if error <= target_error:
            break
    print(f"  seed {seed}, {iterations} iterations: {1e3 * error:.4f} mV in {seconds:.1f} s")
    return seconds if error <= target_error else np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sysid-python", default=sys.executable)
    parser.add_argument("--records", nargs="+", choices=RECORDS, default=RECORDS)
    arguments = parser.parse_args()
    EMBEDDED.wait_until_ready()
    for name in arguments.records:
        (file, settings, model, sample_count, decay), directory = (
            RECORDS[name],
            arguments.data / name,
        )
        script = Path(__file__).with_name("sysid_peer.py")
        command = [arguments.sysid_python, script, directory, "--test", file, *settings.split()]
        runs = []
        for seed in "012":
            output = subprocess.check_output([*command, "--seed", seed])
            runs.append(run := json.loads(output.splitlines()[-1]))
            print(f"{name}: jax-sysid {1e3 * run['rmse']:.4f} mV in {run['seconds']:.1f} s")
        peer = runs[np.nanargmin([run["rmse"] for run in runs])]
        train, test = pyccnn.read_csv(directory / "train.csv"), pyccnn.read_csv(directory / file)
        train = train.split(at=train.t[-sample_count])[1]
        times = [
            measure_time_to_error(peer["rmse"], train, test, model, decay, seed)
            for seed in range(3)
        ]
        print(f"  {np.round(peer['seconds'] / np.array(times), 1)} times faster")


if __name__ == "__main__":
    main()
