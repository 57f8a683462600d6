"""`accumlab verify` on real processes. Each takes seconds to load torch, so one run answers several questions."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from accumlab.cli import main
from accumlab.tools.verifier.commands import verify_commands
from tests.launch import forked

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
PYTHON = f'"{sys.executable}"'  # cmd.exe knows only double quotes
TORCHRUN = " ".join([PYTHON, *forked.TORCHRUN])
ENDLESS = f'"{PROGRAMS / "language_model.py"}"'
FRAMEWORKS = f'"{PROGRAMS / "frameworks.py"}"'
# A launcher's worker: it has a session of its own, and ignores a polite request to stop.
STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if sys.argv[1:]:
    open("ready", "w").close()
else:
    subprocess.Popen([sys.executable, __file__, "worker"], start_new_session=True)
time.sleep(600)
"""


def start(folder, *arguments, **environment):
    (folder / "scratch").mkdir()
    settings = {**os.environ, "TMPDIR": str(folder / "scratch"), **environment}
    command = [sys.executable, "-m", "accumlab", "verify", "--json", "result.json", *arguments]
    return subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE, encoding="utf-8")


def finish(process, folder):
    """Its report, once nothing that it started is left."""
    report = process.communicate(timeout=600)[0]
    expect_nothing_left(folder)
    return report


def expect_nothing_left(folder):
    assert running_in(folder) == [] and not list((folder / "scratch").glob("accumlab*"))


def running_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process.cmdline()] if process.cwd() == str(folder) else []
    return found


def verify(folder, *arguments, **environment):
    process = start(folder, *arguments, **environment)
    report = finish(process, folder)
    return saved_result(folder, report, process.returncode)


def verify_in_forks(folder, *arguments):
    (folder / "scratch").mkdir()
    # The command would leave its signal handlers in this process.
    with mock.patch("tempfile.tempdir", str(folder / "scratch")), mock.patch("accumlab.cli.tools.signal", spec=[]):
        done = forked.accumlab_command(folder, "verify", "--json", "result.json", *arguments)
    expect_nothing_left(folder)
    return saved_result(folder, done.stdout, done.returncode)


def saved_result(folder, report, status):
    document = json.loads((folder / "result.json").read_text())
    assert (document["format"], document["kind"], document["text"]) == (1, "verify", report.rstrip("\n"))
    assert status == ["same", "different", "undecided"].index(document["verdict"])
    return document


