"""The errors that pyccnn raises."""


class Error(Exception):
    """The base class of every error that pyccnn raises."""


class DataError(Error, ValueError):
    """A record, an input or a data file is invalid.

    Attributes:
        table_option: The argument of `read_csv` that the message recommends, if any.
    """

    def __init__(self, message: str, *, table_option: str | None = None) -> None:
        super().__init__(message)
        self.table_option = table_option


class SettingError(Error, ValueError):
    """A setting is unknown, out of range, or not supported by the model or engine.

    Attributes:
        code: Identifies a setting that Julia rejected: "no_error_estimate", "unstable_adjoint" or
            "invalid_network". None for any other cause.
    """

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class EngineError(Error, RuntimeError):
    """Julia could not be installed or started, or failed during a call."""


class DivergenceError(Error, ArithmeticError):
    """A solution is not finite, or exceeds the divergence threshold."""


class StepLimitError(Error, ArithmeticError):
    """An adaptive solver exceeded `maxiters` between two samples.

    Attributes:
        status: "chattering" if a derivative is discontinuous in the state, else "step_limit".
        series_index, time: The record, and the first of its times that was not reached, if known.
    """

    def __init__(
        self,
        message: str,
        status: str = "step_limit",
        series_index: int | None = None,
        time: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.series_index, self.time = status, series_index, time


class ModelFileError(Error, ValueError):
    """A model file cannot be read or written."""


class FitWarning(UserWarning):
    """A call succeeded, but its result may be unreliable."""
