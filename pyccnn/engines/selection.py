"""Select the engine for a call, from its arguments and never from what is installed."""

import os

from pyccnn._validation import check_choice
from pyccnn.engines.base import Engine
from pyccnn.engines.embedded.engine import EMBEDDED
from pyccnn.engines.sciml.engine import SCIML
from pyccnn.engines.solvers import Solver
from pyccnn.errors import EngineError, SettingError

__all__ = ["EMBEDDED", "SCIML", "select_engine"]


def select_engine(
    name: str, solver: Solver, requirement: str | None = None, default: str = "embedded"
) -> Engine:
    """Start and return the engine `name`. `requirement` names a model feature that needs SciML.

    "auto" is `PYCCNN_ENGINE` if set, or else `default` if it supports the call, or else "sciml".
    """
    if isinstance(name, str) and name == "auto":
        name = os.environ.get("PYCCNN_ENGINE") or "auto"
    check_choice("engine", name, ("auto", "embedded", "sciml"))
    requirement = requirement or solver.sciml_requirement
    if name == "embedded" and requirement:
        raise SettingError(
            f"The embedded engine does not take {requirement}. Use engine='sciml'; "
            "pyccnn.solvers() lists each engine's solvers."
        )
    engine = SCIML if requirement or (default if name == "auto" else name) == "sciml" else EMBEDDED
    try:
        engine.start()
    except EngineError as error:
        suffix = f" SciML was chosen for {requirement}." if requirement else ""
        raise EngineError(f"{error}{suffix}") from None
    return engine
