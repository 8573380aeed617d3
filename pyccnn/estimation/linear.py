"""Estimate linear models without nonlinear optimisation.

ARX and subspace estimates at several time scales give the poles and C. Least squares on the
continuous-time model gives the rest. A greedy search ranks structures by their penalised forecast
error on the training data, and blocked cross-validation ranks the best of them.
"""

import numpy as np
lazy from scipy import linalg

from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.estimation.dead_time import estimate_delays
from pyccnn.estimation.evaluation import (
    MIN_SQUARED_ERROR,
    Candidate,
)
from pyccnn.estimation.linear_model import LinearModel
from pyccnn.estimation.realization import ComplexArray
from pyccnn.estimation.resampling import UniformData, resample_grid
from pyccnn.estimation.search import SearchOptions, start_search

MIN_SQUARED_DECAY = 0.1  # limits the inverse transition that maps a predictor gain to a filter gain


def estimate_linear_models(
    grid: Grid,
    *,
    feedthrough: bool | None = None,
    stable: bool | None = None,
    max_order: int = 60,
    allow_dead_time: bool = True,
) -> list[LinearModel]:
    """Return the best model, then any distinct low-order and dead-time alternatives.

    Args:
        grid: Standardised records, with time in typical sample intervals.
        feedthrough: Whether D is estimated. None decides from the data.
        stable: True keeps poles in the open left half-plane, and False leaves them free. None
            allows an integrator, and unstable poles only if the data show one under feedback.
        max_order: The largest number of states, which excludes dead times.
        allow_dead_time: Whether inputs may have dead times.

    Raises:
        DataError: The records have too few consecutive samples for any model.
    """
    data = resample_grid(grid)
    feedthroughs = [False, True] if feedthrough is None else [feedthrough]
    feedthroughs, delays = feedthroughs if data.u.size else [False], [(0,) * data.u.shape[1]]
    if allow_dead_time and data.u.size:
        delays += [estimate_delays(data, option) for option in feedthroughs]
        delays += [(max(option),) * len(option) for option in delays]  # a delay of the outputs
    options = SearchOptions(feedthroughs, list(dict.fromkeys(delays)), max_order, not stable)
    with np.errstate(all="ignore"):  # a divergent candidate has an infinite loss
        search = start_search(data, options, stable)
        search.search_families()
        search.search_neighbors()
        return [_build_model(data, *finalist) for finalist in search.select_finalists()]


def _build_model(data: UniformData, candidate: Candidate, errors: Array) -> LinearModel:
    """Convert to real modal form in the grid's time, with centred states of about unit size."""
    modes, solution, step = candidate.modes, candidate.solution, data.step
    poles, decay = modes.poles, np.exp(modes.poles)
    # The predictor's gain acts one step after its sample, and the filter's at the sample.
    gain = modes.gain * (decay.conj() / np.maximum(np.abs(decay) ** 2, MIN_SQUARED_DECAY))[:, None]
    gain /= modes.stride
    covariance = modes.stride * modes.covariance + MIN_SQUARED_ERROR * np.eye(len(modes.C))
    # The size of a state is that of its simulation plus its stationary response to the noise.
    memory = 1 / np.maximum(np.abs(1 - np.abs(decay) ** 2), 1 / len(data.y))
    variances = solution.states.var(1) + np.vecdot(gain, gain @ covariance).real * memory
    scales = np.sqrt(variances / np.where(poles.imag, 2, 1)) + 1e-12
    mean = solution.states.mean(1)
    kept = np.c_[np.ones(len(poles), bool), poles.imag != 0].ravel()

    def split_parts(values: ComplexArray) -> Array:
        """Return the real and imaginary parts of `values` (modes, columns) as consecutive rows."""
        return np.stack([values.real, values.imag], 1).reshape(len(kept), -1)[kept]

    blocks = [[[s.real, -s.imag], [s.imag, s.real]] if s.imag else s.real for s in poles]
    B = split_parts(np.c_[solution.B[:, :-1], solution.B[:, -1] + poles * mean] / scales[:, None])
    D = np.zeros((len(modes.C), data.u.shape[1]))
    D[:, : solution.D.shape[1] - 1] = solution.D[:, :-1]
    squared_errors = np.ma.masked_where(np.isnan(errors), errors).mean((0, 1)).filled(np.nan)
    return LinearModel(
        A=linalg.block_diag(*blocks) / step,
        B=B[:, :-1] / step,
        C=split_parts((modes.C.conj() * scales).T).T,
        D=D,
        bias=B[:, -1] / step,
        offset=solution.D[:, -1] + (modes.C @ mean).real,
        dead_times=step * np.array(candidate.structure.delays, float),
        noise_gain=split_parts(gain / scales[:, None]),
        noise_covariance=covariance,
        noise_step=step,
        output_validation_errors=np.sqrt(squared_errors),
    )
