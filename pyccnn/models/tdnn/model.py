"""The time-delay neural network, of which the Continuous CNN is the limit."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyccnn import thresholds
from pyccnn._validation import check_count, check_positive
from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.statistics import DataStatistics
from pyccnn.engines.messages import TDNNRequest, build_parameter_blocks
from pyccnn.errors import SettingError
from pyccnn.systems.model import DiscreteModel
from pyccnn.systems.parameters import ParameterLayout, Shapes, build_mlp_shapes

MAX_LAG_COUNT = 10_000


@dataclass(frozen=True)
class TDNNStructure(ParameterLayout):
    """A resolved TDNN, with time in samples."""

    output_count: int
    input_count: int
    output_lag_count: int
    input_lag_count: int
    widths: tuple[int, ...]

    @property
    def history_length(self) -> int:
        """The number of past samples that a prediction reads."""
        return max(self.output_lag_count, self.input_lag_count if self.input_count else 0, 1)

    def get_shapes(self) -> Shapes:
        tap_count = self.output_count * self.output_lag_count
        tap_count += self.input_count * (self.input_lag_count + 1)
        return build_mlp_shapes(tap_count, self.output_count, self.widths)

    def initialize_parameters(self, rng: np.random.Generator) -> Array:
        """Return weights near zero, which are stable."""
        parameters = np.zeros(self.parameter_count)
        for name, matrix in self.split_parameters(parameters).items():
            gain = 0.5 if name.startswith("layer") else 0.01
            matrix[:] = gain * rng.standard_normal(matrix.shape) / math.sqrt(len(matrix))
        return parameters

    def build_states(self, grid: Grid, nodes: Indices) -> Array:
        """Return the shift registers at `nodes`, with interpolation in gaps."""
        record_starts = nodes - grid.t[nodes].astype(np.int64)

        def read_register(signals: Array, length: int) -> Array:
            past = np.maximum(nodes[:, None] - np.arange(length), record_starts[:, None])
            return signals[past].reshape(len(nodes), -1)

        y, u = np.hsplit(grid.interpolants[:, :, 0], [self.output_count])
        outputs = read_register(y, max(self.output_lag_count, 1))
        return np.hstack([outputs, read_register(u, self.input_lag_count + 1)])

    def to_request(self) -> TDNNRequest:
        return {
            "kind": "tdnn",
            "parameter_blocks": build_parameter_blocks(self.get_shapes().values()),
            "output_count": self.output_count,
            "input_count": self.input_count,
            "output_lags": self.output_lag_count,
            "input_lags": self.input_lag_count,
            "widths": self.widths,
        }


@dataclass(frozen=True, kw_only=True)
class TDNN(DiscreteModel):
    """A time-delay neural network for evenly sampled records: `y[k] = linear(a) + network(a)`.

    `a` holds the model's own earlier outputs, and the inputs up to `u[k]`. It is trained and
    simulated in free run. A setting of None is chosen from the data.

    Args:
        window: The maximum lag of the inputs, in the data's time unit.
        output_window: The maximum lag of the outputs. With 0 there is no feedback. By default
            it is `window`, but at most 6 samples for a system with inputs.
        width: `tanh` units in each layer of the network. With 0 the model is linear.
        depth: Layers of the network.

    Raises:
        SettingError: A setting is out of range.
    """

    window: float | None = None
    output_window: float | None = None
    width: int | None = None
    depth: int = 1

    def __post_init__(self) -> None:
        check_positive("window", self.window)
        check_positive("output_window", self.output_window, allow_zero=True)
        check_count("width", self.width, 0, 4096)
        check_count("depth", self.depth, 0, 32)

    def resolve_defaults(self, layout: Layout, statistics: DataStatistics) -> Self:
        lag_count = round(min(statistics.correlation_time, statistics.duration / 8))
        lag_count = min(max(lag_count, 1), thresholds.MAX_DEFAULT_LAG_COUNT)
        window = self.window or layout.interval * lag_count
        max_feedback = thresholds.MAX_DEFAULT_FEEDBACK_LAG_COUNT * layout.interval
        feedback = min(window, max_feedback) if layout.input_count else window
        return self.fill_defaults(
            window=window, output_window=feedback, width=statistics.default_width
        )

    def build_structure(self, layout: Layout) -> TDNNStructure:
        if self.window is None or self.output_window is None or self.width is None:
            raise SettingError(f"{self} has settings that are None. Fit it first.")
        if (lag_count := max(self.window, self.output_window) / layout.interval) > MAX_LAG_COUNT:
            raise SettingError(
                f"A window spans {lag_count:.3g} samples; the limit is {MAX_LAG_COUNT:,}. "
                "Lower it, or use pyccnn.CCNN(), whose size does not grow with its window."
            )
        if self.output_window == 0 and not layout.input_names:
            raise SettingError("With no inputs, output_window=0 leaves nothing to read. Raise it.")
        output_lag_count = round(self.output_window / layout.interval)
        return TDNNStructure(
            output_count=layout.output_count,
            input_count=layout.input_count,
            output_lag_count=max(output_lag_count, 1) if self.output_window else 0,
            input_lag_count=round(self.window / layout.interval),
            widths=(int(self.width),) * self.depth if self.width else (),
        ).check_size("window, width or depth")
