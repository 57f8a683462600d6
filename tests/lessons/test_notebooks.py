"""Run each lesson in a fresh kernel, and check it as it is stored."""

import ast
import json
import re
import subprocess
import symtable
import sys
from collections import Counter
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from accumlab.course.exercises import EXERCISES
from scripts.run_notebook import code_cells as code
from scripts.run_notebook import run_cells, run_notebook

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS, PLAYGROUND = sorted(FOLDER.glob("[0-9]*.ipynb")), FOLDER / "playground.ipynb"
PUZZLES = FOLDER / "puzzles.ipynb"
GRADED = [*LESSONS, PUZZLES]
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.name[:2])
each_graded = pytest.mark.parametrize("path", GRADED, ids=lambda path: path.stem.split("_")[0])
each_notebook = pytest.mark.parametrize("path", [*GRADED, PLAYGROUND], ids=lambda path: path.stem.split("_")[0])
# Claims that a cell shows but can't assert, because they are about the notebook itself, or would give a riddle away.
PRINTED = {
    "05": ["kept in Out: True"],
    "10": ["lost-grad: 144 of 192 backward calls", "graph-leak: `total`", "uneven-weighting"],
}
MOVE_EVERY_CONTROL = """
assert course.Panel.every
for _panel in list(course.Panel.every):
    assert _panel.sweep() >= len(_panel.controls)
"""


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def has_panel(cell):
    return "course.panel(" in cell.source or "course.playground(" in cell.source


def is_folded(cell):
    """In JupyterLab, in the book and in Colab."""
    metadata = cell.metadata
    return metadata.jupyter.source_hidden and "hide-input" in metadata.tags and metadata.cellView == "form"


def has_player(cell):
    return cell.source.startswith("%%step_through")


def shown(cells):
    return "\n".join(
        output.get("text") or output.get("data", {}).get("text/plain", "") for cell in cells for output in cell.outputs
    )


def resolves(link):
    """JupyterLab's anchor for a heading is its text, with hyphens for spaces."""
    file, _, anchor = link.partition("#")
    if not anchor:
        return (FOLDER / file).is_file()
    text = "\n".join(cell.source for cell in nbformat.read(FOLDER / file, as_version=4).cells)
    return anchor in re.findall(r"^##+-(.*)", text.replace(" ", "-"), re.M)


def run_lesson(path, folder, first=(), last=(), moves_controls=True):
    """Run it alone in `folder`, between those cells. Return its own cells, and the last."""
    notebook = nbformat.read(path, as_version=4)
    cells, after = code(notebook), list(map(new_code_cell, last))
    moves = [new_code_cell(MOVE_EVERY_CONTROL)] if moves_controls else []
    notebook.cells = [*map(new_code_cell, first), *cells, *moves, *after]
    run_notebook(notebook, folder)
    assert [output.text for cell in cells for output in cell.outputs if output.get("name") == "stderr"] == []
    assert all(text in shown(cells) for text in PRINTED.get(path.name[:2], ()))
    assert not list(folder.iterdir())
    return cells, after


@pytest.mark.lessons
@each_notebook
def test_runs_with_every_control_moved_and_every_solution_graded(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    solutions = [
        re.search(r"```python\n(.*?)```", solution.source, re.S)[1] + exercise.source.splitlines()[-1]
        for exercise, solution in zip(tagged(notebook, "exercise"), tagged(notebook, "solution"), strict=True)
    ]
    cells, solved = run_lesson(path, tmp_path, last=solutions, moves_controls=path != PUZZLES)  # they have no panel
    exercises = [cell for cell in cells if "exercise" in cell.metadata.get("tags", ())]
    assert len(exercises) >= 2 or path == PLAYGROUND
    assert all(shown([cell]).startswith("Not tried yet.") for cell in exercises)
    assert [shown([cell]) for cell in solved if not shown([cell]).startswith("Correct.")] == []


@pytest.mark.slow
@pytest.mark.lessons
def test_jupyter_execute():
    jupyter = [sys.executable, "-m", "jupyter", "execute", str(LESSONS[0])]
    assert subprocess.run(jupyter, capture_output=True).returncode == 0


@pytest.mark.lessons
def test_a_missing_library_gets_one_line_that_says_what_to_add(tmp_path):
    source = "from accumlab import course\ncourse.start(needs=['torch', 'not_here'])"
    (error,) = run_cells([source], tmp_path, allow_errors=True)[0].outputs
    assert error.traceback == ["This lesson needs more libraries. Run this in a cell: %pip install not_here"]


@pytest.mark.lessons
def test_lesson_05s_advice_on_the_last_traceback(tmp_path):
    sources = [
        "import gc, torch, weakref\ndef fail():\n    global watcher\n"
        "    x = torch.ones(1)\n    watcher = weakref.ref(x)\n    raise MemoryError\nfail()",
        "gc.collect(); print(watcher() is not None)",
        "1 / 0",
        "gc.collect(); print(watcher() is not None)",
    ]
    assert shown(run_cells(sources, tmp_path, allow_errors=True)[1::2]).split() == ["True", "False"]


@each_notebook
def test_is_stored_small_clean_and_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code(notebook)
    outputs = [output for cell in cells for output in cell.outputs]
    assert path.stat().st_size < 600_000
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "widgets" not in notebook.metadata and "widget-view" not in json.dumps(outputs)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert not re.search(r"/(work|root|tmp|home|opt|Users|var)/|[A-Z]:\\|site-packages|ipykernel_", shown(cells))
    assert max(len(cell.source.splitlines()) for cell in cells) <= 25
    assert all(is_folded(cell) for cell in cells if cell is cells[0] or "course.panel(" in cell.source)
    for cell in cells:
        if has_panel(cell) or has_player(cell):
            assert "image/png" in cell.outputs[-1].data and "run this cell" in shown([cell])
    for output in outputs:
        for mime in output.get("data", {}):
            assert not mime.startswith("image/") or mime == "image/png" and len(output.metadata[mime]["alt"]) > 20


@each_notebook
def test_without_the_package_its_first_cell_says_how_to_install_it(path, monkeypatch):
    source = code(nbformat.read(path, as_version=4))[0].source
    for name in ("accumlab", "torch", "torchviz"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="accumlab is not installed.*%pip install"):
        exec(re.sub(r"(?m)^%.*", "", source), {})


@each_graded
def test_a_name_that_crosses_between_cells_is_set_by_one_cell(path):
    """Otherwise, running one of those cells again changes what the name means to the others."""
    set_by, borrowed = Counter(), set()
    for cell in code(nbformat.read(path, as_version=4)):
        scopes = [symtable.symtable(re.sub(r"(?m)^%.*", "", cell.source), "cell", "exec")]
        own = {symbol.get_name() for symbol in scopes[0].get_symbols() if symbol.is_assigned() or symbol.is_imported()}
        for scope in scopes:
            scopes += scope.get_children()
            borrowed |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()} - own
        set_by.update(own)
    assert [name for name in borrowed if set_by[name] > 1] == []


