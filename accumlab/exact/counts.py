"""Check a loss by its graph: is `count` what it divides by, and does it keep its samples apart?"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accumlab._nodes import op_of
from accumlab._torch_private import Node, mean_nll_size, saved_value, tensors_in
from accumlab._training import HALF, Batch
from accumlab.exact.errors import CountWarning
from accumlab.exact.plan import Plan
from accumlab.exact.window import identical
from accumlab.losses.coupling import Link, is_plainly_separate, link_in, nodes_near
from accumlab.losses.reductions import Reduced, read_reduction
from accumlab.losses.splitting import Scaling, summands_of
from accumlab.losses.terms import SAME_COUNT, Coupling, Reduction

COUNT_ROUNDINGS = 4  # two denominators are compared, and in half precision each may have been rounded twice
_SEVERAL = ". If its terms have different counts, return dicts from loss_fn and count"

_WHAT = {
    Coupling.PAIRS: "compares every sample with the others, as InfoNCE does",
    Coupling.NONLINEAR: "takes a ratio, a root or a logarithm of a sum over the batch, as a batch's Dice loss does",
    Coupling.SPREAD: "takes a variance over the batch",
    Coupling.SHARES: "multiplies two averages over the batch, as the balancing loss of a mixture of experts does",
}


class LossReading(NamedTuple):
    """What is known of one micro-batch's loss."""

    given: float  # by `count`
    loss: Any  # a number, or a tensor that holds one
    terms: list[Reduced | None]
    lengths: Collection[int] = ()  # of the batch's tensors; only looked at if a term is a sum


def reductions_of(loss: Tensor) -> list[Reduced | None]:
    """Return one for each term that depends on the batch. None stands for a term whose denominator can't be read."""
    if (root := loss.grad_fn) is None:
        return []
    if op_of(root) == "NllLoss" and (size := mean_nll_size(root)) is not None:  # the commonest loss needs no search
        return [Reduced("NllLoss", Reduction.MEAN, size)]
    if not (summands := summands_of(loss)):
        return [None]
    found = (read_reduction(node, scales) for node, scales, is_penalty in summands if not is_penalty)
    return [term if term.is_whole and _own_divisor(term) is not None else None for term in found]


def _own_divisor(term: Reduced) -> Any:
    return 1.0 if term.kind is Reduction.SUM else term.size


def judge_count(plan: Plan, readings: Sequence[LossReading], name: str) -> None:
    """Refuse counts that are surely wrong. Every rank has the same readings, and so comes to the same answer."""
    if len(readings) < 2 or all(map(_is_just_the_count, readings)):
        return
    if why := _why_the_count_is_wrong(readings, name):
        plan.inexact(why, CountWarning)
    elif not plan.is_inexact and any(None in reading.terms for reading in readings):
        plan.not_checked(
            "accumulate can't read a mean or a sum from this loss, as when it is compiled, so its count was not checked"
        )


def _why_the_count_is_wrong(readings: Sequence[LossReading], name: str) -> str:
    """Return what is wrong with the counts, or an empty string if they are right or may be.

    A right count must never be refused. So a term is at fault only if no way to read it is in proportion to the counts.
    """
    alike = defaultdict(list)
    for reading in readings:
        alike[tuple(term and (term.op, len(term.scales)) for term in reading.terms)].append(reading)
    for rows in alike.values():
        counts = [row.given for row in rows]
        columns = list(zip(*(row.terms for row in rows), strict=True))
        what = "a term of the loss" if len(columns) > 1 else "the loss"
        for column in (column for column in columns if column[0]):
            if all(map(_is_a_sum, column, rows)) and set(counts) != {1}:
                return (
                    f"{what} is a sum over its micro-batch, and accumulate weights each loss as a mean, so this is not "
                    'the big batch\'s gradient: return the mean, as reduction="mean" does (lesson 03)'
                )
            if sizes := _sizes_at_odds(counts, column, len(columns)):
                return _message(name, what, counts, sizes) + _SEVERAL * (len(columns) > 1)
    return ""


def _is_a_sum(term: Reduced, reading: LossReading) -> bool:
    """Return whether the term adds up samples and divides by nothing."""
    is_of_samples = term.rows_summed in (reading.given, *reading.lengths) or term.is_of_samples or "Nll" in term.op
    if not term.rows_summed or not is_of_samples or not all(term.masks):
        return False
    return all(not scale.is_division and _is_a_coefficient(scale, term.rows_summed) for scale in term.scales)


def _is_a_coefficient(scale: Scaling, rows: int) -> bool:
    """Return whether a constant can't be an average: it is above 1, or the 0.5 of a squared error."""
    return _as_divisor(scale) < 1 or _as_divisor(scale) == 2 < rows


def _is_just_the_count(reading: LossReading) -> bool:
    """Return whether the loss is one mean over exactly the count. That is the usual case, and quick to see."""
    term = reading.terms[0] if len(reading.terms) == 1 else None
    return term is not None and term.kind is Reduction.MEAN and float(term.size) == reading.given


