"""A window's loss, term by term: each micro-batch's weight, and the means that come of it."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accumlab._training import Batch, describe_value, scalar
from accumlab.exact.counts import LossReading, judge_count, reductions_of
from accumlab.exact.errors import CountWarning
from accumlab.exact.plan import Plan, WeightedLosses, widened
from accumlab.exact.separation import CouplingCheck
from accumlab.exact.window import lengths_in

ONLY = ...  # the key of a loss that is not a dict. It is the same object after a trip to another rank


class Terms:
    """Weights each micro-batch's losses by their counts, and keeps what is needed to judge and average them."""

    def __init__(self, plan: Plan, count: Any) -> None:
        if not callable(count):
            raise TypeError("count must be a function of a batch, such as `lambda batch: len(batch[1])`")
        if count is len and isinstance(plan.batches[0], Mapping):
            plan.refuse_or_warn(
                "count=len gives a dict's number of keys: count the batch's samples or labels", CountWarning
            )
        self.plan = plan
        self.counts = [_counts(count, batch, index) for index, batch in enumerate(plan.batches)]
        by_rank = plan.ranks.gather(self.counts)
        everyone = [counts for own in by_rank for counts in own]
        self.totals = _totals(everyone)
        self.micro_batches = len(everyone)  # on all ranks
        labelled = [[index for index, counts in enumerate(own) if any(counts.values())] for own in by_rank]
        self.labelled, self.passes = labelled[plan.ranks.rank], list(map(len, labelled))
        self.are_several = ONLY not in self.totals
        self._has_gradient = False
        self._readings: dict[Any, list[LossReading]] = {key: [] for key in self.totals}
        self._couplings = {key: CouplingCheck() for key in self.totals}

    def weighted_losses(self, index: int, losses: Any, record: bool = False) -> WeightedLosses:
        """Return what to back-propagate of loss_fn's result. With `record`, it also goes into the window's means."""
        part = []
        for key, loss in self.by_key(losses).items():
            if count := self.counts[index][key]:  # a mean over nothing is NaN, and 0 * NaN would spoil the window
                if record:
                    self._record(key, loss, count, self.plan.batches[index])
                if loss.requires_grad or key is ONLY:
                    # The ranks' gradients are averaged, and the shares already add up to 1 over all of them.
                    part.append((loss, count / self.totals[key] * self.plan.ranks.size))
        self._has_gradient |= bool(part)
        return part

    def means(self) -> Any:
        """Judge the loss, end the window, and return the big batch's loss or a dict of its terms."""
        plan = self.plan
        for coupling in self._couplings.values() if self.micro_batches > 1 else ():
            coupling.judge(plan)
        has_gradient, by_rank = zip(*plan.ranks.finish((self._has_gradient, self._readings)), strict=True)
        if not any(has_gradient) and all(self.totals.values()):
            raise ValueError("none of loss_fn's terms has a gradient; compute one from `model`, without detaching it")
        means = {}
        for key, total in self.totals.items():
            readings = [reading for own in by_rank for reading in own[key]]
            name = "count" if key is ONLY else f"count[{key!r}]"
            judge_count(plan, readings, name, has_a_zero=len(readings) < self.micro_batches)
            means[key] = _mean(readings, total)
            if plan.ranks.size > 1:
                means[key] = means[key].to(plan.parameters[0].device)
        return means if self.are_several else means[ONLY]

    def _record(self, key: Any, loss: Tensor, count: float, batch: Batch) -> None:
        terms, readings = reductions_of(loss), self._readings[key]
        sums = [term for term in terms if term and term.rows_summed]
        # A copy, because a CUDA graph writes the next loss into the same memory. On a CPU, a number is quicker.
        value = loss.tolist() if loss.is_cpu and readings else loss.detach().clone()
        readings.append(LossReading(count, value, terms, lengths_in(batch) if sums else ()))
        self._couplings[key].look_at(loss, count, batch)

    def by_key(self, losses: Any) -> dict[Any, Tensor]:
        """Return all of loss_fn's result as scalar tensors, or raise if its keys are not the counts'."""
        if isinstance(losses, Tensor) or not isinstance(losses, Mapping):
            if self.are_several:
                raise ValueError(
                    f"count returned a dict with the keys {list(self.totals)}, and loss_fn {describe_value(losses)}; "
                    "return a dict with those keys from both, or one number from both"
                )
            return {ONLY: scalar(losses)}
        if not self.are_several:
            raise ValueError(
                f"loss_fn returned a dict with the keys {list(losses)}, and count one number; return a count for each "
                "key, or the mean loss as a scalar tensor"
            )
        if losses.keys() != self.totals.keys():
            raise ValueError(_mismatch(losses, "loss_fn", self.totals, "count"))
        return {key: _as_tensor(losses[key], key) for key in self.totals}


def _mean(readings: Sequence[LossReading], total: float) -> Tensor:
    """Return the weighted mean, with the device and the type of the first loss, which is always kept as a tensor."""
    if not readings:
        return torch.tensor(math.nan)
    return widened(readings[0].loss).new_full((), sum(each.given / total * float(each.loss) for each in readings))


def _as_tensor(value: Any, key: Any) -> Tensor:
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64)
    return scalar(value, f"loss_fn, for {key!r},")


def _counts(count: Any, batch: Batch, index: int) -> dict[Any, float]:
    given = count(batch)
    if type(given) is int or not isinstance(given, Mapping):
        return {ONLY: _number(given, "", index)}
    return {key: _number(value, f" for {key!r}", index) for key, value in given.items()}


def _number(value: Any, of_term: str, index: int) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        got = describe_value(value)
        raise ValueError(f"count must return one number{of_term}, not {got}; is a .sum() missing?") from None
    if not 0 <= number < math.inf:
        raise ValueError(f"count returned {number}{of_term} for micro-batch {index}; it must be 0 or more")
    return number


def _totals(everyone: Sequence[dict[Any, float]]) -> dict[Any, float]:
    totals = dict.fromkeys(everyone[0], 0.0)
    for counts in everyone:
        if counts.keys() != totals.keys():
            raise ValueError(_mismatch(totals, "one micro-batch's count", counts, "another's"))
        for key, count in counts.items():
            totals[key] += count
    if not any(totals.values()):
        raise ValueError("the window's counts add up to 0, so it has no mean loss; skip windows that have no labels")
    return totals


def _mismatch(first: Mapping[Any, Any], first_name: str, second: Mapping[Any, Any], second_name: str) -> str:
    sides = (first, second, first_name), (second, first, second_name)
    extra = [f"only {name} has {key!r}" for own, other, name in sides for key in own if key not in (*other, ONLY)]
    return f"the terms' keys don't match: {', '.join(extra)}. Give every term a count, 0 where it has no labels"
