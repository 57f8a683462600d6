"""Rules about gradient that entered a step twice, again, from the wrong loss, or not at all."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator

from accumlab._text import format_numbers, plural
from accumlab.tools.checker.findings import Finding, Fix, NotChecked, Section, finding
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules.windows import REGULAR_SHARE, histories, repeats, stale_steps
from accumlab.trace.log import Backward, Edit, OptimizerTally, Step

FEWEST_CLEARS = 3  # fewer calls than this may have been cleared once, as a test before training
CLEARS_WITHOUT_A_STEP = 10  # an optimizer that has lost its gradient this often is not merely yet to step


def double_counted(log: Log) -> Iterator[Finding]:
    for step in log.events(Step):
        if (found := repeats(step)) and not step.changes_of(Edit):
            first, second, times = found
            where = "every run of this line" if first.place == second.place else f"{first.place} and this line"
            message = (
                f"step {step.number} counted a loss term more than once, because {where} reached it "
                f"(times that each term was counted: {format_numbers(times)})"
            )
            fix = "back-propagate each loss once: not a running total, and not both alone and inside a sum"
            yield finding("double-counted", second.place, message, fix, step.clock)


def stale_grad(log: Log) -> Iterator[Finding]:
    for optimizer, steps in stale_steps(log).items():
        step = steps[0]
        total = sum(other.optimizer == optimizer for other in log.events(Step))
        message = (
            f"{len(steps)} of {total} recorded steps used gradient that an earlier step had already used: "
            f"{step.stale_leaves} of {plural(len(step.leaves), 'tensor')} still held what "
            f"{step.stale[-1].place} had put there"
        )
        place = step.place if optimizer is not None else step.stale[-1].place
        fix = "clear every stepped tensor's .grad once a step"
        if optimizer is not None and step.stale_leaves < len(step.leaves):
            fix += ". The optimizer's zero_grad() does that, and a model's misses the tensors outside that model"
        yield finding("stale-grad", place, message, fix, step.clock)


def _is_foreign(call: Backward, own: Backward, step: Step, steps: dict[int, Step]) -> bool:
    """Return whether `call` served another optimizer, while `own`, from other code, served only this step's."""
    if call.site == own.site or set(own.stepped_by) != {step.optimizer}:
        return False
    for optimizer, clock in call.stepped_by.items():
        other = steps.get(clock)
        if optimizer in (step.optimizer, None) or other is None or other.leaves & step.leaves:
            continue
        # Either that optimizer was done with it before this one's loss began, or it only passes through these
        # parameters on its way to the other's, as a generator's loss does through a critic.
        order = [leaf in other.leaves for leaf in call.leaves if leaf in other.leaves or leaf in step.leaves]
        passes_through = order[:1] == [True] and not other.leaves.intersection(own.leaves)
        if clock < own.clock or passes_through:
            return True
    return False


def foreign_grad(log: Log) -> Iterator[Finding]:
    steps, stale = {step.clock: step for step in log.events(Step)}, stale_steps(log)
    seen: Counter[object] = Counter()
    for step in steps.values():
        if step.optimizer is None or step.optimizer in stale or step.changes_of(Edit):
            continue
        calls = {call.site: call for call in step.calls}.values()
        for call, own in ((call, own) for call in calls for own in calls if _is_foreign(call, own, step, steps)):
            seen[call.site, step.optimizer] += 1
            if seen[call.site, step.optimizer] == 2:  # once may be a warm-up
                shared = len(step.leaves.intersection(call.leaves))
                message = (
                    f"this loss is another optimizer's, but it also reaches {shared} of the "
                    f"{plural(len(step.leaves), 'tensor')} stepped at {step.place}, and is added to their own loss "
                    f"from {own.place}"
                )
                fix = "pass backward(inputs=...) here, with only the parameters that this loss is meant to train"
                if sum(other.site != call.site for other in step.calls) == 1:  # else clearing would lose a micro-batch
                    fix = f"clear those gradients just before their own backward, or {fix}"
                yield finding("foreign-grad", call.place, message, fix, step.clock)
            break


def _lost(call: Backward, message: str) -> Finding:
    assert call.cleared_at
    return finding("lost-grad", call.cleared_at, message, Fix.CLEAR_ONCE.under(call.framework), call.clock)


def _is_wasted(call: Backward) -> bool:
    """Return whether the call's gradient served nothing: no step used it, nobody read it, and it reached no input."""
    return call.unused and not call.read and not call.reaches_input


def cleared_inside_window(log: Log) -> Iterator[Finding]:
    """Find `zero_grad()` between the micro-batches of a window."""
    for history in histories(log).values():
        if cleared := history.cleared_inside:
            lost, kept = sum(map(len, cleared)), sum(map(len, history.windows.values()))
            call = cleared[0][0]
            calls_lost = f"{lost} of {lost + kept} backward calls at {call.place}"
            yield _lost(call, f"{calls_lost} were cleared here before a step used them")


def partly_cleared(log: Log) -> Iterator[Finding]:
    """Find steps in which some parameters had lost micro-batches that the others had kept."""
    if steps := [step for step in log.events(Step) if step.partly_cleared and not step.changes_of(Edit)]:
        step, lost = steps[0], steps[0].partly_cleared
        yield _lost(
            lost[0],
            f"some of the parameters of step {step.number} lost {len(lost)} of the window's "
            f"{len({*step.calls, *lost})} backward calls here, and others kept them all ({plural(len(steps), 'step')})",
        )


