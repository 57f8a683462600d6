"""Tell the user's own code from libraries, and name places in it."""

import functools
import importlib.util
import linecache
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from accumlab._shell import name_of_cell, notebook_cells

_SPEC = importlib.util.find_spec("torch")  # not imported: a checked script may have to set its environment first
_TORCH = str(Path(_SPEC.origin).parent) + os.sep if _SPEC and _SPEC.origin else "<torch>"
_OURS = str(Path(__file__).parent.parent) + os.sep
_LIBRARIES = (
    _TORCH,
    _OURS,
    "<frozen",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")),
    site.getusersitepackages() + os.sep,
)
_INSTALLED = re.compile(r".*-packages[/\\](?P<name>[^/\\]+)[/\\]?")
_FRAMEWORKS = ("accelerate", "lightning", "pytorch_lightning", "transformers", "IPython", "ipykernel_launcher.py")
_claimed: list[str] = []


@functools.cache
def is_users(file: str) -> bool:
    if file.startswith(tuple(_claimed)):
        return True
    return not (file.startswith((*_LIBRARIES, *_framework_folders())) or _is_installed(file))


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _framework_folders() -> list[str]:
    """Return where the frameworks were loaded from, which may be a clone. A user's own namesake has no version."""
    modules = [vars(sys.modules[name]) for name in _FRAMEWORKS if sys.modules.get(name)]
    return [folder + os.sep for module in modules if "__version__" in module for folder in module.get("__path__", ())]


@functools.cache
def is_torch_or_ours(file: str) -> bool:
    return file.startswith((_TORCH, _OURS))


def is_a_wrapper(file: str) -> bool:
    """Return whether a frame in this file is there only because a tool is watching."""
    return is_torch_or_ours(file) and (file.startswith(_OURS) or Path(file).name in ("eval_frame.py", "_compile.py"))


class Framework(Enum):
    """Each with the files in which it calls backward."""

    TRAINER = ("transformers/trainer.py",)
    LIGHTNING = ("lightning/pytorch/loops/optimization/automatic.py", "lightning/loops/optimization/automatic.py")
    ACCELERATE = ("accelerate/accelerator.py",)


@functools.cache
def framework_of(file: str) -> Framework | None:
    return next((framework for framework in Framework if Path(file).as_posix().endswith(framework.value)), None)


class Place(NamedTuple):
    file: str
    line: int

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def resolved(self) -> tuple[str, int | None]:
        """The file as a person knows it, and the cell's number if that is a notebook."""
        if self.file in notebook_cells:
            return notebook_cells[self.file]
        return name_of_cell(self.file) or self.file, None

    def __str__(self) -> str:
        file, cell = self.resolved()
        return label(Path(file).name, cell, self.line)


def label(file: str, cell: int | None, line: int) -> str:
    return f"{file}:{line}" if cell is None else f"{file}, cell {cell}, line {line}"


Site = tuple[Place, ...]  # the user's part of a call stack, innermost first
NOWHERE = Place("<unknown>", 0)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def current_site() -> Site:
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # not `frames`: this runs at every event
        if is_users(file := frame.f_code.co_filename):
            places.append(Place(file, frame.f_lineno))
        frame = frame.f_back
    return tuple(places) or (current_site() if _claim_the_program() else (NOWHERE,))


def _claim_the_program() -> bool:
    """If no frame is the user's, the program is an installed package, as `litgpt` is. Count that package as theirs."""
    if threading.current_thread() is not threading.main_thread():
        return False
    for frame in reversed(list(frames())):
        found = _INSTALLED.match(frame.f_code.co_filename)
        if found and not is_torch_or_ours(found.string):
            if found["name"] in _FRAMEWORKS or found[0] in _claimed:
                return False
            _claimed.append(found[0])
            is_users.cache_clear()
            return True
    return False
