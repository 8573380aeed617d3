"""The embedded engine, which starts its Julia process on demand and replaces it after an exit."""

import atexit
import os
import threading

from pyccnn.engines.base import Engine
from pyccnn.engines.embedded.process import JuliaProcess
from pyccnn.engines.messages import EmbeddedIntegrator
from pyccnn.engines.protocol import Buffers
from pyccnn.engines.solvers import Solver
from pyccnn.errors import EngineError


class EmbeddedEngine(Engine):
    name = "embedded"

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._process: JuliaProcess | None = None
        atexit.register(self.stop)
        if os.name == "posix":
            os.register_at_fork(after_in_child=self._reset_after_fork)

    @property
    def pid(self) -> int | None:
        return self._process.popen.pid if self._process else None

    def start(self) -> None:
        with self._lock:
            if self._process and self._process.is_ready and not self._process.is_running:
                self.stop()  # It exited between requests, so no request failed.
            self._process = self._process or JuliaProcess()

    def stop(self) -> None:
        if process := self._detach_process():
            process.kill()

    def _reset_after_fork(self) -> None:
        """A forked Python must start its own Julia, and not write to its parent's pipes."""
        self._lock = threading.RLock()
        if process := self._detach_process():
            process.close()

    def _detach_process(self) -> JuliaProcess | None:
        process, self._process, self.generation = self._process, None, self.generation + 1
        return process

    def exchange(self, request: Buffers) -> bytearray:
        with self._lock:
            process = self._process = self._process or JuliaProcess()
            try:
                return process.exchange(request)
            except EOFError, OSError:
                message = process.describe_exit()
                self.stop()
                raise EngineError(message) from None
            except BaseException:
                self.stop()  # After Ctrl-C, restarting Julia is faster than awaiting the reply.
                raise

    def close_object(self, object_id: int) -> None:
        if self._process and self._process.is_running:
            super().close_object(object_id)

    def build_integrator_request(self, solver: Solver) -> EmbeddedIntegrator:
        return {"engine": "embedded", "name": solver.name, **solver.to_step_control()}


EMBEDDED = EmbeddedEngine()
