"""Start a lesson, and show errors, tables and torchviz's pictures in it."""

import html
import importlib.util
import os
import textwrap
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from IPython.display import display

from accumlab import _device, _text
from accumlab._shell import after_each_cell, is_a_cell, note_missing_error
from accumlab.experiments import Workers, data, results
from accumlab.graph.render import dot_bundle


class Shown:
    """Wraps a MIME bundle, so that a notebook displays it when it is a cell's last value."""

    def __init__(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self._bundle = data, metadata or {}

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._bundle

    def __repr__(self) -> str:
        return self._bundle[0]["text/plain"]


class MissingLibrary(ModuleNotFoundError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]


def start(needs: Sequence[str] = ()) -> torch.device:
    """Seed torch, use one thread, and return the device: a GPU that has float64, or what ACCUMLAB_DEVICE names.

    `needs` names the libraries that this lesson uses and a plain install lacks.

    >>> device = course.start(needs=["matplotlib"])
    torch ... on ...
    """
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        raise MissingLibrary(f"This lesson needs more libraries. Run this in a cell: %pip install {' '.join(missing)}")
    device, note = _device.choose(os.environ.get("ACCUMLAB_DEVICE") or "auto", float64=True)
    if device.type == "cuda":
        _device.turn_tf32_off()
    # The models are tiny, and on a busy machine threads that wait for each other make a lesson ten times slower.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    Workers.close_all()  # the notebook's output history may keep an earlier run's workers alive
    after_each_cell(_explain_failed_claim)
    print(f"torch {torch.__version__} on {_device.describe(device)}")
    if note:
        print(f"{note}\nThe lessons need no GPU, so you can carry on.")
    return device


def failed_claim(error: BaseException | None) -> str:
    """Return advice if the error is from a bare `assert` in a cell, as lessons use for claims. Otherwise return ""."""
    if type(error) is not AssertionError or error.args:
        return ""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if not is_a_cell(frame.filename):
        return ""
    return (
        f"This claim did not hold:\n    {frame.line}\n"
        "If you changed the code, that may be the result of your experiment: delete the assert to carry on. "
        "Otherwise choose Run ▸ Run All Cells, so that no cell is left with another's old results."
    )


def _explain_failed_claim(result: Any) -> None:
    if advice := failed_claim(getattr(result, "error_in_exec", None)):
        display(Shown({"text/html": error_box(advice), "text/plain": advice}))


def error_box(text: str) -> str:
    style = "white-space:pre-wrap;word-break:normal;background:none;margin:0"
    return _text.tinted_box("#D55E00", f'<pre style="{style}">{html.escape(text)}</pre>')


@contextmanager
def raises(text: str) -> Iterator[None]:
    """Show the error that the block is meant to raise, and carry on. `text` must be part of its message.

    If the block raises nothing, a learner gets a note, and a headless run fails.

    >>> with course.raises("by zero"):
    ...     1 / 0
    ---> 1 / 0
    <BLANKLINE>
    ZeroDivisionError: division by zero
    """
    try:
        yield
    except Exception as error:
        if text not in str(error):
            raise
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_a_cell(frame.filename)]
        where = f"---> {own[-1].line}\n\n" if own else ""
        message = f"{where}{type(error).__name__}: {error}"
        plain = "\n".join(textwrap.fill(line, 110) for line in message.splitlines())
        display(Shown({"text/html": error_box(message), "text/plain": plain}))
    else:
        note_missing_error(text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Shown:
    """Return a table of `rows` under `header`, for a cell's last line. Floats are shown to three figures.

    >>> course.table(["scheme", "error"], [["divide_by_n", 0.28431]])
    scheme       error
    -----------  -----
    divide_by_n  0.284
    """
    cells = [[f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return Shown({"text/html": _text.html_table(header, cells), "text/plain": _text.text_table(header, cells)})


def on_a_gpu(experiment: str) -> Any:
    """Plot the `experiment` "sweep" or "leak" from the stored run of benchmarks/gpu.py, or say that there is none.

    >>> shown = course.on_a_gpu("leak")  # as a cell's last line, it shows
    """
    run = data.gpu_run()
    if not run or "result" not in run["parts"].get(experiment, {}):
        note = "This has not been measured on a GPU yet. On a machine with one, `python benchmarks/gpu.py` does that."
        return Shown({"text/plain": note})
    return results.from_document(run["parts"][experiment]["result"]).plot(f"Measured on {run['device']}")


def show_dot(dot: Any, alt: str = "An autograd graph, drawn by torchviz") -> Shown:
    """Show the `dot` that `torchviz.make_dot` returned, with no Graphviz program installed. `alt` describes it.

    >>> import torchviz
    >>> course.show_dot(torchviz.make_dot(torch.ones(1, requires_grad=True).exp()), "The graph of exp")
    The graph of exp
    """
    return Shown(*dot_bundle(dot.source, alt))
