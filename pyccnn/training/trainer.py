"""The training loop of every model: run the optimisers in turn, and keep the best iterate."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pyccnn import thresholds
from pyccnn.data.arrays import Array
from pyccnn.errors import DivergenceError, SettingError
from pyccnn.optimize.objective import Objective
from pyccnn.optimize.optimizers import get_report_interval, run_optimizer
from pyccnn.training.job import Job
from pyccnn.training.options import Training


def get_least_squares_optimizers(parameter_count: int) -> tuple[str, ...]:
    return ("lm",) if parameter_count <= thresholds.MAX_LM_PARAMETER_COUNT else ("adam", "lbfgs")


class Trainer:
    """`best` can be returned whenever training is stopped. `best_loss` excludes its penalty.

    Args:
        default_optimizers: They apply if `job.training` names none.
    """

    def __init__(self, job: Job, default_optimizers: Sequence[str]) -> None:
        self.job, self.schedule = job, job.training.get_schedule(default_optimizers)
        self.best: Array | None = None
        self.best_loss, self.report_count = math.inf, 0
        for name in ("learning_rate", "batch"):
            is_set = getattr(job.training, name) != getattr(Training, name)
            if is_set and "adam" not in dict(self.schedule):
                raise SettingError(f"Training({name}=...) needs optimizer='adam'. Add or omit it.")

    def minimize(
        self,
        objective: Objective,
        p: Array,
        label: str,
        *,
        validation: Callable[[Array], float] | None = None,
        prepare_round: Callable[[Array, bool], bool] = lambda p, is_converged: False,
        get_round_fractions: Callable[[str], Sequence[float]] = lambda name: (1,),
        iteration_factor: float = 1.0,
        loss_slack: float = 1.0,
        history_scale: float = 1.0,
        is_provisional: bool = False,
        has_fallback: bool = False,
        **options: Any,
    ) -> Array:
        """Run the schedule from `p`, and return the best iterate.

        Args:
            validation: A loss that selects among the iterates, and does not affect them.
            prepare_round: Updates the objective before each round of an optimiser. It gets the
                parameters, and whether they have converged. If it then returns True, it has
                lowered the loss enough for another round.
            get_round_fractions: How an optimiser's iterations are divided into rounds.
            iteration_factor: Scales the default iteration counts.
            loss_slack: An iterate replaces the best if its loss is below this multiple.
            history_scale: Makes the recorded losses comparable to those of other stages.
            is_provisional: Whether the result only starts a later call, and leaves `best` as it is.
            has_fallback: Whether the caller has an earlier result, so that divergence is no error.
            options: `tolerance` and `initial_damping` of `run_optimizer`.

        Raises:
            DivergenceError: The loss is not finite, and there is no earlier result.
        """
        job, best = self.job, p
        options |= {"learning_rate": job.training.learning_rate, "batch_size": job.training.batch}
        min_value = min_validation_loss = math.inf

        def report(trial: Array, value: float) -> None:
            nonlocal p, best, min_value, min_validation_loss
            loss = value - objective.compute_penalty(trial)
            if is_best := value < loss_slack * min_value:
                p, min_value = trial, min(value, min_value)
            if validation and (is_best := (score := validation(trial)) < min_validation_loss):
                min_validation_loss = score
            if is_best or (self.best is None and trial is best):
                best = trial
                if not is_provisional:
                    self.best, self.best_loss = trial, loss
            self.report_count += 1
            job.monitor.record(history_scale * loss)

        for name, limit in self.schedule:
            total = iteration_factor * thresholds.ITERATIONS[name] if limit is None else limit
            counts = [math.ceil(fraction * total) for fraction in get_round_fractions(name)]
            extra_count = thresholds.MAX_EXTRA_ROUND_COUNT * (limit is None and name == "lm")
            report_counts = [-(-n // get_report_interval(name, n)) for n in counts]
            job.monitor.begin_stage(f"{name}, {label}", sum(report_counts) + len(counts))
            for index in range(len(counts) + extra_count):
                has_improved = prepare_round(p, index >= max(len(counts) - (not extra_count), 1))
                if index >= len(counts) and not has_improved:
                    break
                if not math.isfinite(value := objective.compute_loss(p)):
                    if self.best is None and not (is_provisional or has_fallback):
                        raise DivergenceError(
                            f"The model diverges from its initial parameters, with {job.solver}. "
                            "Use a shorter dt or none, shorter segments, or other initial values."
                        )
                    return best
                min_value, last = math.inf, min(index, len(counts) - 1)
                report(p, value)
                if not counts[last]:
                    break
                run = partial(run_optimizer, name, objective, **options)
                job.call_log.resume(run, objective, p, counts[last], report_counts[last], report)
        return best
