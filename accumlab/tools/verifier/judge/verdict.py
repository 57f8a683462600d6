"""Judge two runs: first their steps, then their lengths, and then what would make them differ later."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from accumlab._text import format_error, joined, plural, told_apart
from accumlab.tools.report import LESSON_03, LESSON_07, LESSON_08
from accumlab.tools.verifier.distance import Tolerance, distance_of, norm, pair_up
from accumlab.tools.verifier.judge.gradients import ROUNDINGS_APART
from accumlab.tools.verifier.judge.outcome import Difference, Judgement
from accumlab.tools.verifier.judge.steps import StepByStep
from accumlab.tools.verifier.runs import FutureRates, Run

UNEVEN = 10  # rounding grows this much on its way back through the layers. A mistake spoils them all about alike
# These mistakes exist only in half precision, so the checker reports what float32 has taken out of the runs.
HALF_PRECISION_KINDS = {
    "low-precision-sum": "adds up a long window in half precision, which rounds its later parts away",
    "stale-autocast": "keeps an autocast block open across a step, and so computes with old weights",
}
STRETCH = 1.05  # a total of steps that is rounded another way stretches a schedule by less
RATE_ROUNDING = 1e-9  # of a learning rate that is computed from the one before it
MOST_CHECKED = 1000  # of the steps at which the rates differ. They are spread evenly, and stand for all


def judge(
    reference: Run, candidate: Run, tolerance: Tolerance, ignore: frozenset[str], run_probe: Callable[[], Run]
) -> Judgement:
    """Judge two runs. `ignore` has the kinds of the checker's findings that the user has waived.

    Some trained transformers magnify rounding a millionfold. If a difference looks like that, `run_probe` runs the
    reference again with its activations changed in their last bit, to see how far rounding alone moves its gradient.
    """
    judgement = _judge(reference, candidate, tolerance, ignore, {})
    if not _step_like_rounding(judgement) or not (probe := run_probe()).traces:
        return judgement
    steps = zip(reference.traces[0].steps, probe.traces[0].steps, strict=False)
    pairings = [pair_up(theirs, ours, candidate).pairs for theirs, ours in steps]
    rounding: dict[str, float] = {}
    for pair in (pair for pairs in pairings for pair in pairs):
        gap = norm(pair.candidate.gradient - pair.reference.gradient)
        rounding[pair.name] = max(gap, rounding.get(pair.name, 0.0))
    judgement = _judge(reference, candidate, tolerance, ignore, rounding)
    if not 0 < (number := _step_like_rounding(judgement)) <= len(pairings):
        return judgement
    own, error = distance_of(pairings[number - 1]).error, judgement.differences[0].error or 0.0
    if own > tolerance.same and ROUNDINGS_APART * own > error > tolerance.same:
        judgement.differences.clear()
        judgement.reason = (
            f"the gradient's error at step {number} is {format_error(error)}, but this model magnifies rounding: the "
            f"reference's own gradient moves by {format_error(own)} when its activations change in their last bit. "
            "Run both in float64"
        )
    return judgement


def _step_like_rounding(judgement: Judgement) -> int:
    """Return the step of a lone difference in which some modules are far off and others hardly, or else 0."""
    if judgement.verdict != "different" or judgement.tolerance.precision != "float32":
        return 0
    first, *others = judgement.differences
    step = next((step for step in judgement.compared if step.step == first.step and not step.agrees), None)
    if others or first.what != "gradient" or step is None or step.distance.is_rescaling(judgement.tolerance):
        return 0
    is_uneven = UNEVEN * min(step.errors.values(), default=0) < step.distance.error
    return first.step if is_uneven or step.distance.error <= judgement.tolerance.same else 0


def _judge(
    reference: Run, candidate: Run, tolerance: Tolerance, ignore: frozenset[str], rounding: Mapping[str, float]
) -> Judgement:
    judgement = Judgement(tolerance)
    if all(run.traces for run in (reference, candidate)):
        StepByStep(reference, candidate, judgement, rounding).compare()
    if failure := why_it_failed(reference) or why_it_failed(candidate) or _why_epochs_differ(reference, candidate):
        judgement.reason, judgement.has_crashed = failure, True
        return judgement
    if not judgement.differences and not judgement.is_cut_short:
        _compare_lengths(reference, candidate, judgement)
    if not judgement.differences and not judgement.is_cut_short:
        _compare_later_steps(reference, candidate, judgement, ignore)
    return judgement


def why_it_failed(run: Run) -> str:
    """Return why nothing can be said of this run, or nothing if something can."""
    if failure := next((trace.failure for trace in run.traces if trace.failure), ""):
        return f"verify can't follow the {run.role}: {failure}"
    if run.crash:
        return f"the {run.role} {run.crash}"
    if not run.steps:
        return f"the {run.role} {_why_no_step(run)}"
    if len(run.traces) != run.traces[0].world:
        return f"only {len(run.traces)} of the {run.role}'s {run.traces[0].world} ranks trained"
    return ""


def _why_no_step(run: Run) -> str:
    if any(trace.ended_on_nan for trace in run.traces):
        return "took no optimizer step, as its gradient was NaN or infinite"
    if backwards := max((trace.backwards for trace in run.traces), default=0):
        return f"took no optimizer step in {plural(backwards, 'backward call')}; only a torch.optim.Optimizer's counts"
    return "took no optimizer step, and was not seen to call backward"


def _why_epochs_differ(reference: Run, candidate: Run) -> str:
    if not reference.settings.short_epoch or all(trace.is_shortened for trace in candidate.traces):
        return ""
    return (
        f"the reference's epoch has {reference.settings.short_epoch.samples:,} samples, and the candidate has no "
        "DataLoader of that length to shorten in the same way; pass --steps 3 to compare only the first steps"
    )


def _compare_lengths(reference: Run, candidate: Run, judgement: Judgement) -> None:
    """Compare how many steps the runs took, once all those that both took agree."""
    for run in (reference, candidate):
        counts = sorted({len(trace.steps) for trace in run.traces})
        if len(counts) > 1:
            message = f"one of the {run.role}'s ranks took {plural(counts[0], 'step')}, and another {counts[-1]}"
            judgement.differences.append(Difference("ranks", counts[0] + 1, message, "", LESSON_08))
            return
    theirs, ours = reference.traces[0], candidate.traces[0]
    if theirs.ended_on_nan and ours.ended_on_nan:
        judgement.reason = f"after step {len(ours.steps)}, the gradient was NaN or infinite until both runs ended"
    elif len(theirs.steps) != len(ours.steps) and not (theirs.has_all_steps and ours.has_all_steps):
        expected, got = (f"{'at least ' * trace.has_all_steps}{len(trace.steps)}" for trace in (theirs, ours))
        message = f"the number of steps is {got} in the candidate, against {expected} in the reference"
        meaning = ""
        if theirs.ended_on_nan or ours.ended_on_nan:
            meaning = "One run's gradient became NaN or infinite, and it skipped its steps."
        elif waiting := ours.backwards - sum(step.backwards for step in ours.steps):
            meaning = f"The candidate ended with {plural(waiting, 'backward call')} that no step had used."
        step = min(len(theirs.steps), len(ours.steps)) + 1
        judgement.differences.append(Difference("steps", step, message, meaning, LESSON_03))
    elif not judgement.compared:
        judgement.reason = "every gradient was zero in both runs, or only rounding, so there was nothing to compare"


def _compare_later_steps(reference: Run, candidate: Run, judgement: Judgement, ignore: frozenset[str]) -> None:
    """Look for what would make the real runs differ, although the compared steps agree."""
    theirs, ours = reference.traces[0], candidate.traces[0]
    kinds = sorted(candidate.kinds - reference.kinds - ignore)
    judgement.add(*map(_compare_future_rates, theirs.future_rates, ours.future_rates))
    for kind in filter(HALF_PRECISION_KINDS.__contains__, kinds):
        message = f"the candidate {HALF_PRECISION_KINDS[kind]}, and the reference doesn't"
        judgement.differences.append(Difference("gradient", 1 + (kind == "stale-autocast"), message, "", LESSON_07))
    if judgement.differences or judgement.reason:
        return
    if kinds:
        judgement.reason = (
            f"these steps agree, but the checker finds {joined(kinds)} in the candidate and not in the reference. "
            f"Fix that, or waive it with --ignore {','.join(kinds)}"
        )
    else:
        unknown = _why_schedules_are_unknown(theirs.future_rates, ours.future_rates)
        judgement.reason = unknown or _why_precision_matters(theirs.half, ours.half, judgement.tolerance)


def _why_precision_matters(theirs: set[str], ours: set[str], tolerance: Tolerance) -> str:
    if tolerance.is_given:
        return ""
    if tolerance.is_half:
        return (
            f"these steps agree as far as {tolerance.precision} can show, which is not far enough, and verify could "
            f"not make the program run in float32. Set the program's dtype or precision to float32, or pass "
            f"--tolerance {tolerance.same:g} to accept this"
        )
    if theirs != ours:
        reference, candidate = (joined(sorted(half)) or "float32" for half in (theirs, ours))
        return (
            f"these steps agree in float32, but the candidate asks for {candidate}, and the reference for {reference}. "
            "Give both the same precision, or pass a --tolerance to accept this"
        )
    return ""


def _why_schedules_are_unknown(reference: Sequence[FutureRates], candidate: Sequence[FutureRates]) -> str:
    """Return a doubt if one run has a scheduler, and the other has none or sets its learning rate by hand."""
    for theirs, ours in zip(reference, candidate, strict=False):
        for role, one, other in (("reference", theirs, ours), ("candidate", ours, theirs)):
            will_change = any(rates != one.rates[0] for rates in one.rates) or (one.is_stepped and not one.rates)
            if will_change and (not other.is_stepped or (one.rates and not other.rates)):
                return (
                    f"the learning rates agree so far, but only the {role} steps a scheduler"
                    f"{' at every step' * other.is_stepped}, which may change the learning rate later. Give both "
                    "the same scheduler, or enough --steps to reach that change"
                )
    return ""


def _compare_future_rates(reference: FutureRates, candidate: FutureRates) -> Difference | None:
    """Compare the learning rates that one optimizer's schedulers would go on to set."""
    steps = min(len(reference.rates), len(candidate.rates))
    theirs, ours = np.array(reference.rates[:steps]), np.array(candidate.rates[:steps])
    if not steps or reference.first_step != candidate.first_step or theirs.shape != ours.shape:
        return None
    apart = np.argwhere(~np.isclose(ours, theirs, rtol=RATE_ROUNDING, atol=0))
    checked = apart[:: 1 + len(apart) // MOST_CHECKED, 0].tolist()
    if all(_is_met_nearby(theirs, ours[ahead], ahead, reference.first_step) for ahead in checked):
        return None
    ahead, group = apart[0].tolist()
    got, expected = told_apart(ours[ahead, group], theirs[ahead, group])
    message = f"the learning rate will be {got}, against {expected} in the reference, if the schedulers go on as now"
    meaning = ""
    if candidate.calls != reference.calls:
        meaning = f"The scheduler is called {plural(candidate.calls, 'time')} a step, against {reference.calls}."
    return Difference("lr", candidate.first_step + ahead, message, meaning, LESSON_07)


def _is_met_nearby(schedule: np.ndarray, rates: np.ndarray, ahead: int, first_step: int) -> bool:
    """Return whether the schedule passes these rates within a few per cent of the same step."""
    reach = 1 + math.ceil((STRETCH - 1) * (ahead + first_step))
    if not reach <= ahead < len(schedule) - reach:
        return True
    near = schedule[ahead - reach : ahead + reach + 1]
    margin = np.abs(np.diff(near, axis=0)).max(0) + RATE_ROUNDING * np.abs(rates)  # a peak may fall between two steps
    return bool(((near.min(0) - margin <= rates) & (rates <= near.max(0) + margin)).all())
