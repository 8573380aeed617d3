"""Inputs: interpolated samples, functions of time, and their concatenations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pyccnn import thresholds
from pyccnn._validation import check_choice
from pyccnn.data import arrays, discontinuities, piecewise, tabulation
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.names import read_names
from pyccnn.data.piecewise import Piecewise
from pyccnn.errors import DataError

HOLDS = ("zero", "linear", "cubic", "causal", "next")


class Signal:
    """An input with its own sample times.

    Args:
        t: Increasing times, shape (samples,).
        values: Finite values, shape (samples,) or (samples, channels). Pandas labels name them.
        hold: The interpolation: "zero", "linear", "cubic" (a spline), "causal" (a causal cubic) or
            "next" (a sample applies to the interval before it). None is chosen in training.

    Raises:
        DataError: `t` or `values` is invalid.
    """

    names: tuple[str, ...] | None = None

    def __init__(self, t: ArrayLike, values: ArrayLike, hold: str | None = None) -> None:
        self.t = arrays.to_times("t", t)
        self.values = arrays.to_samples("u", values, len(self.t))
        if hold is not None:
            check_choice("hold", hold, HOLDS)
        self.hold, self.names = hold, read_names(values)

    @staticmethod
    def function(f: Callable[[float], ArrayLike], jumps: ArrayLike = ()) -> FunctionSignal:
        """Return the input `f(t)`, which is a number or one number for each channel.

        `jumps` lists the discontinuities of `f` or its derivative. Others are detected, but a pulse
        that is narrower than the record's sample interval can be missed.
        """
        return FunctionSignal(f, jumps)

    def __repr__(self) -> str:
        t, hold = self.t, self.hold
        return f"Signal({len(t)} samples from {t[0]:g} to {t[-1]:g}, {hold=})"

    def build_channels(self, t: Array) -> list[Channel]:
        channels = [SampledChannel(self.t, u, self.hold) for u in arrays.to_columns(self.values).T]
        channels[0].check_covers(t, self.hold or "zero")
        return list(channels)


class FunctionSignal(Signal):
    """See `Signal.function`."""

    def __init__(self, f: Callable[[float], ArrayLike], jumps: ArrayLike = ()) -> None:
        if not callable(f):
            raise DataError(f"Signal.function needs a function of time, not {type(f).__name__}.")
        self.f, self.hold = f, None
        self.jumps = np.unique(arrays.to_array("jumps", arrays.to_seconds(jumps)))

    def __repr__(self) -> str:
        return f"Signal.function({self.f!r})"

    def build_channels(self, t: Array) -> list[Channel]:
        cache, count = _TabulationCache(self), tabulation.evaluate_function(self.f, t[:1]).shape[1]
        return [FunctionChannel(cache, c) for c in range(count)]


class ChannelSignal(Signal):
    """The channels of other signals, in a new order."""

    def __init__(self, channels: list[Channel]) -> None:
        self._channels, self.hold = channels, None

    def __repr__(self) -> str:
        return f"Signal({len(self._channels)} channels)"

    def build_channels(self, t: Array) -> list[Channel]:
        return self._channels


class Channel:
    """One channel of an input."""

    has_function = False

    def to_piecewise(self, t: Array, hold: str | None) -> Piecewise:
        """Return the channel over the times `t`. `hold` is the default for sampled inputs."""
        raise NotImplementedError

    def get_samples(self, t: Array) -> Array:
        """Return values that the channel takes over the times `t`, without interpolation."""
        raise NotImplementedError


@dataclass(eq=False)
class SampledChannel(Channel):
    t: Array
    values: Array
    hold: str | None

    def to_piecewise(self, t: Array, hold: str | None) -> Piecewise:
        hold = self.hold or hold or infer_hold([self])
        times = self.t
        values = covered = self.values
        if t is not self.t:
            self.check_covers(t, hold)
            # A sample's influence on a spline falls below rounding within 32 samples.
            first, last = np.searchsorted(self.t, t[[0, -1]])
            window = slice(max(first - 32, 0), last + 33)
            covered = values[max(first - 1, 0) : last + 1]
            times, values = times[window], values[window]
        # A default "cubic" hold was chosen on other samples, which may have been smoother.
        is_implicit = hold == "cubic" and self.hold is None
        if is_implicit and discontinuities.is_staircase(covered):
            hold = "zero"
        return piecewise.interpolate_samples(times, values, hold, detect_breaks=is_implicit)

    def get_samples(self, t: Array) -> Array:
        if t is self.t:
            return self.values
        first, last = np.searchsorted(self.t, t[[0, -1]], side="right")
        return self.values[max(first - 1, 0) : max(last, 1)]

    def check_covers(self, t: Array, hold: str) -> None:
        """Require samples over `t`. "zero" covers one more interval, and "next" an earlier one."""
        tolerance = arrays.get_resolution(t)
        lead = self.t[1] - self.t[0] + tolerance if hold == "next" and len(self.t) > 1 else 0
        if self.t[0] - lead > t[0] + tolerance:
            raise DataError(
                f"An input starts at t={self.t[0]}, after the record's start at t={t[0]}. Add an "
                "earlier sample, or start the record later."
            )
        overhang = self.t[-1] - self.t[-2] if hold == "zero" and len(self.t) > 1 else 0
        if self.t[-1] + overhang < t[-1] - 2 * tolerance:
            raise DataError(
                f"An input ends at t={self.t[-1]}, before the record's end at t={t[-1]}. Add a "
                "later sample, or end the record earlier."
            )


class _TabulationCache:
    """Caches the tabulation of a function for all of its channels."""

    def __init__(self, signal: FunctionSignal) -> None:
        self.f, self.jumps = signal.f, signal.jumps
        self.cached: tuple[Array, Piecewise] | None = None

    def tabulate(self, t: Array) -> Piecewise:
        cached = self.cached
        if cached is None or not np.array_equal(cached[0], t):
            cached = self.cached = t, tabulation.tabulate_function(self.f, self.jumps, t)
        return cached[1]


@dataclass(eq=False)
class FunctionChannel(Channel):
    cache: _TabulationCache
    column: int
    has_function = True

    def to_piecewise(self, t: Array, hold: str | None) -> Piecewise:
        pieces = self.cache.tabulate(t)
        return Piecewise(pieces.knots, pieces.coefficients[:, self.column, None])

    def get_samples(self, t: Array) -> Array:
        return tabulation.evaluate_function(self.cache.f, t[:: 1 + len(t) // 64])[:, self.column]


class SplicedChannel(Channel):
    """`before` up to and including the time `at`, and `after` from then on."""

    def __init__(self, before: Channel, at: float, after: Channel) -> None:
        self.before, self.at, self.after = before, at, after
        self.has_function = before.has_function or after.has_function

    def to_piecewise(self, t: Array, hold: str | None) -> Piecewise:
        if t[-1] <= self.at or t[0] >= self.at:
            return (self.before if t[-1] <= self.at else self.after).to_piecewise(t, hold)
        early, late = np.append(t[t < self.at], self.at), np.append(self.at, t[t > self.at])
        before, after = self.before.to_piecewise(early, hold), self.after.to_piecewise(late, hold)
        early = piecewise.merge_knots(early, before.knots)
        late = piecewise.merge_knots(late, after.knots)
        past, future = before.resample(early), after.resample(late)
        if math.isclose(past[-1, 0, 0], future[0, 0, 0]):
            early, past = early[:-1], past[:-1]
        else:  # The past's last sample keeps its own value.
            late = np.append(self.at + piecewise.compute_switch_delays(late)[0], late[1:])
            future = after.resample(late)
        return Piecewise(np.append(early, late), piecewise.concatenate_pieces([past, future]))


def splice_channels(before: Channel, at: float, after: Channel) -> Channel:
    """Continue `before` from the time `at` by `after`. The hold interpolates between samples."""
    if isinstance(after, SampledChannel) and after.t[0] > at + arrays.get_resolution(after.t):
        if isinstance(before, SampledChannel):
            early = before.t < after.t[0]
            t, values = before.t[early], before.values[early]
            hold = after.hold or before.hold
        else:
            t = np.array([at])
            values, hold = before.to_piecewise(t, None).resample(t)[:, 0, 0], after.hold
        if hold is None:
            # The future's samples may be sparse, so only the gap before them is checked.
            check_no_outage(np.append(t[-100:], after.t[0] if len(t) > 1 else after.t))
        after = SampledChannel(np.append(t, after.t), np.append(values, after.values), hold)
    return SplicedChannel(before, at, after)


def find_outages(t: Array, max_gap: float | None = None) -> Indices:
    """Return the indices of the intervals of `t` that exceed `max_gap`."""
    lengths, ratio = np.diff(t), thresholds.OUTAGE_INTERVAL_RATIO
    if max_gap is None and (len(lengths) < 4 or lengths.max() <= ratio * lengths.min()):
        return np.zeros(0, dtype=np.int64)
    return np.flatnonzero(lengths > (max_gap or ratio * np.quantile(lengths, 0.9, method="lower")))


def check_no_outage(t: Array) -> None:
    if len(gaps := find_outages(t)):
        raise DataError(
            f"An input has no samples from t={t[gaps[0]]} to t={t[gaps[0] + 1]}, which is over "
            f"{thresholds.OUTAGE_INTERVAL_RATIO} typical sample intervals. Add samples, split the "
            "record, or set hold."
        )


def infer_hold(records: Sequence[SampledChannel]) -> str:
    """Return "zero" for a staircase or white noise, "cubic" for even times, else "linear"."""
    steps = [np.diff(record.values) for record in records]
    variation = sum(float(step @ step) for step in steps)
    step_variation = 0.0
    for step in steps:
        sizes = np.pad(np.abs(step), 1, constant_values=np.inf)
        neighbours = np.minimum(sizes[:-2], sizes[2:])
        isolated = step[neighbours < thresholds.STEP_NEIGHBOUR_RATIO * sizes[1:-1]]
        step_variation += float(isolated @ isolated)
    values = np.concatenate([record.values for record in records])
    noise_variation = thresholds.WHITE_NOISE_RATIO * len(values) * values.var()
    if step_variation >= variation / 2 or variation > noise_variation:
        return "zero"
    lengths = np.concatenate([np.diff(record.t) for record in records])
    is_even = lengths.max() <= thresholds.MAX_SPLINE_INTERVAL_RATIO * np.median(lengths)
    return "cubic" if is_even else "linear"
