"""The commands that install, inspect and demonstrate the engines."""

import argparse
import platform

import numpy as np

import pyccnn
from pyccnn.data.simulated import chirp, chirp_system
from pyccnn.engines import julia
from pyccnn.engines.embedded.process import get_thread_count
from pyccnn.engines.sciml import packages
from pyccnn.engines.selection import EMBEDDED, SCIML


def run_demo(arguments: argparse.Namespace) -> None:
    """Fit a CCNN to a simulated system under one chirp, and test it under another."""
    t = np.linspace(0, 60, 1501)
    train, test = chirp_system(t, chirp(0.02, 2.0, 60)), chirp_system(t[:751], chirp(1.5, 0.1, 30))
    model = pyccnn.CCNN(window=1.0, order=12, width=6, hidden=0, output_memory=False)
    fit = pyccnn.fit(train, model, solver=arguments.solver, engine=arguments.engine)
    print(fit)
    print(f"Test error on another chirp: {fit.score(test, metric='nrmse'):.3%} NRMSE")
    fit.plot(test).savefig(arguments.output, dpi=120)
    print(f"Saved the plot to {arguments.output}")


def run_setup(arguments: argparse.Namespace) -> None:
    """Install and compile the engines, which the first fit does otherwise."""
    EMBEDDED.wait_until_ready()
    print("The embedded engine is ready.")
    if arguments.sciml:
        SCIML.load_lux()
        print("The SciML engine is ready.")


def run_doctor(_: argparse.Namespace) -> None:
    """Report what is installed. This installs nothing."""
    print(f"pyccnn     {pyccnn.__version__}, Python {platform.python_version()}")
    if executable := julia.find_executable():
        print(f"Julia      {'.'.join(map(str, julia.get_version(executable)))} at {executable}")
    else:
        print("Julia      not found; the first fit or `pyccnn setup` installs it")
    print(f"cache      {julia.get_cache_directory()}")
    print(f"threads    {get_thread_count()}")
    status = "installed"
    if packages.get_missing_names():
        status = "not installed; `pyccnn setup --sciml` installs it"
    print(f"SciML      {status}\n           in {packages.get_project_directory()}")
    if versions := packages.get_installed_versions():
        for name in packages.get_required_names():
            print(f"  {name:<36} {versions.get(name, 'missing')}")


def run_solvers(_: argparse.Namespace) -> None:
    """List the solvers by name."""
    print(f"{'name':<38} order  stiff  engines")
    for info in pyccnn.solvers():
        stiff = "yes" if info.stiff else "no"
        print(f"{info.name:<38} {info.order:>5}  {stiff:<5}  {', '.join(info.engines)}")
