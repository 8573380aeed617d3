"""Atomic file writes: a failure leaves the existing file unchanged."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pyccnn._validation import check_path
from pyccnn.errors import ModelFileError


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a buffer, and write its content to `path` if the block succeeds.

    A regular file is replaced once the new content is on disk. A FIFO or a device is written to.
    """
    check_path(path)
    yield (buffer := io.BytesIO())
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(buffer.getvalue())
        else:
            _replace_file(Path(os.path.realpath(path)), buffer.getvalue())
    except OSError as error:
        raise ModelFileError(
            f"Could not save to {path}: {error.strerror}. Any earlier file there is unchanged."
        ) from None


def _replace_file(target: Path, content: bytes) -> None:
    temporary_path = target.with_name(f".pyccnn-{os.urandom(8).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
