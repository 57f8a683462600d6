"""Run one scheme on a task, as the playground's controls ask: one window in detail, and then a short training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice

import torch

from accumlab import _device
from accumlab._training import Scheme
from accumlab.experiments import Row, Task, schemes
from accumlab.experiments.bench import Bench
from accumlab.experiments.comparing import compare_on
from accumlab.memory import MemoryTrace

STEPS = 20  # enough for wrong schemes to drift away, and few enough to run at every move
REPEATS = 2  # timed runs, because the first may be slow to start
EVAL_SAMPLES = 32  # the loss is followed on this many samples
OPTIMIZERS: dict[str, Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer]] = {
    "SGD, lr=0.5": partial(torch.optim.SGD, lr=0.5),
    "SGD, lr=0.05": partial(torch.optim.SGD, lr=0.05),
    "Adam, lr=0.01": partial(torch.optim.Adam, lr=0.01),
    "Adam, lr=0.001": partial(torch.optim.Adam, lr=0.001),
}


@dataclass(frozen=True)
class WindowResult:
    """What a scheme did with the first window. `shares` are the right weights, and `trace` is None if it failed."""

    row: Row
    shares: tuple[float, ...]
    trace: MemoryTrace | None


def ragged_sizes(batch_size: int, micro_batch_size: int, raggedness: float) -> tuple[int, ...]:
    """Return the micro-batches' sizes. Every second one gives a share `raggedness` of its samples to the one before."""
    sizes = [min(micro_batch_size, batch_size - start) for start in range(0, batch_size, micro_batch_size)]
    for place in range(1, len(sizes), 2):
        moved = min(int(raggedness * sizes[place]), sizes[place] - 1)
        sizes[place - 1] += moved
        sizes[place] -= moved
    return tuple(sizes)


def first_window(task: Task, scheme: str | Scheme, sizes: tuple[int, ...], device: torch.device) -> WindowResult:
    bench = Bench(_in_groups(task, sizes), len(sizes), device, measure=["weights", "time"], repeats=REPEATS)
    (row,) = compare_on(bench, [scheme], [1]).rows
    counts = [float(task.count(batch)) for batch in bench.window(1)]
    ((_, function),) = schemes.choose([scheme], task)
    trace = None if row.failure else bench.memory(function, len(sizes) if function is schemes.big_batch else 1)
    return WindowResult(row, tuple(count / sum(counts) for count in counts), trace)


def training(
    task: Task, scheme: str | Scheme, sizes: tuple[int, ...], optimizer_name: str, device: torch.device
) -> list[float]:
    """Return the loss before the first step and after each one, in eval mode, on the task's first samples."""
    ((_, function),) = schemes.choose([scheme], task)
    sizes = (sum(sizes),) if function is schemes.big_batch else sizes
    bench = Bench(_in_groups(task, (EVAL_SAMPLES, *sizes * STEPS)), 1 + len(sizes) * STEPS, device)
    eval_batch, *batches = bench.window(1)
    model = bench.model()
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    modes = [(module, module.training) for module in model.modules()]

    @torch.no_grad()
    def loss() -> float:
        value = float(task.loss_fn(model.eval(), eval_batch))
        for module, mode in modes:  # the task's own model may have frozen layers
            module.training = mode
        return value

    with _device.seeded(0, bench.device):
        losses = [loss()]
        for start in range(0, len(batches), len(sizes)):
            optimizer.zero_grad()
            function(model, task.loss_fn, batches[start : start + len(sizes)], task.count)
            optimizer.step()
            losses.append(loss())
    return losses


def _in_groups(task: Task, sizes: tuple[int, ...]) -> Task:
    """Return a task in which each "sample" is a whole micro-batch, so that a `Bench` can run unequal sizes."""
    if not (samples := task.first_samples(sum(sizes))):
        raise ValueError("the task has no samples; give it a list or a Dataset, which can be read more than once")
    stream = cycle(samples)
    groups = [list(islice(stream, size)) for size in sizes]
    return replace(task, samples=groups, collate=lambda some: task.collate(list(chain(*some))))
