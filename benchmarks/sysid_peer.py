"""Fit one record with jax-sysid, and print the seconds and the RMSE as JSON.

    python benchmarks/sysid_peer.py DATA/silverbox [--validation] [--states 4 --units 16 ...]

jax-sysid needs an older JAX than the other peers, so this script imports nothing of pyccnn. The
model is the residual network of its README, started from its own linear fit. Compiling is timed,
since every fit recompiles.
"""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax_sysid.models import LinearModel, Model

WARMUP = 50


@jax.jit
def compute_next_state(x, u, params):
    a, b, _, _, w, bias, out, *_ = params
    return a @ x + b @ u + out @ jnp.tanh(w @ jnp.append(x, u) + bias)


@jax.jit
def compute_output(x, u, params):
    _, _, c, d, _, _, _, offset = params
    return c @ x + d @ u + offset


def fit_model(u, y, states, units, adam, lbfgs, memory, seed):
    np.random.seed(seed)
    # Its default start has equal poles, so redundant states would stay identical.
    sizes = (states, 1), (1, states), (1, 1)
    start = [np.diag(np.linspace(0.3, 0.9, states)), *(0.2 * np.random.randn(*s) for s in sizes)]
    linear = LinearModel(states, 1, 1, feedthrough=True, ss=start)
    linear.loss(rho_x0=1e-6, rho_th=1e-6)
    linear.optimization(adam_epochs=0, lbfgs_epochs=500, iprint=-1)
    linear.fit(y[:5000], u[:5000])
    a, b, c, d = linear.ssdata()
    # Whitened states condition the network far better than the linear fit's.
    cholesky = np.linalg.cholesky(np.cov(linear.predict(linear.x0, u)[1].T) + 1e-8 * np.eye(states))
    inverse = np.linalg.inv(cholesky)
    weights = np.random.randn(units, states + 1) * 0.5 / np.sqrt(states + 1)
    network = [weights, 0.5 * np.random.randn(units), np.zeros((states, units)), np.zeros(1)]
    model = Model(states, 1, 1, state_fcn=compute_next_state, output_fcn=compute_output)
    model.init(
        [inverse @ a @ cholesky, inverse @ b, c @ cholesky, d, *network], inverse @ linear.x0
    )
    model.loss(rho_x0=1e-10, rho_th=1e-10)
    model.optimization(
        adam_epochs=adam, adam_eta=3e-4, lbfgs_epochs=lbfgs, memory=memory, iprint=-1
    )
    model.fit(y, u)
    return model


def main(directory, test, validation, samples, **settings):
    train = np.loadtxt(directory / "train.csv", delimiter=",", skiprows=1)[:, 1:]
    if validation:
        train, test = np.split(train, [3 * len(train) // 4])
    else:
        test = np.loadtxt(directory / test, delimiter=",", skiprows=1)[:, 1:]
    mean, scale = train.mean(0), train.std(0)
    u, y = np.hsplit((train[-samples:] - mean) / scale, 2)
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        model = fit_model(u, y, **settings)
        seconds = time.perf_counter() - start_time
        u, y = np.hsplit((test - mean) / scale, 2)
        initial_state = model.learn_x0(
            u[:WARMUP], y[:WARMUP], LBFGS_refinement=True, verbosity=False
        )
    errors = (model.predict(initial_state, u)[0] - y)[WARMUP:] * scale[1]
    print(json.dumps({"seconds": seconds, "rmse": float(np.sqrt(np.mean(errors**2)))}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--test", default="test.csv")
    parser.add_argument("--validation", action="store_true", help="score the last training quarter")
    parser.add_argument("--seed", type=int, default=0)
    defaults = {"states": 4, "units": 16, "adam": 0, "lbfgs": 2000, "memory": 50, "samples": 20_000}
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    main(**vars(parser.parse_args()))