def _sizes_at_odds(counts: Sequence[float], column: Sequence[Reduced], terms: int) -> list[float] | None:
    """Return what one term divided by in each micro-batch, if that is surely not in proportion to the counts."""
    first, tried = column[0], []
    for sizes in _ways_to_read(column):
        if _in_proportion(counts, sizes, _tolerance(first)):
            return None
        tried.append(sizes)
    if not all(mask for term in column for mask in term.masks) or not all(map(all, tried)):
        return None
    for place in range(len(first.scales)):
        divisors = [_as_divisor(term.scales[place]) for term in column]
        # As in `sum(losses) / len(losses)`, where each of those losses is a mean over something else.
        is_telling = _varies(divisors) or divisors == counts or divisors[0] == terms
        if is_telling and _in_proportion(counts, divisors, _tolerance(first)):
            return None
    if varying := [sizes for sizes in tried if _varies(sizes)]:
        return varying[0]
    # What never varies may be a penalty on the weights, or a sum of what was averaged out of sight.
    is_sure = first.op.startswith("NllLoss") or terms == 1 and (first.is_of_samples or first.op not in ("Mean", "Sum"))
    return tried[0] if is_sure else None


def _ways_to_read(column: Sequence[Reduced]) -> Iterator[list[float]]:
    """Yield what the term may have divided by. A constant or a mean beside it may be part of that, or not."""
    own = [float(_own_divisor(term)) for term in column]
    if column[0].kind is Reduction.MEAN:
        yield own
        yield [size * term.inner_size for size, term in zip(own, column, strict=True)]
    scales = [math.prod(map(_as_divisor, term.scales)) for term in column]
    yield [size * scale for size, scale in zip(own, scales, strict=True)]
    yield [size * scale * term.inner_size for size, scale, term in zip(own, scales, column, strict=True)]


def _as_divisor(scale: Scaling) -> float:
    value = abs(float(scale.constant))
    return (value if scale.is_division else 1 / value) if 0 < value < math.inf else 0.0


def _tolerance(term: Reduced) -> float:
    """Return how far a denominator may be from its count. In bfloat16, 257 is 256."""
    numbers = (_own_divisor(term), *(scale.constant for scale in term.scales))
    halves = [n.dtype for n in numbers if isinstance(n, Tensor) and n.dtype in HALF]
    return max([SAME_COUNT, *(COUNT_ROUNDINGS * torch.finfo(dtype).eps for dtype in halves)])


def _in_proportion(counts: Sequence[float], sizes: Sequence[float], tolerance: float) -> bool:
    ratios = [size / count for count, size in zip(counts, sizes, strict=True)]
    return not max(ratios) > min(ratios) * (1 + tolerance)


def _varies(sizes: Sequence[float]) -> bool:
    return max(sizes) > min(sizes) * (1 + SAME_COUNT)


def _message(name: str, what: str, counts: Sequence[float], sizes: Sequence[float]) -> str:
    pairs = sorted(zip(counts, sizes, strict=True), key=lambda pair: pair[1] / pair[0])
    (count, size), (other_count, other_size) = pairs[0], pairs[-1]
    return (
        f"{name} gave {count:.7g} for a micro-batch in which {what} divides by {size:.7g}, and {other_count:.7g} "
        f"where it divides by {other_size:.7g}. Those are not in proportion, so this is not the big batch's gradient: "
        "count what the loss averages over (lesson 03)"
    )


class CouplingCheck:
    """Finds a loss that compares a batch's samples with each other. No weights make its micro-batches add up.

    It looks at the first two micro-batches, because it takes two to see which tensors come from the batch.
    """

    def __init__(self) -> None:
        self._seen: list[list[Link]] = []

    def look_at(self, loss: Tensor, count: float, batch: Batch) -> None:
        if len(self._seen) == 2:
            return
        self._seen.append([])
        if loss.grad_fn is None or is_plainly_separate(loss.grad_fn):
            return
        if count == 1 and 1 in lengths_in(batch):  # within one sample, a loss may do as it likes
            self._seen.pop()
            return
        for summand in (summand for summand in summands_of(loss) if not summand.is_penalty):
            near = nodes_near(summand.node)
            if link := link_in(near):
                copies = tuple(operand.detach().clone() for operand in link.operands)
                kind = link.kind if _spans_samples(link, near, count, batch) else Coupling.UNCLEAR
                self._seen[-1].append(link._replace(kind=kind, operands=copies))

    def judge(self, plan: Plan) -> None:
        links = [link for links in self._seen for link in links]
        for link in links:
            if link.kind in _WHAT and not any(_shares_an_operand(link, other) for other in links if other is not link):
                plan.inexact(
                    f"the loss {_WHAT[link.kind]}, and sees only one micro-batch at a time, so this is not the big "
                    "batch's gradient: use accumlab.accumulate_coupled (lesson 09)"
                )
            elif link.kind not in _WHAT:
                plan.not_checked("accumulate can't tell whether this loss compares its samples with each other")


def lengths_in(batch: Batch) -> set[int]:
    """Return the lengths of the batch's tensors. One of them is usually its number of samples."""
    return {len(tensor) for tensor in tensors_in(dict(batch) if isinstance(batch, Mapping) else batch) if tensor.ndim}


def _spans_samples(link: Link, near: list[Node], count: float, batch: Batch) -> bool:
    """Return whether the link is surely between samples, and not between one sample's tokens or pixels."""
    if count == 1:
        return False
    if link.rows:  # with two views, a table has two rows a sample
        return any(link.rows in (length, 2 * length) for length in lengths_in(batch) or [count])
    # A loop over the samples takes one row at a time.
    return not any(op_of(node) in ("Select", "Unbind") and saved_value(node, "dim") == 0 for node in near)


def _shares_an_operand(link: Link, other: Link) -> bool:
    """Return whether two micro-batches have the same operand. That is then no sample's, but a class's, say."""
    return any(a.shape == b.shape and identical(a, b) for a, b in zip(link.operands, other.operands, strict=False))
