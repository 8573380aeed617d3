"""SciML's optimal control example: learn u(t) to take x'' = u³ from x = -4 towards x = 4."""

import matplotlib.pyplot as plt
import numpy as np
from _script import run_example

import pyccnn

t = np.linspace(0, 8, 801)

equations = pyccnn.Equations(
    lambda v, u, t: {"x": v, "v": u(t) ** 3},
    states={"x": -4.0, "v": 0.0},
    parameters={"u": pyccnn.Network([32, 32], gain=1.0), "input_weight": 0.1},
    cost=lambda x, v, u, t, input_weight: (4 - x) ** 2 + 2 * v**2 + input_weight * u(t) ** 2,
)


def train_controller(solver="Tsit5", engine="auto", seed=0):
    """u = 0 is a local minimum, so the first stage uses a small `input_weight`."""
    options = {"solver": solver, "engine": engine, "seed": seed}
    training = pyccnn.Training(optimizer=("adam", "bfgs"), iterations=100)
    initial_fit = pyccnn.fit(pyccnn.Series(t), equations, training, **options)
    training = pyccnn.Training(optimizer="bfgs", iterations=100)
    return pyccnn.fit(
        pyccnn.Series(t), initial_fit.model.with_values(input_weight=1.0), training, **options
    )


def main(solver="Tsit5", engine="auto", seed=0):
    fit = train_controller(solver, engine, seed)
    solution = pyccnn.solve(fit.model, t, solver=solver, engine=engine)
    figure, axes = plt.subplots(layout="constrained")
    axes.plot(t, solution.x, label=["x", "x'"])
    axes.plot(t, fit.term("u", t), label="u")
    axes.set_xlabel("time")
    axes.legend()
    return {"cost": solution.cost}, figure


if __name__ == "__main__":
    run_example(main)
