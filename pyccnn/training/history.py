"""The record of a fit's training."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyccnn.data.arrays import Array, Indices

OUTLIER_DTYPE = np.dtype([("record", int), ("sample", int), ("output", int), ("t", float)])


@dataclass(frozen=True)
class History:
    """One entry for each reported iterate.

    Attributes:
        loss: The training loss, without any penalty. For a least-squares fit it is the mean
            squared standardised error on the stage's segments.
        seconds: The time since training began.
        stage: An index into `stages`.
        stages: The name of each stage.
        stopped: "finished", "out of time" or "interrupted".
        outliers: The observations that got zero weight, as a structured array with the indices
            `record`, `sample` and `output`, and the time `t`.
    """

    loss: Array
    seconds: Array
    stage: Indices
    stages: tuple[str, ...]
    stopped: str
    outliers: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, OUTLIER_DTYPE))

    @staticmethod
    def create_empty() -> History:
        return History(np.zeros(0), np.zeros(0), np.zeros(0, dtype=np.int64), (), "finished")

    def __len__(self) -> int:
        return len(self.loss)


def describe_outliers(outliers: NDArray[np.void]) -> str:
    times = ", ".join(f"{t:.10g}" for t in outliers["t"][:5]) + ", ..." * (len(outliers) > 5)
    return f"{len(outliers)} outlier(s)" + f" at t = {times}" * bool(times)
