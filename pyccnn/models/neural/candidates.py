"""The candidate structures for a neural model whose sizes are left open."""

import math
from typing import Any

from pyccnn import thresholds
from pyccnn.data.layout import Layout
from pyccnn.data.statistics import DataStatistics
from pyccnn.errors import DataError
from pyccnn.estimation.linear import estimate_linear_models
from pyccnn.models.neural.linear_start import LinearStart
from pyccnn.models.neural.model import CCNN, NeuralModel
from pyccnn.models.neural.runs import Origin, Start
from pyccnn.models.neural.selection import Candidate
from pyccnn.training.data import TrainingData
from pyccnn.training.job import Job


def build_candidates(
    model: NeuralModel, layout: Layout, data: TrainingData, job: Job
) -> list[Candidate]:
    """Return completions of `model` that differ in kind, and keep what the user has set."""
    statistics, candidates = data.statistics, _build_linear_candidates(model, layout, data, job)
    limit = thresholds.MAX_RANDOM_START_PARAMETER_COUNT if candidates else math.inf
    candidates += [
        Candidate(completed)
        for completed in _list_random_start_models(model, layout, statistics)
        if completed.build_structure(layout).parameter_count <= limit
    ]
    # A long window often gets a poor start, and a nonlinear model must win by more than noise.
    long_window = thresholds.MAX_WARMUP_OBSERVATION_COUNT * statistics.observation_interval
    for candidate in candidates:
        if (candidate.model.window or 0) > long_window * layout.interval:
            candidate.score_multiplier *= 2
        if candidate.model.width or candidate.model.readout:
            candidate.score_multiplier *= 1 + 2 / math.sqrt(statistics.observation_count)
    return candidates


def _build_linear_candidates(
    model: NeuralModel, layout: Layout, data: TrainingData, job: Job
) -> list[Candidate]:
    """Return the linear estimate, its refinement, and nonlinear models that start from it."""
    has_set_memory = isinstance(model, CCNN) and (
        model.requests_memory or model.output_memory or model.input_memory
    )
    if has_set_memory or model.window or model.order or model.hidden is not None:
        return []
    if not job.training.scale:
        return []
    allow_dead_time = getattr(model, "input_memory", False) is None
    # The hold "next" has the following sample's value at each node.
    feedthrough = bool(model.feedthrough) if "next" in layout.holds else model.feedthrough
    may_stay_linear = not (model.width or model.readout or job.training.iterations is not None)

    try:
        estimates = estimate_linear_models(
            data.grid, feedthrough=feedthrough, allow_dead_time=allow_dead_time
        )
    except DataError:  # There are too few consecutive samples.
        return []
    linear_starts = [LinearStart(estimate, layout, data) for estimate in estimates]

    def build_candidate(linear: LinearStart, origin: Origin, **settings: Any) -> Candidate:
        def build_start() -> Start:
            return Start(*linear.build(model, job.rng, **settings), origin)

        count = linear.estimate.parameter_count
        leakage = count / data.statistics.observation_count
        free_count = count if origin == "fixed" else None
        return Candidate(build_start().model, leakage, build_start, free_count)

    candidates: dict[NeuralModel, Candidate] = {}
    readout = {"width": 0, "readout": thresholds.SMALL_WIDTH}
    choices: list[dict[str, Any]] = [{"width": 0}, {}, {"affine": True}, readout]
    for settings in choices:
        # Each form starts from the best estimate that is small enough to train.
        for linear in linear_starts:
            candidate = build_candidate(linear, "linear", **settings)
            size = candidate.model.build_structure(layout).parameter_count
            if size <= thresholds.MAX_LINEAR_START_PARAMETER_COUNT:
                candidates.setdefault(candidate.model, candidate)
                break
    fixed = [build_candidate(linear_starts[0], "fixed", width=0)] if may_stay_linear else []
    return [*fixed, *candidates.values()]


def _list_random_start_models(
    model: NeuralModel, layout: Layout, data: DataStatistics
) -> list[NeuralModel]:
    outputs, inputs = layout.output_count, layout.input_count
    window, is_large = layout.interval * data.memory_window, data.observation_count > 5000
    none = {"output_memory": False, "input_memory": False}
    inputs_only = {"output_memory": False, "input_memory": True}
    both = {"output_memory": True, "input_memory": True}
    choices: list[dict[str, Any]] = [
        # Linear models come first, so that even a short search has them.
        none | {"width": 0, "hidden": outputs},
        both | {"width": 0, "hidden": outputs},
        none | {"hidden": outputs, "affine": True},
        none | {"hidden": outputs},
        both | {"hidden": 0},
        none | {"hidden": outputs + 1, "width": 0, "readout": 6},
        none | {"hidden": 0},
    ]
    if inputs:
        longer = {"window": min(3 * window, layout.interval * data.duration / 8), "order": 10}
        choices += [
            inputs_only | {"hidden": outputs},
            inputs_only | {"hidden": outputs, "affine": True} | longer,
        ]
    if is_large:
        choices += [none | {"hidden": outputs + 5}]
    found: list[NeuralModel] = []
    for choice in choices:
        if isinstance(model, CCNN):
            if (
                model.requests_memory
                and not choice["output_memory"]
                and not (inputs and choice["input_memory"])
            ):
                continue
            choice |= {"hidden": 0} if model.bare else {}
            choice |= {"output_memory": False} if model.readout or model.feedthrough else {}
            if choice.get("readout") and model.output_memory:
                continue
        candidate = model.fill_defaults(**choice).resolve_defaults(layout, data)
        if candidate not in found:
            found.append(candidate)
    return found or [model.resolve_defaults(layout, data)]
