"""The package away from its checkout. It is installed without dependencies, and borrows this environment's."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.lessons.browser import jupyterlab

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SOURCES = ["accumlab", "data", "notebooks", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel from the sdist", "git"])
def python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    source = folder / "source"
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder]
    if request.param == "git":
        if not shutil.which("git"):
            pytest.skip("needs git")
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run("git", *identity, *arguments, cwd=source)
        run(*pip, f"git+{source.as_uri()}", cwd=folder)
    else:  # with neither --sdist nor --wheel, build makes the wheel from the sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)

    venv.create(folder / "env")
    executable = folder / "env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    run(sys.executable, "-m", "pip", "--python", executable, "install", "--no-deps", *folder.glob("*.whl"), cwd=folder)
    packages = run(executable, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder).strip()
    # A path in a .pth file has its own .pth files passed over, so the editable checkout stays out of sight.
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(executable, "-c", "import accumlab; print(accumlab.__file__)", cwd=folder).startswith(packages)
    return executable


def files_in(folder):
    """Without what Python, Jupyter and the system leave beside the sources."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not re.search(r"(^|/)(\.|__pycache__)", name)}


def test_every_file_of_the_package_the_lessons_and_the_data_is_installed(python, tmp_path):
    package = Path(run(python, "-c", "import accumlab; print(accumlab.__path__[0])", cwd=tmp_path).strip())
    expected = files_in(ROOT / "accumlab")
    for folder in ("notebooks", "data"):
        expected |= {f"_bundled/{folder}/{name}": content for name, content in files_in(ROOT / folder).items()}
    assert {"player/player.js", "player/player.css", "_bundled/data/runs/peers.json"} <= set(expected)
    installed = files_in(package)
    assert sorted(installed) == sorted(expected)
    assert [name for name in expected if installed[name] != expected[name]] == []


def test_lab_copies_the_lessons_but_never_over_an_edit(python, tmp_path):
    run(python, "-m", "accumlab", "lab", "mes leçons", "--copy-only", cwd=tmp_path)
    lessons = tmp_path / "mes leçons"
    originals = {path.name: path.read_bytes() for path in (ROOT / "notebooks").iterdir() if path.is_file()}
    assert {path.name: path.read_bytes() for path in lessons.iterdir()} == originals

    edited, deleted = sorted(lessons.iterdir())[:2]
    edited.write_text("my notes")
    deleted.unlink()
    assert "Copied 1 file" in run(python, "-m", "accumlab", "lab", "mes leçons", "--copy-only", cwd=tmp_path)
    assert edited.read_text() == "my notes" and deleted.read_bytes() == originals[deleted.name]


@pytest.mark.parametrize("python", ["wheel from the sdist"], indirect=True)  # both have the same files, as tested above
def test_the_copies_open_and_run_on_the_bundled_data(python, tmp_path):
    with jupyterlab(tmp_path, str(python)) as (address, _):
        assert address.startswith("http://127.0.0.1:")
    script = """
import sys, nbformat, nbclient
from accumlab.experiments import data
assert len(data.co2()) and len(data.nuclei()[0]) and len(data.speeches()) and data.peer_benchmark()
notebook = nbformat.read("00_start_here.ipynb", 4)
notebook.cells.append(nbformat.v4.new_code_cell(f"assert accumlab.__file__.startswith({sys.prefix!r})"))
nbclient.NotebookClient(notebook).execute()
(saved,) = notebook.metadata.widgets.values()
widgets = [model["state"] for model in saved["state"].values()]
players = [widget for widget in widgets if "scene" in widget]
assert players and all("function mount" in each["_esm"] and ".accumlab-player" in each["_css"] for each in players)
"""
    assert run(python, "-c", script, cwd=tmp_path / "lessons") == ""
