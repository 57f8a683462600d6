"""How long each lesson takes to run, and its slowest slider moves: `python benchmarks/lessons.py [NN ...]`."""

import ast
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from timing import report

SWEEP = """
import time
_start = time.perf_counter()
print(([move for panel in list(course.Panel.every) for move in panel.sweep()], time.perf_counter() - _start))
"""


def measure(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(SWEEP))
    start = time.perf_counter()
    NotebookClient(notebook).execute()
    moves, sweeping = ast.literal_eval(notebook.cells[-1].outputs[0].text)
    yield f"{path.stem}: run all, with the kernel's start", time.perf_counter() - start - sweeping, 30, " s"
    for is_new, what, most in ((True, "new", 500), (False, "seen", 150)):
        slowest = max(seconds for new, seconds in moves if new == is_new)
        yield f"    slowest redraw at a {what} position", 1000 * slowest, most, " ms"


if __name__ == "__main__":
    paths = sorted((Path(__file__).resolve().parent.parent / "notebooks").glob("*.ipynb"))
    sys.exit(
        report([row for path in paths if path.name.startswith(tuple(sys.argv[1:]) or "") for row in measure(path)])
    )
