"""`accumulate` and `accumulate_coupled`, which do for a window what `loss.backward()` does for a batch."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, overload

from torch import Tensor, nn
from torch.amp import GradScaler

from accumlab._torch_private import next_sequence_number
from accumlab._training import Batch, Count, Encode, JointLoss, LossFn, TermsCount, TermsFn
from accumlab.exact import batchnorm, coupled
from accumlab.exact.plan import Plan, WeightedLosses
from accumlab.exact.side_effects import SideEffects, weights_and_hooks_checked
from accumlab.exact.terms import Terms
from accumlab.trace.events import exact_window


@overload
def accumulate(model: nn.Module, loss_fn: LossFn, window: Iterable[Batch], count: Count, **options: Any) -> Tensor: ...
@overload
def accumulate(
    model: nn.Module, loss_fn: TermsFn, window: Iterable[Batch], count: TermsCount, **options: Any
) -> dict[Any, Tensor]: ...
def accumulate(  # type: ignore[misc]
    model: nn.Module,
    loss_fn: Any,
    window: Iterable[Batch],
    count: Any,
    *,
    scaler: GradScaler | None = None,
    exact_batchnorm: bool = False,
    keep_outputs: Iterable[nn.Module] = (),
    keep_sharded: bool = True,
    strict: bool = True,
) -> Any:
    """Add the big batch's gradient to `.grad`, and return the big batch's loss, detached. Never zeroes or steps.

    `window` has the micro-batches. `loss_fn(model, batch)` is one's ordinary mean loss, and `count(batch)` what that
    mean was taken over: samples, labels that aren't ignored, or the sum of their class weights. If both return dicts
    with the same keys, the loss is the sum of those terms, and the result is a dict of their means over the window.

    With `scaler`, `.grad` is left scaled, ready for `scaler.step`. `exact_batchnorm` gives BatchNorm the whole window's
    statistics, at the cost of more passes. `keep_outputs` names layers whose outputs it may keep, to save time. Under
    DistributedDataParallel or `fully_shard`, the big batch is all ranks' windows together. With `fully_shard`,
    `keep_sharded=False` reduces once a window, and holds whole gradients until then.

    If the gradient is known not to be the big batch's, this raises `NotExactError` and leaves `.grad` as it was.
    `strict=False` accepts that gradient, with a warning.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> window = torch.tensor([[1.0], [2.0], [3.0], [6.0]]).split(3)
    >>> loss = accumlab.accumulate(model, lambda model, x: model(x).mean(), window, count=len)
    >>> model.weight.grad
    tensor([[3.]])
    """
    plan = Plan(model, scaler, keep_sharded, strict)
    with plan.running(window):
        kept = list(keep_outputs)
        if exact_batchnorm:
            batchnorm.refuse_unsupported(plan, kept)
        elif kept:
            raise ValueError("keep_outputs only speeds up exact BatchNorm; pass exact_batchnorm=True, or leave it out")
        plan.require_synchronised(plan.parameters)
        terms = Terms(plan, count)
        plan.require_short_sum(max(terms.passes))
        with weights_and_hooks_checked(plan):
            if exact_batchnorm and terms.micro_batches > 1:
                batchnorm.run(plan, terms, loss_fn, kept)
            else:
                _run_plain(plan, terms, loss_fn)
        return terms.means()


def accumulate_coupled(
    model: nn.Module,
    encode: Encode,
    joint_loss: JointLoss,
    window: Iterable[Batch],
    *,
    scaler: GradScaler | None = None,
    keep_sharded: bool = True,
    strict: bool = True,
) -> Tensor:
    """Add the gradient of a loss over the whole window to `.grad`, and return that loss, detached.

    `encode(model, batch)` gives a tensor or a tuple of them, one row a sample; labels may be among them.
    `joint_loss(*tensors)` gets each concatenated over the window, and over the ranks. `encode` is run again for the
    backward pass, with the same random numbers. `window`, `scaler`, `keep_sharded` and `strict` are as in `accumulate`.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> window = torch.tensor([[1.0], [3.0], [5.0], [7.0]]).split(2)
    >>> loss = accumlab.accumulate_coupled(model, lambda model, x: model(x), torch.var, window)
    >>> torch.isclose(loss, 20 / 3 * model.weight.square()).item()
    True
    """
    plan = Plan(model, scaler, keep_sharded, strict)
    with plan.running(window):
        plan.require_short_sum(len(plan.batches))
        return coupled.run(plan, encode, joint_loss)


def _run_plain(plan: Plan, terms: Terms, loss_fn: LossFn) -> None:
    """Run a forward and a backward pass for each micro-batch, weighted by its count."""
    plan.ranks.require_equal_passes(terms.passes)
    effects = SideEffects(plan, terms.passes)
    graph_sizes: set[int] = set()

    def forward(index: int) -> WeightedLosses:
        before = next_sequence_number()
        losses = effects.forward(loss_fn, plan.batches[index], terms.counts[index].values())
        part = terms.weighted_losses(index, losses, record=True)
        # Walking a graph slows a tiny model. One with as many nodes as an earlier one took the same path, so skip it.
        if (size := next_sequence_number() - before) not in graph_sizes or plan.reaches_outside:
            graph_sizes.add(size)
            plan.require_synchronised(plan.inspect_graph(loss for loss, _ in part))
        return part

    # The checker can judge one term's weights for itself, but not tell apart terms that come and go.
    with exact_window() if terms.are_several else nullcontext():
        plan.backward_each(forward, terms.labelled)
        effects.check_after_last_pass()
