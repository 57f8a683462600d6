"""Rules about mixed precision, and about what belongs once in a window, in order: unscale, clip, step, schedule."""

from collections.abc import Iterator

from accumlab._rounding import LONG_SUM
from accumlab._text import plural
from accumlab.losses.terms import Reduction
from accumlab.tools.checker.findings import Finding, Fix, NotChecked, Section, finding
from accumlab.tools.checker.log import Log
from accumlab.trace.log import Backward, Clip, Edit, GradChange, Rescale, ScalerUpdate, Step, Unscale
from accumlab.trace.places import Framework, Place

SCALED_LIMIT = 0.05  # a clip's limit above this share of the GradScaler's scale was multiplied by that scale
SCALED_BY_HAND = 64  # a loss's factor within this ratio of the GradScaler's scale is that scale over a window's length
TOO_OFTEN = 1.4  # scheduler calls for each step. Windows of two give 2, and an extra call each epoch gives less
RIGHT_ORDER = "once a window, after its last backward: unscale_, clip, scaler.step, scaler.update"

UNSTEPPED = 16  # backward calls that stand for a window in a run that never stepped


def _framework(log: Log) -> Framework | None:
    return next((call.framework for call in log.events(Backward) if call.framework), None)


def _scale(step: Step) -> float:
    """Return the GradScaler's scale in this step, or 1."""
    return max((call.scale or 1 for call in step.calls), default=1)


def _inside_window(step: Step, change: GradChange) -> str | None:
    """Say how far into the window the gradient was changed. Return None if that was after the last backward call."""
    calls = step.calls
    before = sum(call.clock < change.clock for call in calls)
    return f"after {before} of a window's {len(calls)} backward calls" if before < len(calls) else None


def _clipped_while_scaled(step: Step, clip: Clip) -> bool:
    unscaled = any(change.clock < clip.clock for change in step.changes_of(Unscale, Rescale, Edit))
    return not unscaled and clip.limit < SCALED_LIMIT * _scale(step) and _scale(step) > 1


def _scaler_problems(step: Step, scale: float) -> Iterator[tuple[Place, str]]:
    for clip in step.changes_of(Clip):
        if _clipped_while_scaled(step, clip):
            yield clip.place, f"gradients were clipped to {clip.limit:g} while still scaled by {scale:g}"
    for change in step.changes_of(Unscale, ScalerUpdate):
        if after := _inside_window(step, change):
            yield change.place, f"the scaler's {'unscale' if isinstance(change, Unscale) else 'update'} ran {after}"
    if step.changes_of(Rescale, Edit):  # the user may have unscaled by hand
        return
    if not step.through_scaler and not step.changes_of(Unscale):
        yield step.place, f"this step used gradients that were still scaled by {scale:g}"
    for call in step.calls:
        by_hand = any(factor.value >= scale / SCALED_BY_HAND > 1 for term in call.terms for factor in term.factors)
        if not call.scale and not by_hand and any(term.kind is Reduction.MEAN for term in call.terms):
            yield call.place, f"this loss wasn't scaled, but the rest of its window was, by {scale:g}"


def scaler_misuse(log: Log) -> Iterator[Finding]:
    for step in log.events(Step):
        if _scale(step) != 1 and (problem := next(_scaler_problems(step, _scale(step)), None)):
            yield finding("scaler-misuse", *problem, f"scale every loss; then, {RIGHT_ORDER}", step.clock)


def misplaced_clip(log: Log) -> Iterator[Finding]:
    fix = Fix.CLIP_ONCE.under(_framework(log))
    steps = list(log.events(Step))
    for step in steps:
        for clip in step.changes_of(Clip):
            if (after := _inside_window(step, clip)) and not _clipped_while_scaled(step, clip):
                message = f"the gradient was clipped to {clip.limit:g} {after}"
                yield finding("misplaced-clip", clip.place, message, fix, step.clock)
    for clips in log.by_site(Clip):
        if empty := [clip for clip in clips if not clip.tensors]:
            message = f"{len(empty)} of {plural(len(clips), 'call')} were given no parameters, and so clipped nothing"
            again = "pass a list or a fresh model.parameters(): a generator can be read only once"
            yield finding("misplaced-clip", empty[0].place, message, again, empty[0].clock)
        own = [step for step in steps if step.optimizer in clips[-1].optimizers and step.groups]
        if len(own) > 1 and all(clip.idle for clip in clips) and not any(step.changes_of(Clip) for step in own):
            when = "after the step, on gradient already used" if clips[-1].norm else "when there was no gradient"
            unclipped = plural(len(own), "step")
            message = f"all {len(clips)} clips to {clips[0].limit:g} ran {when}; {unclipped} went unclipped"
            yield finding("misplaced-clip", clips[0].place, message, fix, clips[0].clock)


