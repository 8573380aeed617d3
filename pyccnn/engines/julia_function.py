"""An input function that the user wrote in Julia."""

import numpy as np

from pyccnn.data.arrays import Array
from pyccnn.engines.base import OBJECT_IDS
from pyccnn.engines.selection import select_engine
from pyccnn.engines.solvers import Solver
from pyccnn.errors import DataError, EngineError


class JuliaFunction:
    """A function of time in Julia source code, usable wherever an input function is.

    The code is evaluated on first use, once for each Julia process, so pass only code that you
    trust. It is tabulated like a Python function, and never saved with a model.

    Args:
        code: Source such as `"t -> t^2"`. Its last expression is the function, which maps a time
            to a number, or to one number for each channel.
        engine: "auto", "embedded" or "sciml". With "sciml" the code can use installed packages.

    Raises:
        DataError: `code` is not a string.
    """

    def __init__(self, code: str, engine: str = "auto") -> None:
        if not isinstance(code, str):
            raise DataError(f'code must be Julia source such as "t -> t^2", not {code!r}.')
        self.code, self.engine = code, engine

    def __repr__(self) -> str:
        return f"JuliaFunction({self.code!r})"

    def __call__(self, t: float) -> Array:
        """Return the value at time `t`: a scalar for one channel, or else shape (channels,)."""
        return self.evaluate_at_times(np.array([t], dtype=float))[0].squeeze()[()]

    def evaluate_at_times(self, t: Array) -> Array:
        """Return the values at the times `t`, shape (samples, channels).

        Raises:
            DataError: The code fails in Julia, or does not return numbers.
            SettingError: `engine` is unknown.
        """
        engine, object_id = select_engine(self.engine, Solver("Tsit5")), next(OBJECT_IDS)
        try:
            engine.send_request(object_id, {"operation": "open_function", "code": self.code})
            return engine.send_request(object_id, {"operation": "evaluate", "t": t})["values"]
        except EngineError as error:
            raise DataError(f"{self} must return numbers for a scalar time. {error}") from None
        finally:
            engine.close_object(object_id)
