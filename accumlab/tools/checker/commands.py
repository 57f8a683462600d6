"""Check a command: watch each of its processes, and join what they found into one report."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from accumlab.tools.checker.findings import NotChecked, require_kinds
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.report import Report
from accumlab.tools.checker.rules import RuleResults, judge
from accumlab.tools.checker.watching import Watch
from accumlab.tools.launch import child, program
from accumlab.tools.launch.command import Command
from accumlab.tools.launch.mailbox import Mailbox
from accumlab.trace.events import BackwardBegins, BackwardEnds, StepBegins, StepEnds, subscribed


class Checked(NamedTuple):
    report: Report
    ending: program.Ending
    has_failed: bool  # the program did, for a reason that no finding explains

    @property
    def status(self) -> int:
        if self.has_failed or self.report.failed:
            return 2
        return {"clean": 0, "findings": 1}.get(self.report.verdict, 2)


class Outcome(NamedTuple):
    """A process can't see the status that it exits with, so it is judged both ways, and the command chooses."""

    rank: int
    if_finished: RuleResults
    if_stopped: RuleResults
    has_raised: bool
    is_explained: bool  # a finding explains the error that it ended with


def check_command(
    command: Command, steps: int | None, ignore: Iterable[str], allow_writes: bool, is_a_rank: bool
) -> Checked:
    """`is_a_rank` says that a launcher such as torchrun has started accumlab once for each rank."""
    kinds = require_kinds(ignore)
    report, tool = Report(Log(kinds), "command"), partial(watching, steps=steps, is_a_rank=is_a_rank, ignore=kinds)
    return fill_in(report, program.run(command, tool, is_cut_short=bool(steps), allow_writes=allow_writes))


def fill_in(report: Report, ending: program.Ending) -> Checked:
    """Fill in the report from what a program's processes have reported."""
    found: list[Outcome | None] = [reports[-1] for reports in ending.reports]
    outcomes = sorted(filter(None, found), key=lambda outcome: outcome.rank)
    has_finished = ending.status == 0 and not ending.was_interrupted
    judgement = _join([outcome.if_finished if has_finished else outcome.if_stopped for outcome in outcomes])
    has_raised = any(outcome.has_raised for outcome in outcomes)
    problem = "" if ending.was_interrupted else ending.problem
    if problem and not has_raised:
        what = "the rest of the run" if found else "anything"
        judgement.not_checked.insert(0, NotChecked(what, f"the program {problem}"))
    if None in found:
        judgement.not_checked.insert(0, NotChecked("a process that trained", "it was ended before it could report"))
    report.judgement, report.kept_from_writing = judgement, ending.kept_from_writing
    return Checked(report, ending, bool(problem or has_raised) and not any(each.is_explained for each in outcomes))


def _join(judgements: list[RuleResults]) -> RuleResults:
    """Join the ranks' judgements, and say once what several found. The counts are those of the first that stepped."""
    if not judgements:
        return judge(Log())
    findings = {found.identity: found for judgement in reversed(judgements) for found in judgement.findings}
    not_checked = dict.fromkeys(item for judgement in judgements for item in judgement.not_checked)
    return replace(
        next((judgement for judgement in judgements if judgement.window), judgements[0]),
        findings=sorted(findings.values(), key=lambda found: found.severity),
        not_checked=list(not_checked),
        failed=any(judgement.failed for judgement in judgements),
    )


@contextmanager
def watching(
    mailbox: Mailbox, steps: int | None = None, is_a_rank: bool = False, ignore: Iterable[str] = ()
) -> Iterator[None]:
    """Watch one process of the program. It reports None as it begins to train, and an `Outcome` at its end."""
    from accumlab.tools.compiling import uncompiled  # loads torch, which the launcher has no use for

    process = _Process(Watch(ignore), mailbox, steps, is_a_rank)
    with (
        process.watch.running(),
        uncompiled() if steps else nullcontext(),  # a short run needs no speed, and a compiled graph can't be read
        subscribed({BackwardBegins: process.trains, StepBegins: process.trains}),
        subscribed({BackwardEnds: process.stop_if_done, StepEnds: process.stop_if_done}),  # after the watch has them
        child.at_the_end(process.ends),
    ):
        yield


class _Process:
    def __init__(self, watch: Watch, mailbox: Mailbox, steps: int | None, is_a_rank: bool) -> None:
        self.watch = watch
        self._mailbox, self._steps, self._is_a_rank = mailbox, steps, is_a_rank
        self._trainer = 0  # this process's id once it has trained. A fork of it has not

    def trains(self, _: object) -> None:
        if self._trainer != os.getpid():
            self._trainer = os.getpid()
            child.before_termination(lambda: self._conclude(completed=False))
            self._report(None)

    def ends(self, error: BaseException | None) -> None:
        self.watch.log.raised = isinstance(error, Exception)
        self._conclude(completed=error is None, namespace=vars(sys.modules["__main__"]))

    def stop_if_done(self, event: BackwardEnds | StepEnds) -> None:
        can_stop = event.outermost and not getattr(event, "error", None)
        if can_stop and self._steps and self.watch.log.steps >= self._steps and self._trainer == os.getpid():
            self._conclude(completed=False)
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", self.watch.log.world_size))
            still_training = sum(reports[-1] is None for reports in self._mailbox.reports())
            child.wait_to_be_stopped(self._mailbox, 1 if self._is_a_rank else max(ranks, 1 + still_training))

    def _conclude(self, completed: bool, namespace: dict[str, Any] | None = None) -> None:
        if self._trainer != os.getpid() or self.watch.is_concluded:
            return
        log = self.watch.log
        self.watch.conclude(completed, namespace)
        log.finished = False
        judgements = self.watch.report.judgement, judge(log)
        is_explained = _is_explained(sys.last_value) if log.raised else bool(log.crashes)
        self._report(Outcome(int(os.environ.get("RANK", 0)), *judgements, log.raised, is_explained))

    def _report(self, outcome: Outcome | None) -> None:
        with suppress(OSError):  # accumlab was killed, and the user's own run goes on
            self._mailbox.report(outcome)


def _is_explained(error: BaseException | None) -> bool:
    while error is not None:
        if any(note.startswith("accumlab: ") and "\n    fix: " in note for note in getattr(error, "__notes__", ())):
            return True
        error = error.__cause__
    return False
