"""Rerun lessons and store their outputs: `python3 start.py refresh [NN ...]`."""

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

from accumlab._files import write_atomically

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"


def strip(notebook: Any) -> None:
    """Keep what reads well without a kernel: a panel's still picture, and one copy of each figure."""
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            data.pop("application/vnd.jupyter.widget-view+json", None)
            if any(mime.startswith("image/") for mime in data):
                data.pop("text/html", None)


def main(prefixes: list[str]) -> int:
    paths = [path for path in sorted(NOTEBOOKS.glob("*.ipynb")) if path.name.startswith(tuple(prefixes) or "")]
    if not paths:
        print(f"no lesson starts with {' or '.join(prefixes)}; pass numbers such as 03", file=sys.stderr)
        return 2
    for path in paths:
        print(path.name, flush=True)
        notebook = nbformat.read(path, as_version=4)
        options: dict[str, Any] = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, resources={"metadata": {"path": NOTEBOOKS}}, **options).execute()
        strip(notebook)
        write_atomically(path, (nbformat.writes(notebook) + "\n").encode())
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
