"""Read channel names from pandas objects and mappings, and match them to a model's."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pyccnn.errors import DataError


class DefaultNames(tuple[str, ...]):
    """Generated names of unnamed channels, which are matched by position."""


class InferredNames(tuple[str, ...]):
    """Names that were read from the labels of a pandas object."""


def make_default_names(prefix: str, count: int) -> DefaultNames:
    return DefaultNames([prefix] if count == 1 else [f"{prefix}{c}" for c in range(count)])


def read_names(values: Any, *, is_sample: bool = False) -> tuple[str, ...] | None:
    """Return the channel names of a mapping or pandas object. Integer labels are not names.

    With `is_sample`, a pandas Series is one row, so its index has the names.
    """
    if isinstance(values, Mapping):
        return tuple(map(str, values))
    if "pandas" not in sys.modules:
        return None
    labels = []
    if isinstance(values, sys.modules["pandas"].DataFrame):
        labels = list(values.columns)
    elif isinstance(values, sys.modules["pandas"].Series):
        labels = list(values.index) if is_sample else [values.name]
    return InferredNames(labels) if labels and all(isinstance(n, str) for n in labels) else None


def find_permutation(expected: Sequence[str], given: Sequence[str]) -> list[int] | None:
    """Return the index in `given` of each expected name, in any letter case, or else None."""
    for fold in str, str.lower:
        targets, sources = list(map(fold, expected)), list(map(fold, given))
        if targets == sources:
            return list(range(len(sources)))
        if sorted(targets) == sorted(set(sources)) and len(targets) == len(sources):
            return [sources.index(name) for name in targets]
    return None


def match_names(
    kind: str, expected: Sequence[str], given: Sequence[str], aliases: Sequence[str] = ()
) -> list[int]:
    """Return the index in `given` of each expected channel, or raise a DataError.

    Channels match by position if either side is unnamed, as does the only channel of a pandas
    object. `aliases` are other names of the expected channels.
    """
    if len(given) != len(expected):
        raise DataError(
            f"Expected {len(expected)} {kind}(s) {list(expected)}, but got {len(given)}: "
            f"{list(given)}. Pass exactly the model's {kind}s."
        )
    identity, references = list(range(len(given))), [expected, aliases or expected]
    if isinstance(given, DefaultNames):
        return identity
    for names in references:
        if (order := find_permutation(names, given)) is not None:
            return order
    default = make_default_names("u" if kind == "input" else "y", len(given))
    known = {name.lower() for names in references if tuple(names) != default for name in names}
    is_unrelated = known.isdisjoint(name.lower() for name in given)
    is_single = isinstance(given, InferredNames) and len(given) == 1
    is_generic = any(all(re.fullmatch(r"[uyUY]\d*", n) for n in s) for s in (given, *references))
    if tuple(given) == default or (is_unrelated and (is_single or is_generic)):
        return identity
    raise DataError(
        f"The {kind}s are named {list(given)}, but must be {list(expected)}, in any order. Rename "
        "them, or pass a plain array to match them by position."
    )


def order_sample(
    kind: str, values: Any, expected: Sequence[str], aliases: Sequence[str] = ()
) -> Any:
    """Return the values of one sample in the order of `expected`, if they have names."""
    if (given := read_names(values, is_sample=True)) is None:
        return values
    labels = list(values.keys())
    return [values[labels[index]] for index in match_names(kind, expected, given, aliases)]
