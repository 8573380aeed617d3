"""Samples per second through `fit.stream()`, for a small model of the Silverbox.

python benchmarks/stream.py DATA
"""

import sys
import time
from pathlib import Path

import numpy as np

import pyccnn

train = pyccnn.read_csv(Path(sys.argv[1]) / "silverbox" / "train.csv")
fit = pyccnn.fit(train, pyccnn.CCNN(window=0.01, order=6, width=10, hidden=0), progress=False)


def measure_throughput(sample_count, chunk_size, is_observed):
    """Return the best of five runs. Outputs after the warm-up are pushed if `is_observed`."""
    t, u, y = (
        train.t[1] * np.arange(sample_count),
        *(np.resize(v, sample_count) for v in (train.u, train.y)),
    )
    parts = [
        v[50:].tolist()
        if chunk_size == 1
        else np.split(v[50:], range(chunk_size, sample_count - 50, chunk_size))
        for v in (t, u, y)
    ]
    min_seconds = np.inf
    for _ in range(5):
        stream = fit.stream()
        stream.push(t[:50], u[:50], y[:50])
        start_time = time.perf_counter()
        for arguments in zip(*parts[: 2 + is_observed], strict=True):
            stream.push(*arguments)
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return (sample_count - 50) / min_seconds


for sample_count, chunk_size in (10_000, 1), (500_000, 10_000):
    free, corrected = (
        measure_throughput(sample_count, chunk_size, False),
        measure_throughput(sample_count, chunk_size, True),
    )
    print(f"chunks of {chunk_size}: {free:,.0f} in free run, {corrected:,.0f} with every output")
