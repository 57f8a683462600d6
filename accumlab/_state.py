"""Save the training state of this whole process, and restore it.

Everything is copied up front. Copying a tensor only at its first use would miss changes that can't be intercepted, such
as `load_state_dict` or a learning rate that is set by hand.
"""

import gc
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import GetSetDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accumlab._torch_private import grad_fn, is_plain, local_part, unobserved

STATEFUL = (nn.Module, Optimizer, LRScheduler, GradScaler)
CONTAINERS = (dict, OrderedDict, defaultdict, list, set)
NUMBERS = (int, float)
# Most objects belong to these packages. They are not searched for a user's step counters.
SKIPPED_PACKAGES = {"accumlab", "torch", "sympy", "matplotlib", *sys.stdlib_module_names}


@contextmanager
def preserved() -> Iterator[Callable[[], None]]:
    """Restore models, optimizers, schedulers, averages of the weights and `.grad` when the block ends.

    It yields a function that restores them immediately. The tensors' values are kept in CPU memory.
    """
    gc.unfreeze()  # `get_objects` leaves out what `gc.freeze` has frozen
    with torch.no_grad(), unobserved():
        saved = _SavedState(gc.get_objects())
    try:
        yield saved.restore
    finally:
        try:
            saved.restore()
        except KeyboardInterrupt:  # finish first: a half-restored model is worse than a short wait
            saved.restore()
            raise


