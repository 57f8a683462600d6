"""Measure each trained tensor and its `.grad`, because code can change them without any known call."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accumlab._torch_private import dense_parts, is_plain, norms, unobserved, version
from accumlab.trace.log import LONGEST_WINDOW, UNKNOWN_AMOUNT, Amount, Backward, GradChange
from accumlab.trace.places import Site

MOST_CLEARED, MOST_CHANGES = 16, 64  # kept for one `.grad`, to bound the memory; a finding needs only a few of them
LARGE, SAMPLE = 16384, 2048  # to save time, a large tensor's norm is taken over a sample of its elements
FEW_VALUES = 4  # a gradient with no more numbers than this is short enough to show in full

read_grad = Tensor.grad.__get__  # type: ignore[union-attr]  # reading `.grad` itself would emit an event


class CannotRecord(Exception):
    """Going on could crash the interpreter, or make the log mislead. The argument says why."""


class LastStep(NamedTuple):
    """The latest step that changed a parameter."""

    sequence_number: int  # autograd's next one, at that time
    who: str
    site: Site


class ParamState:
    """What is known of one trained tensor and its `.grad`. It keeps neither of them alive."""

    def __init__(self, reference: "weakref.ref[Tensor]", number: int) -> None:
        self.tensor, self.number = reference, number
        self.is_parameter = isinstance(reference(), torch.nn.Parameter)
        self.optimizers: set[int] = set()
        self.half: str | None = None  # the 16-bit type that its `.grad` would have if `verify` hadn't widened it

        # What the gradient is made of.
        self.unstepped: deque[Backward] = deque(maxlen=LONGEST_WINDOW)  # in `.grad`, and not stepped yet
        self.stepped: dict[int | None, tuple[Backward, Backward]] = {}  # the first and last that an optimizer has used
        self.cleared: deque[Backward] = deque(maxlen=MOST_CLEARED)  # since the last step
        self.changes: deque[GradChange] = deque(maxlen=MOST_CHANGES)
        self.last_step: LastStep | None = None
        self.read = False  # by code outside torch, since the last step; only a Parameter's reads are seen
        self.refused = False  # a GradScaler skipped the gradient that is in it

        # What was last measured. Version counters miss what is done through `.data`, so once the user's code
        # may have had the gradient in hand, norms are taken every time.
        self.is_user_accessed = not self.is_parameter
        self.grad_norm: float | None = None
        self.grad_mark: tuple[int, int] | None = None
        self.total: Amount | None = None  # only for a detailed log
        self.value_version: int | None = None
        self.value_norm: float | None = None
        self.is_inherited = False  # its `.grad` holds gradient from before the recording
        self.sampled = True  # False if a sample of the gradient can be all zeros, as in an embedding

    @property
    def is_trained(self) -> bool:
        return self.is_parameter or bool(self.optimizers)

    @property
    def grad(self) -> Tensor | None:
        """The live `.grad`, read without an event."""
        tensor = self.tensor()
        return read_grad(tensor) if tensor is not None and tensor.is_leaf else None

    @property
    def has_grad(self) -> bool:
        return self.grad_norm is not None

    def mark_user_accessed(self, is_read: bool, measure_value: bool) -> None:
        """Note that the user's code has read or set `.grad`. Code that reads a gradient may use it without a step."""
        if measure_value and not self.is_user_accessed and (tensor := self.tensor()) is not None:
            (self.value_norm,) = norms_of([tensor])
        self.is_user_accessed = True
        if is_read and self.unstepped:
            self.read = True
            if not self.unstepped[-1].read:
                for call in self.unstepped:
                    call.read = True

    def forget_gradient(self) -> None:
        self.unstepped.clear()
        self.stepped.clear()
        self.changes.clear()
        self.refused = self.is_inherited = False


class ParamChange(NamedTuple):
    """How a parameter differs from when it was last measured."""

    param: ParamState
    old_norm: float
    cleared: bool
    written: bool
    moved: bool = False  # its value, while gradient was in it

    @property
    def ratio(self) -> float:
        """The gradient's new length over its old."""
        return self.param.grad_norm / self.old_norm if self.param.grad_norm and self.old_norm else math.nan