def scheduler_per_microbatch(log: Log) -> Iterator[Finding]:
    for scheduler in log.schedulers:
        tally = log.optimizers[scheduler.optimizer]
        steps = tally.steps + tally.skipped
        if steps > 1 and scheduler.calls > TOO_OFTEN * steps and scheduler.mid_window.total() >= steps / 2:
            message = f"{scheduler.name} stepped {scheduler.calls} times for {steps} optimizer steps"
            fix = Fix.SCHEDULE_ONCE.under(_framework(log))
            ((place, _),) = scheduler.mid_window.most_common(1)
            yield finding("scheduler-per-microbatch", place, message, fix, lesson=Section.SCHEDULE)


def average_per_microbatch(log: Log) -> Iterator[Finding]:
    if log.moving_average:
        name, average = log.moving_average
        message = (
            f"`{name}`, an average of the weights, was updated between two micro-batches of one window, so it "
            "forgets faster than it would with the big batch"
        )
        fix = Fix.AVERAGE_ONCE.under(_framework(log))
        yield finding("scheduler-per-microbatch", average.place, message, fix, average.clock, Section.AVERAGE)


def nonfinite_grad(log: Log) -> Iterator[Finding | NotChecked]:
    """Find a NaN or an infinity that stays in `.grad` from one window to the next."""
    steps = list(log.events(Step))
    longest = max((len(step.calls) for step in steps), default=UNSTEPPED if log.finished else log.backward_calls)
    spoilt = [call for call in log.events(Backward) if call.nonfinite_streak]
    call = next((call for call in spoilt if call.after_skip or call.nonfinite_streak > longest), None)
    if call:
        most = max(call.nonfinite_streak for call in spoilt)
        message = (
            f"a NaN or an infinity from backward call {call.number - call.nonfinite_streak} stayed in .grad beyond its "
            f"window, and spoilt the next {plural(most, 'call')}"
        )
        fix = "call zero_grad at the end of every window, also when its step is skipped"
        yield finding("nonfinite-grad", call.place, message, fix, call.clock, Section.SKIPPED)
    elif step := next((step for step in steps if not step.is_finite), None):
        yield NotChecked(f"step {step.number} and those after it", "its gradient was not finite", ("nonfinite-grad",))


def stale_autocast(log: Log) -> Iterator[Finding]:
    """Find forward passes that used autocast's copies of the weights from before a step."""
    if calls := [call for call in log.events(Backward) if call.stale_casts]:
        first = calls[0]
        step = [step for step in log.events(Step) if step.clock < first.clock][-1:]
        message = (
            f"after this step, the loss at {first.place} was still computed from old 16-bit copies of "
            f"{plural(first.stale_casts, 'weight')} ({len(calls)} of {log.backward_calls} backward calls): "
            "autocast keeps its copies until its outermost block ends"
        )
        fix = "put only the forward pass and the loss under autocast, so that its block ends before each step"
        yield finding("stale-autocast", (step[0] if step else first).place, message, fix, first.clock, Section.AUTOCAST)


def low_precision_sum(log: Log) -> Iterator[Finding]:
    """Find long windows that are added up in a 16-bit `.grad`."""
    if any(step.stale for step in log.events(Step)):
        return
    # Gradient also piles up in a target network, where no step uses it and nobody reads it.
    sums = [
        (call, *call.half_precision_sum)
        for call in log.events(Backward)
        if call.half_precision_sum and (call.stepped_by or call.read)
    ]
    if long := [(call, dtype, length) for call, dtype, length in sums if length >= LONG_SUM[dtype]]:
        call, dtype, length = max(long, key=lambda found: found[2])
        message = f"{length} micro-batches were added up in a {dtype} .grad, which rounds part of each later one away"
        fix = "keep the weights in float32 under autocast, or add .grad to a float32 copy after each backward"
        yield finding("low-precision-sum", call.place, message, fix, call.clock, Section.HALF_SUM)
