"""Progress messages and warnings."""

import logging
import os
import warnings

from pyccnn.errors import FitWarning

logger = logging.getLogger("pyccnn")


def log_progress(message: str, *, show: bool = True) -> None:
    """Log `message` at INFO level. If that level is disabled, `show` sends it to standard error."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif show:
        logging.StreamHandler().handle(logging.makeLogRecord({"msg": f"pyccnn: {message}"}))


def warn_caller(message: str | None) -> None:
    """Issue `message`, if any, as a FitWarning at the first frame outside this package."""
    if message:
        warnings.warn(message, FitWarning, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))
