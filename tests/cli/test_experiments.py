import subprocess
import sys

import pytest

from accumlab.cli import main
from accumlab.experiments import load

OWN_TASK = """
from accumlab.experiments import tasks
def make(width=8):
    return tasks.digits(width)
def wrong():
    return 3
"""


def run(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_a_sweep_saves_plots_and_shows_again(capsys, tmp_path):
    status, table, progress = run(
        capsys, "compare", "nuclei", "--batch-size", 16, "--micro-batch-size", "2,16", "--schemes", "accumulate",
        "--width", 8, "--limit", "1MB", "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png",
    )  # fmt: skip
    assert status == 0 and "out of memory" in table and "samples/s" in table and "1/2" in progress
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG") and load(tmp_path / "a.json").settings["width"] == 8
    assert run(capsys, "show", tmp_path / "a.json", "--plot", tmp_path / "a.svg") == (0, table, "")


def test_a_task_of_the_users_own_and_more_samples_than_a_data_set_has(capsys, tmp_path):
    (tmp_path / "my task.py").write_text(OWN_TASK)
    status, table, _ = run(capsys, "compare", f"{tmp_path / 'my task.py'}:make", "--width", 4, "--precision", "float64")
    assert status == 0 and "330 parameters; float64" in table
    assert "2000 samples" in run(capsys, "compare", "digits", "--batch-size", 2000, "--micro-batch-size", 1000)[1]


def test_leak_and_fit(capsys):
    assert "retain_graph" in run(capsys, "leak", "--steps", 4)[1]
    assert "micro-batches of up to" in run(capsys, "fit", "--depth", 2, "--memory", "24GB")[1]
    assert "not even one sample" in run(capsys, "fit", "--depth", 2, "--memory", "1GB")[1]


def test_fit_reads_a_transformers_config(capsys, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the peers extra")
    transformers.LlamaConfig(num_hidden_layers=3).save_pretrained(tmp_path)
    options = [[], ["--checkpointing"], ["--checkpointing", "--dtype", "bfloat16", "--frozen", "*.layers.*"]]
    texts = [run(capsys, "fit", tmp_path, "--memory", "24GB", *more)[1] for more in options]
    plain, checkpointed, light = (int(text.split("up to ")[1].split()[0]) for text in texts)
    assert plain < checkpointed < light
    (tmp_path / "config.json").write_text("{}")
    assert run(capsys, "fit", tmp_path)[0] == run(capsys, "fit", tmp_path / "none.json")[0] == 2


def test_the_note_on_dropout_is_left_out_for_a_model_without_any(capsys):
    status, text = run(capsys, "compare", "digits", "--schemes", "accumulate", "--no-dropout")[:2]
    assert status == 0 and "accumulate" in text and "Dropout" not in text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("fit --checkpointing", "give its config.json"),
        ("fit config.json --width 8", "change it in that file"),
        ("compare mnist", "digits, hamlet, nuclei"),
        ("compare digits --device cuda:99", "choose from auto, cpu"),
        ("compare digits --schemes best", "divide_by_n"),
        ("compare digits --context 5", "don't suit the task"),
        ("compare digits --micro-batch-size 0", "1 or more"),
        ("compare digits --micro-batch-size 99", "from 1 to 64"),
        ("compare digits --json nowhere/a.json", "can't write"),
        ("compare digits --plot a.doc", ".png"),
        ("compare digits --limit lots", "500MB"),
        ("compare missing.py:make", "no file"),
        ("compare own.py:mak", "it has make, wrong"),
        ("compare own.py:wrong", "must return an accumlab.Task"),
        ("show own.py", "damaged"),
        ("show missing.json", "missing.json"),
        ("lab own.py", "is a file"),
        ("lab one --port 9000 two", "name one folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, said, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_TASK)
    status, out, error = run(capsys, *arguments.split())
    assert (status, out, len(error.splitlines())) == (2, "", 1) and said in error


@pytest.mark.slow
def test_a_box_with_only_torch_and_matplotlib(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.ones(1, requires_grad=True).sum().backward()")
    script = """
import sys
absent = "IPython ipywidgets jupyterlab nbformat torchviz graphviz pygraphviz cloudpickle tqdm"
sys.modules.update(dict.fromkeys(absent.split()))
import accumlab, torch
from accumlab.cli import main
assert "matplotlib" not in sys.modules
assert "1 node" in str(accumlab.snapshot(torch.ones(1, requires_grad=True)))
assert main("compare hamlet --batch-size 4 --micro-batch-size 2 --plot a.png --json a.json".split()) == 0
assert main("check train.py".split()) == 2
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "1 backward call" in done.stdout, done.stderr
