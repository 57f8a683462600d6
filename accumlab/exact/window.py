"""Cut a loader into windows, and notice when a micro-batch that a window holds is changed in place."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accumlab._torch_private import is_plain, tensors_in
from accumlab._training import Batch
from accumlab.exact.errors import NotExactError

T = TypeVar("T")
_SIMPLE = {int, float, str, bool, bytes, type(None)}


def windows(loader: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` micro-batches from `loader`. The last list may be shorter: it is never dropped.

    >>> list(accumlab.windows(range(5), 2))
    [[0, 1], [2, 3], [4]]
    """
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"a window of {size!r} micro-batches is not possible; pass a whole number, 1 or more")
    batches = iter(loader)
    if size == 1 or type(loader) in (list, tuple):  # nothing can be overwritten
        return iter(lambda: list(islice(batches, operator.index(size))), [])
    return iter(lambda: _draw(islice(batches, operator.index(size))), [])


def as_list(window: Iterable[Batch]) -> list[Batch]:
    """Return the window's micro-batches, or raise if it is empty or is a single batch."""
    if type(window) is not list and isinstance(window, Tensor | Mapping):
        raise TypeError("the window must be a list of micro-batches, and this looks like one batch; pass [batch]")
    batches = list(window) if type(window) in (list, tuple) else _draw(iter(window))
    if not batches:
        raise ValueError("the window is empty; pass at least one micro-batch")
    return batches


def tensors_of(batch: Batch) -> list[Tensor]:
    return tensors_in(dict(batch) if isinstance(batch, Mapping) else batch)


def lengths_in(batch: Batch) -> set[int]:
    """Return the lengths of the batch's tensors. One of them is usually its number of samples."""
    return {len(tensor) for tensor in tensors_of(batch) if tensor.ndim}


def _draw(source: Iterator[T]) -> list[T]:
    """Read all micro-batches, and raise if the loader overwrites the first, which it would reuse soonest."""
    batches = list(islice(source, 1))
    first = BatchSnapshot(batches[0] if batches else None)
    for most in (1, None):  # after the second too, in case the last micro-batch happens to equal the first
        batches += (drawn := list(islice(source, most)))
        if drawn and first.has_changed():
            raise NotExactError(
                "the loader reuses a buffer: it overwrote the window's first micro-batch while making a later one. "
                "Have it yield copies, such as tensor.clone(), in a new tuple or dict"
            )
    return batches


class BatchSnapshot:
    """A copy of a batch's values. It is by value, because a change through NumPy or `.data` leaves no other trace."""

    def __init__(self, batch: Batch) -> None:
        self.arrays: list[tuple[Any, Any]] = []  # each with its copy
        self.containers: list[tuple[Any, Any]] = []
        stack, seen = [batch], set()
        while stack:
            value = stack.pop()
            if type(value) not in _SIMPLE and id(value) not in seen:
                seen.add(id(value))
                stack += self._note(value)

    def _note(self, value: Any) -> list[Any]:
        """Copy a value if it can be changed in place, and return the values inside it."""
        if isinstance(value, Tensor):
            if is_plain(value):
                self.arrays.append((value, value.detach().clone()))
        elif isinstance(value, dict | list | tuple):
            if not isinstance(value, tuple):
                self.containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            return list(_items(value))
        elif hasattr(value, "__array_interface__") and hasattr(value, "shape"):
            self.arrays.append((value, value.copy()))
        elif _is_a_record(value):
            return [vars(value)]
        return []

    def has_changed(self) -> bool:
        return not (all(identical(*pair) for pair in self.arrays) and all(_same(*pair) for pair in self.containers))

    def restore(self) -> None:
        for array, copy in self.arrays:
            if array.shape != copy.shape:
                raise NotExactError("a batch's shape was changed in place, so its pass can't be repeated: copy it")
            if not identical(array, copy):
                (array.detach() if isinstance(array, Tensor) else array)[...] = copy
        for container, copy in self.containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(copy)


def identical(a: Any, b: Any) -> bool:
    """Return whether two tensors or NumPy arrays are equal. NaN equals NaN."""
    if not isinstance(a, Tensor):
        return a.tobytes() == b.tobytes()
    if a.layout != torch.strided:
        return identical(a.to_dense(), b.to_dense())
    return torch.equal(a, b) or a.shape == b.shape and bool(((a == b) | a.isnan() & b.isnan()).all())


def _is_a_record(value: Any) -> bool:
    """Return whether an object holds a batch's fields. Others, such as a data set or a tokenizer, may be huge."""
    is_batch = isinstance(value, Mapping | SimpleNamespace) or is_dataclass(value) or hasattr(value, "to")
    return is_batch and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _same(container: Any, copy: Any) -> bool:
    return len(container) == len(copy) and all(map(operator.is_, _items(container), _items(copy)))