@pytest.mark.slow
def test_the_readmes_example_with_only_torch_and_numpy_installed(tmp_path):
    example = re.search(r"```console\n\$ accumlab verify (.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    commands, *shown = example.replace("\\\n", "").splitlines()
    shutil.copy(ROOT / "tests/check/reports/faulty/image_text_towers.py", tmp_path)
    absent = "IPython anywidget ipywidgets jupyterlab nbformat cloudpickle pygraphviz torchviz matplotlib psutil"
    commands = [command.replace("python", PYTHON, 1) for command in shlex.split(commands)]
    document = verify(tmp_path, *commands, ABSENT_MODULES=absent)
    assert [(found["what"], found["step"]) for found in document["differences"]] == [("gradient", 1)]
    assert [line for line in shown if line.removesuffix("…") not in document["text"]] == []


@pytest.mark.parametrize("wrapper", ["zero", "fsdp2"])  # ZeRO is DDP with a sharded optimizer
@pytest.mark.torchrun
def test_two_ranks_are_the_same_as_one_process(wrapper, tmp_path):
    split = f"{TORCHRUN} {ENDLESS} --batch 4 --accum 2 --wrapper {wrapper}"
    document = verify(tmp_path, "--steps", "2", f"{PYTHON} {ENDLESS} --batch 16", split)
    assert document["verdict"] == "same" and [step["samples"] for step in document["steps"]] == [16, 16], document


@pytest.mark.torchrun
def test_ranks_that_never_synchronise(tmp_path):
    split = f'{TORCHRUN} {ENDLESS} --batch 4 --accum 2 --mistake "no sync"'
    document = verify(tmp_path, f"{PYTHON} {ENDLESS} --batch 16", split)
    assert document["differences"][0]["what"] == "ranks", document


@pytest.mark.torchrun
def test_accelerate_launch(tmp_path):
    pytest.importorskip("accelerate", reason="python3 start.py install peers")
    launch = f"{PYTHON} -m accelerate.commands.launch --multi_gpu --num_processes 2 --rdzv_backend c10d"
    launch += " --main_process_ip 127.0.0.1 --main_process_port 0"
    document = verify(tmp_path, f"{PYTHON} {FRAMEWORKS} accelerate 16 1", f"{launch} {FRAMEWORKS} accelerate 4 2")
    assert document["verdict"] == "same" and document["steps"][0]["samples"] == 16, document


@pytest.mark.parametrize(
    ("command", "reason", "output"),
    [
        (f"{PYTHON} -c \"raise KeyError('no such column')\"", "exited with status 1", "KeyError: 'no such column'"),
        (f"{PYTHON} -c \"print('nothing to do')\"", "took no optimizer step", "    nothing to do"),
        ("no-such-program train.py", "exited with status", "no-such-program"),
    ],
)
def test_a_program_that_does_not_train_is_undecided(command, reason, output, tmp_path):
    document = verify(tmp_path, command, command)
    assert document["verdict"] == "undecided" and reason in document["reason"] and output in document["text"]


def test_a_timeout_ends_every_process(tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    assert "after 1 s" in verify(tmp_path, "--timeout", "1", *[f"{PYTHON} stubborn.py"] * 2)["reason"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_ends_every_process(name, tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    process = start(tmp_path, "--allow-writes", "--timeout", "120", *[f"{PYTHON} stubborn.py"] * 2)
    signal.signal(signal.SIGINT, before)
    while not (tmp_path / "ready").exists():
        assert process.poll() is None
        time.sleep(0.02)
    assert len(running_in(tmp_path)) >= 3
    process.send_signal(getattr(signal, name))
    assert finish(process, tmp_path) == "" and process.returncode == 2


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--help"], 0, "are really run"),
        (["python", "train.py", "--batch", "32"], 2, "in quotes"),
        (["python train.py", " "], 2, "it is empty"),
        (["--tolerance", "0", "a", "b"], 2, "above 0"),
    ],
)
def test_help_and_bad_arguments(arguments, status, phrase, capsys):
    with pytest.raises(SystemExit) as exited:
        main(["verify", *arguments])
    assert exited.value.code == status and phrase in " ".join("".join(capsys.readouterr()).split())


def test_a_crash_behind_a_pipe_is_not_taken_for_the_end_of_the_training(tmp_path):
    loop = "import torch\nw = torch.ones(2, requires_grad=True)\nw.sum().backward()\ntorch.optim.SGD([w]).step()\n"
    (tmp_path / "a.py").write_text(loop + "raise MemoryError")
    document = verify(tmp_path, *[f'{PYTHON} a.py | {PYTHON} -c "import sys; sys.stdin.read()"'] * 2)
    assert document["reason"] == "the reference raised MemoryError"


TWO_TRAININGS = """
import torch
def train():
    w = torch.ones(2, requires_grad=True)
    w.sum().backward()
    torch.optim.SGD([w]).step()
first = torch.multiprocessing.get_context("fork").Process(target=train)
first.start(), first.join(), train()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_second_training_that_is_no_rank_is_undecided(tmp_path):
    (script := tmp_path / "a.py").write_text(TWO_TRAININGS)
    with forked.programs_in_forks():
        result = verify_commands(*[f'{PYTHON} "{script}"'] * 2)
    assert result.verdict == "undecided" and "one training at a time" in result.reason


@pytest.mark.slow
@pytest.mark.torchrun
@pytest.mark.parametrize(
    ("arguments", "verdict", "phrase"),
    [
        ("right", "same", "from 3,208 samples to 56"),
        ("seed-for-each-rank", "undecided", "step 1 saw different samples"),
        ("no-set-epoch", "different", "step 5: steps: the runs take other samples"),
        ("fsdp1", "undecided", "it uses FSDP1"),
    ],
)
def test_a_distributed_sampler_is_shortened_and_not_repaired(arguments, verdict, phrase, tmp_path):
    program = f'"{PROGRAMS / "sampled.py"}"'
    document = verify_in_forks(tmp_path, f"{PYTHON} {program} right", f"{TORCHRUN} {program} {arguments}")
    assert document["verdict"] == verdict and phrase in document["text"], document["text"]
