"""Check that a forward pass keeps its samples apart. If it doesn't, no weights make the micro-batches add up.

`CouplingCheck` reads the loss's graph. `CallWatcher` sees what that can't show: calls on the data, and in the model.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from accumlab._nodes import op_of
from accumlab._patching import wrapped
from accumlab._torch_private import Node, compiled_method, is_compiled, mode_lifted, saved_value, tensors_in
from accumlab._training import Batch, LossFn
from accumlab.exact.plan import Plan
from accumlab.exact.window import identical, lengths_in, tensors_of
from accumlab.losses.coupling import Link, is_plainly_separate, link_in, nodes_near
from accumlab.losses.splitting import summands_of
from accumlab.losses.terms import Coupling

_WHAT = {
    Coupling.PAIRS: "compares every sample with the others, as InfoNCE does",
    Coupling.NONLINEAR: "takes a ratio, a root or a logarithm of a sum over the batch, as a batch's Dice loss does",
    Coupling.SPREAD: "takes a variance over the batch",
    Coupling.MIXED: "sorts, shifts or normalises along the batch, as hard-example mining and per-class Dice do",
    Coupling.SHARES: "multiplies two averages over the batch, as the balancing loss of a mixture of experts does",
}
# A sum or a mean is not among these, because it may be the loss's own count.
_SPREADS = {"std", "var", "std_mean", "var_mean"}
_STATISTICS = _SPREADS | {"median", "quantile", "max", "min", "amax", "amin"}


class CouplingCheck:
    """Finds a loss that compares a batch's samples with each other.

    It looks at the first two micro-batches, because it takes two to see which tensors come from the batch.
    """

    def __init__(self) -> None:
        self._seen: list[list[Link]] = []

    def look_at(self, loss: Tensor, count: float, batch: Batch) -> None:
        if len(self._seen) == 2:
            return
        self._seen.append([])
        if loss.grad_fn is None or is_plainly_separate(loss.grad_fn, count):
            return
        if count == 1 and 1 in lengths_in(batch):  # within one sample, a loss may do as it likes
            self._seen.pop()
            return
        nears = (nodes_near(summand.node) for summand in summands_of(loss) if not summand.is_penalty)
        found = [(link, near) for near in nears if (link := link_in(near))]
        for link, near in found:
            copies = tuple(operand.detach().clone() for operand in link.operands)
            kind = link.kind if _spans_samples(link, near, len(found), count, batch) else Coupling.UNCLEAR
            self._seen[-1].append(link._replace(kind=kind, operands=copies))

    def judge(self, plan: Plan) -> None:
        first, second = [*self._seen, [], []][:2]
        for link, others in [*((link, second) for link in first), *((link, first) for link in second)]:
            if link.kind in _WHAT and not any(_shares_an_operand(link, other) for other in others):
                plan.refuse_or_warn(
                    f"the loss {_WHAT[link.kind]}, and sees only one micro-batch at a time, so this is not the big "
                    "batch's gradient: use accumlab.accumulate_coupled (lesson 09)"
                )
            elif link.kind not in _WHAT:
                plan.not_checked("accumulate can't tell whether this loss compares its samples with each other")


def _spans_samples(link: Link, near: list[Node], links: int, count: float, batch: Batch) -> bool:
    """Return whether the link is surely between samples, and not between one sample's tokens or pixels.

    `links` is the number of links in the whole loss.
    """
    if count == 1:
        return False
    if link.rows:  # with two views, a table has two rows a sample
        return any(link.rows in (length, 2 * length) for length in lengths_in(batch) or [count])
    if link.kind is Coupling.SPREAD:
        if lengths_in(batch).intersection(link.shape[1:2]):  # the samples may come second, as in a stacked ensemble
            return False
    elif link.shape and not _rows_are_samples(link.shape, count, batch):
        return False
    # A loop over the samples takes one row at a time, or calls the model for each and so has a link for each.
    takes_a_row = any(op_of(node) in ("Select", "Unbind") and saved_value(node, "dim") == 0 for node in near)
    return not takes_a_row and all(links % samples for samples in {count, *lengths_in(batch)} - {0, 1})


def _rows_are_samples(shape: Sequence[int], count: float, batch: Batch) -> bool:
    """Return whether a tensor's rows surely come from several samples. In some layouts, time comes first."""
    lengths = lengths_in(batch)
    if count == 1 or len(lengths) != 1 or 1 in lengths:
        return False
    return len(shape) == 1 or shape[0] == count and shape[1] not in (1, count)


def _shares_an_operand(link: Link, other: Link) -> bool:
    """Return whether two micro-batches have an identical operand, which then doesn't come from their samples."""
    return any(a.shape == b.shape and identical(a, b) for a, b in zip(link.operands, other.operands, strict=False))


