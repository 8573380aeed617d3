"""Table files, in the forms that loggers and spreadsheets write."""

import os
import sys
import threading
from datetime import date, time

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyccnn

ROWS = "0,1.5,0.25\n0.5,2,\n1,-3,1e3\n"
CLEAN = "t,u,y\n" + ROWS


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return pyccnn.read_csv(path, **options)

    return read_text


def assert_clean(series):
    assert_array_equal(series.t, [0, 0.5, 1])
    assert_array_equal(series.u, [1.5, 2, -3])
    assert_array_equal(series.y, [0.25, np.nan, 1000])


def format_table(dates, date_format, header="time"):
    return f"{header},y\n" + "".join(f"{cell},1\n" for cell in dates.strftime(date_format))


def to_seconds(dates):
    return [timestamp.timestamp() for timestamp in dates]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN + "\0\0\0",
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", ", ", "|", " ; ")),
        CLEAN.replace("2,\n", "2,NaN\n").replace(",", "   "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Time, flow and level\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.upper(),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        't,u,y\n0,"1,5","0,25"\n"0,5",2,\n1,-3,1e3\n',
        *(
            header + ROWS
            for header in (
                "Rig 4, run 2\n\nt,u,y\n",
                '"Rig 4\nsecond run"\nt,u,y\n',
                "Operator,A\nTime,10:00:00\nt,u,y\n",
                "Date,2026-03-01,\nTime,10:00:00,\ntimestamp,u,y\n",
                "Gain,1,2\n1,2,3\n4,5,6\n7,8,9\nt,u,y\n",
                "setting,1\n" * 200 + "t,u,y\n",
                "# Rig 4\n# t,u,y\n",
                "%t,u,y\n",
                "t,u,y\ns,V,degC\n",
                "time_s,u,y\nseconds,1,m3/h\n,Smp,Avg\n",
                "Time (s),u [V],y (°C)\n",
                '"Time\n(s)",u,y\n',
            )
        ),
        *(CLEAN.replace("2,\n", f"2,{status}\n") for status in ("Bad", "---", "#DIV/0!", "Err 5")),
        *(CLEAN.replace("2,\n", f"2,\n{row}\n") for row in ("t,u,y", "# a, b, c, 4", "Restarted")),
        CLEAN + "\nEnd of data\nRows: 3\nMean,0.17,500\n",
        CLEAN.replace("-3", "−3").replace("1e3", "1 000"),
        CLEAN.replace("1e3", '"1,000.00"'),
        "t;u;y\n0;1,5;0,25\n0,5;2;\n1;-3;1.000,0\n",
        "t,u,y\n1,-3,1e3\n0.5,2,\n0,1.5,0.25\n",
        ",t,u,y,note,gain\n0,0,1.5,0.25,ok,2\n1,0.5,2,,2nd try failed,2\n2,1,-3,1e3,,2\n",
        "No.,t,u,level,status\n1,0,1.5,0.25,ok\n2,0.5,2,,off line\n3,1,-3,1e3,ok\n",
        "seconds,u,T\n" + ROWS,
    ],
    ids=lambda text: repr(text[:60]),
)
def test_variant_equals_clean_file(read_text, text):
    assert_clean(read_text(text))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (("180 °C\n" + CLEAN).encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace("2,\n", "2,-9999.0\n"), {"missing_values": -9999}),
        (CLEAN.replace("2,\n", "2,<0.1\n"), {"missing_values": ["<0.1"]}),
        ("t;u;y\n0;1,5;0,25\n0,5;2;\n1;-3;1.000\n", {"decimal": ","}),
        ("x,a (V),b [m]\n" + ROWS, {"time": "x", "inputs": "a", "outputs": "B"}),
    ],
)
def test_option_resolves_variant(read_text, text, options):
    assert_clean(read_text(text, **options))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("t,y\n", {}, "no rows"),
        (ROWS, {}, "no header"),
        ("when,y\n0,1\n", {}, "time="),
        ("time_s,time_ms,y\n0,0,1\n", {}, "Any of.*time="),
        (CLEAN, {"outputs": ["yy"]}, "Did you mean 'y'"),
        ("t,y,y\n0,1,2\n", {}, "2 columns are named"),
        ("t,heater,y\n" + ROWS, {}, r"\['heater'\] have no role"),
        *(
            (f"t,y\n0,1\n\n1,{cell}\n", {}, f"'{cell}' on line 4, column 'y', is not a number")
            for cell in ("2.5 V", "2..5", "O.5", "1O", "l", "<0.1", "5%", "EUR 5", "１２")
        ),
        ("t,level\n0,1 m\n1,2 m\n", {}, "'1 m' on line 2"),
        ("t,y\n0,high\n1,low\n", {}, "'high' on line 2"),
        ("t,y\n0,1\n1,inf\n", {}, "line 3.*not finite"),
        ("t,u,y\n0,1,1\n1,OFF,2\n2,1,3\n", {"missing": "bridge"}, "'OFF' on line 3"),
        ("t,u,y\n0,1,1\n1,,2\n", {}, "'u' is empty on line 3. Pass missing="),
        ("t,y\nO,1.5\n1,2\n", {}, "'O' on line 2"),
        ("t,y\n0,1\n,2\n", {}, "'t' is empty on line 3"),
        ("t,y\n0,1\n1,2\n1,3\n", {}, "line 4 repeats"),
        ("t,y\n0,1\n1,2\nt,u\n2,3\n", {}, "second table"),
        ('t,y\n0,"1,234"\n', {}, "thousands"),
        ("t;y\n0;999\n1;1.001\n", {}, "'1.001' on line 3.*thousands"),
        ("t;u;y\n0;0,5;1.001\n1;0,6;1.002\n", {}, "thousands"),
        ('t,y\n0,1.5\n1,"2,5"\n2,3.5\n', {}, "'2,5' on line 3"),
        ("t,y\n0,1,5\n1,2,5\n", {}, "do not match the header"),
        ("t,y\n01/02/2024,1\n01/03/2024,1\n", {}, "order of day.*date_format="),
        ("t,y\n08:00,1\n08:10,1\n", {}, "hh:mm or mm:ss"),
        ("t,y\n1030,1\n1100,1\n1130,1\n1200,1\n", {}, "without colons"),
        ("t,y\n2024-01-31,1\nsoon,2\n", {}, "'soon' on line 3"),
        ("t,y\n2024-01-31 10:00 CET,1\n", {}, "time_zone="),
        ("t,y\n2026-03-29 02:30,1\n", {"time_zone": "Europe/Berlin"}, "does not exist"),
        ("t,y\n19:00:00,1\n20:00:00,1\n00:00:00,1\n01:00:00,1\n", {}, "line 4 is earlier"),
        *((CLEAN.encode(name), {}, "encoding=") for name in ("utf-16", "utf-16-le")),
    ],
)
def test_invalid_file_names_cause(read_text, text, options, message):
    with pytest.raises(pyccnn.DataError, match=message):
        read_text(text, **options)


