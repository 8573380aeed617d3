"""The `pyccnn` command."""

import contextlib
import io
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plants import simulate_duffing

import pyccnn
from pyccnn.cli import main

TRAIN, TEST = simulate_duffing(300), simulate_duffing(100, seed=1)
SETTINGS = """
[model]
order = 3
width = 9
hidden = 1
[training]
iterations = 8
"""


def run_command(capsys, line, exit_code=0):
    assert main(line.split()) == exit_code
    return capsys.readouterr()


@pytest.fixture(scope="module", autouse=True)
def working_directory(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("commands")):
        write_files()
        yield


def write_files():
    for name, series in ("train", TRAIN), ("test", TEST):
        frame = pd.DataFrame({"when": series.t, "push": series.u, "=pos": series.y})
        frame.to_csv(f"{name}.csv", index=False)
    frame[:60].to_csv("past.csv", index=False)
    frame[60:].drop(columns="=pos").to_csv("plan.csv", index=False)
    Path("fit.toml").write_text(SETTINGS)
    options = "--time when --inputs push --outputs =pos --config fit.toml --set model.width=2"
    assert main(f"fit train.csv {options} --seed 3 -o m.ccnn".split()) == 0


def test_fit_matches_python_call(capsys):
    model, training = pyccnn.CCNN(order=3, width=2, hidden=1), pyccnn.Training(iterations=8)
    expected = pyccnn.fit(TRAIN, model, training, seed=3, progress=False)
    np.testing.assert_array_equal(pyccnn.load("m.ccnn").parameters, expected.parameters)
    assert "push (cubic hold)" in run_command(capsys, "show m.ccnn").out


def test_simulate_and_forecast(capsys):
    fit = pyccnn.load("m.ccnn")
    out, err = run_command(capsys, "simulate m.ccnn test.csv --warmup 50")
    table = pd.read_csv(io.StringIO(out))
    assert list(table) == ["when", "'=pos"]  # a spreadsheet must not parse it as a formula
    np.testing.assert_array_equal(table.to_numpy(), np.c_[TEST.t, fit.simulate(TEST, 50)])
    assert f"RMSE {fit.score(TEST, 50):.4g}" in err
    run_command(capsys, "forecast m.ccnn past.csv --future plan.csv -o forecast.csv")
    forecast = pd.read_csv("forecast.csv").to_numpy()
    np.testing.assert_allclose(forecast, np.c_[TEST.t, fit.simulate(TEST, 60)][60:], atol=2e-3)


def test_forecast_steps_continue_dates(capsys):
    days = pd.date_range("2024-01-01", periods=70)
    pd.DataFrame({"time": days, "y": np.sin(np.arange(70) / 2)}).to_csv("d.csv", index=False)
    run_command(
        capsys, "fit d.csv -q --model NeuralODE --set model.width=0 --set model.hidden=1 -o d.ccnn"
    )
    table = pd.read_csv(io.StringIO(run_command(capsys, "forecast d.ccnn d.csv --steps 2").out))
    assert table.time.tolist() == ["2024-03-11", "2024-03-12"]
    np.testing.assert_allclose(table.y, np.sin([35, 35.5]), atol=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv", "No such file"),
        ("fit train.csv --time when -o train.csv", "also read"),
        ("fit train.csv --time when -o no/such/m.ccnn", "existing directory"),
        ("fit train.csv --set model.widht=3", "Did you mean 'width'"),
        ("fit train.csv --set width", "SECTION.NAME"),
        ("fit train.csv --config train.csv", "not TOML"),
        ("simulate train.csv test.csv", "not a pyccnn model"),
        ("fit train.csv --encoding klingon", "Unknown encoding"),
        ("fit train.csv --time when --set data.inputs=5", "no column '5'"),
        ("forecast m.ccnn past.csv --steps 3", "--future"),
    ],
)
def test_error_message_and_exit_code(capsys, line, message):
    assert message in run_command(capsys, line, exit_code=1).err