class Statistic(NamedTuple):
    """A call that may have reduced all of a micro-batch's samples to one value."""

    function: str
    shape: tuple[int, ...]  # of its input, which counts as flat if the result is a single number
    took_the_rows: bool  # its input was as long as one of the batch's tensors


class CallWatcher(TorchFunctionMode):
    """Notes BatchNorm and concatenations, and follows each statistic of the batch to the tensors made from it."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.saw_batchnorm = False
        self.concatenations: set[tuple[int, int]] = set()  # of equally long tensors: how many, and how long
        self._batch, self._lengths = batch, lengths_in(batch) - {1}
        # Every tensor that comes from the batch, with a statistic that went into it or else None.
        self._from_batch = WeakIdKeyDictionary(dict.fromkeys(tensors_of(batch)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # the rest would break the graph of a compiled function
            return result
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor in self._from_batch]
        if func is F.batch_norm or func is torch.batch_norm:
            is_training = bool(args[5] if len(args) > 5 else kwargs.get("training"))
            # On one row, it standardises a weight or normalises each instance, unless the micro-batch is one sample.
            is_one_sample = not self._lengths and bool(inputs)
            self.saw_batchnorm |= is_training and (len(result) > 1 or is_one_sample)
        elif (func is torch.cat or func is torch.concat or func is torch.vstack) and args and len(args[0]) > 1:
            self.concatenations.add((len(args[0]), len(result) // len(args[0]) * (len(result) > len(args[0][0]))))
        for output in tensors_in(result) if inputs else ():
            earlier = next(filter(None, map(self._from_batch.get, inputs)), None)
            self._from_batch[output] = earlier or self._statistic(getattr(func, "__name__", ""), inputs[0], output)
        return result

    def _statistic(self, function: str, x: Tensor, output: Tensor) -> Statistic | None:
        if function not in _STATISTICS or not x.is_floating_point() or output.numel() >= x.numel() or not self._lengths:
            return None
        is_single, has_the_rows = output.numel() == 1, len(x) in self._lengths
        if is_single or has_the_rows and output.shape.count(len(x)) < x.shape.count(len(x)):
            return Statistic(function, (x.numel(),) if is_single else tuple(x.shape), has_the_rows)
        return None

    def judge_statistics(self, plan: Plan, outputs: Iterable[Tensor], count: float) -> None:
        """Refuse outputs that depend on a statistic of the micro-batch."""
        for function, shape, took_the_rows in filter(None, map(self._from_batch.get, outputs if plan.is_split else ())):
            if function in _SPREADS and took_the_rows and _rows_are_samples(shape, count, self._batch):
                plan.refuse_or_warn(
                    f"the forward pass takes a variance over the batch with `{function}`, and sees only one "
                    "micro-batch at a time, so this is not the big batch's gradient: normalise data before the window "
                    "is split, and take a statistic of the model's outputs in accumulate_coupled's joint_loss"
                )
            else:
                plan.not_checked(f"the forward pass calls `{function}`, perhaps across its micro-batch's samples")


@contextmanager
def watching(plan: Plan, batch: Batch) -> Iterator[CallWatcher]:
    """Watch the block's calls. A compiled module counts as one call, because the watcher would have it recompiled."""

    def as_one_call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mode_lifted(watcher):
            return watcher.__torch_function__(original, (), args, kwargs)

    with ExitStack() as stack, CallWatcher(batch) as watcher:
        for module in filter(is_compiled, plan.modules):
            stack.enter_context(wrapped(module, compiled_method(module), as_one_call))
        yield watcher
    plan.has_batchnorm |= watcher.saw_batchnorm


def watched_loss(plan: Plan, loss_fn: LossFn, batch: Batch, count: float) -> Any:
    """Return `loss_fn`'s result, and refuse it if it depends on a statistic of the micro-batch.

    Watching slows every operation, so a loss that has passed is not watched again with this model.
    """
    function = getattr(loss_fn, "func", loss_fn)  # through a partial
    check: tuple[object, ...] = getattr(function, "__code__", type(function)), plan.model.training
    if check not in plan.done_once and lengths_in(batch) == {1}:
        check += ("one sample",)  # no statistic shows in one sample, so passing says nothing of larger micro-batches
    if check in plan.done_once or not plan.is_split:
        return loss_fn(plan.model, batch)
    if plan.is_compiled and not any(map(is_compiled, plan.modules)):  # watching would compile it a second time
        plan.not_checked("loss_fn runs a compiled function, so accumulate can't see whether it mixes its samples")
        return loss_fn(plan.model, batch)
    with watching(plan, batch) as watcher:
        losses = loss_fn(plan.model, batch)
    trained = [loss for loss in tensors_of(losses) if loss.requires_grad]  # one that is only reported does no harm
    watcher.judge_statistics(plan, trained, count)
    if not (plan.has_batchnorm or plan.inexact_reasons):
        plan.done_once.add(check)
    return losses
