"""The options of a multiple-shooting run, and the comparison of its stages."""

import math
from dataclasses import dataclass

from pyccnn import thresholds
from pyccnn._logging import warn_caller
from pyccnn.data.arrays import Array
from pyccnn.systems.base import Accuracy
from pyccnn.training.history import History


@dataclass(frozen=True)
class RunOptions:
    """Attributes:
    iteration_factor, decay_factor: They scale the default iterations and weight decay.
    tolerance: The relative gain for each iteration below which the last stage ends.
    uses_all_data: Whether to end on all of a long record, and check each stage by a free run.
    may_lengthen: Whether to add longer stages while the free run drifts.
    is_warm_start: Whether the initial parameters are already trained.
    is_anchored: Whether weight decay pulls towards the initial parameters, in place of zero.
    is_quiet: Whether to omit the stages' messages and warnings.
    label: Ends each stage's name in the history.
    """

    iteration_factor: float = 1.0
    tolerance: float = thresholds.STAGE_TOLERANCE
    uses_all_data: bool = True
    may_lengthen: bool = True
    max_step_divisor: int = thresholds.MAX_TRAINING_STEP_DIVISOR
    decay_factor: float = 1.0
    is_warm_start: bool = False
    is_anchored: bool = False
    is_quiet: bool = False
    label: str = ""


@dataclass(frozen=True)
class StageResult:
    """Parameters, with their RMS error on their stage's segments and in a free run."""

    parameters: Array
    accuracy: Accuracy
    segment_error: float
    free_run_error: float = math.inf

    @property
    def has_drift(self) -> bool:
        return not self.free_run_error <= thresholds.DRIFT_RATIO * self.segment_error

    def improves_on(self, earlier: StageResult) -> bool:
        """Return whether to keep this stage in place of an `earlier` one with shorter segments."""
        limit, errors = thresholds.UNPREDICTIVE_ERROR, (self.free_run_error, earlier.free_run_error)
        if errors[1] > limit and exceeds_predictability_horizon(
            self.segment_error, earlier.segment_error
        ):
            return False
        return errors[0] <= (2 * max(errors[1], 1) if min(errors) > limit else 1.02 * errors[1])


def exceeds_predictability_horizon(long_error: float, short_error: float) -> bool:
    """Return True if `long_error` shows that long segments exceed the predictability horizon.

    Beyond it a constant predictor minimises the simulation error, so the caller must rank by
    `short_error`.
    """
    return long_error > min(
        max(floor, ratio * short_error) for floor, ratio in thresholds.HORIZON_TESTS
    )


def warn_if_diverging(history: History, *, diverges: bool) -> None:
    if history.stopped == "finished" and diverges:
        warn_caller(
            "The fitted model diverges in a free run of its training record. If the system is "
            "unstable, set Training(horizon=...); else try another seed or a smaller model."
        )
