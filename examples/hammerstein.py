"""SciML's neural ODE with an exogenous input: a 2-8-1 network learns a Hammerstein plant.

`--recipe published` takes 100 steps of Adam and then BFGS. `--recipe own` uses the defaults.
"""

import numpy as np
from _script import run_example

import pyccnn

t = np.linspace(0.1, 10, 100)
RECIPES = {
    "published": pyccnn.Training(optimizer=("adam", "bfgs"), iterations=100, scale=False),
    "own": pyccnn.Training(scale=False),
}

neural_ode = pyccnn.Equations(
    lambda y, u, f: f(y, u),
    states={"y": 0.0},
    inputs=["u"],
    parameters={"f": pyccnn.Network(8, gain=1.0)},
)


def simulate_plant(t, u):
    """Apply a static nonlinearity and then a first-order filter."""
    y = np.zeros(len(t))
    for k in range(1, len(t)):
        y[k] = (
            0.2 * (np.arctan(8 * u[k - 1] - 4) + np.arctan(4)) / (2 * np.arctan(4)) + 0.8 * y[k - 1]
        )
    return pyccnn.Series(t, y, u, hold="zero")


def train_model(recipe, solver="Tsit5", engine="auto", seed=0):
    solver = pyccnn.Solver(solver, abstol=1e-8, reltol=1e-6)
    data = simulate_plant(t, np.ones(len(t)))
    return data, pyccnn.fit(data, neural_ode, RECIPES[recipe], solver, engine, seed, progress=False)


def main(solver="Tsit5", engine="auto", recipe="published", seed=0):
    data, fit = train_model(recipe, solver, engine, seed)
    return {"loss": fit.score(data, metric="mse")}, fit.plot(data)


if __name__ == "__main__":
    run_example(main)
