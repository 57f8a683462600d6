"""Run two shell commands, one after the other, each as far as its first steps."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from accumlab._patching import wrapped
from accumlab.tools.launch import child, program
from accumlab.tools.launch.command import for_the_shell
from accumlab.tools.launch.mailbox import Mailbox
from accumlab.tools.verifier.experiment import compare_runs
from accumlab.tools.verifier.report import VerifyResult
from accumlab.tools.verifier.runs import SEED, Run, RunStep, Settings, Trace

VARIABLES = {
    "PYTHONHASHSEED": str(SEED),  # the order of a set of strings, as in a vocabulary, follows it
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",  # output to a file would be in Windows's narrow code page, and fail
}


def verify_commands(
    reference: str,
    candidate: str,
    steps: int | None = None,
    tolerance: float | None = None,
    *,
    ignore: Collection[str] = (),
    timeout: float | None = None,
    allow_writes: bool = False,
    say: Callable[[str], None] = lambda line: None,
) -> VerifyResult:
    """Verify two shell commands, as `accumlab.verify` does two functions. `say` is given each line of progress."""

    def run(settings: Settings) -> Run:
        def show_progress() -> None:
            for line in settings.mailbox.read("progress")[len(shown) :]:
                shown.append(line)
                say(f"  {line}")

        command = candidate if settings.role == "candidate" else reference
        shown = settings.mailbox.read("progress")  # those of the run before
        say(f"running {_describe(settings)}")
        ending = program.run(
            for_the_shell(command),
            partial(_recording, settings),
            shared=Path(settings.folder),
            allow_writes=allow_writes,
            timeout=timeout,
            seed=SEED,
            variables=VARIABLES,
            while_waiting=show_progress,
            is_captured=True,
        )
        traces = sorted(map(_joined, ending.reports), key=attrgetter("rank"))
        # A pipe, as to `tee`, hides the program's exit status.
        crash = ending.problem or next((trace.ending for trace in traces if trace.ending), "")
        if len(by_rank := {trace.rank: trace for trace in traces}) < len(traces):
            crash = "trained in a second process that is not a rank beside the first; verify one training at a time"
        return Run(settings, command, list(by_rank.values()), crash, ending.output, ending.kept_from_writing)

    return compare_runs(run, candidate, steps, tolerance, ignore)


def _describe(settings: Settings) -> str:
    if settings.role == "probe":
        return "the reference again, to see what rounding alone does"
    how = " with a short epoch" * bool(settings.short_epoch) + " in its own precision" * (not settings.in_float32)
    return f"the {settings.role}{how}"


def _joined(parts: list[Trace]) -> Trace:
    """Join the parts that one process has reported. Each repeats the last step of the one before."""
    steps: list[RunStep] = []
    for part in parts:
        steps[-1:] = part.steps
    return replace(parts[-1], steps=steps)


@contextmanager
def _recording(settings: Settings, mailbox: Mailbox) -> Iterator[None]:
    """Record one process of the program. It reports after each step, because it may be killed."""
    # These load torch, which the launcher has no use for.
    from accumlab.tools.verifier.determinism.seeds import rank_and_world
    from accumlab.tools.verifier.record.session import Session

    settled, exit_problem = 0, ""

    def report() -> None:
        nonlocal settled
        if not trace.steps:
            trace.rank, trace.world = rank_and_world()
        mailbox.report(replace(trace, steps=trace.steps[settled:]))
        settled = max(0, len(trace.steps) - 1)  # the last step may yet get another optimizer's update

    def stepped() -> None:
        if is_done := session.recorder.is_done:
            session.conclude(completed=False)
            trace.ending = ""
        report()
        if is_done:
            child.wait_to_be_stopped(mailbox, trace.world)

    def exit_(original: Any, status: Any = None) -> None:
        nonlocal exit_problem
        if status and threading.current_thread() is threading.main_thread():
            exit_problem = f"exited with status {status if isinstance(status, int) else 1}"
        original(status)

    def ends(error: BaseException | None) -> None:
        if trace.backwards and os.getpid() == own_id:
            session.conclude(completed=error is None)
            trace.ending = f"raised {type(error).__name__}" if error else exit_problem
            report()

    session, own_id = Session(settings, stepped), os.getpid()
    trace = session.trace
    with session.recording(), child.at_the_end(ends), wrapped(sys, "exit", exit_):
        yield
