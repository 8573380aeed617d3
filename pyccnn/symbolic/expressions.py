"""Expressions, which a user's function builds when it is called once on symbols."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from pyccnn._validation import suggest_choice
from pyccnn.errors import SettingError

type Value = Expression | float
type Operator = Callable[[Expression, Any], Any]

UNARY = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "arcsin", "arctan", "floor")
BINARY = ("add", "subtract", "multiply", "divide", "power", "arctan2")

_INTERNED: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()
_INTERNING_LOCK = threading.Lock()


def _make_operators(name: str) -> tuple[Operator, Operator]:
    """Return a binary operator and its reflection."""
    return lambda a, b: _call_function(name, a, b), lambda a, b: _call_function(name, b, a)


class Expression:
    """An operation on other expressions. Structurally equal expressions are one object."""

    operation: str
    operands: tuple[Expression, ...]
    data: tuple[Any, ...]

    def __new__(
        cls, operation: str, operands: Iterable[Value] = (), data: Iterable[Any] = ()
    ) -> Expression:
        parts, data = tuple(map(to_expression, operands)), tuple(data)
        key = (operation, tuple(map(id, parts)), data)
        with _INTERNING_LOCK:
            if (node := _INTERNED.get(key)) is None:
                node = _INTERNED[key] = super().__new__(cls)
                node.operation, node.operands, node.data = operation, parts, data
        return node

    __add__, __radd__ = _make_operators("add")
    __sub__, __rsub__ = _make_operators("subtract")
    __mul__, __rmul__ = _make_operators("multiply")
    __truediv__, __rtruediv__ = _make_operators("divide")
    __floordiv__, __rfloordiv__ = _make_operators("floor_divide")
    __pow__, __rpow__ = _make_operators("power")
    __mod__, __rmod__ = _make_operators("remainder")
    __lt__, __gt__ = _make_operators("less")
    __le__, __ge__ = _make_operators("less_equal")
    __eq__, __ne__ = _make_operators("equal")[0], _make_operators("not_equal")[0]
    __and__ = __rand__ = _make_operators("logical_and")[0]
    __or__ = __ror__ = _make_operators("logical_or")[0]
    __hash__ = object.__hash__

    def __neg__(self) -> Expression:
        return self * -1

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return select(self, 0, -self, self)

    def __invert__(self) -> Expression:
        return _where(self, 0, 1)

    def __bool__(self) -> NoReturn:
        raise SettingError(
            "Equations are traced on symbols, so they cannot branch with if, and, or, max() or "
            "min(). Use np.where(a < b, c, d), &, |, np.maximum or np.minimum on single symbols."
        )

    def __float__(self) -> NoReturn:
        raise SettingError(
            "Equations are traced on symbols, which cannot be converted to float. Use NumPy's "
            "functions, such as np.sin for math.sin, and build arrays with np.array([a, b])."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" and not options else f"{ufunc.__name__}(...)"
        return _call_function(name, *values)

    def __array_function__(self, function: Any, _: Any, values: Any, options: Any) -> Any:
        if function in _SHAPE_FUNCTIONS or function in (np.ndim, np.polyval, np.shape):
            return function._implementation(*values, **options)
        if function is np.clip:
            return _broadcast(_clip, *_bind_clip_arguments(*values, **options))
        return _call_function(function.__name__ + "(...)" * bool(options), *values)

    def __getattr__(self, name: str) -> Any:
        """NumPy applies `np.sin` to an array of objects by calling the `sin` of each."""
        if name not in FUNCTIONS:
            raise AttributeError(f"A symbol is a single number, and has no {name!r}")
        return functools.partial(FUNCTIONS[name], self)

    def __repr__(self) -> str:
        return str(self.data[0]) if self.operation in ("name", "constant") else "<expression>"


def to_expression(value: Any) -> Expression:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Expression):
        return value
    if not isinstance(value, Real | np.bool_) or math.isnan(value):
        hint = " Call it, as in f(x)." if callable(value) else ""
        raise SettingError(f"Expected a single number or expression, not {value!r}.{hint}")
    return Expression("constant", data=[float(value)])


def get_constant(value: Expression) -> float | None:
    return value.data[0] if value.operation == "constant" else None


def apply_operation(
    operation: str, operands: Iterable[Value], data: Iterable[Any] = ()
) -> Expression:
    """Build an expression, with constant folding."""
    parts = [to_expression(operand) for operand in operands]
    values: list[Any] = [get_constant(part) for part in parts]
    if operation == "sum":
        return sum_terms(data, parts)
    if operation in UNARY + BINARY and None not in values:
        with np.errstate(all="ignore"):
            if math.isfinite(value := getattr(np, operation)(*values)):
                return to_expression(value)
    if operation == "select" and None not in values[:2]:
        return parts[2] if values[0] < values[1] else parts[3]
    if operation in ("add", "multiply") and values[0] == (operation == "multiply"):
        return parts[1]
    if operation in BINARY[:5] and values[1] == (operation not in ("add", "subtract")):
        return parts[0]
    if operation == "power" and values[1] in (2, 3, 4):
        return parts[0] * parts[0] ** (values[1] - 1)
    return Expression(operation, parts, data)


def select(a: Value, b: Value, less: Value, otherwise: Value) -> Expression:
    return apply_operation("select", [a, b, less, otherwise])


def sum_terms(weights: Iterable[float], values: Iterable[Value]) -> Expression:
    terms: dict[Expression, float] = {}
    for weight, value in zip(weights, map(to_expression, values), strict=True):
        if (number := get_constant(value)) is not None:
            weight, value = weight * number, to_expression(1)
        terms[value] = terms.get(value, 0.0) + float(weight)
    if all(get_constant(value) is not None for value in terms):
        return to_expression(sum(terms.values()))
    return Expression("sum", terms, terms.values())


def walk_graph(roots: Iterable[Expression]) -> list[Expression]:
    """Return every expression within `roots` once, in topological order."""
    visited: dict[Expression, None] = {}
    stack = list(roots)[::-1]
    while stack:
        operands = () if stack[-1] in visited else stack[-1].operands
        if pending := [operand for operand in operands if operand not in visited]:
            stack += pending[::-1]
        else:
            visited[stack.pop()] = None
    return list(visited)


def rewrite_graph(
    roots: Sequence[Expression], rule: Callable[[Expression, list[Expression]], Value | None]
) -> list[Expression]:
    """Replace each expression by `rule(expression, new_operands)`, unless that is None."""
    rewritten: dict[Expression, Expression] = {}
    for node in walk_graph(roots):
        operands = [rewritten[operand] for operand in node.operands]
        if (result := rule(node, operands)) is None:
            result = apply_operation(node.operation, operands, node.data)
        rewritten[node] = to_expression(result)
    return [rewritten[root] for root in roots]


def _where(condition: Value, if_true: Value, if_false: Value) -> Expression:
    test = to_expression(condition)
    if test.operation == "select":
        a, b, less, otherwise = test.operands
        first, second = get_constant(less), get_constant(otherwise)
        if first is not None and second is not None:
            return select(a, b, if_true if first else if_false, if_true if second else if_false)
    return select(0, abs(test), if_true, if_false)


def _clip(x: Expression, min: Value | None = None, max: Value | None = None) -> Expression:
    x = x if min is None else select(x, min, min, x)
    return x if max is None else select(max, x, max, x)


def _bind_clip_arguments(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> tuple[Any, Any, Any]:
    """Return the value and the two bounds, each of which `np.clip` takes under two names."""
    return a, min if a_min is None else a_min, max if a_max is None else a_max


def _apply_primitive(name: str, *operands: Value) -> Expression:
    return apply_operation(name, operands)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_apply_primitive, name) for name in UNARY + BINARY},
    "negative": lambda x: -x,
    "positive": lambda x: x,
    "absolute": abs,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "exp2": lambda x: 2**x,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))),
    "expit": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arccos": lambda x: math.pi / 2 - np.arcsin(x),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "radians": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "ceil": lambda x: -np.floor(-x),
    "floor_divide": lambda x, y: np.floor(apply_operation("divide", [x, y])),
    "remainder": lambda x, y: x - y * np.floor(apply_operation("divide", [x, y])),
    "sign": lambda x: select(x, 0, -1, select(0, x, 1, 0)),
    "heaviside": lambda x, middle: select(x, 0, 0, select(0, x, 1, middle)),
    "maximum": lambda x, y: select(x, y, y, x),
    "minimum": lambda x, y: select(y, x, y, x),
    "clip": _clip,
    "where": _where,
    "less": lambda x, y: select(x, y, 1, 0),
    "greater": lambda x, y: select(y, x, 1, 0),
    "less_equal": lambda x, y: select(y, x, 0, 1),
    "greater_equal": lambda x, y: select(x, y, 0, 1),
    "equal": lambda x, y: _where(x - y, 0, 1),
    "not_equal": lambda x, y: _where(x - y, 1, 0),
    "logical_and": lambda x, y: _where(x, _where(y, 1, 0), 0),
    "logical_or": lambda x, y: _where(x, 1, _where(y, 1, 0)),
    "logical_not": lambda x: _where(x, 0, 1),
}
_SHAPE_FUNCTIONS = (np.append, np.atleast_1d, np.concatenate, np.hstack, np.stack)


def _call_function(name: str, *values: Any) -> Any:
    if name not in FUNCTIONS:
        suggestion = suggest_choice(name, sorted(FUNCTIONS))
        raise SettingError(f"Equations cannot use np.{name}. {suggestion}")
    return _broadcast(FUNCTIONS[name], *values)


def _broadcast(function: Callable[..., Any], *values: Any) -> Any:
    if not any(isinstance(value, np.ndarray) and value.ndim for value in values):
        return function(*(None if value is None else to_expression(value) for value in values))
    arrays = np.broadcast_arrays(*(np.array(value, dtype=object) for value in values))
    flat = [_broadcast(function, *items) for items in zip(*(a.flat for a in arrays), strict=True)]
    return np.array(flat, dtype=object).reshape(arrays[0].shape)
