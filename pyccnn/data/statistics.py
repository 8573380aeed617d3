"""The statistics of a data set from which a model's defaults are chosen."""

from dataclasses import dataclass

import numpy as np

from pyccnn import thresholds
from pyccnn.data.grid import Grid
from pyccnn.errors import DataError


@dataclass(frozen=True)
class DataStatistics:
    """Times are in the grid's units.

    Attributes:
        duration: The length of a typical record.
        observation_interval: The typical time between observations, for the sparsest output.
        characteristic_frequency: The ω of a sinusoid that decorrelates as fast as the outputs.
        noise_ratio: The standard deviation of the outputs' white noise, relative to their own.
    """

    observation_count: int
    duration: float
    observation_interval: float
    characteristic_frequency: float
    noise_ratio: float

    @property
    def correlation_time(self) -> float:
        min_window = thresholds.MIN_WINDOW_SAMPLE_COUNT * self.observation_interval
        return max(thresholds.WINDOW_RADIANS / self.characteristic_frequency, min_window)

    @property
    def memory_window(self) -> float:
        max_window = self.duration / thresholds.MIN_WINDOWS_PER_RECORD
        return max(min(self.correlation_time, max_window), 1.0)

    @property
    def encoder_window(self) -> float:
        """The window from which a model without memory estimates its state."""
        window, interval = self.memory_window, self.observation_interval
        if window <= thresholds.MAX_WARMUP_OBSERVATION_COUNT * interval:
            return window
        noise_factor = 1 + self.noise_ratio / thresholds.ENCODER_NOISE_SCALE
        return min(window, thresholds.ENCODER_SAMPLE_COUNT * interval * noise_factor)

    @property
    def default_width(self) -> int:
        is_large = self.observation_count > thresholds.LARGE_OBSERVATION_COUNT
        return thresholds.LARGE_WIDTH if is_large else thresholds.SMALL_WIDTH

    @staticmethod
    def from_grid(grid: Grid) -> DataStatistics:
        lengths, record = grid.last_nodes - grid.first_nodes + 1, grid.record_indices
        durations = grid.t[grid.last_nodes]
        duration = float(np.average(durations, weights=lengths))
        if duration == 0 or (~np.isnan(grid.y)).sum(0).max() < 2:
            raise DataError(
                "There are no observations at two different times, so there is nothing to fit. "
                "Pass longer records, with outputs."
            )
        intervals, frequencies, noises = [1.0], [2 / duration], [0.0]
        for y in grid.y.T:
            is_observed = ~np.isnan(y)
            if is_observed.sum() < 2:
                continue
            t, y, records = grid.t[is_observed], y[is_observed], record[is_observed]
            lags, variogram = [], []
            for lag in np.unique(np.round(2 ** np.arange(0, np.log2(len(y)) - 1, 0.5)).astype(int)):
                pairs = records[lag:] == records[:-lag]
                if not pairs.any() or y.std() == 0:
                    break
                lags.append(float(np.median((t[lag:] - t[:-lag])[pairs])))
                variogram.append(float(np.mean((y[lag:] - y[:-lag])[pairs] ** 2) / (2 * y.var())))
                if len(variogram) > 1 and variogram[-1] > thresholds.VARIOGRAM_SILL:
                    break
            if lags:
                intervals.append(lags[0])
                noises.append(_estimate_noise_variance(lags, variogram))
                frequencies.append(_estimate_frequency(lags, variogram, noises[-1]))
        count, noise = int((~np.isnan(grid.y)).sum()), max(noises) ** 0.5
        return DataStatistics(count, duration, max(intervals), max(frequencies), noise)


def _estimate_noise_variance(lags: list[float], variogram: list[float]) -> float:
    """Extrapolate the variogram to lag zero. That of a smooth signal is quadratic."""
    if len(lags) < 2 or lags[1] <= lags[0] or variogram[1] >= thresholds.VARIOGRAM_SILL:
        return 0.0
    ratio = (lags[1] / lags[0]) ** 2
    return max(0.0, (ratio * variogram[0] - variogram[1]) / (ratio - 1))


def _estimate_frequency(lags: list[float], variogram: list[float], noise: float) -> float:
    """Return the ω at which `1 - cos(ωτ)` reaches 1/4 at the same lag as `variogram`."""
    signal = np.clip(np.subtract(variogram, noise) / max(1 - noise, 0.05), 0, 1)
    angles = np.arccos(1 - np.append(0, np.maximum.accumulate(signal)))
    angle = min(max(np.arccos(0.75), angles[1]), angles[-1])
    count = int(np.argmax(angles >= angle)) + 1
    lag = np.interp(angle, angles[:count], np.append(0, lags)[:count])
    return float(angle / lag) if lag > 0 else 0.0
