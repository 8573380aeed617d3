"""A seeded random family of plants, for choosing and testing the defaults of a fit.

    python benchmarks/plant_family.py [--seeds 20]

`generate_plant` returns a description, the training records and a continuation of the last
record. The continuation has the process disturbance but no measurement noise.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import linalg, signal

from pyccnn import Series, Signal

SUBSTEP_COUNT = 4  # simulation steps per sample; uneven times and dead times are multiples of one


@dataclass(frozen=True)
class PlantDescription:
    """The properties of one plant and experiment. Times are in samples."""

    order: int
    input_count: int
    output_count: int
    sample_count: int
    record_count: int
    time_scale: float
    resonant: bool
    integrator: bool
    dead_time: float
    feedthrough: bool
    nonlinearity: str | None
    excitation: str
    collinear: bool
    closed_loop: bool
    disturbance: str | None
    noise_level: float
    uneven: bool
    missing: bool

    def __str__(self):
        items = [(name, value) for name, value in vars(self).items() if value]
        return " ".join(name if value is True else f"{name}={value}" for name, value in items)


def draw_description(rng, linear):
    def choose(*options):
        return options[rng.integers(len(options))]

    def occurs(probability):
        return bool(rng.random() < probability)

    input_count, sample_count = choose(1, 1, 1, 2, 2, 3), choose(200, 400, 700, 1000, 2000, 4000)
    nonlinearity, is_linear = choose("input", "output", "feedback"), occurs(0.5)
    closed_loop = occurs(0.15)
    dead_time = rng.integers(2, sample_count // 12 * SUBSTEP_COUNT) % 400 / SUBSTEP_COUNT
    return PlantDescription(
        order=choose(1, 2, 2, 3, 4, 4, 6, 8, 12),
        input_count=input_count,
        output_count=choose(1, 1, 1, 2, 2, 4),
        sample_count=sample_count,
        record_count=choose(1, 1, 1, 1, 2, 4) if sample_count >= 700 else 1,
        time_scale=round(float(np.exp(rng.uniform(np.log(1.5), np.log(sample_count / 25)))), 1),
        resonant=occurs(0.4),
        integrator=occurs(0.12),
        dead_time=float(dead_time) * (occurs(0.25) and not closed_loop),
        feedthrough=occurs(0.2) and not closed_loop,
        nonlinearity=None if (is_linear if linear is None else linear) else nonlinearity,
        excitation=choose("staircase", "staircase", "white", "smooth", "smooth", "steps"),
        collinear=occurs(0.25) and input_count > 1,
        closed_loop=closed_loop,
        disturbance=choose(None, None, "coloured", "drift"),
        noise_level=choose(0.003, 0.02, 0.05, 0.1, 0.3),
        uneven=occurs(0.1),
        missing=occurs(0.12),
    )


def draw_system(rng, plant):
    """Return (A, B, C, D) in modal form, with modes of comparable gain."""
    blocks = [np.zeros((1, 1))] * plant.integrator
    while (remaining := plant.order - sum(map(len, blocks))) > 0:
        rate = min(np.exp(rng.uniform(-1, 1.5)) / plant.time_scale, 2.0)
        if remaining > 1 and rng.random() < (0.9 if plant.resonant else 0.3):
            damping = rng.uniform(0.02, 0.2) if plant.resonant else rng.uniform(0.4, 0.9)
            sine = np.sqrt(1 - damping**2)
            blocks.append(rate * np.array([[-damping, sine], [-sine, -damping]]))
        else:
            blocks.append(np.array([[-rate]]))
    A = linalg.block_diag(*blocks)
    gains = np.sqrt(np.abs(np.diag(A)) * np.linalg.norm(A, axis=1))
    gains[gains == 0] = 0.2 / plant.time_scale
    B = gains[:, None] * rng.standard_normal((plant.order, plant.input_count))
    C = rng.standard_normal((plant.output_count, plant.order)) / np.sqrt(plant.order)
    D = 0.5 * plant.feedthrough * rng.standard_normal((plant.output_count, plant.input_count))
    return A, B, C, D


def draw_lowpass_noise(rng, shape, time_constant, order=1):
    values, pole = rng.standard_normal((shape[0] + 500, shape[1])), np.exp(-1 / time_constant)
    for _ in range(order):
        values = signal.lfilter([1 - pole], [1, -pole], values, axis=0)
    return values[500:] / values[500:].std(0)


def draw_excitation(rng, plant, count):
    shape = count, plant.input_count
    if plant.excitation == "white":
        u = rng.standard_normal(shape)
    elif plant.excitation == "smooth":
        u = draw_lowpass_noise(rng, shape, max(plant.time_scale / 4, 1), order=2)
    else:
        width = max(round(plant.time_scale), 2)
        if plant.excitation == "steps":
            width = plant.sample_count // plant.record_count // 3
        levels = (np.arange(count)[:, None] + rng.integers(width, size=shape[1])) // width
        u = np.take_along_axis(rng.uniform(-1.7, 1.7, (count + 1, shape[1])), levels, axis=0)
    if plant.collinear:
        u[:, 1] = 0.97 * u[:, 0] + 0.24 * u[:, 1]
    return u


def design_controller(A, B, C, time_scale):
    """Return the matrices of a sampled LQG controller: z ← F z + L y + G u, with u = -K z."""
    F, G, *_ = signal.cont2discrete((A, B, C, 0), 1.0)
    inputs, outputs, states = np.eye(B.shape[1]), np.eye(len(C)), np.eye(len(A))
    P = linalg.solve_discrete_are(F, G, 3 * C.T @ C + 1e-3 * states, inputs)
    S = linalg.solve_discrete_are(F.T, C.T, states / time_scale**2, outputs)
    L = F @ S @ C.T @ np.linalg.inv(C @ S @ C.T + outputs)
    return F - L @ C, L, G, np.linalg.solve(inputs + G.T @ P @ G, G.T @ P @ F)


def simulate_record(rng, plant, system, count, scale=None):
    """Return inputs per sample, and outputs per substep without and with measurement noise.

    `scale` is each output's standard deviation. Without it there is no noise or disturbance.
    """
    A, B, C, D = system
    F, G, *_ = signal.cont2discrete(system, 1 / SUBSTEP_COUNT)
    u, shape = draw_excitation(rng, plant, count), (count * SUBSTEP_COUNT, len(C))
    level = plant.noise_level * (0 if scale is None else scale)
    noise, y = level * rng.standard_normal(shape), np.zeros(shape)
    if plant.disturbance == "coloured":
        y += 1.5 * level * draw_lowpass_noise(rng, shape, 2 * plant.time_scale * SUBSTEP_COUNT)
    elif plant.disturbance == "drift":
        y += 3 * level * rng.standard_normal(shape).cumsum(0) / np.sqrt(shape[0])
    if plant.closed_loop:
        controller, L, M, K = design_controller(A, B, C, plant.time_scale)
    x, z = 0.3 * rng.standard_normal(len(A)), np.zeros(len(A))
    delay, is_linear_hold = round(plant.dead_time * SUBSTEP_COUNT), get_hold(plant) == "linear"
    for index in range(len(y)):
        sample, phase = divmod(index, SUBSTEP_COUNT)
        if plant.closed_loop and phase == 0:
            u[sample] -= K @ z
        source, offset = divmod(max(index - delay, 0), SUBSTEP_COUNT)
        rise = is_linear_hold * (u[min(source + 1, count - 1)] - u[source]) / SUBSTEP_COUNT
        drive, response = u[source] + (offset + 0.5) * rise, C @ x
        if plant.nonlinearity == "input":
            drive = np.tanh(drive) + 0.15 * drive**2
        elif plant.nonlinearity == "feedback":  # a hardening force that opposes the state
            x = x / (1 + 0.5 * (x @ x) / len(x) / plant.time_scale / SUBSTEP_COUNT)
        elif plant.nonlinearity == "output":
            response = np.tanh(response) + 0.3 * np.logaddexp(0, 2 * response)
        y[index] += response + D @ (u[sample] + phase * rise)
        if plant.closed_loop and phase == 0:
            z = controller @ z + L @ (y[index] + noise[index]) + M @ u[sample]
        x = F @ x + G @ drive
    return u, y, y + noise


def get_hold(plant):
    return "linear" if plant.excitation == "smooth" and not plant.closed_loop else "zero"


def generate_plant(seed, linear=None):
    """Return a `PlantDescription`, a list of training `Series` and the last one's continuation.

    `linear` selects linear or nonlinear plants; None draws either.
    """
    rng = np.random.default_rng(seed)
    plant = draw_description(rng, linear)
    system, length = draw_system(rng, plant), plant.sample_count // plant.record_count
    scale, records = simulate_record(rng, plant, system, length)[1].std(0), []
    for index in range(plant.record_count):
        count = length + (index == plant.record_count - 1) * max(length // 2, 150)
        u, clean, noisy = simulate_record(rng, plant, system, count, scale)
        t, rows = np.arange(float(count)), SUBSTEP_COUNT * np.arange(length)
        rows[1:-1] += plant.uneven * rng.integers(SUBSTEP_COUNT, size=length - 2)
        y = noisy[rows]
        y[plant.missing & (rng.random(y.shape) < 0.15)] = np.nan
        inputs = Signal(t[:length], u[:length], get_hold(plant))
        records.append(Series(rows / SUBSTEP_COUNT, y, inputs))
    inputs = Signal(t[length:], u[length:], get_hold(plant))
    return plant, records, Series(t[length:], clean[::SUBSTEP_COUNT][length:], inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    for seed in range(parser.parse_args().seeds):
        print(seed, generate_plant(seed)[0])