@pytest.mark.parametrize(
    "options",
    [{"date_format": "%Y-%m-%Q"}, {"encoding": "hex"}, {"time_zone": "Berlin"}, {"decimal": ";"}],
)
def test_invalid_option_is_named(read_text, options):
    with pytest.raises(pyccnn.SettingError, match=next(iter(options))):
        read_text("t,y\n2026-03-15,1\n", **options)


def test_named_columns(read_text):
    series = read_text("time,a,b,c\n0,1,2,3\n1,4,5,6\n", time="time", inputs="b", hold="zero")
    assert (series.output_names, series.input_names, series.hold) == (("a", "c"), ("b",), "zero")
    assert series.y.tolist() == [[1, 3], [4, 6]]


def test_numbered_columns_are_channels(read_text):
    series = read_text("t,u1,u_fan,y1,y2\n0,1,ON,3,4\n1,5,off,7,8\n")
    assert (series.u.tolist(), series.y.tolist()) == ([[1, 1], [5, 0]], [[3, 4], [7, 8]])


def test_three_decimals_are_not_thousands(read_text):
    assert read_text("t;y\n0;120\n1;120.125\n").y.tolist() == [120, 120.125]


def test_record_labels_are_kept(read_text):
    records = read_text("id,t,y\n007,0,1\nNA,0,5\n007,1,2\n#7,3,9\n", id="id")
    assert [(r.name, r.y.tolist()) for r in records] == [("007", [1, 2]), ("NA", [5]), ("#7", [9])]


def test_wide_records(read_text):
    first, second = read_text("t,1,2\n0,1,\n1,2,4\n", wide=True)
    assert (first.name, first.y.tolist(), second.name, second.y[1]) == ("1", [1, 2], "2", 4)


