"""Diagnose data that is valid but probably wrong: sentinels, input ranges and time units."""

import re
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from pyccnn import thresholds
from pyccnn._logging import warn_caller
from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series
from pyccnn.errors import DataError

# A fixed-step solve is rejected if it spans more training intervals than both of these limits.
MAX_INTERVAL_COUNT = 2e7
MAX_INTERVALS_PER_SAMPLE = 1e4

_METRIC_RATIOS = np.array([1e3, 1e6, 1e9])
_UNIT_RATIOS = np.append(_METRIC_RATIOS, [24, 60, 1440, 3600, 6e4, 86400, 3.6e6])
_SENTINEL = re.compile(
    r"-99(\.9+)?|-?(9{3,}(\.9+|\.25)?|([1-8])\4{3,}|3276[78]|214748364[78])|65535"
)


def check_training_records(records: Sequence[Series]) -> None:
    """Warn of sentinels in records whose channels are in the same order."""
    outputs, inputs = max(r.output_names for r in records), records[0].input_names
    for channel, values in enumerate(_collect_channels(records, len(outputs))):
        label = _format_label(outputs, inputs, channel)
        warn_caller(describe_sentinel(label, np.concatenate(values)))


def check_records(
    layout: Layout, records: Sequence[Series], futures: Sequence[Series] = ()
) -> None:
    """Warn of sentinels, inputs out of range and another time unit, once for each cause.

    `futures` has, for each record, the times and inputs of its forecast.
    """
    for channel, values in enumerate(_collect_channels([*records, *futures], layout.output_count)):
        warn_caller(describe_values(layout, channel, values))
    check_time_units(layout, records, futures)


def check_time_units(
    layout: Layout, records: Sequence[Series], futures: Sequence[Series] = ()
) -> None:
    messages = [describe_time_unit(layout, record) for record in records]
    for past, future in zip(records, futures, strict=False):
        messages.append(describe_forecast_times(layout, past.t[-1], future.t))
    warn_caller(next(filter(None, messages), None))


def check_duration(layout: Layout, start: float, end: float, sample_count: int) -> None:
    """Raise a DataError if fixed steps from `start` to `end` would take very long."""
    count = (end - start) / layout.interval
    if count > max(MAX_INTERVAL_COUNT, MAX_INTERVALS_PER_SAMPLE * sample_count):
        raise DataError(
            f"{sample_count} sample(s) from t={start:.10g} to t={end:.10g} span {count:.3g} times "
            f"the training sample interval ({layout.interval:.6g}). Use the time unit and origin "
            "of the training data; dates count as seconds since 1970. If the times are right, "
            "pass a Solver with dt or tolerances."
        )


def describe_sentinel(label: str, values: Array, reference: Sequence[float] = ()) -> str | None:
    """Describe an extreme of `values` that is a missing-value code far from all other values."""
    if len(values) == 0:
        return None
    extremes = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    codes = [x for x in extremes if abs(x) >= 1e30 or _SENTINEL.fullmatch(f"{x:.10g}")]
    # Single precision rounds a code such as -999.9.
    codes += [x for x in extremes if x % 1 and _SENTINEL.fullmatch(f"{x:.6g}")]
    if not codes:
        return None
    others = np.append(values[~np.isin(values, codes) & ~np.isnan(values)], reference)
    for code in codes if len(others) else ():
        distance, width = np.abs(others - code).min(), np.ptp(others)
        is_on_off = width == 0 and 0 < code < 1e30
        if distance > max(thresholds.SENTINEL_MARGIN * width, abs(code) / 2) and not is_on_off:
            remedy = "Replace it with NaN" if label.startswith("Output") else "Drop those samples"
            return (
                f"{label} is {code:.10g} in {np.count_nonzero(values == code)} sample(s), and "
                f"otherwise between {others.min():.6g} and {others.max():.6g}. That looks like a "
                f"sentinel for a missing value. {remedy}, or pass missing_values= to read_csv."
            )
    return None


