"""Default fits of systems that are generated afresh for each seed.

    python benchmarks/generated.py [--seeds 10] [--systems NAME ...]

Each is scored against the noise-free truth on new data, as NRMSE. A seed passes under the
system's limit. `covered` is the share of new noisy measurements inside the 90% interval.
"""

import argparse
import time

import numpy as np

import pyccnn
from pyccnn import Series, Signal


def integrate(slope, x, t, u, substeps=4):
    """RK4 under a held input. `u` is its samples, or a function of the row and the state."""
    states, inputs = [np.asarray(x, dtype=float)], []
    for k, span in enumerate(np.diff(t, append=t[-1])):
        x, h = states[-1], span / substeps
        inputs.append(level := u(k, x) if callable(u) else u[k])
        for _ in range(substeps):
            a = slope(x, level)
            b = slope(x + h / 2 * a, level)
            c = slope(x + h / 2 * b, level)
            x = x + h / 6 * (a + 2 * b + 2 * c + slope(x + h * c, level))
        states.append(x)
    return np.array(states[:-1]), np.array(inputs)


def stairs(rng, samples, width=6, channels=()):
    return np.repeat(rng.uniform(-1.5, 1.5, (samples // width + 1, *channels)), width, 0)[:samples]


def spring(damping, cubic, omega=1.0):
    """The slope of a stiffening oscillator."""
    return lambda x, u: omega * np.array([x[1], u - x[0] - damping * x[1] - cubic * x[0] ** 3])


def duffing(rng, samples=1000):
    """A function that draws records of one randomly drawn oscillator."""
    slope = spring(rng.uniform(0.4, 0.9), rng.uniform(0.2, 0.8))

    def record(samples=samples):
        t, u = 0.25 * np.arange(samples), stairs(rng, samples)
        return t, integrate(slope, [0, 0], t, u)[0][:, 0], u

    return record


def noisy(rng, record, noise=0.02):
    t, y, u = record
    return Series(t, y + noise * y.std(0) * rng.standard_normal(y.shape), u)


def pair(rng, draw, noise=0.02):
    """A noisy training record, a noisy test record, and the test's truth."""
    test = draw()
    return noisy(rng, draw(), noise), noisy(rng, test, noise), test[1]


def oscillator(rng):
    """Thirty periods of van der Pol's oscillator, position only. Predict three more."""
    mu, t = rng.uniform(0.5, 1.5), 0.2 * np.arange(1150)

    def slope(x, _):
        return np.array([x[1], mu * (1 - x[0] ** 2) * x[1] - x[0]])

    y = integrate(slope, rng.uniform(0.5, 2, 2), t, t)[0][:, 0]
    train, test = noisy(rng, (t, y, None)).split(at=t[1000])
    return train, test, y[1000:]


def dead_time(rng):
    delay, lag = rng.integers(4, 12), rng.uniform(0.5, 2)

    def draw():
        t, u = 0.25 * np.arange(1000), stairs(rng, 1000)
        late = np.append(np.zeros(delay), u[:-delay])
        return t, integrate(lambda x, u: (np.tanh(u) - x) / lag, [0], t, late)[0][:, 0], u

    return pair(rng, draw)


def closed_loop(rng):
    """An unstable plant under feedback. It cannot run free, so it is scored over 1.5 time units."""
    growth = rng.uniform(0.3, 0.8)

    def draw():
        t, target = 0.1 * np.arange(1000), stairs(rng, 1000, 15)
        x, u = integrate(
            lambda x, u: growth * np.sin(x) + u, [0], t, lambda k, x: 2 * (target[k] - x[0])
        )
        return t, x[:, 0], u

    return pair(rng, draw, 0.01)


def many_inputs(rng):
    b, c = rng.standard_normal((3, 8)) / 3, rng.standard_normal((2, 3))
    a = -np.diag(rng.uniform(0.5, 1.5, 3)) + np.diag([0.5, 0.5], 1)

    def draw():
        t, u = 0.25 * np.arange(2000), stairs(rng, 2000, 5, (8,))
        return t, integrate(lambda x, u: a @ x - 0.2 * x**3 + b @ u, np.zeros(3), t, u)[0] @ c.T, u

    return pair(rng, draw)


def two_rates(rng):
    """The input at 100 Hz, and the output at 3 Hz."""
    slope = spring(0.7, 0.3, rng.uniform(1.5, 3))

    def draw():
        t = np.arange(30_000) / 300
        u = np.repeat(stairs(rng, 10_000, 60) + 0.5 * rng.standard_normal(10_000), 3)
        y = integrate(slope, [0, 0], t, u, substeps=1)[0][::100, 0]
        return t[::100], y, Signal(t[::3], u[::3], "zero")

    return pair(rng, draw)


def heavy_noise(rng):
    return pair(rng, duffing(rng), 0.3)


def outliers(rng):
    train, test, truth = pair(rng, duffing(rng))
    y, rows = train.y.copy(), rng.choice(len(train), 10, replace=False)
    y[rows] += rng.choice([-1, 1], 10) * rng.uniform(5, 50, 10) * y.std()
    return Series(train.t, y, train.u), test, truth


def constant_channel(rng):
    train, test, truth = pair(rng, duffing(rng))
    train, test = (Series(r.t, r.y, np.c_[r.u, np.full(len(r), 7.0)]) for r in (train, test))
    return train, test, truth


def short(rng):
    draw = duffing(rng)
    test = draw(300)
    return noisy(rng, draw(100)), noisy(rng, test), test[1]


def missing(rng):
    train, test, truth = pair(rng, duffing(rng, 2000))
    return Series(train.t, np.where(rng.random(2000) < 0.8, np.nan, train.y), train.u), test, truth


# Each system's limit on the NRMSE.
SYSTEMS = {
    oscillator: 0.1,
    dead_time: 0.1,
    closed_loop: 0.1,
    many_inputs: 0.1,
    two_rates: 0.1,
    heavy_noise: 0.15,
    outliers: 0.1,
    constant_channel: 0.1,
    short: 0.3,
    missing: 0.1,
}


def evaluate(fit, test, truth, horizon):
    """The NRMSE and the coverage of forecasts that start after 50 samples."""
    errors, covered = [], []
    for start in range(50, len(test) - 1, horizon):
        past, future = test.split(at=test.t[start])
        future = future.split(at=future.t[horizon])[0] if horizon < len(future) else future
        low, y, high = fit.forecast(past, future.t, future.u, quantiles=[0.05, 0.5, 0.95])
        errors.append((y - truth[start : start + horizon]) / truth.std(0))
        covered.append((low < future.y) & (future.y < high))
    return np.sqrt(np.mean(np.concatenate(errors) ** 2)), np.concatenate(covered).mean()


def main():
    names = {system.__name__: system for system in SYSTEMS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--systems", nargs="+", choices=names, default=list(names))
    parser.add_argument("--progress", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.systems:
        results = []
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            train, test, truth = names[name](np.random.default_rng(seed))
            started = time.perf_counter()
            fit = pyccnn.fit(train, seed=seed, progress=arguments.progress)
            seconds = time.perf_counter() - started
            try:
                scores = evaluate(fit, test, truth, 15 if name == "closed_loop" else len(test))
            except pyccnn.DivergenceError:
                scores = np.inf, 0.0
            results.append((*scores, seconds))
        errors, covered, seconds = np.transpose(results)
        print(
            f"{name:<17} passed {(errors < SYSTEMS[names[name]]).sum()}/{len(errors)}, "
            f"median {np.median(errors):.3f}, worst {errors.max():.3f}, "
            f"covered {covered.mean():.0%}, {np.median(seconds):.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
