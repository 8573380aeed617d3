"""Plots of simulations, kernels and fields."""

from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.figure import Figure

from pyccnn.data.arrays import Array, to_columns
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.series import Series


def escape_label(label: str) -> str:
    """Escape dollar signs, which Matplotlib reads as math delimiters."""
    return label.replace("$", r"\$")


def make_panels(shape: tuple[int, int], size: tuple[float, float], **options: Any) -> Any:
    """Return a figure of `size` inches, and its array of axes."""
    return plt.subplots(*shape, squeeze=False, figsize=size, layout="constrained", **options)


def plot_simulation(series: Series, y: Array, layout: Layout) -> Figure:
    """Plot each output with its measurements and error, and each input."""
    output_count, input_count = layout.output_count, layout.input_count
    size = 9, 0.8 + 2.6 * output_count + 1.2 * input_count
    ratios = [2.2] * output_count + [1] * input_count
    figure, panels = make_panels((len(ratios), 1), size, sharex=True, height_ratios=ratios)
    axes = panels[:, 0]
    for c in range(output_count):
        if series.y is not None:
            measured = to_columns(series.y)[:, c]
            axes[c].plot(series.t, measured, ".", color="0.55", markersize=4, label="measured")
        axes[c].plot(series.t, y[:, c], color="C0", linewidth=1.2, label="simulated")
        if series.y is not None:
            is_observed = ~np.isnan(measured)
            error = (y[:, c] - measured)[is_observed]
            axes[c].plot(series.t[is_observed], error, color="C3", linewidth=0.8, label="error")
    grid = Grid.from_records([series], layout.holds, output_count)
    theta = np.linspace(0, 1, 4)
    t = series.t[0] + grid.t[:, None] + np.diff(grid.t, append=grid.t[-1])[:, None] * theta
    for c in range(input_count):
        u = np.polynomial.polynomial.polyval(theta, grid.u[:, c].T)
        axes[output_count + c].plot(t.ravel(), u.ravel(), color="C2", linewidth=1)
    for panel, name in zip(axes, layout.output_names + layout.input_names, strict=True):
        panel.set_ylabel(escape_label(name))
    axes[-1].set_xlabel("time")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return figure
