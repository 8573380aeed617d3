"""The interface of an engine, which runs the Julia package and exchanges messages with it."""

import itertools
import math
import time
from contextvars import ContextVar
from typing import Any, ClassVar

from pyccnn import thresholds
from pyccnn.engines import protocol
from pyccnn.engines.messages import IntegratorRequest, Request
from pyccnn.engines.solvers import Solver
from pyccnn.errors import EngineError, SettingError

# The `time.perf_counter()` at which requests time out. None waits indefinitely.
DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)
# Identifies the problems, streams and functions that are open in an engine.
OBJECT_IDS = itertools.count(1)


class TrainingTimeoutError(Exception):
    """`DEADLINE` has passed. Trainers handle this like Ctrl-C, and return the best iterate."""


class Engine:
    name: ClassVar[str]

    def __init__(self) -> None:
        # Incremented when the Julia process ends, which invalidates all open objects.
        self.generation = 0
        # Garbage collection can run during a request, so finalizers defer closing through this.
        self.pending_close_ids: list[int] = []

    def __reduce__(self) -> str:
        """Pickle by reference to the module's singleton."""
        return self.name.upper()

    def wait_until_ready(self) -> None:
        """Block until Julia has loaded the package."""
        self.send_request(0, {"operation": "close"})

    def start(self) -> None:
        """Start Julia if necessary. This may return before Julia is ready."""

    def exchange(self, request: protocol.Buffers) -> bytes | bytearray:
        """Send an encoded request, and return the encoded reply."""
        raise NotImplementedError

    def build_integrator_request(self, solver: Solver) -> IntegratorRequest:
        """Return the message from which Julia constructs `solver`."""
        raise NotImplementedError

    def close_object(self, object_id: int) -> None:
        self.send_request(object_id, {"operation": "close"})

    def send_request(self, object_id: int, request: Request) -> dict[str, Any]:
        """Apply `request` to the open object `object_id`, and return the reply."""
        while self.pending_close_ids and request["operation"].startswith("open_"):
            self.close_object(self.pending_close_ids.pop())
        timeout = math.inf
        if (deadline := DEADLINE.get()) is not None:
            timeout = max(deadline - time.perf_counter(), thresholds.MIN_REQUEST_TIMEOUT_SECONDS)
        message = {**request, "id": object_id, "timeout_seconds": timeout}
        reply = protocol.decode(self.exchange(protocol.encode(message)))
        match reply["status"]:
            case "ok":
                return reply
            case "timeout":
                raise TrainingTimeoutError
            case "internal_error":
                raise EngineError(f"The {self.name} engine failed: {reply['message']}")
            case code:
                raise SettingError(reply["message"], code=code)
