"""The Continuous CNN and the neural ODE.

Both have the state `[y; hidden; memory]`, and with `a` for the state and the input,

    d[y; hidden]/dt = rate * (linear(a) + network(a))

The initial state is a linear map of the measured history, so hidden states need no measurements.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from pyccnn import thresholds
from pyccnn._validation import check_count, check_positive
from pyccnn.data.layout import Layout
from pyccnn.data.statistics import DataStatistics
from pyccnn.errors import SettingError
from pyccnn.models.neural.structure import Structure
from pyccnn.systems.model import Model


@dataclass(frozen=True, kw_only=True, repr=False)
class NeuralModel(Model):
    """The settings that `CCNN` and `NeuralODE` share."""

    window: float | None = None
    order: int | None = None
    width: int | None = None
    hidden: int | None = None
    depth: int = 1
    rate: float | None = None
    affine: bool | None = None
    readout: int | None = None
    feedthrough: bool | None = None
    network: Any = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self._check_flags()
        check_positive("window", self.window)
        check_positive("rate", self.rate)
        check_count("order", self.order, 1, 64)
        check_count("width", self.width, 0, 4096)
        check_count("hidden", self.hidden, 0, 1024)
        check_count("depth", self.depth, 0, 32)
        check_count("readout", self.readout, 0, 4096)
        if self.network is not None and not callable(self.network):
            raise SettingError(f"network must be a Lux model or build one, not {self.network!r}.")
        if self.network is not None and (self.width or self.affine):
            raise SettingError("network replaces the layers, so omit width and affine.")

    def __repr__(self) -> str:
        settings = []
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            is_off = name in ("affine", "readout", "feedthrough") and not value
            if name != "network" and value != setting.default and not is_off:
                settings.append(f"{name}={f'{value:.6g}' if isinstance(value, float) else value}")
        return f"{type(self).__name__}({', '.join(settings)})"

    @property
    def sciml_requirement(self) -> str | None:
        return None if self.network is None else "a Lux network"

    def resolve_defaults(self, layout: Layout, statistics: DataStatistics) -> Self:
        """Return a copy in which each None is replaced by a heuristic default."""
        flags = [getattr(self, name, False) for name in ("input_memory", "output_memory")]
        has_memory = any(flag is not False for flag in flags)
        window = statistics.memory_window if has_memory else statistics.encoder_window
        window = self.window or layout.interval * window
        is_small = has_memory and len(layout.scales) <= thresholds.MAX_HIGH_ORDER_CHANNEL_COUNT
        order = min((self.hidden or 0) // layout.output_count + 2, thresholds.MAX_DEFAULT_ORDER)
        max_order = max(thresholds.HIGH_ORDER if is_small else thresholds.LOW_ORDER, order)
        duration = statistics.duration * layout.interval
        return self.fill_defaults(
            window=window,
            order=int(np.clip(round(window / layout.interval) + 1, 2, max_order)),
            width=0 if self.network is not None else statistics.default_width,
            hidden=0 if getattr(self, "bare", False) else layout.output_count,
            rate=statistics.characteristic_frequency / layout.interval,
            affine=False,
            readout=0,
            feedthrough=False,
            output_memory=not (self.readout or self.feedthrough),
            input_memory=True,
            duration=duration if getattr(self, "time_degree", 0) else None,
        )

    def _get_memory_fields(self, layout: Layout) -> dict[str, Any]:
        return {"output_memory": False, "input_memory": False}

    def build_structure(self, layout: Layout) -> Structure:
        window, order, width, hidden = self.window, self.order, self.width, self.hidden
        if window is None or order is None or width is None or hidden is None or not self.rate:
            raise SettingError(f"{self} has settings that are None. Fit it first.")
        return Structure(
            output_count=layout.output_count,
            input_count=layout.input_count,
            hidden_count=int(hidden),
            widths=(int(width),) * self.depth if width else (),
            order=int(order),
            window=float(window / layout.interval),
            rate=float(self.rate * layout.interval),
            readout_width=int(self.readout or 0),
            feedthrough_count=layout.input_count * bool(self.feedthrough),
            affine=bool(self.affine),
            **self._get_memory_fields(layout),
        ).check_size("width, depth, hidden or order")


@dataclass(frozen=True, kw_only=True, repr=False)
class CCNN(NeuralModel):
    """A Continuous CNN: an ODE driven by learned convolutions over the recent past.

    The memory of a signal `s` is `v(t, τ) = s(t - τ)` for `τ` up to `window`, which solves the
    transport PDE `∂v/∂t + ∂v/∂τ = 0`. A setting of None is chosen from the data: by model
    selection if `width` or `hidden` is None, and otherwise by a heuristic.

    Args:
        window: The length of the kernels, in the data's time unit.
        order: Legendre polynomials per memory: about 4, plus 4 for each cycle within the window.
        width: `tanh` units in each layer of the network. With 0 the dynamics are linear.
        hidden: States besides the outputs and the memory.
        depth: Layers of the network.
        rate: The characteristic frequency of the dynamics, in radians per time unit.
        affine: Whether the inputs bypass the network, and so enter linearly.
        readout: `tanh` units of a map from the state to the outputs. With 0 the outputs are states.
        feedthrough: Whether the outputs have a term that is linear in the current inputs.
        network: A Lux model that replaces the `tanh` layers, or a function that builds one from
            the input and output counts. It needs the SciML engine.
        output_memory, input_memory: Whether the outputs and the inputs have a memory.
        kernel_order: Polynomials per kernel, up to `order`. The signals' bandwidth limits how many
            are identifiable.
        levels: Stacked convolutions, gated and residual. The window doubles at each.
        time_degree: The degree of each kernel `K(τ, t)` in the time since the record's start.
        duration: The time span to which those polynomials are scaled.
        learn_window: Whether each channel's window is fitted, starting from `window`.
        delay: Whether the dynamics read only the end of each window, `s(t - window)`.
        direct_input: Whether the dynamics also read the current input. For a smooth input that
            equals an impulse in the kernel, so disable it to identify a kernel.
        bare: The paper's form `dy/dt = f(m(t, T))`, in which `f` reads only the convolutions.

    Raises:
        SettingError: A setting is out of range, or conflicts with another.
    """

    output_memory: bool | None = None
    input_memory: bool | None = None
    kernel_order: int | None = None
    levels: int = 1
    time_degree: int = 0
    duration: float | None = None
    learn_window: bool = False
    delay: bool = False
    direct_input: bool = True
    bare: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("kernel_order", self.kernel_order, 1, self.order or 64)
        if self.delay and self.kernel_order:
            raise SettingError("delay=True reads every polynomial, so omit kernel_order.")
        check_count("levels", self.levels, 1, 24)
        check_count("time_degree", self.time_degree, 0, 16)
        check_positive("duration", self.duration)
        if (self.readout or self.feedthrough) and self.output_memory:
            raise SettingError(
                "output_memory=True needs readout=0 and no feedthrough: only states have a memory."
            )
        if self.bare and (self.hidden or self.readout or self.feedthrough):
            raise SettingError("bare=True needs hidden=0 and readout=0, and no feedthrough.")
        if self.network is not None and self._is_restricted:
            raise SettingError("network excludes bare, delay, kernel_order and direct_input=False.")

    @property
    def requests_memory(self) -> bool:
        forms = self.levels > 1 or self.time_degree or self.learn_window or self._is_restricted
        return bool(self.window or self.order or forms)

    @property
    def _is_restricted(self) -> bool:
        return bool(self.bare or self.delay or self.kernel_order or not self.direct_input)

    def _get_memory_fields(self, layout: Layout) -> dict[str, Any]:
        has_memory = self.output_memory or (self.input_memory and layout.input_names)
        if not has_memory and (self.levels > 1 or self.learn_window or self.bare):
            raise SettingError(f"{self} has no memory channel. Set output_memory=True.")
        return {
            "output_memory": bool(self.output_memory),
            "input_memory": bool(self.input_memory),
            "level_count": int(self.levels),
            "time_degree": int(self.time_degree),
            "duration": float((self.duration or layout.interval) / layout.interval),
            "learn_window": bool(self.learn_window),
            "direct_input": bool(self.direct_input),
            "kernel_order": int(self.kernel_order or 64),
            "bare": bool(self.bare),
            "delay": bool(self.delay),
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class NeuralODE(NeuralModel):
    """An ODE whose right-hand side is a network of the outputs, hidden states and inputs.

    It takes the settings of `CCNN` up to `network`. `window` and `order` describe only the measured
    history from which its initial state is estimated.
    """