def measure_in_full(params: Iterable[ParamState]) -> list[ParamChange]:
    """Read all the numbers of each `.grad` that may have changed, and return those whose total has."""
    differences = []
    for param in params:
        if param.tensor() is None:
            continue
        grad, before = param.grad, param.total
        mark = None if grad is None else (id(grad), version(grad))
        # A small one is read every time, because the code may hold it from before the recording.
        if mark != param.grad_mark or grad is not None and (param.is_user_accessed or grad.numel() <= LARGE):
            param.grad_mark, param.total = mark, None if grad is None else amount_of(grad)
            param.grad_norm = norm = param.total.norm if param.total else None
            if repr(param.total) != repr(before):  # as text, so that a NaN equals itself
                differences.append(ParamChange(param, before.norm if before else 0.0, not norm, bool(norm)))
    return differences


def amount_of(tensor: Tensor) -> Amount:
    """Measure a tensor, out of sight of `track_memory` and the like."""
    if not is_plain(tensor):
        return UNKNOWN_AMOUNT
    with unobserved(), torch.no_grad():
        numbers = dense_parts(tensor.coalesce() if tensor.is_sparse else tensor)[-1]
        is_few = numbers is tensor and tensor.numel() <= FEW_VALUES and not tensor.is_complex()
        wide = numbers if numbers.dtype in (torch.float32, torch.float64) or numbers.is_complex() else numbers.float()
        return Amount(float(wide.norm()), tuple(tensor.flatten().tolist()) if is_few else None)


def measure_samples(params: Iterable[ParamState]) -> list[ParamChange]:
    """Take the norms of the weights and gradients that may have changed, all at once, and say how they have."""
    due, wanted = [], []
    for param in params:
        if (tensor := param.tensor()) is None:
            continue
        grad = read_grad(tensor)
        mark = None if grad is None else (id(grad), version(grad))
        if param.is_user_accessed or mark != param.grad_mark or version(tensor) != param.value_version:
            due.append((param, tensor, grad, mark))
            if grad is not None and (param.is_user_accessed or mark != param.grad_mark):
                wanted.append(grad)
            if param.is_user_accessed:
                wanted.append(tensor)
    numbers = iter(norms_of(wanted))
    return [_difference(*job, numbers) for job in due]


def _difference(
    param: ParamState, tensor: Tensor, grad: Tensor | None, mark: tuple[int, int] | None, numbers: Iterator[float]
) -> ParamChange:
    """Bring one parameter up to date. `numbers` has the norms that were taken for it."""
    old, replaced = param.grad_norm, mark != param.grad_mark
    if grad is None:
        param.grad_norm = None
    elif param.is_user_accessed or replaced:
        param.grad_norm = _unless_missed(next(numbers), param, grad)
    differs = replaced or not _same(old, param.grad_norm)
    moved = version(tensor) != param.value_version
    if param.is_user_accessed:
        before, param.value_norm = param.value_norm, next(numbers)
        moved |= before is not None and not _same(before, param.value_norm)
    param.grad_mark, param.value_version = mark, version(tensor)
    cleared = old is not None and not param.grad_norm and differs
    return ParamChange(param, old or 0.0, cleared, bool(param.grad_norm) and differs, moved and old is not None)


def _same(a: float | None, b: float | None) -> bool:
    return a == b or a != a and b != b  # NaN stays NaN


def _unless_missed(norm: float, param: ParamState, grad: Tensor) -> float:
    """Return the norm, taken again in full if the sample may have missed all of a mostly empty gradient."""
    if grad.numel() > LARGE and (not param.sampled or norm == 0):
        (norm,) = norms_of([grad], sampled=False)
        param.sampled = param.sampled and not norm
    return norm


def norms_of(tensors: Sequence[Tensor], sampled: bool = True) -> list[float]:
    """Return each tensor's norm. If all are on one GPU, that takes one transfer."""
    if not tensors:
        return []
    with torch.no_grad():
        scalars = norms([_readable(tensor, sampled) for tensor in tensors])
        if scalars[0].is_cpu or len({scalar.device for scalar in scalars}) > 1:
            return [scalar.item() for scalar in scalars]
        return torch.stack(list(scalars)).tolist()


def require_readable(tensor: Tensor) -> None:
    if not is_plain(tensor):
        kind = type(tensor).__name__
        raise CannotRecord(f"a trained {kind} is sharded, wrapped or offloaded (as under FSDP), and can't be read")


def _readable(tensor: Tensor, sampled: bool) -> Tensor:
    require_readable(tensor)
    if tensor.layout is not torch.strided:
        tensor = dense_parts(tensor)[-1]
    if sampled and tensor.numel() > LARGE and tensor.is_contiguous():
        tensor = tensor.view(-1)[:: (tensor.numel() // SAMPLE) | 1]
    return tensor if tensor.element_size() >= 4 else tensor.float()
