"""A record: times, measured outputs and inputs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyccnn._validation import check_choice
from pyccnn.data import arrays, signals
from pyccnn.data.arrays import Array
from pyccnn.data.names import (
    DefaultNames,
    InferredNames,
    find_permutation,
    make_default_names,
    match_names,
    read_names,
)
from pyccnn.data.signals import HOLDS, Channel, ChannelSignal, FunctionSignal, Signal
from pyccnn.errors import DataError

type OneInput = ArrayLike | Signal | Callable[[float], ArrayLike]
type Input = OneInput | Sequence[OneInput] | Mapping[str, OneInput]
type Records = Series | Sequence[Series]


@dataclass(frozen=True)
class Source:
    """The table options of a record, which are reused for later tables."""

    time: str | None = None
    id: str | None = None
    wide: bool = False
    time_kind: str | None = None
    time_zone: str | None = None


class Series:
    """One record of a system.

    Args:
        t: Increasing times, shape (samples,). They need not be evenly spaced.
        y: Outputs, shape (samples,) or (samples, outputs). NaN means not observed.
        u: Inputs: samples at `t`, a `Signal`, a function of time, or a list or dict of those.
        hold: The interpolation of sampled inputs; see `Signal`.
        name: A label for summaries and plots.
        output_names, input_names: The names by which channels are matched to a model's. The
            defaults are the labels of `y` and `u`, if those are pandas objects or dicts.

    Raises:
        DataError: An array has the wrong shape or invalid values, or an input does not cover `t`.
    """

    # `Any` stands for None, and in `u` for signals, so that callers can index without narrowing.
    y: Array | Any
    u: Array | Any

    def __init__(
        self,
        t: ArrayLike,
        y: ArrayLike | Mapping[str, ArrayLike] | None = None,
        u: Input | None = None,
        hold: str | None = None,
        *,
        name: str | None = None,
        output_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
    ) -> None:
        if hold is not None:
            check_choice("hold", hold, HOLDS)
        self.t = arrays.to_times("t", t)
        y, y_labels = unpack_channels("y", y, len(self.t))
        u, u_labels = unpack_channels("u", u, len(self.t))
        self.y = None if y is None else arrays.to_samples("y", y, len(self.t), allow_nan=True)
        self.hold, self.name, self.source = hold, name, Source()
        self.u = _validate_inputs(u, len(self.t))
        self.channels: list[Channel] = []
        for part in self.u if isinstance(self.u, list) else [] if self.u is None else [self.u]:
            signal = part if isinstance(part, Signal) else Signal(self.t, part)
            if signal is not part:
                signal.t = self.t  # shared times are recognised by identity, without a comparison
            if not isinstance(signal, FunctionSignal | ChannelSignal) and not (signal.hold or hold):
                signals.check_no_outage(signal.t)
            self.channels += signal.build_channels(self.t)
        for channel in self.channels:
            if isinstance(channel, signals.SampledChannel):
                channel.hold = channel.hold or hold
        self.output_names = _resolve_names("y", output_names, y_labels, self.output_count)
        self.input_names = _resolve_names("u", input_names, u_labels, self.input_count)
        # Names that are a permutation of the labels select the columns; others rename them.
        if y_labels or u_labels:
            output_order = find_permutation(self.output_names, y_labels or ())
            self._permute_channels(output_order, find_permutation(self.input_names, u_labels or ()))

    @property
    def output_count(self) -> int:
        return 0 if self.y is None else arrays.to_columns(self.y).shape[1]

    @property
    def input_count(self) -> int:
        return len(self.channels)

    def __len__(self) -> int:
        return len(self.t)

    def __repr__(self) -> str:
        return (
            f"Series({len(self)} samples from {self.t[0]:g} to {self.t[-1]:g}, "
            f"outputs {list(self.output_names)}, inputs {list(self.input_names)})"
        )

    def split(self, at: float) -> tuple[Series, Series]:
        """Return the samples before the time `at`, and the rest. Neither may be empty."""
        row = int(np.searchsorted(self.t, arrays.to_seconds(at)))
        if not 0 < row < len(self):
            raise DataError(f"split() needs {self.t[0]} < at <= {self.t[-1]}, but at={at}.")
        return self._slice_rows(slice(row)), self._slice_rows(slice(row, None))

    def match_channels(
        self, outputs: tuple[str, ...], inputs: tuple[str, ...], aliases: Sequence[str] = ()
    ) -> Series:
        """Return the record with the channels `outputs` and `inputs`, under those names.

        `aliases` lists other names for the outputs and then the inputs. Outputs may be absent.
        """
        outputs, output_count = () if self.y is None else outputs, len(outputs)
        input_order = match_names("input", inputs, self.input_names, aliases[output_count:])
        output_order = match_names("output", outputs, self.output_names, aliases[: len(outputs)])
        matched = copy.copy(self)
        matched._permute_channels(output_order, input_order)
        matched.output_names, matched.input_names = outputs, inputs
        return matched

    def _permute_channels(self, y_order: list[int] | None, u_order: list[int] | None) -> None:
        if self.y is not None and y_order and y_order != sorted(y_order):
            self.y = self.y[:, y_order]
        if u_order and u_order != sorted(u_order):
            u, self.channels = self.u, [self.channels[c] for c in u_order]
            self.u = u[:, u_order] if isinstance(u, np.ndarray) else ChannelSignal(self.channels)

    def _slice_rows(self, rows: slice) -> Series:
        def slice_input(u: Any) -> Any:
            if isinstance(u, list):
                return list(map(slice_input, u))
            return u[rows] if isinstance(u, np.ndarray) else u

        y = None if self.y is None else self.y[rows]
        names: dict[str, Any] = {"output_names": self.output_names, "input_names": self.input_names}
        part = Series(self.t[rows], y, slice_input(self.u), self.hold, name=self.name, **names)
        part.source = self.source
        return part


def append_future(past: Series, future: Series) -> Series:
    """Append the times and inputs of `future`, which has the same inputs in the same order."""
    if future.t[0] <= past.t[-1]:
        raise DataError(
            f"The forecast times must come after the past, which ends at t={past.t[-1]}, but start "
            f"at t={future.t[0]}. Use the time unit and origin of the past."
        )
    extended = copy.copy(past)
    extended.t, extended.u = np.append(past.t, future.t), None
    if past.y is not None:
        extended.y = np.concatenate([past.y, np.full((len(future), *past.y.shape[1:]), np.nan)])
    pairs = zip(past.channels, future.channels, strict=True)
    extended.channels = [signals.splice_channels(old, past.t[-1], new) for old, new in pairs]
    return extended


def match_equations(series: Series, outputs: tuple[str, ...], inputs: tuple[str, ...]) -> Series:
    """Return `series` in the equations' channel order. Unrelated names match by position."""

    def order_names(kind: str, expected: Sequence[str], given: tuple[str, ...]) -> tuple[str, ...]:
        is_unrelated = set(map(str.lower, expected)).isdisjoint(map(str.lower, given))
        if is_unrelated or len(given) != len(expected):
            return given
        return tuple(given[index] for index in match_names(kind, expected, given))

    outputs = order_names("output", outputs, series.output_names)
    return series.match_channels(outputs, order_names("input", inputs, series.input_names))


