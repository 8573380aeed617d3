"""Engine selection, and the errors when the SciML packages are unavailable."""

import json
import os
import socket
import tomllib
from pathlib import Path

import pytest
from plants import assert_stiff_plant_fits, run_python

import pyccnn
from pyccnn import CCNN, Solver, cli
from pyccnn.engines import selection

ROOT = Path(__file__).parents[1]


@pytest.fixture
def select_engine_name(monkeypatch):
    monkeypatch.delenv("PYCCNN_ENGINE", raising=False)
    monkeypatch.setattr(selection.SCIML, "start", lambda: None)
    return lambda *arguments: selection.select_engine(*arguments).name


def test_auto_selection(select_engine_name):
    for solver in Solver("Tsit5"), Solver("TRBDF2", 1e-6, maxiters=10):
        assert select_engine_name("auto", solver) == "embedded"
    for solver in Solver("Vern9"), Solver("RK4", sensealg="Gauss"), Solver("BS3", 1e-3, dtmax=1):
        assert select_engine_name("auto", solver) == "sciml"
    assert (
        select_engine_name("auto", Solver("Tsit5"), CCNN(network=print).sciml_requirement)
        == "sciml"
    )


def test_explicit_engine_has_no_fallback(select_engine_name, monkeypatch):
    monkeypatch.setenv("PYCCNN_ENGINE", "sciml")
    assert select_engine_name("auto", Solver("Tsit5")) == "sciml"
    assert select_engine_name("embedded", Solver("Tsit5")) == "embedded"
    with pytest.raises(pyccnn.SettingError, match="does not take the solver Rodas5P"):
        select_engine_name("embedded", Solver("Rodas5P"))


def test_unknown_solver_names():
    with pytest.raises(pyccnn.SettingError, match="Did you mean 'Rodas5P'"):
        Solver("rodas5p")
    with pytest.raises(pyccnn.SettingError, match="Unknown solver"):
        Solver("Tsit5(); exit()")
    with pytest.raises(pyccnn.SettingError, match="Did you mean 'GaussAdjoint'"):
        Solver("Tsit5", sensealg="GausAdjoint")


def test_embedded_stiff_fit():
    assert_stiff_plant_fits("TRBDF2", "embedded")


def test_julia_package_lists_agree():
    listed = json.loads((ROOT / "pyccnn" / "juliapkg.json").read_text())["packages"]
    project = tomllib.loads((ROOT / "Project.toml").read_text())
    package = tomllib.loads((ROOT / "julia" / "CCNN" / "Project.toml").read_text())
    assert project["deps"] == {n: p["uuid"] for n, p in listed.items()} | {"CCNN": package["uuid"]}
    for name, entry in listed.items():
        assert project["compat"][name] == entry["version"]
        assert package["compat"].get(name, entry["version"]) == entry["version"]
    assert set(package["weakdeps"]) - {"Random", "SparseArrays"} <= set(listed)


@pytest.mark.parametrize("offline", [True, False])
def test_unreachable_registry_error(tmp_path, offline):
    code = """
    try:
        pyccnn.fit(plants.simulate_duffing(50), solver="Rodas5P")
    except pyccnn.EngineError as error:
        print(error, "juliacall" in sys.modules)
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON_JULIA")}
    with socket.socket() as closed_socket:  # bound and not listening, so it refuses connections
        closed_socket.bind(("127.0.0.1", 0))
        environment |= {
            "PYTHON_JULIAPKG_PROJECT": str(tmp_path),
            "JULIA_PKG_OFFLINE": str(offline).lower(),
            "JULIA_PKG_SERVER": f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
        }
        pyccnn.engines.julia.find_or_install()
        out = run_python(code, env=environment)
    assert "registry can't be reached" in out
    assert out.endswith("Vern7, TRBDF2. SciML was chosen for the solver Rodas5P. False\n")


def test_setup_doctor_and_solvers_commands(capsys):
    assert cli.main(["setup"]) == cli.main(["doctor"]) == cli.main(["solvers"]) == 0
    out = capsys.readouterr().out
    assert "Julia      1." in out
    assert ["Rodas5P", "5", "yes", "sciml"] in [line.split() for line in out.splitlines()]
