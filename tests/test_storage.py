"""Model files."""

import dataclasses
import io
import json
import os
import pkgutil
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plants import run_python, simulate_duffing

import pyccnn
from pyccnn import _serialization

FIXTURE_DIRECTORY = Path(__file__).with_name("models")


@pytest.fixture(scope="module")
def fit():
    model, training = pyccnn.CCNN(order=2, width=2), pyccnn.Training(iterations=2)
    return pyccnn.fit(simulate_duffing(100), model, training, progress=False)


@pytest.fixture(scope="module")
def model_path(fit, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.ccnn"
    fit.save(path)
    return path


def rewrite_member(model_path, name, transform):
    path = model_path.with_name("changed.ccnn")
    with (
        zipfile.ZipFile(model_path) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for member in old.namelist():
            new.writestr(
                member, transform(old.read(member)) if member == name else old.read(member)
            )
    return path


def test_archive_contains_json_and_arrays(fit, model_path):
    with zipfile.ZipFile(model_path) as archive:
        document = json.loads(archive.read("model.json"))
    assert document["version"] == 2
    index = document["fit"]["items"]["parameters"]["array"]
    np.testing.assert_array_equal(
        np.load(model_path, allow_pickle=False)[str(index)], fit.parameters
    )


@given(st.floats(0, 0.999))
def test_truncated_file_is_rejected(model_path, fraction):
    data, path = model_path.read_bytes(), model_path.with_name("short.ccnn")
    path.write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(pyccnn.ModelFileError, match="truncated"):
        pyccnn.load(path)


@given(st.floats(0, 0.999))
def test_flipped_byte_is_rejected_or_harmless(fit, model_path, fraction):
    data, path = bytearray(model_path.read_bytes()), model_path.with_name("flipped.ccnn")
    data[int(fraction * len(data))] ^= 0x55
    path.write_bytes(data)
    try:
        loaded = pyccnn.load(path)
    except pyccnn.ModelFileError:
        return
    assert (loaded.model, loaded.layout) == (fit.model, fit.layout)
    np.testing.assert_array_equal(loaded.parameters, fit.parameters)


def test_pickled_array_is_not_executed(model_path, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(pickled := io.BytesIO(), np.array([Payload()]), allow_pickle=True)
    with pytest.raises(pyccnn.ModelFileError):
        pyccnn.load(rewrite_member(model_path, "0.npy", lambda _: pickled.getvalue()))
    assert not (tmp_path / "ran").exists()


def test_newer_format_version_is_rejected(model_path):
    path = rewrite_member(
        model_path, "model.json", lambda t: t.replace(b'"version": 2', b'"version": 99')
    )
    with pytest.raises(pyccnn.ModelFileError, match=r"version 99.*Upgrade"):
        pyccnn.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_size_limits_apply_before_allocation(model_path):
    oversized = rewrite_member(model_path, "0.npy", lambda _: bytes(2**28 + 1))
    wide = model_path.with_name("wide.ccnn")
    shutil.copy(oversized, oversized := model_path.with_name("oversized.ccnn"))
    shutil.copy(
        rewrite_member(
            model_path,
            "model.json",
            lambda t: t.replace(b'"depth": 1', b'"depth": 32').replace(
                b'"width": 2', b'"width": 4096'
            ),
        ),
        wide,
    )
    out = run_python(f"""
        import resource
        series, model = plants.simulate_duffing(50), pyccnn.CCNN(width=2, hidden=0)
        pyccnn.fit(series, model, pyccnn.Training(iterations=1), progress=False)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, used + 2**27))
        for call in (
            lambda: pyccnn.load({str(oversized)!r}),
            lambda: pyccnn.load({str(wide)!r}).simulate(series),
            lambda: pyccnn.fit(series, pyccnn.CCNN(width=4096, depth=32)),
            lambda: pyccnn.fit(series, model, solver=pyccnn.Solver("RK4", dt=1e-12)),
        ):
            try:
                call()
            except (pyccnn.ModelFileError, pyccnn.SettingError) as error:
                print(error)
    """)
    assert out.count("the limit is") == 4


@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.glob("*/*.ccnn")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_released_model_predictions(path):
    """Never regenerate these files. A new format gets a new directory."""
    expected = np.load(path.with_name("expected.npz"))
    y = pyccnn.load(path).simulate(pyccnn.Series(expected["t"], expected["y"], expected["u"]), 40)
    np.testing.assert_allclose(y, expected[path.stem], atol=1e-4)


def test_failed_save_keeps_existing_file(fit, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.ccnn").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(pyccnn.ModelFileError, match="No space"):
        fit.save(path)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("model.ccnn", b"old")]


@pytest.mark.parametrize("tag", _serialization.FORMAT_TABLE)
def test_format_table_lists_every_field(tag):
    path, attributes = _serialization.FORMAT_TABLE[tag]
    cls = pkgutil.resolve_name(f"pyccnn.{path}")
    unlisted = {"options", "algorithm"} if cls is pyccnn.Solver else {"network"}
    assert set(attributes.values()) == {field.name for field in dataclasses.fields(cls)} - unlisted


def test_renamed_class_and_attribute_keep_format(fit, model_path, monkeypatch):
    renamed = dataclasses.make_dataclass("Renamed", ["losses", *"abcde"])
    fields = {"loss": "losses", "seconds": "a", "stage": "b", "stages": "c", "stopped": "d"}
    fields["outliers"] = "e"
    monkeypatch.setattr(pyccnn.errors, "Renamed", renamed, raising=False)
    monkeypatch.setitem(_serialization.FORMAT_TABLE, "History", ("errors:Renamed", fields))
    np.testing.assert_array_equal(pyccnn.load(model_path).history.losses, fit.history.loss)


def test_format_1_migrates_to_standard_json(tmp_path):
    old_path, new_path = FIXTURE_DIRECTORY / "format-1" / "Equations.ccnn", tmp_path / "new.ccnn"
    with zipfile.ZipFile(old_path) as archive:
        text = archive.read("model.json")
    assert b"Infinity" in text
    migrated = _serialization.migrate_document(json.loads(text))
    assert migrated["version"] == 2
    json.dumps(migrated, allow_nan=False)
    pyccnn.load(old_path).save(new_path)
    with zipfile.ZipFile(new_path) as archive:
        json.loads(archive.read("model.json"), parse_constant=pytest.fail)
    for path in old_path, new_path:
        state = pyccnn.load(path).model.states["x"]
        assert (state.lower, state.upper) == (-np.inf, np.inf)


def test_solver_options_round_trip(fit, tmp_path):
    solver = pyccnn.Solver("Tsit5", reltol=1e-4, maxiters=77)
    dataclasses.replace(fit, solver=solver).save(tmp_path / "model.ccnn")
    assert pyccnn.load(tmp_path / "model.ccnn").solver == solver


@pytest.mark.parametrize("compression", [zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_corrupt_compressed_member_is_rejected(tmp_path, compression):
    with zipfile.ZipFile(path := tmp_path / "model.ccnn", "w", compression) as archive:
        archive.writestr("model.json", json.dumps(list(range(1000))))
    content = path.read_bytes()
    path.write_bytes(content[:49] + b"\xff" * 64 + content[113:])
    with pytest.raises(pyccnn.ModelFileError, match="corrupt"):
        pyccnn.load(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs os.mkfifo")
def test_save_writes_into_fifo(fit, tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fit.save(path)
        (copy := tmp_path / "copy.ccnn").write_bytes(reader.read())
    assert path.is_fifo()
    np.testing.assert_array_equal(pyccnn.load(copy).parameters, fit.parameters)


@pytest.mark.parametrize("path", [None, 3, "a\0b"])
def test_invalid_path_is_rejected(fit, path):
    for function in fit.save, pyccnn.load:
        with pytest.raises(pyccnn.SettingError, match="path must be"):
            function(path)
