"""Time an epoch of one latent ODE in pyccnn, on torchdiffeq and on diffrax.

    python benchmarks/latent_epoch.py [--cpu]       (needs torch, torchdiffeq, jax and diffrax)

All three get the same weights, minibatches, draws and Adam, in Float32, with one fourth-order
step between observations. Their gradients are compared before they are timed.

The peers get the easiest case. Records have their own times but equal counts, so nothing is
padded; each interval is mapped to one shared time base, so a batch is one solve; the encoders'
features are computed beforehand; and compilation is not timed. With --cpu, on Linux, CPU time is
measured, which is less sensitive to background load.
"""

import math
import os
import sys
import time
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchdiffeq

import pyccnn
from pyccnn.data.layout import Layout
from pyccnn.engines.selection import select_engine
from pyccnn.models.latent.model import TIME_SCALE_COUNT
from pyccnn.models.latent.problem import LatentProblem
from pyccnn.optimize.objective import Objective
from pyccnn.optimize.optimizers import run_optimizer

RECORD_COUNT, TIME_COUNT, CHANNEL_COUNT, BATCH_SIZE, ROUND_COUNT = 512, 64, 8, 64, 5
HISTORY_COUNT = TIME_COUNT // 2
SHRINKAGE_WEIGHT = 0.5


def generate_records(rng):
    for _ in range(RECORD_COUNT):
        t = np.append(0, np.cumsum(rng.uniform(0.2, 1.8, TIME_COUNT - 1)))
        y = np.sin(t[:, None] / 8 + rng.uniform(0, 6, CHANNEL_COUNT))
        missing = rng.random(y.shape) < 0.5
        missing[np.arange(TIME_COUNT), rng.integers(CHANNEL_COUNT, size=TIME_COUNT)] = False
        yield pyccnn.Series(t, np.where(missing, np.nan, y + 0.3 * rng.standard_normal(y.shape)))


def build_features(structure, t, y, mask, origin):
    """Return an encoder's inputs, given time-major observations in its order of reading."""
    gaps = structure.dynamics.rate * np.abs(np.diff(t, axis=0, append=origin[None]))[..., None]
    assert gaps.max() <= 1, "an ODE-RNN would take several steps here"
    mean, coverage, changes, coverages = 0, 0, [], []
    for scale in range(TIME_SCALE_COUNT):
        weights = mask * np.exp(-(4**scale) * np.abs(t - origin) / structure.span)[..., None]
        total, weight = (weights * y).sum(0), weights.sum(0)
        changes.append((total - weight * mean) / (weight + SHRINKAGE_WEIGHT))
        coverages.append(weight * (1 - coverage) / (weight + SHRINKAGE_WEIGHT))
        mean, coverage = mean + changes[-1], coverage + coverages[-1]
    return {
        "rows": np.concatenate([y, mask, np.tanh(gaps)], -1),
        "gaps": gaps,
        "changes": np.stack(changes, 1),
        "coverages": np.stack(coverages, 1),
        "age": np.tanh(origin / structure.span)[:, None],
    }


def build_minibatch(structure, grid, indices, draws):
    t = grid.t.reshape(RECORD_COUNT, TIME_COUNT)[indices].T
    y = grid.y.reshape(RECORD_COUNT, TIME_COUNT, -1)[indices].swapaxes(0, 1)
    parts, origin = (t, np.nan_to_num(y), 1.0 * ~np.isnan(y)), t[HISTORY_COUNT - 1]
    return {
        "prior": build_features(structure, *(part[:HISTORY_COUNT] for part in parts), origin),
        "posterior": build_features(
            structure, *(part[HISTORY_COUNT:][::-1] for part in parts), origin
        ),
        "lengths": np.diff(t[HISTORY_COUNT - 1 :], axis=0)[..., None],
        "y": parts[1][HISTORY_COUNT:],
        "mask": parts[2][HISTORY_COUNT:],
        "draws": draws,
    }


