"""Time WaveNet's cached generation, one sample at a time, after histories of several lengths.

python benchmarks/wavenet_generation.py
"""

import timeit

import numpy as np

import pyccnn

STEP_COUNT = 20_000


def time_forecast(fit, past, step_count):
    t = len(past) + np.arange(step_count)
    return min(timeit.repeat(lambda: fit.forecast(past, t), number=1, repeat=7))


def main():
    for layer_count, sample_count in (8, 300), (8, 100_000), (12, 100_000):
        past = pyccnn.Series(
            np.arange(sample_count), np.random.default_rng(0).standard_normal(sample_count)
        )
        model = pyccnn.WaveNet(dilations=2 ** np.arange(layer_count), horizon=1)
        fit = pyccnn.fit(past, model, pyccnn.Training(iterations=0, segments=1), progress=False)
        first_seconds, total_seconds = (
            time_forecast(fit, past, 1),
            time_forecast(fit, past, 1 + STEP_COUNT),
        )
        step_seconds = (total_seconds - first_seconds) / STEP_COUNT
        print(
            f"{layer_count} layers, field {fit.receptive_field}, past {sample_count}: first sample "
            f"{1e3 * first_seconds:.1f} ms, each later one {1e6 * step_seconds:.1f} µs"
        )


if __name__ == "__main__":
    main()
