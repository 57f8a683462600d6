"""Check by a loss's graph that it is a mean, and that `count` is what it divides by."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accumlab._nodes import op_of
from accumlab._torch_private import mean_nll_size
from accumlab._training import HALF
from accumlab.exact.errors import CountWarning
from accumlab.exact.plan import Plan
from accumlab.losses.reductions import Reduced, read_reduction
from accumlab.losses.splitting import Scaling, summands_of
from accumlab.losses.terms import SAME_COUNT, Reduction

COUNT_ROUNDINGS = 4  # two denominators are compared, and in half precision each may have been rounded twice
_SEVERAL = ". If its terms have different counts, return dicts from loss_fn and count"
_UNREAD = "accumulate can't read a mean or a sum from this loss, as when it is compiled, so its count was not checked"
_SUMMED = (
    "is a sum over its micro-batch, and accumulate weights each loss as a mean, so this is not the big batch's "
    'gradient: return the mean, as reduction="mean" does (lesson 03)'
)
_SKIPPED = (
    "a micro-batch with a count of 0 was skipped. If it has a loss all the same, as a detector's background does, add "
    "1e-6 both to the count and to what the loss divides by"
)


class LossReading(NamedTuple):
    """What is known of one micro-batch's loss."""

    given: float  # by `count`
    loss: Any  # a number, or a tensor that holds one
    terms: list[Reduced | None]
    lengths: Collection[int] = ()  # of the batch's tensors; only looked at if a term is a sum


class _Problem(NamedTuple):
    message: str
    is_sure: bool = False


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


def judge_count(plan: Plan, readings: Sequence[LossReading], name: str, has_a_zero: bool) -> None:
    """Refuse counts that are surely wrong, and warn of doubtful ones. Every rank comes to the same answer.

    `has_a_zero` says that some micro-batch has a count of 0, and so has no reading.
    """
    if len(readings) + has_a_zero < 2 or all(map(_is_just_the_count, readings)):
        return
    problems = list(_problems(readings, name, has_a_zero))
    if sure := [problem for problem in problems if problem.is_sure]:
        plan.refuse_or_warn(sure[0].message, CountWarning)
    elif problems and not plan.inexact_reasons:
        plan.not_checked(problems[0].message)


def _problems(readings: Sequence[LossReading], name: str, has_a_zero: bool) -> Iterator[_Problem]:
    """Yield what is or may be wrong with the counts.

    A right count must never be refused. So a term is at fault only if no way to read it is in proportion to the counts.
    """
    alike = defaultdict(list)
    for reading in readings:
        alike[tuple(term and (term.op, len(term.scales)) for term in reading.terms)].append(reading)
    for rows in alike.values():
        counts = [row.given for row in rows]
        columns = list(zip(*(row.terms for row in rows), strict=True))
        what = "a term of the loss" if len(columns) > 1 else "the loss"
        for column in columns:
            if column[0] is None:
                yield _Problem(_UNREAD)
            elif _is_surely_a_sum(column, rows):
                yield _Problem(f"{what} {_SUMMED}", is_sure=True)
            elif not any(_in_proportion(counts, sizes, column[0]) for sizes in _ways_to_read(column)):
                if sizes := _mismatched_denominators(counts, column, len(columns)):
                    yield _Problem(_message(name, what, counts, sizes) + _SEVERAL * (len(columns) > 1), is_sure=True)
                else:
                    yield _Problem(f"accumulate can't tell whether {name} is what {what} divides by")
            elif all(map(_may_be_a_sum, column, counts)) and set(counts) != {1}:
                yield _Problem(f"accumulate can't tell whether {what} is a mean, as it must be, or a sum")
            elif has_a_zero and any(map(_adds_up_more, column, counts)):
                yield _Problem(_SKIPPED)


def _is_surely_a_sum(column: Sequence[Reduced], rows: Sequence[LossReading]) -> bool:
    counts = [row.given for row in rows]
    if all(map(_is_times_its_count, column, counts)):
        return _varies(counts)  # or else that factor may be a coefficient
    return all(map(_is_a_sum, column, rows)) and set(counts) != {1}


def _is_times_its_count(term: Reduced, count: float) -> bool:
    """Return whether a mean is multiplied by its count, which makes it a sum again."""
    is_a_plain_mean = term.kind is Reduction.MEAN and all(term.masks) and not any(s.is_division for s in term.scales)
    return is_a_plain_mean and any(float(scale.constant) == count for scale in term.scales)


def _may_be_a_sum(term: Reduced, count: float) -> bool:
    """Return whether it adds up a number for each thing counted, and nothing in sight makes that smaller."""
    is_undivided = all(term.masks) and term.inner_size == 1 and all(_as_divisor(scale) <= 1 for scale in term.scales)
    is_a_plain_sum = term.kind is Reduction.SUM and is_undivided and float(term.size) % count == 0
    return is_a_plain_sum or _is_times_its_count(term, count)


def _adds_up_more(term: Reduced, count: float) -> bool:
    """Return whether a sum seems to take in more than is counted, as a detector's does with the background."""
    return term.kind is Reduction.SUM and not term.is_of_samples and float(term.size) > count


def _is_a_sum(term: Reduced, reading: LossReading) -> bool:
    """Return whether the term adds up samples and divides by nothing."""
    is_of_samples = term.rows_summed in (reading.given, *reading.lengths) or term.is_of_samples or "Nll" in term.op
    if not term.rows_summed or not is_of_samples or not all(term.masks):
        return False
    return all(not scale.is_division and _is_a_coefficient(scale, term.rows_summed) for scale in term.scales)


def _is_a_coefficient(scale: Scaling, rows: int) -> bool:
    """Return whether a constant is no division by a count: it is above 1, or it is the 0.5 of a squared error."""
    return _as_divisor(scale) < 1 or _as_divisor(scale) == 2 < rows


def _is_just_the_count(reading: LossReading) -> bool:
    """Return whether the loss is one mean over exactly the count. That is the usual case, and quick to see."""
    term = reading.terms[0] if len(reading.terms) == 1 else None
    return term is not None and term.kind is Reduction.MEAN and not term.scales and float(term.size) == reading.given


def _mismatched_denominators(counts: Sequence[float], column: Sequence[Reduced], terms: int) -> list[float] | None:
    """Return a term's denominator in each micro-batch, if it is certain that they don't match the counts."""
    first, tried = column[0], list(_ways_to_read(column))
    if not all(mask for term in column for mask in term.masks) or not all(map(all, tried)):
        return None
    for place in range(len(first.scales)):
        divisors = [_as_divisor(term.scales[place]) for term in column]
        # As in `sum(losses) / len(losses)`, where each of those losses is a mean over something else.
        is_telling = _varies(divisors) or divisors == counts or divisors[0] == terms
        if is_telling and _in_proportion(counts, divisors, first):
            return None
    if varying := [sizes for sizes in tried if _varies(sizes)]:
        return varying[0]
    # A denominator that never varies may belong to a weight penalty, or to values that were averaged outside the graph.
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


def _in_proportion(counts: Sequence[float], sizes: Sequence[float], term: Reduced) -> bool:
    ratios = [size / count for count, size in zip(counts, sizes, strict=True)]
    return not max(ratios) > min(ratios) * (1 + _tolerance(term))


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
