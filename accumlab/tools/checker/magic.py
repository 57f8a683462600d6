"""`%%check`: watch one notebook cell."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError
from IPython.display import display

from accumlab._shell import Cell, notebook_cells
from accumlab.tools.checker.watching import Watch

_runs = count(1)


def register(shell: Any) -> None:
    def check(line: str, cell: str) -> Any:
        """Run the cell under accumlab.watch(), and show the report. Usage: %%check [--ignore KIND] ..."""
        with _checking(shell, line, cell) as code:
            return code.run(shell.user_ns)

    shell.register_magic_function(check, "cell")
    if _await_it_if_need_be not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(_await_it_if_need_be)


async def check_async(shell: Any, line: str, cell: str) -> Any:
    with _checking(shell, line, cell) as code:
        return await code.run_async(shell.user_ns)


def _await_it_if_need_be(lines: list[str]) -> list[str]:
    """A magic can't await, so a cell that does becomes a call that can. Comments may come before `%%check`, too."""
    first = next((place for place, line in enumerate(lines) if line.strip() and line.lstrip()[0] != "#"), None)
    if first is None or lines[first].split()[0] != "%%check":
        return lines
    magic, body = lines[first], [*lines[:first], *lines[first + 1 :]]
    cell = "".join(body)
    if not _awaits(cell):
        return [magic, *body]
    module = f"__import__('importlib').import_module({__name__!r})"
    return [f"await {module}.check_async(get_ipython(), {magic.removeprefix('%%check')!r}, {cell!r})\n"]


def _awaits(cell: str) -> bool:
    try:
        return Cell(cell, "<%%check>", get_ipython()).awaits
    except SyntaxError:  # running the cell will show it
        return False


@contextmanager
def _checking(shell: Any, line: str, cell: str) -> Iterator[Cell]:
    watch = _watch(line)
    name = f"<%%check {next(_runs)}>"
    code = Cell("\n" + cell, name, shell)  # the %%check line is line 1
    notebook_cells[name] = ("cell", None)
    try:
        with watch.running(shell.user_ns):
            yield code
    finally:
        display(watch.report)
        # From now on it is another cell, whose functions a later check may point to.
        notebook_cells[name] = (f"In[{len(shell.history_manager.input_hist_raw) - 1}]", None)


def _watch(line: str) -> Watch:
    try:
        words = shlex.split(line.replace("=", " ").replace(",", " "), comments=True)
        if words[:1] not in ([], ["--ignore"]):
            raise ValueError("%%check takes only --ignore KIND")
        return Watch((word for word in words if word != "--ignore"), way="magic")
    except ValueError as error:
        raise UsageError(str(error)) from None
