"""Gradient accumulation in PyTorch: is this the gradient that one big batch would have given, and what did it cost?"""

import importlib
from typing import TYPE_CHECKING, Any

from accumlab._version import __version__

if TYPE_CHECKING:
    from accumlab.exact import BatchNormWarning, CountWarning, NotExactError, accumulate, accumulate_coupled, windows
    from accumlab.experiments import Task, compare
    from accumlab.graph import snapshot
    from accumlab.memory import track_memory
    from accumlab.tools.checker import watch
    from accumlab.tools.verifier.functions import verify

__all__ = [
    "BatchNormWarning",
    "CountWarning",
    "NotExactError",
    "Task",
    "__version__",
    "accumulate",
    "accumulate_coupled",
    "compare",
    "snapshot",
    "track_memory",
    "verify",
    "watch",
    "windows",
]
_EXPORTS_BY_MODULE = {
    "course": [],
    "exact": ["BatchNormWarning", "CountWarning", "NotExactError", "accumulate", "accumulate_coupled", "windows"],
    "experiments": ["Task", "compare"],
    "graph": ["snapshot"],
    "memory": ["track_memory"],
    "tools.checker": ["watch"],
    "tools.verifier.functions": ["verify"],
}


def __getattr__(name: str) -> object:
    """Import a submodule at its first use. Jupyter's server imports this package, and should not wait for torch."""
    for part, names in _EXPORTS_BY_MODULE.items():
        if name == part or name in names:
            module = importlib.import_module(f"{__name__}.{part}")
            return globals().setdefault(name, module if name == part else getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *(part for part in _EXPORTS_BY_MODULE if "." not in part)})


def load_ipython_extension(shell: Any) -> None:
    """Add the `%%check` and `%%step_through` cell magics. `%load_ext accumlab` calls this."""
    from accumlab.tools.checker.magic import register

    def step_through(line: str, cell: str) -> Any:
        """Run the cell, and play it line by line. Usage: %%step_through [--frames N] [--raises TEXT]"""
        from accumlab.player.magic import step_through_cell  # imported late, because %%check must work without widgets

        return step_through_cell(shell, line, cell)

    register(shell)
    shell.register_magic_function(step_through, "cell")
