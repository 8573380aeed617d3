"""The chirp study: a Continuous CNN beside a TDNN and a neural ODE.

A chirp drives dy/dt = -y - y³ + ∫₀¹ K(τ) u(t - τ) dτ. Each model is fitted to one sweep and
simulates another, on clean data and on data with typical sensor faults. Then each
continues a chirp that has no input.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.interpolate import CubicSpline

import pyccnn
from pyccnn import CCNN, TDNN, NeuralODE, Series
from pyccnn.data.simulated import chirp, chirp_kernel, chirp_system

STEP, WARMUP_DURATION = 0.025, 2.0
TAU = np.linspace(0, 1, 101)
# The input enters linearly and through its past alone, so that the kernel is identifiable.
KERNEL_FORM = {"affine": True, "output_memory": False, "direct_input": False}
DRIVEN_MODELS = {
    "CCNN": CCNN(window=1.0, order=16, kernel_order=8, width=6, hidden=0, **KERNEL_FORM),
    "TDNN": TDNN(window=1.0, output_window=3 * STEP, width=6),
    "NeuralODE": NeuralODE(window=1.0, order=8, width=6, hidden=7, affine=True),
}
AUTONOMOUS_MODELS = {
    "CCNN, K(τ, t)": CCNN(window=0.3, order=3, width=0, hidden=0, time_degree=3),
    "CCNN, K(τ)": CCNN(window=1.0, order=6, width=6, hidden=0),
    "TDNN": TDNN(window=1.0, width=6),
    "NeuralODE": NeuralODE(width=8, hidden=2),
}
CASES = {
    "clean": {},
    "50% of outputs dropped": {"dropped": 0.5},
    "80% of outputs dropped": {"dropped": 0.8},
    "times jittered by 45%": {"jitter": 0.45},
    "5% noise": {"noise": 0.05},
    "tested at 17 Hz, not 40": {"test_step": 1 / 17},
}


def generate_records(rng, dropped=0.0, jitter=0.0, noise=0.0, test_step=STEP):
    """Return a corrupted training sweep, and another sweep with its true outputs."""

    def make_times(duration, step):
        t = np.arange(0, duration, step)
        return t + np.append(0, jitter * step * rng.uniform(-1, 1, len(t) - 1))

    train = chirp_system(make_times(60, STEP), chirp(0.02, 3.0, 60))
    y = train.y + noise * train.y.std() * rng.standard_normal(len(train))
    y[rng.random(len(y)) < dropped] = np.nan
    return Series(train.t, y, train.u), chirp_system(make_times(30, test_step), chirp(2.5, 0.1, 30))


def resample(series):
    """Return the record on the TDNN's regular grid. A TDNN skips missing values itself."""
    if np.allclose(np.diff(series.t), STEP):
        return series
    t = np.arange(0, series.t[-1] + STEP, STEP)
    return Series(t, *(CubicSpline(series.t, values)(t) for values in (series.y, series.u)))


def evaluate_driven(name, train, test, seed):
    """Return the fit, and its NRMSE on the test sweep."""
    preprocess = resample if name == "TDNN" else lambda series: series
    fit = pyccnn.fit(preprocess(train), DRIVEN_MODELS[name], seed=seed, progress=False)
    prepared = preprocess(test)
    warmup = int(np.searchsorted(prepared.t, WARMUP_DURATION))
    try:
        y = CubicSpline(prepared.t[warmup:], fit.simulate(prepared, warmup)[warmup:])
    except pyccnn.DivergenceError:
        return fit, np.inf
    is_scored = test.t >= prepared.t[warmup]
    return fit, np.sqrt(np.mean((y(test.t[is_scored]) - test.y[is_scored]) ** 2)) / test.y[
        is_scored
    ].std()


def compute_kernel_error(fit):
    truth = chirp_kernel(TAU)
    return np.linalg.norm(fit.kernel(TAU)[:, 0, 1] - truth) / np.linalg.norm(truth)


def forecast_chirp(model, seed):
    """Fit 40 s of a chirp with 1% noise, and continue it for 4 s. Return the truth too."""
    t = np.arange(0, 44, 0.04)
    truth = Series(t, chirp(0.3, 1.0, 44)(t))
    noise = 0.01 * truth.y.std() * np.random.default_rng(seed).standard_normal(len(t))
    past, future = Series(t, truth.y + noise).split(at=40)[0], truth.split(at=40)[1]
    return future, pyccnn.fit(past, model, seed=seed, progress=False).forecast(past, future.t)


def format_range(values):
    return f"{np.median(values):.3%} ({min(values):.3%} to {max(values):.3%})"


def main(seeds, cases, output):
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    left.plot(TAU, chirp_kernel(TAU), color="0.8", linewidth=6, label="true")
    for case in cases:
        errors = {name: [] for name in [*DRIVEN_MODELS, "kernel"]}
        for seed in range(seeds):
            train, test = generate_records(np.random.default_rng(seed), **CASES[case])
            for name in reversed(DRIVEN_MODELS):
                fit, error = evaluate_driven(name, train, test, seed)
                errors[name].append(error)
            errors["kernel"].append(compute_kernel_error(fit))
        left.plot(TAU, fit.kernel(TAU)[:, 0, 1], linewidth=1, label=case)
        print(
            case,
            *(f"{name} {format_range(e)}" for name, e in errors.items()),
            sep=" | ",
            flush=True,
        )
    for name, model in AUTONOMOUS_MODELS.items():
        runs = [forecast_chirp(model, seed) for seed in range(seeds)]
        errors = [np.sqrt(np.mean((y - future.y) ** 2)) / future.y.std() for future, y in runs]
        print(f"continuing a chirp | {name} {format_range(errors)}", flush=True)
        right.plot(runs[0][0].t, runs[0][1], linewidth=1, label=name)
    right.plot(runs[0][0].t, runs[0][0].y, color="0.8", linewidth=6, zorder=0, label="true")
    left.set(title="The recovered kernel", xlabel="lag τ", ylabel="K(τ)")
    right.set(title="A chirp, continued with no input", xlabel="time", ylim=(-1.3, 2.1))
    left.legend(frameon=False, fontsize=8)
    right.legend(frameon=False, fontsize=8, ncols=3)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("-o", "--output", default="chirp-study.png")
    main(**vars(parser.parse_args()))
