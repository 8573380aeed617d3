"""One gradient of a neural ODE: both engines beside plain DiffEqFlux with Zygote.

An 8-64-64-8 tanh network, a batch of 64, 100 fixed Tsit5 steps, Float32. Each backend runs in a
new process, and is timed from its start to its first gradient, and then warm.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

START_TIME = time.perf_counter()

import numpy as np  # noqa: E402
from neural_ode import Workload  # noqa: E402

DIFFEQFLUX_SOURCE = """
using ComponentArrays, DiffEqFlux, Lux, OrdinaryDiffEq, Random, Zygote
function prepare(weights, x, targets, dt)
    net = Chain(Dense(8, 64, tanh), Dense(64, 64, tanh), Dense(64, 8; use_bias = false))
    steps = size(targets, 3) - 1
    node = NeuralODE(net, (0f0, steps * dt), Tsit5(); adaptive = false, dt, saveat = dt)
    ps, st = Lux.setup(Xoshiro(0), node)
    ps = ComponentArray(weights, getaxes(ComponentArray(ps)))
    loss(ps) = sum(abs2, Array(first(node(x, ps, st))) .- targets)
    return () -> getdata(only(Zygote.gradient(loss, ps)))
end
(w, x, y, dt) -> prepare(Array{Float32}(w), Array{Float32}(x), Array{Float32}(y), Float32(dt))
"""


def run_benchmark(backend, path):
    workload = Workload(8, 64, 64)
    if backend != "DiffEqFlux":
        gradient = workload.build_gradient_function(backend)
    else:
        from juliacall import Main

        layers = [np.append(w, b) for w, b in workload.layers[:2]] + [workload.layers[2][0].ravel()]
        peer_gradient = Main.seval(DIFFEQFLUX_SOURCE)(
            np.concatenate(layers), workload.x.T, workload.targets.T, workload.dt
        )

        def gradient():
            return np.array(peer_gradient())

    np.save(path, gradient())
    first, times = time.perf_counter() - START_TIME, []
    for _ in range(20):
        start_time = time.perf_counter()
        gradient()
        times.append(time.perf_counter() - start_time)
    print(first, min(times))


def main():
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        # The first run of each engine only precompiles the package.
        for backend in "sciml", "embedded", "DiffEqFlux", "sciml", "embedded":
            path = Path(directory) / f"{backend}.npy"
            process = subprocess.run(
                [sys.executable, __file__, backend, path], stdout=subprocess.PIPE, check=True
            )
            results[backend] = *map(float, process.stdout.split()[-2:]), np.load(path)
    peer_first, peer_warm, expected = results.pop("DiffEqFlux")
    print(f"DiffEqFlux: first {peer_first:.1f} s, warm {1e3 * peer_warm:.1f} ms")
    for backend, (first, warm, actual) in results.items():
        difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert difference < 1e-3, f"the gradients differ by {difference:.1e}"
        print(
            f"{backend}: first {first:.1f} s ({peer_first / first:.1f}x), warm {1e3 * warm:.1f} ms "
            f"({peer_warm / warm:.1f}x); gradients agree to {difference:.1e}"
        )


if __name__ == "__main__":
    run_benchmark(*sys.argv[1:]) if len(sys.argv) > 1 else main()
