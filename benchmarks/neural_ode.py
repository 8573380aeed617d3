"""The workload of the speed benchmarks: a loss and gradient of a neural ODE."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pyccnn import Solver
from pyccnn.data.grid import Grid
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.selection import select_engine
from pyccnn.models.neural.structure import Structure


@dataclass
class Workload:
    """Two tanh layers and a linear one with no bias. The loss is the squared error at each sample.

    The network reads `[states; memory; inputs]`. Inputs have a linear hold, and each has a memory
    of `order` polynomials over a window of 1. With a `tolerance`, steps adapt.

    `layers` holds `(weights, bias)`, with weights of shape (inputs, outputs). `x` has shape
    (batch, states and memory); `targets` and `u` have (steps + 1, batch, channels).
    """

    states: int
    width: int
    batch: int
    precision: str = "float32"
    inputs: int = 0
    order: int = 0
    tolerance: float | None = None
    steps = 100
    dt = 1 / 32

    def __post_init__(self):
        rng, total_state_count = np.random.default_rng(0), self.states + self.order * self.inputs
        widths = total_state_count + self.inputs, self.width, self.width, self.states
        self.layers = [
            (rng.standard_normal((rows, columns)) / rows**0.5, 0.1 * rng.standard_normal(columns))
            for rows, columns in pairwise(widths)
        ]
        self.x = rng.standard_normal((self.batch, total_state_count))
        # Zero memory keeps torchdiffeq's RK4 (the 3/8 rule) close to the classical RK4.
        self.x[:, self.states :] = 0
        self.targets = rng.standard_normal((self.steps + 1, self.batch, self.states))
        phases = rng.uniform(0, 2 * np.pi, (self.batch, self.inputs))
        self.u = np.sin(3 * self.dt * np.arange(self.steps + 1)[:, None, None] + phases)

    def build_gradient_function(self, engine="embedded", solver="Tsit5"):
        """Return a function that computes the gradient, layer by layer and weights before bias."""
        structure = Structure(
            output_count=self.states,
            input_count=self.inputs,
            hidden_count=0,
            widths=(self.width, self.width),
            order=self.order or 1,
            window=1.0,
            rate=1.0,
            output_memory=False,
            input_memory=self.order > 0,
        )
        p = np.zeros(structure.parameter_count)
        weights, indices = (
            structure.split_parameters(p),
            structure.split_parameters(np.arange(len(p))),
        )
        for name, (matrix, bias) in zip(("layer0", "layer1"), self.layers, strict=False):
            weights[name][:] = np.vstack([bias, matrix])
        weights["output"][:] = self.layers[2][0]
        parts = [np.roll(indices[name], -1, axis=0) for name in ("layer0", "layer1")]
        order = np.concatenate([part.ravel() for part in (*parts, indices["output"])])
        nodes = np.arange(self.batch * (self.steps + 1))
        u = np.stack([self.u, np.diff(self.u, axis=0, append=self.u[-1:])], axis=3)
        grid = Grid(
            self.dt * (nodes % (self.steps + 1)),
            u.swapaxes(0, 1).reshape(len(nodes), self.inputs, 2),
            self.targets.swapaxes(0, 1).reshape(-1, self.states),
            np.split(nodes, self.batch),
        )
        solver = Solver(solver, self.tolerance, self.tolerance)
        segments, backend = (
            Segments.from_states(grid.first_nodes, grid.last_nodes, self.x),
            select_engine(engine, solver),
        )
        problem = Problem(
            backend,
            structure.to_request(),
            grid,
            segments,
            solver,
            self.dt,
            precision=self.precision,
        )
        problem.set_dense_output(True)  # as training does
        return lambda: problem.compute_loss_gradient(p)[1][order]
