"""The latent ODE: a hidden state with a Gaussian initial value, a decoder and noise."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyccnn import thresholds
from pyccnn._validation import check_choice, check_count, check_positive
from pyccnn.data.arrays import Array
from pyccnn.data.grid import Grid
from pyccnn.data.layout import Layout
from pyccnn.data.statistics import DataStatistics
from pyccnn.engines.messages import LatentRequest, build_parameter_blocks
from pyccnn.errors import SettingError
from pyccnn.models.neural.structure import Structure
from pyccnn.systems.model import Model
from pyccnn.systems.parameters import ParameterLayout, Shapes, build_mlp_shapes

# The encoders' moving averages for each channel, as in the Julia package.
TIME_SCALE_COUNT = 4


@dataclass(frozen=True)
class LatentStructure(ParameterLayout):
    """A resolved latent ODE, in sample intervals. The outputs of `dynamics` are `z`."""

    dynamics: Structure
    channel_count: int
    decoder_widths: tuple[int, ...]
    log_std_range: float
    unit_count: int
    has_flow: bool
    span: float

    @property
    def latent_count(self) -> int:
        return self.dynamics.learned_state_count

    def get_shapes(self) -> Shapes:
        channels, units, latent = self.channel_count, self.unit_count, self.latent_count
        features = self.dynamics.state_count + self.dynamics.input_count
        shapes = build_mlp_shapes(features, latent, self.dynamics.widths, "field.")
        shapes |= build_mlp_shapes(latent, 2 * channels, self.decoder_widths, "decoder.")
        shapes |= build_mlp_shapes(0, channels, (), "level.")
        for encoder, prior_size in (("prior", 0), ("posterior", 2 * latent)):
            shared = units + self.dynamics.input_count + 1
            shapes |= build_mlp_shapes(shared + 2 * channels, 2 * units, (), f"{encoder}.cell.")
            if self.has_flow:
                shapes |= build_mlp_shapes(units, units, (units,), f"{encoder}.flow.")
            features = shared + (TIME_SCALE_COUNT + 1) * channels + prior_size
            shapes |= build_mlp_shapes(features, 2 * latent, (units,), f"{encoder}.head.")
        return shapes

    def compute_noise_std(self, parameters: Array) -> Array:
        """Return the baseline standard deviation of each channel's noise."""
        return np.exp(self.split_parameters(parameters)["level.linear"][0])

    def build_baseline_parameters(self) -> Array:
        """Return the target of weight decay: each channel stays at its moving average."""
        parameters, units = np.zeros(self.parameter_count), self.unit_count
        weights = self.split_parameters(parameters)
        diagonal = np.arange(min(self.latent_count, self.channel_count))
        weights["decoder.linear"][1 + diagonal, diagonal] = 1
        weights["level.linear"][:] = -0.5
        for encoder in ("prior", "posterior"):
            weights[f"{encoder}.cell.linear"][0, :units] = -np.linspace(0, 2, units)
            head = weights[f"{encoder}.head.linear"]
            head[0, self.latent_count :] = -1
            for scale in range(2):
                head[1 + units + scale * self.channel_count + diagonal, diagonal] = 1
        return parameters

    def initialize_parameters(self, rng: np.random.Generator) -> Array:
        """Return the baseline, perturbed so that every weight has a gradient."""
        parameters = self.build_baseline_parameters()
        for name, matrix in self.split_parameters(parameters).items():
            gain = 0.7 if "layer" in name or "cell" in name else 0.1
            matrix += gain * rng.standard_normal(matrix.shape) / math.sqrt(len(matrix))
            if name == "field.linear":
                matrix[1 : 1 + self.latent_count] -= 0.1 * np.eye(self.latent_count)
        return parameters

    def to_request(self) -> LatentRequest:
        return {
            "kind": "latent",
            "parameter_blocks": build_parameter_blocks(self.get_shapes().values()),
            "dynamics": self.dynamics.to_request(),
            "channel_count": self.channel_count,
            "decoder_widths": self.decoder_widths,
            "log_std_range": self.log_std_range,
            "unit_count": self.unit_count,
            "has_flow": self.has_flow,
            "rate": self.dynamics.rate,
            "span": self.span,
        }


