"""Stacked memories on a plant whose two time constants differ by factors of 10, 100 and 1,000.

    python benchmarks/time_scales.py [RATIO ...]

The plant adds a fast lag of the input to a saturated slow one. No model has a hidden state, so
the slow part can be learned only through memory.
"""

import sys
import time

import numpy as np
from scipy.signal import lfilter

import pyccnn
from pyccnn import CCNN, Series


def generate_record(seed, ratio, sample_count):
    rng = np.random.default_rng(seed)
    widths = np.unique(np.geomspace(2, 2 * ratio, 4).astype(int))
    u = sum(np.repeat(rng.uniform(-1, 1, sample_count // w + 1), w)[:sample_count] for w in widths)
    fast, slow = (lfilter([0, 1 - a], [1, -a], u) for a in np.exp(-1 / np.array([1, ratio])))
    return Series(np.arange(sample_count), fast + 2 * np.tanh(2 * slow), u, "zero")


for ratio in map(int, sys.argv[1:] or (10, 100, 1000)):
    sample_count = max(4000, 40 * ratio)
    train, test = generate_record(0, ratio, sample_count), generate_record(1, ratio, sample_count)
    max_level_count = int(
        np.ceil(np.log2(ratio))
    )  # the last window is four slow time constants or more
    for levels in 1, max_level_count:
        model = CCNN(window=8.0, order=2, width=4, hidden=0, levels=levels, output_memory=False)
        start_time = time.perf_counter()
        fit = pyccnn.fit(train, model, progress=False)
        seconds = time.perf_counter() - start_time
        error = fit.score(test, warmup=12 * ratio, metric="nrmse")
        print(
            f"ratio {ratio:>4}, {levels:>2} levels, {fit.structure.state_count:>2} states: "
            f"NRMSE {error:.2%} in {seconds:.0f} s",
            flush=True,
        )
