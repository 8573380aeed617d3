"""Fit one structure of linear model, and measure the error of its multi-step forecasts."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from pyccnn.data.arrays import Array
from pyccnn.estimation.realization import (
    OBSERVER_LENGTH,
    Method,
    Modes,
    Realization,
    average_samples,
    compute_covariance,
    convert_to_modes,
)
from pyccnn.estimation.regression import Regression, RowGroup, Solution, group_rows
from pyccnn.estimation.resampling import UniformData

FOLD_COUNT = 3  # also the index of the fit that holds nothing out
HEAD_FRACTION = 0.1  # of each record; never held out, because it determines the initial state
HORIZON_MULTIPLES = np.array([1, 4, 16])  # of the shortest horizon; the longest spans a block
WARMUP_COUNT = 24  # an observer's transient; earlier forecasts start from the fitted initial state
ROWS_PER_REGRESSOR = 3  # fewer make the canonical correlations spurious
MIN_SQUARED_ERROR = 1e-8  # differences below an RMS error of 1e-4 do not justify more states

# Penalties on the log of the mean squared error, chosen on benchmarks/plant_family.py.
PARAMETER_PENALTY = 4.0  # times parameters per observation; between Akaike's and Schwarz's
STATE_PENALTY = 0.002  # so that a long record does not gain states for a negligible improvement
FEATURE_PENALTY = 0.05  # feedthrough, an integrator or a dead time must reduce the RMS by 2.5%


@dataclass(frozen=True)
class Structure:
    """The settings of one estimate. `stride` and `delays` are in samples.

    `direct` applies to the discrete-time estimate, and `feedthrough` to the continuous model.
    """

    method: Method
    stride: int
    lag_count: int
    order: int
    delays: tuple[int, ...]
    direct: bool
    feedthrough: bool
    integrator: bool = False


@dataclass(frozen=True, eq=False)
class Candidate:
    """A structure's fit to all data. `loss` is the log of its mean squared forecast error."""

    structure: Structure
    modes: Modes
    solution: Solution
    whitened: bool
    loss: float
    penalty: float

    @property
    def score(self) -> float:
        return self.loss + self.penalty


