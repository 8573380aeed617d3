"""User-defined differential equations, with unknown parts to be fitted."""

import functools
import inspect
import keyword
from annotationlib import Format
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyccnn._validation import check_choice, suggest_choice
from pyccnn.data.names import make_default_names
from pyccnn.errors import Error, SettingError
from pyccnn.symbolic.expressions import Expression, to_expression, walk_graph
from pyccnn.symbolic.formula import PAST_OPERATIONS, Formula
from pyccnn.symbolic.terms import Network, Spline, Term, Unknown, check_number
from pyccnn.systems.model import Model

type Function = Callable[..., Any] | Formula
type Names = tuple[str, ...]


@dataclass(frozen=True, init=False, repr=False)
class Equations(Model):
    """Differential equations, in the user's own units.

        Equations(
            lambda x, v, force, k: {"x": v, "v": force - k * x - 0.1 * v},
            states={"x": 1.0, "v": 0.0},
            inputs=["force"],
            parameters={"k": Unknown(2.0, lower=0)},
            outputs=["x"],
        )

    Each function names its dependencies as its arguments: states, inputs, parameters and `t`. It
    is called once, on symbols, and may use arithmetic, NumPy's elementwise functions, `delay`
    and `convolve`. The model keeps the resulting formulas, and not the functions.

    Args:
        slopes: Returns each state's derivative, in a dict or in the order of `states`.
        states: Each state's initial value: a number, an `Unknown`, or a function of `t` and the
            parameters, which is also its history. A list of names sets them to zero.
        inputs: Names for the columns of a series' `u`.
        parameters: Each a number, which is known, or an `Unknown`, `Network` or `Spline`.
        outputs: The measurements: names of states, or a function that returns a value, a list
            or a dict. By default all the states.
        cost, final_cost: `pyccnn.fit` minimises the mean of `cost` over a series' times, plus
            `final_cost` at the last of them.

    Raises:
        SettingError: A name is unknown or repeated, or a function cannot be traced.
    """

    slopes: Formula
    states: dict[str, float | Unknown | Formula]
    inputs: Names
    parameters: dict[str, float | Unknown | Term]
    outputs: Formula
    cost: Formula | None
    final_cost: Formula | None

    def __init__(
        self,
        slopes: Function,
        states: Mapping[str, float | Unknown | Function] | Sequence[str],
        inputs: Sequence[str] = (),
        parameters: Mapping[str, float | Unknown | Term] | None = None,
        outputs: Function | Sequence[str] | None = None,
        cost: Function | None = None,
        final_cost: Function | None = None,
    ) -> None:
        if not isinstance(parameters, Mapping | None):
            raise SettingError(f"parameters must be a dict, not {parameters!r}.")
        attributes, parameters = vars(self), parameters or {}
        names = _validate_names("states", states)
        attributes["inputs"] = _validate_names("inputs", inputs)
        counts = Counter(["t", *names, *self.inputs, *_validate_names("parameters", parameters)])
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise SettingError(f"The name {repeated[0]} is used twice (t is the time). Rename one.")
        if not names:
            raise SettingError("states is empty. Equations need at least one state.")
        attributes["parameters"] = dict(parameters)
        for name, number in parameters.items():
            if not isinstance(number, Unknown | Network | Spline):
                label = f"The parameter {name}, unless Unknown or a learned term,"
                self.parameters[name] = check_number(label, number)
        attributes["states"] = dict.fromkeys(names, 0.0)
        for name, value in states.items() if isinstance(states, Mapping) else ():
            if callable(value) or isinstance(value, Formula):
                self.states[name] = self._trace(f"the initial {name}", value, (name,), True)
            elif isinstance(value, Unknown):
                self.states[name] = value
            else:
                self.states[name] = check_number(f"The initial {name}", value)
        attributes["slopes"] = self._trace("the slopes", slopes, names)
        if not (callable(outputs) or isinstance(outputs, Formula)):
            output_names = names if outputs is None else _validate_names("outputs", outputs)
            for name in output_names:
                check_choice("state among the outputs", name, names)
            outputs = Formula.from_expressions(make_symbols(output_names))
        attributes["outputs"] = self._trace("the outputs", outputs, None)
        for name, function in (("cost", cost), ("final_cost", final_cost)):
            attributes[name] = None if function is None else self._trace(name, function, (name,))
        self._check_terms()

    def with_values(self, **values: Any) -> Self:
        """Return a copy with other values for the named parameters or initial states."""
        for name in values:
            check_choice("state or parameter", name, [*self.states, *self.parameters])
        states = {name: values.get(name, value) for name, value in self.states.items()}
        parameters = {name: values.get(name, value) for name, value in self.parameters.items()}
        return replace(self, states=states, parameters=parameters)

    @property
    def costs(self) -> list[Formula]:
        return [formula for formula in (self.cost, self.final_cost) if formula is not None]

    @property
    def has_network(self) -> bool:
        return any(isinstance(value, Network) for value in self.parameters.values())

    @property
    def unknown_states(self) -> list[str]:
        return [name for name, value in self.states.items() if isinstance(value, Unknown)]

    def list_nodes(self) -> list[Expression]:
        initial_states = [value for value in self.states.values() if isinstance(value, Formula)]
        formulas = [self.slopes, self.outputs, *self.costs, *initial_states]
        return walk_graph(root for formula in formulas for root in formula.to_expressions())

    def find_proportional_states(self) -> list[int]:
        """Return the indices of the states whose slope is the state times a varying rate.

        Such a state, like a population, can regrow from any small value.
        """
        indices, varying = [], {"t", *self.states, *self.inputs}
        slopes = zip(self.states, self.slopes.to_expressions(), strict=True)
        for index, (name, slope) in enumerate(slopes):
            nodes, multiples = walk_graph([slope]), {Expression("name", data=[name])}
            for node in nodes:
                flags = [operand in multiples for operand in node.operands]
                if (
                    (node.operation in ("add", "subtract", "sum") and all(flags))
                    or (node.operation == "multiply" and any(flags))
                    or (node.operation == "divide" and flags[0])
                ):
                    multiples.add(node)
            dependencies = {node.data[0] for node in nodes if node.operation == "name"}
            if slope in multiples and (dependencies & varying) - {name}:
                indices.append(index)
        return indices

    def count_term_inputs(self) -> dict[str, int]:
        return {n.data[0]: len(n.operands) for n in self.list_nodes() if n.operation == "call"}

    def __repr__(self) -> str:
        parts = {"states": self.states, "inputs": self.inputs, "parameters": self.parameters}
        listed = (f"{kind}: {', '.join(names)}" for kind, names in parts.items() if names)
        return f"Equations({'; '.join(listed)})"

    def _trace(
        self, label: str, function: Function, names: Names | None, is_initial: bool = False
    ) -> Formula:
        """Trace a function that returns `names`. If `is_initial`, it may read no state or input."""
        variables = [] if is_initial else [*self.states, *self.inputs]
        symbols = make_symbols(["t", *variables, *self.parameters])
        for name, term in self.parameters.items():
            if isinstance(term, Term):
                symbols[name] = functools.partial(term.build_call, name)
        if not isinstance(function, Formula):
            results = _name_results(label, _call_by_name(label, function, symbols), names)
            function = Formula.from_expressions(results)
        if names not in (None, function.names):
            raise SettingError(f"The formula for {label} returns {function.names}, not {names}.")
        for operation, _, data in function.steps:
            if operation in ("name", "call"):
                check_choice(f"name in {label},", data[0], symbols)
                if callable(symbols[data[0]]) != (operation == "call"):
                    raise SettingError(f"{data[0]} cannot change between a number and a function.")
            if operation in PAST_OPERATIONS and is_initial:
                raise SettingError(f"{label} cannot use delay or convolve. Use a function of t.")
        return function

    def _check_terms(self) -> None:
        input_counts, nodes = self.count_term_inputs(), self.list_nodes()
        varying = {"t", *self.states, *self.inputs}
        for window in {node.operands[1] for node in nodes if node.operation in PAST_OPERATIONS}:
            if any(n.operation == "name" and n.data[0] in varying for n in walk_graph([window])):
                raise SettingError(
                    "window may depend on the parameters alone. For a varying lag, also pass its "
                    "maximum: delay(x, lag, window=...)."
                )
        for node in nodes:
            if node.operation == "call":
                (name, output), count = node.data, len(node.operands)
                term = self.parameters[name]
                assert isinstance(term, Term)
                if count != input_counts[name] or (isinstance(term, Spline) and count != 1):
                    raise SettingError(f"Every call of {name} needs the same number of arguments.")
                if not 0 <= output < getattr(term, "outputs", 1):
                    raise SettingError(f"The equations read output {output} of {name} = {term}.")
                expected = term.count_weights(count)
                if term.weights is not None and len(term.weights) != expected:
                    raise SettingError(f"{name} needs {expected} weights, not {len(term.weights)}.")
        used = {node.data[0] for node in nodes if node.operation in ("name", "call")}
        for name, value in self.parameters.items():
            if name not in used and not isinstance(value, float):
                raise SettingError(f"The unknown {name} appears in no equation. Use or remove it.")


