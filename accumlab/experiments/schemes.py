"""Ways to get a window's gradient, right and wrong.

Each takes a `model`, its mean loss `loss_fn(model, batch)`, a `window` of micro-batches, and `count(batch)`, which is
what that mean was taken over. Each leaves its result in `.grad`.

>>> model, window = torch.nn.Linear(1, 1, bias=False), [torch.ones(3, 1), torch.zeros(1, 1)]
>>> experiments.schemes.divide_by_n(model, lambda model, batch: model(batch).mean(), window, len)
>>> model.weight.grad.item()  # the big batch's is 0.75
0.5
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from torch import nn

from accumlab import exact
from accumlab._text import numbered
from accumlab._training import Batch, Count, LossFn, Scheme, uses_batch_statistics
from accumlab.experiments.tasks import Task


def _measured() -> AbstractContextManager[object]:
    """Silence the warnings about an inexact window, because the measured error says more than they do."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def big_batch(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """The oracle. `compare` hands it the window's samples as a single batch."""
    (batch,) = window
    loss_fn(model, batch).backward()


def accumulate(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """Right: one backward a micro-batch, each weighted by its share of the window's count."""
    with _measured():
        exact.accumulate(model, loss_fn, window, count, strict=False)


def sum_then_backward(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """Right, but it holds as many activations as the big batch: no graph is freed before the end."""
    counts = [float(count(batch)) for batch in window]
    parts = [loss_fn(model, batch) * (n / sum(counts)) for batch, n in zip(window, counts, strict=True) if n]
    sum(parts[1:], parts[0]).backward()


def divide_by_n(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """The usual recipe. Right only while all micro-batches have the same count."""
    for batch in window:
        (loss_fn(model, batch) / len(window)).backward()


def undivided(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """Wrong: a sum of means, so about N times too large."""
    for batch in window:
        loss_fn(model, batch).backward()


def running_total(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """Wrong: back-propagates the total so far, so the first micro-batch counts N times and the last once."""
    total = None
    for batch in window:
        part = loss_fn(model, batch) / len(window)
        total = part if total is None else total + part
        total.backward(retain_graph=True)


def last_only(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """Wrong: `zero_grad` inside the window throws away all but the last micro-batch."""
    for batch in window:
        model.zero_grad()
        (loss_fn(model, batch) / len(window)).backward()


def exact_batchnorm(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
    """Right through train-mode BatchNorm too, at the price of two more passes a layer."""
    with _measured():
        exact.accumulate(model, loss_fn, window, count, exact_batchnorm=True, strict=False)


def available(task: Task) -> dict[str, Scheme]:
    """Return the bundled schemes that apply to a task, by name."""
    found: list[Scheme] = [big_batch, accumulate, sum_then_backward, divide_by_n, undivided, running_total, last_only]
    if any(map(uses_batch_statistics, task.model.modules())):
        found.append(exact_batchnorm)
    if (encode := task.encode) and (joint_loss := task.joint_loss):

        def gradient_cache(model: nn.Module, loss_fn: LossFn, window: Sequence[Batch], count: Count) -> None:
            exact.accumulate_coupled(model, encode, joint_loss, window)

        found.append(gradient_cache)
    return {scheme.__name__: scheme for scheme in found}


Choice = Iterable[str | Scheme] | Mapping[str, str | Scheme] | str | Scheme | None


def choose(schemes: Choice, task: Task) -> list[tuple[str, Scheme]]:
    """Return each scheme's name and function. `schemes` is a list of either, or a dict that names them."""
    if schemes is None:
        return list(available(task).items())
    known = {**available(task), "exact_batchnorm": exact_batchnorm}
    if isinstance(schemes, str) or callable(schemes):
        schemes = [schemes]
    pairs = schemes.items() if isinstance(schemes, Mapping) else [(_name(scheme), scheme) for scheme in schemes]
    if not pairs:
        raise ValueError("no scheme was given; pass schemes=None for all that apply")
    for _, scheme in pairs:
        if not callable(scheme) and scheme not in known:
            raise ValueError(f"unknown scheme {scheme!r}; choose from {', '.join(known)}")
    taken: Counter[str] = Counter()
    return [(numbered(str(name), taken), known[each] if isinstance(each, str) else each) for name, each in pairs]


def _name(scheme: str | Scheme) -> str:
    function = getattr(scheme, "func", scheme)  # functools.partial
    return scheme if isinstance(scheme, str) else getattr(function, "__name__", type(scheme).__name__)