def to_records(data: Series | Sequence[Series]) -> list[Series]:
    records: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not records:
        raise DataError("The list of series is empty. Pass at least one Series.")
    for record in records:
        if not isinstance(record, Series):
            raise DataError(
                f"Expected a Series or a list of them, not {type(record).__name__}. Wrap arrays as "
                "pyccnn.Series(t, y, u), and read a frame with pyccnn.from_frame."
            )
    return records


def _validate_inputs(u: Input | None, count: int) -> Array | Signal | list[Array | Signal] | None:
    def validate(part: OneInput) -> Array | Signal:
        if isinstance(part, Signal):
            return part
        if callable(part):
            return Signal.function(part)
        return arrays.to_samples("u", part, count)

    if isinstance(u, list | tuple) and any(isinstance(p, Signal) or callable(p) for p in u):
        return [validate(part) for part in u]
    return None if u is None else validate(u)  # type: ignore[arg-type]


def unpack_channels(label: str, values: Any, count: int) -> tuple[Any, tuple[str, ...] | None]:
    """Return `values`, with a mapping turned into channels, and their labels if they have any."""
    if values is None or isinstance(values, np.ndarray):
        return values, None
    if isinstance(values, Mapping):
        parts = [
            part
            if isinstance(part, Signal) or callable(part)
            else arrays.to_samples(f"{label}[{name!r}]", part, count, allow_nan=label == "y")
            for name, part in values.items()
        ]
        if len(parts) > 1 and all(isinstance(part, np.ndarray) for part in parts):
            return np.column_stack(parts), read_names(values)
        return parts[0] if len(parts) == 1 else parts or None, read_names(values)
    labels: list[str] = []
    for part in values if isinstance(values, list | tuple) else [values]:
        if not (names := part.names if isinstance(part, Signal) else read_names(part)):
            return values, None
        labels += names
    return values, InferredNames(labels) or None


def _resolve_names(
    parameter: str, names: Sequence[str] | None, labels: Sequence[str] | None, count: int
) -> tuple[str, ...]:
    if (names := labels if names is None else names) is None:
        return make_default_names(parameter, count)
    if not isinstance(names, DefaultNames | InferredNames):
        is_sequence = np.iterable(names) and not isinstance(names, str)
        names = tuple(map(str, names if is_sequence else [names]))
    if len(names) != count:
        raise DataError(f"{parameter} has {count} channel(s), but {len(names)} name(s): {names}.")
    return names
