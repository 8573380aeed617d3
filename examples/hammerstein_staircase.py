"""The Hammerstein plant under a changing input: train on one staircase, and score on another."""

import numpy as np
from _script import run_example
from hammerstein import neural_ode, simulate_plant

import pyccnn


def generate_staircase(seed, step_count=60):
    u = np.repeat(np.random.default_rng(seed).uniform(0, 1, step_count), 10)
    return simulate_plant(0.1 * np.arange(len(u)), u)


def main(solver="Tsit5", engine="auto", seed=0):
    train, test = generate_staircase(1), generate_staircase(2)
    fit = pyccnn.fit(train, neural_ode, solver=solver, engine=engine, seed=seed)
    return {"test NRMSE": fit.score(test, metric="nrmse")}, fit.plot(test)


if __name__ == "__main__":
    run_example(main)
