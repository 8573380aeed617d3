"""The non-arithmetic terms of equations: unknowns, learned functions, delays and convolutions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from pyccnn._validation import check_count, check_positive, to_counts
from pyccnn.data.arrays import Array, to_array
from pyccnn.errors import SettingError
from pyccnn.symbolic.expressions import Expression, Value, get_constant, sum_terms, to_expression
from pyccnn.symbolic.formula import MAX_ORDER


def check_number(parameter: str, value: Any, *, is_finite: bool = True) -> float:
    if not isinstance(value, Real) or math.isnan(value) or (is_finite and math.isinf(value)):
        raise SettingError(f"{parameter} must be a {'finite ' * is_finite}number, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class Unknown:
    """A parameter or an initial state that `pyccnn.fit` estimates, starting from `value`.

    Raises:
        SettingError: `value` is not finite or not within the bounds, or `lower >= upper`.
    """

    value: float = 0.0
    lower: float = -math.inf
    upper: float = math.inf

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            vars(self)[name] = check_number(f"Unknown.{name}", value, is_finite=name == "value")
        if not (self.lower <= self.value <= self.upper and self.lower < self.upper):
            raise SettingError(f"{self} needs lower < upper, and a value between them.")


@dataclass(frozen=True)
class Term:
    """A function that `pyccnn.fit` learns. A fitted one has its `weights`."""

    weights: tuple[float, ...] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.weights is not None:
            vars(self)["weights"] = tuple(to_array("weights", self.weights).ravel().tolist())

    def build_call(self, name: str, *arguments: Value) -> Any:
        """Return the expression for a call of this term, whose parameter name is `name`."""
        raise NotImplementedError

    def count_weights(self, input_count: int) -> int:
        raise NotImplementedError

    def initialize_weights(self, input_count: int, rng: np.random.Generator) -> Array:
        return np.zeros(self.count_weights(input_count))


@dataclass(frozen=True)
class Network(Term):
    """A `tanh` network. Call it on any expressions, scaled to about unit magnitude.

    Args:
        widths: The width of each hidden layer. With `()` the network is linear.
        outputs: The output count. With more than one, a call returns an array.
        window, order: With a `window` it is a CCNN term, which also reads that much of each
            argument's history, as `order` Legendre coefficients.
        gain: The scale of the last layer's initial weights, so that known terms dominate at first.
    """

    widths: int | Sequence[int] = 8
    outputs: int = 1
    window: float | None = None
    order: int = 6
    gain: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["widths"] = to_counts("widths", self.widths, 4096)
        check_count("outputs", self.outputs or 0, 1, 4096)
        check_positive("window", self.window)
        check_count("order", self.order, 1, MAX_ORDER)
        check_positive("gain", self.gain, allow_zero=True)

    def build_call(self, name: str, *arguments: Value) -> Any:
        inputs: list[Value] = [x for a in arguments for x in np.array(a, dtype=object).flat]
        if not inputs:
            raise SettingError(f"The network {name} needs arguments, as in {name}(x).")
        if window := self.window:
            inputs += [c for s in inputs for c in _build_memory(s, window, self.order, "memory")]
        results = [Expression("call", inputs, (name, k)) for k in range(self.outputs)]
        return results[0] if self.outputs == 1 else np.array(results, dtype=object)

    @property
    def layers(self) -> tuple[int, ...]:
        return self.widths if isinstance(self.widths, tuple) else ()

    def count_weights(self, input_count: int) -> int:
        sizes = (input_count, *self.layers, self.outputs)
        return sum((1 + sizes[k]) * sizes[k + 1] for k in range(len(sizes) - 1))

    def initialize_weights(self, input_count: int, rng: np.random.Generator) -> Array:
        """Draw Kaiming uniform weights, as Lux does. The output bias is stored first."""
        sizes, parts = (input_count, *self.layers, self.outputs), []
        for k in range(len(sizes) - 1):
            draws = rng.uniform(-1, 1, (1 + sizes[k], sizes[k + 1])) / math.sqrt(sizes[k])
            bias, weights = draws[0], math.sqrt(3) * draws[1:].ravel()
            if k < len(self.layers):
                parts += [bias, 5 / 3 * weights]
            else:
                parts = [self.gain * bias, *parts, self.gain * weights]
        return np.concatenate(parts)


@dataclass(frozen=True)
class Spline(Term):
    """An unknown smooth function of one argument, such as time.

    It is a cubic spline of equal `pieces` from `start` to `stop`, constant outside and initially
    zero. Its smoothness penalty is estimated, so surplus pieces do not overfit.
    """

    start: float
    stop: float
    pieces: int = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        if not check_number("start", self.start) < check_number("stop", self.stop):
            raise SettingError(f"{self} needs start < stop.")
        check_count("pieces", self.pieces, 1, 2000)

    def build_call(self, name: str, *arguments: Value) -> Expression:
        if len(arguments) != 1:
            raise SettingError(f"The spline {name} takes one argument, as in {name}(t).")
        return Expression("call", arguments, (name, 0))

    def count_weights(self, input_count: int) -> int:
        return self.pieces + 3

    def build_expression(self, x: Any, get_weight: Callable[[Any, int], Expression]) -> Expression:
        """Return the B-spline at `x`. `get_weight(piece, k)` is weight number `piece + k`."""
        x = np.clip((x - self.start) * (self.pieces / (self.stop - self.start)), 0, self.pieces)
        piece = np.minimum(np.floor(x), self.pieces - 1)
        s, r = x - piece, 1 - (x - piece)
        basis = (r**3, 4 + s * s * (3 * s - 6), 4 + r * r * (3 * r - 6), s**3)
        return sum_terms([1 / 6] * 4, [b * get_weight(piece, k) for k, b in enumerate(basis)])


def delay(signal: Value, lag: Value, window: Value | None = None, order: int = 24) -> Any:
    """Return the expression `signal(t - lag)`, for use in equations.

    Args:
        signal: Any expression of the states, the inputs and time.
        lag: A number, or an expression of the parameters, which may be unknown.
        window: The maximum lag, required if `lag` depends on the time or the state.
        order: The number of Legendre polynomials: about 4, plus 4 for each cycle of the signal
            within the window. A signal of inputs and time only needs none at a constant lag.
    """
    c = _build_memory(signal, lag if window is None else window, order)
    if window is None:
        return Expression("delay", [signal, lag], [len(c)])
    x = np.clip(2 * to_expression(lag) / window - 1, -1, 1)
    basis: list[Any] = [1, x]
    for n in range(1, order - 1):
        basis.append(sum_terms([2 - 1 / (n + 1), -n / (n + 1)], [x * basis[n], basis[n - 1]]))
    return sum_terms([1] * order, [a * b for a, b in zip(c, basis[:order], strict=True)])


def convolve(kernel: Callable[[Any], Any], signal: Value, window: Value, order: int = 16) -> Any:
    """Return the expression `∫ kernel(τ) signal(t - τ) dτ` from 0 to `window`, for equations.

    `kernel` may use any symbol: `lambda tau: np.exp(-k * tau) * np.cos(t)` is a kernel `K(τ, t)`
    with a parameter. `order` Legendre polynomials must resolve the kernel or the signal.
    """
    c = _build_memory(signal, window, order)
    if not callable(kernel):
        raise SettingError(f"kernel must be a function of the lag, not {kernel!r}.")
    weights = project_legendre(lambda tau: to_expression(kernel(tau)), to_expression(window), order)
    terms = [a * b for a, b in zip(weights, c, strict=True)]
    return window * sum_terms(1 / (2 * np.arange(order) + 1), terms)


def project_legendre(
    f: Callable[[Any], Expression], window: Expression, order: int
) -> list[Expression]:
    """Return the Legendre coefficients of `f(τ)` over the window, by Gauss quadrature."""
    nodes, weights = legendre.leggauss(order + 8)
    length = get_constant(window) or window
    values = [f(length * (node + 1) / 2) for node in nodes.tolist()]
    if all(value is values[0] for value in values):
        return [values[0], *[to_expression(0)] * (order - 1)]
    rule = legendre.legvander(nodes, order - 1).T * weights * (np.arange(order)[:, None] + 0.5)
    return [sum_terms(row, values) for row in rule]


def _build_memory(
    signal: Value, window: Value, order: int, kind: str = "history"
) -> list[Expression]:
    check_count("order", 0 if order is None else order, 1, MAX_ORDER)
    check_positive("lag or window", get_constant(to_expression(window)))
    return [Expression(kind, [signal, window], (int(order), i)) for i in range(order)]
