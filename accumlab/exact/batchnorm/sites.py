"""One BatchNorm call of the forward pass, and the four averages a channel that tie the window's samples together."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accumlab._device import widest_float
from accumlab.exact.errors import NotExactError
from accumlab.exact.ranks import Ranks

_SIGNATURE = inspect.signature(F.batch_norm)
_DEFAULTS = {name: parameter.default for name, parameter in _SIGNATURE.parameters.items()}
_KERNEL_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
_DIFFERENTIATE = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


@dataclass(frozen=True)
class Call:
    """The arguments of `F.batch_norm`, without the input."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float


class Intercept(TorchFunctionMode):
    """Hands `handle` each call that normalises with a batch's own statistics. It patches no module."""

    def __init__(self, handle: Callable[[Tensor, Call], Tensor]) -> None:
        super().__init__()
        self.handle = handle
        self.statistics_read: set[int] = set()  # ids of the running means that eval-mode calls used

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm or func is torch.batch_norm:
            names = _DEFAULTS if func is F.batch_norm else _KERNEL_ORDER
            given = {**_DEFAULTS, **dict(zip(names, args, strict=False)), **kwargs}
            if given["training"]:
                return self.handle(given["input"], Call(*(given[name] for name in Call.__annotations__)))
            self.statistics_read.add(id(given["running_mean"]))
        elif func is torch.native_batch_norm:
            raise NotExactError("torch.native_batch_norm can't be accumulated exactly: call F.batch_norm instead")
        elif any(func is differentiate for differentiate in _DIFFERENTIATE):
            raise NotExactError(
                "exact_batchnorm can't be exact for a loss_fn that takes gradients itself (a gradient penalty, say): "
                "use GroupNorm or LayerNorm in that model"
            )
        return func(*args, **kwargs)


def inside_checkpoint() -> bool:
    """Return whether backward may rerun the caller: under a checkpoint, or in a custom Function that may be one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in ("torch.utils.checkpoint", "torch.autograd.function"):
            return True
        frame = frame.f_back
    return False


class BatchNormSite:
    """One BatchNorm call of the forward pass (a layer may be called twice), and the window's averages there."""

    def __init__(self, x: Tensor, call: Call) -> None:
        self.call, self.channels = call, x.shape[1]
        given = call.weight if call.weight is not None else call.running_mean
        self.dtype = x.dtype if given is None else given.dtype
        self.size = 0
        self.mean = self.squares = torch.zeros(self.channels, dtype=widest_float(x.device), device=x.device)
        self.mean_and_variance: tuple[Tensor, Tensor] | None = None
        self.correction: tuple[Tensor, Tensor, Tensor] | None = None
        self.needs_gradient = False

    def matches(self, x: Tensor, call: Call) -> bool:
        # A weight that is computed in the forward pass is a new tensor each time.
        same_weight = call.weight is self.call.weight or not isinstance(call.weight, nn.Parameter)
        return same_weight and call.running_mean is self.call.running_mean and x.shape[1] == self.channels

    def observe(self, x: Tensor) -> Tensor:
        """Add a micro-batch to the statistics, and return its own variance and mean."""
        own = torch.stack(statistics(x))
        size = x.numel() // self.channels
        variance, mean = own.to(self.mean.dtype)
        self._merge(size, mean, variance * size)
        return own

    def _merge(self, size: int, mean: Tensor, squares: Tensor) -> None:
        """Add more values by Chan's formula, because a plain sum of squares would cancel badly."""
        if size:
            delta, total = mean - self.mean, self.size + size
            self.squares = self.squares + squares + delta**2 * (self.size * size / total)
            self.mean, self.size = self.mean + delta * (size / total), total

    def finish_statistics(self, ranks: Ranks) -> None:
        """Fix the statistics, as those of all ranks' micro-batches."""
        by_rank = ranks.gather((self.size, self.mean, self.squares))
        self.size, self.mean, self.squares = 0, torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        for size, mean, squares in by_rank:  # in one order on all ranks, so that they round alike
            self._merge(size, mean.to(self.mean.device), squares.to(self.mean.device))
        if self.size < 2:
            raise ValueError("BatchNorm needs more than 1 value a channel in the whole window; use a longer window")
        self.mean_and_variance = (self.mean.to(self.dtype), (self.squares / self.size).to(self.dtype))

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.mean_and_variance:
            mean, variance = self.mean_and_variance
        else:  # a stand-in that lets the first pass run on to its end
            variance, mean = (value.to(self.dtype) for value in statistics(x))
        return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, self.call.eps)

    def probes(self) -> list[Tensor]:
        """Return stand-ins for the weight and the bias. Their gradients are the sums of dy * x̂ and of dy."""
        weight, bias = self.call.weight, self.call.bias
        weight = torch.ones_like(self.mean, dtype=self.dtype) if weight is None else weight.detach()
        bias = torch.zeros_like(self.mean, dtype=self.dtype) if bias is None else bias.detach()
        return [weight.requires_grad_(), bias.requires_grad_()]

    def set_correction(self, sum_dy_xhat: Tensor, sum_dy: Tensor) -> None:
        inverse_std = (self.squares / self.size + self.call.eps).rsqrt()
        factor = -inverse_std / self.size * (1 if self.call.weight is None else self.call.weight.detach())
        self.correction = (self.mean, factor * inverse_std * sum_dy_xhat, factor * sum_dy)

    def update_running_statistics(self) -> None:
        unbiased = self.squares / (self.size - 1)
        for running, value in ((self.call.running_mean, self.mean), (self.call.running_var, unbiased)):
            if running is not None:
                running.lerp_(value.to(running.dtype), self.call.momentum)


def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's variance and mean."""
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    if not x.numel():
        return x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
    if x.device.type not in ("cpu", "cuda"):  # only they have the quicker kernel below
        return torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
    return variance, mean


class Correction(torch.autograd.Function):
    """A zero to add to the loss. Its gradient is the part of dx that goes through the mean and the variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, correction: tuple[Tensor, ...]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.correction = correction
        return x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        (x,) = ctx.saved_tensors
        mean, slope, offset = (value.to(torch.promote_types(x.dtype, torch.float32)) for value in ctx.correction)
        # (x - mean) * slope + offset in one kernel: the variance and eps add up to 1.
        return F.batch_norm(x, mean, torch.full_like(mean, 0.5), slope, offset, False, 0.0, 0.5), None
