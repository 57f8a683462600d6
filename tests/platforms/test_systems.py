"""What Windows and macOS do differently, as far as any system can tell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from accumlab.experiments import Workers, leak
from accumlab.memory import track
from accumlab.tools.launch import command

ROOT = Path(__file__).parents[2]
TRAINS = """
import sys, torch
print("\\N{ROCKET}" if sys.argv[1:] else "training")
w = torch.ones(2, requires_grad=True)
sgd = torch.optim.SGD([w], 0.1)
for step in range(4):
    w.square().mean().backward()  # σ
    sgd.step()
"""


def on_a_narrow_console(*arguments, cwd):
    """With ASCII as the system's encoding, which is narrower than any of Windows's code pages."""
    narrow = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    environment = {name: value for name, value in {**os.environ, **narrow}.items() if value}
    command = [sys.executable, "-m", "accumlab", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace")


def test_check_and_verify_on_a_narrow_console_in_a_folder_with_spaces(tmp_path):
    folder = tmp_path / "My Documents"
    folder.mkdir()
    (folder / "my loop.py").write_text(TRAINS, encoding="utf-8", newline="\r\n")
    checked = on_a_narrow_console("check", "--json", "a report.json", "my loop.py", cwd=folder)
    assert checked.returncode == 1 and "stale-grad" in checked.stdout, checked.stderr
    assert json.loads((folder / "a report.json").read_bytes())["verdict"] == "findings"
    command = f'"{sys.executable}" "my loop.py" with-a-picture'
    verified = on_a_narrow_console("verify", command, command, cwd=folder)
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_the_tests_can_hide_a_library_from_a_program():
    environment = {**os.environ, "ABSENT_MODULES": "psutil"}
    done = subprocess.run([sys.executable, "-c", "import psutil"], env=environment, capture_output=True, text=True)
    assert "ModuleNotFoundError" in done.stderr


def test_a_job_cannot_read_the_pipe_that_brings_the_jobs():
    with Workers(1, "cpu") as workers:
        assert workers.run(lambda rank, device: sys.stdin.read(), timeout=60) == [""]


@pytest.mark.parametrize("prefix", ["set PYTHONPATH=", 'SET "PythonPath='])
def test_on_windows_a_command_that_sets_pythonpath_is_still_recorded(monkeypatch, prefix):
    monkeypatch.setattr(command, "sys", SimpleNamespace(platform="win32"))
    assert command.with_first_on_python_path(f"{prefix}src&& py a.py", "boot") == f"{prefix}boot;src&& py a.py"


def test_without_onednn_counting_the_leak_takes_work_in_proportion_to_its_steps(monkeypatch):
    """As on Apple silicon, where an LSTM is hundreds of operations, and each backward pass meets all earlier steps."""
    counted, count = [], track._Counter.__torch_dispatch__
    monkeypatch.setattr(track._Counter, "__torch_dispatch__", lambda *a, **k: counted.append(1) or count(*a, **k))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def operations(steps):
        counted.clear()
        retained = leak(steps, device="cpu").by_scheme()["retain_graph"]
        assert retained[-1].live_bytes > 0.8 * steps * retained[0].live_bytes
        return len(counted)

    assert 0 < operations(4) <= 2.1 * operations(2)


@pytest.mark.slow
def test_the_torchrun_script_starts_its_own_ranks_where_torchrun_cannot():
    command = [sys.executable, str(ROOT / "notebooks" / "train_with_torchrun.py"), "--ranks=2", "--steps=2"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "training on 2 x " in output and len(re.findall(r"loss \d", output)) == 2
