"""Have a run compute in float32. In half precision, rounding is as large as a real mistake, so no tolerance works.

Its casts to half precision give float32, and autocast and TF32 are off. Only its models are built as usual, and widened
when they are called, so that the checker can be told what half precision would have done to them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accumlab import _device
from accumlab._patching import wrapped
from accumlab._torch_private import is_plain, map_leaves, tensors_in
from accumlab._training import HALF, has_weights
from accumlab.trace import events

_FILLED = ("zeros", "ones", "empty", "full")
_FACTORIES = (*_FILLED, *(f"{name}_like" for name in _FILLED), "tensor", "as_tensor", "arange", "rand", "randn")
# The functions that take a dtype.
CASTS: list[tuple[Any, str]] = [(torch, name) for name in _FACTORIES]
CASTS += [(Tensor, name) for name in ("to", "type", "new_tensor", *(f"new_{name}" for name in _FILLED))]


class Float32:
    def __init__(self, made: Iterable[nn.Module], replaces: Callable[[str], None]) -> None:
        """`made` has the modules built so far. `replaces` is told of each half precision that the program asks for."""
        self._made, self._replaces = made, replaces
        self._is_set_up = self._is_converting = self._has_been_called = False
        self._autocasts: list[bool] = []  # for each open block, whether it would keep its casts of the weights
        self._cached: set[int] = set()  # the ids of the weights that autocast would hold copies of
        self._stale: set[int] = set()  # those of them that have been stepped since
        self._widened: set[int] = set()

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield _device.tf32_off()
        yield wrapped(torch.autocast, "__enter__", self._autocast_begins)
        yield wrapped(torch.autocast, "__exit__", self._autocast_ends)
        yield wrapped(torch, "clear_autocast_cache", self._cache_cleared)
        yield wrapped(torch, "set_default_dtype", self._default_dtype_set)
        yield wrapped(DistributedDataParallel, "__init__", self._before_ddp)
        yield from (wrapped(owner, name, self._cast) for owner, name in CASTS)
        yield wrapped(Tensor, "half", lambda _, x, **options: x.to(torch.float16, **options))
        yield wrapped(Tensor, "bfloat16", lambda _, x, **options: x.to(torch.bfloat16, **options))
        yield from (wrapped(nn.Module, name, self._convert_module) for name in ("to", "half", "bfloat16"))
        yield events.subscribed({events.OptimizerMade: self._set_up_ends, events.LoaderBegins: self._set_up_ends})
        yield events.subscribed({events.StepBegins: self._step_begins})

    def model_called(self, model: nn.Module, arguments: Any) -> Any:
        """Widen the model, and at the first call all others, such as its average. Return the widened arguments."""
        _device.turn_tf32_off()  # the program may have turned it on again
        for module in [model] if self._has_been_called else [model, *self._made]:
            self._widen(module)
        self._is_set_up = self._has_been_called = True
        if self._autocasts[-1:] == [True]:
            weights = {id(weight) for weight in nn.Module.parameters(model) if weight.requires_grad} - self._widened
            self._cached |= weights
            if stale := weights & self._stale:
                events.emit(events.StaleCastsUsed(len(stale)))
        if not any(map(_is_half, tensors_in(arguments))):
            return arguments
        return map_leaves(lambda value: value.to(value.dtype) if _is_half(value) else value, arguments)

    def _widen(self, module: nn.Module) -> None:
        for tensor in filter(_is_half, chain(nn.Module.parameters(module), nn.Module.buffers(module))):
            self._replaces(HALF[tensor.dtype])
            if tensor.requires_grad and getattr(tensor, "grad_dtype", tensor.dtype) in HALF:
                events.emit(events.WeightWidened(tensor, HALF[tensor.dtype]))
            self._widened.add(id(tensor))
            for part in filter(_is_half, tensors_in([tensor, tensor.grad])):
                part.data = part.data.float()

    def _step_begins(self, event: events.StepBegins) -> None:
        stepped = {id(weight) for group in event.optimizer.param_groups for weight in group["params"]}
        self._stale |= stepped & self._cached
        for weight, state in event.optimizer.state.items():  # it may come from a checkpoint
            for tensor in filter(_is_half, tensors_in(state) if id(weight) in self._widened else ()):
                tensor.data = tensor.data.float()

    def _before_ddp(self, original: Any, wrapper: nn.Module, /, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._widen(module)  # DDP makes its buckets in the weights' type
        original(wrapper, module, *args, **kwargs)

    def _set_up_ends(self, _: object) -> None:
        self._is_set_up = True

    def _default_dtype_set(self, original: Any, dtype: torch.dtype) -> None:
        original(self._wider(dtype) if self._is_set_up else dtype)

    def _cast(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        asks_for_half = any(type(value) is torch.dtype and value in HALF for value in (*args, *kwargs.values()))
        if not asks_for_half or self._is_converting or not self._is_set_up and any(map(has_weights, self._made)):
            return original(*args, **kwargs)
        return original(*map(self._wider, args), **{name: self._wider(value) for name, value in kwargs.items()})

    def _wider(self, value: Any) -> Any:
        if type(value) is not torch.dtype or value not in HALF:
            return value
        self._replaces(HALF[value])
        return torch.float32

    def _convert_module(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Let a module become half precision, so that its next call shows which weights the program keeps so."""
        before, self._is_converting = self._is_converting, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_converting = before

    def _autocast_begins(self, original: Any, block: Any) -> Any:
        entered = original(block)
        is_on = torch.is_autocast_enabled(block.device)
        self._autocasts.append(is_on and torch.is_autocast_cache_enabled())
        if is_on:
            self._wider(torch.get_autocast_dtype(block.device))
            torch.set_autocast_enabled(block.device, False)
        return entered

    def _autocast_ends(self, original: Any, /, *args: Any) -> Any:
        del self._autocasts[-1:]
        return original(*args)

    def _cache_cleared(self, original: Any) -> None:
        self._cached, self._stale = set(), set()
        original()


def _is_half(value: Any) -> bool:
    """Return whether this is a half-precision tensor that can be widened. A sharded or quantized one can't."""
    return isinstance(value, Tensor) and value.dtype in HALF and is_plain(value)
