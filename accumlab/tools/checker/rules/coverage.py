"""Say what no other rule could have judged, so that finding nothing doesn't pass for a clean run."""

from collections.abc import Iterator

from accumlab._text import plural
from accumlab.losses.terms import Reduction
from accumlab.tools.checker.findings import NotChecked
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules.windows import close, groups_of, histories, signature_of, weights_moved_in
from accumlab.trace.log import Backward, Edit, Excuse, Rescale, Step, grouped


def what_ran(log: Log) -> Iterator[NotChecked]:
    if log.stop:
        calls = log.stop.backward_calls
        yield NotChecked(f"anything after backward call {calls}" if calls else "anything", log.stop.why)
        return
    if not log.backward_calls and not log.steps:
        yield NotChecked("how gradients add up", "no backward() was seen")
    elif not log.steps:
        yield NotChecked("what reaches a step", "no optimizer step was seen")
    if log.raised:
        yield NotChecked("the rest of the run", "it ended in an error")
    if log.dropped:
        why = f"{log.dropped:,} events there were counted but not kept; a shorter run is kept whole"
        yield NotChecked("the middle of the run", why)


def unreadable_steps(log: Log) -> Iterator[NotChecked]:
    for step in log.events(Step):
        if why := _why_unreadable(step):
            kinds = ("misscaled-loss", "uneven-weighting") if step.calls else ("lost-grad",)
            yield NotChecked(f"the steps at {step.place}", why, kinds)


def _why_unreadable(step: Step) -> str:
    if edits := step.changes_of(Edit):
        return f".grad was written or edited by hand at {edits[0].place}"
    if not step.complete:
        return "their windows have more than a thousand backward calls"
    if not step.calls:
        return "" if step.stale else "no backward call's gradient was in .grad at some of them"
    if len(step.calls) > 1 and step.is_rescaled_unevenly(step.calls[-1]):
        return f".grad was rescaled at {step.changes_of(Rescale)[0].place}, in the middle of a window or more than once"
    return _why_unclear(step)


def _why_unclear(step: Step) -> str:
    if any(call.has_own_backward for call in step.calls):
        return "part of their gradient came from a backward pass written by hand"
    if weights_moved_in(step):
        return "the weights were changed by hand in the middle of their windows"
    if _has_lookalikes(step):
        return "similar losses come from several lines, and may be micro-batches or separate objectives"
    return ""


def _has_lookalikes(step: Step) -> bool:
    """Return whether a step has several windows of similar losses, which may really be one window."""
    by_shape = grouped(groups_of(step), lambda group: signature_of(group[0]))
    for groups in (groups for groups in by_shape.values() if len(groups) > 1):
        first_terms = [term for group in groups for call in group for term in call.terms[:1]]
        weight = sum(term.weight for term in first_terms if term.kind is Reduction.MEAN)
        if weight and not close(weight, 1):
            return True
    return False


def unexplained_calls(log: Log) -> Iterator[NotChecked]:
    """List the backward calls that filled an optimizer's `.grad` and reached no step, which may have been meant."""
    held = {leaf for tally in log.optimizers for leaf in tally.leaves}
    calls = list(log.events(Backward))
    stepped_sites = {call.site for call in calls if call.stepped_by.keys() - {None}}
    named = {call for history in histories(log).values() for gap in history.cleared_inside for call in gap}
    unexplained = []
    for call in (call for call in calls if call not in named):
        is_for_an_input = call.reaches_input and call.site not in stepped_sites
        is_over = call.cleared_at or call.excuse or log.finished  # a run may be stopped in the middle of a window
        if is_over and not call.stepped_by and not is_for_an_input and held.intersection(call.leaves):
            unexplained.append(call)
    for (site, excuse), own in grouped(unexplained, lambda call: (call.site, call.excuse)).items():
        what = f"{plural(len(own), 'backward call')} at {site[0]}"
        if excuse is Excuse.MOVED_WEIGHTS:
            why = "the weights then moved outside any optimizer step that could be seen"
            yield NotChecked(what, why, ("lost-grad",))
        elif excuse is None and log.steps:
            yield NotChecked(what, "no step used their gradient, which may or may not be meant", ("lost-grad",))
