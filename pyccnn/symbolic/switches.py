"""Find the times at which lowered slopes switch, so that a solver can stop there.

Every function of time alone is split into pieces on which it is monotonic. A comparison changes
at most once on such a piece, so bisection finds all of its switches, however close they are.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.errors import SettingError
from pyccnn.symbolic.expressions import BINARY, UNARY, Expression, rewrite_graph, select, walk_graph

MAX_BREAKPOINT_COUNT = 5_000_000

TIME = Expression("time")
# A time strictly between the two breakpoints that surround TIME. The engine reads it as an input.
SWITCH_TIME = Expression("switch_time")

_EVALUABLE = (*UNARY, *BINARY, "constant", "parameter", "select", "sum", "time")
# The sign change of these functions' last operand is a pole, a domain boundary or a steep edge.
_SPLIT_AT_ZERO = ("divide", "sqrt", "log", "tanh")


class Shape(IntEnum):
    """How an expression depends on time between its breakpoints."""

    CONSTANT = 0
    AFFINE = 1
    MONOTONIC = 2
    GENERAL = 3
    NOT_TIME_ONLY = 4


def evaluate_nodes(nodes: Sequence[Expression], p: Array, t: Array | float = 0.0) -> Any:
    """Evaluate the last of the topologically sorted `nodes`, for parameters `p` at times `t`."""
    values: dict[Expression, Any] = {TIME: t}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [values[operand] for operand in node.operands]
            match node.operation:
                case "constant":
                    values[node] = node.data[0]
                case "parameter":
                    values[node] = p[node.data[0]]
                case "select":
                    values[node] = np.where(operands[0] < operands[1], *operands[2:])
                case "sum":
                    values[node] = sum(w * x for w, x in zip(node.data, operands, strict=True))
                case name if name != "time":
                    values[node] = getattr(np, name)(*operands)
    return values[nodes[-1]]


def is_discontinuous(node: Expression) -> bool:
    """Whether `node` can jump. A maximum, a minimum and an absolute value cannot."""
    if node.operation != "select":
        return node.operation == "floor"
    a, b, less, otherwise = node.operands
    return {a, b} != {less, otherwise} and node is not abs(a)


class Switches:
    """The comparisons, floors and smooth pulses of time in `slopes`.

    Attributes:
        slopes: The slopes, with each switch that is found exhaustively decided at SWITCH_TIME. A
            solver stage on a breakpoint then takes the branch of its own interval.
        events: The expressions whose breakpoints are needed, each after its operands.
        parameter_indices: The parameters on which the breakpoints depend.
        has_state_jumps: Whether a slope can also jump at times that only the solution determines.
    """

    def __init__(self, slopes: Sequence[Expression]) -> None:
        self.shapes: dict[Expression, Shape] = {}
        self.has_state_jumps = False
        roots: list[Expression] = []
        decided: dict[Expression, tuple[Expression, ...]] = {}
        for node in walk_graph(slopes):
            self.shapes[node] = shape = self._classify(node)
            if node.operation in ("select", "floor"):
                condition = node.operands[:2]
                shape = self._get_sum_shape(condition)
                self.has_state_jumps |= shape is Shape.NOT_TIME_ONLY and is_discontinuous(node)
                if Shape.CONSTANT < shape < Shape.NOT_TIME_ONLY:
                    roots.append(select(*condition, 1, 0) if len(condition) == 2 else node)
                    decided |= {node: condition} if shape < Shape.GENERAL else {}
            elif node.operation in ("exp", "tanh", "divide", "power"):
                roots += [node] * (Shape.AFFINE < shape < Shape.NOT_TIME_ONLY)
        self.events = walk_graph(roots)
        for node in self.events:
            self.shapes[node] = self._classify(node)
        self.parameter_indices = [n.data[0] for n in self.events if n.operation == "parameter"]

        def decide(node: Expression, operands: list[Expression]) -> Expression | None:
            if node not in decided:
                return None
            condition = rewrite_graph(decided[node], lambda n, _: {TIME: SWITCH_TIME}.get(n))
            return Expression(node.operation, [*condition, *operands[2:]])

        self.slopes = rewrite_graph(slopes, decide) if decided else list(slopes)

    def find_breakpoints(self, p: Array, starts: Array, ends: Array, nodes: Array) -> Array:
        """Return the sorted breakpoints within the records that span `starts` to `ends`."""
        starts, ends, empty = np.sort(starts), np.sort(ends), np.zeros(0)
        limits, found = np.union1d(starts, ends), dict[Expression, Array]()
        for node in self.events:
            found[node] = np.unique(np.concatenate([empty, *(found[o] for o in node.operands)]))
            if (counter := self._build_counter(node)) is None:
                continue
            edges = np.union1d(limits, found[node])
            if self.shapes[node] is Shape.GENERAL:
                samples = np.linspace(edges[0], edges[-1], thresholds.SWITCH_SAMPLE_COUNT)
                edges = np.unique(np.r_[edges, nodes, samples])
            lower, upper = edges[:-1], edges[1:]
            covered = starts.searchsorted(lower, "right") > ends.searchsorted(lower, "right")
            # A breakpoint is the first time of the next piece.
            upper = np.where(np.isin(upper, found[node]), np.nextafter(upper, -np.inf), upper)
            steps = _find_steps(counter, p, lower[covered], upper[covered])
            found[node] = np.union1d(found[node], steps)
        return np.unique(np.concatenate([empty, *found.values()]))

    def _build_counter(self, node: Expression) -> Expression | None:
        """Return an integer-valued expression that steps at the breakpoints which `node` adds."""
        name, operands = node.operation, node.operands
        if all(self.shapes[operand] is Shape.CONSTANT for operand in operands[:2]):
            return None
        if name == "floor":
            return node
        if name == "select":
            return select(operands[0], operands[1], 1, 0)
        if name in ("sin", "cos"):  # The extrema.
            return Expression("floor", [operands[0] / math.pi + 0.5 * (name == "sin")])
        if name == "power" or (name == "multiply" and operands[0] is operands[1]):
            return select(operands[0], 0, 1, 0)
        return select(operands[-1], 0, 1, 0) if name in _SPLIT_AT_ZERO else None

    def _get_sum_shape(self, terms: Sequence[Expression]) -> Shape:
        shapes = [self.shapes[term] for term in terms if self.shapes[term]]
        shape = max(shapes, default=Shape.CONSTANT)
        return Shape.GENERAL if shape is Shape.MONOTONIC and len(shapes) > 1 else shape

    def _classify(self, node: Expression) -> Shape:
        name, shapes = node.operation, [self.shapes[operand] for operand in node.operands]
        highest = max(shapes, default=Shape.CONSTANT) if node is not TIME else Shape.AFFINE
        if name not in _EVALUABLE:
            return Shape.NOT_TIME_ONLY
        if node is TIME or highest is Shape.CONSTANT or highest >= Shape.GENERAL:
            return highest
        if name in ("add", "subtract", "sum"):
            return self._get_sum_shape(node.operands)
        if name == "select":
            is_exhaustive = self._get_sum_shape(node.operands[:2]) < Shape.GENERAL
            return max(shapes[2:]) if is_exhaustive else Shape.GENERAL
        if name == "floor":
            return Shape.CONSTANT
        if (name == "multiply" and not all(shapes)) or (name == "divide" and not shapes[1]):
            return highest
        is_square = name == "multiply" and node.operands[0] is node.operands[1]
        is_monotonic = is_square or name in UNARY or (name != "arctan2" and not all(shapes))
        return Shape.MONOTONIC if is_monotonic else Shape.GENERAL


def _find_steps(counter: Expression, p: Array, lower: Array, upper: Array) -> Array:
    """Return the first time after each step of `counter`, which is monotonic on each piece."""
    program = walk_graph([counter])

    def count(t: Array) -> Array:
        return np.nan_to_num(evaluate_nodes(program, p, t) + np.zeros_like(t), posinf=0, neginf=0)

    first, last = count(lower), count(upper)
    if (total := np.abs(last - first).sum()) > MAX_BREAKPOINT_COUNT:
        raise SettingError(
            f"The equations switch {total:.3g} times within t; the limit is "
            f"{MAX_BREAKPOINT_COUNT:,}. Solve a shorter span, or average the switching term."
        )
    counts = np.abs(last - first).astype(np.int64)
    piece = np.repeat(np.arange(len(counts)), counts)
    rows, direction = np.arange(len(piece)), np.sign(last - first)[piece, None]
    level = direction * first[piece, None] + (rows - (np.cumsum(counts) - counts)[piece])[:, None]
    lower, upper, section_count = lower[piece], upper[piece], 2 + 1024 // (len(piece) + 4)
    for _ in range(math.ceil(128 / math.log2(section_count))):
        if (np.nextafter(lower, np.inf) >= upper).all():
            break
        t = np.linspace(lower, upper, section_count + 1, axis=1)
        section = np.argmax(direction * count(t) > level, axis=1)
        lower, upper = t[rows, section - 1], t[rows, section]
    return upper
