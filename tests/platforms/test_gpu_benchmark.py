"""benchmarks/gpu.py, at its small size and on a machine that has only the four libraries that it needs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from accumlab import course
from accumlab.experiments import data

ROOT = Path(__file__).parents[2]
ABSENT = "IPython anywidget ipywidgets traitlets nbformat cloudpickle pygraphviz torchviz psutil hypothesis"


def test_without_a_stored_run_the_lessons_say_so(monkeypatch, tmp_path):
    monkeypatch.setattr(data, "bundled", lambda _: tmp_path)
    assert "has not been measured on a GPU" in repr(course.on_a_gpu("sweep"))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_runs_on_a_cpu_and_only_a_gpus_run_is_shown(tmp_path, monkeypatch):
    path = tmp_path / "runs" / "gpu.json"
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--device", "cpu", "--out", path]
    environment = {**os.environ, "ABSENT_MODULES": ABSENT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    document = json.loads(path.read_text())
    assert all(part.keys() & {"result", "rows", "passed"} for part in document["parts"].values())

    monkeypatch.setattr(data, "bundled", lambda _: tmp_path)
    assert "has not been measured on a GPU" in repr(course.on_a_gpu("leak"))
    path.write_text(json.dumps({**document, "device": "cuda (the test's card)"}))
    assert all("the test's card" in course.on_a_gpu(name).alt for name in ("sweep", "leak"))
