"""The code in the manual runs."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pyccnn

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/guide.md",
    "docs/models.md",
    "docs/engines.md",
    "docs/files.md",
    "docs/equations.md",
    "docs/latent.md",
    "docs/discrete.md",
]


@pytest.mark.parametrize(
    ("page", "fence"),
    [(page, "python") for page in PAGES]
    + [pytest.param(page, "python sciml", marks=pytest.mark.sciml) for page in PAGES[:4:3]],
)
def test_page_code_runs(page, fence, tmp_path, monkeypatch):
    text = (ROOT / page).read_text("utf-8")
    blocks = re.findall(rf"^```(?:python|{fence})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})
    plt.close("all")


def test_reference_lists_public_names():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    calls = {name for name in vars(pyccnn.Fit) if not name.startswith("_")} - {"check_continues"}
    assert {*pyccnn.__all__, *calls} <= listed
