"""Turn equations into a flat parameter vector and the three programs that an engine runs."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.engines.messages import EquationsRequest, ProgramMessage, build_parameter_blocks
from pyccnn.errors import SettingError
from pyccnn.models.equations.model import Equations
from pyccnn.symbolic import expressions
from pyccnn.symbolic.expressions import Expression, Value, rewrite_graph, to_expression, walk_graph
from pyccnn.symbolic.formula import Formula
from pyccnn.symbolic.switches import SWITCH_TIME, TIME, Switches, is_discontinuous
from pyccnn.symbolic.terms import Network, Spline, Term, Unknown, project_legendre
from pyccnn.systems.parameters import check_parameter_count

_MEMORIES = ("memory", "history")


class Assembly:
    """The state, context and parameter layout of equations.

    The state is the named states, then the memories. A record's context is its index, initial
    inputs and initial time. The parameters are the unknowns and the terms' weights, then one row
    for each record: the initial values of the `estimated` states, and corrections to their
    memories. If `is_shifted`, all records share the first row, and add the end of their context.
    """

    def __init__(
        self,
        model: Equations,
        estimated: Sequence[str] = (),
        record_count: int = 1,
        *,
        is_shifted: bool = False,
        shifts_inputs: bool = True,
    ) -> None:
        self.model, self.estimated_names, self.record_count = model, list(estimated), record_count
        self.input_counts = input_counts = model.count_term_inputs()
        self.is_shifted, self._shifts_inputs = is_shifted, shifts_inputs
        self.parameter_slices: dict[str, slice] = {}
        self.shared_count = 0
        for name, value in model.parameters.items():
            if not isinstance(value, float):
                count = 1 if isinstance(value, Unknown) else value.count_weights(input_counts[name])
                self.parameter_slices[name] = slice(self.shared_count, self.shared_count + count)
                self.shared_count += count
        # (signal, window, order) -> the index of the memory's first state.
        self.memories: dict[tuple[Expression, Expression, int], int] = {}
        self.state_count = len(model.states)
        self.estimated_indices = [list(model.states).index(name) for name in estimated]
        self.is_unknown = [name in model.unknown_states for name in estimated]
        nodes = walk_graph(self._expand_delays(model.list_nodes()))
        self.delayed_inputs = [node for node in nodes if node.operation == "delayed_input"]
        # The memories that approximate an exact delay or convolution, and so must be resolved.
        self.histories = {_get_memory_key(node) for node in nodes if node.operation == "history"}
        for node in nodes:
            if node.operation in _MEMORIES and (key := _get_memory_key(node)) not in self.memories:
                self.memories[key] = offset = self.state_count
                self.state_count += key[2]
                dependencies = _find_names(key[0])
                if dependencies.intersection(estimated):
                    count = min(key[2], thresholds.ESTIMATED_HISTORY_ORDER)
                    self.estimated_indices += range(offset, offset + count)
                    self.is_unknown += [not dependencies.isdisjoint(model.unknown_states)] * count
        self.parameter_count = self.shared_count + record_count * len(self.estimated_indices)
        # For each delayed input: its column, the program of its lag, and whether that is unknown.
        self.lags: list[tuple[int, list[Expression], bool]] = []
        for node in self.delayed_inputs:
            lag = walk_graph(self._lower(node.operands, {}, []))
            is_unknown = any(part.operation == "parameter" for part in lag)
            self.lags.append((model.inputs.index(node.data[0]), lag, is_unknown))
        check_parameter_count(self.parameter_count, "the widths of the networks")

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild on unpickling, since expressions are interned in each process."""
        build = partial(Assembly, is_shifted=self.is_shifted, shifts_inputs=self._shifts_inputs)
        return build, (self.model, self.estimated_names, self.record_count)

    def get_initial_states(self, p: Array) -> Array:
        """Return the view of `p` that holds the initial states, with one row for each record."""
        return p[self.shared_count :].reshape(self.record_count, len(self.estimated_indices))

    def find_free_indices(self, is_record_start: NDArray[np.bool_]) -> Indices:
        """Return the indices to fit. Known states are fixed in the rows that start a record."""
        starts = np.array(self.is_unknown, dtype=bool) | ~is_record_start[:, None]
        return np.flatnonzero(np.append(np.ones(self.shared_count, dtype=bool), starts))

    def has_history(self, name: str) -> bool:
        """Return True if the initial state is a formula, which its estimate only corrects."""
        return isinstance(self.model.states[name], Formula)

    def initialize_parameters(self, rng: np.random.Generator | None = None) -> Array:
        """Return the model's values. `rng` draws the weights of terms that have none yet."""
        p = np.zeros(self.parameter_count)
        for name, indices in self.parameter_slices.items():
            value = self.model.parameters[name]
            if isinstance(value, Unknown):
                p[indices] = value.value
            elif isinstance(value, Term) and value.weights is not None:
                p[indices] = value.weights
            elif isinstance(value, Term) and rng is not None:
                p[indices] = value.initialize_weights(self.input_counts[name], rng)
            else:
                raise SettingError(f"{name} has not been learned yet. Fit it, and solve fit.model.")
        for column, name in enumerate(self.estimated_names):
            if not isinstance(start := self.model.states[name], Formula):
                self.get_initial_states(p)[:, column] = _get_value(start)
        return p

    def get_bounds(self) -> Array:
        """Return the lower and upper bounds, shape (2, parameters)."""
        limits = np.repeat([[-math.inf], [math.inf]], self.parameter_count, axis=1)
        values = self.model.parameters | self.model.states
        for name in [*self.parameter_slices, *self.estimated_names]:
            if isinstance(value := values[name], Unknown):
                limits[:, self.get_slice(name)] = [[value.lower], [value.upper]]
        return limits

    def get_slice(self, name: str) -> slice:
        """Return the slice of a parameter, or of an initial state in every record."""
        if name in self.parameter_slices:
            return self.parameter_slices[name]
        start = self.shared_count + self.estimated_names.index(name)
        return slice(start, None, len(self.estimated_indices))

    def to_model(self, p: Array) -> Equations:
        """Return the model with the values `p`, and the first record's initial state."""
        values: dict[str, Any] = {}
        for name, value in (self.model.parameters | self.model.states).items():
            if isinstance(value, Unknown):
                values[name] = replace(value, value=p[self.get_slice(name)][0])
            elif isinstance(value, Term):
                values[name] = replace(value, weights=tuple(p[self.get_slice(name)]))
        return self.model.with_values(**values)

    @functools.cached_property
    def switches(self) -> Switches:
        return self._build_slopes()

    def to_request(
        self,
        outputs: Sequence[Formula],
        costs: Sequence[Formula] = (),
        *,
        peak_ratios: Array,
        step_budget: int,
        order_factor: float = 1.0,
        window_factor: float = 1.0,
    ) -> EquationsRequest:
        """Return the message from which an engine constructs the system.

        The engine's inputs are the model's; then the value, the time derivative and the lag of each
        delayed input; and last `SWITCH_TIME`, if there are switches. The factors perturb the
        `histories`, to estimate their error, and leave the state's layout unchanged.
        """
        switches = self.switches
        if (order_factor, window_factor) != (1, 1):
            switches = self._build_slopes(order_factor, window_factor)
        results = [root for formula in (*outputs, *costs) for root in formula.to_expressions()]
        results = self._lower(self._expand_delays(results), *self._bind_arguments(order_factor))
        input_count = len(self.model.inputs) + 3 * len(self.lags) + bool(self.switches.events)
        context_size = len(self.model.inputs) + 2 + self.is_shifted * len(self.estimated_indices)
        sizes = [indices.stop - indices.start for indices in self.parameter_slices.values()]
        sizes.append(self.parameter_count - self.shared_count)
        return {
            "kind": "equations",
            "parameter_blocks": build_parameter_blocks((size, 1) for size in sizes),
            "state_count": self.state_count,
            "input_count": input_count,
            "context_size": context_size,
            "parameter_count": self.parameter_count,
            "measured_count": len(results) - len(costs),
            "initial_program": _compile_program(self._build_initial_state(), context_size),
            "rhs_program": _compile_program(switches.slopes, self.state_count + input_count + 1),
            "output_program": _compile_program(results, self.state_count + input_count + 1),
            "peak_ratios": peak_ratios,
            "step_budget": step_budget,
        }

    def _bind_arguments(self, order_factor: float) -> tuple[dict[Any, Value], list[Value]]:
        """Return the values of the names and delayed inputs, and those of the state's entries."""
        model = self.model
        names: dict[Any, Value] = {name: _make_argument(i) for i, name in enumerate(model.states)}
        names |= {name: _make_argument(self.state_count + i) for i, name in enumerate(model.inputs)}
        for k, (_, lag, is_unknown) in enumerate(self.lags):
            first = self.state_count + len(model.inputs) + 3 * k
            value, rate, applied_lag = (_make_argument(first + i) for i in range(3))
            # The correction is zero, and carries the derivative by the lag.
            correction = rate * (lag[-1] - applied_lag) if is_unknown else 0
            names[self.delayed_inputs[k]] = value - correction
        state: list[Value] = [_make_argument(i) for i in range(self.state_count)]
        for key in self.histories:
            offset, order = self.memories[key], key[2]
            for i in range(int(order_factor * order), order):
                state[offset + i] = 0.0
        return names | {"t": TIME}, state

    def _build_slopes(self, order_factor: float = 1.0, window_factor: float = 1.0) -> Switches:
        names, state = self._bind_arguments(order_factor)
        slopes = self._lower(self._expand_delays(self.model.slopes.to_expressions()), names, state)
        for key, offset in self.memories.items():
            (signal, window), order = self._lower(key[:2], names, state), key[2]
            if key in self.histories:
                window, order = window * window_factor, int(order_factor * order)
            transport = Expression("transport", [signal, 1 / window], (offset, order))
            slopes += [Expression("item", [transport], [i]) for i in range(order)]
            slopes += [to_expression(0)] * (key[2] - order)
        return Switches(slopes)

    def _expand_delays(self, roots: Sequence[Expression]) -> list[Expression]:
        """Shift each delayed signal that reads only inputs and time. Give any other a history."""
        model = self.model

        def expand(node: Expression, operands: list[Expression]) -> Value | None:
            if node.operation != "delay":
                return None
            (signal, lag), (order,) = operands, node.data
            parts = walk_graph([signal])
            kinds = {type(model.parameters[name]) for name in _find_names(lag)} - {float}
            if (
                _find_names(signal).intersection(model.states)
                or not self._shifts_inputs
                or any(part.operation in _MEMORIES for part in parts)
                or kinds - {Unknown}
                # A comparison has no derivative by the lag, whereas its history has.
                or (kinds and any(map(is_discontinuous, parts)))
            ):
                history = [Expression("history", operands, (order, i)) for i in range(order)]
                return expressions.sum_terms([1] * order, history)

            def shift(part: Expression, _: list[Expression]) -> Value | None:
                if part.operation == "delayed_input":
                    return Expression("delayed_input", [part.operands[0] + lag], part.data)
                if part.operation == "name" and part.data[0] in model.inputs:
                    return Expression("delayed_input", [lag], part.data)
                return part - lag if part.operation == "name" and part.data == ("t",) else None

            return rewrite_graph([signal], shift)[0]

        return rewrite_graph(roots, expand)

    def _build_initial_state(self) -> list[Expression]:
        """Return the initial state. Before it, inputs are constant and states follow formulas."""
        model, width = self.model, len(self.estimated_indices)
        inputs = {name: _make_argument(1 + i) for i, name in enumerate(model.inputs)}
        initial_time = _make_argument(1 + len(inputs))
        estimates, table = {}, (self.shared_count, self.record_count * width)
        for k, index in enumerate(self.estimated_indices):
            if self.is_shifted:
                shift = _make_argument(2 + len(inputs) + k)
                estimates[index] = Expression("parameter", data=[self.shared_count + k]) + shift
            else:
                estimates[index] = Expression("lookup", [_make_argument(0) * width + k], table)

        def evaluate_history(lag: Value) -> dict[str, Value]:
            values: dict[str, Value] = {**inputs, "t": initial_time - lag}
            for i, (name, start) in enumerate(model.states.items()):
                if isinstance(start, Formula):
                    (history,) = self._lower(start.to_expressions(), values, [])
                    values[name] = history + estimates.get(i, 0)
                else:
                    values[name] = estimates.get(i, _get_value(start))
            return values

        initial = evaluate_history(0)
        state = [initial[name] for name in model.states]
        for (signal, window, order), offset in self.memories.items():

            def evaluate_signal(lag: Value, signal: Expression = signal) -> Expression:
                return self._lower([signal], evaluate_history(lag), state)[0]

            history = project_legendre(evaluate_signal, self._lower([window], {}, [])[0], order)
            state.extend(c + estimates.get(offset + i, 0) for i, c in enumerate(history))
        return [to_expression(x) for x in state]

    def _lower(
        self, roots: Sequence[Expression], names: Mapping[Any, Value], state: Sequence[Value]
    ) -> list[Expression]:
        """Substitute values for names, states for memories, and operations for learned terms."""

        def lower_node(node: Expression, operands: list[Expression]) -> Value | None:
            if node.operation == "delayed_input":  # Before the start it equals the input.
                return names[node if node in names else node.data[0]]
            if node.operation in _MEMORIES:
                return state[self.memories[_get_memory_key(node)] + node.data[1]]
            if node.operation not in ("name", "call"):
                return None
            if (name := node.data[0]) in names:
                return names[name]
            if isinstance(value := self.model.parameters[name], float):
                return value
            offset = self.parameter_slices[name].start
            if isinstance(value, Network):
                network = Expression("network", operands, (offset, value.outputs, *value.layers))
                return Expression("item", [network], node.data[1:])
            if isinstance(value, Spline):
                count = value.pieces
                return value.build_expression(
                    operands[0], lambda i, k: Expression("lookup", [i], (offset + k, count))
                )
            return Expression("parameter", data=[offset])

        return rewrite_graph(roots, lower_node)


