"""Windows whose micro-batches don't add up to the big batch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mode

from accumlab._text import format_numbers, plural
from accumlab.check.findings import Finding, finding
from accumlab.check.ledger import Backward, Factor, Ledger, Step, Term
from accumlab.check.places import Site
from accumlab.check.rules.counting import repeats
from accumlab.check.rules.discards import histories


@dataclass
class Window:
    """The micro-batches that one piece of code gave to one step."""

    step: Step
    rows: list[Backward]
    series: list[list[Term]]  # each has the same term from every micro-batch
    lengths: set[int]  # the numbers that the author might rightly have divided by

    @property
    def length(self) -> int:
        return max(map(len, self.series), default=len(self.rows))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=0.01)


def windows(ledger: Ledger) -> dict[Site, list[Window]]:
    found = defaultdict(list)
    spoilt = {site for site, history in histories(ledger).items() if history.cleared_inside}
    for step in ledger.events(Step):
        if not step.complete or repeats(step):
            continue
        rows, by_site = step.rows, defaultdict(list)
        for row in rows:
            by_site[row.site].append(row)
        # Micro-batches written out line by line. Two could be a real and a fake batch.
        shapes = {(row.leaves, tuple(term.op for term in row.terms)) for row in rows}
        if len(by_site) == len(rows) > 2 and len(shapes) == 1:
            by_site = defaultdict(list, {rows[0].site: rows})
        lengths = {len(rows), *map(len, by_site.values())}
        for site, own in by_site.items():
            spans = sorted(row.nodes for row in own)
            separate = all(earlier[1] < later[0] for earlier, later in zip(spans, spans[1:], strict=False))
            if separate and site not in spoilt:
                found[site].append(Window(step, own, _series(own), lengths))
    return found


def _series(rows: list[Backward]) -> list[list[Term]]:
    series = defaultdict(list)
    for row in rows:
        position: Counter[str] = Counter()
        for term in row.terms:
            position[term.op] += term.series is None
            if term.weight:
                series[frozenset(row.leaves), term.op, position[term.op]].append(term)
    return list(series.values())


def _verdict(terms: list[Term], rescale: Factor | None, lengths: set[int]) -> str:
    """Whether one of the constants on a term makes its weights add up to 1. The rest are then the author's choice."""
    chains = [(*([rescale] if rescale else []), *term.factors) for term in terms]
    weights = [term.weight * (rescale.value if rescale else 1) for term in terms]
    lengths = lengths | {len(terms)}
    if any(_close(sum(weights) * length / len(terms), 1) for length in lengths):
        return "right"
    if len(set(map(len, chains))) > 1:
        return "unknown"
    for start in range(len(chains[0])):
        for stop in range(start + 1, len(chains[0]) + 1):
            mean = sum(math.prod(factor.value for factor in chain[start:stop]) for chain in chains) / len(terms)
            if length := next((length for length in lengths if _close(mean * length, 1)), None):
                rest = chains[0][:start] + chains[0][stop:]
                again = length > 1 and any(f.is_division and _close(f.value * length, 1) for f in rest)
                return (
                    "twice" if again and (length > 2 or any(f.is_division for f in chains[0][start:stop])) else "right"
                )
    if all(_close(weight, weights[0]) for weight in weights):
        return "wrong"
    by_count = all(
        term.count and _close(term.weight / term.count, terms[0].weight / (terms[0].count or 1)) for term in terms
    )
    return "by count" if by_count else "unknown"


def _misscaled(window: Window, shortest: int, distributed: bool) -> list[float] | None:
    """The weights of a series of means that is wrongly scaled, if the window has one."""
    rescales, terms = window.step.touched("rescale"), [term for series in window.series for term in series]
    if window.step.optimizer is None:  # an update by hand may do the dividing itself
        return None
    if window.step.touched("edit") or len(rescales) > 1 or any(t.clock < window.rows[-1].clock for t in rescales):
        return None
    rescale = Factor(rescales[0].value, True) if rescales else None
    scale = rescale.value if rescale else 1
    means = [series for series in window.series if len(series) >= shortest and all(t.kind == "mean" for t in series)]
    if not means:
        return None
    heaviest = max(means, key=lambda series: sum(term.weight for term in series))
    weights = [term.weight * scale for term in heaviest]
    verdicts = {_verdict(series, rescale, window.lengths) for series in window.series if len(series) >= shortest}
    if not rescale and len(heaviest) == window.length > 1 and not any(term.factors for term in heaviest):
        return weights  # not divided at all, whatever was done for the other terms
    if verdicts - {"wrong", "twice", *([] if distributed else ["by count"])} or any(term.divisor for term in terms):
        return None
    if _close(sum(term.weight for term in terms) * scale, 1) or rescale and "twice" not in verdicts:
        return None
    # Several terms, each times a small constant: the division may have been folded into those.
    folded = len(window.series) > 1 and not any(factor.is_division for term in terms for factor in term.factors)
    return (
        None if folded and sum(term.weight for term in terms) < 0.99 * window.length and max(weights) < 1 else weights
    )