def describe_values(layout: Layout, channel: int, values: list[Array]) -> str | None:
    """Describe a sentinel or an input out of range. `values` has an array for each record."""
    pooled, index = np.concatenate(values), channel - layout.output_count
    offset, scale = layout.offsets[channel], layout.scales[channel]
    label = _format_label(layout.output_names, layout.input_names, channel)
    lower, upper = layout.get_input_range(index) if index >= 0 else (-np.inf, np.inf)
    if np.isfinite(upper) and lower <= pooled.min() and pooled.max() <= upper:
        return None
    message = describe_sentinel(label, pooled, [offset - scale, offset + scale])
    if message or np.isinf(upper):
        return message
    width = upper - lower or abs(upper) or 1.0
    if max(lower - pooled.min(), pooled.max() - upper) <= thresholds.RANGE_MARGIN * width:
        return None
    for u in values:
        excess = np.maximum(lower - u, u - upper) / width
        is_outside = excess > thresholds.RANGE_MARGIN
        if not is_outside.any():
            continue
        # The baseline between pulses does not count, unless the training range is an estimate.
        count = np.count_nonzero(u != np.median(u)) if layout.input_ranges else len(u)
        min_outside_count = max(thresholds.MIN_OUTSIDE_FRACTION * count, min(count, 4))
        if is_outside.sum() >= min_outside_count or excess.max() > thresholds.MAX_RANGE_MARGIN:
            return (
                f"{label} reaches {u[excess.argmax()]:.6g}, far outside its "
                f"{'' if layout.input_ranges else 'estimated '}training range, {lower:.6g} to "
                f"{upper:.6g}, so the model extrapolates. Check the input's unit, or train on "
                "data that covers this range."
            )
    return None


def describe_time_unit(layout: Layout, series: Series) -> str | None:
    """Describe times that are probably in another unit than those of training."""
    t, count = series.t, len(series.t)
    if count < 8 or is_usual_interval(layout, (t[-1] - t[0]) / (count - 1)):
        return None
    interval = float(np.median(np.diff(t)))
    ratio = interval / layout.interval
    if is_usual_interval(layout, interval):
        return None
    if ratio < 1:
        is_wrong = count >= 20 and _is_unit_ratio(1 / ratio) and _is_too_fast(layout, series)
    elif series.y is not None and np.count_nonzero(~np.isnan(series.y)) >= 8:
        is_unit_ratio = _is_unit_ratio(ratio) or _is_unit_ratio(2 * ratio)
        is_wrong = ratio >= thresholds.SPARSE_OUTPUT_RATIO or is_unit_ratio
    else:  # Without measurements, the times may only be sparse.
        is_wrong = count >= 20 and (ratio >= thresholds.SPARSE_TIME_RATIO or _is_unit_ratio(ratio))
    return _describe_interval(layout, interval) if is_wrong else None


def describe_forecast_times(layout: Layout, start: float, t: Array) -> str | None:
    """Describe forecast times `t` in another unit than that of the past, which ends at `start`.

    Sparse times are ordinary, but another unit also moves the first of them far from `start`.
    """
    max_interval = thresholds.MAX_INTERVAL_RATIO * layout.interval
    if len(t) < 3 or (t[-1] - t[0]) / (len(t) - 1) < max_interval:
        return None
    interval = float(np.median(np.diff(t)))
    ratio = interval / layout.interval
    if t[0] - start > 10 * interval:
        is_wrong = ratio >= thresholds.SPARSE_TIME_RATIO or _is_unit_ratio(ratio)
    else:
        is_wrong = len(t) >= 20 and _is_unit_ratio(ratio, _METRIC_RATIOS)
    return _describe_interval(layout, interval) if is_wrong else None


def is_usual_interval(layout: Layout, interval: float) -> bool:
    max_ratio = thresholds.MAX_INTERVAL_RATIO
    return 1 / max_ratio < interval / layout.interval < max_ratio


