"""Executors, checkpoints and third-party process pools."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from plants import simulate_duffing, start_python

import pyccnn
from pyccnn import CCNN, LatentODE, Training
from pyccnn.engines.problem import Problem

TRAIN = simulate_duffing(200, noise=0.02)
SELECTION_TRAINING = Training(iterations=6, restarts=3)


def fit_with_selection(seed=0, **options):
    return pyccnn.fit(TRAIN, training=SELECTION_TRAINING, seed=seed, progress=False, **options)


def assert_fits_equal(fit, expected):
    assert [m.model for m in fit.members] == [m.model for m in expected.members]
    np.testing.assert_array_equal(fit.simulate(TRAIN), expected.simulate(TRAIN))


@pytest.fixture(scope="module")
def serial_fit():
    return fit_with_selection()


@pytest.mark.parametrize(
    "create_executor",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    ],
    ids=["threads", "processes"],
)
def test_executor_matches_serial(serial_fit, create_executor):
    with create_executor() as executor:
        fit = fit_with_selection(executor=executor)
    assert_fits_equal(fit, serial_fit)
    np.testing.assert_array_equal(fit.history.loss, serial_fit.history.loss)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_dask_survives_killed_worker(serial_fit):
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        workers, killed = client.run(os.getpid), []

        def kill_busy_worker():
            for _ in range(3000):
                if busy := [worker for worker, tasks in client.processing().items() if tasks]:
                    os.kill(workers[busy[0]], signal.SIGKILL)
                    return killed.append(busy[0])
                time.sleep(0.01)
            return None

        (killer := threading.Thread(target=kill_busy_worker)).start()
        fit = fit_with_selection(executor=client.get_executor())
        killer.join()
    assert killed
    assert_fits_equal(fit, serial_fit)


def test_joblib_matches_serial(serial_fit):
    fits = joblib.Parallel(2)(
        joblib.delayed(pyccnn.fit)(TRAIN, training=SELECTION_TRAINING, progress=False)
        for _ in range(2)
    )
    for fit in fits:
        assert_fits_equal(fit, serial_fit)


def test_invalid_executor():
    with pytest.raises(pyccnn.SettingError, match="get_executor"):
        fit_with_selection(executor=object())
    with (
        ThreadPoolExecutor(1) as executor,
        pytest.raises(pyccnn.SettingError, match="LatentODE does not support executor"),
    ):
        pyccnn.fit(TRAIN, LatentODE(), executor=executor)


@pytest.fixture
def jacobian_calls(monkeypatch):
    calls, original = [], Problem.compute_normal_equations
    monkeypatch.setattr(
        Problem, "compute_normal_equations", lambda *a: calls.append(1) or original(*a)
    )
    return calls


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_checkpoint_resumes_after_sigkill(serial_fit, tmp_path, jacobian_calls):
    path = tmp_path / "fit.checkpoint"
    process = start_python(f"""
        import os
        from pyccnn.training import monitor
        pyccnn.thresholds.CHECKPOINT_INTERVAL_SECONDS, begin = 0, monitor.Monitor.begin_stage
        def kill_at_last_member(self, stage, iterations):
            if stage.endswith("member 3"):
                os.kill(os.getpid(), 9)
            begin(self, stage, iterations)
        monitor.Monitor.begin_stage = kill_at_last_member
        training = pyccnn.Training(iterations=6, restarts=3)
        series = plants.simulate_duffing(200, noise=0.02)
        pyccnn.fit(series, training=training, checkpoint={str(path)!r})
    """)
    process.communicate()
    assert process.returncode == -9
    with pytest.raises(pyccnn.ModelFileError, match="other data or settings"):
        fit_with_selection(seed=1, checkpoint=path)
    assert_fits_equal(fit_with_selection(checkpoint=path), serial_fit)
    assert not path.exists()
    resumed_count = len(jacobian_calls)
    fit_with_selection()
    assert resumed_count < (len(jacobian_calls) - resumed_count) / 2


def test_checkpoint_resumes_after_timeout(tmp_path):
    def fit_with_timeout(seconds):
        training = Training(optimizer="adam", iterations=10**7, segments=10, max_seconds=seconds)
        model = CCNN(order=2, width=2, hidden=1)
        return pyccnn.fit(
            TRAIN, model, training, checkpoint=tmp_path / "checkpoint", progress=False
        )

    first, second = fit_with_timeout(1.0).history.loss, fit_with_timeout(0.5).history.loss
    assert second[1] < first[0] / 5
    assert second[1] == pytest.approx(first.min(), rel=0.1)


def test_unrelated_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(pyccnn.ModelFileError, match="no checkpoint"):
        fit_with_selection(checkpoint=path)
    assert path.read_text() == "notes"
