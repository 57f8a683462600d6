"""What makes several passes differ from one: batch statistics, changes to buffers and weights, and nonlinear hooks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._torch_private import BatchNorm, gradient_hooks, is_plain, is_power_iteration, norms
from accumlab._training import Batch, LossFn, uses_batch_statistics
from accumlab.exact.errors import BatchNormWarning
from accumlab.exact.plan import Plan, SavedBuffer, moves_in_each_pass
from accumlab.exact.replay import judge_buffers, nearly_equal
from accumlab.exact.separation import watched_loss

HOOK_FACTOR = -1024.0  # a hook that is linear gives this many times as much for this many times the gradient


class SideEffects:
    """Runs the plain scheme's forward passes. It undoes spectral norm's iteration between them, and judges the rest."""

    def __init__(self, plan: Plan, passes: Sequence[int]) -> None:
        """`passes` has each rank's number of forward passes."""
        self.plan, self.passes = plan, passes
        self.passes_made = 0
        self.watched_pass = min(2, passes[plan.ranks.rank])  # the first shows whether the loss is compiled
        buffers = [
            SavedBuffer(module, name, buffer)
            for module, name, buffer in plan.buffers
            if plan.is_split or moves_in_each_pass(module, name)
            if not nn.parameter.is_lazy(buffer) and is_plain(buffer)
            if not isinstance(module, BatchNorm) or module.training
        ]
        self.layers = list(filter(uses_batch_statistics, plan.modules))
        self.statistics = [buffer for buffer in buffers if isinstance(buffer.module, BatchNorm)]
        self.vectors = [buffer for buffer in buffers if is_power_iteration(buffer.module, buffer.name)]
        self.others = [buffer for buffer in buffers if not moves_in_each_pass(buffer.module, buffer.name)]
        self.after_one_pass: list[Tensor | None] = []
        plan.buffers_to_restore += self.statistics + self.vectors

    def forward(self, loss_fn: LossFn, batch: Batch, counts: Iterable[float]) -> Any:
        """Return `loss_fn`'s result for a micro-batch whose terms have these counts, and note what the pass did."""
        for vector in self.vectors:
            vector.now().copy_(vector.start)
        self.passes_made += 1
        if self.passes_made == self.watched_pass:
            losses = watched_loss(self.plan, loss_fn, batch, max(counts))
        else:
            losses = loss_fn(self.plan.model, batch)
        if self.passes_made == 1:
            buffers = map(SavedBuffer.now, self.others)
            self.after_one_pass = [None if buffer is None else buffer.detach().clone() for buffer in buffers]
        return losses

    def check_after_last_pass(self) -> None:
        """Judge what the passes did. Call this after the last one, on every rank."""
        ranks = self.plan.ranks
        if self.vectors:
            ranks.gather_at_end([vector.now() for vector in self.vectors if self.passes_made], self._share_vectors)
        if self.others and self.passes_made:
            judge_buffers(self.plan, self.others, [self.after_one_pass, [buffer.now() for buffer in self.others]])
        if self.others and max(self.passes) == 1:  # the other ranks' passes stand for the later ones
            ranks.gather_at_end(self.after_one_pass, partial(judge_buffers, self.plan, self.others))
        if self.plan.is_split:
            self._judge_batchnorm()

    def _share_vectors(self, by_rank: Sequence[list[Tensor]]) -> None:
        """Give all ranks the same spectral norm vectors, even one that made no pass."""
        for vector, moved in zip(self.vectors, next(filter(None, by_rank)), strict=True):
            vector.now().copy_(moved)

    def _judge_batchnorm(self) -> None:
        counters = (buffer for buffer in self.statistics if buffer.name == "num_batches_tracked")
        idle = {counter.module for counter in counters if not counter.has_changed()}
        layers = [layer for layer in self.layers if layer not in idle]
        if max(self.passes) == 1:  # SyncBatchNorm then sees the whole window
            layers = [layer for layer in layers if not isinstance(layer, nn.SyncBatchNorm)]
        if layers or self.plan.has_batchnorm:
            what = type(layers[0]).__name__ if layers else "F.batch_norm, or a BatchNorm layer outside `model`,"
            self.plan.refuse_or_warn(
                f"{what} normalises each micro-batch by itself, so this is not the big batch's gradient: pass "
                "exact_batchnorm=True, or use GroupNorm, or put the layer in eval mode (lesson 06)",
                BatchNormWarning,
            )


@contextmanager
def weights_and_hooks_checked(plan: Plan) -> Iterator[None]:
    """Refuse if the block changes a parameter, or if a hook changes each micro-batch's gradient in its own way.

    Weights are compared by their norms, because a version counter misses what is done through `.data`.
    """
    weights: list[Tensor] = [weight for weight in plan.parameters if _is_readable(weight)] if plan.is_split else []
    before, types = _norms(weights), [weight.dtype for weight in weights]
    replacing: dict[int, tuple[Tensor, Callable[[Tensor], Any]]] = {}
    hooked = [(weight, key, hook) for weight in weights for key, hook in gradient_hooks(weight).items()]
    for weight, key, hook in hooked:
        gradient_hooks(weight)[key] = partial(_note_if_it_replaces, replacing, key, weight, hook)
    try:
        yield
    finally:
        for weight, key, hook in hooked:
            if key in gradient_hooks(weight):  # it may have removed itself
                gradient_hooks(weight)[key] = hook
    for weight, dtype, old, new in zip(weights, types, before, _norms(weights), strict=True):
        if old != new and weight.dtype == dtype and not math.isnan(old) and not _has_a_max_norm(plan, weight):
            plan.refuse_or_warn(
                f"the parameter `{plan.name_of(weight)}` was changed during the window, so later "
                "micro-batches met other weights than the big batch would: change it between windows, or run one "
                "forward pass first if it is only initialised"
            )
    for weight, hook in replacing.values():
        ones = torch.ones_like(weight)
        if not nearly_equal(HOOK_FACTOR * hook(ones.clone()), hook(HOOK_FACTOR * ones)):
            plan.refuse_or_warn(
                f"a hook on `{plan.name_of(weight)}` changes each micro-batch's gradient by itself, as "
                "clipping does, so this is not the big batch's gradient: change .grad after the window instead"
            )


def _has_a_max_norm(plan: Plan, weight: Tensor) -> bool:
    """Return whether an embedding shortens this weight's rows as it reads them, which is alike in every split."""
    embeddings = (module for module in plan.modules if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return any(module.weight is weight and module.max_norm for module in embeddings)


def _is_readable(weight: Tensor) -> bool:
    """Return whether this is an ordinary weight. Sharded, quantized and lazy ones have classes of their own."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta


def _norms(weights: list[Tensor]) -> list[Any]:
    return list(map(Tensor.tolist, norms(weights))) if weights else []


def _note_if_it_replaces(replacing: dict[int, Any], key: int, weight: Tensor, hook: Any, gradient: Tensor) -> Any:
    """Call the hook, and remember it if it returns a gradient.

    Only those hooks are later tested for linearity, so a hook that only logs never gets a made-up gradient.
    """
    if (result := hook(gradient)) is not None and not gradient.is_sparse:
        replacing[key] = weight, hook
    return result
