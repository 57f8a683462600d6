"""Run a notebook in a kernel of its own. The tests, the book and `start.py refresh` all use this."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from scripts.forked_kernels import ForkingManager

ROOT = Path(__file__).resolve().parent.parent
SECONDS_FOR_A_CELL = 900


def run_notebook(notebook: Any, folder: Path | str, extension: str = "", allow_errors: bool = False) -> Any:
    """Fill in the notebook's outputs, with `folder` as the working folder. `extension` is loaded into the kernel."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    client = NotebookClient(
        notebook,
        timeout=SECONDS_FOR_A_CELL,
        allow_errors=allow_errors,
        kernel_manager_class=ForkingManager,
        extra_arguments=[f"--ext={extension}"] if extension else [],
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
    )
    return client.execute(cwd=str(folder), env={**os.environ, "PYTHONPATH": search_path})


def run_cells(sources: Sequence[str], folder: Path, allow_errors: bool = False) -> list[Any]:
    """Return a cell with its outputs for each source."""
    return run_notebook(new_notebook(cells=list(map(new_code_cell, sources))), folder, allow_errors=allow_errors).cells


def code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]
