"""The layout of a parameter vector as named weight matrices."""

import math
from typing import Self

import numpy as np

from pyccnn.errors import SettingError

MAX_PARAMETER_COUNT = 2_000_000

type Shapes = dict[str, tuple[int, int]]


class ParameterLayout:
    """Named weight matrices, concatenated into one parameter vector."""

    def get_shapes(self) -> Shapes:
        """Return each matrix's shape (inputs, outputs). Its first row is the bias."""
        raise NotImplementedError

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.get_shapes().values())

    def split_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return views of the weight matrices in `parameters`."""
        weights, offset = {}, 0
        for name, shape in self.get_shapes().items():
            weights[name] = parameters[offset : offset + math.prod(shape)].reshape(shape)
            offset += math.prod(shape)
        return weights

    def check_size(self, settings: str) -> Self:
        check_parameter_count(self.parameter_count, settings)
        return self


def build_mlp_shapes(
    input_count: int, output_count: int, widths: tuple[int, ...] = (), prefix: str = ""
) -> Shapes:
    """Return the shapes of `linear(a) + network(a)`. "output" shares the bias of "linear"."""
    shapes = {f"{prefix}linear": (1 + input_count, output_count)}
    for layer, width in enumerate(widths):
        shapes[f"{prefix}layer{layer}"], input_count = (1 + input_count, width), width
    return shapes | ({f"{prefix}output": (input_count, output_count)} if widths else {})


def check_parameter_count(count: int, settings: str) -> None:
    if count > MAX_PARAMETER_COUNT:
        raise SettingError(
            f"The model would have {count:,} parameters; the limit is {MAX_PARAMETER_COUNT:,}. "
            f"Lower {settings}."
        )
