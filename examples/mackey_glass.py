"""Solve the Mackey-Glass delay equation, and recover its delay and rates from noisy data."""

import matplotlib.pyplot as plt
import numpy as np
from _script import run_example
from scipy.integrate import solve_ivp

import pyccnn
from pyccnn import Unknown


def compute_derivative(x, lag, gain, decay):
    past = pyccnn.delay(x, lag)
    return gain * past / (1 + past**10) - decay * x


equations = pyccnn.Equations(
    compute_derivative, {"x": 1.2}, parameters={"lag": 17, "gain": 0.2, "decay": 0.1}
)


def solve_by_method_of_steps(t):
    """Return a reference solution. Each delay interval reads the solution of the previous one."""
    pieces = [lambda _: np.array([1.2])]
    for start in np.arange(0, t[-1] + 1, 17):

        def compute_rhs(time, x, past=pieces[-1]):
            return 0.2 * past(time - 17) / (1 + past(time - 17) ** 10) - 0.1 * x

        span, options = (start, start + 17), {"rtol": 1e-10, "atol": 1e-12, "dense_output": True}
        pieces.append(solve_ivp(compute_rhs, span, pieces[-1](start), "DOP853", **options).sol)
    return np.array([pieces[1 + int(time // 17)](time)[0] for time in t])


def main(solver="Tsit5", engine="auto", guess=12.0):
    t = np.arange(201.0)
    exact, x = (
        solve_by_method_of_steps(t),
        pyccnn.solve(equations, t, solver=solver, engine=engine)["x"],
    )

    data = pyccnn.Series(t, exact + 0.02 * np.random.default_rng(0).standard_normal(len(t)))
    model = equations.with_values(
        lag=Unknown(guess, 5, 40), gain=Unknown(0.15, lower=0), decay=Unknown(0.15, lower=0)
    )
    fit = pyccnn.fit(data, model, solver=solver, engine=engine)
    print(fit)

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    axes.plot(t, data.y, ".", color="0.6", label="measured")
    axes.plot(t, pyccnn.solve(model, t, solver=solver, engine=engine).y, ":", label="first guess")
    axes.plot(t, fit.simulate(data), label="fitted")
    axes.set(xlabel="time", ylabel="x")
    figure.legend(loc="outside upper right", ncols=3)
    return {"largest error": np.abs(x - exact).max(), "delay": fit.estimates["lag"]}, figure


if __name__ == "__main__":
    run_example(main)