def compute_negative_elbo(structure, xp, scan, solve, w, batch):
    """Return the negative evidence lower bound, in the array library `xp`."""

    def apply_block(name, a):
        result = a @ w[f"{name}.linear"][0] + w[f"{name}.linear"][1]
        if f"{name}.output" in w:
            hidden = xp.tanh(a @ w[f"{name}.layer0"][0] + w[f"{name}.layer0"][1])
            result = result + hidden @ w[f"{name}.output"]
        return result

    def encode(encoder, prior_output=None):
        def step(h, row, gap):
            activations = xp.tanh(apply_block(f"{encoder}.cell", xp.concatenate([h, row], -1)))
            h = h + (0.5 + 0.5 * activations[:, :units]) * (activations[:, units:] - h)
            return h + gap * apply_block(f"{encoder}.flow", h)

        inputs = batch[encoder]
        h, changes = (
            scan(step, xp.zeros((BATCH_SIZE, units)), inputs["rows"], inputs["gaps"]),
            inputs["changes"],
        )
        if prior_output is not None:
            changes = changes - inputs["coverages"] * prior_output[:, None, :CHANNEL_COUNT]
        parts = [h, changes.reshape(BATCH_SIZE, -1), inputs["coverages"][:, 0], inputs["age"]]
        return apply_block(
            f"{encoder}.head",
            xp.concatenate(parts + [prior_output] * (prior_output is not None), -1),
        )

    units, latent, rate = structure.unit_count, structure.latent_count, structure.dynamics.rate
    prior = encode("prior")
    change = encode("posterior", prior)
    shift, log_std_ratio = change[:, :latent] * xp.exp(-prior[:, latent:]), change[:, latent:]
    kl_divergence = ((shift**2 + xp.exp(2 * log_std_ratio) - 1) / 2 - log_std_ratio).sum()
    std = xp.exp(prior[:, latent:] + log_std_ratio)
    start = (prior + change)[:, :latent] + std * batch["draws"]
    decoded = apply_block(
        "decoder", solve(lambda z: apply_block("field", z), start, rate * batch["lengths"])
    )
    log_noise = w["level.linear"][1] + xp.tanh(decoded[..., CHANNEL_COUNT:])
    r = (decoded[..., :CHANNEL_COUNT] - batch["y"]) * xp.exp(-log_noise)
    return (
        kl_divergence + (batch["mask"] * (r**2 / 2 + log_noise + math.log(2 * math.pi) / 2)).sum()
    )


def split_parameters(structure, p):
    """Return each layer's weights and bias."""
    w, offset = {}, 0
    for name, shape in structure.get_shapes().items():
        matrix, offset = (
            p[offset : offset + math.prod(shape)].reshape(shape),
            offset + math.prod(shape),
        )
        w[name] = matrix if name.endswith("output") else (matrix[1:], matrix[0])
    return w


def build_torchdiffeq_gradient(structure, batches):
    batches = jax.tree.map(lambda a: torch.tensor(a.copy(), dtype=torch.float32), batches)

    def scan(step, h, *sequences):
        for items in zip(*sequences, strict=True):
            h = step(h, *items)
        return h

    def solve(field, z, lengths):
        # Backpropagating through the steps, as here, takes fewer evaluations than odeint_adjoint.
        times, options = torch.arange(len(lengths) + 1.0), {"perturb": True}
        return torchdiffeq.odeint(
            lambda s, z: lengths[int(s)] * field(z), z, times, method="rk4", options=options
        )[1:]

    def gradient(p, index):
        p = torch.tensor(p, dtype=torch.float32, requires_grad=True)
        loss = compute_negative_elbo(
            structure, torch, scan, solve, split_parameters(structure, p), batches[index]
        )
        loss.backward()
        return loss.item(), p.grad.numpy().astype(float)

    return gradient


class RK4(diffrax.AbstractERK):
    tableau = diffrax.ButcherTableau(
        a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
        b_sol=np.array([1, 2, 2, 1]) / 6,
        b_error=np.zeros(4),
        c=np.array([0.5, 0.5, 1]),
    )
    interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms):
        return 4


class RescaledTimeTerm(diffrax.AbstractTerm):
    """Step `s` of the shared time base takes each record through its own `lengths[s]`."""

    field: object
    lengths: jax.Array

    def vf(self, t, y, args):
        return self.field(y)

    def contr(self, t0, t1, **_):
        return self.lengths[jnp.round(t0).astype(int)]

    def prod(self, vf, control):
        return vf * control


