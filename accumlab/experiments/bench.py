"""Run one scheme on a fresh copy of a task's model, for its gradient, its memory or its time."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accumlab import _device
from accumlab._dropout import dropout_off, zero_dropout_rates
from accumlab._nodes import is_leaf, walk
from accumlab._torch_private import map_leaves
from accumlab._training import Batch, Scheme, scalar
from accumlab.exact.window import BatchSnapshot, identical
from accumlab.experiments.gradients import gradient_of, trained_parameters
from accumlab.experiments.tasks import Task
from accumlab.memory import MemoryTrace, track_memory

PRECISIONS = ("float64", "float32", "bfloat16", "float16")
MEASURES = ("weights", "memory", "time")
FLOAT16_SCALE = 1024.0  # a loss scale against underflow; errors and weights are ratios, so it cancels
COLLATE_SEED = 1000  # so that collate and dropout don't draw the same numbers
TIMING_BUDGET = 2  # seconds; once a scheme's runs add up to this, it is not timed again
T = TypeVar("T")


class Bench:
    """Runs schemes on the first `batch_size` samples of a task, with a given device, precision and memory limit.

    The arguments are those of `compare`.
    """

    def __init__(
        self,
        task: Task,
        batch_size: int,
        device: str | torch.device,
        precision: str | None = None,
        limit: float | None = None,
        dropout: bool = False,
        measure: Collection[str] = MEASURES,
        repeats: int = 1,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise ValueError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
        trained = trained_parameters(task.model)
        self.precision = precision or str(trained[0].dtype).removeprefix("torch.")
        self.dtype = None if precision is None else torch.float64 if precision == "float64" else torch.float32
        self.autocast = getattr(torch, precision) if precision in ("bfloat16", "float16") else None
        self.device = _device.resolve(device, float64=self.precision == "float64")
        self.parameters = sum(parameter.numel() for parameter in trained)
        self.limit, self.dropout, self.measure, self.repeats = limit, dropout, measure, repeats
        self.rates_switched_off: set[float] = set()
        self.samples = task.first_samples(batch_size)
        if (found := len(self.samples)) < batch_size:
            raise ValueError(f"batch_size={batch_size} is more than the task's {found} samples; pass at most that many")
        self.task = replace(
            task,
            loss_fn=self._in_precision(task.loss_fn, scaled=True),
            encode=task.encode and self._in_precision(task.encode, scaled=False),
            joint_loss=task.joint_loss and self._in_precision(task.joint_loss, scaled=True),
        )

    def _in_precision(self, function: Callable[..., Any], scaled: bool) -> Callable[..., Any]:
        def wrapped(*args: Any) -> Any:
            with torch.autocast(self.device.type, self.autocast):
                result = function(*args)
            return result.float() * FLOAT16_SCALE if scaled and self.autocast == torch.float16 else result

        return function if self.autocast is None else wrapped

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # a copy, in case a scheme changes its batch in place
            return value.to(self.device, self.dtype if value.is_floating_point() else None, copy=True)
        return value.to(self.device) if hasattr(value, "to") else value

    def window(self, size: int, seed: int = 0) -> list[Batch]:
        groups = (self.samples[start : start + size] for start in range(0, len(self.samples), size))
        with _device.seeded(COLLATE_SEED + seed):  # a collate function may mask or mix at random
            return [map_leaves(self._to_device, self.task.collate(group)) for group in groups]

    def collates_at_random(self, size: int) -> bool:
        """Return whether two seeds give different batches. `collate` may have a generator of its own."""
        first, second = ([array for array, _ in BatchSnapshot(self.window(size, seed)).arrays] for seed in (0, 1))
        return len(first) != len(second) or not all(map(identical, first, second))

    def model(self) -> nn.Module:
        try:
            model = copy.deepcopy(self.task.model)
        except (RuntimeError, TypeError) as error:
            if _device.is_out_of_memory(error):
                raise
            raise ValueError(f"compare can't copy the model ({error}); detach or drop what it has stored") from error
        model.zero_grad()
        return model.to(device=self.device, dtype=self.dtype)

    @contextmanager
    def _without_noise(self, model: nn.Module) -> Iterator[None]:
        """Turn off TF32 and, unless it was asked for, dropout. Memory and time are measured without this."""
        if not self.dropout:
            zero_dropout_rates(model, self.rates_switched_off.add)
        with _device.tf32_off(), nullcontext() if self.dropout else dropout_off(self.rates_switched_off.add):
            yield

    def require_own_gradient(self, size: int) -> None:
        """Raise if `loss_fn` gives no gradient, or uses the user's original model in place of the copy."""
        originals = {id(parameter) for parameter in self.task.model.parameters()}
        with _device.seeded(0, self.device):
            loss = scalar(self.task.loss_fn(self.model(), self.window(size)[0]))
        if not loss.requires_grad or any(is_leaf(n) and id(n.variable) in originals for n in walk([loss.grad_fn])):
            raise no_gradient()

    def gradient(self, scheme: Scheme, size: int, seed: int = 0) -> tuple[Tensor, bool]:
        """Return the scheme's gradient, and whether it drew random numbers."""
        model, window = self.model(), self.window(size, seed)
        with _device.seeded(seed, self.device), self._without_noise(model):
            before = _device.RandomState([self.device])
            with nullcontext() if self.limit is None else track_memory(self.device, self.limit):
                scheme(model, self.task.loss_fn, window, self.task.count)
            return gradient_of(model), before.has_moved()

    def own_gradients(self, size: int) -> list[Tensor]:
        """Return each micro-batch's gradient alone, with the random numbers that a scheme's pass would give it."""
        model, gradients = self.model(), []
        window = self.window(size)
        with _device.seeded(0, self.device), self._without_noise(model):
            for batch in window:
                model.zero_grad()
                if float(self.task.count(batch)):
                    self.task.loss_fn(model, batch).backward()
                gradients.append(gradient_of(model))
        return gradients

    def memory(self, scheme: Scheme, size: int) -> MemoryTrace:
        model, window = self.model(), self.window(size)
        with _device.seeded(0, self.device), track_memory(self.device, self.limit) as trace:
            scheme(model, self.task.loss_fn, window, self.task.count)
        return trace

    def seconds(self, scheme: Scheme, size: int) -> float:
        """Return the time of the quickest of a few runs, because other work on the machine only ever adds time."""
        model, window = self.model(), self.window(size)
        times: list[float] = []
        with _device.seeded(0, self.device):
            while len(times) < self.repeats and sum(times) < TIMING_BUDGET:
                model.zero_grad()
                start = _device.clock(self.device)
                scheme(model, self.task.loss_fn, window, self.task.count)
                times.append(_device.clock(self.device) - start)
        return min(times)

    def if_it_fits(self, work: Callable[..., T], *args: Any) -> T | None:
        """Return what `work(*args)` returns, or None if it runs out of memory."""
        try:
            return work(*args)
        except Exception as error:
            if not _device.is_out_of_memory(error):
                raise
        self.release()  # after the `except` block, when the traceback no longer holds the tensors
        return None

    def release(self) -> None:
        if self.limit is None:  # a simulated limit leaves nothing to release, and collecting garbage is slow
            _device.release_memory(self.device)


def no_gradient() -> ValueError:
    return ValueError(
        "the copy of the model got no gradient, or the original would have got some: loss_fn(model, batch) must "
        "compute its loss from the `model` that it is given, without detaching it"
    )
