"""Recover the force on a known oscillator from noisy measurements of its position."""

import matplotlib.pyplot as plt
import numpy as np
from _script import run_example
from scipy.integrate import solve_ivp

import pyccnn

equations = pyccnn.Equations(
    lambda x, v, force, t: {"x": v, "v": force(t) - 4 * x - 0.5 * v},
    states={"x": 0.0, "v": 0.0},
    parameters={"force": pyccnn.Spline(0, 10, pieces=40)},
    outputs=["x"],
)


def force(t):
    return 3 * np.exp(-((t - 3) ** 2)) - 2 * np.exp(-((t - 6.5) ** 2) / 0.8)


def main(solver="Tsit5", engine="auto", seed=0):
    t = np.linspace(0, 10, 401)
    x = solve_ivp(
        lambda t, s: [s[1], force(t) - 4 * s[0] - 0.5 * s[1]], (0, 10), [0, 0], t_eval=t, rtol=1e-9
    ).y[0]
    measured = x + 0.005 * np.random.default_rng(seed).standard_normal(len(t))
    fit = pyccnn.fit(pyccnn.Series(t, measured), equations, solver=solver, engine=engine)
    recovered = fit.term("force", t)

    figure, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
    top.plot(t, measured, ".", markersize=3)
    top.set_ylabel("measured position")
    bottom.plot(t, np.column_stack([force(t), recovered]), label=["true", "recovered"])
    bottom.set(xlabel="time", ylabel="force")
    bottom.legend()
    error = np.sqrt(np.mean((recovered - force(t)) ** 2)) / force(t).std()
    return {"NRMSE of the force": error}, figure


if __name__ == "__main__":
    run_example(main)
