"""What `verify` returns, and what its report says."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from accumlab._files import lesson_path
from accumlab._text import format_error, listed, plural
from accumlab.tools.launch.protection import REFUSAL
from accumlab.tools.report import BaseReport, Part, entry, headline, note, quotation, table, together
from accumlab.tools.verifier.judge.outcome import Compared, Difference, Judgement
from accumlab.tools.verifier.runs import Run

if TYPE_CHECKING:
    from accumlab._plotting import Picture

LAST_LINES, LONGEST_LINE = 15, 300  # of a program's output: enough for the end of a traceback
MOST_MODULES = 5  # more names would not fit a line
HEADER = ["step", "samples", "gradient error", "norm ratio", "cosine", "the gradient"]


class VerifyResult(BaseReport):
    """The verdict on two runs, with what it rests on. It keeps no tensor and no model."""

    _KIND, _FINDING_KEYS = "verify", (*BaseReport._FINDING_KEYS, "where")

    def __init__(self, judgement: Judgement, reference: Run, candidate: Run) -> None:
        runs = (reference, candidate)
        super().__init__(list(dict.fromkeys(name for run in runs for name in run.kept_from_writing)))
        self.verdict = judgement.verdict
        self.differences = judgement.differences
        self.reason = judgement.reason  # why it is undecided, or why later steps were not compared
        self.tolerance = judgement.tolerance.same
        self.errors = [compared.distance.error for compared in judgement.compared]
        self.changes = sorted({change for run in runs for trace in run.traces for change in trace.changes})
        by_place = {found.identity: found for trace in candidate.traces[::-1] for found in trace.findings}
        self.findings = list(by_place.values())
        self._names: dict[str, str] = {run.role: run.name for run in runs}
        self._judgement, self._headline = judgement, _headline(judgement, reference)
        self._notes = _notes(judgement, runs, self.changes)
        self._outputs = _outputs(runs) if self.verdict == "undecided" else []

    def __bool__(self) -> bool:
        raise TypeError('a result is neither true nor false; use result.assert_same(), or result.verdict == "same"')

    def assert_same(self) -> None:
        """Raise AssertionError with the report, unless the verdict is "same". Undecided fails too."""
        __tracebackhide__ = True  # pytest shows the caller's line
        if self.verdict != "same":
            raise AssertionError(repr(self))

    def plot(self) -> "Picture":
        """Draw the gradient's error, by module and step."""
        from accumlab.tools.verifier.picture import plot_errors

        return plot_errors(self._judgement)

    def _parts(self) -> Iterator[Part]:
        yield headline(self._headline)
        yield from map(_difference_as_part, self.differences)
        if self.findings:
            yield together(note("The checker, on the candidate:"), *map(self._finding_as_part, self.findings))
        yield table(HEADER, list(map(_row, self._judgement.compared)))
        yield together(*map(note, self._notes), note(self._note_on_files()))
        yield from self._outputs

    def _fields(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            **self._names,
            "differences": list(map(asdict, self.differences)),
            "reason": self.reason,
            "tolerance": self.tolerance,
            "precision": self._judgement.tolerance.precision,
            "steps": [
                {"step": step.step, "samples": step.samples, **step.distance._asdict(), "modules": step.errors}
                for step in self._judgement.compared
            ],
            "findings": list(map(self._finding_as_json, self.findings)),
            "changes": self.changes,
            "text": repr(self),
        }


def _headline(judgement: Judgement, reference: Run) -> str:
    if judgement.verdict == "undecided":
        return f"Undecided: {judgement.reason}."
    if judgement.verdict == "different":
        first = judgement.differences[0]
        return f"Different from step {first.step}: the candidate does not train as the reference does."
    worst = format_error(max(compared.distance.error for compared in judgement.compared))
    steps = plural(len(judgement.compared), "step")
    return f"Same: gradients, learning rates and weights agree in {steps}, to {worst}.{_epochs_end(reference)}"


def _row(step: Compared) -> list[str]:
    error, ratio, cosine = step.distance
    samples, verdict = f"{step.samples:,}" if step.samples else "", "agrees" if step.agrees else "differs"
    return [str(step.step), samples, format_error(error), f"{ratio:.4f}", f"{cosine:.4f}", verdict]