def build_diffrax_gradient(structure, batches):
    batches = jax.tree.map(lambda a: jnp.asarray(a, jnp.float32), batches)

    def scan(step, h, *sequences):
        return jax.lax.scan(lambda h, items: (step(h, *items), None), h, sequences)[0]

    def solve(field, z, lengths):
        steps = len(lengths)
        return diffrax.diffeqsolve(
            RescaledTimeTerm(field, lengths),
            RK4(),
            0.0,
            float(steps),
            1.0,
            z,
            saveat=diffrax.SaveAt(steps=True),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=steps),
            max_steps=steps,
            throw=False,
        ).ys

    @jax.jit
    @jax.value_and_grad
    def compiled(p, batch):
        return compute_negative_elbo(
            structure, jnp, scan, solve, split_parameters(structure, p), batch
        )

    def gradient(p, index):
        loss, flat_gradient = compiled(p.astype(np.float32), batches[index])
        return float(loss), np.asarray(flat_gradient, dtype=float)

    return gradient


def build_pyccnn_gradient(structure, grid, groups, draws):
    solver = pyccnn.Solver("RK4")
    problem = LatentProblem(
        select_engine("embedded", solver), structure, grid, solver, 1e3, precision="float32"
    )

    def gradient(p, index):
        first, last = (
            TIME_COUNT * groups[index] + HISTORY_COUNT - 1,
            TIME_COUNT * (groups[index] + 1) - 1,
        )
        problem.set_segments(problem.build_segments(first, first + 1, last, draws[index], True))
        return problem.compute_loss_gradient(p)

    return gradient


def get_time():
    """Return wall time, or with --cpu the CPU time of this process and its children."""
    if "--cpu" not in sys.argv:
        return time.perf_counter()
    children = [
        c for file in Path("/proc/self/task").glob("*/children") for c in file.read_text().split()
    ]
    threads = [file for c in children for file in Path("/proc", c, "task").glob("*/schedstat")]
    return time.process_time() + sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def time_epoch(gradient, p):
    """Return the seconds that one pass of Adam over all minibatches takes."""
    order = iter(range(RECORD_COUNT // BATCH_SIZE))
    objective = Objective()
    objective.compute_gradient = lambda p, _: gradient(p, next(order))
    objective.compute_loss = lambda _: 0.0
    start_time = get_time()
    run_optimizer(
        "adam", objective, p, RECORD_COUNT // BATCH_SIZE, lambda *_: None, batch_size=BATCH_SIZE
    )
    return get_time() - start_time


def time_best_epoch(gradient, p):
    """Return the minimum time of as many epochs as start within half a second."""
    seconds = []
    while sum(seconds) < 0.5:
        seconds.append(time_epoch(gradient, p))
    return min(seconds)


def main():
    torch.set_num_threads(1)  # its operations here are too small to share
    rng = np.random.default_rng(0)
    data = list(generate_records(rng))
    layout = Layout.from_records(data)
    grid = layout.build_grid(data)
    structure = pyccnn.LatentODE().resolve_defaults(layout, grid).build_structure(layout)
    p = structure.initialize_parameters(rng)
    groups = rng.permutation(RECORD_COUNT).reshape(-1, BATCH_SIZE)
    draws = rng.standard_normal((*groups.shape, structure.latent_count))
    batches = [build_minibatch(structure, grid, *pair) for pair in zip(groups, draws, strict=True)]
    backends = {
        "pyccnn": build_pyccnn_gradient(structure, grid, groups, draws),
        "torchdiffeq": build_torchdiffeq_gradient(structure, batches),
        "diffrax": build_diffrax_gradient(structure, batches),
    }
    gradients = {name: gradient(p, 0)[1] for name, gradient in backends.items()}
    seconds = np.min(
        [
            [time_best_epoch(backend, p) for backend in backends.values()]
            for _ in range(ROUND_COUNT)
        ],
        axis=0,
    )
    print(f"{len(p)} parameters; best of {ROUND_COUNT} rounds; load {os.getloadavg()[0]:.1f}")
    for (name, flat_gradient), best in zip(gradients.items(), seconds, strict=True):
        difference = np.linalg.norm(flat_gradient - gradients["pyccnn"]) / np.linalg.norm(
            flat_gradient
        )
        assert difference < 1e-3, f"{name} computes another model: {difference}"
        print(
            f"{name:12} {1000 * best:7.1f} ms an epoch, {best / seconds[0]:5.1f} times pyccnn's; "
            f"its gradient differs by {difference:.0e}"
        )


if __name__ == "__main__":
    main()
