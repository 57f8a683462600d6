"""Rules about windows whose losses don't add up to the big batch's.

A loss may be multiplied by any constant that its author likes. So a series of losses is scaled right if *some* of its
factors in a row make the weights add up to 1. The others are a choice, unless one divides by the window's length again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import combinations
from statistics import mode

from accumlab._text import format_numbers, plural
from accumlab.losses.terms import Factor, Reduction, Term
from accumlab.tools.checker.findings import Finding, Fix, NotChecked, Section, finding
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules.splitting import is_spliced
from accumlab.tools.checker.rules.weighting import is_explained_by_its_length
from accumlab.tools.checker.rules.windows import EXACTLY, WEIGHT_TOLERANCE, Series, Window, close, windows_by_site

Chain = tuple[Factor, ...]  # the constants that one loss was multiplied by, from the outermost in


class WeightSum(Enum):
    """How the weights of a series add up, from the best to the worst fit."""

    RIGHT = auto()
    TWICE = auto()  # right, and then divided by the window's length as well
    RANKS = auto()  # right, but for the number of ranks
    WRONG = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class SeriesScaling:
    """How one series of losses was scaled in one window."""

    window: Window
    series: Series
    scale: WeightSum
    weights: list[float]  # each micro-batch's share of the big batch's loss
    is_one_of_several: bool = False  # the loss's other terms are scaled right

    @property
    def total(self) -> float:
        return sum(self.weights)


def misscaled_loss(log: Log) -> Iterator[Finding | NotChecked]:
    """Find windows whose weights don't add up to 1."""
    reported: set[int] = set()
    for every in windows_by_site(log).values():
        own = [window for window in every if window.rescaling is not None and not is_spliced(window)]
        if not any(window.is_split for window in own):
            continue
        usual = mode(window.length for window in own)
        own = [window for window in own if not is_explained_by_its_length(window, every)]
        # It must hold in every window: two terms in a window of half the length add up to 1 by accident.
        if all(map(_all_terms_add_up, own)):
            continue
        outcomes = [_judge(window) for window in own]
        faults = [outcome for outcome in outcomes if isinstance(outcome, SeriesScaling)]
        yield from (outcome for outcome in outcomes if isinstance(outcome, NotChecked))
        evidence = _evidence(faults, own, usual)
        if evidence and evidence[0].window.step.clock not in reported:
            reported.update(fault.window.step.clock for fault in evidence)
            fault = next((fault for fault in evidence if fault.window.length == usual), evidence[0])
            yield _finding(fault, f"{len(evidence)} of {len(every)} steps", usual)
        elif faults and not evidence:
            yield _not_checked(faults[0].window, f"its weights add up to {faults[0].total:.3g} in a few steps")


def nothing_accumulated(log: Log) -> Iterator[Finding | NotChecked]:
    """Find steps of one backward call each, whose loss is divided or whose other forward passes go unused."""
    for own in windows_by_site(log).values():
        if any(window.length > 1 or len(window.step.calls) > 1 or window.rescaling != () for window in own):
            continue
        call, divisor = own[0].calls[0], _divisor_of_the_whole_loss(own[0])
        # The first call follows the model's set-up, whose nodes would count too.
        passes = min((window.calls[0].forward_passes for window in own[1:]), default=1)
        seen = f"each of {plural(len(own), 'step')} took one backward call"
        is_division = any(factor.is_division for term in call.terms for factor in term.factors)
        if divisor > 1 and passes == divisor and is_division:
            message = f"{seen}, of a loss divided by {divisor}, although {passes} forward passes had built a graph"
            fix = "call backward for every micro-batch, outside the `if` that steps"
            yield finding("misscaled-loss", call.loss_place, message, fix, own[0].step.clock)
        elif divisor > 1:
            yield _not_checked(own[0], f"{seen}, of a loss divided by {divisor}, so nothing was accumulated")
        elif passes > 1:
            others = "The others may be micro-batches that were left out, or may belong under torch.no_grad()"
            yield _not_checked(own[0], f"{seen}, although {passes} forward passes built a graph. {others}")
        twins = [term for term in call.terms if term.has_twin and term.kind is Reduction.MEAN]
        if twins and not close(sum(term.weight for term in twins), 1):
            why = "it adds up two similar losses, which may be two micro-batches or two kinds of batch"
            yield _not_checked(own[0], why)