def _validate_names(label: str, names: Any) -> Names:
    listed = (names,) if isinstance(names, str) or not np.iterable(names) else tuple(names)
    for name in listed:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise SettingError(f"{label} needs names that could be Python variables, not {name!r}.")
    return listed


def make_symbols(names: Iterable[str]) -> dict[str, Any]:
    return {name: Expression("name", data=[name]) for name in names}


def _call_by_name(label: str, function: Any, symbols: dict[str, Any]) -> Any:
    try:
        signature = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    except TypeError, ValueError:
        signature = None
    if signature is None or any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in signature):
        raise SettingError(
            f"For {label}, give a function whose arguments are named, like lambda t: np.cos(t), "
            f"not {function!r}."
        )
    arguments: dict[str, Any] = {}
    for argument in signature:
        if argument.kind == argument.VAR_KEYWORD:
            arguments |= symbols
        elif argument.name in symbols:
            arguments[argument.name] = symbols[argument.name]
        elif argument.default is argument.empty:
            raise SettingError(
                f"The function for {label} takes {argument.name!r}, which is not one of its "
                f"symbols. {suggest_choice(argument.name, symbols)}"
            )
    try:
        return function(**arguments)
    except Error:
        raise
    except (AttributeError, LookupError, NameError, TypeError, ValueError) as error:
        raise SettingError(
            f"The function for {label} failed: {error}. Its arguments are symbols, each for a "
            "single number, and it must list every symbol that it uses."
        ) from error


def _name_results(label: str, value: Any, names: Names | None) -> dict[str, Expression]:
    if not isinstance(value, Mapping):
        is_array = isinstance(value, np.ndarray) and value.ndim
        values = list(value) if is_array or isinstance(value, list | tuple) else [value]
        if names is not None and len(values) != len(names):
            raise SettingError(
                f"The function for {label} returned {len(values)} value(s). It needs one for "
                f"each of {', '.join(names)}."
            )
        value = dict(zip(names or make_default_names("y", len(values)), values, strict=True))
    results = {}
    for name in value if names else ():
        check_choice(f"name returned for {label},", name, names or ())
    for name in names or value:
        if name not in value:
            raise SettingError(f"The function for {label} returned nothing for {name}.")
        try:
            results[str(name)] = to_expression(value[name])
        except SettingError as error:
            raise SettingError(f"In {label}, for {name}: {error}") from None
    return results