@pytest.mark.lessons
def test_a_failed_claim_says_what_to_do_and_a_panel_forgets_old_results(tmp_path):
    sources = [
        "from accumlab import course\ncourse.start(); course.start(); factor = 1",
        "def draw(size=1):\n    assert size < 3\n    return course.bars(f'is {factor * size}', {'x': {'a': size}})\n"
        "panel = course.panel(draw, size=[1, 2, 3]); size = panel.controls['size']; size.value = 2",
        "factor = 10",
        "size.value = 1; print(panel.alt); size.value = 3; print(panel.error)",
        "assert factor == 1",
    ]
    cells = run_cells(sources, tmp_path, allow_errors=True)
    assert all(text in shown(cells[3:4]) for text in ("is 10.", "assert size < 3", "Run All Cells"))
    assert shown(cells[4:]).count("Run All Cells") == 1 and "assert factor == 1" in shown(cells[4:])


@pytest.mark.slow
@pytest.mark.lessons
def test_starting_a_lesson_again_ends_the_workers_that_its_output_history_holds(tmp_path):
    start = "from accumlab import course, experiments\ncourse.start()\nworkers = experiments.Workers(2, 'cpu')\nworkers"
    run = "import psutil\nworkers.run(lambda *_: None)\nprint(len(psutil.Process().children()))"
    assert shown(run_cells([start, run] * 2, tmp_path)[1::2]).split() == ["2", "2"]


@each_lesson
def test_has_every_part_of_a_lesson_and_its_links_resolve(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown")
    parts = ["The symptom", "Predict", "Look inside", "Try it", "Exercises", "Take away"]
    assert [heading for heading in re.findall(r"^## (.*)", text, re.M) if heading in parts] == parts
    assert text.count("**Often said:**") == text.count("**Verdict:")
    links = re.findall(r"]\((?!https://)([^)]+)\)", text)
    assert links and [link for link in links if not resolves(link)] == []


def test_every_puzzles_solution_links_to_a_lesson_and_every_link_resolves():
    notebook = nbformat.read(PUZZLES, as_version=4)
    assert all(re.search(r"]\(\d\d_\w+\.ipynb", cell.source) for cell in tagged(notebook, "solution"))
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [link for link in re.findall(r"]\(([^)]+)\)", text) if not resolves(link)] == []


@pytest.mark.parametrize("path", LESSONS[:6], ids=lambda path: path.name[:2])
def test_the_first_lessons_step_through_a_wrong_loop_and_its_repair(path):
    assert sum(map(has_player, code(nbformat.read(path, as_version=4)))) >= 2


def test_every_exercise_is_in_a_lesson():
    lines = [cell.source.splitlines()[-1] for path in GRADED for cell in tagged(nbformat.read(path, 4), "exercise")]
    assert sorted(ast.parse(line).body[0].value.args[0].value for line in lines) == sorted(EXERCISES)


@pytest.mark.lessons
@pytest.mark.torchrun
def test_the_torchrun_script_trains_alike_on_two_ranks_of_torchrun_and_on_one_that_it_starts_itself():
    def losses(launcher, *options):
        command = [
            sys.executable,
            *launcher,
            FOLDER / "train_with_torchrun.py",
            "--steps=4",
            "--batch-size=9",
            *options,
        ]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    alone = losses([], "--ranks=1", "--micro-batch-size=9")
    assert len(alone) == 4 and alone[-1] < alone[0]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert losses(torchrun, "--micro-batch-size=2") == pytest.approx(alone, abs=1e-3)


@pytest.mark.lessons
def test_an_intended_error_that_does_not_come_is_a_note_for_a_learner_and_fails_a_headless_run(tmp_path):
    setup = "from accumlab import course\n%load_ext accumlab"
    as_jupyterlab = "get_ipython().kernel.get_parent()['content']['allow_stdin'] = True\n"
    fixed = "with course.raises('second time'):\n    pass"
    sources = [setup, as_jupyterlab + fixed, fixed, "%%step_through --raises 'second time'\npass"]
    _, learner, *headless = run_cells(sources, tmp_path, allow_errors=True)
    assert "well done" in shown([learner]) and len(learner.outputs) == 1
    assert [cell.outputs[-1].ename for cell in headless] == ["AssertionError"] * 2
