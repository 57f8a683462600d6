import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from accumlab.tools.checker import KINDS
from tests.launch.forked import accumlab_command

SETUP = "import torch\nmodel = torch.nn.Linear(2, 1)\noptimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
STALE = "for _ in range(3):\n    model(torch.randn(4, 2)).mean().backward()\n    optimizer.step()\n"
ENDLESS = """
import itertools
for i in itertools.count(1):
    try:
        (model(torch.randn(4, 2)).mean() / 4).backward()
        if i % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if i == 42:
            {at_42}
    except {caught}:
        {handler}
"""
COMMAND = [sys.executable, "-m", "accumlab", "check"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def check(folder, *arguments, command=COMMAND, **environment):
    return subprocess.run(
        [*command, *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=180,
        encoding="utf-8",
    )


def check_in_a_fork(folder, *arguments):
    return accumlab_command(folder, "check", *arguments)


def findings(path):
    document = json.loads(path.read_text())
    assert document["format"] == 1
    return [(finding["kind"], finding["line"]) for finding in document["findings"]]


def test_runs_a_script_as_python_would(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    (folder / "sibling.py").write_bytes("# coding: latin-1\nNAME = 'é'\n".encode("latin-1"))
    script = f"""import os, sys, sibling
print(sys.argv, __file__, sys.path[0], ascii(sibling.NAME)) if __name__ == "__main__" else None
if "ONLY_THE_START" in os.environ: sys.exit()
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, i): return i
if __name__ == "__main__":
    print(sys.modules["__main__"].Data is Data)
    for method in ("spawn", None):
        print([int(i) for i in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method)])
    os.chdir(os.path.dirname(__file__))
    {(SETUP + STALE).replace(chr(10), chr(10) + "    ")}
    sys.exit()
"""
    (folder / "entraîne.py").write_text(script, encoding="utf-8-sig", newline="\r\n")
    arguments = [os.path.join("mes modèles", "entraîne.py"), "--json", "x", "--", "-m", "--help", "a b"]
    done = check(tmp_path, "--json", "out.json", *arguments)
    start = check(tmp_path, *arguments, command=[sys.executable], ONLY_THE_START="1").stdout
    assert "--json" in start and done.stdout.startswith(start + "True\n[0, 1]\n[0, 1]\n")
    assert done.returncode == 1 and findings(tmp_path / "out.json") == [("stale-grad", 18)]
    assert f"{arguments[0]}:18: stale-grad" in done.stdout and "18 | optimizer.step()" in done.stdout


def test_a_module_with_relative_imports_a_coding_line_and_ignore(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "parts.py").write_text(SETUP)
    main = (
        f"# coding: latin-1\nimport sys, torch\nfrom .parts import *\nprint(sys.argv[1:], ord('é'), __name__)\n{STALE}"
    )
    (tmp_path / "package" / "train.py").write_bytes(main.encode("latin-1"))
    done = check(tmp_path, "--ignore", "stale-grad", "-m", "package.train", "--lr", "1")
    assert done.returncode == 0 and "['--lr', '1'] 233 __main__" in done.stdout and "3 backward calls" in done.stdout


def test_ignore_hides_no_other_mistake(tmp_path):
    undivided = STALE.replace("    model(", "    for _ in range(4): model(")
    (tmp_path / "a.py").write_text(SETUP + undivided)
    done = check_in_a_fork(tmp_path, "--ignore", "stale-grad", "--json", "out.json", "a.py")
    assert done.returncode == 1 and findings(tmp_path / "out.json") == [("misscaled-loss", 5)]


def test_a_notebook_gets_cell_and_line(tmp_path):
    cells = [
        new_markdown_cell("# Title"),
        new_code_cell("%matplotlib inline\n!echo shell\n" + SETUP),
        new_code_cell("%%time\n\n" + STALE),
    ]
    nbformat.write(new_notebook(cells=cells), tmp_path / "my loop.ipynb")
    done = check(tmp_path, "--json", "out.json", "my loop.ipynb")
    assert done.returncode == 1 and "my loop.ipynb, cell 2, line 5: stale-grad" in done.stdout, done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["findings"][0]["cell"] == 2


@pytest.mark.parametrize("caught", ["Exception", ""])
def test_steps_stops_an_endless_run_even_through_a_bare_except(tmp_path, caught):
    (tmp_path / "a.py").write_text(SETUP + ENDLESS.format(at_42="pass", caught=caught, handler="optimizer.zero_grad()"))
    done = check_in_a_fork(tmp_path, "--steps", "5", "a.py")
    assert done.returncode == 0 and "No mistake found" in done.stdout and " 5 steps" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
@pytest.mark.parametrize("caught", ["KeyError", "KeyboardInterrupt"])
def test_ctrl_c_in_mid_window_still_reports_and_blames_no_leftover(tmp_path, caught):
    (tmp_path / "a.py").write_text(
        SETUP + ENDLESS.format(at_42="print('ready', flush=True); input()", caught=caught, handler="break")
    )
    with subprocess.Popen(
        [*COMMAND, "a.py"], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert "No mistake found. Saw 42 backward calls and 10 steps" in process.stdout.read()


@pytest.mark.parametrize(("ending", "said"), [("{}['key']", "KeyError: 'key'"), ("raise SystemExit(3)", "status 3")])
def test_an_unrelated_failure_shows_itself_and_what_was_found(tmp_path, ending, said):
    (tmp_path / "a.py").write_text(SETUP + STALE + ending)
    done = check_in_a_fork(tmp_path, "a.py")
    assert done.returncode == 2 and "stale-grad" in done.stdout
    assert said in done.stderr and "scripts.py" not in done.stderr


def test_pytorchs_error_is_followed_by_what_it_leaves_out(tmp_path):
    (tmp_path / "a.py").write_text(
        SETUP + "shared = model(torch.ones(2, 2))\nshared[0].backward()\nshared[1].backward()"
    )
    done = check_in_a_fork(tmp_path, "a.py")
    assert done.returncode == 1 and "hooks_installed.py" not in done.stderr
    assert done.stderr.index("second time") < done.stderr.index("the backward at a.py:5 had freed, through `shared`")


@pytest.mark.parametrize(
    "arguments",
    [
        ["missing.py"],
        ["-m", "missing"],
        ["bad.ipynb"],
        ["--ignore", "x", "-m", "json"],
        ["no-such-program", "train.py"],
        ["python train.py", "--steps", "3"],
        [],
        ["--json", "bad.ipynb", "bad.ipynb"],
    ],
)
def test_what_cannot_run_gets_one_line_and_status_2(tmp_path, arguments):
    (tmp_path / "bad.ipynb").write_text("{")
    done = check_in_a_fork(tmp_path, *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_environment_is_the_scripts_to_set_and_so_is_its_output(tmp_path):
    first = """import io, os, sys
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8")
print("torch" in sys.modules)
"""
    (tmp_path / "a.py").write_text(first + SETUP + STALE + "print(torch.get_num_threads())")
    done = check(tmp_path, "--json", "out.json", "a.py", OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
    assert done.stdout.split()[:2] == ["False", "1"] and "stale-grad" in done.stdout
    assert done.returncode == 1 and findings(tmp_path / "out.json") == [("stale-grad", 10)]


def test_a_traceback_keeps_the_users_files_whatever_they_are_called(tmp_path):
    (tmp_path / "hooks_installed.py").write_text("import image_patches\ndef load():\n    image_patches.cut()")
    (tmp_path / "image_patches.py").write_text("def cut():\n    1 / 0")
    (tmp_path / "a.py").write_text("import hooks_installed\nhooks_installed.load()")
    assert check(tmp_path, "a.py").stderr == check(tmp_path, "a.py", command=[sys.executable]).stderr


def test_a_notebook_captures_and_fails_as_in_jupyter(tmp_path):
    (tmp_path / "train.py").write_text("raise RuntimeError('the data ran out')")
    sources = ["%%capture log\nprint('hidden')", "print(log.stdout.upper())", "%run train.py", "print('too far')"]
    nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), tmp_path / "a.ipynb")
    done = check(tmp_path, "a.ipynb")
    assert done.returncode == 2 and "the data ran out" in done.stderr
    assert done.stdout.startswith("HIDDEN") and "too far" not in done.stdout


def test_a_failure_of_the_checker_exits_with_2(tmp_path):
    sabotage = "from accumlab.tools.checker.record import backwards\nbackwards.find_terms = None\n"
    (tmp_path / "a.py").write_text(SETUP + sabotage + STALE + "print('trained')")
    done = check_in_a_fork(tmp_path, "a.py")
    assert done.returncode == 2 and done.stdout.split()[:3] == ["trained", "Not", "judged:"]


TRAIN = """
def train(model, steps, depth=0):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        for _ in range(2):
            state = model(torch.randn(8, 2))
            for _ in range(depth):
                state = state * 1.0
            (state.mean() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
BEYOND_IT = {
    "more than 20,000 nodes": "train(model, 1, depth=100_000)",
    "a second thread": """
import threading
threads = [threading.Thread(target=train, args=(torch.nn.Linear(2, 4096), 200)) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
""",
    "as under FSDP": """
import os, sys, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
train(fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,))), 5)
dist.destroy_process_group()
""",
}


@pytest.mark.parametrize("why", BEYOND_IT)
def test_what_could_crash_the_interpreter_trains_and_is_not_called_clean(tmp_path, why):
    (tmp_path / "a.py").write_text(SETUP + TRAIN + BEYOND_IT[why] + "\nprint('trained')")
    done = check_in_a_fork(tmp_path, "a.py")
    assert done.returncode == 2 and "trained" in done.stdout, done.stderr
    assert " judged: could not judge anything" in done.stdout and why in done.stdout


def test_the_help_says_that_the_script_runs(tmp_path):
    assert "really executed" in " ".join(check_in_a_fork(tmp_path, "--help").stdout.split())


@pytest.mark.torchrun
def test_ranks_under_torchrun_each_give_a_whole_report(tmp_path):
    script = (
        "import torch\ntorch.distributed.init_process_group('gloo')\n"
        + SETUP
        + "model = torch.nn.parallel.DistributedDataParallel(model)\n"
    )
    (tmp_path / "a.py").write_text(script + STALE + "torch.distributed.destroy_process_group()")
    torchrun = [*TORCHRUN, "-m", "accumlab", "check"]
    lines = check(tmp_path, "--json", "out.json", "a.py", command=torchrun).stdout.splitlines()
    lines = [line for line in lines if "Gloo" not in line and "peer ranks" not in line and line.strip()]  # its banner
    half = len(lines) // 2
    assert {line[:8] for line in lines[:half]} ^ {line[:8] for line in lines[half:]} == {"[rank 0]", "[rank 1]"}
    assert [line[8:] for line in lines[:half]] == [line[8:] for line in lines[half:]]
    assert findings(tmp_path / "out.json") == findings(tmp_path / "out.rank1.json") == [("stale-grad", 9)]


SIGNALLED_AS_IT_SAVES = """
import os, signal, sys
from accumlab.cli import main
from accumlab.tools.checker import Report
save = Report.save
Report.save = lambda *arguments: (signal.raise_signal(signal.SIGTERM), save(*arguments))
os.environ.update(RANK="1", WORLD_SIZE="2")
main(sys.argv[1:])
"""


def test_a_rank_saves_its_report_though_torchrun_signals_it_because_another_has_ended(tmp_path):
    (tmp_path / "a.py").write_text("pass")
    check(tmp_path, "--json", "out.json", "a.py", command=[sys.executable, "-c", SIGNALLED_AS_IT_SAVES, "check"])
    assert findings(tmp_path / "out.rank1.json") == []


PYTHON = f'"{sys.executable}"'  # cmd.exe knows only double quotes
IN_A_CHILD = """
import os, sys, torch
def main(rank=0):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        model(torch.randn(4, 2)).mean().backward()
        optimizer.step()
if __name__ == "__main__":
    print("it shows")
    torch.multiprocessing.start_processes(main, start_method=sys.argv[1]) if sys.argv[1:] else main()
"""


@pytest.mark.parametrize(
    "words",
    [
        [sys.executable, "a.py", "spawn"],
        pytest.param(["--steps", "2", "a.py fork"], marks=pytest.mark.skipif(os.name == "nt", reason="needs fork")),
        pytest.param(
            ["PYTHONPATH=src", f"{PYTHON} a.py | cat"], marks=pytest.mark.skipif(os.name == "nt", reason="needs sh")
        ),
    ],
    ids=["spawn", "fork", "shell"],
)
def test_any_command_is_followed_into_the_process_that_trains(tmp_path, words):
    (tmp_path / "a.py").write_text(IN_A_CHILD)
    done = check(tmp_path, "--json", "out.json", *words, PYTHONUNBUFFERED="1")
    assert done.returncode == 1 and done.stdout.startswith("it shows"), done.stderr
    assert findings(tmp_path / "out.json") == [("stale-grad", 8)]


@pytest.mark.slow
def test_an_installed_program_of_another_environment_that_has_no_accumlab(tmp_path):
    venv.create(tmp_path / "other")
    python = tmp_path / "other" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    (packages,) = (tmp_path / "other").rglob("site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are then not read
    (packages / "trainer.py").write_text(IN_A_CHILD)
    assert check(tmp_path, "-c", "import accumlab", command=[python], PYTHONPATH="").returncode == 1
    done = check(tmp_path, "--json", "out.json", python, "-m", "trainer", PYTHONPATH="")
    assert done.returncode == 1 and findings(tmp_path / "out.json") == [("stale-grad", 8)], done.stderr


@pytest.mark.torchrun
def test_torchrun_as_the_command_gives_one_report_and_stops_every_rank(tmp_path):
    ddp = "torch.distributed.init_process_group('gloo')\nmodel = torch.nn.parallel.DistributedDataParallel(model)\n"
    (tmp_path / "a.py").write_text(SETUP + ddp + ENDLESS.format(at_42="pass", caught="KeyError", handler="pass"))
    done = check(tmp_path, "--steps", "9", *TORCHRUN, "a.py")
    assert done.returncode == 0 and done.stdout.count("No mistake found. Saw 36 backward calls and 9 steps") == 1


@pytest.mark.torchrun
def test_ranks_that_each_run_the_checker_read_what_another_wrote(tmp_path):
    share = """torch.distributed.init_process_group('gloo')
model = torch.nn.parallel.DistributedDataParallel(model)
if torch.distributed.get_rank() == 0:
    torch.save(7, "shared.pt")
torch.distributed.barrier()
assert torch.load("shared.pt") == 7
"""
    (tmp_path / "a.py").write_text(SETUP + share + ENDLESS.format(at_42="pass", caught="KeyError", handler="pass"))
    done = check(tmp_path, "--steps", "3", "a.py", command=[*TORCHRUN, "-m", "accumlab", "check"])
    assert done.returncode == 0 and os.listdir(tmp_path) == ["a.py"], done.stderr


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("print('nothing to do')", "no backward() was seen"),
        (SETUP + STALE + "__import__('os').abort()", "ended before"),
    ],
    ids=["no training", "killed"],
)
def test_a_run_that_was_not_judged_does_not_pass_whatever_is_ignored(tmp_path, script, said):
    (tmp_path / "a.py").write_text(script)
    done = check_in_a_fork(tmp_path, "--ignore", ",".join(KINDS), "a.py")
    assert done.returncode == 2 and said in done.stdout and "--ignore" not in done.stdout


def test_the_report_says_which_kinds_waive_what_it_could_not_judge(tmp_path):
    loop = """for _ in range(9):
    for _ in range(2):
        model(torch.randn(4, 2)).backward(torch.ones(4, 1))
    optimizer.step()
    optimizer.zero_grad()
"""
    (tmp_path / "a.py").write_text(SETUP + loop)
    done = check_in_a_fork(tmp_path, "a.py")
    assert done.returncode == 2 and "Partly judged" in done.stdout
    waived = check_in_a_fork(
        tmp_path, "--json", "out.json", *re.search("`(--ignore .*)`", done.stdout)[1].split(), "a.py"
    )
    document = json.loads((tmp_path / "out.json").read_text())
    assert (waived.returncode, document["verdict"], document["ignored"]) == (0, "clean", ["misscaled-loss"])


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_a_terminals_ctrl_c_reaches_the_program_only_once(tmp_path):
    script = """import time
try:
    print("ready", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(1.5)
    open("checkpoint", "w").close()
"""
    (tmp_path / "a.py").write_text(script)
    with subprocess.Popen([*COMMAND, "a.py"], cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        process.communicate()
    assert (tmp_path / "checkpoint").exists()


def test_a_future_import_holds_for_a_notebooks_later_cells(tmp_path):
    sources = ["from __future__ import annotations", "def copy() -> Later: ...\nprint('it ran')"]
    nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), tmp_path / "a.ipynb")
    assert check(tmp_path, "a.ipynb").stdout.startswith("it ran")
