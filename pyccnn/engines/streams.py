"""Models that are open in an engine as streams."""

import weakref
from collections.abc import Sequence

import numpy as np

from pyccnn.data.arrays import Array
from pyccnn.engines.base import OBJECT_IDS, Engine
from pyccnn.engines.messages import OpenStream, Push, StreamRequest
from pyccnn.engines.solvers import Solver
from pyccnn.errors import EngineError


class OpenStreams:
    """One stream for each of `members`. All of them receive the same rows."""

    def __init__(self, engine: Engine, solver: Solver, members: Sequence[StreamRequest]) -> None:
        ids = [next(OBJECT_IDS) for _ in members]
        integrator = engine.build_integrator_request(solver)
        for object_id, member in zip(ids, members, strict=True):
            request = OpenStream(operation="open_stream", stream=member, integrator=integrator)
            engine.send_request(object_id, request)
        self._engine, self._ids, self._generation = engine, np.array(ids), engine.generation
        weakref.finalize(self, engine.pending_close_ids.extend, ids)

    def push(self, rows: Array, *, update_state: bool) -> Array:
        """Return the predictions at the rows `[t, y, u]`, shape (members, rows, outputs)."""
        if self._engine.generation != self._generation:
            raise EngineError(
                "The Julia process that held this stream's state has exited. Create another stream "
                "with fit.stream(), and push the recent samples again."
            )
        request = Push(operation="push", member_ids=self._ids, rows=rows, update_state=update_state)
        return self._engine.send_request(self._ids.item(0), request)["outputs"]
