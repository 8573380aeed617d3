"""Julia validates the requests that Python sends."""

import numpy as np
import pytest

import pyccnn
from pyccnn.data.grid import Grid
from pyccnn.engines.messages import build_parameter_blocks
from pyccnn.engines.problem import Problem, Segments
from pyccnn.engines.selection import EMBEDDED
from pyccnn.models.neural.structure import Structure

STRUCTURE = Structure(1, 0, 1, (3,), 2, 4.0, 1.0, True, True, level_count=2, learn_window=True)


def open_problem(system):
    grid = Grid(np.arange(2.0), np.zeros((2, 0, 1)), np.zeros((2, 1)), [np.arange(2)])
    segments = Segments.from_states(
        grid.first_nodes, grid.last_nodes, np.zeros((1, STRUCTURE.state_count))
    )
    Problem(EMBEDDED, system, grid, segments, pyccnn.Solver("Tsit5"), 1.0).close()


def test_missing_key_is_an_error():
    system = STRUCTURE.to_request()
    open_problem(system)
    for key in system:
        with pytest.raises(pyccnn.EngineError, match=f'KeyError: key "{key}"'):
            open_problem({name: value for name, value in system.items() if name != key})


def test_reordered_parameter_blocks_are_an_error():
    blocks = build_parameter_blocks(reversed(STRUCTURE.get_shapes().values()))
    with pytest.raises(pyccnn.EngineError, match="parameter layout mismatch"):
        open_problem(STRUCTURE.to_request() | {"parameter_blocks": blocks})
