"""Helpers for IPython: find its shell, name its cells, and run a cell as it would."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable
from typing import Any

# For each file name under which accumlab compiled a cell: the notebook, and the cell's number.
notebook_cells: dict[str, tuple[str, int | None]] = {}


def shell() -> Any:
    """Return IPython's running shell, or None. This never imports IPython."""
    return sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None


def after_each_cell(function: Callable[[Any], None]) -> None:
    """Register `function(result)` to be called after each cell, unless it is registered already."""
    if (running := shell()) and function not in running.events.callbacks["post_run_cell"]:
        running.events.register("post_run_cell", function)


def is_a_cell(file: str) -> bool:
    """Return whether a file name is one that ipykernel, Colab, IPython or our magics compile a cell under."""
    return "ipykernel_" in file or "ipython-input-" in file or file.startswith("<")


def name_of_cell(file: str) -> str | None:
    """Return a name such as `In[7]`, or None if the running shell has no such cell."""
    if (running := shell()) is None:
        return None
    if hasattr(running.compile, "format_code_name"):
        named = running.compile.format_code_name(file)
        return named[1] if named else None
    # IPython 7, which Colab has, keeps no names, so the cell is found by its text.
    text = "".join(linecache.getlines(file)).strip() if is_a_cell(file) else ""
    history = enumerate(running.history_manager.input_hist_parsed)
    numbers = [number for number, source in history if text and source.strip() == text]
    return f"In[{numbers[-1]}]" if numbers else None


class Cell:
    """A compiled cell: its statements, and its last expression if that is to be shown."""

    def __init__(self, source: str, name: str, shell: Any) -> None:
        # IPython drops leading blank lines, which would shift the line numbers.
        blank_lines = source[: len(source) - len(source.lstrip())].count("\n")
        source = "\n" * blank_lines + shell.transform_cell(source)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = shell.transform_ast(ast.parse(source, name))
        last = tree.body[-1] if tree.body else None
        self._is_shown = isinstance(last, ast.Expr) and not re.search(r";\s*(#.*)?\s*\Z", source)
        parts: list[tuple[Any, str]] = [(tree, "exec")]
        if isinstance(last, ast.Expr) and self._is_shown:
            parts = [(ast.Module(tree.body[:-1], []), "exec"), (ast.Expression(last.value), "eval")]
        # The shell's flags hold an earlier cell's `__future__` imports.
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | shell.compile.flags
        self._codes = [compile(part, name, mode, flags, dont_inherit=True) for part, mode in parts]

    @property
    def awaits(self) -> bool:
        return any(code.co_flags & inspect.CO_COROUTINE for code in self._codes)

    def run(self, namespace: dict[str, Any]) -> Any:
        return [eval(code, namespace) for code in self._codes][-1]

    async def run_async(self, namespace: dict[str, Any]) -> Any:
        value = None
        for code in self._codes:
            value = eval(code, namespace)
            if code.co_flags & inspect.CO_COROUTINE:
                value = await value
        return value


def note_missing_error(text: str) -> None:
    """Tell a learner that an expected error was not raised. In a headless run that is a fault, so raise."""
    kernel = getattr(shell(), "kernel", None)
    # Interactive front ends allow input, and nbclient doesn't.
    if not (kernel and kernel.get_parent()["content"].get("allow_stdin")):
        raise AssertionError(f"this code was meant to raise an error with {text!r} in it")
    print(f"This code no longer raises {text!r}. If you changed it, well done! The text below is about the original.")