@dataclass(frozen=True, kw_only=True)
class LatentODE(Model):
    """A generative model of many short, irregular, partly observed records.

        z(t₀) ~ Normal(encoder(observations))
        dz/dt = rate * (linear(a) + network(a)),   a = [z; memory; u]
        y(t) ~ Normal(decoder(z(t)))

    After Rubanova, Chen and Duvenaud (2019). One encoder reads the observations up to `t₀`, for
    forecasts; a second corrects it by the later ones, for smoothing and for training by the
    evidence lower bound. A setting of None is chosen from the data.

    Args:
        latent: The number of states in `z`.
        encoder: "ode-rnn", whose hidden state follows an ODE between observations, or "rnn".
        units: The size of each encoder's hidden state.
        width, depth: `tanh` units in each layer of the dynamics' network, and its layers.
        decoder_width: `tanh` units in the decoder. With 0 it is linear.
        noise: "varying" lets the state scale each channel's noise by a factor from 1/e to e.
            "constant" learns one level for each channel.
        span: The maximum length of an encoder's input and a training segment, in the data's unit.
        rate: The characteristic frequency of the dynamics, in radians per time unit.
        window, order: With a `window`, the dynamics have the memory of a `CCNN`, of both `z` and
            the inputs.

    Raises:
        SettingError: A setting is out of range.
    """

    latent: int | None = None
    encoder: str = "ode-rnn"
    units: int = 16
    width: int = 32
    depth: int = 1
    decoder_width: int = 0
    noise: str = "varying"
    span: float | None = None
    rate: float | None = None
    window: float | None = None
    order: int = 4

    def __post_init__(self) -> None:
        check_choice("encoder", self.encoder, ("ode-rnn", "rnn"))
        check_choice("noise", self.noise, ("varying", "constant"))
        for name in ("span", "rate", "window"):
            check_positive(name, getattr(self, name))
        check_count("latent", self.latent, 1, 1024)
        limits = {"units": (1, 1024), "width": (0, 4096), "depth": (0, 32)}
        limits |= {"decoder_width": (0, 4096), "order": (1, 64)}
        for name, (minimum, maximum) in limits.items():
            if getattr(self, name) is None:
                raise SettingError(f"{name} cannot be None. Omit it for the default.")
            check_count(name, getattr(self, name), minimum, maximum)

    def resolve_defaults(self, layout: Layout, grid: Grid) -> Self:
        durations = grid.t[grid.last_nodes]
        time_count = (~np.isnan(grid.y)).any(1).sum()
        max_span = thresholds.MAX_SPAN_TIME_COUNT * durations.sum() / time_count
        span = self.span or layout.interval * float(min(durations.max(), max_span))
        rate = DataStatistics.from_grid(grid).characteristic_frequency / layout.interval
        return self.fill_defaults(
            latent=layout.output_count + max(4, min(layout.output_count, 16)),
            span=span,
            rate=min(rate, thresholds.MAX_SPAN_RADIANS / span),
        )

    def build_structure(self, layout: Layout) -> LatentStructure:
        if self.latent is None or self.span is None or self.rate is None:
            raise SettingError(f"{self} has settings that are None. Fit it first.")
        if self.rate * self.span > 1000:
            raise SettingError(
                f"rate * span is {self.rate * self.span:.3g} radians; the limit is 1000. Both are "
                "in the data's time unit. Lower one of them."
            )
        dynamics = Structure(
            output_count=int(self.latent),
            input_count=layout.input_count,
            hidden_count=0,
            widths=(int(self.width),) * self.depth if self.width else (),
            order=int(self.order),
            window=float((self.window or self.span) / layout.interval),
            rate=float(self.rate * layout.interval),
            output_memory=self.window is not None,
            input_memory=self.window is not None,
        )
        return LatentStructure(
            dynamics,
            channel_count=layout.output_count,
            decoder_widths=(int(self.decoder_width),) if self.decoder_width else (),
            log_std_range=float(self.noise == "varying"),
            unit_count=int(self.units),
            has_flow=self.encoder == "ode-rnn",
            # The tolerance keeps rounding from deciding whether a whole record fits.
            span=float(self.span / layout.interval) * (1 + 1e-6),
        ).check_size("latent, units, width, depth or order")
