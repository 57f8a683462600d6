"""What every scheme starts from: the model, this rank's micro-batches, the ranks, and how to back-propagate."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import has_torch_function_unary

from accumlab._nodes import BATCHNORMS, COMPILED, DEEPEST, OPS, normalises_over_a_batch, walk
from accumlab._rounding import LONG_SUM
from accumlab._torch_private import (
    BatchNorm,
    is_any_autocast_enabled,
    is_power_iteration,
    is_replicated,
    local_part,
    own_tensors,
    run_backward,
    saved_value,
    version,
)
from accumlab._training import Batch
from accumlab.exact.errors import NotExactError, warn
from accumlab.exact.ranks import Ranks
from accumlab.exact.ranks.ddp import Replicated
from accumlab.exact.ranks.fsdp import Sharded
from accumlab.exact.window import as_list, identical

WeightedLosses = list[tuple[Tensor, float]]  # mean losses, each with its weight in the window
_WIDE = (torch.float32, torch.float64)
# These nodes only read the gradient that they get. A sum or a view may hand it on, to become a parameter's `.grad`.
_ONLY_READ = {"NllLoss", "NllLoss2D", "MseLoss", "Mean", "Div"}

_done_once: weakref.WeakKeyDictionary[nn.Module, set[object]] = weakref.WeakKeyDictionary()


def widened(loss: Tensor) -> Tensor:
    """Return the loss in float32 at least, because a weight in half precision is too coarse."""
    return loss if loss.dtype in _WIDE else loss.float()


def weighted_sum(part: Sequence[tuple[Tensor, float]]) -> Tensor:
    first, *others = (widened(loss) * weight for loss, weight in part)
    return sum(others, first)


@contextmanager
def autocast_off(device_type: str) -> Iterator[None]:
    """Turn autocast off for a backward pass, even if the caller has wrapped the whole window in it."""
    with ExitStack() as stack:
        for kind in {device_type, "cpu"}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def moves_in_each_pass(module: nn.Module, name: str) -> bool:
    """Return whether every forward pass is known to update this buffer.

    Any other buffer may be a cache that is filled once, and so is not safe to reset.
    """
    return isinstance(module, BatchNorm) or is_power_iteration(module, name)


class SavedBuffer:
    """One of a module's buffers, with a copy of what it held as the window began."""

    def __init__(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        self.module, self.name, self.tensor, self.start = module, name, tensor, tensor.detach().clone()

    def now(self) -> Any:
        """Return what the module holds under that name. A pass may have put another tensor there, or None."""
        return getattr(self.module, self.name, None)

    def has_changed(self) -> bool:
        return not identical(self.now(), self.start)

    def restore(self) -> None:
        # An expanded cache can't be written to. Comparing makes the host wait, so the usual buffers are just copied.
        if moves_in_each_pass(self.module, self.name) or not identical(self.tensor, self.start):
            self.tensor.detach().copy_(self.start)
        if self.now() is not self.tensor:
            setattr(self.module, self.name, self.tensor)


class Plan:
    """One window, as every scheme sees it."""

    def __init__(self, model: nn.Module, scaler: torch.amp.GradScaler | None, keep_sharded: bool, strict: bool) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, not a {type(model).__name__}; put several in an nn.ModuleList"
            )
        self.model, self.scaler, self.strict = model, scaler, strict
        self.modules = list(model.modules())
        self.ranks = _ranks_of(model, self.modules, keep_sharded)
        self.parameters, self.buffers = own_tensors(self.modules)
        self.batches: list[Batch] = []
        self.buffers_to_restore: list[SavedBuffer] = []  # in this order, if the window fails
        self.inexact_reasons: set[str] = set()  # those that `strict=False` has accepted
        self.done_once = _done_once.setdefault(model, set())  # what earlier windows have said or checked
        # What the graphs have shown so far.
        self.has_nested_backward = False  # a reentrant checkpoint hands parameters to DDP in a backward of its own
        self.reaches_outside = False  # the loss has a leaf that isn't in the model
        self.has_batchnorm = self.is_compiled = False
        self._known = set(map(id, self.parameters))
        self._saved: list[tuple[Tensor, Tensor | None, Tensor | None]] = []  # a leaf, its `.grad`, and a copy of that
        self._seeds: dict[tuple[float, torch.dtype], Tensor] = {}

    @property
    def is_split(self) -> bool:
        return len(self.batches) > 1 or self.ranks.size > 1

    @contextmanager
    def running(self, window: Iterable[Batch]) -> Iterator[None]:
        """Run a window on all ranks. If it fails, put `.grad` and the buffers back, for the caller to try again."""
        try:
            with self.ranks.together():
                self._save_gradients(self.parameters)
                self.batches = as_list(window)
                if self.scaler is not None and self.ranks.size > 1:  # starts it, even on a rank that has no labels
                    self.scaler.scale(torch.zeros((), device=self.parameters[0].device))
                yield
        except BaseException:
            self._restore_gradients()
            for buffer in filter(SavedBuffer.has_changed, self.buffers_to_restore):
                buffer.restore()
            raise

    def _save_gradients(self, leaves: Iterable[Tensor]) -> None:
        """Remember `.grad`. The usual one is None or zeros, and costs nothing. Any other is copied to the host."""
        for leaf in leaves:
            gradient, copy = leaf.grad, None
            if gradient is not None and (gradient.is_sparse or local_part(gradient).any()):
                copy = local_part(gradient).detach().to("cpu", copy=True)
            self._saved.append((leaf, gradient, copy))

    def _restore_gradients(self) -> None:
        for leaf, gradient, copy in self._saved:
            if gradient is not None:
                numbers = local_part(gradient) if gradient.is_sparse else local_part(gradient).detach()
                numbers.zero_() if copy is None else numbers.copy_(copy)
            leaf.grad = gradient

    def refuse_or_warn(self, why: str, category: type[Warning] = UserWarning) -> None:
        """Refuse a window whose gradient is known not to be the big batch's, or warn of it once."""
        if self.strict:
            raise NotExactError(f"{why}. To accept the approximate gradient instead, pass strict=False")
        if why not in self.inexact_reasons:
            self.inexact_reasons.add(why)
            warn(why, category)

    def not_checked(self, what: str) -> None:
        """Warn, once for each model, that something could not be checked."""
        if what not in self.done_once:
            self.done_once.add(what)
            warn(f"{what}. accumlab.verify and accumlab.compare measure whether the gradient is the big batch's")

    def inspect_graph(self, roots: Iterable[Tensor]) -> list[Tensor]:
        """Note a graph's BatchNorm, checkpoints and compiled parts, before its backward pass. Return its leaves.

        The `.grad` of a leaf outside the model is saved, to be put back if the window fails.
        """
        leaves = []
        for node in islice(walk(root.grad_fn for root in roots), DEEPEST):
            op = OPS[type(node)]
            if op == "AccumulateGrad":
                leaves.append(node.variable)
            elif op in BATCHNORMS:
                self.has_batchnorm |= normalises_over_a_batch(node)
            elif op == COMPILED:
                self.is_compiled = True
            elif "Checkpoint" in op or "Reversible" in op:
                self.has_nested_backward = True
            elif "Embedding" in op and self.is_split and saved_value(node, "scale_grad_by_freq"):
                self.refuse_or_warn(
                    "an embedding with scale_grad_by_freq divides by the counts within each micro-batch, so this is "
                    "not the big batch's gradient: turn that option off"
                )
        if outside := [leaf for leaf in leaves if id(leaf) not in self._known]:
            self.reaches_outside = True
            # Other leaves may be activations, which are too large to hold.
            trained = [leaf for leaf in outside if isinstance(leaf, nn.Parameter) or leaf.numel() == 1]
            self._save_gradients(trained)
            self._known.update(map(id, trained))
        return leaves

    def require_synchronised(self, leaves: Sequence[Tensor]) -> None:
        """Refuse leaves that get a gradient from this rank's samples, and are not averaged over the ranks."""
        if self.ranks.size == 1:
            return
        for leaf in leaves:
            if not leaf.requires_grad or id(leaf) in self.ranks.synchronised:
                continue
            if name := self.name_of(leaf):
                raise NotExactError(
                    f"`{name}` is trained but neither DistributedDataParallel nor fully_shard synchronises "
                    "it, so each rank would get a gradient of its own: wrap it too, or freeze it"
                )
            if isinstance(leaf, nn.Parameter):
                self.refuse_or_warn(
                    f"a parameter of shape {list(leaf.shape)} is not in `model`, so its gradient is not averaged "
                    "with the model's over the ranks: put it inside the wrapped model, or freeze it"
                )

    def backward(self, part: WeightedLosses) -> None:
        """Back-propagate the weighted sum of the losses."""
        loss, weight = part[0]
        is_ordinary = loss.is_cpu and loss.dtype in _WIDE and not has_torch_function_unary(loss)
        if is_ordinary and len(part) == 1 and self.scaler is None and not is_any_autocast_enabled():
            run_backward(loss, self._seed(loss, weight))  # multiplying adds a node, which slows a tiny model
            return
        total = weighted_sum(part)
        scaled = total if self.scaler is None else self.scaler.scale(total)
        with autocast_off(total.device.type):
            scaled.backward()

    def _seed(self, loss: Tensor, weight: float) -> Tensor:
        """Return the weight as the loss's gradient. Micro-batches of one weight share it, where that is safe."""
        if OPS[type(loss.grad_fn)] not in _ONLY_READ:
            return torch.full_like(loss, weight)
        seed = self._seeds.get(key := (weight, loss.dtype))
        if seed is None or version(seed):  # a hook may have changed it in place
            seed = self._seeds[key] = torch.full_like(loss, weight)
        return seed

    def backward_each(self, forward: Callable[[int], WeightedLosses], indices: Sequence[int]) -> None:
        """Back-propagate `forward(index)` for each micro-batch, and average the gradient over the ranks."""
        for index in indices[:-1]:
            if part := forward(index):
                self.backward(part)
        part = forward(indices[-1]) if indices else []
        last_backward = partial(self.backward, part) if part else None
        self.ranks.synchronise(last_backward, may_overlap=not self.has_nested_backward)

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of one of the model's parameters or buffers."""
        named = chain(self.model.named_parameters(), self.model.named_buffers())
        return next((name for name, found in named if found is tensor), None)

    def require_short_sum(self, passes: int) -> None:
        """Refuse a window that is too long to be added up in a 16-bit `.grad`."""
        if passes < min(LONG_SUM.values()):
            return
        for dtype in self.ranks.summed_in(self.parameters):
            name = str(dtype).removeprefix("torch.")
            if name in LONG_SUM and passes >= LONG_SUM[name]:
                self.refuse_or_warn(
                    f"{passes} micro-batches are added up in a {name} .grad, which rounds part of each later one "
                    "away: keep the parameters in float32 under autocast, set their grad_dtype to torch.float32, or "
                    "use fewer, larger micro-batches (lesson 07)"
                )


