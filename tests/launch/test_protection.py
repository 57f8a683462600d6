"""A run that is cut short leaves the user's files as they were."""

import gc
import json
import os
import select
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import accumlab
from accumlab.tools.launch import command as commands
from accumlab.tools.launch import landlock
from tests.launch import forked, saving
from tests.launch.saving import contents
from tests.verify.programs import frameworks

pytestmark = pytest.mark.filterwarnings("ignore")
PYTHON = f'"{sys.executable}"'
LOOP = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(9):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Linux 5.19 with Landlock")


@pytest.fixture
def work(tmp_path, monkeypatch):
    """An empty working folder, with empty folders for caches and temporary files beside it."""
    for name, variable in {"cache": "XDG_CACHE_HOME", "tmp": "TMPDIR", "work": "PWD"}.items():
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    for variable in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def accumlab_command(*arguments):
    return subprocess.run([sys.executable, "-m", "accumlab", *arguments], capture_output=True, text=True, timeout=300)


def verify_with(action, **options):
    """Both runs do `action` before they train."""
    return accumlab.verify(*(lambda accum=accum: (action(), saving.train(accum)) for accum in (1, 2)), **options)


def test_verify_as_a_function(work):
    saving.finished_run()
    before = contents(work, with_times=True)
    for _ in range(2):  # modules that were imported during the first call have kept its stand-ins
        result = accumlab.verify(partial(saving.save_and_train, 1), partial(saving.save_and_train, 2))
        result.assert_same()
    assert contents(work, with_times=True) == before
    assert {str(work / name) for name in ("out/a.npy", "out/latest", "out/new")} <= set(result.kept_from_writing)
    assert repr(result).count("Kept from being written: `out") == 1 and open is vars(__import__("_io"))["open"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", f'{PYTHON} "{saving.__file__}" 1 > out/train.log', f'"{saving.__file__}" 2 >> out/log.csv'],
        ["check", "--steps", "9", saving.__file__, "2"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_the_commands(work, arguments):
    saving.finished_run()
    before = contents(work, with_times=True)
    done = accumlab_command(*arguments)
    assert done.returncode == 0 and done.stdout.count("Kept from being written: `out") == 1, done.stdout + done.stderr
    assert contents(work, with_times=True) == before
    assert not [*(work.parent / "tmp").glob("accumlab*"), *(work.parent / "cache").iterdir()]


@pytest.mark.skipif(os.name == "nt", reason="needs sh")
@pytest.mark.parametrize(
    "output",
    [
        "| tee --append a",
        "| tee -i a 'b c' 2>&1",
        "| tee -a -- a >> 'b c'",
        "2>a | tee 'b c'|cat",
        ">| a",
        "| tee >'b c' a",
        "| tee a \\\n | cat # tee 'x'",
        "--tee 3 train.py > a",
    ],
)
def test_every_file_that_the_shell_or_tee_would_write_is_swapped_for_its_copy(work, output):
    (work / "copies").mkdir()
    for name in ("a", "b c"):
        Path(name).write_text("a week")
    subprocess.run(commands.with_output_files(f"echo '> x' {output}", "copies/{}".format), shell=True, check=True)
    assert Path("a").read_text() == Path("b c").read_text() == "a week"
    assert set(os.listdir("copies")) == ({"a", "b c"} if "b c" in output else {"a"})


@pytest.mark.parametrize(
    "output", ["> $UNSET/log", "> run-$(date).log", "| tee `date`", "> after_a_cd/log", "| tee >(cat) log"]
)
def test_an_output_that_only_the_shell_can_place_is_refused(work, output):
    done = forked.accumlab_command(work, "check", "--steps", "1", f"{PYTHON} a.py {output}")
    assert done.returncode == 2 and "can't protect the file" in done.stderr and "--allow-writes" in done.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs env")
def test_a_program_behind_env_with_a_path_of_its_own_is_protected(work):
    done = accumlab_command("check", "--steps", "1", "env", "PYTHONPATH=src", sys.executable, "-c", "open('log', 'w')")
    assert "Kept from being written: `log`" in done.stdout and not os.listdir()


@pytest.mark.parametrize("options", [[], ["--steps", "2", "--allow-writes"]])
def test_a_full_run_writes_and_so_does_one_that_is_allowed_to(work, options):
    Path("a.py").write_text("open('log', 'w').write('written')" + LOOP)
    done = forked.accumlab_command(work, "check", *options, "a.py")
    assert done.returncode == 0 and Path("log").read_text() == "written" and "Kept" not in done.stdout


def test_a_function_may_be_allowed_to_write(work):
    assert verify_with(Path("log").touch, allow_writes=True).kept_from_writing == [] and Path("log").exists()


@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_frameworks_checkpoints(work, library):
    pytest.importorskip(library, reason="python3 start.py install peers")
    train = partial(frameworks.with_trainer if library == "transformers" else frameworks.with_lightning, is_wrong=False)
    train(16, 1, checkpoints="out")
    before = contents(work, with_times=True)
    result = accumlab.verify(partial(train, 16, 1, checkpoints="out"), partial(train, 4, 4, checkpoints="out"))
    result.assert_same()
    assert contents(work, with_times=True) == before and len(result.kept_from_writing) > 1


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_file_that_was_open_before_the_call(work, is_frozen, freeze):
    with open("log", "w") as log:
        log.write("before, ")
        if is_frozen:
            freeze()
        verify_with(lambda: print("during", file=log)).assert_same()
        log.write("after")
    assert Path("log").read_text() == "before, after"


def test_a_database_that_was_open_before_the_call_can_be_read_and_not_written(work):
    database, in_memory, closed = (sqlite3.connect(name) for name in ("runs.db", ":memory:", "runs.db"))
    closed.close()
    database.row_factory = lambda cursor, row: {"row": row}
    for each in (database, in_memory):
        each.executescript("create table runs (loss); insert into runs values (1)")
    before = contents(work)
    verify_with(lambda: (database.execute("select * from runs"), in_memory.execute("delete from runs"))).assert_same()
    result = verify_with(lambda: database.executescript("delete from runs"))
    assert result.verdict == "undecided" and "readonly database" in repr(result) and "--allow-writes" in repr(result)
    assert contents(work) == before
    assert database.execute("delete from runs").rowcount == 1


def test_a_memory_map_that_a_run_opens_is_a_copy_even_if_it_is_kept(work):
    Path("data").write_bytes(b"week")
    kept = []
    verify_with(lambda: (kept.append(np.memmap("data")), kept[-1].fill(0))).assert_same()
    assert Path("data").read_bytes() == b"week"


def open_memory_map(mode):
    return np.memmap("data", dtype="uint8", mode=mode, shape=4)[1:]


def open_hdf5(mode):
    return pytest.importorskip("h5py").File("data", mode.replace("w+", "w")).require_dataset("x", 3, "uint8")


@pytest.mark.parametrize("open_data", [open_memory_map, open_hdf5])
def test_native_data_that_is_open_for_writing_is_refused_by_name(work, open_data):
    def overwrite(data):
        data[:] = 7

    action = partial(overwrite, open_data("w+"))
    with pytest.raises(ValueError, match='data is open for writing.*mode="r"'):
        verify_with(action)
    del action
    gc.collect()
    data = open_data("r")
    verify_with(lambda: data[0]).assert_same()
    assert not data[:].any()


def test_a_thread_that_is_still_saving_when_the_run_is_stopped(work):
    verify_with(lambda: threading.Timer(0.3, torch.save, (1, "late.pt")).start()).assert_same()
    time.sleep(0.5)
    assert not os.listdir()


def test_a_real_function_that_was_kept_out_of_reach_is_refused(work):
    Path("precious").touch()
    result = verify_with(partial(os.remove, "precious"))
    assert result.verdict == "undecided" and "--allow-writes" in repr(result) and Path("precious").exists()


@needs_landlock
def test_what_is_not_python_is_refused(work):
    Path("precious").write_text("a week")
    verify_with(lambda: (os.system("rm precious"), subprocess.run(["cp", __file__, "precious"]))).assert_same()
    done = accumlab_command("verify", *["sh -c 'echo > precious' && true"] * 2)
    assert done.returncode == 2 and "--allow-writes" in done.stdout
    assert Path("precious").read_text() == "a week" and not os.system("rm precious")


def test_downloads_and_builds_are_kept_without_their_locks_but_checkpoints_are_not(work):
    cache = work.parent / "cache"
    (cache / "mine").mkdir()
    (cache / "mine/old.pt").write_text("a week")
    (work / "weights").write_text("weights")

    def prepare():
        for name in ("torch/hub/weights", "mine/weights"):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            if not (cache / name).exists():
                torch.hub.download_url_to_file((work / "weights").as_uri(), cache / name, progress=False)
        (cache / "torch_extensions/op").mkdir(parents=True, exist_ok=True)
        os.close(os.open(cache / "torch_extensions/op/lock", os.O_CREAT | os.O_EXCL))  # as torch's builder does
        (cache / "torch_extensions/op/op.so").touch()
        time.sleep(0.02)

    def train(accum):
        prepare()
        saving.train(accum, lambda: [torch.save(1, cache / "mine" / name) for name in ("old.pt", "new.pt")])

    accumlab.verify(partial(train, 1), partial(train, 2)).assert_same()
    assert {Path(name).as_posix(): what for name, what in contents(cache).items() if what is not True} == {
        "mine/old.pt": b"a week",
        "mine/weights": b"weights",
        "torch/hub/weights": b"weights",
        "torch_extensions/op/op.so": b"",
    }


def test_a_killed_run_changes_nothing_ends_its_processes_and_is_cleaned_up_by_the_next(work):
    Path("last.pt").write_text("a week")
    Path("a.py").write_text(
        "import os, time\nwhile True:\n    open('last.pt', 'w').write('x' * 1000)\n"
        "    print(os.getpid(), flush=True)\n    time.sleep(0.05)"
    )
    command = [sys.executable, "-m", "accumlab", "check", "--steps", "1", "a.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        launcher.communicate(timeout=30)  # the program holds this pipe until it ends
    assert Path("last.pt").read_text() == "a week" and list((work.parent / "tmp").glob("accumlab-*"))
    (users := work.parent / "tmp/accumlab-lessons").mkdir()
    accumlab_command("check", sys.executable, "-c", "pass")
    assert list((work.parent / "tmp").glob("accumlab-*")) == [users]


@pytest.mark.parametrize(
    "arguments",
    [["check", "--json"], ["verify", "--json"], ["leak", "--json"], ["compare", "--json"], ["show", "--plot"]],
    ids=" ".join,
)
@pytest.mark.parametrize("content", [b"print('my script')", b'{"format": 1, "kind": "other"}', b"[1]", b"\x89PNG"])
def test_an_output_option_replaces_no_file_of_another_kind(work, arguments, content, capsys):
    from accumlab.cli import main

    Path("mine.png").write_bytes(content)
    with pytest.raises(SystemExit):
        main([*arguments, "mine.png", "a", "b"])
    assert "won't replace" in capsys.readouterr().err and Path("mine.png").read_bytes() == content


@pytest.mark.parametrize("plot", ["a.png", "a.svg", "a.pdf"])
def test_it_does_replace_its_own(work, plot):
    from accumlab.cli import main

    assert [main(["leak", "--steps", steps, "--json", "a.json", "--plot", plot]) for steps in "23"] == [0, 0]
    assert json.loads(Path("a.json").read_text())["settings"]["steps"] == 3


def test_nor_does_it_replace_a_file_that_the_program_has_made_meanwhile(work):
    done = accumlab_command("check", "--json", "out.json", sys.executable, "-c", "open('out.json', 'w').write('[1]')")
    assert done.returncode == 2 and "won't replace" in done.stderr and Path("out.json").read_text() == "[1]"


def test_nothing_is_uploaded_to_the_hub(work, capsys):
    api = pytest.importorskip("huggingface_hub.hf_api")
    (work / "model.bin").write_text("four steps")
    with socket.create_server(("127.0.0.1", 0)) as server:
        hub = api.HfApi(endpoint=f"http://127.0.0.1:{server.getsockname()[1]}", token="none")

        def upload():
            hub.upload_folder(repo_id="me/model", folder_path=work)
            hub.upload_file(repo_id="me/model", path_or_fileobj=work / "model.bin", path_in_repo="model.bin")

        verify_with(upload, steps=2).assert_same()
        assert select.select([server], [], [], 0)[0] == []
    assert capsys.readouterr().err.count("skipped an upload") == 4
