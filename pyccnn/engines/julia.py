"""Locate Julia and the CCNN package, and install Julia if it is missing."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
lazy from filelock import FileLock

from pyccnn._logging import log_progress
from pyccnn.errors import EngineError

# Earlier releases of pyccnn installed Julia 1.10, and those installations remain in use.
MIN_VERSION = (1, 10)

_ROOT = Path(__file__).resolve().parent.parent
# The Julia package is inside the Python package in a wheel, and beside it in a checkout.
PACKAGE_DIRECTORY = (_ROOT if (_ROOT / "julia").is_dir() else _ROOT.parent) / "julia" / "CCNN"


def get_cache_directory() -> Path:
    """Return the directory of the installed Julia and of compiled code."""
    setting = os.environ.get("PYCCNN_CACHE")
    return Path(setting).absolute() if setting else platformdirs.user_cache_path("pyccnn")


@functools.cache
def get_version(executable: str) -> tuple[int, ...]:
    """Return the Julia version of `executable`, or () if it is not Julia."""
    try:
        result = subprocess.run(
            [executable, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=120
        )
    except OSError, subprocess.TimeoutExpired:
        return ()
    match = re.search(rb"julia version (\d+)\.(\d+)\.(\d+)", result.stdout)
    return tuple(map(int, match.groups())) if match else ()


def find_executable() -> str | None:
    """Return `PYCCNN_JULIA`, or else a supported Julia on PATH, or else the one in the cache."""
    if setting := os.environ.get("PYCCNN_JULIA"):
        if get_version(setting) < MIN_VERSION:
            raise EngineError(
                f"PYCCNN_JULIA is {setting!r}, which is not Julia 1.10 or later. Point it at one, "
                "or unset it to let pyccnn install Julia."
            )
        return setting
    if (on_path := shutil.which("julia")) and get_version(on_path) >= MIN_VERSION:
        return on_path
    path_file = get_cache_directory() / "julia-executable"
    installed = path_file.read_text() if path_file.exists() else ""
    return installed if Path(installed).is_file() else None


def find_or_install() -> str:
    if executable := find_executable():
        return executable
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        log_progress(f"installing Julia into {directory}. This happens once.")
        with FileLock(directory / "install.lock"):
            return find_executable() or _install()
    except OSError as error:
        raise EngineError(
            f"Could not install Julia into {directory}: {error}. Set PYCCNN_CACHE to a writable "
            "directory."
        ) from None


def _install() -> str:
    # The installer's libraries can crash an interpreter at exit, so they run in a subprocess.
    installer, directory = Path(__file__).with_name("installer.py"), get_cache_directory()
    paths = [installer, directory / "julia", directory / "julia-executable"]
    command = [sys.executable, "-P", *map(str, paths)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if executable := find_executable():
        return executable
    reason = (result.stdout.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
    raise EngineError(
        f"Could not install Julia: {reason}. Check the network, or install Julia 1.10 or later "
        "yourself and put it on PATH or in PYCCNN_JULIA."
    )