class Evaluator:
    """Fits and scores structures. Each record's first `skipped_count` samples are not scored.

    `growth_rate` is that of an unstable plant, per sample. It limits the forecast horizons.
    """

    def __init__(
        self, data: UniformData, stable: bool, growth_rate: float, skipped_count: int
    ) -> None:
        self.data, self.stable = data, stable
        lengths = np.array([record.stop - record.start for record in data.records])
        lengths = np.repeat(lengths, lengths)
        heads = np.ceil(HEAD_FRACTION * (lengths - data.rest_count)).astype(int) + data.rest_count
        heads = np.maximum(heads, skipped_count)
        blocks = np.maximum(-((heads - lengths) // FOLD_COUNT), 1)
        folds, offsets = np.divmod(data.position - heads, blocks)
        self.folds = np.maximum(folds, -1)
        offsets = np.where(folds < 0, data.position - skipped_count, offsets).clip(0)
        if growth_rate:
            blocks = np.minimum(blocks, int(2 / growth_rate) + 1)
        horizons = HORIZON_MULTIPLES[:, None] * -(-blocks // HORIZON_MULTIPLES[-1])
        leads = offsets % (np.minimum(horizons, blocks) if growth_rate else horizons)
        warmup = skipped_count + np.minimum(lengths // 8, WARMUP_COUNT)
        self.leads = np.where(data.position - leads < warmup, data.position, leads)
        self.origins, self.origin_index = np.unique(
            np.arange(len(offsets)) - self.leads, return_inverse=True
        )
        self.scored = 1.0 * (data.observed & (data.position >= skipped_count)[:, None])
        self.get_data, self.get_rows = cache(data.delay_inputs), cache(self._group_rows)
        self.get_covariance = cache(self._compute_covariance)
        self.get_realization = cache(self._build_realization)

    def _group_rows(self, delays: tuple[int, ...], fold: int) -> list[list[RowGroup]]:
        return group_rows(self.get_data(delays, False), self.folds != fold)

    def _compute_covariance(
        self, inputs: tuple[tuple[int, ...], bool], window: tuple[int, int, int], fold: int
    ) -> Array | None:
        data, (lag_count, _, stride) = self.get_data(*inputs), window
        min_rows = (lag_count + 1) * (data.y.shape[1] + data.drive.shape[1]) + lag_count * stride
        if fold == FOLD_COUNT:
            min_rows *= ROWS_PER_REGRESSOR if lag_count > 1 else 1
        covariance = compute_covariance(data, self.folds != fold, *window, min_rows)
        if covariance is None and fold != FOLD_COUNT:  # short records validate only the regression
            return self.get_covariance(inputs, window, FOLD_COUNT)
        return covariance

    def _build_realization(self, s: Structure, fold: int) -> Realization | None:
        inputs = s.delays, s.feedthrough and any(s.delays)
        window = s.lag_count, 1 if s.method == "arx" else s.lag_count, s.stride
        if (covariance := self.get_covariance(inputs, window, fold)) is None:
            return None
        counts = self.data.y.shape[1], self.get_data(*inputs).drive.shape[1]
        return Realization(covariance, s.lag_count, *counts, s.direct, s.method)

    def fit_structure(self, s: Structure, fold: int) -> tuple[Modes, Solution, Solution] | None:
        """Return the modes and the plain and whitened solutions, or None for too few samples."""
        try:
            realization = self.get_realization(replace(s, order=0, integrator=False), fold)
            if realization is None:
                return None
            system = realization.realize(s.order)
            modes = convert_to_modes(*system, s.stride, self.stable, s.integrator)
            regression = Regression(self.get_data(s.delays, False), modes, s.feedthrough)
            plain = regression.solve(rows := self.get_rows(s.delays, fold))
            return modes, plain, regression.solve(rows, plain.residuals)
        except ValueError:  # a singular problem: the data do not determine this many states
            return None

    def compute_errors(self, modes: Modes, residuals: Array, fold: int = FOLD_COUNT) -> Array:
        """Return the mean squared forecast errors in a fold or in all, shape (horizons, outputs).

        A forecast is the simulation plus the free response of the state that past residuals imply.
        """
        lags, origins = 1 + modes.stride * np.arange(OBSERVER_LENGTH), self.origins[:, None]
        past = average_samples(residuals, modes.stride).take(origins - lags, axis=0, mode="clip")
        past *= (lags + modes.stride - 1 <= self.data.position[origins])[:, :, None]
        states = past.reshape(len(past), -1) @ modes.observer.reshape(len(modes.poles), -1).T
        exponents = np.arange(self.leads.max() + 1)[:, None] * modes.poles
        powers = np.exp(exponents, where=exponents.real > -30, out=np.zeros_like(exponents))
        rows = np.flatnonzero((self.folds == fold) | (fold == FOLD_COUNT))
        C = np.ascontiguousarray(modes.C.conj()).view(float).T  # Re(C z) as a real product
        targets, weights, sums = residuals[rows], self.scored[rows], []
        for index, leads in zip(self.origin_index[:, rows], self.leads[:, rows], strict=True):
            free = states.take(index, axis=0)
            free *= powers.take(leads, axis=0)
            errors = (targets - free.view(float) @ C) * weights
            sums.append(np.einsum("ij,ij->j", errors, errors))
        counts = weights.sum(0)
        return np.where(
            counts, np.where(np.isnan(sums), np.inf, sums) / counts + MIN_SQUARED_ERROR, np.nan
        )

    def fit_candidate(self, s: Structure) -> Candidate | None:
        if (fit := self.fit_structure(s, FOLD_COUNT)) is None:
            return None
        modes, *solutions = fit
        losses = [compute_loss(self.compute_errors(modes, x.residuals)) for x in solutions]
        best, outputs = int(np.argmin(losses)), self.data.y.shape[1]
        order, inputs = modes.order, len(s.delays)
        parameter_count = (
            order * (max(inputs, 1) + outputs + len(self.data.records))
            + s.feedthrough * inputs * outputs
        )
        # A long stride fits slow errors, of which a record has fewer independent samples.
        penalty = PARAMETER_PENALTY * s.stride**0.5 * parameter_count / self.data.observed.sum()
        feature_count = s.feedthrough + s.integrator + np.count_nonzero(s.delays)
        penalty += STATE_PENALTY * order + FEATURE_PENALTY * feature_count
        return Candidate(s, modes, solutions[best], best == 1, losses[best], float(penalty))

    def cross_validate(self, candidate: Candidate) -> Array:
        """Return the held-out mean squared errors, shape (folds, horizons, outputs)."""
        errors = np.full((FOLD_COUNT, len(HORIZON_MULTIPLES), self.data.y.shape[1]), np.inf)
        for fold in range(FOLD_COUNT):
            if fit := self.fit_structure(candidate.structure, fold):
                residuals = (fit[2] if candidate.whitened else fit[1]).residuals
                errors[fold] = self.compute_errors(fit[0], residuals, fold)
        return errors


def compute_loss(errors: Array) -> float:
    """Return the mean log error, which no single output, horizon or fold dominates.

    NaN marks an output without observations.
    """
    return float(np.log(errors[~np.isnan(errors)]).sum() / max(np.sum(~np.isnan(errors)), 1))