def _divisor_of_the_whole_loss(window: Window) -> int:
    """Return the whole number that a loss was last divided by, other than to average its own terms or ranks. Or 1."""
    terms = window.calls[0].terms
    last = {next((factor.value for factor in term.factors if factor.value != 1), 1.0) for term in terms}
    if len(last) != 1 or 0 in last or close(sum(term.weight for term in terms), 1):
        return 1
    divisor = 1 / last.pop()
    is_whole = close(divisor, round(divisor), EXACTLY) and round(divisor) not in (len(terms), window.ranks)
    return round(divisor) if _are_means(terms) and is_whole else 1


def _not_checked(window: Window, why: str) -> NotChecked:
    return NotChecked(f"the scaling of the loss at {window.loss_place}", why, ("misscaled-loss",))


def _judge(window: Window) -> SeriesScaling | NotChecked | None:
    """Return the series that is scaled wrongly, or why that can't be told, or None if all are scaled right."""
    if not all(call.terms for call in window.calls):
        return _not_checked(window, "backward began from a gradient, or from a loss that couldn't be read")
    scalings = [_scaling_of(series, window) for series in window.series]
    not_right = [scaling for scaling in scalings if scaling.scale is not WeightSum.RIGHT]
    if not not_right:
        return None
    if window.length == 1 and window.ranks > 1:  # nothing is accumulated on a rank, so any other constant is a choice
        return next((scaling for scaling in scalings if scaling.scale is WeightSum.RANKS), None)
    if obstacle := _why_not_judged(window):
        return _not_checked(window, obstacle)
    worst = _worst(not_right, some_are_right=len(not_right) < len(scalings))
    return worst or _not_checked(window, _why_unclear(not_right[0].series[0]))


def _all_terms_add_up(window: Window) -> bool:
    """Return whether all the terms together have a weight of 1, as when a loss is the mean of a term a time step."""
    total = sum(term.weight for term in window.terms) * _product(window.rescaling) / window.ranks
    return _are_means(window.terms) and all(call.terms for call in window.calls) and close(total, 1)


def _why_not_judged(window: Window) -> str:
    """Return why the window's weights say nothing about its step, or an empty string."""
    if window.step.optimizer is None:
        return "its window was stepped by hand, and that update may do the dividing"
    if window.calls[0].reaches_input and not all(call.reaches_input for call in window.step.calls):
        return (
            "it fills an input's .grad, as an adversarial attack does, and the model's too. If it is not meant to "
            "train the model, pass backward(inputs=...); if it is, it lacks a division by its number of calls"
        )
    if not window.is_separate:
        return "its backward calls share a forward pass"
    if not window.is_whole and any(term.factors for term in window.terms):
        return "that depends on the other ranks' weights"
    return ""


def _worst(not_right: list[SeriesScaling], some_are_right: bool) -> SeriesScaling | None:
    """Return the heaviest series that is surely scaled wrongly, if there is one."""
    window = not_right[0].window
    # A term that only one micro-batch has, such as a penalty added once, needs no dividing.
    repeated = [scaling for scaling in not_right if len(scaling.series) >= min(2, window.length)]
    unknown = [scaling for scaling in repeated if scaling.scale is WeightSum.UNKNOWN]
    faulty = [scaling for scaling in repeated if scaling not in unknown and not _shares_a_divisor(scaling, unknown)]
    if not faulty:
        return None
    worst = max(faulty, key=lambda scaling: scaling.total)
    if worst.scale is WeightSum.WRONG and (window.rescaling or _may_be_folded(window) and not some_are_right):
        return None
    return replace(worst, is_one_of_several=some_are_right)


def _shares_a_divisor(scaling: SeriesScaling, unknown: list[SeriesScaling]) -> bool:
    """Return whether this term's counts equal the unexplained divisors of another term.

    The match may then be a coincidence: 4 * n is the size of n boxes, and also n times a window of 4.
    """
    counts = [term.count for term in scaling.series]
    return any(counts == [term.divisor and round(term.divisor, 3) for term in other.series] for other in unknown)


def _may_be_folded(window: Window) -> bool:
    """Return whether the division by the window's length may be hidden in the coefficients of several terms."""
    has_division = any(factor.is_division for term in window.terms for factor in term.factors)
    weights = [term.weight for term in window.terms]
    are_small = max(weights) < 1 and sum(weights) / window.ranks < (1 - WEIGHT_TOLERANCE) * window.length
    return len(window.series) > 1 and not has_division and are_small


