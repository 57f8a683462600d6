"""Read a tensor, whole or sharded, and reduce it to a sketch."""

import functools

import numpy as np
import torch
from torch import Tensor

from accumlab._torch_private import local_part
from accumlab.tools.verifier.runs import Sketch

SKETCH_SIZE = 512  # a smaller tensor is its own sketch. For a larger one, a distance comes out to within about 3%
ROWS = 512  # of SKETCH_SIZE numbers, taken at a time


def is_sharded(tensor: Tensor) -> bool:
    return local_part(tensor) is not tensor


def flat(tensor: Tensor) -> Tensor:
    """Return all its numbers, in float32 or float64. For a sharded tensor, every rank has to make this call."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))


def numpy_copy(tensor: Tensor) -> np.ndarray:
    """Return a copy. A storage that NumPy has seen can't be resized, which is how FSDP frees its own."""
    return tensor.detach().to("cpu", copy=True).numpy()


def sketch(tensor: Tensor) -> Sketch:
    """Give each number a random sign, and add it to one of SKETCH_SIZE totals. Lengths and angles survive that."""
    numbers = flat(tensor)
    if len(numbers) <= SKETCH_SIZE:
        return numpy_copy(numbers).astype(np.float64)
    signs = _signs(numbers.device)
    totals = []
    for block in numbers.split(ROWS * SKETCH_SIZE):
        if len(block) % SKETCH_SIZE:
            block = torch.nn.functional.pad(block, (0, -len(block) % SKETCH_SIZE))
        rows = block.view(-1, SKETCH_SIZE)
        totals.append((rows * signs[: len(rows)]).sum(0))
    by_block = torch.stack(totals).cpu().numpy().astype(np.float64)
    with np.errstate(invalid="ignore"):
        return (by_block * _random_signs(1, len(totals))).sum(0)


def epsilon(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() or tensor.is_complex() else 0.0


def gradient_sketch(parameter: Tensor) -> Sketch:
    """Return the sketch of a parameter's gradient, or zeros if it has none."""
    if parameter.grad is not None:
        return sketch(parameter.grad)
    return np.zeros(min(SKETCH_SIZE, parameter.numel() * (2 if parameter.is_complex() else 1)))


@functools.cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(_random_signs(0, ROWS)).float().to(device)


@functools.lru_cache(maxsize=64)
def _random_signs(seed: int, rows: int) -> np.ndarray:
    return np.random.Generator(np.random.PCG64(seed)).choice([-1.0, 1.0], (rows, SKETCH_SIZE))
