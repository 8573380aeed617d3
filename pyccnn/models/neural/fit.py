"""A fitted CCNN or neural ODE."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from pyccnn._logging import warn_caller
from pyccnn._validation import check_count
from pyccnn.data.arrays import Array
from pyccnn.data.series import Series
from pyccnn.engines import steps
from pyccnn.engines.messages import StreamRequest
from pyccnn.engines.solvers import Solver
from pyccnn.engines.streams import OpenStreams
from pyccnn.errors import SettingError
from pyccnn.models.neural import plots
from pyccnn.models.neural.kernels import Kernels
from pyccnn.models.neural.model import CCNN, NeuralModel
from pyccnn.models.neural.stream import Stream
from pyccnn.models.neural.structure import Structure
from pyccnn.models.neural.system import NeuralSystem
from pyccnn.results import frames
from pyccnn.results.continuous import ContinuousFit, to_constants
from pyccnn.results.requests import SimulationRequest
from pyccnn.systems import memory
from pyccnn.systems.base import Accuracy, State

# The codes of `interpolate_last_interval` in stream.jl.
_DEGREES = {"next": -1, "zero": 0, "linear": 1, "causal": 3, "cubic": 4}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NeuralFit(ContinuousFit):
    model: NeuralModel
    accuracy: Accuracy

    @cached_property
    def system(self) -> NeuralSystem:
        max_step = self.accuracy.step if self.solver.has_automatic_step else None
        system = NeuralSystem(self.model, self.layout, self.accuracy, max_step)
        if system.parameter_count != len(self.parameters):
            raise SettingError(
                f"The fit has {len(self.parameters)} parameters, but its model has "
                f"{system.parameter_count}. Load it with the Lux network that it was fitted with."
            )
        return system

    @property
    def structure(self) -> Structure:
        return self.system.structure

    @property
    def windows(self) -> dict[str, float]:
        """The window of each signal that has a memory, in the user's time unit."""
        names = self.layout.output_names + self.layout.input_names
        windows = self._get_kernels("windows").windows
        return {names[c]: float(windows[c]) for c in self.structure.memory_channels}

    def kernel(self, tau: ArrayLike, t: float = 0.0, level: int = 0) -> Array:
        """Return the learned kernels `K(τ, t)` of a CCNN, in the user's units.

        Args:
            tau: The lags.
            t, level: The time since the record's start, and the index of a stacked memory.

        Returns:
            Shape (len(tau), units, channels). The channels are the outputs and then the inputs.
            The first units add `∫ K(τ) s(t - τ) dτ` to the outputs' derivatives, the next to the
            hidden states' derivatives, and the rest feed the network's first layer.
        """
        return self._get_kernels("kernel", level).evaluate(tau, to_constants("t", [t], 1)[0])

    def field(self, series: Series, tau: ArrayLike, warmup: int | None = None) -> Array:
        """Return `m(t, τ) = ∫₀^τ K(σ) s(t - σ) dσ` along a simulation of `series`.

        Its shape is (len(series), len(tau), units), with the units of `kernel`.
        """
        kernels = self._get_kernels("field")
        series = self._check_record("field", frames.to_series(series, self.layout), warmup)
        plan = self._plan(SimulationRequest([series], [warmup]))
        states = self._solve(plan, plan.grid.rows[0][(warmup := plan.warmups[0]) :]).states
        m = kernels.compute_field(states, series.t[warmup:] - series.t[0], tau)
        return np.concatenate([np.full((warmup, *m.shape[1:]), np.nan), m])

    def plot_kernels(self, t: float = 0.0) -> Figure:
        """Return a figure of the kernels, at the time `t` since the record's start."""
        kernels = [
            self._get_kernels("plot_kernels", level) for level in range(self.structure.level_count)
        ]
        return plots.plot_kernels(kernels, to_constants("t", [t], 1)[0])

    def plot_field(self, series: Series, unit: int = 0, warmup: int | None = None) -> Figure:
        """Return a figure of one unit's `field`."""
        tau = np.linspace(0, self._get_kernels("plot_field").windows.max(), 65)
        m = self.field(series := frames.to_series(series, self.layout), tau, warmup)
        check_count("unit", unit, 0, m.shape[2] - 1)
        return plots.plot_field(series.t, tau, m[:, :, unit or 0])

    def problem(
        self, series: Series, warmup: int | None = None, initial: State | None = None
    ) -> Any:
        if self.structure.readout_width or self.structure.feedthrough_count:
            self._raise_unsupported("problem with a readout or feedthrough")
        return super().problem(series, warmup, initial)

    def stream(self, initial: State | None = None, solver: Solver | str | None = None) -> Stream:
        """Return a `Stream`, which takes samples as they arrive, and may start from `initial`."""
        (solver, engine), layout, descriptions = self._select_backend(solver), self.layout, []
        states = [None] * len(self.members) if initial is None else self._split_state(initial)
        for member, state in zip(self.members, states, strict=True):
            structure, p = member.structure, member.parameters
            max_step = member.system.get_max_step(p, solver)
            description: StreamRequest = {
                "system": structure.to_request(),
                "parameters": p,
                "initial_state": state.values if state else np.zeros(0),
                "windows": structure.compute_windows(p),
                "degrees": np.array([_DEGREES[hold or "cubic"] for hold in layout.holds], int),
                "offsets": np.array(layout.offsets),
                "scales": np.array(layout.scales),
                "dt": steps.compute_first_step(solver, 1.0, layout.interval, max_step),
                "memory_dt": memory.compute_step(structure.compute_windows(p), structure.order),
            }
            descriptions.append(description)
        return Stream(OpenStreams(engine, solver, descriptions), layout, initial, solver)

    def _get_kernels(self, call: str, level: int = 0) -> Kernels:
        if not isinstance(self.model, CCNN):
            self._raise_unsupported(call)
        if not self.structure.memory_channels and call != "windows":
            warn_caller("This fit has no memory, so its kernels are zero. Fit CCNN(window=...).")
        check_count("level", level, 0, self.structure.level_count - 1)
        return Kernels(self.structure, self.layout, self.parameters, level or 0)
