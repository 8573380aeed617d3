"""Score tables, and plots of residuals, training history and frequency response."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from pyccnn._validation import check_count
from pyccnn.analysis.metrics import METRICS, compute_scores
from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.grid import Grid
from pyccnn.data.layout import stack_outputs
from pyccnn.data.series import Series, to_records
from pyccnn.errors import DataError, DivergenceError, SettingError
from pyccnn.results import frames
from pyccnn.results.plots import escape_label, make_panels
from pyccnn.training.history import History

# A `Fit`. It imports this module, so its class cannot be named here.
type _Fit = Any


def compare(
    fits: Mapping[str, _Fit] | Sequence[_Fit], series: Any, warmup: int | None = None
) -> pd.DataFrame:
    """Score `fits` on the same samples of `series`, pooled over its records, after `warmup` rows.

    Returns:
        A row for each fit and output, with the columns rmse, mae, nrmse, r2 and parameters. A fit
        that diverges has infinite errors.

    Raises:
        SettingError: `fits` is not a non-empty list or dict of fits.
        DataError: `series` has no outputs, or does not match a fit's channels.
    """
    if not isinstance(fits, Mapping | Sequence):
        raise SettingError(f"fits must be a list or a dict of fits, not {type(fits).__name__}.")
    if not isinstance(fits, Mapping):
        kinds = [type(getattr(fit, "model", fit)).__name__ for fit in fits]
        fits = {f"{k}: {kinds[k]}": fit for k, fit in enumerate(fits)}
    if not fits:
        raise SettingError("fits is empty. Pass at least one fit.")
    runs = {}
    for name, fit in fits.items():
        if not hasattr(fit, "layout"):
            raise SettingError(f"fits[{name!r}] is a {type(fit).__name__}, not a fit.")
        records = to_records(frames.to_series(series, fit.layout))
        records = list(map(fit.layout.match_series, records))
        y = stack_outputs(records)
        try:
            runs[name] = np.concatenate(list(map(to_columns, fit.simulate(records, warmup)))), y
        except DivergenceError:
            runs[name] = np.full_like(y, np.inf), y
    shared = np.all([~np.isnan(run).any(1) for run, _ in runs.values()], axis=0)
    tables = {}
    for name, (run, y) in runs.items():
        scores = {m: compute_scores(run[shared], y[shared], m) for m in METRICS if m != "mse"}
        tables[name] = pd.DataFrame(scores, list(fits[name].layout.output_names))
        members = getattr(fits[name], "members", [fits[name]])
        tables[name]["parameters"] = sum(len(member.parameters) for member in members)
    return pd.concat(tables, names=["fit", "output"])


def compute_correlation(a: Array, b: Array, max_lag: int) -> Array:
    """Return the correlation of `a[k]` with `b[k - lag]` for lags 0 to `max_lag`, ignoring NaN."""
    if np.isnan(a).all() or np.isnan(b).all():
        return np.zeros(max_lag + 1)
    a, b = (np.nan_to_num((v - np.nanmean(v)) / (np.nanstd(v) or 1), nan=0) for v in (a, b))
    pairs = [(a[lag:], b[: len(b) - lag]) for lag in range(max_lag + 1)]
    return np.array([x @ y / (np.count_nonzero(x * y) or 1) for x, y in pairs])


def plot_residuals(fit: _Fit, series: Series, warmup: int | None, lags: int) -> Figure:
    """Plot the residuals' autocorrelation and their cross-correlation with each input."""
    if not isinstance(series, Series):
        raise DataError(f"series must be one record, not {type(series).__name__}.")
    check_count("lags", lags, 0)
    series, lags = fit.layout.match_series(series), min(lags or 0, len(series) // 2)
    layout, errors = fit.layout, stack_outputs([series]) - to_columns(fit.simulate(series, warmup))
    grid = Grid.from_records([series], layout.holds, layout.output_count)
    u, shape = grid.u[grid.rows[0], :, 0], (layout.output_count, 1 + layout.input_count)
    figure, panels = make_panels(shape, (1 + 3.8 * shape[1], 0.6 + 2.4 * shape[0]), sharex=True)
    for name, error, row in zip(layout.output_names, errors.T, panels, strict=True):
        auto, count = compute_correlation(error, error, lags), np.isfinite(error).sum() or 1
        others = ("their past", *layout.input_names)
        for other, values, panel in zip(others, (error, *u.T), row, strict=True):
            # Bartlett's formula widens the band where both signals are smooth.
            overlap = auto[1:] @ compute_correlation(values, values, lags)[1:]
            band = 2.58 * np.sqrt((1 + 2 * np.fmax(overlap, 0) * (values is not error)) / count)
            panel.axhspan(-band, band, color="0.88", label="99% confidence band")
            panel.plot(compute_correlation(error, values, lags), ".-", linewidth=0.8)
            panel.set_title(escape_label(f"residuals of {name} with {other}"), fontsize=10)
        row[0].set_ylabel("correlation")
    for panel in panels[-1]:
        panel.set_xlabel("lag in samples")
    panels[0, 0].legend(frameon=False)
    return figure


def plot_history(history: History) -> Figure:
    """Plot the loss against time, with one curve for each stage."""
    figure, panel = plt.subplots(figsize=(8, 3.6), layout="constrained")
    groups = {"fold": "model selection", "member": "restarts"}
    for k, stage in enumerate(history.stages):
        style: dict[str, Any] = {"label": escape_label(stage)}
        if len(history.stages) > 8:
            label = next((groups[word] for word in groups if f", {word} " in stage), "training")
            color = "0.65" if label == groups["fold"] else "C0"
            style = {"label": label, "color": color, "linewidth": 0.9}
        panel.plot(history.seconds[history.stage == k], history.loss[history.stage == k], **style)
    handles, labels = panel.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    panel.legend(legend.values(), legend, frameon=False, fontsize=8)
    scale = "log" if (history.loss > 0).all() else "linear"
    panel.set(xlabel="seconds", ylabel="loss", yscale=scale)
    return figure


def plot_bode(fit: _Fit, omega: Array, response: np.ndarray) -> Figure:
    """Plot the gain and phase of `response`, shape (frequencies, outputs, inputs)."""
    figure, (gain, phase) = plt.subplots(2, sharex=True, figsize=(7, 5), layout="constrained")
    for o, output in enumerate(fit.layout.output_names):
        for i, name in enumerate(fit.layout.input_names):
            magnitude = np.maximum(np.abs(response[:, o, i]), 1e-300)
            label = escape_label(f"{name} to {output}")
            gain.semilogx(omega, 20 * np.log10(magnitude), label=label)
            phase.semilogx(omega, np.degrees(np.unwrap(np.angle(response[:, o, i]))))
    gain.set(ylabel="gain (dB)")
    phase.set(ylabel="phase (degrees)", xlabel="radians per time unit")
    gain.legend(frameon=False)
    for panel in gain, phase:
        panel.grid(which="both", color="0.92")
    return figure
