"""Run a command with a tool in each of its Python processes, until it ends or has taken its steps."""

import hashlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from accumlab._text import plural
from accumlab.tools.launch import child, landlock
from accumlab.tools.launch.command import Command, variables_set_by, with_first_on_python_path, with_output_files
from accumlab.tools.launch.mailbox import Mailbox
from accumlab.tools.launch.protection import protected
from accumlab.tools.launch.scratch import scratch_folder

Process = subprocess.Popen[Any]
LAST_BYTES = 20_000  # of a program's output, which is enough to reach back past a launcher's own traceback
SECONDS_FOR_OTHER_RANKS = 60.0  # at least, to take their steps once one has
SECONDS_TO_DIE = 10.0  # for a killed process to give its GPU memory back
SECONDS_BETWEEN_POLLS = 0.02  # too short to notice
SECONDS_FOR_A_SIGNAL = 0.5  # to end an idle process, if it was sent to the whole group
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


@dataclass
class Ending:
    status: int | None = None  # None if the program was stopped
    problem: str = ""  # completes "the program ..."
    reports: list[list[Any]] = field(default_factory=list)  # of the tool, by process
    output: str = ""  # its end, if it was captured
    was_interrupted: bool = False
    kept_from_writing: list[str] = field(default_factory=list)


def run(
    command: Command,
    tool: child.Tool,
    *,
    shared: Path | None = None,
    is_cut_short: bool = True,
    is_captured: bool = False,
    allow_writes: bool = False,
    timeout: float | None = None,
    seed: int | None = None,
    variables: Mapping[str, str] = {},
    while_waiting: Callable[[], None] = lambda: None,
) -> Ending:
    """Run a command. One that `is_cut_short` leaves no process behind, and any other is left to end by itself.

    The tool may write in the folder `shared`. Unless its output `is_captured`, the program has the terminal, and gets
    accumlab's signals. Each of its processes starts from the `seed`, and `variables` are defaults for its environment.
    """
    ending, protection = Ending(), None
    command = with_first_on_python_path(command, child.BOOT)
    with ExitStack() as stack:
        shared = shared or stack.enter_context(scratch_folder()).path
        if is_cut_short and not allow_writes:
            environment = {**os.environ, **variables_set_by(command)}
            protection = stack.enter_context(protected(shared, environment, _name_among_ranks()))
            command = with_output_files(command, protection.overlay.for_writing)
        folder, lock = stack.enter_context(scratch_folder(inside=shared))
        arguments = {"tool": pickle.dumps(tool).hex(), "folder": folder, "seed": seed}
        ours = child.environment(protection, lock=lock if is_cut_short else None, **arguments)
        options: dict[str, Any] = {"env": {**variables, **os.environ, **ours}, "shell": isinstance(command, str)}
        if is_captured:
            log = stack.enter_context((folder / "output").open("wb"))
            options |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            options["start_new_session"] = True  # so that Ctrl-C reaches only accumlab
        start = partial(subprocess.Popen, command, close_fds=is_captured, **options)
        process = landlock.start_restricted(start, protection.writable) if protection else start()
        if is_cut_short:
            stack.callback(_kill_tree, process)
        if not is_captured:
            stack.enter_context(_passing_signals_on(process, ending))
        mailbox = Mailbox(folder)
        ending.problem = _wait(process, mailbox, timeout, while_waiting)
        ending.status, ending.reports = process.poll(), mailbox.reports()
        ending.output = _end_of(folder / "output") if is_captured else ""
    ending.kept_from_writing = protection.kept_from_writing if protection else []
    return ending


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LAST_BYTES))
        return file.read().decode(errors="replace")


def _name_among_ranks() -> str:
    """Return a name that the ranks of one run share, or nothing outside torchrun.

    Under `torchrun -m accumlab`, each rank has a launcher, and all must see the files that any of them writes.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # in a folder of this rank's, in a folder of this run's
    return hashlib.sha256(os.fsencode(Path(error_file).parents[1])).hexdigest()[:8] if error_file else ""


def _wait(process: Process, mailbox: Mailbox, timeout: float | None, while_waiting: Callable[[], None]) -> str:
    """Return when every rank has its steps or the command ends, with what went wrong if anything did."""
    start, first_done = time.monotonic(), None
    while True:
        status, asked = process.poll(), dict(mailbox.read("stop")).values()
        while_waiting()
        seconds = time.monotonic() - start
        first_done = first_done or (seconds if asked else None)
        if (asked and len(asked) >= max(asked)) or status == 0:
            return ""
        if status is not None:
            return f"was ended by {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        if first_done and seconds > first_done + max(SECONDS_FOR_OTHER_RANKS, first_done):
            return f"stalled, with only {len(asked)} of its {plural(max(asked), 'rank')} at the last step"
        if timeout and seconds > timeout:
            return f"had not taken its steps after {timeout:g} s"
        time.sleep(SECONDS_BETWEEN_POLLS)


def _kill_tree(process: Process) -> None:
    """Kill without warning, because a program that is asked to stop may save a checkpoint."""
    try:
        import psutil
    except ImportError:  # after `pip install --no-deps`. Each Python process then ends by itself, a moment later
        process.kill()
        process.wait()
        return
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.kill()
    process.wait()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    deadline = time.monotonic() + SECONDS_TO_DIE
    for descendant in descendants:  # the next run needs their GPU memory
        with suppress(psutil.Error):
            while descendant.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(SECONDS_BETWEEN_POLLS)


@contextmanager
def _passing_signals_on(process: Process, ending: Ending) -> Iterator[None]:
    """Let the program handle Ctrl-C and its like, and wait for it.

    A terminal signals the program too, and a second signal could break off the checkpoint that the first one started.
    So a signal is passed on only if an idle process beside the program has survived it.
    """

    def start_bystander() -> Process:
        idle = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
        return subprocess.Popen(idle, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    bystander = start_bystander()

    def pass_on(number: int, _: Any) -> None:
        nonlocal bystander
        ending.was_interrupted = True
        try:
            bystander.wait(SECONDS_FOR_A_SIGNAL)
            bystander = start_bystander()
        except subprocess.TimeoutExpired:
            process.send_signal(number)

    with ExitStack() as stack:
        stack.callback(lambda: bystander.communicate())
        for number in SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        yield
