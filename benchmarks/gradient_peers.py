"""A `Workload`'s gradient by diffrax, by a hand-written `jax.lax.scan` and by torchdiffeq."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchdiffeq


def convert_workload(workload, convert, library):
    """Return the weights, the data, and the right-hand side `rhs(x, u, weights)`."""
    weights = [
        [convert(a) for a in layer] for layer in (*workload.layers[:2], workload.layers[2][:1])
    ]
    i, j = np.indices((workload.order, workload.order))
    identity = np.eye(workload.inputs)
    # The memories are one matrix product, which is the fastest form in all three libraries.
    memory_matrix = convert(
        np.kron(identity, (2 * i + 1) * np.where(i < j, -1, (-1.0) ** (i - j + 1))).T
    )
    input_matrix = convert(np.kron(identity, ((2 * i + 1) * (-1.0) ** i)[:, :1]).T)

    def rhs(x, u, weights):
        (a, b), (c, d), (e,) = weights
        features = library.hstack([x, u]) if workload.inputs else x
        learned_rhs = library.tanh(library.tanh(features @ a + b) @ c + d) @ e
        if not workload.order:
            return learned_rhs
        return library.hstack(
            [learned_rhs, x[:, workload.states :] @ memory_matrix + u @ input_matrix]
        )

    return weights, [convert(a) for a in (workload.x, workload.u, workload.targets)], rhs


def build_jax_gradient(workload, solve):
    jax.config.update("jax_enable_x64", workload.precision == "float64")
    weights, data, rhs = convert_workload(
        workload, lambda a: jnp.asarray(a, workload.precision), jnp
    )

    def compute_loss(weights, x, u, targets):
        return jnp.sum((solve(rhs, weights, x, u)[..., : workload.states] - targets[1:]) ** 2)

    compiled = jax.jit(jax.value_and_grad(compute_loss))
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(weights, *data))[1])


def build_diffrax_gradient(workload):
    def solve(rhs, weights, x, u):
        times = jnp.arange(workload.steps + 1, dtype=x.dtype) * workload.dt
        interpolate_input = (
            diffrax.LinearInterpolation(times, u).evaluate if workload.inputs else lambda _: None
        )
        steps, max_steps, save_at = (
            diffrax.StepTo(times),
            workload.steps,
            diffrax.SaveAt(steps=True),
        )
        if workload.tolerance:
            # Steps must end at an input's breakpoints. Without inputs, dense output suffices.
            steps = diffrax.PIDController(workload.tolerance, workload.tolerance)
            steps = diffrax.ClipStepSizeController(steps, times) if workload.inputs else steps
            max_steps, save_at = (
                workload.steps + 28 if workload.inputs else 32,
                diffrax.SaveAt(ts=times[1:]),
            )
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, x, weights: rhs(x, interpolate_input(t), weights)),
            diffrax.Tsit5(),
            times[0],
            times[-1],
            workload.dt if workload.tolerance else None,
            x,
            weights,
            saveat=save_at,
            stepsize_controller=steps,
            # A checkpoint for each step is its fastest setting: nothing is recomputed.
            adjoint=diffrax.RecursiveCheckpointAdjoint(max_steps),
            max_steps=max_steps,
        ).ys

    return build_jax_gradient(workload, solve)


def build_scan_gradient(workload):
    def solve(rhs, weights, x, u):
        def take_step(x, u_pair, h=workload.dt):
            middle = (u_pair[0] + u_pair[1]) / 2
            a = rhs(x, u_pair[0], weights)
            b = rhs(x + h / 2 * a, middle, weights)
            c = rhs(x + h / 2 * b, middle, weights)
            x += h / 6 * (a + 2 * b + 2 * c + rhs(x + h * c, u_pair[1], weights))
            return x, x

        return jax.lax.scan(take_step, x, (u[:-1], u[1:]))[1]

    return build_jax_gradient(workload, solve)


def build_torchdiffeq_gradient(workload):
    dtype = getattr(torch, workload.precision)
    weights, (x, u, targets), rhs = convert_workload(
        workload, lambda a: torch.tensor(a, dtype=dtype), torch
    )
    leaves = [part.requires_grad_() for layer in weights for part in layer]
    times = torch.arange(workload.steps + 1, dtype=dtype) * workload.dt

    def interpolate_input(t):
        k = min(int(position := float(t) / workload.dt), workload.steps - 1)
        return torch.lerp(u[k], u[k + 1], position - k)

    def compute_gradient():
        trajectory = torchdiffeq.odeint(
            lambda t, x: rhs(x, workload.inputs and interpolate_input(t), weights),
            x,
            times,
            method="rk4",
        )
        return torch.autograd.grad(
            ((trajectory[..., : workload.states] - targets) ** 2).sum(), leaves
        )

    return compute_gradient
