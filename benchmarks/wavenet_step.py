"""Time a training step of the plain WaveNet stack against PyTorch's. It needs torch.

    python benchmarks/wavenet_step.py [--rounds 10]

A step is the loss, its gradient and Adam's update, in Float32, for 8 layers of 32 filters and a
128-unit head on 64 series of 512 samples. Both libraries use PYCCNN_THREADS threads, start from the
same weights, and must agree on the gradient.
"""

import argparse
import os
import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

from pyccnn import Series, WaveNet
from pyccnn.data.layout import Layout
from pyccnn.engines.embedded.process import get_thread_count
from pyccnn.engines.selection import EMBEDDED
from pyccnn.models.wavenet.problem import WaveNetProblem, build_segments
from pyccnn.optimize.optimizers import run_optimizer
from pyccnn.training.objective import SegmentObjective

BATCH_SIZE, LENGTH, STEP_COUNT = 64, 512, 12
MODEL = WaveNet(
    filters=32,
    dilations=2 ** np.arange(8),
    head=128,
    gated=False,
    residual=False,
    skip=False,
    quantiles=[0.5],
    horizon=1,
    rescale=False,
)


def build_torch_network(weights):
    layers = []
    for n, matrix in enumerate(weights.values()):
        taps, dilation = (2, MODEL.dilations[n]) if n < len(MODEL.dilations) else (1, 1)
        kernel = matrix[1:].reshape(taps, -1, matrix.shape[1]).T
        layer = nn.Conv1d(kernel.shape[1], len(kernel), taps, dilation=dilation)
        layer.load_state_dict({"weight": torch.tensor(kernel), "bias": torch.tensor(matrix[0])})
        layers += [nn.ConstantPad1d((dilation, 0), 0)] * (taps - 1) + [layer, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def get_torch_gradient(network):
    layers = [layer for layer in network if isinstance(layer, nn.Conv1d)]
    parts = [part for n in layers for part in (n.bias.grad.numpy(), n.weight.grad.numpy().T)]
    return np.concatenate([part.ravel() for part in parts])


class TimedObjective(SegmentObjective):
    """Records each step's start time, and skips the loss of progress reports."""

    def compute_gradient(self, p, batch_size=None):
        self.timestamps.append(time.perf_counter())
        return super().compute_gradient(p, batch_size)

    def compute_loss(self, p):
        return 0.0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    rounds, rng = parser.parse_args().rounds, np.random.default_rng(0)
    y = rng.standard_normal((BATCH_SIZE, LENGTH))
    records = [Series(np.arange(LENGTH), row) for row in y]
    layout = Layout.from_records(records, scale=False)
    structure, grid = MODEL.build_structure(layout), layout.build_grid(records)
    p = structure.initialize_parameters(rng)

    torch.set_num_threads(get_thread_count())
    network, targets = (
        build_torch_network(structure.split_parameters(p)),
        torch.tensor(y[:, None]).float(),
    )
    x = nn.functional.pad(torch.cat([targets, torch.ones_like(targets)], 1), (1, -1))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def time_torch_step():
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.l1_loss(network(x), targets).backward()
        optimizer.step()
        return time.perf_counter() - start

    segments = build_segments(structure, grid, np.zeros((BATCH_SIZE, 1), dtype=int), LENGTH)
    times = {"pyccnn": [], "PyTorch": []}
    with WaveNetProblem(
        EMBEDDED, structure.to_request(), grid, segments, {}, 1.0, precision="float32"
    ) as problem:
        objective = TimedObjective(problem, rng)
        objective.timestamps = []
        time_torch_step()
        actual, expected = objective.compute_gradient(p)[1], get_torch_gradient(network)
        difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert difference < 1e-3, difference
        for _ in range(rounds):
            objective.timestamps = []
            with threadpool_limits(1, "blas"):
                run_optimizer(
                    "adam",
                    objective,
                    p,
                    STEP_COUNT + 1,
                    lambda *_: None,
                    learning_rate=1e-3,
                    batch_size=BATCH_SIZE,
                )
            times["pyccnn"] += np.diff(objective.timestamps).tolist()
            times["PyTorch"] += [time_torch_step() for _ in range(STEP_COUNT)]
    print(
        f"{get_thread_count()} threads, load {os.getloadavg()[0]:.1f}; "
        f"gradients differ by {difference:.0e}"
    )
    for name, seconds in times.items():
        print(
            f"{name:8} best {1e3 * min(seconds):.1f} ms, median {1e3 * np.median(seconds):.1f} ms"
        )
    print(f"ratio of the best {min(times['PyTorch']) / min(times['pyccnn']):.2f}")


if __name__ == "__main__":
    main()
