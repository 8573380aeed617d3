"""Combine the members of an ensemble by their pointwise median, which one outlier cannot move."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.systems.base import Failures, State


def select_members[M](members: Sequence[M], errors: Sequence[float]) -> list[M]:
    """Return the members whose RMS error is comparable to the lowest."""
    limit = thresholds.MAX_MEMBER_ERROR_RATIO * min(errors, default=0)
    return [member for member, error in zip(members, errors, strict=True) if error <= limit]


def find_central_member(predictions: Array) -> int:
    """Return the member nearest to the median of `predictions`: (members, rows, outputs)."""
    shared = predictions[:, np.isfinite(predictions).all((0, 2))]
    return int(np.argmin(np.abs(shared - np.median(shared, axis=0)).sum((1, 2))))


def join_states(states: list[State]) -> State:
    return replace(states[0], others=tuple(states[1:]))


def stack_successful_runs(runs: list[list[Array]], failures: list[Failures]) -> list[Array]:
    """Regroup the members' outputs by record. Raise a record's error if half of them failed."""
    results = []
    for index, outputs in enumerate(zip(*runs, strict=True)):
        errors = [failed[index] for failed in failures if index in failed]
        if 2 * len(errors) >= len(runs):
            raise errors[0]
        successful = [y for y, failed in zip(outputs, failures, strict=True) if index not in failed]
        results.append(np.array(successful))
    return results


def compute_quantiles(outputs: Array, errors: Array, levels: Array) -> Array:
    """Return normal quantiles about the median, from the RMS `errors` and the members' spread."""
    median, scores = np.median(outputs, axis=0), np.array([NormalDist().inv_cdf(q) for q in levels])
    spread = np.median(np.abs(outputs - median), axis=0) / NormalDist().inv_cdf(0.75)
    return median + scores[:, None, None] * np.hypot(errors, spread)
