"""The input I(t) = t² drives x' = I, y' = x, as a Python function and as a Julia closure."""

import matplotlib.pyplot as plt
import numpy as np
from _script import run_example

import pyccnn

equations = pyccnn.Equations(lambda x, drive: [drive, x], states=["x", "y"], inputs=["drive"])


def main(solver="Tsit5", engine="auto"):
    t = np.linspace(0, 10, 41)
    exact = np.column_stack([t**3 / 3, t**4 / 12])
    inputs = {
        "Python function": lambda t: t**2,
        "Julia closure": pyccnn.JuliaFunction("power(n) = t -> t^n; power(2)", engine),
    }
    figure, axes = plt.subplots(layout="constrained")
    axes.plot(t, exact, color="0.6", label=["t³/3", "t⁴/12"])
    errors = {}
    for (name, u), marker in zip(inputs.items(), "+x", strict=True):
        solution = pyccnn.solve(equations, t, u, solver=solver, engine=engine)
        errors[f"error, {name}"] = np.abs(solution.x - exact).max()
        axes.plot(t, solution.x, marker, label=[f"x, {name}", f"y, {name}"])
    axes.set_xlabel("time")
    axes.legend()
    return errors, figure


if __name__ == "__main__":
    run_example(main)
