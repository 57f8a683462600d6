"""Decide which runs to make, of two commands or two functions, and judge them."""

import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace

from accumlab.tools.checker.findings import require_kinds
from accumlab.tools.launch.scratch import scratch_folder
from accumlab.tools.verifier.distance import Tolerance
from accumlab.tools.verifier.judge.verdict import judge, why_it_failed
from accumlab.tools.verifier.report import VerifyResult
from accumlab.tools.verifier.runs import FIRST_STEPS, Run, Settings


def compare_runs(
    run: Callable[[Settings], Run], name: str, steps: int | None, tolerance: float | None, ignore: Collection[str]
) -> VerifyResult:
    """`run` runs the program whose role the settings give. `name` is the candidate's, in case it is never run."""

    def run_reference(settings: Settings) -> Run:
        for gradient in scratch.path.glob("*/gradient-*"):  # of a run that is no longer needed
            gradient.unlink()
        return run(replace(settings, folder=tempfile.mkdtemp(dir=scratch.path)))

    def run_both(in_float32: bool) -> tuple[Run, Run]:
        settings = Settings("reference", "", steps, in_float32, seeks_an_epochs_end=not steps)
        reference = run_reference(settings)
        if not why_it_failed(reference) and reference.traces[0].needs_a_short_epoch:
            epoch = reference.traces[0].epoch
            assert epoch
            short_steps = epoch.steps - epoch.left_out // epoch.window
            reference = run_reference(replace(settings, steps=short_steps + 1, short_epoch=epoch))
            if reference.crash:
                reference = run_reference(replace(settings, steps=FIRST_STEPS))
                reference.failed_with_a_short_epoch = True
        settings = replace(reference.settings, role="candidate")
        if why_it_failed(reference):  # the verdict is undecided, whatever the candidate does
            return reference, Run(settings, name, [])
        return reference, run(replace(settings, steps=reference.traces[0].steps_wanted))

    kinds, precisions = require_kinds(ignore), set()
    with scratch_folder() as scratch:
        reference, candidate = run_both(in_float32=True)
        half = reference.settings.mailbox.latest("half")
        if half and (reference.crash or candidate.crash):  # it may be float32 that the program can't run in
            reference, candidate = run_both(in_float32=False)
            precisions.add(half)
        for step in reference.steps + candidate.steps:
            precisions |= {dtype.removeprefix("torch.") for dtype in step.dtypes}
        probe = replace(candidate.settings, role="probe")
        judgement = judge(reference, candidate, Tolerance.choose(precisions, tolerance), kinds, lambda: run(probe))
    return VerifyResult(judgement, reference, candidate)
