"""Restarts, validation, executors, checkpoints and logging, and each option on each model."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyccnn
from pyccnn import Equations, Network, Series, SettingError, Training, Unknown
from pyccnn.cli import main
from pyccnn.training.monitor import Monitor

T = np.linspace(0, 12, 120)
NOISE = 0.01 * np.random.default_rng(0).standard_normal(len(T))
COSINE = Series(T, np.cos(3 * T) + NOISE)
OSCILLATOR = Equations(
    lambda x, v, omega: {"x": v, "v": -(omega**2) * x},
    states={"x": 1.0, "v": 0.0},
    parameters={"omega": Unknown(1.2, lower=1, upper=4)},
    outputs=["x"],
)
# An explicit iteration limit disables the growing horizon, which also escapes local minima.
RESTARTS = Training(iterations=30, restarts=12)


def fit_oscillator(training=RESTARTS, **options):
    return pyccnn.fit(COSINE, OSCILLATOR, training, progress=False, **options)


@pytest.fixture(scope="module")
def serial_fit():
    return fit_oscillator()


def test_restarts_escape_local_minimum(serial_fit):
    assert abs(fit_oscillator(replace(RESTARTS, restarts=1)).estimates["omega"] - 3) > 1
    assert serial_fit.estimates["omega"] == pytest.approx(3, abs=1e-3)
    assert len(serial_fit.members) == 1


def test_network_ensemble_quantiles_and_round_trip(tmp_path):
    model = Equations(lambda x, f: f(x), {"x": 1.0}, parameters={"f": Network(3)})
    series = Series(T, np.exp(-T / 4) + NOISE)
    fit = pyccnn.fit(series, model, Training(iterations=30, restarts=3), progress=False)
    assert len(fit.members) == 3
    runs = [member.simulate(series) for member in fit.members]
    assert_array_equal(fit.simulate(series), np.median(runs, axis=0))
    past, times = Series(T[:40], series.y[:40]), T[40:]
    low, median, high = quantiles = fit.forecast(past, times, quantiles=[0.1587, 0.5, 0.8413])
    assert_allclose(median, np.exp(-times / 4), atol=0.01)
    assert_allclose((high - low) / 2, 0.01, rtol=0.25)
    fit.save(tmp_path / "fit.ccnn")
    loaded = pyccnn.load(tmp_path / "fit.ccnn")
    assert_array_equal(loaded.forecast(past, times, quantiles=[0.1587, 0.5, 0.8413]), quantiles)


@pytest.mark.parametrize("restarts", [1, 3])
def test_validation_data_is_not_fitted(restarts):
    model = Equations(lambda x, k: k, {"x": 0.0}, parameters={"k": Unknown(0.5, 0.1, 0.9)})
    y = 0.8 * T + NOISE + 4 * (np.arange(len(T)) >= 90)
    training = Training(validation=0.25, restarts=restarts, drop_outliers=False)
    fit = pyccnn.fit(Series(T, y), model, training, progress=False)
    assert fit.estimates["k"] == pytest.approx(T[:90] @ y[:90] / (T[:90] @ T[:90]), rel=1e-4)


@pytest.mark.parametrize(
    "create_executor",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
    ],
    ids=["threads", "processes"],
)
def test_executor_matches_serial(serial_fit, create_executor):
    with create_executor() as executor:
        fit = fit_oscillator(executor=executor)
    assert fit.estimates == serial_fit.estimates
    assert fit.standard_errors == serial_fit.standard_errors
    assert_array_equal(fit.history.loss, serial_fit.history.loss)


def test_checkpoint_resumes_with_executor(serial_fit, tmp_path, monkeypatch):
    path, extend, histories = tmp_path / "fit.checkpoint", Monitor.extend, []

    def interrupt_last_task(monitor, history):
        histories.append(history)
        if len(histories) == RESTARTS.restarts:
            raise KeyboardInterrupt
        extend(monitor, history)

    monkeypatch.setattr(Monitor, "extend", interrupt_last_task)
    with ThreadPoolExecutor(2) as executor:
        assert fit_oscillator(executor=executor, checkpoint=path).history.stopped == "interrupted"
        resumed = fit_oscillator(executor=executor, checkpoint=path)
    assert resumed.estimates == serial_fit.estimates
    assert len(resumed.history.loss) < len(serial_fit.history.loss) / 2
    assert not path.exists()


@pytest.mark.parametrize("progress", [False, True])
def test_messages_use_logging(caplog, capsys, progress):
    with caplog.at_level(logging.INFO, "pyccnn"):
        pyccnn.fit(COSINE, OSCILLATOR, Training(iterations=1), progress=progress)
    assert ("pyccnn", logging.INFO, f"fitting {OSCILLATOR}") in caplog.record_tuples
    assert "fitting" not in capsys.readouterr().err


MODELS = {
    "CCNN": pyccnn.CCNN(order=2, width=2, hidden=1),
    "Equations": Equations(
        lambda a, b, f, k: [b + 0.1 * f(a), -k * a],
        {"a": 1.0, "b": 0.0},
        parameters={"f": Network(2), "k": Unknown(0.9)},
    ),
    "LatentODE": pyccnn.LatentODE(units=2, width=2),
    "TDNN": pyccnn.TDNN(),
    "WaveNet": pyccnn.WaveNet(filters=2, dilations=[1, 2], horizon=1),
}
OPTIONS = {
    "optimizer": "lbfgs",
    "iterations": 5,
    "segments": 5,
    "learning_rate": 0.003,
    "batch": 2,
    "weight_decay": 10.0,
    "weights": [1, 9],
    "validation": 0.3,
    "scale": False,
    "horizon": 0.7,
    "restarts": 2,
    "precision": "float32",
}
UNSUPPORTED = {
    "CCNN": set(),
    "Equations": {"batch", "precision"},
    "LatentODE": {"optimizer", "weights", "restarts"},
    "TDNN": {"restarts"},
    "WaveNet": {"optimizer", "horizon", "restarts"},
}


@pytest.mark.filterwarnings("ignore::pyccnn.FitWarning")
@pytest.mark.parametrize("name", MODELS)
def test_option_has_effect_or_raises(name):
    y = np.column_stack([np.cos(T) + NOISE, 0.2 - np.sin(T) + NOISE[::-1]])
    series = [Series(T[:stop], y[:stop]) for stop in (50, 40, 30)]

    def compute_losses(**options):
        training = Training(**{"optimizer": "adam", "iterations": 3} | options)
        return pyccnn.fit(series, MODELS[name], training, progress=False).history.loss.tolist()

    baseline = compute_losses()
    assert compute_losses() == baseline
    for option, value in OPTIONS.items():
        if option in UNSUPPORTED[name]:
            with pytest.raises(SettingError, match=f"{name} does not support {option}"):
                compute_losses(**{option: value})
        else:
            assert compute_losses(**{option: value}) != baseline, option


@pytest.mark.parametrize("option", ["learning_rate", "batch"])
def test_adam_option_requires_adam(option):
    with pytest.raises(SettingError, match=option):
        pyccnn.fit(COSINE, MODELS["CCNN"], Training(**{option: OPTIONS[option]}), progress=False)


@pytest.mark.parametrize("option", ["engine", "seed", "progress", "solver", "checkpoint"])
def test_array_as_fit_argument(option):
    with pytest.raises(SettingError):
        pyccnn.fit(COSINE, OSCILLATOR, **{option: np.ones(2)})


@pytest.mark.parametrize("option", sorted(vars(Training()).keys() - {"segments", "weights"}))
def test_array_as_training_option(option):
    with pytest.raises(SettingError, match=option):
        Training(**{option: np.ones(2)})


@pytest.mark.parametrize("option", ["validation", "learning_rate", "batch"])
def test_none_selects_default(option):
    assert Training(**{option: None}) == Training()


@pytest.mark.parametrize("name", ["self", "options", "algorithm"])
def test_reserved_solver_setting(name, tmp_path, capsys):
    np.savetxt(path := tmp_path / "data.csv", np.c_[T, COSINE.y], "%g", ",", "\n", "t,y", "", "")
    arguments = ["fit", str(path), "-o", str(tmp_path / "fit.ccnn"), "--set", f"solver.{name}=1"]
    assert main([*arguments, "--set", "fit.engine=embedded"]) == 1
    assert f"does not take the option {name}" in capsys.readouterr().err
