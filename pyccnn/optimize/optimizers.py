"""Run an optimiser by name. Each reports the iterates that it has evaluated to a callback."""

import math
import warnings
from collections.abc import Callable

import numpy as np
lazy from scipy.linalg.blas import dsymv, dsyr2
lazy from scipy.optimize import Bounds, OptimizeResult, line_search, minimize

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.errors import SettingError
from pyccnn.optimize.least_squares import minimize_least_squares
from pyccnn.optimize.objective import Objective, ScaledObjective

type Callback = Callable[[Array, float], None]


def run_optimizer(
    name: str,
    objective: Objective,
    p: Array,
    iteration_count: int,
    callback: Callback,
    *,
    learning_rate: float = 0.01,
    batch_size: int = 64,
    tolerance: float = thresholds.STAGE_TOLERANCE,
    initial_damping: float = thresholds.INITIAL_DAMPING,
) -> None:
    """Minimise `objective` from `p`. The options apply to Adam or to Levenberg-Marquardt."""
    scaled = ScaledObjective(objective, p)

    def report(w: Array, value: float) -> None:
        callback(scaled.to_parameters(w), value)

    if name in ("lm", "bfgs") and len(scaled.origin) > thresholds.MAX_DENSE_PARAMETER_COUNT:
        raise SettingError(
            f"optimizer={name!r} stores a dense Hessian of {len(scaled.origin)} parameters; the "
            f"limit is {thresholds.MAX_DENSE_PARAMETER_COUNT}. Use optimizer=('adam', 'lbfgs')."
        )
    if name == "adam":
        _run_adam(scaled, iteration_count, report, learning_rate, batch_size)
    elif name != "lm":
        _run_quasi_newton(scaled, iteration_count, report, is_dense=name == "bfgs")
    else:

        def linearize(w: Array, _: object) -> tuple[Array, Array, Array]:
            loss, gradient, hessian = scaled.compute_normal_equations(w[0])
            return np.array([loss]), gradient[None], hessian[None]

        minimize_least_squares(
            linearize,
            scaled.origin[None],
            iteration_count,
            bounds=scaled.bounds,
            relative_tolerance=tolerance,
            initial_damping=initial_damping,
            compute_loss=lambda w, _: np.array([scaled.compute_loss(w[0])]),
            callback=lambda w, losses: report(w[0], losses.item()),
        )


def get_report_interval(name: str, iteration_count: int) -> int:
    """Return the iterations between two callbacks. Adam evaluates the whole loss only for them."""
    return min(max(iteration_count // 20, 1), 25) if name == "adam" else 1


def _run_adam(
    objective: ScaledObjective, iteration_count: int, callback: Callback, rate: float, size: int
) -> None:
    """Kingma and Ba's method. The rate decays to zero along a cosine over the second half."""
    p = last_finite = mean = square = objective.origin
    typical_norm, step_count = math.inf, 0
    report_interval = get_report_interval("adam", iteration_count)
    for iteration in range(1, iteration_count + 1):
        value, gradient = objective.compute_gradient(p, size)
        with np.errstate(over="ignore"):
            norm = float(np.linalg.norm(gradient))
        if not math.isfinite(value + norm):
            p, rate, mean = last_finite, rate / 2, 0 * mean
            continue
        if norm > (max_norm := thresholds.GRADIENT_CLIP_RATIO * typical_norm) > 0:
            gradient, norm = gradient * (max_norm / norm), max_norm
        typical_norm = norm if step_count == 0 else 0.9 * typical_norm + 0.1 * norm
        last_finite, step_count = p, step_count + 1
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        decay = math.cos(math.pi * max(0, (iteration - 1) / iteration_count - 0.5)) ** 2
        rms = np.sqrt(square / (1 - 0.999**step_count)) + 1e-12
        p = (p - rate * decay * mean / (1 - 0.9**step_count) / rms).clip(*objective.bounds)
        if iteration % report_interval == 0 or iteration == iteration_count:
            callback(p, objective.compute_loss(p))


def _run_quasi_newton(
    objective: ScaledObjective, iteration_count: int, callback: Callback, *, is_dense: bool
) -> None:
    """SciPy's L-BFGS-B, or BFGS if `is_dense` and no parameter has a bound."""
    ceiling = 2 * abs(objective.compute_loss(objective.origin)) + 1e-300

    def evaluate(x: Array) -> tuple[float, Array]:
        # Line searches interpolate, so large and infinite values are compressed.
        value, gradient = objective.compute_gradient(x)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            return 100 * ceiling, np.zeros_like(x)
        if value > ceiling:
            return ceiling * (1 + math.log(value / ceiling)), gradient * ceiling / value
        return value, gradient

    def report(intermediate_result: OptimizeResult) -> None:
        callback(intermediate_result.x, intermediate_result.fun)

    if is_dense and all(np.isinf(bound).all() for bound in objective.bounds):
        _run_bfgs(evaluate, objective.origin, iteration_count, callback)
        return
    minimize(
        evaluate,
        objective.origin,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(*objective.bounds),
        callback=report,
        options={"maxiter": iteration_count, "gtol": 0, "ftol": 0, "maxcor": 30},
    )


def _run_bfgs(
    evaluate: Callable[[Array], tuple[float, Array]], p: Array, count: int, callback: Callback
) -> None:
    """BFGS with a rank-two update. SciPy's multiplies whole matrices, which outweighs a solve."""
    trials: dict[bytes, tuple[float, Array, Array]] = {}

    def get_trial(x: Array) -> tuple[float, Array, Array]:
        if x.tobytes() not in trials:
            trials[x.tobytes()] = (*evaluate(x), x)
        return trials[x.tobytes()]

    (value, gradient), inverse = evaluate(p), np.eye(len(p), order="F")
    last_value = value + 0.01 * float(np.linalg.norm(gradient)) / 2  # A first step of 0.01.
    for _ in range(count):
        trials.clear()
        direction = -dsymv(1.0, inverse, gradient)
        with warnings.catch_warnings(action="ignore"):
            functions = (lambda x: get_trial(x)[0], lambda x: get_trial(x)[1])
            line_search(*functions, p, direction, gradient, value, last_value, c2=0.1)
        # A failed line search has usually still evaluated a lower point.
        if not (lower := [trial for trial in trials.values() if trial[0] < value]):
            return
        last_value, last_gradient, last_p = value, gradient, p
        value, gradient, p = min(lower, key=lambda trial: trial[0])
        callback(p, value)
        step, change = p - last_p, gradient - last_gradient
        if (curvature := float(step @ change)) > 0:
            mapped = dsymv(1.0, inverse, change)
            other = (1 + change @ mapped / curvature) / 2 * step - mapped
            inverse = dsyr2(1 / curvature, step, other, a=inverse, overwrite_a=True)
