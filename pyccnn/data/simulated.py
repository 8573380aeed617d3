"""Example systems, simulated with SciPy independently of Julia."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.integrate import solve_ivp

from pyccnn.data.arrays import Array
from pyccnn.data.series import Series

CHIRP_WINDOW = 1.0


def chirp(start: float, stop: float, duration: float) -> Callable[[ArrayLike], Array]:
    """Return a unit sine whose frequency sweeps linearly from `start` to `stop` over `duration`.

    Frequencies are in cycles per time unit.
    """

    def evaluate_chirp(t: ArrayLike) -> Array:
        time = np.maximum(t, 0.0)
        return np.sin(2 * np.pi * (start + (stop - start) * time / (2 * duration)) * time)

    return evaluate_chirp


def chirp_kernel(tau: ArrayLike) -> Array:
    """Return the kernel of `chirp_system` at the lags `tau`, from 0 to 1."""
    return 8 * np.exp(np.multiply(-2.0, tau)) * np.cos(np.multiply(6.0, tau))


def chirp_system(t: ArrayLike, u: Callable[[ArrayLike], Array]) -> Series:
    """Simulate `dy/dt = -y - y³ + ∫₀¹ K(τ) u(t - τ) dτ` from `y = 0`, and sample it at `t`.

    `u` must accept arrays, and times before `t[0]`.
    """
    times = np.asarray(t, dtype=float)
    nodes, weights = np.polynomial.legendre.leggauss(40)
    tau = (nodes + 1) * CHIRP_WINDOW / 2
    weighted = weights * chirp_kernel(tau) * CHIRP_WINDOW / 2

    def evaluate_rhs(time: float, y: Array) -> Array:
        return -y - y**3 + weighted @ u(time - tau)

    span = (times[0], times[-1])
    solution = solve_ivp(evaluate_rhs, span, [0.0], "DOP853", times, rtol=1e-9, atol=1e-10)
    return Series(times, solution.y[0], u(times))
