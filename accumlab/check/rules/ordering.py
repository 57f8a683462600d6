"""Things that belong once in a window, in order: unscale, clip, step, update, schedule."""

from collections import defaultdict
from collections.abc import Iterator

from accumlab._text import plural
from accumlab.check.findings import Finding, finding
from accumlab.check.ledger import Ledger, Step, Touch
from accumlab.check.places import Place

ORDER = "once a window, after its last backward: unscale_, clip, scaler.step, scaler.update"


def _scale(step: Step) -> float:
    return max((row.scale or 1 for row in step.rows), default=1)


def _inside_window(step: Step, touch: Touch) -> str | None:
    rows = step.rows
    before = sum(row.clock < touch.clock for row in rows)
    return f"after {before} of a window's {len(rows)} backward calls" if before < len(rows) else None


def _clipped_while_scaled(step: Step, clip: Touch) -> bool:
    unscaled = any(touch.clock < clip.clock for touch in step.touched("unscale", "rescale", "edit"))
    return not unscaled and clip.value < 0.05 * _scale(step) and _scale(step) > 1  # else the limit was scaled too


def _scaler_problems(step: Step, scale: float) -> Iterator[tuple[Place, str]]:
    for touch in step.touched("clip"):
        if _clipped_while_scaled(step, touch):
            yield touch.place, f"gradients were clipped to {touch.value:g} while still scaled by {scale:g}"
    for touch in step.touched("unscale", "update"):
        if after := _inside_window(step, touch):
            yield touch.place, f"the scaler's {touch.what} ran {after}"
    if step.touched("rescale", "edit"):  # the user may have unscaled by hand
        return
    if not step.through_scaler and not step.touched("unscale"):
        yield step.place, f"this step used gradients that were still scaled by {scale:g}"
    for row in step.rows:
        by_hand = any(factor.value >= scale / 64 > 1 for term in row.terms for factor in term.factors)
        if not row.scale and not by_hand and any(term.kind == "mean" for term in row.terms):
            yield row.place, f"this loss wasn't scaled, but the rest of its window was, by {scale:g}"


def scaler_misuse(ledger: Ledger) -> Iterator[Finding]:
    for step in ledger.events(Step):
        if _scale(step) != 1 and (problem := next(_scaler_problems(step, _scale(step)), None)):
            yield finding("scaler-misuse", *problem, f"scale every loss; then, {ORDER}", step.clock)


def misplaced_clip(ledger: Ledger) -> Iterator[Finding]:
    fix = "clip once, between the window's last backward and the step"
    steps = list(ledger.events(Step))
    for step in steps:
        for clip in step.touched("clip"):
            if (after := _inside_window(step, clip)) and not _clipped_while_scaled(step, clip):
                message = f"the gradient was clipped to {clip.value:g} {after}"
                yield finding("misplaced-clip", clip.place, message, fix, step.clock)
    calls = defaultdict(list)
    for clip in ledger.events(Touch):
        calls[clip.site].append(clip)
    for clips in calls.values():
        own = [step for step in steps if step.optimizer in clips[-1].optimizers and step.groups]
        if len(own) > 1 and all(clip.idle for clip in clips) and not any(step.touched("clip") for step in own):
            when = "after the step, on gradient already used" if clips[-1].norm else "when there was no gradient"
            message = (
                f"all {len(clips)} clips to {clips[0].value:g} ran {when}; {plural(len(own), 'step')} went unclipped"
            )
            yield finding("misplaced-clip", clips[0].place, message, fix, clips[0].clock)


def scheduler_per_microbatch(ledger: Ledger) -> Iterator[Finding]:
    for scheduler in ledger.schedulers:
        tally = ledger.optimizers[scheduler.optimizer]
        steps = tally.steps + tally.skipped
        if steps > 1 and scheduler.calls > 1.4 * steps and scheduler.mid_window.total() >= steps / 2:
            message = f"{scheduler.name} stepped {scheduler.calls} times for {steps} optimizer steps"
            fix = "step the scheduler only when the optimizer steps, and size it in optimizer steps"
            yield finding("scheduler-per-microbatch", scheduler.mid_window.most_common(1)[0][0], message, fix)
