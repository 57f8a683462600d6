"""The shapes of the functions that users hand to accumlab."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from torch import Tensor, nn

Batch = Any
LossFn = Callable[[Any, Batch], Tensor]  # the ordinary mean loss of a batch
Count = Callable[[Batch], SupportsFloat]  # what that mean was taken over
Scheme = Callable[[nn.Module, LossFn, Sequence[Batch], Count], object]  # leaves a window's gradient in .grad
Encode = Callable[[Any, Batch], Tensor | Sequence[Tensor]]  # one row a sample
JointLoss = Callable[..., Tensor]
