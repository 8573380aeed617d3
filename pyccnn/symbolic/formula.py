"""Expressions as serialisable data, which a model keeps instead of the user's functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyccnn.errors import SettingError
from pyccnn.symbolic.expressions import BINARY, UNARY, Expression, walk_graph

MAX_OPERATION_COUNT = 200_000
MAX_ORDER = 128
PAST_OPERATIONS = ("memory", "history", "delay")

# For each operation: its number of operands, and the types of its data. None means any number.
_SIGNATURES: dict[str, tuple[int | None, tuple[type, ...] | None]] = {
    **dict.fromkeys(UNARY, (1, ())),
    **dict.fromkeys(BINARY, (2, ())),
    "constant": (0, (float,)),
    "name": (0, (str,)),  # a state, an input, a parameter or t
    "select": (4, ()),
    "sum": (None, None),
    "call": (None, (str, int)),  # one output of a learned term
    "memory": (2, (int, int)),  # of a signal over a window: the order, and which coefficient
    "history": (2, (int, int)),  # a memory that approximates a delay, so its error is checked
    "delay": (2, (int,)),  # of a signal by a constant lag: the order, if a history is needed
}


@dataclass(frozen=True, repr=False)
class Formula:
    """Named results. Each step is an operation, the earlier steps that it reads, and its data."""

    names: tuple[str, ...]
    results: tuple[int, ...]
    steps: tuple[tuple[str, tuple[int, ...], tuple[Any, ...]], ...]

    def __post_init__(self) -> None:
        if len(self.steps) > MAX_OPERATION_COUNT:
            raise SettingError(
                f"The equations have {len(self.steps):,} operations; the limit is "
                f"{MAX_OPERATION_COUNT:,}. Use fewer states, or a lower order."
            )
        for index, (operation, operands, data) in enumerate(self.steps):
            count, types = _SIGNATURES.get(operation, (-1, ()))
            if (
                count not in (None, len(operands))
                or not all(0 <= operand < index for operand in operands)
                or tuple(map(type, data)) != ((float,) * len(operands) if types is None else types)
                or (operation in PAST_OPERATIONS and not 0 <= sum(data[1:]) < data[0] <= MAX_ORDER)
            ):
                raise SettingError(f"Step {index} of a formula, {operation!r}, is malformed.")
        is_in_range = all(0 <= result < len(self.steps) for result in self.results)
        if len(self.names) != len(self.results) or not is_in_range:
            raise SettingError("A formula's results are malformed.")

    @staticmethod
    def from_expressions(results: Mapping[str, Expression]) -> Formula:
        indices = {node: index for index, node in enumerate(walk_graph(results.values()))}
        steps = tuple((n.operation, tuple(indices[o] for o in n.operands), n.data) for n in indices)
        return Formula(tuple(results), tuple(indices[node] for node in results.values()), steps)

    def to_expressions(self) -> list[Expression]:
        nodes: list[Expression] = []
        for operation, operands, data in self.steps:
            nodes.append(Expression(operation, [nodes[operand] for operand in operands], data))
        return [nodes[result] for result in self.results]

    def __repr__(self) -> str:
        return f"Formula({', '.join(self.names)})"