def misscaled_loss(ledger: Ledger) -> Iterator[Finding]:
    said: set[int] = set()
    for site, own in windows(ledger).items():
        usual = mode(window.length for window in own)
        if max(window.length for window in own) < 2:
            continue
        shortest = 1 if usual > 1 else 2
        wrong = [
            (w, weights) for w in own if (weights := _misscaled(w, min(2, max(shortest, w.length)), ledger.distributed))
        ]
        if len(wrong) < sum(window.length > 1 for window in own) / 2:
            # Now and then: only a window of another length, weighted like the usual ones, is evidence.
            typical = {term.weight for w in own if w.length == usual for series in w.series for term in series}
            wrong = [(w, weights) for w, weights in wrong if w.length != usual and weights[0] in typical]
        if wrong and wrong[0][0].step.clock not in said:
            window, weights = wrong[0]
            said.update(window.step.clock for window, _ in wrong)
            message = (
                f"step {window.step.number} took {plural(len(weights), 'mean loss')} with weights "
                f"{format_numbers(weights)}, which add up to {sum(weights):.3g}, not 1 "
                f"({len(wrong)} of {len(own)} steps)"
            )
            fix = f"divide each loss once by its own window's length, here {len(weights)}"
            yield finding("misscaled-loss", site[0], message, fix, window.step.clock)


def _uneven(series: list[Term]) -> list[float] | None:
    """The counts, if two different ones got the same weight."""
    pairs = []
    for term in series:
        if term.kind == "mean" and term.count:
            pairs.append((term.weight, term.count))
        elif term.divisor and term.divisor > 1:
            pairs.append((term.weight * term.divisor, term.divisor))
    ordered = sorted(pairs)
    for (weight, count), (other_weight, other_count) in zip(ordered, ordered[1:], strict=False):
        if math.isclose(weight, other_weight, rel_tol=1e-5) and not _close(count, other_count):
            return [count for _, count in pairs]
    return None


def uneven_weighting(ledger: Ledger) -> Iterator[Finding]:
    for site, own in windows(ledger).items():
        found = [
            (window, counts)
            for window in own
            if not window.step.touched("edit")
            for counts in [next(filter(None, map(_uneven, window.series)), None)]
            if counts
        ]
        if found:
            window, counts = max(found[:8], key=lambda pair: max(pair[1]) / min(pair[1]))
            message = (
                f"step {window.step.number} gave the same weight to means over {format_numbers(counts)} items, so an "
                f"item in the smallest counts {max(counts) / min(counts):.3g} times as much as one in the largest "
                f"({len(found)} of {len(own)} steps)"
            )
            fix = "weight each micro-batch's loss by its count over the window's total count"
            yield finding("uneven-weighting", site[0], message, fix, window.step.clock)


def batchnorm_split(ledger: Ledger) -> Iterator[Finding]:
    for site, own in windows(ledger).items():
        for window in own:
            # Every backward must have seen the layer: a sample drawn before the window is no part of it.
            for layer, (_, samples) in window.rows[-1].batchnorm.items():
                calls = [row.batchnorm.get(layer, (0, 0))[0] for row in window.rows]
                if window.length > 1 and all(calls) and sum(calls) >= window.length:
                    message = (
                        f"train-mode BatchNorm normalised each of a window's {window.length} micro-batches by itself, "
                        f"{plural(samples, 'sample')} at a time, so the gradient is not the big batch's"
                    )
                    fix = "use GroupNorm, put BatchNorm in eval mode after model.train(), or use exact_batchnorm=True"
                    yield finding("batchnorm-split", site[0], message, fix, window.step.clock)
                    return
