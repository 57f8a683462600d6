"""What each Python process of a launched program does as it starts. It loads nothing heavy: most never train."""

import _thread
import atexit
import ctypes
import json
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from accumlab._patching import after_import, wrapped
from accumlab.tools.launch.mailbox import Mailbox
from accumlab.tools.launch.protection import Protection, protected
from accumlab.tools.launch.scratch import is_locked, scratch_folder

BOOT = Path(__file__).parent / "boot"
VARIABLE = "ACCUMLAB_LAUNCH"
SECONDS_BETWEEN_POLLS = 0.1  # a process can outlive its launcher by this much
# A tool follows one process inside its block, and reports to the mailbox. It is pickled to get there.
Tool = Callable[[Mailbox], AbstractContextManager[Any]]


def environment(protection: Protection | None, **arguments: Any) -> dict[str, str]:
    """Return the variables that make a Python process call `start` with this protection and these arguments."""
    python_path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    encoded = json.dumps({"protection": protection and protection.arguments, **arguments}, default=str)
    temporary = {"TMPDIR": protection.temporary} if protection else {}
    return {"PYTHONPATH": python_path, VARIABLE: encoded, **temporary}


def start(protection: Any, lock: str | None, tool: str = "", folder: str = "", seed: int | None = None) -> None:
    """Protect the user's files from this process, and have it end as soon as the `lock` is released.

    `tool` is a pickle in hexadecimal, and `folder` is its mailbox. It is loaded once the program has imported torch,
    because the program may first set variables that torch and NumPy read.
    """

    def load_the_tool() -> None:
        until_exit.enter_context(pickle.loads(bytes.fromhex(tool))(Mailbox(folder)))

    until_exit = ExitStack()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(until_exit))  # or Python would undo it all as it shuts down
    if protection:
        until_exit.enter_context(Protection(*protection).redirecting())
    # multiprocessing's resource tracker ends by itself, once it has cleaned up after the others.
    if lock and not any("multiprocessing.resource_tracker" in word for word in sys.orig_argv):
        _end_with_the_launcher(Path(lock))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: _end_with_the_launcher(Path(lock)))
    if seed is not None:
        random.seed(seed)
        until_exit.enter_context(after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed)))
        until_exit.enter_context(after_import("torch", lambda: sys.modules["torch"].manual_seed(seed)))
    if tool:
        sys.excepthook = _print_traceback
        until_exit.enter_context(after_import("torch", load_the_tool))


@contextmanager
def protecting_this_process(shared: Path) -> Iterator[Protection]:
    """Protect a function call, and the Python processes that it starts. Those end with the block."""
    with protected(shared) as protection, ExitStack() as stack:
        lock = stack.enter_context(scratch_folder(inside=Path(protection.temporary))).lock
        for name, value in environment(protection, lock=lock).items():
            stack.callback(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        with protection.in_this_process():
            yield protection


def wait_to_be_stopped(mailbox: Mailbox, processes: int) -> NoReturn:
    """Ask for the program to be stopped once this many processes have asked.

    Exiting would upset the other ranks, and unwinding would run code such as a last checkpoint's.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(ValueError, AttributeError, OSError):
            stream.flush()
    with suppress(OSError):
        mailbox.post("stop", (os.getpid(), processes))
    while True:
        with suppress(BaseException):  # the program's own signal handlers may raise
            time.sleep(1)


@contextmanager
def at_the_end(callback: Callable[[BaseException | None], None]) -> Iterator[None]:
    """Call `callback` as this process or a fork of it exits, with the error that ended it, if any."""

    def call() -> None:
        callback(getattr(sys, "last_value", None))

    def exit_(original: Any, status: int) -> None:
        try:
            call()
        finally:
            original(status)

    atexit.register(call)
    with wrapped(os, "_exit", exit_):  # a fork leaves that way, and skips `atexit`
        yield


def before_termination(callback: Callable[[], None]) -> None:
    """Call `callback` before SIGTERM ends this process, unless the program has a handler of its own."""

    def terminate(number: int, _: Any) -> None:
        callback()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)


def format_traceback(error: BaseException, is_hidden: Callable[[str], bool]) -> str:
    """Return what Python would print for an error, without the frames whose file `is_hidden`."""
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not is_hidden(frame.filename)]
    return "".join(trace.format())


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    from accumlab.trace.places import is_a_wrapper  # it looks torch up, and the program may first set its path

    sys.stderr.write(format_traceback(error, is_a_wrapper))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _end_with_the_launcher(lock: Path) -> None:
    def watch() -> None:
        while is_locked(lock):
            time.sleep(SECONDS_BETWEEN_POLLS)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    _thread.start_new_thread(watch, ())  # not a `Thread`, which a program might find and wait for
