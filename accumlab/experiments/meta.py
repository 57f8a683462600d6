"""Make a model run on the `meta` device as it would on a real one: with the same decisions and the same allocations."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab._patching import wrapped
from accumlab._torch_private import GROUPED_PRODUCT, DispatchMode, map_leaves, tensors_in, written_by

LARGEST_COMPUTED = 1 << 24  # bytes: enough for a batch's attention mask, and cheap to compute on a laptop
# The operations that models spend their memory on, from the lists in torch.amp's documentation.
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention")
_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits")
_UNSTABLE_LAYERS = ("softmax", "log_softmax", "layer_norm", "group_norm", "softplus")
_UNSTABLE = ("softmax", "log_softmax", "pow", "rsqrt", "exp")
IN_HALF = {torch: (*_PRODUCTS, "einsum"), Tensor: (*_PRODUCTS, "__matmul__"), F: _LAYERS}
IN_FLOAT32: dict[str, dict[object, tuple[str, ...]]] = {
    "cpu": {F: _LOSSES},
    "cuda": {F: _LOSSES + _UNSTABLE_LAYERS, torch: _UNSTABLE, Tensor: _UNSTABLE},
}


def meta_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model on `meta`. The original is unchanged, and no weight's data is copied."""
    twins: dict[int, Any] = {id(buffer): buffer.detach().to("meta") for buffer in model.buffers()}
    for parameter in model.parameters():
        twins[id(parameter)] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    return copy.deepcopy(model, twins)


class KnownValues(DispatchMode):
    """Works out on the CPU the small tensors that don't depend on the weights, such as masks and positions.

    A model can then read their values, as Transformers does to find out whether an attention mask hides anything.
    """

    def __init__(self) -> None:
        super().__init__()
        self.known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # meta storage to its CPU copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ == GROUPED_PRODUCT:  # `meta` limits it to bfloat16
            halves = (tensor.bfloat16() for tensor in args[:2])
            return func(*halves, *args[2:], **kwargs).to(args[0].dtype)
        if not all(map(self._is_known, tensors_in((args, kwargs)))):
            for tensor in tensors_in(written_by(func, args, kwargs)):
                self.known.pop(tensor.untyped_storage(), None)
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):  # the operation needs real values
            answer = self._on_cpu(func, args, kwargs)
            if isinstance(answer, float):  # a bool or a size can be answered, but a float would come from dummy data
                raise
            return answer if kwargs.get("device") == torch.device("cpu") else map_leaves(self._to_meta, answer)
        outputs = tensors_in(result)
        if outputs and all(map(_is_small_on_meta, outputs)):
            for output, value in zip(outputs, tensors_in(self._on_cpu(func, args, kwargs)), strict=True):
                self._store_value(output, value)
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and (tensor.is_cpu or tensor.untyped_storage() in self.known)

    def _on_cpu(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves(self._value, (args, kwargs))
        return func(*args, **kwargs)

    def _value(self, given: Any) -> Any:
        if isinstance(given, torch.device):
            return torch.device("cpu")
        if not (isinstance(given, Tensor) and given.is_meta):
            return given
        storage = self.known[given.untyped_storage()]
        value = torch.empty(0, dtype=given.dtype, device="cpu")
        return value.set_(storage, given.storage_offset(), given.shape, given.stride())

    def _store_value(self, output: Tensor, value: Tensor) -> None:
        storage = output.untyped_storage()
        if storage not in self.known:  # a known storage means a view, or a change in place
            self.known[storage] = torch.UntypedStorage(storage.nbytes(), device="cpu")
            self._value(output).copy_(value)

    def _to_meta(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        output = torch.empty_like(value, device="meta")
        self._store_value(output, value)
        return output


def _is_small_on_meta(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() <= LARGEST_COMPUTED


@contextmanager
def as_on(device: str) -> Iterator[None]:
    """Have operations on `meta` allocate what the kernels and the autocast of `device` would.

    The functions are patched, because a TorchFunctionMode sees neither a checkpoint's recomputation nor the calls
    inside nn.MultiheadAttention.
    """
    casts: dict[int, Tensor] = {}  # like autocast, cache the casts of trained weights until its block ends

    def clear_casts(original: Any) -> None:
        casts.clear()
        original()

    with ExitStack() as stack:
        stack.enter_context(wrapped(F, "scaled_dot_product_attention", partial(_attention, device)))
        if device == "cuda":
            stack.enter_context(wrapped(F, "dropout", _dropout_with_a_mask_of_bytes))
        for table, dtype in ((IN_HALF, None), (IN_FLOAT32[device], torch.float32)):
            for owner, name in ((owner, name) for owner, names in table.items() for name in names):
                stack.enter_context(wrapped(owner, name, partial(_autocast, casts, dtype)))
        stack.enter_context(wrapped(torch.autocast, "__init__", _cpu_for_meta))
        stack.enter_context(wrapped(torch, "clear_autocast_cache", clear_casts))
        yield


def _autocast(casts: dict[int, Tensor], dtype: torch.dtype | None, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `original`. Under autocast, first cast its arguments to `dtype`, or without one to autocast's own type."""
    if half := _autocast_dtype():
        args, kwargs = map_leaves(partial(_cast, casts, dtype or half), (args, kwargs))
    return original(*args, **kwargs)


def _cast(casts: dict[int, Tensor], dtype: torch.dtype, value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.is_meta or not value.is_floating_point():
        return value
    is_trained = isinstance(value, nn.Parameter) and value.requires_grad
    if not (is_trained and value.dtype == torch.float32 != dtype):
        return value.to(dtype)
    if id(value) not in casts:
        casts[id(value)] = value.to(dtype)
    return casts[id(value)]


def _cpu_for_meta(original: Any, block: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
    """Create a CPU autocast block in place of a `meta` one, because `meta` has no autocast."""
    original(block, "cpu" if device_type == "meta" else device_type, *args, **kwargs)


def _autocast_dtype() -> torch.dtype | None:
    return next((torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)), None)


def _dropout_with_a_mask_of_bytes(
    original: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if input.is_meta and training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return original(input, p, training, inplace)


def _attention(
    device: str,
    original: Any,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Allocate as a fused attention kernel would, where `device` would use one.

    On `meta`, attention stores a time × time matrix, which a fused kernel avoids. Only CUDA's supports dropout.
    """
    is_fused = query.ndim == 4 and query.shape[3] == value.shape[3] and (device == "cuda" or not dropout_p)
    if query.is_meta and is_fused and not (attn_mask is not None and attn_mask.requires_grad):
        return _FusedAttention.apply(query, key, value, attn_mask)
    return original(query, key, value, attn_mask, dropout_p, *args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    """Allocates what a fused kernel does, in the same layout: the output, and one number for each query."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output = torch.empty_like(query)
        if mask is not None and mask.dtype == torch.bool:  # the kernels convert it to an additive mask
            mask = query.new_empty(mask.shape)
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return *(part.new_empty(part.transpose(1, 2).shape).transpose(1, 2) for part in ctx.saved_tensors[:3]), None
