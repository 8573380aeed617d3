"""WaveNet: a stack of dilated causal convolutions, as a forecaster of regular series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.special import ndtri

from pyccnn import thresholds
from pyccnn._validation import check_choice, check_count, to_counts
from pyccnn.analysis import mixtures
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.engines.messages import WaveNetRequest, build_parameter_blocks
from pyccnn.errors import SettingError
from pyccnn.models.wavenet.scaling import have_different_scales
from pyccnn.systems.model import DiscreteModel
from pyccnn.systems.parameters import ParameterLayout, Shapes

MAX_TAPE_BYTES = 2**31


@dataclass(frozen=True)
class WaveNetStructure(ParameterLayout):
    """A resolved WaveNet."""

    output_count: int
    input_count: int
    filter_count: int
    kernel_size: int
    dilations: tuple[int, ...]
    gated: bool
    residual: bool
    skip: bool
    head_widths: tuple[int, ...]
    quantiles: tuple[float, ...]
    horizon: int
    rescale: bool

    @property
    def receptive_field(self) -> int:
        return _compute_receptive_field(self.kernel_size, self.dilations)

    @property
    def channel_count(self) -> int:
        """`u[k]`, then `y[k - 1]` and its flags, and with a horizon also `y[k]` and its flags."""
        return self.input_count + self.output_count * (2 if self.horizon == 1 else 4)

    def get_shapes(self) -> Shapes:
        """After the bias, the rows of a convolution are its taps, oldest first."""
        shapes, fan_in, filters = {}, self.channel_count, self.filter_count
        if self.residual:
            shapes["entry"], fan_in = (1 + fan_in, filters), filters
        for level in range(len(self.dilations)):
            shapes[f"dilated{level}"] = (1 + self.kernel_size * fan_in, (1 + self.gated) * filters)
            fan_in = filters
            if self.residual and (level + 1 < len(self.dilations) or not self.skip):
                shapes[f"residual{level}"] = (1 + filters, filters)
            if self.skip:
                shapes[f"skip{level}"] = (1 + filters, filters)
        for layer, width in enumerate(self.head_widths):
            shapes[f"dense{layer}"], fan_in = (1 + fan_in, width), width
        return shapes | {"output": (1 + fan_in, self.output_count * len(self.quantiles))}

    def initialize_parameters(self, rng: np.random.Generator) -> Array:
        """Return variance-preserving weights, whose forecast is near a standard normal."""
        parameters = np.zeros(self.parameter_count)
        weights = self.split_parameters(parameters)
        gains = {"dense": 2**0.5, "dilated": 1 if self.gated else 2**0.5, "output": 0.1}
        gains |= dict.fromkeys(("residual", "skip"), len(self.dilations) ** -0.5)
        for name, matrix in weights.items():
            gain = gains.get(name.rstrip("0123456789"), 1)
            matrix[1:] = gain * rng.standard_normal(matrix[1:].shape) / math.sqrt(len(matrix) - 1)
        weights["output"][0] = np.tile(ndtri(self.quantiles), self.output_count)
        return parameters

    def check_length(self, sample_count: int) -> None:
        """Require that the activations of `sample_count` samples and their past fit in memory."""
        channels = self.channel_count + 4 * self.filter_count * (len(self.dilations) + 2)
        if (byte_count := 64 * channels * (self.receptive_field + sample_count)) > MAX_TAPE_BYTES:
            raise SettingError(
                f"The activations need {byte_count / 2**30:.1f} GiB for each thread; the limit is "
                f"{MAX_TAPE_BYTES // 2**30}. Lower dilations, filters, horizon or segments."
            )

    def to_request(self) -> WaveNetRequest:
        return {
            "kind": "wavenet",
            "parameter_blocks": build_parameter_blocks(self.get_shapes().values()),
            "output_count": self.output_count,
            "input_count": self.input_count,
            "filters": self.filter_count,
            "kernel_size": self.kernel_size,
            "dilations": self.dilations,
            "gated": self.gated,
            "residual": self.residual,
            "skip": self.skip,
            "head": self.head_widths,
            "quantiles": np.array(self.quantiles),
            "teacher_forcing": self.horizon == 1,
        }


@dataclass(frozen=True, kw_only=True)
class WaveNet(DiscreteModel):
    """Dilated causal convolutions that forecast evenly sampled series, one or thousands.

    It reads the past outputs, which of them were observed, and the inputs up to the time that it
    predicts. It is trained on the pinball loss of its `quantiles`, and its point forecast is the
    median. A setting of None is chosen from the data.

    Args:
        filters: Channels in each layer.
        kernel_size: Taps of each convolution.
        dilations: The spacing of the taps in each layer, in samples. By default it doubles, for
            up to 8 layers, while the receptive field is under half of a record.
        gated: Whether the activation is `tanh(a) * sigmoid(b)`, or else a ReLU.
        residual, skip: Whether each layer adds to its own input, and to the head's.
        head: The units in each of the head's ReLU layers. A linear layer follows them.
        padding: Only "causal": "same" and "valid" convolutions read the future.
        quantiles: The levels that the head predicts. They must include 0.5.
        horizon: The samples that are predicted at once, before any is fed back. With 1 the model
            is autoregressive. By default it is a quarter of the receptive field.
        rescale: Whether each forecast is standardised by the mean and standard deviation
            over the receptive field. By default, if the records' scales differ.

    Raises:
        SettingError: A setting is out of range, or conflicts with another.
    """

    filters: int = 16
    kernel_size: int = 2
    dilations: Sequence[int] | None = None
    gated: bool = True
    residual: bool = True
    skip: bool = True
    head: int | Sequence[int] = (32,)
    padding: str = "causal"
    quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95)
    horizon: int | None = None
    rescale: bool | None = None

    def __post_init__(self) -> None:
        self._check_flags()
        check_choice("padding", self.padding, ("causal", "same", "valid"))
        if self.padding != "causal":
            raise SettingError(
                f"With padding={self.padding!r} a convolution reads later samples, so a "
                "forecaster would read its own targets. Use padding='causal'."
            )
        for name in ("dilations", "head"):
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = to_counts(name, value, 2**20)
        if self.dilations is not None and not 1 <= len(self.dilations) <= 256:
            raise SettingError("dilations must list from 1 to 256 layers, such as (1, 2, 4, 8).")
        check_count("filters", self.filters or 0, 1, 1024)
        check_count("kernel_size", self.kernel_size or 0, 1, 1024)
        check_count("horizon", self.horizon, 1)
        levels = tuple(np.unique(mixtures.validate_quantiles(self.quantiles)).tolist())
        if 0.5 not in levels:
            raise SettingError(f"quantiles must include 0.5, the point forecast, not {levels}.")
        vars(self)["quantiles"] = levels
        if self.dilations and self.horizon and self.horizon > self.receptive_field:
            raise SettingError(
                f"horizon={self.horizon} is beyond the receptive field of {self.receptive_field} "
                "samples, so its end would read no observation. Add dilations, or lower horizon."
            )

    @property
    def receptive_field(self) -> int:
        """The number of past outputs that one prediction reads."""
        if self.dilations is None:
            raise SettingError("dilations is None before fitting. Use fit.receptive_field.")
        return _compute_receptive_field(self.kernel_size, self.dilations)

    def resolve_defaults(self, grid: Grid) -> Self:
        length = float(np.median([len(rows) for rows in grid.rows]))
        dilations = list(self.dilations or [1])
        while True:
            field = _compute_receptive_field(self.kernel_size, dilations)
            is_deep = 4 * field > length or len(dilations) >= thresholds.MAX_DEFAULT_LAYER_COUNT
            is_fixed = self.dilations or self.kernel_size == 1
            if is_fixed or (is_deep and field >= 2 * (self.horizon or 0)):
                break
            dilations.append(2 * dilations[-1])
        horizon, rescale = max(int(min(field / 4, length / 8)), 1), have_different_scales(grid)
        return self.fill_defaults(dilations=dilations, horizon=horizon, rescale=rescale)

    def build_structure(self, layout: Layout) -> WaveNetStructure:
        if self.dilations is None or self.horizon is None or self.rescale is None:
            raise SettingError(f"{self} has settings that are None. Fit it first.")
        structure = WaveNetStructure(
            output_count=layout.output_count,
            input_count=layout.input_count,
            filter_count=int(self.filters),
            kernel_size=int(self.kernel_size),
            dilations=tuple(self.dilations),
            gated=bool(self.gated),
            residual=bool(self.residual),
            skip=bool(self.skip),
            head_widths=self.head if isinstance(self.head, tuple) else (),
            quantiles=tuple(self.quantiles),
            horizon=int(self.horizon),
            rescale=bool(self.rescale),
        ).check_size("filters, kernel_size, dilations or head")
        structure.check_length(structure.receptive_field + 2 * structure.horizon)
        return structure


def _compute_receptive_field(kernel_size: int, dilations: Sequence[int]) -> int:
    return 1 + (kernel_size - 1) * sum(dilations)