def test_later_files_match_columns_by_name(capsys):
    frame = pd.read_csv("train.csv").rename(columns={"when": "t", "push": "u"}).assign(b=-TRAIN.y)
    frame.to_csv("p.csv", index=False)
    frame[["t", "b", "u", "=pos"]].rename(columns={"b": "B"}).to_csv("q.csv", index=False)
    run_command(
        capsys, "fit p.csv q.csv --config fit.toml --set model.output_memory=False -o two.ccnn"
    )
    fit = pyccnn.load("two.ccnn")
    assert fit.model.output_memory is False
    assert fit.score(frame, metric="nrmse").max() < 0.2
    run_command(capsys, "fit test.csv --start m.ccnn --set training.iterations=1 -o more.ccnn")


def test_forecast_steps_follow_calendar(capsys):
    months = pd.date_range("2015-01-01", periods=60, freq="MS")
    pd.DataFrame({"t": months, "y": np.sin(np.arange(60) / 2)}).to_csv("d.csv", index=False)
    run_command(capsys, "fit d.csv -q --set model.width=0 --set model.hidden=1 -o d.ccnn")
    table = pd.read_csv(io.StringIO(run_command(capsys, "forecast d.ccnn d.csv --steps 3").out))
    assert table.t.tolist() == ["2020-01-01", "2020-02-01", "2020-03-01"]


def test_option_hint_appears_only_for_table_options(capsys):
    Path("repeated.csv").write_text("t,y\n0,1\n0,2\n")
    assert "--set data.repeats=VALUE" in run_command(capsys, "fit repeated.csv", 1).err
    assert "--set" not in run_command(capsys, "fit test.csv --time when --inputs a=b", 1).err


@pytest.mark.parametrize(
    ("suffix", "write", "read"),
    [
        ("xlsx", pd.DataFrame.to_excel, pd.read_excel),
        ("parquet", pd.DataFrame.to_parquet, pd.read_parquet),
    ],
)
def test_suffix_selects_format(capsys, suffix, write, read):
    frame = pd.read_csv("test.csv").rename(columns={"=pos": " =pos"})  # not a formula
    write(frame, f"test.{suffix}", index=False)
    run_command(capsys, f"simulate m.ccnn test.{suffix} --warmup 50 -o out.{suffix}")
    expected = np.c_[TEST.t, pyccnn.load("m.ccnn").simulate(TEST, 50)]
    np.testing.assert_allclose(read(f"out.{suffix}"), expected, atol=1e-6)


def test_time_zone_encoding_and_missing_values(capsys):
    dates = pd.date_range("2026-10-23", periods=80, freq="h", tz="Europe/Berlin")
    y = np.where(np.arange(80) == 9, -9999, np.sin(np.arange(80) / 2))
    frame = pd.DataFrame({"time": dates.tz_localize(None), "°C": y})
    frame.to_csv("local.csv", index=False, encoding="cp1252")
    options = "--encoding cp1252 --missing-values -9999"
    model = "--model NeuralODE --set model.width=0 --set model.hidden=1"
    run_command(capsys, f"fit local.csv {options} {model} --time-zone Europe/Berlin -q -o l.ccnn")
    output = run_command(capsys, f"forecast l.ccnn local.csv {options} --steps 2").out
    table = pd.read_csv(io.StringIO(output))
    assert table.time.tolist() == ["2026-10-26 07:00:00+01:00", "2026-10-26 08:00:00+01:00"]
    np.testing.assert_allclose(table["°C"], np.sin([40, 40.5]), atol=0.02)


@pytest.mark.skipif(sys.platform == "win32", reason="needs os.mkfifo")
def test_output_is_written_into_fifo(capsys):
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        run_command(capsys, "simulate m.ccnn test.csv -o fifo")
        assert reader.read() == run_command(capsys, "simulate m.ccnn test.csv").out
    assert Path("fifo").is_fifo()
