"""Find, install and load the SciML packages, through juliapkg and diffeqpy."""

import ctypes
import functools
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

lazy import juliapkg
lazy from juliapkg.state import STATE

from pyccnn._logging import log_progress
from pyccnn.engines import julia
from pyccnn.engines.catalog import STABILITY_LIMITS
from pyccnn.errors import EngineError

_EMBEDDED_HINT = f"The embedded engine needs no registry, and has {', '.join(STABILITY_LIMITS)}."
_REGISTRY_CHECK = """
import Downloads, Pkg
server = Pkg.pkg_server()
server === nothing || Downloads.request("$server/registries"; timeout = 10).status < 400 || exit(1)
"""


def get_required_names() -> list[str]:
    path = Path(__file__).parents[2] / "juliapkg.json"
    return list(json.loads(path.read_text())["packages"])


def get_project_directory() -> Path:
    """Return the Julia environment that juliacall uses."""
    if setting := os.environ.get("PYTHON_JULIACALL_PROJECT"):
        return Path(setting)
    return Path(STATE["project"])


def get_installed_versions() -> dict[str, str]:
    """Return the version of each package that can be loaded from that environment."""
    try:
        direct, manifest = (
            tomllib.loads((get_project_directory() / name).read_text("utf-8")).get("deps", {})
            for name in ("Project.toml", "Manifest.toml")
        )
    except FileNotFoundError:
        return {}
    return {name: manifest[name][0].get("version", "") for name in direct if name in manifest}


def get_missing_names() -> list[str]:
    installed = get_installed_versions()
    return [name for name in get_required_names() if name not in installed]


@functools.cache
def load(*names: str) -> Any:
    """Load Julia packages, installing them first if necessary.

    diffeqpy evaluates the names, so they must never come from user input.
    """
    installed, required = get_installed_versions(), dict.fromkeys([*names, *get_required_names()])
    if missing_names := [name for name in required if name not in installed]:
        _prepare_to_install(missing_names)
    if "juliacall" not in sys.modules or shutil.which("julia") is None:
        _prepare_to_start(_find_executable())
    try:
        import diffeqpy

        return diffeqpy.load_julia_packages(*names)
    except Exception as error:
        raise EngineError(
            f"Could not load {', '.join(names)}: {format_error(error)} Run `pyccnn doctor` to see "
            "what is installed."
        ) from None


def format_error(error: Exception) -> str:
    """Return the start of a Julia error's message, without its stack trace."""
    return " ".join(str(error).split("Stacktrace")[0].split())[:400]


def _find_executable() -> Path:
    """Return the Julia that juliacall will load. juliapkg first installs what is missing."""
    if setting := os.environ.get("PYTHON_JULIACALL_EXE"):
        return Path(shutil.which(setting) or setting)
    try:
        return Path(juliapkg.executable())
    except Exception as error:
        raise EngineError(
            f"Could not install the SciML packages: {format_error(error)}. {_EMBEDDED_HINT}"
        ) from None


def _prepare_to_start(executable: Path) -> None:
    # Without a Julia on PATH, diffeqpy would start an interactive installer.
    if shutil.which("julia") is None:
        os.environ["PATH"] = f"{os.environ.get('PATH', '')}{os.pathsep}{executable.parent}"
    if shutil.which("julia") is None:
        raise EngineError("diffeqpy needs a program called julia. Put one on PATH.")
    # conda's Julia shares OpenSSL with this process, and aborts it if an older one is loaded.
    libraries = executable.resolve().parent.parent / "lib"
    if (libraries / "libcrypto.so.3").exists() and (libraries.parent / "conda-meta").is_dir():
        try:
            ctypes.CDLL(str(libraries / "libcurl.so.4"))
        except OSError:
            raise EngineError(
                f"The Julia at {executable} needs a newer OpenSSL than Python has loaded. Use a "
                f"Julia from julialang.org, or start Python with LD_PRELOAD={libraries}/"
                f"libcrypto.so.3:{libraries}/libssl.so.3"
            ) from None


def _prepare_to_install(missing_names: list[str]) -> None:
    names = ", ".join(missing_names[:4]) + (" and more" if len(missing_names) > 4 else "")
    if "PYTHON_JULIACALL_PROJECT" in os.environ and get_missing_names():
        raise EngineError(
            f"PYTHON_JULIACALL_PROJECT names an environment without {names}. Add them to it, or "
            "unset that variable and PYTHON_JULIACALL_EXE to have them installed."
        )
    if cause := _find_registry_error():
        raise EngineError(
            f"The SciML engine needs {names}, and Julia's registry can't be reached: {cause}. "
            f"Run `pyccnn setup --sciml` once it can. {_EMBEDDED_HINT}"
        )
    log_progress(f"installing {names} into {get_project_directory()}. This takes minutes, once.")


def _find_registry_error() -> str | None:
    for variable in ("JULIA_PKG_OFFLINE", "PYTHON_JULIAPKG_OFFLINE"):
        if os.environ.get(variable, "").lower() in ("1", "t", "true", "y", "yes"):
            return f"{variable} is set"
    if (executable := julia.find_executable()) is None:
        return None  # juliapkg reports a network error when it downloads Julia.
    command = [executable, "--startup-file=no", "-e", _REGISTRY_CHECK]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return "its server does not respond" if result.returncode else None
