"""Rules about micro-batches that don't count alike, and about windows that are shorter or longer than the others."""

from collections.abc import Iterator
from statistics import mode
from typing import NamedTuple

from accumlab._text import format_numbers, plural
from accumlab.losses.terms import Reduction, Term
from accumlab.tools.checker.findings import Finding, Fix, NotChecked, Section, finding
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules.windows import EXACTLY, Series, Window, close, windows_by_site

EVEN = 0.002  # items count alike within this share, which allows for a small number added to a denominator
SAME_WEIGHT = 10 * EXACTLY  # a weight is a product of several constants, and each of them is rounded
EXAMPLES = 8  # the message quotes the worst of this many uneven steps, and this many of its counts

SAMPLED_WINDOWS = 100  # the usual length is asked for at every window, so it is taken from the first ones only


class Uneven(NamedTuple):
    window: Window
    counts: list[float]  # what each loss was divided by
    weights: list[float]  # and what it was then given

    @property
    def ratio(self) -> float:
        """How many times as much the heaviest item counts as the lightest."""
        each = [weight / count for weight, count in zip(self.weights, self.counts, strict=True)]
        return max(each) / min(each)


def uneven_weighting(log: Log) -> Iterator[Finding | NotChecked]:
    """Find windows in which some samples or tokens count for more than others."""
    for own in windows_by_site(log).values():
        outcomes = [_judge(window) for window in own if window.rescaling is not None]
        yield from (outcome for outcome in outcomes if isinstance(outcome, NotChecked))
        if found := [outcome for outcome in outcomes if isinstance(outcome, Uneven)]:
            worst = max(found[:EXAMPLES], key=lambda uneven: uneven.ratio)
            yield _finding(worst, f"{len(found)} of {len(own)} steps")


def _judge(window: Window) -> Uneven | NotChecked | None:
    outcomes = [_judge_series(series, window) for series in window.series if len(series) > 1]
    uneven = (outcome for outcome in outcomes if isinstance(outcome, Uneven))
    return next(uneven, None) or next(filter(None, outcomes), None)


def _denominator(term: Term) -> float | None:
    return term.count if term.kind is Reduction.MEAN else term.divisor or 1.0


def _judge_series(series: Series, window: Window) -> Uneven | NotChecked | None:
    if any(term.kind not in (Reduction.MEAN, Reduction.SUM) for term in series):
        return None  # `misscaled_loss` says that these were not checked
    what = f"the weighting of the loss at {window.loss_place}"
    if any(_denominator(term) is None for term in series):
        return NotChecked(what, "what its mean is taken over can't be seen", ("uneven-weighting",))
    series = [term for term in series if _denominator(term)]  # a mean over nothing has no items to weigh
    counts = [_denominator(term) or 1.0 for term in series]
    weights = [term.weight * (term.divisor or 1) / window.ranks for term in series]
    uneven = Uneven(window, counts, weights)
    if not series or uneven.ratio < 1 + EVEN:
        return None
    if close(min(counts), max(counts), EVEN) or not window.is_separate:
        why = "its micro-batches got different weights, for a reason that can't be seen"
        return NotChecked(what, why, ("uneven-weighting",))
    return uneven


def _finding(uneven: Uneven, how_often: str) -> Finding:
    window, weights = uneven.window, uneven.weights
    are_equal = close(min(weights), max(weights), SAME_WEIGHT)
    given = "the same weight" if are_equal else f"weights {format_numbers(weights)}"
    counts = ", ".join(f"{count:.6g}" for count in uneven.counts[:EXAMPLES]) + ", …" * (len(uneven.counts) > EXAMPLES)
    where = f" on {window.ranks} ranks" if window.ranks > 1 else ""
    message = (
        f"step {window.step.number} gave {given} to losses{where} that were averaged over {counts} items, so an item "
        f"in one counts {uneven.ratio:.3g} times as much as an item in another ({how_often})"
    )
    fix = Fix.WEIGHT_BY_COUNT.under(window.calls[0].framework)
    if any(term.has_class_weights for term in window.calls[0].terms):
        fix += ". With class weights, a micro-batch's count is the sum of its targets' weights: weight[target].sum()"
    if window.ranks > 1:
        fix += f". Total the counts over all ranks, and divide that total by {window.ranks}, since DDP averages"
    section = Section.RANKS if window.ranks > 1 else None
    return finding("uneven-weighting", window.loss_place, message, fix, window.step.clock, section)


def uneven_lengths(log: Log) -> Iterator[Finding | NotChecked]:
    """Find windows that are shorter or longer than the others, because the loop miscounts its micro-batches."""
    for own in windows_by_site(log).values():
        usual = _usual_length(own)
        if short := next((window for window in own if _began_part_way(window, own)), None):
            message = (
                f"the first window is short: step {short.step.number} took {plural(len(short.calls), 'micro-batch')}, "
                f"weighted as if it had the usual {usual}"
            )
            fix = (
                "if the loop steps when `i % n == 0`, write `(i + 1) % n == 0`. If this run resumed an earlier one, "
                "let that run stop only at the end of a window"
            )
            yield finding("misscaled-loss", short.calls[0].place, message, fix, short.step.clock, Section.LAST_WINDOW)
        longer = [window for window in own if usual < len(window.calls) < 2 * usual]
        if carried := [window for window in own if _holds_leftovers(window, own)]:
            window = carried[0]
            message = (
                f"step {window.step.number} took {len(window.calls)} micro-batches, where the others take {usual}: the "
                f"last {len(window.calls) - usual} of the epoch before were still in .grad "
                f"({len(carried)} of {len(own)} steps)"
            )
            fix = "at the end of each epoch, either step that short window, weighted by what it holds, or leave it out"
            yield finding("leftover-grad", window.calls[0].place, message, fix, window.step.clock, Section.LAST_WINDOW)
        elif longer and all(len(window.calls) in (usual, len(longer[0].calls)) for window in own[:-1]):
            why = f"it took {len(longer[0].calls)} micro-batches and not {usual}, which may be an epoch's leftovers"
            yield NotChecked(f"the window of step {longer[0].step.number}", why, ("leftover-grad",))


def is_explained_by_its_length(window: Window, own: list[Window]) -> bool:
    """Return whether `uneven_lengths` names this window's mistake, so that no other rule needs to."""
    return _began_part_way(window, own) or _holds_leftovers(window, own)


def _usual_length(own: list[Window]) -> int:
    """Return the commonest length. The first window is left out, because it is the likeliest to be odd."""
    return mode(len(window.calls) for window in own[1:SAMPLED_WINDOWS] or own)


def _began_part_way(window: Window, own: list[Window]) -> bool:
    """Return whether this is a short first window, whose losses were divided by the usual length."""
    if not window.step.is_first or len(window.calls) >= (usual := _usual_length(own)):
        return False
    full = next(other for other in own if len(other.calls) == usual)
    weights, usual_weights = ([term.weight for term in each.calls[0].terms] for each in (window, full))
    is_weighted_alike = weights == usual_weights and window.rescaling == full.rescaling
    return is_weighted_alike and any(close(weight * usual, 1, EXACTLY) for weight in weights)


def _holds_leftovers(window: Window, own: list[Window]) -> bool:
    """Return whether a whole window's micro-batches came after a DataLoader began again, on top of earlier ones."""
    start = next((place for place, call in enumerate(window.calls) if place and call.follows_a_new_epoch), 0)
    return bool(start) and len(window.calls) - start == _usual_length(own) > start
