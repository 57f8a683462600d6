"""Will it fit? Count a training step's memory on the `meta` device, where tensors have shapes and no data."""

import fnmatch
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._device import seeded
from accumlab._text import format_bytes, text_table
from accumlab._torch_private import map_leaves
from accumlab._training import Batch, LossFn
from accumlab.experiments import models, pretrained, tasks
from accumlab.experiments.gradients import trained_parameters
from accumlab.experiments.meta import KnownValues, as_on, meta_copy
from accumlab.memory import track_memory

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, foreach=True)  # what AdamW chooses on CUDA


@dataclass(frozen=True, repr=False)
class Forecast:
    """The predicted memory of a training step, as `forecast` returns it. Sizes are in bytes.

    The step is one in the middle of a run: the optimizer's state exists, and `.grad` already holds a gradient.

    >>> model = torch.nn.Linear(1000, 1000, bias=False)
    >>> plan = experiments.forecast(model, lambda n: torch.ones(n, 1000), lambda model, batch: model(batch).mean())
    >>> plan.parts(micro_batch_size=8)["weights"]
    4000000
    >>> size = plan.largest_micro_batch(memory_bytes=1e9)
    >>> plan.peak_bytes(size) <= 1e9 < plan.peak_bytes(size + 1)
    True
    """

    parameters: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    # The live bytes at each moment of the step are `_fixed + _per_sample * micro_batch_size`.
    _fixed: Tensor = field(compare=False)
    _per_sample: Tensor = field(compare=False)

    def peak_bytes(self, micro_batch_size: int) -> int:
        """Return the most bytes that are alive at once, in a step with `micro_batch_size` samples a pass."""
        if micro_batch_size < 1:
            raise ValueError(f"micro_batch_size={micro_batch_size} is not possible; pass 1 or more")
        return int((self._fixed + self._per_sample * micro_batch_size).max())

    def parts(self, micro_batch_size: int) -> dict[str, int]:
        """Return the peak at `micro_batch_size`, split into four parts, in bytes.

        The keys are "weights", "gradients", "optimizer state" and "activations and temporaries". The last is the peak
        minus the other three, so it includes the temporaries of backward and of the optimizer.
        """
        parts = {
            "weights": self.weight_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self.optimizer_bytes,
        }
        return {**parts, "activations and temporaries": self.peak_bytes(micro_batch_size) - sum(parts.values())}

    def largest_micro_batch(self, memory_bytes: float) -> int:
        """Return the largest micro-batch size whose peak is within `memory_bytes`, or 0 if one sample doesn't fit."""
        if self.peak_bytes(1) > memory_bytes:
            return 0
        growing = self._per_sample > 0
        return int(((int(memory_bytes) - self._fixed[growing]) // self._per_sample[growing]).min())

    def __repr__(self) -> str:
        sizes = {**self.parts(1), "peak": self.peak_bytes(1)}
        rows = [[name, format_bytes(size)] for name, size in sizes.items()]
        return text_table([f"{self.parameters:,} parameters", "micro-batch of 1"], rows)


def forecast(
    make_model: Any,
    make_batch: Callable[[int], Batch] | None = None,
    loss_fn: LossFn = pretrained.own_loss,
    make_optimizer: MakeOptimizer = adamw,
    *,
    context: int | None = None,
    dtype: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
    checkpointing: bool = False,
    frozen: Iterable[str] = (),
    lora: int | None = None,
    lora_targets: Iterable[str] = (),
    device: str = "cuda",
) -> Forecast:
    """Predict a training step's memory without allocating it.

    `make_model` is a function that makes the model, a model (which is left as it is), a Transformers config, or a
    model's name on the Hub. `make_batch(n)` gives a micro-batch of n samples, `loss_fn(model, batch)` its loss, and
    `make_optimizer(parameters)` the optimizer. A Transformers model of text needs none of these: it gets padded batches
    of `context` tokens, and its own loss.

    `dtype` is the type of the weights, and `autocast` that of mixed precision. `checkpointing` checkpoints each layer
    of a Transformers model. `frozen` has patterns of parameters' names, such as "model.layers.[0-7].*". `lora` is the
    rank of PEFT's adapters, on the layers named in `lora_targets` or else on all linear ones. `device` says whose
    kernels to assume: "cuda" or "cpu".

    The step is traced at two sizes and extended in a straight line, which is exact unless the loss compares samples
    with one another. The CUDA context, kernels' workspaces and fragmentation are left out.

    >>> model = torch.nn.Linear(1000, 1000, bias=False)
    >>> plan = experiments.forecast(model, lambda n: torch.ones(n, 1000), lambda model, batch: model(batch).mean())
    >>> plan.parts(micro_batch_size=8)["optimizer state"]  # AdamW keeps two numbers for each weight
    8000000
    """
    if device not in ("cuda", "cpu"):
        raise ValueError(f"device={device!r} has no forecast; pass 'cuda' or 'cpu'")
    with seeded(0):
        model = _meta_model(make_model).to(dtype=dtype)
        pretrained.prepare_for_training(model, checkpointing)
        _freeze(model, _as_list(frozen))
        make_batch = make_batch or pretrained.padded_batches(model, context)
        if lora:
            model = meta_copy(pretrained.with_lora(model, lora, _as_list(lora_targets)))
        with as_on(device):
            if autocast:  # on `meta` this only sets a flag, which a checkpoint restores when it recomputes
                loss_fn = torch.autocast("cpu", autocast)(loss_fn)
            return _trace(model, make_batch, loss_fn, make_optimizer(model.parameters()))


def _as_list(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _meta_model(source: Any) -> nn.Module:
    if isinstance(source, str | os.PathLike):
        source = pretrained.read_config(source)
    with torch.device("meta"):
        if pretrained.is_config(source):
            source = pretrained.model_of(source)
        elif not isinstance(source, nn.Module) and callable(source):
            source = source()
    if not isinstance(source, nn.Module):
        raise TypeError(f"forecast needs a model, a function that makes one, a config or a name, not {source!r}")
    return meta_copy(source)


def _freeze(model: nn.Module, frozen: Iterable[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in frozen:
        if not (names := fnmatch.filter(parameters, pattern)):
            raise ValueError(f"no parameter is named like {pattern!r}; they have names such as {[*parameters][:2]}")
        for name in names:
            parameters[name].requires_grad_(False)
    trained_parameters(model)  # raises if none is left


def _trace(
    model: nn.Module, make_batch: Callable[[int], Batch], loss_fn: LossFn, optimizer: torch.optim.Optimizer
) -> Forecast:
    def forward_and_backward(size: int) -> None:
        batch = map_leaves(lambda value: value.to("meta") if hasattr(value, "to") else value, make_batch(size))
        try:
            loss_fn(model, batch).backward()
        except (RuntimeError, NotImplementedError) as error:
            raise ValueError(
                f"the step doesn't run on the meta device, where tensors have no values ({error}). If it reads one, as "
                ".item() and a boolean index do, it has no forecast: measure a real step with track_memory"
            ) from error

    def timeline(work: Callable[[], object]) -> Tensor:
        with track_memory("meta") as trace:
            work()
        return torch.tensor([series.tolist() for series in trace.timeline.values()]).sum(0)

    with KnownValues(), torch.enable_grad():
        forward_and_backward(2)
        # Size 1 is avoided, because operations take short cuts for a dimension of that size.
        two, three = timeline(lambda: forward_and_backward(2)), timeline(lambda: forward_and_backward(3))
    optimizer.step()
    stepping = timeline(optimizer.step)
    if len(two) != len(three) or not (three > two).any():
        raise ValueError("make_batch(n) must give n samples, and the step must run the same operations for every n")

    weights = _meta_bytes([*model.parameters(), *model.buffers()])
    gradients = _meta_bytes(parameter.grad for parameter in model.parameters())
    state = _meta_bytes(value for values in optimizer.state.values() for value in values.values())
    fixed = torch.cat([two - 2 * (three - two), stepping]) + weights + gradients + state
    per_sample = torch.cat([three - two, torch.zeros_like(stepping)])
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Forecast(parameters, weights, gradients, state, fixed, per_sample)


def forecast_transformer(
    width: int,
    depth: int,
    context: int = 1024,
    vocabulary: int = 32000,
    dtype: torch.dtype = torch.float32,
    make_optimizer: MakeOptimizer = adamw,
    **options: Any,
) -> Forecast:
    """Return `forecast` for the course's language model, with `depth` blocks of `width` numbers a token.

    A sample has `context` tokens, out of `vocabulary` different ones. The weights are in `dtype`. `make_optimizer` and
    the other `options` go to `forecast`.

    >>> experiments.forecast_transformer(width=4096, depth=1).largest_micro_batch(memory_bytes=1e9)
    0
    """

    def make_batch(size: int) -> Batch:
        return torch.zeros(size, context, dtype=torch.long), torch.zeros(size, context, dtype=torch.long)

    def make_model() -> nn.Module:
        return models.Transformer(width, depth, context, vocabulary).to(dtype)

    return forecast(make_model, make_batch, tasks.class_loss, make_optimizer, **options)


def _meta_bytes(values: Iterable[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor) and value.is_meta)
