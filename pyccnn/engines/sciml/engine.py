"""The SciML engine, which calls Julia through juliacall."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
lazy from juliacall import Base, JuliaError, Main

from pyccnn._logging import log_progress
from pyccnn.data.arrays import Array
from pyccnn.engines import julia
from pyccnn.engines.base import Engine
from pyccnn.engines.catalog import CATALOGUE
from pyccnn.engines.messages import SciMLIntegrator
from pyccnn.engines.protocol import Buffers
from pyccnn.engines.sciml import packages
from pyccnn.engines.solvers import Solver, is_julia
from pyccnn.errors import EngineError, Error, SettingError


@contextmanager
def _translate_julia_errors(error_class: type[Error], prefix: str) -> Iterator[None]:
    try:
        yield
    except JuliaError as error:
        cause = error.exception
        if str(Base.nameof(Base.typeof(cause))) == "UnsupportedSettingError":
            raise SettingError(str(cause.message), code=str(cause.code)) from None
        raise error_class(f"{prefix}: {packages.format_error(error)}") from None


def _check_extension(module: Any, name: str) -> None:
    if Base.get_extension(module, Base.Symbol(name)) is None:
        raise EngineError(f"{name} failed to load. Run `pyccnn doctor` to check the versions.")


def _load_ccnn_module() -> Any:
    packages.load("OrdinaryDiffEq", "OrdinaryDiffEqDefault")
    packages.load("SciMLSensitivity")
    with _translate_julia_errors(EngineError, "Could not load pyccnn's Julia package"):
        Base.push_b(Base.LOAD_PATH, str(julia.PACKAGE_DIRECTORY))
        if not Base.isprecompiled(Base.identify_package("CCNN")):
            log_progress("compiling for SciML. This happens once, and takes minutes.")
        module = Base.require(Main, Base.Symbol("CCNN"))
    _check_extension(module, "CCNNSciMLExt")
    return module


class SciMLEngine(Engine):
    name = "sciml"

    def __init__(self) -> None:
        super().__init__()
        self._module: Any = None
        self._owner = (0, 0)  # The process and thread that started Julia.
        self._algorithm_keys: dict[str, int] = {}
        # By `id`: each object's key, and a reference that prevents reuse of that `id`.
        self._objects: dict[int, tuple[int, Any]] = {}

    @property
    def module(self) -> Any:
        """The Julia module `CCNN`."""
        self.start()
        return self._module

    def start(self) -> None:
        caller = (os.getpid(), threading.get_ident())
        if self._module is None:
            self._module, self._owner = _load_ccnn_module(), caller
        if caller != self._owner:
            raise EngineError(
                "The SciML engine works only in the thread and process that started it; elsewhere "
                "Julia would hang. Use engine='embedded', or spawned processes."
            )

    def load_lux(self) -> None:
        self.start()
        packages.load("Lux", "DiffEqFlux", "ComponentArrays", "Zygote", "ChainRulesCore")
        _check_extension(self.module, "CCNNLuxExt")

    def exchange(self, request: Buffers) -> bytes:
        return bytes(memoryview(self.module.respond(np.frombuffer(b"".join(request), np.uint8))))

    def register_object(self, value: Any) -> int:
        """Return the positive key by which a request can refer to the Julia object `value`."""
        if id(value) not in self._objects:
            key = len(self._objects) + 1
            Base.setindex_b(self.module.OBJECTS, value, key)
            self._objects[id(value)] = key, value
        return self._objects[id(value)][0]

    def build_integrator_request(self, solver: Solver) -> SciMLIntegrator:
        return {
            **solver.to_step_control(),
            "engine": "sciml",
            "algorithm_key": self._register_algorithm(solver),
            "sensealg": solver.sensealg or "GaussAdjoint",
            "limit_step": "dtmax" in solver.options,
        }

    def _register_algorithm(self, solver: Solver) -> int:
        if solver.algorithm is not None:
            return self.register_object(solver.algorithm)
        if not solver.constructor_options and solver.name in self._algorithm_keys:
            return self._algorithm_keys[solver.name]
        constructor = getattr(packages.load(CATALOGUE[solver.name].package), solver.name)
        is_composite = solver.name.startswith("Auto")
        arguments = [packages.load("OrdinaryDiffEq").Rodas5P()] if is_composite else []
        # A string option is converted to a symbol, and never evaluated.
        options = {
            name: Base.Symbol(value) if isinstance(value, str) else value
            for name, value in solver.constructor_options.items()
        }
        with _translate_julia_errors(SettingError, f"{solver.name} does not take {list(options)}"):
            key = self.register_object(constructor(*arguments, **options))
        if not options:
            self._algorithm_keys[solver.name] = key
        return key

    def register_lux_network(
        self, network: Any, input_count: int, output_count: int, seed: int
    ) -> tuple[int, Array]:
        """Register a Lux model, or its factory's result. Return its key and initial parameters."""
        self.load_lux()
        with _translate_julia_errors(SettingError, "Invalid network"):
            model = network if is_julia(network) else network(input_count, output_count)
            weights = self.module.initialize_lux_parameters(model, seed, input_count, output_count)
            return self.register_object(model), np.array(weights)

    def create_ode_problem(
        self, problem_id: int, p: Array, times: Array, offsets: Array, scales: Array
    ) -> Any:
        """Return an open problem's first segment as an `ODEProblem` in the user's units."""
        with _translate_julia_errors(EngineError, "Could not create the ODEProblem"):
            problem = self.module.OPEN_OBJECTS[problem_id]
            return self.module.create_ode_problem(problem, p, times, offsets, scales)


SCIML = SciMLEngine()
