"""Fit the published input-output records and print their test RMSE.

    python benchmarks/records.py DATA                     # defaults, five seeds
    python benchmarks/records.py DATA --settings chosen   # the settings below, one seed
    python benchmarks/records.py DATA --validation        # never opens a test file

DATA holds a directory for each record, with train*.csv and test*.csv as nonlinearbenchmark.org
splits them.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

import pyccnn
from pyccnn import CCNN, NeuralODE, Training
from pyccnn.engines.selection import EMBEDDED

# The warm-up, and the factor to the published unit.
RECORDS = {
    "silverbox": (50, 1e3),
    "wiener_hammerstein": (50, 1e3),
    "cascaded_tanks": (50, 1),
    "emps": (20, 1e3),
    "ced": (10, 1),
    "helicopter": (100, 1),
}
SETTINGS = {
    "default": {name: (CCNN(), Training()) for name in RECORDS},
    "small": {"silverbox": (CCNN(window=0.01, order=6, width=10, hidden=0), Training())},
    "chosen": {
        "silverbox": (NeuralODE(width=16, hidden=3, affine=True), Training(restarts=9)),
        "wiener_hammerstein": (NeuralODE(width=12, hidden=6), Training(restarts=9)),
        "cascaded_tanks": (
            NeuralODE(width=8, hidden=2, affine=True),
            Training(restarts=32, weight_decay=1e-4),
        ),
        "emps": (NeuralODE(hidden=1, affine=True, readout=0), Training(restarts=25)),
        "ced": (NeuralODE(width=4, hidden=3, readout=4), Training(restarts=32)),
    },
}


def load_records(directory, validation):
    """Return the training records, and the test records by name."""
    if directory.name == "helicopter":  # it has no official split
        channels = {"inputs": ["u_pitch", "u_yaw"], "outputs": ["y_pitch", "y_yaw"]}
        train, validation = [pyccnn.read_csv(directory / "data.csv", **channels)], True
    else:
        train = [pyccnn.read_csv(path) for path in sorted(directory.glob("train*.csv"))]
    if validation:
        parts = [record.split(at=record.t[3 * len(record) // 4]) for record in train]
        return [past for past, _ in parts], {f"end {k}": end for k, (_, end) in enumerate(parts, 1)}
    return train, {path.stem: pyccnn.read_csv(path) for path in sorted(directory.glob("test*.csv"))}


def get_peak_megabytes():
    """Return the peak memory of this process and of its Julia, on Linux."""
    status = Path(f"/proc/{EMBEDDED.pid}/status").read_text()
    julia_kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return (julia_kilobytes + resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--records", nargs="+", choices=RECORDS)
    parser.add_argument("--settings", choices=SETTINGS, default="default")
    parser.add_argument("--seeds", type=int, help="default: 5 with the default settings, else 1")
    parser.add_argument("--validation", action="store_true", help="score the last training quarter")
    parser.add_argument("--progress", action="store_true")
    arguments = parser.parse_args()
    settings = SETTINGS[arguments.settings]
    EMBEDDED.wait_until_ready()
    for name in arguments.records or settings:
        (warmup, unit_factor), (model, training) = RECORDS[name], settings[name]
        train, tests = load_records(arguments.data / name, arguments.validation)
        print(f"{name}: {', '.join(tests)}")
        scores = []
        for seed in range(arguments.seeds or (5 if arguments.settings == "default" else 1)):
            start_time = time.perf_counter()
            fit = pyccnn.fit(train, model, training, seed=seed, progress=arguments.progress)
            seconds = time.perf_counter() - start_time
            scores.append(unit_factor * np.hstack(fit.score(list(tests.values()), warmup)))
            print(
                f"  seed {seed}: {np.round(scores[-1], 4)} in {seconds:.1f} s, "
                f"{fit.layout.holds[0]} hold, {len(fit.members)} x {fit.model}",
                flush=True,
            )
        print(
            f"  median {np.round(np.median(scores, axis=0), 4)}; peak {get_peak_megabytes():.0f} MB"
        )


if __name__ == "__main__":
    main()
