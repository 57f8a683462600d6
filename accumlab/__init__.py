"""Gradient accumulation in PyTorch: is this the gradient that one big batch would have given, and what did it cost?"""

from accumlab._version import __version__
from accumlab.check import watch
from accumlab.exact import BatchNormWarning, NotExactError, accumulate, accumulate_coupled, windows
from accumlab.experiments import Task, compare
from accumlab.graph import snapshot
from accumlab.memory import track_memory

__all__ = [
    "BatchNormWarning",
    "NotExactError",
    "Task",
    "__version__",
    "accumulate",
    "accumulate_coupled",
    "compare",
    "snapshot",
    "track_memory",
    "watch",
    "windows",
]


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext accumlab`. Adds the `%%check` cell magic."""
    from accumlab.check.magic import register

    register(shell)