def _epochs_end(reference: Run) -> str:
    """Return what the verdict's own line says about an epoch's end."""
    if not reference.settings.seeks_an_epochs_end:
        return ""
    trace = reference.traces[0]
    if trace.saw_an_epochs_end:
        return f" They include an epoch's last window{' and the step after it' * trace.has_all_steps}."
    if not trace.has_all_steps:
        return " They are the whole run."
    why = "the samples don't come batch by batch from a DataLoader with a batch size and a length"
    if reference.failed_with_a_short_epoch:
        why = "the reference failed when its epoch was shortened"
    elif trace.epoch:
        why = "the loop didn't read its DataLoader to the end"
    return f" No epoch's end was compared, because {why}. To compare one, pass enough --steps."


def _notes(judgement: Judgement, runs: Sequence[Run], changes: Sequence[str]) -> list[str]:
    tolerance, traces = judgement.tolerance, [trace for run in runs for trace in run.traces]
    notes = []
    if judgement.verdict == "different" and judgement.reason:
        notes.append(f"Not compared further: {judgement.reason}.")
    if any(run.crash and re.search("(?i)permission ?(denied|error)|readonly database", run.output) for run in runs):
        notes.append(REFUSAL)
    if epoch := runs[0].settings.short_epoch:
        notes.append(
            f"verify shortened the epoch from {epoch.samples:,} samples to {epoch.samples - epoch.left_out:,}, which "
            "leaves the same last window."
        )
        if judgement.verdict != "same":
            notes.append(
                "If the program takes its epoch's length from anything but its loader or data set, "
                f"pass --steps {epoch.steps + 1} to run the real epoch."
            )
    if judgement.compared:
        origin = "as given" if tolerance.is_given else f"for {tolerance.precision}"
        notes.append(f"Tolerance: a relative error of {tolerance.same:g}, {origin}.")
    if changes and not judgement.has_crashed:
        notes.append("To make the runs comparable, verify changed them." + "".join(f" It {each}." for each in changes))
    notes += [f"Not seen: {note}." for note in sorted({note for trace in traces for note in trace.notes})]
    if judgement.verdict == "same" and _split(runs[0]) == _split(runs[1]):
        notes.append("Not seen: another split. Both runs split these steps alike; if yours begins later, add steps.")
    if judgement.verdict == "same":
        notes.append(f"Not seen: a mistake that both runs make alike{_later_steps(runs[0])}.")
    return notes


def _split(run: Run) -> list[list[tuple[int, ...]]]:
    return [[given.shape for given in step.inputs] for step in run.steps]


def _later_steps(reference: Run) -> str:
    trace, epoch = reference.traces[0], reference.traces[0].epoch
    if not trace.has_all_steps:
        return ""
    is_ahead = epoch and epoch.samples % epoch.window and not trace.saw_an_epochs_end
    hint = f", such as step {epoch.steps}, an epoch's short last window" if epoch and is_ahead else ""
    return f", and any step after {len(trace.steps)}{hint}"


def _outputs(runs: Sequence[Run]) -> list[Part]:
    """Return the end of the output of the run that broke down, with a heading. If neither did, return both."""
    broken = [run for run in runs if run.crash or not run.steps]
    shown = [run for run in broken[:1] or runs if run.output.strip()]
    return [quotation(f"The end of the {run.role}'s output:", _last_lines(run.output)) for run in shown]


def _last_lines(output: str) -> str:
    """Return the last lines without colours and progress bars, and without torchrun's own long traceback."""
    plain = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output)
    lines = [line.rstrip("\r").rpartition("\r")[2].rstrip() for line in plain.split("\n")]
    ends = (number for number, line in enumerate(lines) if "elastic/multiprocessing/api.py" in line and number)
    return "\n".join([line[:LONGEST_LINE] for line in lines[: next(ends, len(lines))] if line][-LAST_LINES:])


def _difference_as_part(found: Difference) -> Part:
    is_named = not found.modules or f"`{found.modules[0]}`" in found.message
    modules = "" if is_named or found.what == "lr" else listed(found.modules, MOST_MODULES)
    details = {"modules": modules, "": found.meaning, "lesson": lesson_path(found.lesson)}
    return entry(f"step {found.step}", found.what, found.message, details)