def _ranks_of(model: nn.Module, modules: Sequence[nn.Module], keep_sharded: bool) -> Ranks:
    """Return the ranks that the model is wrapped for, or refuse a wrapping that is not supported."""
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    # Looked up, not imported: if these modules aren't loaded, no model can be using them.
    fsdp, dtensor = sys.modules.get("torch.distributed.fsdp"), sys.modules.get("torch.distributed.tensor")
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    units = [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]
    if any(map(is_replicated, modules)):
        raise NotExactError("replicate() is not supported: wrap the model in DistributedDataParallel instead")
    if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in modules):
        raise NotExactError("FullyShardedDataParallel (FSDP1) is not supported: use fully_shard, as lesson 08 shows")
    if units and wrappers:
        raise NotExactError("fully_shard and DistributedDataParallel can't share a window: use one of them throughout")
    ranks = Sharded(model, units, keep_sharded) if units else Replicated(model, wrappers) if wrappers else Ranks()
    for name, parameter in model.named_parameters():
        if dtensor and isinstance(parameter, dtensor.DTensor) and not (units and id(parameter) in ranks.synchronised):
            raise NotExactError(
                f"`{name}` is a DTensor, and not from a fully_shard inside `model`: pass the module that was sharded. "
                "Tensor parallelism is not supported"
            )
    return ranks
