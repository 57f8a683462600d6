"""Follow every storage that an operation allocates, until it dies."""

import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.multiprocessing.reductions import rebuild_tensor

from accumlab._device import AllocatorPeak
from accumlab._modules import ModuleLog, require_model
from accumlab._text import format_bytes
from accumlab._torch_private import (
    IN_PLACE_ON_A_LIST,
    DispatchMode,
    dense_parts,
    in_backward,
    is_composite,
    run_as_its_parts,
    running_node,
    tensors_in,
)
from accumlab.memory.trace import MemoryTrace

# These functions allocate a storage without a dispatched operation, and then attach it to a tensor. The last one
# receives batches from a DataLoader's workers.
_REBUILDERS = (Tensor.__deepcopy__.__code__, torch.load.__code__, rebuild_tensor.__code__)
_USES_ONLY_METADATA = re.compile(r"\w+_like\.|new_")  # operations that use only a tensor's shape, dtype or device


@contextmanager
def track_memory(
    device: str | torch.device | None = None, limit: float | None = None, *, model: nn.Module | None = None
) -> Iterator[MemoryTrace]:
    """Count the bytes of the tensors allocated inside the block, on `device` or (None) on all, `meta` included.

    With `limit`, in bytes, the operation that goes over it raises `torch.OutOfMemoryError`. With `model`, each
    tensor is put down to the module that made it. Scratch space inside an operation and tensors made by other Python
    threads are not seen.

    >>> with accumlab.track_memory() as trace:
    ...     total = torch.ones(1000).sum()
    >>> trace.peak_bytes, trace.live_bytes
    (4004, 4)
    """
    if limit is not None and (isinstance(limit, str) or not limit >= 0):
        raise ValueError(f"limit={limit!r} is not a size; pass a number of bytes, such as 50e6, or None")
    require_model(model)
    where = None if device is None else torch.device(device)
    trace = MemoryTrace(has_modules=model is not None)
    counter = _Counter(trace, where, limit)
    if model is not None:
        counter.modules.name(model)
    try:
        with counter, nullcontext() if model is None else counter.modules.following():
            yield trace
    finally:
        counter.storages.clear()  # drops the callbacks, so that later releases leave the trace as it ended
        trace.allocator_peak_bytes = counter.allocator.stop() if counter.allocator else None


class _NumpyBuffer:
    """Represents one block of memory that NumPy owns, however many storages share it."""


class _Counter(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: MemoryTrace, device: torch.device | None, limit: float | None) -> None:
        super().__init__()
        self.trace, self.device, self.limit = trace, device, limit
        self.modules = ModuleLog()
        self.storages: dict[int, tuple[weakref.ref[Any], str, int, str | None]] = {}
        self.allocator = AllocatorPeak.start(device)
        # Each `from_numpy` makes a new storage for the same memory. That is counted once, while any of them lives.
        self.arrays: weakref.WeakValueDictionary[int, _NumpyBuffer] = weakref.WeakValueDictionary()  # by address
        self.array_of: weakref.WeakKeyDictionary[torch.UntypedStorage, _NumpyBuffer] = weakref.WeakKeyDictionary()
        self.lock = threading.RLock()  # on a GPU, backward has threads of its own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper subclass comes back as operations on its plain tensors
        kwargs = kwargs or {}
        # A composite operation is normally decomposed before it gets here, but not in inference mode.
        if torch.is_inference_mode_enabled() and is_composite(func):
            with self:
                return run_as_its_parts(func, *args, **kwargs)
        inputs = tensors_in((args, kwargs))
        # torch.tensor and from_numpy allocate without a dispatched operation, then pass the result to lift_fresh.
        fresh = func is torch.ops.aten.lift_fresh.default
        before = {} if fresh else {id(storage): (storage, storage.nbytes()) for storage in self._storages(inputs)}
        if not (func is torch.ops.aten.set_.source_Storage_storage_offset and _is_rebuilding()):
            before.update((id(arg), (arg, arg.nbytes())) for arg in args if isinstance(arg, torch.UntypedStorage))

        result = func(*args, **kwargs)
        # Under a dispatch mode these don't bump versions, so autograd would miss an update of a saved weight.
        if IN_PLACE_ON_A_LIST.match(func.__name__):
            increment_version(args[0])

        kind = "activations" if _is_recorded(func, inputs) else "gradients" if in_backward() else "other"
        for storage in self._storages(tensors_in(result)):
            key, size = id(storage), storage.nbytes()
            known = self.storages.get(key)
            if known and size == known[2] or not known and key in before and size <= before[key][1]:
                continue  # a view, or a change in place
            if fresh and not storage.resizable():
                self._count_array(storage, kind, func)
            else:
                self._count(storage, known[1] if known else kind, size, func)
        return result

    def _count_array(self, storage: torch.UntypedStorage, kind: str, func: Any) -> None:
        array = self.array_of[storage] = self.arrays.setdefault(storage.data_ptr(), _NumpyBuffer())
        if id(array) not in self.storages or self.storages[id(array)][2] < storage.nbytes():
            self._count(array, kind, storage.nbytes(), func)

    def _storages(self, tensors: list[Tensor]) -> Iterator[torch.UntypedStorage]:
        for tensor in tensors:
            wanted, found = self.device, tensor.device
            if wanted is None or found.type == wanted.type and wanted.index in (None, found.index or 0):
                yield from (part.untyped_storage() for part in dense_parts(tensor))

    def _count(self, storage: torch.UntypedStorage | _NumpyBuffer, kind: str, size: int, func: Any) -> None:
        key = id(storage)
        with self.lock:
            self._release(key)
            if self.limit is not None and self.trace.live_bytes + size > self.limit:
                raise torch.OutOfMemoryError(
                    f"out of memory: {func} tried to allocate {format_bytes(size)} with "
                    f"{format_bytes(self.trace.live_bytes)} in use, and track_memory's limit is "
                    f"{format_bytes(self.limit)}. Use a smaller micro-batch, or raise the limit."
                )
            module = self._module()
            self.storages[key] = (weakref.ref(storage, lambda _: self._release(key)), kind, size, module)
            self.trace._add(kind, size, module)
            if self.allocator and self.trace.live_bytes == self.trace.peak_bytes:
                self.allocator.read()

    def _module(self) -> str | None:
        """Return the module that a new tensor counts towards.

        In backward, that is the module that made the running node, unless a checkpoint is recomputing a module.
        """
        if not self.trace.has_modules:
            return None
        node = running_node()
        if node is None or self.modules.current is not None:
            return self.modules.current
        return self.modules.maker_of(node)

    def _release(self, key: int) -> None:
        with self.lock:
            if known := self.storages.pop(key, None):
                self.trace._add(known[1], -known[2], known[3])


def _is_recorded(func: Any, inputs: list[Tensor]) -> bool:
    """Return whether an operation belongs to a graph.

    `zeros_like(weight)` doesn't. `empty_like(hidden)` may, because that is how dropout makes the mask that it saves.
    """
    tracked = [tensor for tensor in inputs if tensor.requires_grad] if torch.is_grad_enabled() else []
    return any(not (tensor.is_leaf and _USES_ONLY_METADATA.match(func.__name__)) for tensor in tracked)


def _is_rebuilding() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code not in _REBUILDERS:
        frame = frame.f_back
    return frame is not None
