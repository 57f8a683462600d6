"""Will it fit? Count a training step's memory on the `meta` device, where tensors have shapes and no data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab._text import format_bytes, text_table
from accumlab._torch_private import map_leaves
from accumlab._types import Batch, LossFn
from accumlab.experiments import models, tasks
from accumlab.memory import track_memory

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, foreach=True)  # what AdamW chooses on CUDA


@dataclass(frozen=True, repr=False)
class Forecast:
    """Bytes for a training step in the middle of a run: optimizer state exists, and so does a part of the gradient."""

    parameters: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    # The live bytes at each moment of the step are `_fixed + _per_sample * micro_batch_size`.
    _fixed: Tensor = field(compare=False)
    _per_sample: Tensor = field(compare=False)

    def peak_bytes(self, micro_batch_size: int) -> int:
        if micro_batch_size < 1:
            raise ValueError(f"micro_batch_size={micro_batch_size} is not possible; pass 1 or more")
        return int((self._fixed + self._per_sample * micro_batch_size).max())

    def parts(self, micro_batch_size: int) -> dict[str, int]:
        """The peak, split up. The last part also holds the temporaries of backward and of the optimizer."""
        parts = {
            "weights": self.weight_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self.optimizer_bytes,
        }
        return {**parts, "activations and temporaries": self.peak_bytes(micro_batch_size) - sum(parts.values())}

    def largest_micro_batch(self, memory_bytes: float) -> int:
        """The largest micro-batch whose peak is within `memory_bytes`, or 0 if a single sample is too much."""
        if self.peak_bytes(1) > memory_bytes:
            return 0
        growing = self._per_sample > 0
        return int(((int(memory_bytes) - self._fixed[growing]) // self._per_sample[growing]).min())

    def __repr__(self) -> str:
        sizes = {**self.parts(1), "peak": self.peak_bytes(1)}
        rows = [[name, format_bytes(size)] for name, size in sizes.items()]
        return text_table([f"{self.parameters:,} parameters", "micro-batch of 1"], rows)


def forecast(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[int], Batch],
    loss_fn: LossFn,
    make_optimizer: MakeOptimizer = adamw,
) -> Forecast:
    """Predict a step's memory without allocating any. `make_batch(n)` gives a micro-batch of n samples.

    The step is traced at two sizes and extended in a straight line, which is exact unless the loss compares samples
    with one another. The CUDA context, kernels' workspaces, fragmentation and autocast are left out.
    """
    with torch.device("meta"):
        model = make_model().to("meta")
    optimizer = make_optimizer(model.parameters())

    def forward_and_backward(size: int) -> None:
        with torch.device("meta"):
            batch = map_leaves(lambda value: value.to("meta") if hasattr(value, "to") else value, make_batch(size))
        try:
            loss_fn(model, batch).backward()
        except (RuntimeError, NotImplementedError) as error:
            raise ValueError(
                f"the step doesn't run on the meta device ({error}); forecast needs a model and a loss whose shapes "
                "don't depend on values: no .item(), no boolean masks as indices, no tensors made on another device"
            ) from error

    def timeline(work: Callable[[], object]) -> Tensor:
        with track_memory("meta") as trace:
            work()
        return torch.tensor([series.tolist() for series in trace.timeline.values()]).sum(0)

    with _fused_attention_on_meta():
        forward_and_backward(2)
        optimizer.step()
        # Not 1: operations take short cuts for a dimension of that size.
        two, three = timeline(lambda: forward_and_backward(2)), timeline(lambda: forward_and_backward(3))
    stepping = timeline(optimizer.step)
    if len(two) != len(three) or not (three > two).any():
        raise ValueError("make_batch(n) must give n samples, and the step must run the same operations for every n")

    weights = _bytes([*model.parameters(), *model.buffers()])
    gradients = _bytes(parameter.grad for parameter in model.parameters())
    state = _bytes(value for values in optimizer.state.values() for value in values.values())
    fixed = torch.cat([two - 2 * (three - two), stepping]) + weights + gradients + state
    per_sample = torch.cat([three - two, torch.zeros_like(stepping)])
    return Forecast(
        sum(parameter.numel() for parameter in model.parameters()), weights, gradients, state, fixed, per_sample
    )


def forecast_transformer(
    width: int,
    depth: int,
    context: int = 1024,
    vocabulary: int = 32000,
    dtype: torch.dtype = torch.float32,
    make_optimizer: MakeOptimizer = adamw,
) -> Forecast:
    """`forecast` for the course's language model at any size, with everything in `dtype`."""

    def make_batch(size: int) -> Batch:
        return torch.zeros(size, context, dtype=torch.long), torch.zeros(size, context, dtype=torch.long)

    def make_model() -> nn.Module:
        return models.Transformer(width, depth, context, vocabulary).to(dtype)

    return forecast(make_model, make_batch, tasks.class_loss, make_optimizer)


def _bytes(values: Iterable[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor) and value.is_meta)


class _FusedAttention(torch.autograd.Function):
    """Allocates what a fused kernel does, in the same layout: the output, and one number a query."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty_like(query)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return tuple(part.new_empty(part.transpose(1, 2).shape).transpose(1, 2) for part in ctx.saved_tensors[:3])


@contextmanager
def _fused_attention_on_meta() -> Iterator[None]:
    """On `meta`, attention falls back to a formula that stores a time × time matrix. Real devices' kernels don't."""
    plain = F.scaled_dot_product_attention

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if query.is_meta and query.ndim == 4 and query.shape[3] == value.shape[3] and not dropout_p:
            return _FusedAttention.apply(query, key, value)
        return plain(query, key, value, attn_mask, dropout_p, *args, **kwargs)

    # Replaced in the module, because nn.MultiheadAttention's call is out of a TorchFunctionMode's reach.
    F.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        F.scaled_dot_product_attention = plain