def _why_unclear(term: Term) -> str:
    if term.kind is Reduction.OTHER:
        return f"no mean or sum can be seen in a loss that ends in {term.op}"
    if term.kind is Reduction.SUM:
        return "it is a sum, and what it is divided by is not the window's total of any count that can be seen"
    return "its weights don't add up to 1 over the window, because of a missing division or of a coefficient"


def _evidence(faults: list[SeriesScaling], own: list[Window], usual: int) -> list[SeriesScaling]:
    """Return the faults that are evidence: all of them, if at least half of the split windows have one.

    Otherwise a fault counts only in a window of an unusual length that was weighted like the usual ones.
    """
    if len(faults) >= max(1, sum(window.is_split for window in own) / 2):
        return faults
    typical = {term.weight for window in own if window.length == usual for term in window.terms}
    return [fault for fault in faults if fault.window.length != usual and fault.series[0].weight in typical]


def _finding(fault: SeriesScaling, how_often: str, usual: int) -> Finding:
    window, constant = fault.window, _coefficient(fault)
    weights = [weight / constant for weight in fault.weights]
    apart = "" if close(constant, 1) else f" (apart from a factor of {constant:.3g} in the loss)"
    noun = "mean loss" if fault.series[0].kind is Reduction.MEAN else "summed loss"
    what = plural(len(weights), noun) + (f" on {window.ranks} ranks" if window.ranks > 1 else "")
    message = (
        f"step {window.step.number} took {what} with weights {format_numbers(weights)}{apart}, "
        f"which add up to {sum(weights):.3g}, not 1 ({how_often})"
    )
    if fault.is_one_of_several:
        message = (
            f"step {window.step.number} averaged the loss's other terms over the window, but gave its "
            f"{fault.series[0].op} term a weight of {format_numbers(weights[:1])} in each of {len(weights)} "
            f"micro-batches, {sum(weights):.3g} in all ({how_often})"
        )
    fix, section = _fix(fault, usual)
    return finding("misscaled-loss", window.loss_place, message, fix, window.step.clock, section)


def _coefficient(fault: SeriesScaling) -> float:
    """Return the part of the weights that is the same multiplication in every micro-batch, and so the loss's own."""
    if fault.is_one_of_several:
        return 1.0
    if fault.scale is WeightSum.TWICE:
        return fault.total * fault.window.length
    products = {math.prod(f.value for f in term.factors if not f.is_division) for term in fault.series}
    return products.pop() if len(products) == 1 and fault.scale is WeightSum.WRONG else 1.0


def _fix(fault: SeriesScaling, usual: int) -> tuple[str, Section | None]:
    window, first, scale = fault.window, fault.series[0], fault.scale
    framework, length = window.calls[0].framework, window.length
    if scale is WeightSum.RANKS and length == usual:  # a short window may be off by that factor by chance
        way = "multiply" if fault.total < 1 else "divide"
        advice = f"DDP averages over the ranks by itself: as the weights stand, {way} each loss by {window.ranks}"
        return advice, Section.RANKS
    if fault.is_one_of_several and scale is WeightSum.WRONG:
        advice = f"divide that term by the window's length, {length}, too, unless its constant has that in it"
        return advice, Section.TERMS
    is_uneven = any(not close(term.weight, first.weight) for term in fault.series)
    section = Section.SUM if first.kind is Reduction.SUM else None
    if scale is WeightSum.TWICE:
        fix = Fix.UNDO_DIVISION if first.kind is Reduction.SUM or is_uneven else Fix.DIVIDE_ONCE
        return fix.under(framework, length=length), section
    if length != usual:
        return Fix.SHORT_WINDOW.under(framework, length=length, factor=f"{usual}/{length}"), Section.LAST_WINDOW
    if is_uneven:
        advice = "the weights follow the counts, but not their total: divide each count by its own window's total"
        return advice, section
    return _fix_for_equal_weights(fault), section


def _fix_for_equal_weights(fault: SeriesScaling) -> str:
    framework, length = fault.window.calls[0].framework, fault.window.length
    factors = [factor for factor in fault.series[0].factors if factor.value != 1]
    if divisions := [factor for factor in factors if factor.is_division]:
        is_frameworks = factors[0].is_division and framework is not None  # a framework divides last
        fix = Fix.STEP_AS_SET if is_frameworks else Fix.DIVISOR_OR_STEP
        return fix.under(framework, length=length, divisor=f"{1 / divisions[0].value:.6g}")
    divide, coefficient = Fix.DIVIDE.under(framework, length=length), _coefficient(fault)
    if coefficient >= 1:
        return divide
    return f"{divide}. If the factor {coefficient:.4g} was meant to do that, and is not the loss's own, take it out"


