"""What a training loop does, as typed events, and who has subscribed to them.

`hooks.hooks_installed` emits torch's calls, and `exact` its own. An event holds live objects: don't keep one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

NO_LIMIT = 1e9  # a clip to a limit this high is the usual way to measure the norm, and clips nothing


class OptimizerMade(NamedTuple):
    optimizer: "Optimizer"


class BackwardBegins(NamedTuple):
    """The autograd engine is about to run. It `writes` to `.grad` unless it is `autograd.grad`."""

    roots: Sequence[Any]  # tensors, or gradient edges
    seeds: Sequence[Any]
    inputs: Sequence[Any]
    writes: bool
    outermost: bool  # False inside another, as with a reentrant checkpoint


class BackwardEnds(NamedTuple):
    outermost: bool
    retained: bool
    error: BaseException | None


class StepBegins(NamedTuple):
    """An optimizer is about to step. With a closure, the gradient is made between this and `StepEnds`."""

    optimizer: "Optimizer"
    has_closure: bool


class StepEnds(NamedTuple):
    optimizer: "Optimizer"
    has_closure: bool
    outermost: bool  # False inside another optimizer's step, or inside backward


class GradsCleared(NamedTuple):
    parameters: list["Tensor"]


class ClipBegins(NamedTuple):
    parameters: list["Tensor"]


class ClipEnds(NamedTuple):
    parameters: list["Tensor"]
    limit: Any  # a number or a tensor
    norm: "Tensor | None"  # the gradient's before the clip; None for a clip by value


class LossScaled(NamedTuple):
    scaled: Any  # what GradScaler.scale returned
    scale: float


class UnscaleBegins(NamedTuple):
    parameters: list["Tensor"]


class UnscaleEnds(NamedTuple):
    parameters: list["Tensor"]


class ScalerStepBegins:
    """`GradScaler.step` was called. After an overflow, no `StepBegins` follows."""


class ScalerStepEnds(NamedTuple):
    parameters: list["Tensor"]


class ScalerUpdated:
    """`GradScaler.update` has run."""


class ScalerFailed(NamedTuple):
    error: Exception


class SchedulerStepped(NamedTuple):
    scheduler: Any


class BatchNormRan(NamedTuple):
    """A BatchNorm layer is about to use the batch's statistics."""

    layer: "nn.Module"
    samples: int


class ChangedInPlace(NamedTuple):
    """The user's own code is about to call an in-place method."""

    tensor: "Tensor"
    method: str
    file: str
    line: int


class GradUsed(NamedTuple):
    """Code outside torch is about to read or to set a Parameter's `.grad`."""

    parameter: "Tensor"
    is_read: bool
    file: str
    line: int


class LoaderBegins:
    """A DataLoader begins an epoch."""


class DdpForwardBegins(NamedTuple):
    will_synchronize: bool


class NoSyncUsed:
    """DDP's `no_sync` was called."""


class WeightWidened(NamedTuple):
    """`verify` has made a weight float32, whose `.grad` the program keeps in the half precision `dtype`."""

    weight: "Tensor"
    dtype: str


class StaleCastsUsed(NamedTuple):
    """If `verify` had left autocast on, this forward pass would have used old copies of this many weights."""

    weights: int


class ExactWindowBegins:
    """The backward passes from here to `ExactWindowEnds` add up to the big batch's, however they look."""


class ExactWindowEnds:
    """The window that `ExactWindowBegins` announced is over."""


Handlers = dict[type, Callable[[Any], None]]
_subscribers: list[Handlers] = []


@contextmanager
def subscribed(handlers: Handlers) -> Iterator[None]:
    """Call `handlers[type(event)]` for each event in the block. What a handler raises reaches the loop."""
    _subscribers.append(handlers)
    try:
        yield
    finally:
        _subscribers[:] = [other for other in _subscribers if other is not handlers]


@contextmanager
def muted() -> Iterator[None]:
    """Emit no event during the block, whose work is no part of the loop."""
    subscribers, _subscribers[:] = _subscribers[:], []
    try:
        yield
    finally:
        _subscribers[:] = subscribers


def has_subscribers() -> bool:
    return bool(_subscribers)


def emit(event: object) -> None:
    """Pass the event to each subscriber, in the order in which they subscribed."""
    for handlers in tuple(_subscribers):  # a copy, because a handler may end a subscription
        if handler := handlers.get(type(event)):
            handler(event)


@contextmanager
def exact_window() -> Iterator[None]:
    """Say that the backward passes in the block add up to the big batch's."""
    emit(ExactWindowBegins())
    try:
        yield
    finally:
        emit(ExactWindowEnds())
