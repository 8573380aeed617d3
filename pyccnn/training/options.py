"""How a model is trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyccnn._validation import check_bool, check_choice, check_count, check_positive
from pyccnn.data.arrays import Array
from pyccnn.errors import SettingError

OPTIMIZERS = ("lm", "adam", "bfgs", "lbfgs")


@dataclass(frozen=True, kw_only=True)
class Training:
    """Training settings. None means chosen from the data.

    A setting that is invalid, or that the model does not support, raises a `SettingError`.

    Args:
        optimizer: "lm" (Levenberg-Marquardt), "adam", "bfgs" or "lbfgs", or several to run in
            turn. By default "lm", or Adam and then L-BFGS for a large model.
        iterations: The most iterations in each stage: one number, or one for each optimiser.
        segments: The length of the segments in each stage, in typical sample intervals.
            `math.inf` trains on whole records.
        subsample: Whether early stages may use a part of a long record. The last uses all.
        learning_rate, batch: Adam's step size, and its segments for each step.
        weight_decay: The factor on the squared parameters, beside the mean squared error. By
            default it follows the size of the residuals.
        weights: A factor on each output's squared standardised error.
        validation: The fraction at the end of the data that is not fitted. Each stage then keeps
            the iterate that does best there.
        scale: Whether to standardise the signals.
        horizon: The length of the free runs that check the result, in the data's time unit. By
            default they cover whole records. Set it for an unstable or chaotic system.
        search: Whether settings of the model that are None are chosen by cross-validation,
            and not by rule.
        restarts: The number of fits whose pointwise median is the prediction. By default one,
            or after model selection as many as help. `Equations` without a network keep the best.
        drop_outliers: Whether samples with gross residuals get zero weight. `History.outliers`
            lists them.
        precision: "float64" or "float32".
        max_seconds: A time budget. The best parameters so far are returned when it runs out.
    """

    optimizer: str | Sequence[str] | None = None
    iterations: int | Sequence[int] | None = None
    segments: float | Sequence[float] | None = None
    subsample: bool = True
    learning_rate: float = 0.01
    batch: int = 64
    weight_decay: float | None = None
    weights: Sequence[float] | None = None
    validation: float = 0.0
    scale: bool = True
    horizon: float | None = None
    search: bool = True
    restarts: int | None = None
    drop_outliers: bool = True
    precision: str = "float64"
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in "learning_rate", "batch", "validation":
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(Training, name))
        for name in ("optimizer", "iterations", "segments", "weights"):
            if (value := getattr(self, name)) is not None:
                values = tuple(np.array(value, dtype=object).ravel())
                if not values:
                    raise SettingError(f"{name} is empty. Omit it for the default.")
                object.__setattr__(self, name, values)
        for name in self.optimizer or ():
            check_choice("optimizer", name, OPTIMIZERS)
        for count in self._iterations:
            check_count("iterations", count, 0)
        if len(self._iterations) not in (0, 1, len(self.optimizer or ())):
            raise SettingError("iterations must be one number, or one for each named optimizer.")
        for length in self.lengths:
            check_positive("A segment length", 1 if length == np.inf else length)
        for weight in self.weights or ():
            check_positive("A weight", weight, allow_zero=True)
        for name in ("learning_rate", "horizon", "max_seconds"):
            check_positive(name, getattr(self, name))
        check_positive("weight_decay", self.weight_decay, allow_zero=True)
        check_positive("validation", self.validation, allow_zero=True)
        if self.validation >= 1:
            raise SettingError(f"validation must be a fraction below 1, not {self.validation}.")
        for name in "subsample", "scale", "search", "drop_outliers":
            check_bool(name, getattr(self, name))
        check_count("restarts", self.restarts, 1, 256)
        check_count("batch", self.batch, 1)
        check_choice("precision", self.precision, ("float64", "float32"))

    @property
    def _iterations(self) -> tuple[int, ...]:
        return self.iterations if isinstance(self.iterations, tuple) else ()

    @property
    def lengths(self) -> tuple[float, ...]:
        """`segments`, which is empty if they are left to be chosen."""
        return self.segments if isinstance(self.segments, tuple) else ()

    def get_residual_weights(self, output_count: int) -> Array:
        """Return the factor on each output's residuals, which is the root of its weight."""
        if len(weights := self.weights or [1] * output_count) != output_count:
            raise SettingError(f"weights needs a number for each of {output_count} outputs.")
        return np.sqrt(np.array(weights, dtype=float))

    def get_schedule(self, default: Sequence[str]) -> list[tuple[str, int | None]]:
        """Return each optimiser with its iteration limit. `default` applies if none is named."""
        names = self.optimizer or default
        counts: Sequence[int | None] = self._iterations or [None]
        return [(name, counts[i % len(counts)]) for i, name in enumerate(names)]