def _scaling_of(series: Series, window: Window) -> SeriesScaling:
    """Judge one series. If the size of a sum can be read in several ways, the reading that fits best counts."""
    chains = [(*(window.rescaling or ()), *term.factors) for term in series]
    if all(term.kind is Reduction.SUM for term in series) and not any(chains) and window.ranks == 1:
        return SeriesScaling(window, series, WeightSum.RIGHT, [])  # plain sums add up to the big batch's sum
    found = []
    for counts in _readings(series):
        shares = [count / window.ranks for count in counts]
        weights = [term.weight * _product(window.rescaling) * share for term, share in zip(series, shares, strict=True)]
        found.append(SeriesScaling(window, series, _scale(series, chains, shares, weights, window), weights))
    unknown = SeriesScaling(window, series, WeightSum.UNKNOWN, [])
    return min(found, key=lambda scaling: scaling.scale.value, default=unknown)


def _readings(series: Series) -> Iterator[Sequence[float]]:
    """Yield what each term's weight may be multiplied by to give its share: 1 for a mean, and a size for a sum."""
    if all(term.kind in (Reduction.MEAN, Reduction.PENALTY) for term in series):
        yield [1.0] * len(series)
    elif all(term.kind is Reduction.SUM for term in series):
        yield from zip(*(term.sizes for term in series), strict=False)
    elif {term.kind for term in series} == {Reduction.MEAN, Reduction.SUM}:
        # One sum may happen to be divided by its own size, and so be taken for a mean.
        for place in range(min(len(term.sizes) for term in series if term.sizes)):
            yield [term.sizes[place] if term.sizes else 1.0 for term in series]


def _scale(series: Series, chains: list[Chain], shares: list[float], weights: list[float], window: Window) -> WeightSum:
    def length_for(total: float) -> float | None:
        """Return the window length for which this total is right. A term that some micro-batches lack has less."""
        own = len(series) / window.ranks
        return next((n for n in (own, *window.lengths) if n >= own and close(total * n / own, 1)), None)

    if length_for(sum(weights)):
        return WeightSum.RIGHT
    is_divided = any(factor.is_division for factor in chains[0])
    if window.ranks > 1 and is_divided and any(length_for(sum(weights) * window.ranks**way) for way in (1, -1)):
        return WeightSum.RANKS
    if len(set(map(len, chains))) > 1:
        return WeightSum.UNKNOWN
    for start, stop in combinations(range(len(chains[0]) + 1), 2):
        total = sum(_product(chain[start:stop]) * share for chain, share in zip(chains, shares, strict=True))
        if length := length_for(total):
            return _judge_remaining_factors(chains[0][start:stop], chains[0][:start] + chains[0][stop:], length, window)
    return WeightSum.WRONG if _are_means(series) and _is_regular(series) else WeightSum.UNKNOWN


def _are_means(terms: Sequence[Term]) -> bool:
    return all(term.kind is Reduction.MEAN for term in terms)


def _product(chain: Chain | None) -> float:
    return math.prod(factor.value for factor in chain or ())


def _judge_remaining_factors(balancing: Chain, rest: Chain, length: float, window: Window) -> WeightSum:
    """Judge the factors that are left over, once those in `balancing` have made the weights add up to 1."""
    divides_again = length > 1 and any(factor.is_division and close(factor.value * length, 1) for factor in rest)
    # With two micro-batches, `(a + b) / 2 * 0.5` is a likelier reading.
    if divides_again and (length > 2 or any(factor.is_division for factor in balancing)):
        return WeightSum.TWICE
    if len(window.series) > 1:
        return WeightSum.RIGHT
    # A loss's only term has no others to be weighed against.
    may_undo_it = length > 1 and close(_product(rest), length)
    return WeightSum.UNKNOWN if may_undo_it or any(f.is_division and f.value != 1 for f in rest) else WeightSum.RIGHT


def _is_regular(series: Series) -> bool:
    """Return whether the weights are equal, or in proportion to the counts."""
    first = series[0]
    if all(close(term.weight, first.weight) for term in series):
        return True
    return all(term.count and close(term.weight / term.count, first.weight / (first.count or 1)) for term in series)