class _SavedState:
    def __init__(self, objects: list[Any]) -> None:
        self._tensors: dict[int, _SavedTensor] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}  # each with a shallow copy of its contents
        self._entries: list[tuple[Any, Any, Any]] = []  # a container, a key and the value to restore
        self._by_kind: dict[type, list[Any]] = defaultdict(list)
        for thing in objects:  # in one pass, because a notebook has hundreds of thousands of objects
            self._by_kind[type(thing)].append(thing)
        kinds = set(self._by_kind)
        self._tensor_kinds = {kind for kind in kinds if issubclass(kind, Tensor)}
        stateful_kinds = {kind for kind in kinds if issubclass(kind, STATEFUL)}
        self._classes = [(each, type(each)) for each in self._of_kinds(stateful_kinds) if not _is_lazy(each)]
        for thing, _ in self._classes:
            self._save(vars(thing))
        in_modules = len(self._tensors)
        tensors = list(filter(_is_readable, self._of_kinds(self._tensor_kinds)))
        weights = [each for each in tensors if each.requires_grad or isinstance(each, nn.Parameter)]
        for weight in weights:
            self._save(weight)
        # An average of the weights may be stored anywhere, and can be recognised only by its tensors' shapes.
        shapes = {weight.shape for weight in weights}
        averages = [each for each in tensors if id(each) not in self._tensors and each.shape in shapes]
        for average in filter(Tensor.is_floating_point, averages):
            self._save(average)
        if self._classes or weights:
            self._save_holders(kinds, stateful_kinds, has_loose_tensors=len(self._tensors) > in_modules)
        del self._by_kind

    def restore(self) -> None:
        for thing, kind in self._classes:
            if type(thing) is not kind:  # as after `fully_shard` or a parametrization
                thing.__class__ = kind
        for container, copy in self._containers.values():
            if isinstance(container, list):
                container[:] = copy
            else:
                container.clear()
                container.update(copy)
        for container, key, value in self._entries:
            if not isinstance(container, list) or key < len(container):
                container[key] = value
        with torch.no_grad(), unobserved():
            for tensor in self._tensors.values():
                tensor.restore_values()
            for tensor in self._tensors.values():
                tensor.restore_gradient()

    def _save(self, value: Any) -> None:
        """Save a tensor, or a container and all that is in it."""
        kind = type(value)
        if kind in self._tensor_kinds:
            if id(value) not in self._tensors and _is_readable(value):
                self._tensors[id(value)] = _SavedTensor(value)
                self._save(value.grad)
        elif kind is tuple:
            self._save_each(value)
        elif kind in CONTAINERS and id(value) not in self._containers:
            self._containers[id(value)] = value, value.copy()
            self._save_each(value.values() if issubclass(kind, dict) else value)

    def _save_each(self, values: Any) -> None:
        for value in values:
            if type(value) not in NUMBERS:
                self._save(value)

    def _of_kinds(self, kinds: set[type]) -> list[Any]:
        return [thing for kind in kinds for thing in self._by_kind[kind]]

    def _save_holders(self, kinds: set[type], stateful_kinds: set[type], has_loose_tensors: bool) -> None:
        """Save the dict and list entries that hold saved tensors, and the counters of user-defined classes.

        The entries undo `shadow[name] = ...`. The counters are the numbers on an object that holds a model, an
        optimizer or such a container, as a hand-written average or schedule does.
        """
        containers = filter(None, self._of_kinds({dict, list})) if has_loose_tensors else ()
        holders = {id(each): each for each in containers if self._holds_a_tensor(each)}
        for key, holder in holders.items():
            if key not in self._containers:
                entries = list(holder.items() if type(holder) is dict else enumerate(holder))
                self._entries += [(holder, place, value) for place, value in entries if self._is_saved(value)]
        other_kinds = {kind for kind in kinds - stateful_kinds - self._tensor_kinds if _is_plain_class(kind)}
        for attributes in map(vars, self._of_kinds(other_kinds)):
            values = list(attributes.values())
            if any(type(v) in stateful_kinds or (type(v) in (dict, list) and id(v) in holders) for v in values):
                self._entries += [(attributes, name, v) for name, v in attributes.items() if type(v) in NUMBERS]

    def _holds_a_tensor(self, container: Any) -> bool:
        values = container.values() if type(container) is dict else container
        return not self._tensor_kinds.isdisjoint(map(type, values)) and any(map(self._is_saved, list(values)))

    def _is_saved(self, value: Any) -> bool:
        return type(value) in self._tensor_kinds and id(value) in self._tensors


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data = tensor, tensor.data  # `model.half()` replaces a parameter's `.data`
        self._values = local_part(tensor).detach().to("cpu", copy=True)
        self._requires_grad, self._gradient = tensor.requires_grad, tensor.grad

    def restore_values(self) -> None:
        part = local_part(self._data)
        if part.layout != torch.strided or not torch.equal(part.cpu(), self._values) and _is_writable(part):
            part.copy_(self._values)
        if local_part(self._tensor) is self._tensor and not self._tensor.is_inference():
            self._tensor.data = self._data

    def restore_gradient(self) -> None:
        if grad_fn(self._tensor) is not None:  # it was changed in place by a value with a graph
            self._tensor.detach_()
        if self._tensor.requires_grad != self._requires_grad:
            self._tensor.requires_grad_(self._requires_grad)
        if self._tensor.grad is not self._gradient:
            self._tensor.grad = self._gradient


def _is_readable(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and is_plain(local_part(tensor)) and tensor.is_leaf


def _is_writable(tensor: Tensor) -> bool:
    """Return whether a tensor can be written. An expanded one can't, and is put back through its base."""
    is_expanded = any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return not is_expanded and not tensor.is_inference()


def _is_lazy(thing: object) -> bool:
    return isinstance(thing, nn.modules.lazy.LazyModuleMixin) and thing.has_uninitialized_params()  # type: ignore[misc]


def _is_plain_class(kind: type) -> bool:
    """Return whether its instances have attributes that can be read without running any code of theirs."""
    has_no_hook = kind.__getattribute__ is object.__getattribute__
    has_a_dict = any(type(vars(base).get("__dict__")) is GetSetDescriptorType for base in kind.__mro__)
    return has_no_hook and has_a_dict and str(kind.__module__).partition(".")[0] not in SKIPPED_PACKAGES
