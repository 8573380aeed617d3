"""The validated arguments of a prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyccnn.data import arrays
from pyccnn.data.arrays import Array
from pyccnn.data.series import Records, Series, to_records
from pyccnn.engines.solvers import SolverLike
from pyccnn.errors import DataError
from pyccnn.systems.base import State


@dataclass(frozen=True)
class SimulationRequest:
    records: list[Series]
    warmups: Sequence[int | None]
    initial: list[State] | None = None
    solver: SolverLike = None
    engine: str | None = None

    def resolve_warmups(self, get_default: Callable[[Series], int]) -> list[int]:
        """The default is zero after an initial state, and for a record without observations."""

        def resolve(record: Series, warmup: int | None) -> int:
            if warmup is not None:
                return warmup
            is_observed = record.y is not None and not np.isnan(record.y).all()
            return get_default(record) if is_observed and not self.initial else 0

        return list(map(resolve, self.records, self.warmups, strict=True))


def broadcast_times(series: Records, t: Any) -> list[Array]:
    """Return each record's times, from `t` that is shared or a list with an array for each."""
    records = to_records(series)
    if isinstance(series, Series) or not (isinstance(t, list | tuple) and t and np.iterable(t[0])):
        t = [t] * len(records)
    times: list[Any] = [x if np.iterable(x) else [x] for x in broadcast_to_records("t", t, records)]
    return [arrays.to_times("t", x) for x in times]


def broadcast_inputs(series: Records, u: Any) -> list[Any]:
    """Return each record's future inputs. For a list of series, `u` is a list or None."""
    inputs = [u] if isinstance(series, Series) else u
    return broadcast_to_records("u", inputs, to_records(series), type(None))


def broadcast_to_records(
    name: str, value: Any, records: list[Series], shared: type | None = None
) -> list[Any]:
    """Return one value for each record. A value of the type `shared` applies to all."""
    if shared is not None and isinstance(value, shared):
        return [value] * len(records)
    if not isinstance(value, list | tuple) or len(value) != len(records):
        hint = " Get one from fit.state(past) or fit.rest()." if shared is State else ""
        raise DataError(f"{name} needs one entry for each of the {len(records)} series.{hint}")
    return list(value)
