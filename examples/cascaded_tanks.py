"""The Cascaded Tanks benchmark as a grey box: Torricelli's law, overflow and a learned term.

`directory` holds the benchmark's train.csv and test.csv, with the columns t, u and y.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from _script import run_example

import pyccnn
from pyccnn import Unknown


def compute_derivatives(
    upper,
    lower,
    pump,
    inflow,
    drain,
    feed,
    outflow,
    overflow_fraction,
    capacity,
    offset,
    correction,
):
    upper_flow, lower_flow = np.sqrt(np.maximum(upper, 0)), np.sqrt(np.maximum(lower, 0))
    # A full tank overflows within a sample. A fraction of the upper overflow enters the lower tank.
    upper_overflow, lower_overflow = (
        np.maximum(upper - 10, 0) / 2,
        np.maximum(lower + offset - capacity, 0) / 2,
    )
    known = [
        inflow * pump - drain * upper_flow - upper_overflow,
        feed * upper_flow
        + overflow_fraction * upper_overflow
        - outflow * lower_flow
        - lower_overflow,
    ]
    return known + 0.01 * correction(upper / 5 - 1, lower / 5 - 1)


equations = pyccnn.Equations(
    compute_derivatives,
    states={"upper": Unknown(5, 0, 10), "lower": Unknown(5, 0, 12)},
    inputs=["pump"],
    parameters={
        **dict.fromkeys(["inflow", "drain", "feed", "outflow"], Unknown(0.05, lower=0)),
        "overflow_fraction": Unknown(0.5, lower=0),
        "capacity": Unknown(10.1, 10, 12),
        "offset": Unknown(0, -3, 2.9),
        "correction": pyccnn.Network(4, outputs=2),
    },
    outputs=lambda lower, offset: {"level": np.minimum(lower + offset, 10)},
)


def main(directory, solver="Tsit5", engine="auto", seed=0, fits=5):
    """The record is short and single fits vary widely, so predict the median of several."""
    train, test = (pyccnn.read_csv(Path(directory, f"{name}.csv")) for name in ("train", "test"))
    solver, runs = pyccnn.Solver(solver, reltol=1e-5), []
    for fit_seed in range(seed * fits, (seed + 1) * fits):
        fit = pyccnn.fit(
            train, equations, solver=solver, engine=engine, seed=fit_seed, progress=False
        )
        runs.append(fit.simulate(test, warmup=50))
    print(fit)
    y = np.median(runs, axis=0)

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    axes.plot(test.t, test.y, ".", color="0.6", label="measured")
    axes.plot(test.t, y, label="simulated")
    axes.set(xlabel="time (s)", ylabel="level (V)")
    figure.legend(loc="outside upper right", ncols=2)
    return {"test RMSE (V)": np.sqrt(np.nanmean((y - test.y) ** 2))}, figure


if __name__ == "__main__":
    run_example(main)
