"""The sizes and the parameter vector of a neural model, as `models/neural.jl` lays them out."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from pyccnn import thresholds
from pyccnn.data.arrays import Array, Indices
from pyccnn.engines.messages import NeuralRequest, build_parameter_blocks
from pyccnn.systems.parameters import ParameterLayout, Shapes, build_mlp_shapes


@dataclass(frozen=True)
class Structure(ParameterLayout):
    """A resolved neural model, with time in sample intervals."""

    output_count: int
    input_count: int
    hidden_count: int
    widths: tuple[int, ...]
    order: int
    window: float
    rate: float
    output_memory: bool
    input_memory: bool
    level_count: int = 1
    time_degree: int = 0
    duration: float = 1.0
    learn_window: bool = False
    readout_width: int = 0
    feedthrough_count: int = 0
    affine: bool = False
    bare: bool = False
    delay: bool = False
    direct_input: bool = True
    kernel_order: int = 64
    # A Lux model in place of the layers: its key in the engine, and its parameter count.
    network: tuple[int, int] | None = None

    @property
    def learned_state_count(self) -> int:
        return self.output_count + self.hidden_count

    @property
    def memory_channels(self) -> list[int]:
        """The channels of `[y; u]` whose memory is part of the state."""
        kept = [self.output_memory] * self.output_count + [self.input_memory] * self.input_count
        return [channel for channel, keep in enumerate(kept) if keep]

    @property
    def state_count(self) -> int:
        return self.learned_state_count + self.order * len(self.memory_channels) * self.level_count

    @property
    def feature_count(self) -> int:
        """The length of `a`, which the linear part and the network read."""
        memory_count = self.state_count - self.learned_state_count
        return self.state_count + self.input_count + self.time_degree * memory_count

    def get_memory_rows(self) -> Indices:
        """Return the memory rows of a matrix that reads `a`, by (degree, level, channel, order)."""
        shape = (1 + self.time_degree, self.level_count, len(self.memory_channels), self.order)
        rows = 1 + self.learned_state_count + np.arange(math.prod(shape)).reshape(shape)
        rows[1:] += self.input_count
        return rows

    def get_shapes(self) -> Shapes:
        shapes = build_mlp_shapes(self.feature_count, self.learned_state_count, self.widths)
        channels = len(self.memory_channels)
        if self.network:
            shapes["network"] = (self.network[1], 1)
        memory_count = self.order * (self.output_count + self.input_count) * self.level_count
        context_size = self.output_count + memory_count + self.feedthrough_count
        shapes["encoder"] = (1 + context_size, self.learned_state_count)
        for level in range(1, self.level_count):
            shapes[f"gate{level}"] = (1 + channels * self.order, 2 * channels)
        if self.readout_width or self.feedthrough_count:
            row_count = 1 + self.learned_state_count + self.feedthrough_count
            shapes["readout.linear"] = (row_count, self.output_count)
        if self.readout_width:
            shapes["readout.layer"] = (1 + self.learned_state_count, self.readout_width)
            shapes["readout.output"] = (self.readout_width, self.output_count)
        return shapes | ({"log_windows": (channels, 1)} if self.learn_window else {})

    def compute_windows(self, parameters: Array) -> Array:
        """Return the window of each output and input, shape (levels, channels)."""
        windows = np.full(self.output_count + self.input_count, self.window)
        if self.learn_window:
            log_windows = self.split_parameters(parameters)["log_windows"]
            windows[self.memory_channels] *= np.exp(log_windows[:, 0])
        return np.outer(2.0 ** np.arange(self.level_count), windows)

    def compute_linear_poles(self, parameters: Array) -> NDArray[np.complexfloating]:
        """Return the eigenvalues of the linear part's feedback among the learned states."""
        matrix = self.split_parameters(parameters)["linear"][1 : 1 + self.learned_state_count]
        return self.rate * np.linalg.eigvals(matrix).astype(complex)

    def build_projection(self) -> Any:
        """Return the sparse projection onto the parameter constraints, or None without any."""
        is_unconstrained = self.direct_input and self.kernel_order >= self.order
        if is_unconstrained and not (
            self.affine or self.bare or self.delay or self.feedthrough_count
        ):
            return None
        groups, rows = np.arange(self.parameter_count), self.get_memory_rows()
        inputs = 1 + self.state_count + np.arange(self.input_count)
        for name, matrix in self.split_parameters(groups).items():
            if name == "readout.linear" and not self.readout_width:
                matrix[: 1 + self.learned_state_count] = -1
            if name not in ("linear", "layer0"):
                continue
            if self.delay:  # equal weights read Σ cᵢ, the far end of the window
                matrix[rows] = matrix[rows[..., :1]]
            matrix[rows[..., self.kernel_order :]] = -1
            if self.bare:
                matrix[1 : 1 + self.learned_state_count] = -1
            if self.bare or not self.direct_input:
                matrix[inputs] = -1
            if self.affine and name == "layer0":
                matrix[inputs] = matrix[rows[:, :, self.output_count * self.output_memory :]] = -1
        free = np.flatnonzero(groups >= 0)
        weights = np.bincount(groups[free])[groups[free]] ** -0.5
        basis = sparse.csr_array((weights, (free, groups[free])), shape=(len(groups),) * 2)
        return basis @ basis.T

    def compute_metric(self, contexts: Array) -> Array:
        """Return the mean square of each parameter's feature, where that is far from one.

        Over a short window a smooth signal hardly changes, so its trend needs large weights.
        """
        metric = np.ones(self.parameter_count)
        if self.order > 1:
            columns = slice(self.output_count, contexts.shape[1] - self.feedthrough_count)
            memories = contexts[:, columns].reshape(len(contexts), -1, self.order)
            trends = np.clip(10 * np.mean(memories[:, :, 1] ** 2, axis=0), 1e-6, 1)
            rows = self.split_parameters(metric)["encoder"][1:][columns]
            rows.reshape(len(trends), self.order, -1)[:, 1:] = trends[:, None, None]
        return metric

    def build_decay_weights(self) -> Array:
        """Return each parameter's relative weight decay."""
        decay, low = np.ones(self.parameter_count), thresholds.LINEAR_WEIGHT_DECAY
        weights = self.split_parameters(decay)
        weights["linear"][: 1 + self.learned_state_count] = low
        weights["linear"][1 + self.state_count :][: self.input_count] = low
        weights.get("log_windows", np.zeros(0))[:] = low
        return decay

    def build_decay_target(self, start: Array) -> Array:
        """Return the target of weight decay: `start` for the hidden layers, and otherwise zero.

        At zero, a hidden unit's gradient would vanish permanently.
        """
        target = start.copy()
        for name, matrix in self.split_parameters(target).items():
            matrix *= "layer" in name
        return target

    def initialize_parameters(self, rng: np.random.Generator) -> Array:
        """Return a stable linear system, weakly coupled so that every weight has a gradient."""
        parameters = np.zeros(self.parameter_count)
        weights = self.split_parameters(parameters)
        for name, matrix in weights.items():
            gain = 0.7 if "layer" in name else 0.01 if "output" in name else 0.05
            if name != "log_windows":
                matrix[:] = gain * rng.standard_normal(matrix.shape) / math.sqrt(len(matrix))
            if "layer" in name:
                matrix[0] = 0.5 * rng.standard_normal(matrix.shape[1])
        state_matrix = weights["linear"][1 : 1 + self.learned_state_count]
        # A skew-symmetric coupling makes the hidden states observable, and preserves stability.
        coupling = np.triu(rng.standard_normal(state_matrix.shape), 1) / math.sqrt(
            len(state_matrix)
        )
        coupling[: self.output_count, : self.output_count] = 0
        state_matrix += coupling - coupling.T - 0.5 * np.eye(len(state_matrix))
        if self.bare and self.output_memory and not self.delay:
            # Σ (-1)ⁱ cᵢ is the present output, which the bare form can read in no other way.
            for output, rows in enumerate(self.get_memory_rows()[0, 0, : self.output_count]):
                weights["linear"][rows, output] -= 0.5 * (-1) ** np.arange(self.order)
        projection = self.build_projection()
        return parameters if projection is None else projection @ parameters

    def build_decaying_parameters(self) -> Array:
        """Return the system `dx/dt = -rate * x`."""
        parameters, count = np.zeros(self.parameter_count), self.learned_state_count
        self.split_parameters(parameters)["linear"][1 : 1 + count] = -np.eye(count)
        return parameters

    def to_request(self) -> NeuralRequest:
        """Return the message from which an engine constructs the system."""
        return {
            "kind": "neural",
            "parameter_blocks": build_parameter_blocks(self.get_shapes().values()),
            "output_count": self.output_count,
            "input_count": self.input_count,
            "hidden_count": self.hidden_count,
            "widths": self.widths,
            "order": self.order,
            "window": self.window,
            "rate": self.rate,
            "output_memory": self.output_memory,
            "input_memory": self.input_memory,
            "level_count": self.level_count,
            "degree": self.time_degree,
            "duration": self.duration,
            "learn_window": self.learn_window,
            "readout_width": self.readout_width,
            "feedthrough": self.feedthrough_count > 0,
            "network_key": self.network[0] if self.network else 0,
        }
