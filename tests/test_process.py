"""The embedded engine's Julia process: starting, interrupting, killing and sharing it."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from plants import run_python, simulate_duffing, start_python

import pyccnn
from pyccnn.engines import julia, protocol
from pyccnn.engines.embedded.process import build_command
from pyccnn.engines.selection import EMBEDDED

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sends signals")
SMALL_FIT_SCRIPT = """
from pyccnn.engines.selection import EMBEDDED
model, short_training = pyccnn.CCNN(order=3, width=3), pyccnn.Training(iterations=4)
def fit_small_model(sample_count=150, training=short_training, **options):
    series = plants.simulate_duffing(sample_count)
    return pyccnn.fit(series, model, training, progress=False, **options)
"""


def fit_small_model(seed=0, **training):
    model, settings = pyccnn.CCNN(order=3, width=3), pyccnn.Training(**{"iterations": 4} | training)
    return pyccnn.fit(simulate_duffing(150), model, settings, seed=seed, progress=False)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().split()[2] != "Z"


def test_julia_test_suite():
    arguments, environment = build_command(str(julia.PACKAGE_DIRECTORY / "test" / "runtests.jl"))
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_import_is_lazy():
    code = (
        "import subprocess, sys; subprocess.Popen = None; import pyccnn; "
        "assert not {'juliacall', 'matplotlib', 'pandas', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_demo_command(tmp_path):
    command = [sys.executable, "-m", "pyccnn", "demo", "-o", tmp_path / "demo.png"]
    out = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert float(out.split("another chirp: ")[1].split("%")[0]) < 1
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_thread_count_invariance():
    code = SMALL_FIT_SCRIPT + "print(fit_small_model(2000).parameters.tobytes().hex())"
    fits = {run_python(code, env=os.environ | {"PYCCNN_THREADS": n}) for n in ("1", "3")}
    assert len(fits) == 1


def test_concurrent_python_threads():
    with ThreadPoolExecutor(3) as pool:
        for seed, fit in enumerate(pool.map(fit_small_model, range(3))):
            np.testing.assert_array_equal(fit.parameters, fit_small_model(seed).parameters)


@requires_linux
def test_fork_starts_new_julia():
    run_python(
        SMALL_FIT_SCRIPT
        + """
import os
expected, parent = fit_small_model().parameters, EMBEDDED.pid
if (child := os.fork()) == 0:
    is_equal = (fit_small_model().parameters == expected).all()
    os._exit(0 if is_equal and EMBEDDED.pid != parent else 1)
assert os.waitpid(child, 0)[1] == 0
assert (fit_small_model().parameters == expected).all() and EMBEDDED.pid == parent
"""
    )


# A tiny step makes the twelfth Jacobian call of training take minutes.
BLOCKING_FIT_SCRIPT = """
from pyccnn.engines.problem import Problem
solve, calls = Problem.compute_normal_equations, []
def block_on_twelfth_call(self, *arguments):
    calls.append(None)
    dt = self.dt
    if len(calls) == 12:
        self.dt = 1e-6
        print(EMBEDDED.pid)
    try:
        return solve(self, *arguments)
    finally:
        self.dt = dt
Problem.compute_normal_equations = block_on_twelfth_call
fit = fit_small_model(training=None)
"""


@requires_linux
def test_sigint_keeps_best_iterate():
    assertions = """
print(fit.history.stopped)
assert fit.history.loss[-1] < fit.history.loss[0] / 10
assert fit.score(plants.simulate_duffing(150), metric="nrmse") < 1
assert fit_small_model().history.stopped == "finished"
"""
    process = start_python(SMALL_FIT_SCRIPT + BLOCKING_FIT_SCRIPT + assertions, process_group=0)
    pid = int(process.stdout.readline())
    time.sleep(0.3)
    os.killpg(process.pid, signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (out, process.returncode) == ("interrupted\n", 0), err
    assert not is_running(pid)


@requires_linux
def test_julia_exits_with_parent():
    process = start_python(SMALL_FIT_SCRIPT + BLOCKING_FIT_SCRIPT)
    pid = int(process.stdout.readline())
    time.sleep(0.3)
    assert is_running(pid)
    process.kill()
    process.communicate()
    for _ in range(200):
        if not is_running(pid):
            return
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    pytest.fail("Julia outlived Python")


@requires_linux
def test_killed_julia_is_reported_and_restarted():
    fit = fit_small_model()
    threading.Timer(0.5, os.kill, [EMBEDDED.pid, signal.SIGKILL]).start()
    with pytest.raises(pyccnn.EngineError, match="killed by signal 9"):
        fit_small_model(optimizer="adam", iterations=10**9)
    expected = fit.simulate(simulate_duffing(50))
    os.kill(pid := EMBEDDED.pid, signal.SIGKILL)
    while is_running(pid):
        time.sleep(0.01)
    time.sleep(0.2)  # its other threads exit shortly after the main one
    np.testing.assert_array_equal(fit.simulate(simulate_duffing(50)), expected)


def test_julia_error_has_no_stack_trace():
    with pytest.raises(pyccnn.EngineError) as caught:
        EMBEDDED.send_request(-1, {"operation": "compute_loss"})
    assert "\n" not in str(caught.value)
    assert "Stacktrace" not in str(caught.value)


def test_invalid_executable(monkeypatch):
    monkeypatch.setenv("PYCCNN_JULIA", sys.executable)
    with pytest.raises(pyccnn.EngineError, match="PYCCNN_JULIA"):
        julia.find_executable()


@requires_linux
def test_cached_julia_1_10_is_reused(tmp_path, monkeypatch):
    executable = tmp_path / "julia"
    executable.write_text("#!/bin/sh\necho julia version 1.10.4\n")
    executable.chmod(0o755)
    (tmp_path / "julia-executable").write_text(str(executable))
    for name, value in {"PYCCNN_CACHE": str(tmp_path), "PYCCNN_JULIA": "", "PATH": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(julia, "_install", lambda: pytest.fail("Julia was installed again"))
    assert julia.find_or_install() == str(executable)


@requires_linux
def test_concurrent_install_runs_once(tmp_path):
    code = """
    import time
    from pyccnn.engines import julia
    def install():
        print("installed")
        time.sleep(1)
        (julia.get_cache_directory() / "julia-executable").write_text(sys.executable)
        return sys.executable
    julia._install = install
    assert julia.find_or_install() == sys.executable
    """
    environment = os.environ | {"PYCCNN_CACHE": str(tmp_path), "PYCCNN_JULIA": "", "PATH": ""}
    processes = [start_python(code, env=environment) for _ in range(2)]
    assert sorted(p.communicate()[0] for p in processes) == ["", "installed\n"]
    assert [p.returncode for p in processes] == [0, 0]


shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0)
values = st.text() | hnp.arrays(np.float64, shapes) | hnp.arrays(np.int64, shapes)


@given(st.dictionaries(st.text(), values, max_size=4))
def test_protocol_round_trip(message):
    np.testing.assert_equal(protocol.decode(b"".join(protocol.encode(message))), message)
