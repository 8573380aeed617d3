"""pandas frames, as training data and in the calls of a fit."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from plants import simulate_duffing

import pyccnn
from pyccnn import CCNN, Series, Training, from_frame

MODEL, SHORT_TRAINING = CCNN(order=3, width=2, hidden=1), Training(iterations=8)


def make_frame(sample_count=200, seed=0):
    """Return a record across the start of daylight saving time in Berlin."""
    record = simulate_duffing(sample_count, seed)
    index = pd.date_range("2024-03-31 01:00", periods=sample_count, freq="min", tz="Europe/Berlin")
    return pd.DataFrame({"note": "x", "flow": record.u, "level": record.y}, index)


@pytest.fixture(scope="module")
def fit():
    train = from_frame(make_frame(), outputs="level", inputs="flow")
    return pyccnn.fit(train, MODEL, Training(iterations=8, restarts=2), progress=False)


def test_simulate_frame_matches_columns_by_name(fit):
    frame = make_frame(100, 1)
    expected = fit.simulate(Series(60.0 * np.arange(100), frame.level, frame.flow), 20)
    result = fit.simulate(frame[["level", "note", "flow"]].rename(columns=str.upper), 20)
    pd.testing.assert_frame_equal(result, pd.DataFrame({"level": expected}, frame.index), atol=1e-6)
    assert fit.score(frame, 20) == pytest.approx(
        np.sqrt(((result.level - frame.level) ** 2).mean())
    )
    assert fit.simulate(frame[["flow"]]).level.notna().all()
    with pytest.raises(pyccnn.DataError, match="no column 'flow'"):
        fit.simulate(frame[["level"]])


def test_forecast_frame(fit):
    frame = make_frame(100, 1)
    past, future = frame[:60], frame[60:].tz_convert("UTC")
    expected = fit.simulate(frame, 60).level[60:].to_numpy()
    for result in (
        fit.forecast(past, future),
        fit.forecast(past, future.index, future.flow.to_numpy()),
    ):
        assert result.index.equals(future.index)
        np.testing.assert_allclose(result.level, expected, atol=2e-3)
    bands = fit.forecast(past, future, quantiles=[0.1, 0.9])
    assert (bands[0.1].level < expected).all()
    assert (expected < bands[0.9].level).all()


def test_long_frame_keeps_row_order():
    records = {name: simulate_duffing(80, seed) for seed, name in enumerate("ab")}
    parts = [pd.DataFrame({"rig": n, "t": r.t, "u": r.u, "y": r.y}) for n, r in records.items()]
    frame = pd.concat(parts).sort_values("t")
    fit = pyccnn.fit(from_frame(frame, id="rig"), MODEL, SHORT_TRAINING, progress=False)
    result = fit.simulate(frame, 20)
    np.testing.assert_allclose(
        result.y[frame.rig == "b"], fit.simulate(records["b"], 20), atol=1e-6
    )
    forecast = fit.forecast(frame[frame.t < 10], frame[frame.t >= 10])
    past, future = records["b"].split(at=10)
    expected = fit.forecast(past, future.t, future.u)
    np.testing.assert_allclose(forecast.y[frame[frame.t >= 10].rig == "b"], expected, atol=1e-6)


def test_wide_frame_keeps_columns():
    t = np.arange(60.0)
    frame = pd.DataFrame({"north": np.sin(t / 3), "south": np.cos(t / 3)}, t)
    fit = pyccnn.fit(
        from_frame(frame, wide=True), pyccnn.NeuralODE(width=0, hidden=1), progress=False
    )
    expected = pd.DataFrame({"north": np.sin([20, 21]), "south": np.cos([20, 21])}, [60.0, 63.0])
    pd.testing.assert_frame_equal(fit.forecast(frame, [60.0, 63.0]), expected, atol=1e-2)


def test_fit_accepts_frame():
    record = simulate_duffing(100)
    frame = pd.DataFrame({"t": record.t, "u": record.u, "y": record.y})
    fits = (pyccnn.fit(data, MODEL, SHORT_TRAINING, progress=False) for data in (frame, record))
    np.testing.assert_array_equal(*(fit.parameters for fit in fits))


def test_repeated_times():
    frame = pd.DataFrame({"t": [0, 1, 1, 2], "y": [0, 1, 3, 4]}, list("abcd"))
    with pytest.raises(pyccnn.DataError, match=r"row c repeats that on row b. Pass repeats="):
        from_frame(frame)
    for repeats, middle in ("mean", 2), ("first", 1), ("last", 3):
        assert from_frame(frame, repeats=repeats).y.tolist() == [0, middle, 4]


def test_missing_input_requires_bridge():
    frame = pd.DataFrame({"t": np.arange(100.0), "u": np.arange(100.0), "y": 1.0})
    frame.loc[[7, 8], "u"] = np.nan
    with pytest.raises(pyccnn.DataError, match=r"'u' is empty on row 7. Pass missing='bridge'"):
        from_frame(frame)
    (signal,) = from_frame(frame, missing="bridge").u
    assert signal.t[6:8].tolist() == [6, 9]
    frame.loc[40:69, "u"] = np.nan
    with pytest.raises(pyccnn.DataError, match=r"from row 39 to row 70.*gaps='split'"):
        from_frame(frame, missing="bridge")
    parts = from_frame(frame, missing="bridge", gaps="split")
    assert [part.t[[0, -1]].tolist() for part in parts] == [[0, 39], [70, 99]]


def test_outage_splits_record():
    t = np.append(np.arange(30.0), 500 + np.arange(30))
    frame = pd.DataFrame({"t": t, "u": np.sin(t), "y": np.cos(t)})
    with pytest.raises(pyccnn.DataError, match=r"from row 29 to row 30.*gaps='split'"):
        from_frame(frame)
    with pytest.raises(pyccnn.DataError, match=r"from t=29.0 to t=500"):
        Series(t, frame.y, frame.u)
    assert [len(part) for part in from_frame(frame, gaps="split")] == [30, 30]
    assert len(from_frame(frame, max_gap=600)) == len(from_frame(frame[["t", "y"]])) == 60


def test_temperature_column_is_not_time():
    frame = pd.DataFrame({"time": [0.0, 10, 20], "T": [20.0, 24, 26]})
    for data in frame, frame.set_index(pd.to_timedelta(frame.time, "s").rename(None))[["T"]]:
        series = from_frame(data)
        assert (series.t.tolist(), series.y.tolist()) == ([0, 10, 20], [20, 24, 26])


def test_other_kind_of_time_is_rejected(fit):
    frame = make_frame(100, 1)
    assert fit.score(frame.reset_index()) == fit.score(frame)
    for invalid in frame.reset_index(drop=True), frame.tz_convert(None):
        with pytest.raises(pyccnn.DataError, match=r"no time column|dates with a zone"):
            fit.score(invalid)
    with pytest.raises(pyccnn.DataError, match="but the future has dates"):
        fit.forecast(frame[:60], frame[60:].tz_localize(None))


def test_other_channel_names_are_rejected(fit):
    other = from_frame(
        make_frame().rename(columns={"level": "load"}), outputs="load", inputs="flow"
    )
    with pytest.raises(pyccnn.DataError, match=r"must be \['level'\]"):
        fit.simulate(other)


def test_input_gap_is_rejected(fit):
    frame = make_frame(300, 1)
    with pytest.raises(pyccnn.DataError, match="has no samples from"):
        fit.forecast(frame[:60], frame[200:])
    with pytest.raises(pyccnn.DataError, match="has no samples from"):
        Series(np.arange(120), u=pyccnn.Signal([*range(12), 119], np.ones(13)))


def test_scalar_timestamps(fit):
    frame = make_frame(60, 1)
    past, _ = from_frame(frame, outputs="level", inputs="flow").split(at=frame.index[50])
    assert len(past) == 50
    stream = fit.stream(initial=fit.state(past))
    expected = fit.forecast(frame[:50], frame[50:51]).level.item()
    assert stream.push(frame.index[50], frame.flow.iloc[50]) == pytest.approx(expected, abs=5e-3)


def test_continued_training_needs_one_observed_output():
    record = simulate_duffing(100)
    both = Series(record.t, np.c_[record.y, -record.y], record.u)
    start = pyccnn.fit(both, MODEL, SHORT_TRAINING, progress=False)
    partial = Series(record.t, both.y * [1, np.nan], record.u)
    assert (
        pyccnn.fit(partial, training=SHORT_TRAINING, start=start, progress=False).score(partial)[0]
        < 0.1
    )
    with pytest.raises(pyccnn.DataError, match="nothing to fit"):
        pyccnn.fit(Series(record.t, u=record.u), start=start)


@pytest.fixture(scope="module")
def array_fit():
    """A fit of a Series, which knows no time column."""
    return pyccnn.fit(simulate_duffing(100), MODEL, SHORT_TRAINING, progress=False)


@pytest.mark.parametrize("name", ["time_s", "timestamp", "Time (s)", "seconds"])
def test_later_frame_uses_time_column(array_fit, name):
    record = simulate_duffing(100, 1)
    frame = pd.DataFrame({name: record.t, "u": record.u, "y": record.y})
    np.testing.assert_array_equal(array_fit.simulate(frame, 20).y, array_fit.simulate(record, 20))


def test_row_numbers_are_not_times(array_fit):
    record = simulate_duffing(100, 1)
    frame = pd.DataFrame({"u": record.u, "y": record.y})
    for rows in frame, frame[frame.index != 3]:
        with pytest.raises(pyccnn.DataError, match="row numbers are not times"):
            array_fit.simulate(rows)
    for function in array_fit.simulate, from_frame:
        for t in record.t, record.t**2:
            with pytest.raises(pyccnn.DataError, match="'x' increases like a time column"):
                function(frame.assign(x=t))
    assert from_frame(frame).t.tolist() == list(range(100))


def test_from_frame_hint_appears_only_for_table_options(array_fit):
    frame = pd.DataFrame({"t": [0.0, 1, 1], "u": 1.0, "y": 2.0})
    with pytest.raises(pyccnn.DataError, match=r"repeats= to pyccnn\.from_frame"):
        array_fit.simulate(frame)
    with pytest.raises(pyccnn.DataError, match=r"no UTC offset") as caught:
        array_fit.simulate(frame.assign(t=["2026-01-01 10:00Z"] * 2 + ["2026-01-01 11:00"]))
    assert "from_frame" not in str(caught.value)


def test_forecast_continues_times_of_day_past_midnight():
    labels = pd.date_range("2026-01-01 22:30", periods=100, freq="min").strftime("%H:%M:%S")
    frame = pd.DataFrame({"time": labels, "y": np.sin(np.arange(100) / 3)})
    fit = pyccnn.fit(frame, pyccnn.NeuralODE(width=0, hidden=1), progress=False)
    forecast = fit.forecast(frame[:92], frame[92:][["time"]])
    np.testing.assert_allclose(forecast.y, frame.y[92:], atol=0.02)


@pytest.mark.parametrize("origin", [pd.Timedelta(0), pd.Timestamp("2026-03-01")], ids=str)
def test_nanosecond_index_keeps_resolution(origin):
    index = origin + pd.to_timedelta(2500 * np.arange(100), unit="ns")
    for series in from_frame(pd.DataFrame({"y": 1.0}, index)), Series(list(index)):
        # The spacing of float64 seconds since 1970 is 2.4e-7.
        np.testing.assert_allclose(np.diff(series.t), 2.5e-6, rtol=0, atol=2.5e-7)


@pytest.mark.parametrize("origin", [np.timedelta64(0, "m"), np.datetime64("2026-03-01T00:00")])
def test_list_of_numpy_times_becomes_seconds(origin):
    t = list(origin + np.arange(3).astype("timedelta64[m]"))
    assert np.diff(Series(t).t).tolist() == [60, 60]


def test_python_dates_become_seconds():
    for t in [datetime(1970, 1, 2), datetime(1970, 1, 3)], [date(1970, 1, 2), date(1970, 1, 3)]:
        assert (
            Series(t).t.tolist() == from_frame(pd.DataFrame({"t": t})).t.tolist() == [86400, 172800]
        )


def test_arrow_dates_and_binary_cells():
    t = pd.array([date(1970, 1, 2), date(1970, 1, 3)], "date32[pyarrow]")
    assert from_frame(pd.DataFrame({"t": t, "y": 1.0})).t.tolist() == [86400, 172800]
    with pytest.raises(pyccnn.DataError, match="'y' holds binary data"):
        from_frame(pd.DataFrame({"t": t, "y": b"\xff"}))


def test_timedelta_jumps_become_seconds():
    signal = pyccnn.Signal.function(np.sin, jumps=np.array([97, 98], "timedelta64[m]"))
    assert signal.jumps.tolist() == [5820, 5880]
