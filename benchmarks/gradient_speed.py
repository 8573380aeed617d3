"""One loss and gradient of a neural ODE: pyccnn beside diffrax, `jax.lax.scan` and torchdiffeq.

    pip install '.[peers]'
    python benchmarks/gradient_speed.py [--variants plain memory] [--avx2] [--plot FILE]

Two tanh layers and 100 samples, on all cores. diffrax is compared on Tsit5, and the other two on
RK4 with fixed steps. The gradients must agree, and the minimum time is reported.
"""

import argparse
import os
import shlex
import subprocess
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from neural_ode import Workload

from pyccnn.engines import julia
from pyccnn.engines.embedded.process import build_command

SIZES = (2, 16, 1), (4, 32, 64), (8, 64, 64), (16, 128, 256)
VARIANTS = {
    "plain": {},
    "float64": {"precision": "float64"},
    "inputs": {"inputs": 2},
    "memory": {"inputs": 2, "order": 8},
    "adaptive": {"inputs": 2, "tolerance": 1e-5},
    "adaptive-no-input": {"tolerance": 1e-5},
}
PEERS = "diffrax", "lax.scan", "torchdiffeq"


def limit_to_avx2():
    """Limit every library to AVX2. Julia compiles for it in a separate cache."""
    directory = julia.get_cache_directory() / "avx2"
    directory.mkdir(parents=True, exist_ok=True)
    wrapper = directory / "julia"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(julia.find_or_install())} -C haswell "$@"\n')
    wrapper.chmod(0o755)
    os.environ.update(
        PYCCNN_JULIA=str(wrapper),
        PYCCNN_CACHE=str(directory),
        XLA_FLAGS="--xla_cpu_max_isa=AVX2",
        ATEN_CPU_CAPABILITY="avx2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        ONEDNN_MAX_CPU_ISA="AVX2",
    )


def measure_peak_gigaflops():
    arguments, environment = build_command(str(Path(__file__).with_name("peak.jl")))
    return float(subprocess.check_output(arguments, env=environment))


def time_gradient_ms(gradient, expected):
    actual = np.concatenate([np.ravel(part) for part in gradient()])
    difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert difference < 1e-3, f"the gradients differ by {difference:.1e}"
    times, deadline = [], time.perf_counter() + 1
    while len(times) < 5 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        gradient()
        times.append(time.perf_counter() - start_time)
    time.sleep(0.2)  # each library's threads busy-wait after its last call
    return 1e3 * min(times)


def measure_speedups(workload, peak):
    """Print a row of times, and return pyccnn's speedup over each peer."""
    import gradient_peers as peers  # after the environment is set

    groups = [[workload.build_gradient_function(), peers.build_diffrax_gradient(workload)]]
    if not workload.tolerance:
        groups += [
            [
                workload.build_gradient_function(solver="RK4"),
                peers.build_scan_gradient(workload),
                peers.build_torchdiffeq_gradient(workload),
            ]
        ]
    times = [time_gradient_ms(gradient, group[0]()) for group in groups for gradient in group]
    times += [np.nan] * (5 - len(times))
    # Six stages a step; each weight is multiplied and added forwards, back, and for its gradient.
    flop = (
        6 * 6 * workload.steps * workload.batch * sum(matrix.size for matrix, _ in workload.layers)
    )
    peak_fraction = flop / times[0] / 1e6 / peak * (2 if workload.precision == "float64" else 1)
    cells = [f"{ms:.3g}" for ms in times] + ["-" if workload.tolerance else f"{peak_fraction:.0%}"]
    print(f"  {workload.states}, {workload.width}, {workload.batch}", *cells, sep=" | ")
    return times[1] / times[0], times[3] / times[2], times[4] / times[2]


def plot_speedups(ratios, path):
    figure, panels = plt.subplots(2, 3, figsize=(10, 5.5), sharey=True, layout="constrained")
    for panel, (variant, table) in zip(panels.flat, ratios.items(), strict=False):
        for k, (peer, ratio) in enumerate(zip(PEERS, table.T, strict=True)):
            positions = np.arange(len(SIZES)) + 0.29 * (k - 1)
            bars = panel.bar(positions, ratio - 1, 0.27, bottom=1, label=peer)
            labels = [f"{r:.1f}" if r < 10 else f"{r:.0f}" if r > 0 else "" for r in ratio]
            panel.bar_label(bars, labels, fontsize=7)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(range(len(SIZES)), [",".join(map(str, s)) for s in SIZES], fontsize=8)
        panel.set(yscale="log", title=variant)
    panels[0, 0].legend(frameon=False, fontsize=8)
    figure.supxlabel("states, width, batch")
    figure.supylabel("times faster than the peer")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    if arguments.avx2:
        limit_to_avx2()
    peak, ratios = measure_peak_gigaflops(), {}
    print(f"peak: {peak:.0f} GFLOP/s in Float32. Times are in ms.")
    for variant in arguments.variants:
        print(f"{variant} | Tsit5 | diffrax | RK4 | lax.scan | torchdiffeq | fraction of peak")
        table = np.array(
            [measure_speedups(Workload(*size, **VARIANTS[variant]), peak) for size in SIZES]
        )
        for peer, ratio in zip(PEERS, table.T, strict=True):
            if not np.isnan(mean := np.exp(np.log(ratio).mean())):
                print(f"  {peer}: {np.round(ratio, 1)}x, geometric mean {mean:.1f}x")
        ratios[variant] = table
    if arguments.plot:
        plot_speedups(ratios, arguments.plot)


if __name__ == "__main__":
    main()
