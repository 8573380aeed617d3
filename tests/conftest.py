import functools
import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

from pyccnn.engines.sciml import packages

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def get_sciml_skip_reason():
    """Return why the SciML engine cannot be tested, or a falsy value if it can."""
    missing = packages.get_missing_names()
    return missing and f"{missing[0]} is not installed; `pyccnn setup --sciml` installs it"


def pytest_configure(config):
    config.addinivalue_line("markers", "sciml: needs the SciML packages, and skips without them")


def pytest_runtest_setup(item):
    if item.get_closest_marker("sciml") and (reason := get_sciml_skip_reason()):
        if os.environ.get("PYCCNN_REQUIRE_SCIML"):
            pytest.fail(reason)
        pytest.skip(reason)


@pytest.fixture(
    scope="session", params=["embedded", pytest.param("sciml", marks=pytest.mark.sciml)]
)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("PYCCNN_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public records are absent; point PYCCNN_DATA at them")
    return directory
