"""Install Julia with `python installer.py INSTALL_DIRECTORY PATH_FILE`.

The executable's path is written to PATH_FILE last, so an interrupted installation is ignored.
Progress goes to standard error, and the reason for a failure to standard output.
"""

import asyncio
import contextlib
import os
import platform
import shutil
import sys
from pathlib import Path

lazy import rattler
lazy from juliapkg.compat import Compat
lazy from juliapkg.install_julia import best_julia_version, install_julia

JULIA_VERSION = "1.12"


async def install_from_conda_forge(install_directory: Path) -> None:
    download_directory = install_directory.with_name("downloads")
    print("pyccnn: looking up Julia on conda-forge", flush=True)
    records = await rattler.solve(
        ["conda-forge"],
        [f"julia {JULIA_VERSION}.*"],
        gateway=rattler.Gateway(cache_dir=download_directory),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"pyccnn: downloading {len(records)} packages, {megabytes:.0f} MB", flush=True)
    await rattler.install(records, install_directory, cache_dir=download_directory)
    shutil.rmtree(download_directory, ignore_errors=True)


def install(install_directory: Path, path_file: Path) -> None:
    shutil.rmtree(install_directory, ignore_errors=True)
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        asyncio.run(install_from_conda_forge(install_directory))
    else:
        _, release = best_julia_version(Compat.parse(f"~{JULIA_VERSION}"))
        install_julia(release, str(install_directory))
    executable_name = "julia.exe" if os.name == "nt" else "julia"
    path_file.write_text(str(install_directory / "bin" / executable_name))


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):
            install(Path(sys.argv[1]), Path(sys.argv[2]))
    except Exception as error:
        print(" ".join(str(error).split()), flush=True)
        os._exit(1)
    os._exit(0)  # py-rattler's threads can crash a normal exit
