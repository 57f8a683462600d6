"""What several parts need to know about a model, a loss and the functions that users pass in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accumlab._torch_private import BatchNorm

Batch = Any
LossFn = Callable[[Any, Batch], Tensor]  # the ordinary mean loss of a batch
Count = Callable[[Batch], SupportsFloat]  # what that mean was taken over
Scheme = Callable[[nn.Module, LossFn, Sequence[Batch], Count], object]  # leaves a window's gradient in .grad
Encode = Callable[[Any, Batch], Tensor | Sequence[Tensor]]  # one row a sample
TermsFn = Callable[[Any, Batch], Mapping[Any, Any]]  # several means by name: tensors, or numbers to report
TermsCount = Callable[[Batch], Mapping[Any, SupportsFloat]]
JointLoss = Callable[..., Tensor]

HALF = {torch.bfloat16: "bfloat16", torch.float16: "float16"}  # the half-precision types, with their names


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def has_weights(module: nn.Module) -> bool:
    """Return whether a module has parameters. Losses and metrics are modules too, but not models."""
    return next(nn.Module.parameters(module), None) is not None


def parameters_of(owner: Any) -> list[Tensor]:
    """Return the parameters of a module, an optimizer, or an optimizer's wrapper such as Accelerate's."""
    if isinstance(owner, nn.Module):
        return list(nn.Module.parameters(owner))
    return [parameter for group in getattr(owner, "param_groups", ()) for parameter in group["params"]]


def wraps_another(optimizer: Optimizer) -> bool:
    """Return whether the optimizer wraps another. A wrapper may accumulate or divide, so watch the inner one."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return any(list(map(id, parameters_of(other))) == list(map(id, parameters_of(optimizer))) for other in inner)


def has_its_own_step(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's step is not torch's, and so may do anything to the gradient."""
    return not type(optimizer).step.__module__.startswith("torch.")


def scalar(loss: Any, source: str = "loss_fn") -> Tensor:
    """Return the loss as a tensor without dimensions, or raise an error that names its `source`."""
    if isinstance(loss, Tensor) and loss.ndim == 0:
        return loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(f"{source} must return the mean loss as a scalar tensor, not {describe_value(loss)}")
    return loss.reshape(())


def describe_value(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
