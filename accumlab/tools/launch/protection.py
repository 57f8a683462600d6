"""Keep a run that will be cut short from changing the user's files.

Its writes are redirected rather than undone afterwards, because a kill could interrupt the undoing. Libraries' caches
of downloads and builds are still written for real.
"""

import getpass
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from accumlab._patching import replaced, wrapped
from accumlab.tools.launch import landlock
from accumlab.tools.launch.open_files import file_objects_redirected
from accumlab.tools.launch.overlay import SYSTEM, Overlay
from accumlab.tools.launch.redirection import redirecting
from accumlab.tools.launch.scratch import scratch_folder
from accumlab.trace.events import BackwardBegins, subscribed

SECONDS_FOR_THREADS = 30.0  # to finish saving a checkpoint in the background
REFUSAL = (
    'If the program failed with "Permission denied" or "readonly database", it wrote by a way that accumlab can\'t '
    "redirect, such as a shell command. Leave that out, or pass --allow-writes to let the run write for real."
)
# Each variable names a folder, or has the default beside it. Only libraries' own folders are listed, because some
# programs keep their checkpoints in ~/.cache.
CACHES = {
    "HF_HUB_CACHE": "{hf}/hub",
    "HF_XET_CACHE": "{hf}/xet",
    "HF_DATASETS_CACHE": "{hf}/datasets",
    "HF_MODULES_CACHE": "{hf}/modules",
    "HF_ASSETS_CACHE": "{hf}/assets",
    "HF_METRICS_CACHE": "{hf}/metrics",
    "HF_EVALUATE_CACHE": "{hf}/evaluate",
    "PYTORCH_KERNEL_CACHE_PATH": "{cache}/torch/kernels",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "{temporary}/torchinductor_{user}",
    "TRITON_CACHE_DIR": "{home}/.triton",
    "CUDA_CACHE_PATH": "{home}/.nv",
    "MPLCONFIGDIR": "{cache}/matplotlib",
    "PIP_CACHE_DIR": "{cache}/pip",
    "UV_CACHE_DIR": "{cache}/uv",
}


class Protection:
    """The protection of one run. Its arguments are plain data, from which each of the run's processes makes its own."""

    def __init__(self, folder: str, shared: Sequence[str], caches: Sequence[str]) -> None:
        self.arguments = [folder, shared, caches]
        self.overlay = Overlay(folder, shared, caches)
        self.writable = [*self.overlay.real_folders, *SYSTEM]
        self.temporary = os.path.join(folder, "t")
        self.kept_from_writing: list[str] = []  # filled in when the run ends
        self._training_marker = Path(folder, "training")

    @contextmanager
    def redirecting(self) -> Iterator[None]:
        """Redirect this process's file functions."""
        with redirecting(self.overlay), subscribed({BackwardBegins: self._note_training}):
            yield

    @contextmanager
    def in_this_process(self) -> Iterator[None]:
        """Protect a function call, in a process that has open files and goes on afterwards."""
        threads = set(threading.enumerate())
        with ExitStack() as stack:
            stack.enter_context(file_objects_redirected(self.overlay))
            stack.enter_context(replaced(tempfile, "tempdir", self.temporary))
            stack.enter_context(wrapped(subprocess.Popen, "__init__", self._start_restricted))
            stack.enter_context(wrapped(os, "system", self._start_restricted))
            stack.callback(os.chdir, os.getcwd())  # the run may move to a folder that only it has
            stack.enter_context(self.redirecting())
            stack.callback(_wait_for_new_threads, threads)
            yield

    def finish(self, downloads: Path) -> None:
        """Keep the new files that the run put in `downloads` before it began to train, and list all the others."""
        began = self._training_marker.stat().st_mtime_ns if self._training_marker.exists() else 0
        self.kept_from_writing = self.overlay.changed()
        for name, location in sorted(self.overlay.created()):
            is_a_download = Path(name).is_relative_to(downloads) and not Path.cwd().is_relative_to(downloads)
            is_complete = os.path.isfile(location) and os.lstat(location).st_mtime_ns < began
            if is_a_download and is_complete and not name.endswith("lock"):
                with suppress(OSError):
                    os.makedirs(os.path.dirname(name), exist_ok=True)
                    os.replace(shutil.move(location, f"{name}.accumlab"), name)  # whole or not at all
            else:
                self.kept_from_writing.append(name)

    def _note_training(self, _: BackwardBegins) -> None:
        with suppress(OSError):
            self._training_marker.touch(exist_ok=False)

    def _start_restricted(self, start: Any, /, *args: Any, **kwargs: Any) -> Any:
        return landlock.start_restricted(partial(start, *args, **kwargs), self.writable)


@contextmanager
def protected(shared: Path, environment: Mapping[str, str] = os.environ, name: str = "") -> Iterator[Protection]:
    """Prepare a run's protection. The tool writes in `shared`. Runs that give one `name` see each other's files."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder(name))
        caches = _cache_folders(environment)
        for folder in dict.fromkeys(folder for cache in caches for folder in (*reversed(cache.parents), cache)):
            with suppress(OSError):  # Landlock takes only folders that exist
                folder.mkdir()
                stack.callback(_remove_if_empty, folder)
        protection = Protection(str(scratch.path), [str(shared)], list(map(str, caches)))
        _link_temporary_files(Path(protection.temporary))
        yield protection
        protection.finish(_cache_home(environment))


def _link_temporary_files(temporary: Path) -> None:
    """Give the run a temporary folder that any program may write in, with links to what is in the usual one."""
    temporary.mkdir(exist_ok=True)
    for entry in temporary.parents[1].iterdir():
        with suppress(OSError):
            (temporary / entry.name).symlink_to(entry)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _wait_for_new_threads(old: set[threading.Thread]) -> None:
    """Wait for the run's threads, because one that outlived the redirection would write for real."""
    deadline = time.monotonic() + SECONDS_FOR_THREADS
    for thread in set(threading.enumerate()) - old:
        if not thread.daemon:
            thread.join(max(0.0, deadline - time.monotonic()))


def _cache_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve()


def _cache_folders(environment: Mapping[str, str]) -> list[Path]:
    """Return the libraries' caches. A folder that holds the working folder is none, whatever a variable says."""
    cache = _cache_home(environment)
    places = {"cache": cache, "home": "~", "temporary": tempfile.gettempdir(), "user": _user()}
    places["hf"] = environment.get("HF_HOME") or cache / "huggingface"
    names = [environment.get(variable) or default.format_map(places) for variable, default in CACHES.items()]
    names.append(os.path.join(environment.get("TORCH_HOME") or cache / "torch", "hub"))
    folders, here = [Path(name).expanduser().resolve() for name in names], Path.cwd().resolve()
    return [folder for folder in folders if not here.is_relative_to(folder)]


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