class StreamChecker:
    """Diagnoses the rows `[t, y, u]` of a stream in constant memory, once for each cause."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._reported = layout, set[int | None]()
        self._recent_rows: deque[list[float]] = deque(maxlen=100)
        self._unusual_interval_count = 0  # of consecutive pushes
        self._bounds = [(-99.0, 999.0)] * layout.output_count  # no sentinel lies within
        for c in range(layout.input_count):
            lower, upper = layout.get_input_range(c)
            self._bounds.append((lower, upper) if np.isfinite(upper) else (-99.0, 999.0))

    def check_rows(self, rows: Array, previous_time: float, *, keep: bool) -> None:
        """Diagnose `rows`. A few rows are checked together with those pushed before them."""
        layout, recent, latest = self._layout, self._recent_rows, rows[-100:].tolist()
        for channel, (lower, upper) in enumerate(self._bounds):
            c = 1 + channel
            if len(rows) > 100 or any(row[c] <= lower or row[c] >= upper for row in latest):
                values = np.append([row[c] for row in recent], rows[:, c])
                self._warn_once(channel, describe_values(layout, channel, [values]))
        if not keep:
            self._warn_once(None, describe_forecast_times(layout, previous_time, rows[:, 0]))
            return
        before = latest[-2][0] if len(rows) > 1 else previous_time
        is_usual = is_usual_interval(layout, latest[-1][0] - before)
        count = 0 if is_usual else self._unusual_interval_count + len(rows)
        if count // 20 > self._unusual_interval_count // 20 or (count and len(rows) >= 8):
            window = rows if len(rows) >= 20 else np.array([*recent, *latest][-count:])
            series = Series(window[:, 0], window[:, 1 : 1 + layout.output_count])
            self._warn_once(None, describe_time_unit(layout, series))
        self._unusual_interval_count = count
        recent.extend(latest)

    def _warn_once(self, cause: int | None, message: str | None) -> None:
        if message and cause not in self._reported:
            warn_caller(message)
            self._reported.add(cause)


def _is_unit_ratio(ratio: float, unit_ratios: Array = _UNIT_RATIOS) -> bool:
    return bool((np.abs(ratio / unit_ratios - 1) < thresholds.UNIT_RATIO_TOLERANCE).any())


def _is_too_fast(layout: Layout, series: Series) -> bool:
    """Return True if `series` fits into one training interval, or varies widely within each."""
    length = int(layout.interval * (len(series) - 1) / (series.t[-1] - series.t[0]))
    if length >= len(series):
        return True
    signals = [channel.get_samples(series.t) for channel in series.channels]
    scales = layout.scales[layout.output_count :]
    if series.y is not None:
        signals, scales = list(to_columns(series.y).T), layout.scales
    for values, scale in zip(signals, scales, strict=False):
        values = values[~np.isnan(values)]
        if len(values) > length > 1:
            windows = values[: len(values) // length * length].reshape(-1, length)
            variance = windows.var(axis=1).mean() - np.mean(np.diff(values) ** 2) / 2  # less noise
            if variance > (thresholds.MAX_SUBSAMPLE_STD * scale) ** 2:
                return True
    return False


def _describe_interval(layout: Layout, interval: float) -> str:
    return (
        f"The median sample interval is {interval:.6g}, but was {layout.interval:.6g} in training. "
        "Check that the times have the time unit of the training data; dates count as seconds."
    )


def _format_label(outputs: tuple[str, ...], inputs: tuple[str, ...], channel: int) -> str:
    return f"{'Output' if channel < len(outputs) else 'Input'} {(outputs + inputs)[channel]!r}"


def _collect_channels(records: Sequence[Series], output_count: int) -> Iterator[list[Array]]:
    """Yield the samples in each record of each output, and then of each input."""
    measured = [to_columns(record.y) for record in records if record.y is not None]
    for c in range(output_count):
        yield [y[:, c] for y in measured] or [np.zeros(0)]
    for c in range(records[0].input_count):
        yield [record.channels[c].get_samples(record.t) for record in records]
