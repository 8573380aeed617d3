"""What an optimiser knows of the function that it minimises."""

import numpy as np

from pyccnn.data.arrays import Array


class Objective:
    """A function of the parameters `p`. Its value is inf where the model diverges.

    Attributes:
        scales: Each parameter's typical change. Zero holds it fixed.
        bounds: The lower and upper limits.
        rng: The source of minibatches. A checkpoint stores its state.
    """

    scales: Array | float = 1.0
    bounds: tuple[Array | float, Array | float] = (-np.inf, np.inf)
    rng: np.random.Generator | None = None

    def compute_loss(self, p: Array) -> float:
        """Return the value, including the penalty."""
        raise NotImplementedError

    def compute_penalty(self, p: Array) -> float:
        raise NotImplementedError

    def compute_gradient(self, p: Array, batch_size: int | None = None) -> tuple[float, Array]:
        """Return the value and its gradient, or estimates from `batch_size` random examples."""
        raise NotImplementedError

    def compute_normal_equations(self, p: Array) -> tuple[float, Array, Array]:
        """Return the value, half of the gradient, and half of the Gauss-Newton Hessian."""
        raise NotImplementedError


class ScaledObjective(Objective):
    """`objective` as a function of the free parameters' change from `start`, over their scales."""

    def __init__(self, objective: Objective, start: Array) -> None:
        self._objective, self._start = objective, start
        scales = np.broadcast_to(objective.scales, start.shape)
        self._free = np.flatnonzero(scales)
        self._scales, self.origin = scales[self._free], np.zeros(len(self._free))
        lower, upper = ((bound - start)[self._free] / self._scales for bound in objective.bounds)
        self.bounds = lower, upper

    def to_parameters(self, w: Array) -> Array:
        p = self._start.copy()
        p[self._free] += self._scales * w
        return p.clip(*self._objective.bounds)

    def compute_loss(self, p: Array) -> float:
        return self._objective.compute_loss(self.to_parameters(p))

    def compute_gradient(self, p: Array, batch_size: int | None = None) -> tuple[float, Array]:
        value, gradient = self._objective.compute_gradient(self.to_parameters(p), batch_size)
        return value, gradient[self._free] * self._scales

    def compute_normal_equations(self, p: Array) -> tuple[float, Array, Array]:
        value, gradient, hessian = self._objective.compute_normal_equations(self.to_parameters(p))
        hessian = hessian[self._free][:, self._free] * self._scales * self._scales[:, None]
        return value, gradient[self._free] * self._scales, hessian
