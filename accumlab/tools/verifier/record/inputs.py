"""Fingerprint the samples in a call's arguments, so that padding changes nothing."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accumlab._nodes import is_leaf, op_of, walk
from accumlab._torch_private import is_plain, saved_value
from accumlab.tools.verifier.record.sketch import numpy_copy
from accumlab.tools.verifier.runs import Input

PROJECTIONS = 4  # for each row. Two different rows hardly ever agree in all of them
MOST_INTEGERS = 2**22  # more than this would make the record large, and get fingerprints as floats do
MOST_TENSORS = 4096  # in one call, to bound the time that a long list takes
MOST_ROWS_ACROSS = 4096  # a longer second axis is not a batch
# Operations through which samples meet weights, and the names under which they save their operands.
WITH_WEIGHTS = ("Mm", "Addmm", "Mv", "Addmv", "Bmm", "Convolution", "Embedding")
OPERANDS = ("self", "other", "mat", "mat1", "mat2", "input", "indices")


def named_tensors(value: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested mappings, lists, tuples and dataclasses, each with its path."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth:
        for key, part in _parts(value):
            yield from named_tensors(part, f"{path}.{key}", depth - 1)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def from_arguments(model: str, args: Sequence[Any], kwargs: Mapping[str, Any], call: int) -> list[Input]:
    tensors = named_tensors({**dict(enumerate(args)), **kwargs})
    data = ((path, tensor) for path, tensor in tensors if _is_data(tensor))
    return [_fingerprint(model + path, tensor, call) for path, tensor in itertools.islice(data, MOST_TENSORS)]


def from_graph(roots: Sequence[Any], call: int) -> list[Input]:
    """Return the constants that backward will multiply with. They are the samples of a model that is no module."""
    found = []
    for node in walk(getattr(root, "grad_fn", None) for root in roots):
        operation = op_of(node)
        scales_a_weight = operation == "Mul" and any(is_leaf(parent) for parent, _ in node.next_functions)
        if operation not in WITH_WEIGHTS and not scales_a_weight:
            continue
        for name in OPERANDS:
            tensor = saved_value(node, name)
            if isinstance(tensor, Tensor) and not tensor.requires_grad and _is_data(tensor):
                found.append(_fingerprint(f"{operation}.{name}", tensor, call))
    return found


def _is_data(tensor: Tensor) -> bool:
    is_readable = is_plain(tensor) and tensor.layout == torch.strided and tensor.ndim > 0 and tensor.numel() > 0
    return is_readable and tensor.grad_fn is None and not isinstance(tensor, nn.Parameter)


def _fingerprint(channel: str, tensor: Tensor, call: int) -> Input:
    shape, tensor = tuple(tensor.shape), tensor.detach().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() and tensor.ndim <= 3 and tensor.numel() <= MOST_INTEGERS:
        return Input(channel, shape, call, integers=numpy_copy(tensor).astype(np.int64))
    numbers = tensor.float().nan_to_num(0.0, 0.0, 0.0).numpy()
    with np.errstate(all="ignore"):
        # A lone sample may come without a batch axis.
        fingerprints = {0: _projections(numbers), None: _projections(numbers[None])}
        if len(shape) > 1 and shape[1] <= MOST_ROWS_ACROSS:
            fingerprints[1] = _projections(np.moveaxis(numbers, 1, 0))
        unpadded = _unpadded(numbers.reshape(len(numbers), -1))
    is_two_valued = bool(((numbers == numbers.min()) | (numbers == numbers.max())).all())
    return Input(channel, shape, call, fingerprints=fingerprints, unpadded=unpadded, is_two_valued=is_two_valued)


def _projections(rows: np.ndarray) -> np.ndarray:
    """Return random projections of each row, then its length. Zeros added at the end of an axis change neither."""
    if rows.ndim == 1:
        rows = rows[:, None]
    projected = rows @ _weights(0, rows.shape[-1])
    for level in range(1, rows.ndim - 1):
        projected = (projected * _weights(level, projected.shape[-2])).sum(-2)
    lengths = np.sqrt(np.square(rows).sum(tuple(range(1, rows.ndim))))
    return np.column_stack([projected, lengths])


def _unpadded(rows: np.ndarray) -> np.ndarray:
    """Return statistics of each row without its padding, which is any value that it begins or ends with twice."""
    for end, beside in ((0, 1), (-1, -2)) if rows.shape[1] > 1 else ():
        is_padded = rows[:, end] == rows[:, beside]
        if (is_padded & (rows[:, end] != 0)).any():
            rows = np.where(is_padded[:, None] & (rows == rows[:, [end]]), 0, rows)
    return np.column_stack([rows.sum(1), rows.max(1).clip(0), rows.min(1).clip(None, 0), np.linalg.norm(rows, axis=1)])


@functools.lru_cache(maxsize=256)
def _weights(level: int, size: int) -> np.ndarray:
    """Return the projections' random weights. A longer axis gets the same ones as a shorter one, and then more."""
    return np.random.Generator(np.random.PCG64(level)).standard_normal((size, PROJECTIONS), dtype=np.float32)
