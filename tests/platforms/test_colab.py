"""Under the versions in colab.txt. Colab's own page and its `google.colab` can't be had here."""

import importlib.metadata
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from accumlab._jupyter import WIDGET
from accumlab._shell import is_a_cell
from tests.lessons.test_notebooks import FOLDER, has_panel, has_player, run_lesson

LINES = Path(__file__).with_name("colab.txt").read_text().splitlines()
VERSIONS = dict(line.split("==") for line in LINES if not line.startswith("#"))
# As much of Colab as anywidget looks at.
AS_ON_COLAB = """
import sys, types, IPython, ipywidgets
assert (IPython.__version__, ipywidgets.__version__) == ("7.34.0", "7.7.1")
sys.modules["google.colab.output"] = types.SimpleNamespace(
    enable_custom_widget_manager=lambda: None, _widgets=types.SimpleNamespace(_installed_url="manager.js")
)
"""


def test_these_are_colabs_versions_and_an_install_leaves_them_in_place():
    assert {name: importlib.metadata.version(name) for name in VERSIONS} == VERSIONS
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    theirs = {**VERSIONS, "torch": "2.10.0", "numpy": "2.0.2", "matplotlib": "3.10.0", "psutil": "5.9.5"}
    needed = [need for need in map(Requirement, project["dependencies"]) if need.name in theirs]
    assert needed and [need.name for need in needed if theirs[need.name] not in need.specifier] == []


@pytest.mark.parametrize("name", ["00", "10", "playground"])
def test_a_lesson_runs_with_live_panels_and_players(name, tmp_path):
    moves_controls = name != "playground"  # test_playground.py moves those, and also runs under these versions
    cells, _ = run_lesson(next(FOLDER.glob(f"{name}*.ipynb")), tmp_path, [AS_ON_COLAB], moves_controls=moves_controls)
    live = [cell for cell in cells if has_panel(cell) or has_player(cell)]
    assert live and all({WIDGET, "image/png"} <= cell.outputs[-1].data.keys() for cell in live)
    for cell in filter(has_player, cells):  # without this, Colab shows no third party's widget
        assert cell.outputs[-1].metadata[WIDGET]["colab"]["custom_widget_manager"]["url"] == "manager.js"


def test_colabs_names_for_cells_are_known():
    assert is_a_cell("/tmp/ipython-input-3-2215.py") and is_a_cell("<ipython-input-3-9f2c>")
    assert not is_a_cell("/content/train.py")
