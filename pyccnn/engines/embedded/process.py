"""One Julia child process, and the pipes that carry its requests and replies."""

import contextlib
import io
import os
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any
lazy import fcntl

from pyccnn import thresholds
from pyccnn._logging import log_progress
from pyccnn.engines import julia
from pyccnn.engines.protocol import Buffers
from pyccnn.errors import SettingError


def get_thread_count() -> int:
    """Return `PYCCNN_THREADS`, or else the number of processors that this process may use."""
    if not (setting := os.environ.get("PYCCNN_THREADS")):
        return os.process_cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise SettingError(f"PYCCNN_THREADS must be a positive integer, not {setting!r}.")
    return int(setting)


def build_command(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment of a Julia that can load the CCNN package."""
    executable, thread_count = julia.find_or_install(), get_thread_count()
    options = ["--startup-file=no", f"--threads={thread_count}"]
    options.append(f"--project={julia.PACKAGE_DIRECTORY}")
    # A thread that sleeps between two requests is often woken on a core that is already busy.
    defaults = {"JULIA_THREAD_SLEEP_THRESHOLD": "1000000"}  # In nanoseconds.
    overrides = {
        "JULIA_DEPOT_PATH": f"{julia.get_cache_directory() / 'depot'}{os.pathsep}",
        "JULIA_LOAD_PATH": f"@{os.pathsep}@stdlib",
        "OPENBLAS_NUM_THREADS": "1",  # Julia's BLAS is never called.
    }
    return [executable, *options, *arguments], {**defaults, **os.environ, **overrides}


class JuliaProcess:
    """A Julia that serves requests. It has its own process group, so Ctrl-C reaches only Python."""

    def __init__(self) -> None:
        command, environment = build_command("-e")
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the process
        self.parent_death_pipe = os.pipe() if sys.platform == "linux" else ()
        (request_reader, request_writer), (reply_reader, reply_writer) = os.pipe(), os.pipe()
        self.requests, self.replies = io.FileIO(request_writer, "w"), io.FileIO(reply_reader)
        # Dedicated pipes separate the protocol from Julia's output. Windows cannot pass them.
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self.log}
        if os.name == "posix":
            streams = f"fdio({request_reader}), fdio({reply_writer})"
            descriptors = (request_reader, reply_writer, *self.parent_death_pipe[:1])
            options |= {"pass_fds": descriptors, "process_group": 0}
        else:
            streams, flags = "stdin, stdout", getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
            options = {"stdin": request_reader, "stdout": reply_writer, "creationflags": flags}
        command.append(f"using CCNN; CCNN.serve({streams})")
        self.popen = subprocess.Popen(command, stderr=self.log, env=environment, **options)
        os.close(request_reader)
        os.close(reply_writer)
        self.is_ready = False
        if self.parent_death_pipe:
            with contextlib.suppress(PermissionError):  # Pipe buffers have a per-user quota.
                for pipe in self.requests, self.replies:
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2**20)
            # An idle Julia exits when its input ends. A busy one gets a fatal SIGIO when this
            # pipe closes, which happens however Python exits.
            fcntl.fcntl(self.parent_death_pipe[0], fcntl.F_SETOWN, self.popen.pid)
            fcntl.fcntl(self.parent_death_pipe[0], fcntl.F_SETFL, os.O_ASYNC)

    @property
    def is_running(self) -> bool:
        return self.popen.poll() is None

    def exchange(self, request: Buffers) -> bytearray:
        """Write `request`, and return the reply. Raise EOFError or OSError if Julia has exited."""
        if not self.is_ready:
            message = "compiling the Julia package. This happens once, in a minute or two."
            timer = threading.Timer(thresholds.COMPILE_NOTICE_SECONDS, log_progress, [message])
            timer.start()
            try:
                self.is_ready = bool(self._read(1))
            finally:
                timer.cancel()
        is_small = max(map(len, request)) < thresholds.MAX_JOINED_BUFFER_LENGTH
        for part in [b"".join(request)] if is_small else request:
            unsent = memoryview(part).cast("B") if len(part) else b""
            while unsent:
                unsent = unsent[self.requests.write(unsent) :]
        self._poll_for_reply()
        return self._read(struct.unpack("q", self._read(8))[0])

    def _poll_for_reply(self) -> None:
        if sys.platform == "linux":
            poller, deadline = select.poll(), time.perf_counter() + thresholds.BUSY_WAIT_SECONDS
            poller.register(self.replies, select.POLLIN)
            while not poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()

    def _read(self, byte_count: int) -> bytearray:
        data = bytearray(byte_count)
        unread = memoryview(data)
        while unread:
            if not (received_count := self.replies.readinto(unread)):
                raise EOFError
            unread = unread[received_count:]
        return data

    def describe_exit(self) -> str:
        """Return an error message with the exit status and the first error in Julia's output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(2)
        status = self.popen.returncode
        if status is not None and status < 0:
            return (
                f"The Julia process was killed by signal {-status}, possibly because it ran out of "
                "memory. The next call starts a new one."
            )
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").splitlines()
        cause = next((line for line in lines if "ERROR" in line), lines[0] if lines else "")
        return (
            f"The Julia process exited with status {status}. {cause[:300]} If that recurs, delete "
            f"{julia.get_cache_directory()} or set PYCCNN_CACHE to a writable directory."
        )

    def kill(self) -> None:
        if os.name == "posix" and self.is_running:
            os.killpg(self.popen.pid, 9)  # The group includes any precompilation subprocess.
        self.popen.kill()
        self.popen.wait()
        self.close()

    def close(self) -> None:
        for stream in (self.requests, self.replies, self.log):
            stream.close()
        for descriptor in self.parent_death_pipe:
            os.close(descriptor)