def _find_names(node: Expression) -> set[str]:
    return {n.data[0] for n in walk_graph([node]) if n.operation in ("name", "call")}


def _get_value(value: float | Unknown) -> float:
    return value.value if isinstance(value, Unknown) else value


def _get_memory_key(node: Expression) -> tuple[Expression, Expression, int]:
    return node.operands[0], node.operands[1], node.data[0]


def _make_argument(index: int) -> Expression:
    return Expression("argument", data=[index])


def _compile_program(results: list[Expression], argument_count: int) -> ProgramMessage:
    """Compile `results` to a register program. Registers begin with the arguments."""
    register = {TIME: argument_count - 1, SWITCH_TIME: argument_count - 2}
    operations, ends, next_register = [], [(0, 0)], argument_count
    operands: list[int] = []
    numbers: list[float] = []
    for node in walk_graph(results):
        if node in register:
            continue
        if node.operation in ("argument", "item"):
            register[node] = node.data[0] + sum(register[operand] for operand in node.operands)
            continue
        register[node] = next_register
        next_register += node.data[1] if node.operation in ("network", "transport") else 1
        operations.append(node.operation)
        operands += [register[operand] for operand in node.operands]
        numbers += node.data
        ends.append((len(operands), len(numbers)))
    return {
        "operations": " ".join(operations),
        "operands": np.array(operands, dtype=np.int64),
        "numbers": np.array(numbers, dtype=np.float64),
        "offsets": np.array(ends, dtype=np.int64),
        "results": np.array([register[result] for result in results], dtype=np.int64),
    }