def cleared_before_step(log: Log) -> Iterator[Finding]:
    """Find a loss that is cleared before every step, while other losses are stepped."""
    for calls in (calls for calls in log.by_site(Backward) if all(map(_is_wasted, calls))):
        steps = [step for step in log.events(Step) if step.leaves.intersection(calls[0].leaves)]
        clocks = [step.clock for step in steps]
        cleared = {bisect(clocks, call.clock) for call in calls if call.cleared_at}
        others_are_stepped = bool(steps) and all(step.groups and not step.changes_of(Edit) for step in steps)
        if others_are_stepped and len(cleared) >= max(FEWEST_CLEARS, REGULAR_SHARE * len(steps)):
            message = f"all {len(calls)} backward calls at {calls[0].place} were cleared here; no step used one"
            yield _lost(calls[0], message)


def _trained_leaves(log: Log) -> set[int]:
    return {leaf for leaves in {step.leaves for step in log.events(Step) if step.groups} for leaf in leaves}


def _first_steps(log: Log) -> dict[int | None, Step]:
    return {step.optimizer: step for step in reversed(list(log.events(Step)))}


def _only_steps_on_nothing(tally: OptimizerTally) -> bool:
    return 0 < tally.steps == tally.empty


def never_stepped(log: Log) -> Iterator[Finding]:
    """Find an optimizer whose gradient is always gone by the time that it steps, or that never steps."""
    trained, first_steps = _trained_leaves(log), _first_steps(log)
    for index, tally in enumerate(log.optimizers):
        discards = tally.discards.total()
        if not discards or tally.leaves & trained:
            continue
        ((place, _),) = tally.discards.most_common(1)
        if _only_steps_on_nothing(tally) and discards >= tally.steps / 2 and index in first_steps:
            steps = f"all {tally.steps} steps of {tally.name} at {first_steps[index].place}"
            message = f"{steps} found no gradient: it is cleared here first"
            yield finding("lost-grad", place, message, "the order is zero_grad, backward, step")
        elif not tally.steps and not tally.skipped and discards >= CLEARS_WITHOUT_A_STEP and log.finished:
            message = f"{tally.name}'s gradient was cleared here {discards} times, and it never stepped"
            yield finding("lost-grad", place, message, "call step() before the gradient is cleared")


def stale_optimizer(log: Log) -> Iterator[Finding | NotChecked]:
    """Find an optimizer that holds one model's parameters, while backward fills another model's `.grad`."""
    calls = [call for call in log.events(Backward) if not call.excuse]
    reached = {leaf for leaves in {call.leaves for call in calls} for leaf in leaves}
    held = {leaf for tally in log.optimizers for leaf in tally.leaves}
    orphans = reached - held - _trained_leaves(log)
    for index, step in _first_steps(log).items():
        if index is None or not orphans:
            continue
        tally = log.optimizers[index]
        call = next(call for call in calls if orphans.intersection(call.leaves))
        filled = f"the backward at {call.place} fills {plural(len(orphans), 'parameter')} that no optimizer holds"
        if _only_steps_on_nothing(tally) and tally.leaves.isdisjoint(reached) and not call.stepped_by:
            message = f"all {tally.steps} steps of {tally.name} found no gradient, and {filled}"
            fix = "make the optimizer after the model, from this model's parameters"
            yield finding("lost-grad", step.place, message, fix, call.clock)
        elif idle := (tally.trainable - reached):
            why = f"{tally.name} holds {plural(len(idle), 'parameter')} that no backward reached, and {filled}"
            yield NotChecked("whether the optimizer holds the right parameters", why, ("lost-grad",))


def leftover_grad(log: Log) -> Iterator[Finding]:
    """Find a last, short window that was never stepped."""
    fix = "also step after the last micro-batch, and weight that short window by its own length"
    waiting = [call for call in log.waiting if call.unused] if log.finished else []
    for site, history in histories(log).items():
        if history.usual < 2 or history.cleared_inside:
            continue
        tails = [calls for calls in history.cleared.values() if len(calls) < history.usual and not calls[-1].read]
        if at_the_end := [call for call in waiting if call.site == site and not call.cleared_at]:
            tails.append(at_the_end)
        first = next(iter(history.windows.values()))
        # If the left-over calls and the first window make one full window, the loop's counter is offset.
        # `uneven_lengths` reports that.
        if tails := [calls for calls in tails if len(calls) + len(first) != history.usual]:
            call = tails[0][0]
            fate = f"cleared at {call.cleared_at}" if call.cleared_at else "left in .grad at the end"
            message = (
                f"a last window of {plural(len(tails[0]), 'micro-batch')} (the others have {history.usual}) was "
                f"never stepped, but {fate}" + (f"; this happened {len(tails)} times" if len(tails) > 1 else "")
            )
            yield finding("leftover-grad", call.place, message, fix, call.clock, Section.LAST_WINDOW)
            return
    unread = list(filter(_is_wasted, waiting))
    if not log.steps and len(unread) > 1:
        message = f"{len(unread)} backward calls were left in .grad, and the optimizer never stepped"
        yield finding("leftover-grad", unread[0].place, message, fix, unread[0].clock, Section.LAST_WINDOW)
