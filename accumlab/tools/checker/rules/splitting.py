"""Rules about what no weighting repairs: layers and losses that tie samples together, and unsynchronized ranks."""

from collections.abc import Iterator

from accumlab._text import plural
from accumlab.losses.terms import Coupling, Term
from accumlab.tools.checker.findings import Finding, NotChecked, Section, finding
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules.windows import Window, ranks_agree, windows_by_site
from accumlab.trace.log import Backward, Step

_HOW = {
    Coupling.PAIRS: "compares samples with each other in a table",
    Coupling.NONLINEAR: "is a ratio, root or logarithm of sums over the batch",
    Coupling.SPREAD: "takes a variance over the batch",
}

RANKS_SHOWN = 4  # a message has room for this many ranks' norms


def _split_windows(log: Log, over_ranks: bool = False) -> Iterator[list[Window]]:
    """Yield, for each place in the code, its windows that have several micro-batches with their own forward passes."""
    for own in windows_by_site(log).values():
        split = [window for window in own if window.length > 1 or over_ranks and window.ranks > 1]
        if separate := [window for window in split if window.is_separate]:
            yield separate


def batchnorm_split(log: Log) -> Iterator[Finding | NotChecked]:
    for own in _split_windows(log):
        for window in own:
            if samples := _normalised_apart(window):
                message = (
                    f"train-mode BatchNorm normalised each of a window's {window.length} micro-batches by itself, "
                    f"{plural(samples, 'sample')} at a time, so the gradient is not the big batch's"
                )
                fix = (
                    "use GroupNorm, put BatchNorm in eval mode after model.train(), or use "
                    "accumlab.accumulate(..., exact_batchnorm=True)"
                )
                yield finding("batchnorm-split", window.calls[0].place, message, fix, window.step.clock)
                return
        if own[0].calls[0].is_compiled:
            what = f"BatchNorm and coupled losses behind the backward at {own[0].calls[0].place}"
            yield NotChecked(what, "they can't be seen in compiled code", ("batchnorm-split", "coupled-split"))


def _normalised_apart(window: Window) -> int:
    """Return the size of a micro-batch if one BatchNorm layer ran in every one of them, and otherwise 0."""
    for layer, (_, samples) in window.calls[-1].batchnorm.items():
        runs = [call.batchnorm.get(layer, (0, 0))[0] for call in window.calls]
        if all(runs) and sum(runs) >= window.length:
            return samples
    return 0


def _coupled_terms(window: Window) -> list[Term]:
    return [term for call in window.calls for term in call.terms if term.coupling is not Coupling.NONE]


def is_spliced(window: Window) -> bool:
    """Return whether its loss also takes rows that have no graph, as a hand-written gradient cache's does."""
    return any(term.coupling is Coupling.SPLICED for term in _coupled_terms(window))


def moving_buffer(log: Log) -> Iterator[NotChecked]:
    if log.moving_buffer and not all(call.is_exact for call in log.events(Backward)):
        why = "it changes between the micro-batches of a window, where the big batch would change it once"
        yield NotChecked(f"what `{log.moving_buffer}` does to the gradient", why, ("batchnorm-split",))


def coupled_split(log: Log) -> Iterator[Finding | NotChecked]:
    for own in _split_windows(log, over_ranks=True):
        window = next((window for window in own if _coupled_terms(window)), None)
        if window is None:
            continue
        place = window.loss_place
        whole = [term for term in _coupled_terms(window) if term.coupling in _HOW]
        if is_spliced(window):
            why = "it joins rows that have a graph to rows that have none, and their weights can't be seen"
            yield NotChecked(f"the loss at {place}", why, ("coupled-split", "misscaled-loss"))
        elif whole:
            message = (
                f"this loss {_HOW[whole[0].coupling]}, and saw each of a window's {window.length * window.ranks} "
                "micro-batches by itself, so it is another loss than the big batch's"
            )
            fix = "take one loss over the whole window's outputs, as accumlab.accumulate_coupled does"
            if window.ranks > 1:
                fix = "gather all ranks' outputs with torch.distributed.nn.all_gather, and take one loss over them"
                fix += ", with a gradient cache for the micro-batches" * (window.length > 1)
            yield finding("coupled-split", place, message, fix, window.step.clock, Section.CACHE)
        else:
            why = "it may compare samples with each other"
            yield NotChecked(f"whether the loss at {place} splits", why, ("coupled-split",))


def _not_checked(why: str) -> NotChecked:
    return NotChecked("the sum over ranks", why, ("unsynced-grad",))


def unsynced_grad(log: Log) -> Iterator[Finding | NotChecked]:
    """Find ranks that hold copies of one model, and step them with different gradients."""
    if log.world_size == 1:
        return
    if not log.ranks:
        yield _not_checked(f"not all {log.world_size} ranks were watched to the same point")
        return
    steps = [step for step in log.events(Step) if step.fingerprint]
    if by_hand := next((step for step in log.events(Step) if step.optimizer is None), None):
        yield _not_checked(f"the weights are updated by hand at {by_hand.place}, where the ranks can't be compared")
    shared = [step for step in steps if all(step.number in rank for rank in log.ranks)]
    if len(shared) < max(map(len, log.ranks)):
        yield _not_checked("the ranks took different numbers of steps")
    by_rank = {step: [rank[step.number] for rank in log.ranks] for step in shared}
    apart = [step for step in shared if not ranks_agree(by_rank[step], "weights_before", "gradient")]
    if not apart:
        return
    step = apart[0]
    later = (by_rank[other] for other in shared if other.optimizer == step.optimizer and other.clock > step.clock)
    if not ranks_agree(by_rank[step], "weights_before"):
        yield _not_checked(f"the ranks held different weights at step {step.number}: shards, or copies that differ")
    elif ranks_agree(by_rank[step], "weights_after") or any(ranks_agree(each, "weights_before") for each in later):
        yield _not_checked("the ranks' gradients differed, and their weights were brought together in some other way")
    else:
        sizes = ", ".join(f"{rank.fingerprint.gradient:.4g}" for rank in by_rank[step][:RANKS_SHOWN])
        message = (
            f"the ranks began step {step.number}, at {step.place}, with the same weights, but with different "
            f"gradients (whose norms add up to {sizes}), so the copies have drifted apart"
        )
        place = step.calls[-1].place if step.calls else step.place
        yield finding("unsynced-grad", place, message, _how_to_synchronize(step, log), step.clock, Section.UNSYNCED)


def _how_to_synchronize(step: Step, log: Log) -> str:
    synchronizes = step.calls[-1].ddp_synchronizes if step.calls else None
    if synchronizes is None:
        return "the last forward pass didn't go through DDP: wrap the model, and call the wrapper and not its .module"
    if synchronizes:
        return "DDP synchronized what it wraps, so something else is trained too: put every trained module inside it"
    if log.uses_no_sync:
        return "run the window's last forward and backward outside no_sync"
    return (
        "require_backward_grad_sync was False in the window's last forward pass, which is where DDP reads it: set it "
        "before the forward pass"
    )
