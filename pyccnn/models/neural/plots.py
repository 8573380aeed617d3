"""Figures of a CCNN's kernels and field."""

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.figure import Figure

from pyccnn.data.arrays import Array
from pyccnn.errors import SettingError
from pyccnn.models.neural.kernels import Kernels
from pyccnn.results.plots import escape_label, make_panels


def plot_kernels(levels: list[Kernels], t: float) -> Figure:
    """Plot the kernels of each memory channel and level, with one curve for each unit."""
    structure, layout = levels[0].structure, levels[0].layout
    if not structure.memory_channels:
        raise SettingError("This fit has no memory, and so no kernels. Fit CCNN(window=...).")
    names = layout.output_names + layout.input_names
    shape = len(levels), len(structure.memory_channels)
    figure, panels = make_panels(shape, (1 + 4 * shape[1], 0.8 + 2.6 * shape[0]))
    for level, row in zip(levels, panels, strict=True):
        for c, panel in zip(structure.memory_channels, row, strict=True):
            tau = np.linspace(0, level.windows[c], 200)
            values = level.evaluate(tau, t)[:, :, c]
            # The other units have no physical scale, so they are rescaled to that of the outputs.
            others = values[:, structure.output_count :]
            output_peak = np.abs(values[:, : structure.output_count]).max()
            others = others * output_peak / np.abs(others).max(initial=1e-300)
            for curve in panel.plot(tau, others, color="0.75", linewidth=0.8)[:1]:
                curve.set_label("other units, rescaled")
            for output, name in enumerate(layout.output_names):
                panel.plot(tau, values[:, output], label=f"into d{escape_label(name)}/dt")
            suffix = f", level {level.level}" if len(levels) > 1 else ""
            title = escape_label(f"kernels on {names[c]}{suffix}")
            panel.set(title=title, xlabel="lag τ", ylabel="K(τ)")
    panels[0, 0].legend(frameon=False)
    return figure


def plot_field(t: Array, tau: Array, m: Array) -> Figure:
    """Plot `m(t, τ)` as a heat map. Its top edge, at the full window, drives the ODE."""
    figure, panel = plt.subplots(figsize=(9, 3.4), layout="constrained")
    limit = np.nanmax(np.abs(m))
    mesh = panel.pcolormesh(t, tau, m.T, cmap="RdBu_r", vmin=-limit, vmax=limit, rasterized=True)
    panel.set(xlabel="time t", ylabel="lag τ")
    figure.colorbar(mesh, label="m(t, τ)")
    return figure