@pytest.mark.parametrize("start", ["2026-05-31 13:00", "2026-01-02 00:00"])
@pytest.mark.parametrize(
    ("header", "date_format"),
    [
        *(
            ("time", date_format)
            for date_format in (
                *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%Y-%m-%d %H:%M:%S.%f +0000"),
                *("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%m/%d/%y %H:%M", "%d.%m.%y %H:%M"),
                *("%d-%b-%Y %H:%M:%S", "%d-%b-%y %H:%M", '"%B %d, %Y %H:%M"'),
                *("%a %b %d %H:%M:%S %Y", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d_%H%M%S"),
            )
        ),
        ("", "%Y-%m-%d %H:%M"),
        ("Logged at", "%d.%m.%Y %H:%M"),
        ("Date,Time", "%Y-%m-%d,%H:%M"),
        ("Date,Time", "%Y%m%d,%I:%M %p"),
        ("Datum,Uhrzeit", "%d.%m.%Y,%H:%M:%S"),
    ],
)
def test_date_formats(read_text, start, header, date_format):
    dates = pd.date_range(start, periods=48, freq="h")
    assert_array_equal(read_text(format_table(dates, date_format, header)).t, to_seconds(dates))


@pytest.mark.parametrize(
    ("header", "written", "date_format"),
    [
        ("time", "%d/%m/%Y %H:%M", "%d/%m/%Y %H:%M"),
        ("time", "%d/%m/%Y %H:%M", "%d/%m/%Y"),
        ("Date,Time", "%Y-%m-%d,%H:%M", "%H:%M"),
        ("Date,Time", "%Y-%m-%d,%H%M", "%H%M"),
        ("Date,Time", "%Y-%m-%d,%H", "%H"),
    ],
)
def test_explicit_date_format(read_text, header, written, date_format):
    dates = pd.date_range("2026-03-01 08:00", periods=5, freq="25h")
    series = read_text(format_table(dates, written, header), date_format=date_format)
    assert_array_equal(series.t, to_seconds(dates))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("-0:00:01|0:00:01.5|30:00:00", [-1, 1.5, 108000]),
        ("23:59:00|00:00:00|00:01:00", [86340, 86400, 86460]),
        ("23:58|23:59|00:00", [86280, 86340, 86400]),
        ("11:59 PM|12:00 AM|12:01 AM", [86340, 86400, 86460]),
        ("59:59.0|59:59.5|00:00.0", [3599, 3599.5, 3600]),
        ("0 days 00:00:01|1 days 00:00:00", [1, 86400]),
        ("1970-01-01T03:00+01:00|1970-01-01T00:00-03:30", [7200, 12600]),
        ("13/01/1970|13/01/1970 06:00", [12 * 86400, 12.25 * 86400]),
        ("Jan 1970|Feb 1970", [0, 31 * 86400]),
    ],
)
def test_time_values(read_text, cells, expected):
    assert_allclose(read_text("t,y\n" + cells.replace("|", ",1\n") + ",1\n").t, expected)


@pytest.mark.parametrize("frequency", ["15min", "h", "2h"])
@pytest.mark.parametrize("start", ["2026-03-28 22:00", "2026-10-24 22:00", "2026-10-24 23:00"])
def test_time_zone_resolves_daylight_saving(read_text, start, frequency):
    dates = pd.date_range(start, periods=30, freq=frequency, tz="Europe/Berlin")
    series = read_text(format_table(dates, "%Y-%m-%d %H:%M"), time_zone="Europe/Berlin")
    assert_array_equal(series.t, to_seconds(dates))


@pytest.mark.parametrize("frequency", ["15min", "h"])
@pytest.mark.parametrize(
    ("start", "expectation"),
    [
        ("2026-03-29", lambda match: pytest.warns(pyccnn.FitWarning, match=match)),
        ("2026-10-25", lambda match: pytest.raises(pyccnn.DataError, match=match)),
    ],
)
def test_daylight_saving_without_zone_is_diagnosed(read_text, start, expectation, frequency):
    dates = pd.date_range(start, periods=24, freq=frequency, tz="Europe/Berlin")
    with expectation("daylight saving.*time_zone="):
        read_text(format_table(dates, "%Y-%m-%d %H:%M"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs os.mkfifo")
def test_pipe_is_read_completely(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    text = "t,y\n" + "".join(f"{index},0.25\n" for index in range(3000))
    threading.Thread(target=path.write_text, args=[text], daemon=True).start()
    assert_array_equal(pyccnn.read_csv(path).t, np.arange(3000))


def test_workbook(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    rows = [[], ["Rig 4"], ["Date", "Time", "y"], [None, None, "°C"]]
    rows += [[date(1970, 1, 2), time(hour), y] for hour, y in enumerate([0.1, "Bad", "2.5"])]
    for row in rows:
        workbook.active.append([None, *row])
    workbook.create_sheet("Notes").append(["Calibrated", 2026])
    workbook.save(path)
    series = pyccnn.read_table(path)
    assert_array_equal([series.t, series.y], [[86400, 90000, 93600], [0.1, np.nan, 2.5]])
    workbook.active["D7"] = "2.5 V"
    workbook.copy_worksheet(workbook.active)
    workbook.save(path)
    with pytest.raises(pyccnn.DataError, match="sheet="):
        pyccnn.read_table(path)
    with pytest.raises(pyccnn.DataError, match="V' on line 7"):
        pyccnn.read_table(path, sheet="Sheet")


def test_parquet(tmp_path):
    frame = pd.DataFrame({"u": [1.5, 2, -3], "y": [0.25, None, 1e3]}, [0, 0.5, 1])
    frame.to_parquet(path := tmp_path / "log.parquet")
    assert_clean(pyccnn.read_table(path))
    frame.to_parquet(path, index=False)
    with pytest.raises(pyccnn.DataError, match="time="):
        pyccnn.read_table(path)


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet"])
def test_missing_or_corrupt_file(tmp_path, name):
    with pytest.raises(pyccnn.DataError, match="No such file"):
        pyccnn.read_table(tmp_path / name)
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(pyccnn.DataError, match="corrupt"):
        pyccnn.read_table(tmp_path / name)
