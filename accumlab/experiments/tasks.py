"""What a comparison runs on: a model, its samples, its loss and its count."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate

from accumlab._device import seeded
from accumlab._training import Batch, Count, Encode, JointLoss, LossFn
from accumlab.experiments import data, models


@dataclass(frozen=True, repr=False)
class Task:
    """What `compare` runs on: a `model`, its `samples` as a list or a Dataset, and three functions.

    `collate` turns a list of samples into a batch, `loss_fn(model, batch)` returns that batch's mean loss, and
    `count(batch)` returns what the mean was taken over. If the loss couples samples, give its two halves as `encode`
    and `joint_loss` too (see `accumulate_coupled`). `name` labels the results.

    >>> accumlab.Task(torch.nn.Linear(2, 1), torch.ones(8, 2), lambda model, x: model(x).mean(), len, name="ones")
    <Task ones: Linear>
    """

    model: nn.Module
    samples: Any
    loss_fn: LossFn
    count: Count
    collate: Callable[[list[Any]], Batch] = default_collate
    _: KW_ONLY
    name: str = "custom"
    encode: Encode | None = None
    joint_loss: JointLoss | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"a Task's model must be an nn.Module, not a {type(self.model).__name__}")
        for field in ("loss_fn", "count", "collate"):
            if not callable(getattr(self, field)):
                raise TypeError(f"a Task's {field} must be a function: Task(model, samples, loss_fn, count, collate)")
        if (self.encode is None) != (self.joint_loss is None):
            raise ValueError("give a Task both encode and joint_loss, or neither")

    def first_samples(self, most: int) -> list[Any]:
        """Return the first `most` samples, or all of them if there are fewer."""
        samples = self.samples
        is_indexed = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
        with seeded(0):  # a Dataset may augment at random
            if is_indexed and not isinstance(samples, IterableDataset):
                return [samples[index] for index in range(min(most, len(samples)))]
            return list(islice(samples, most))

    def __repr__(self) -> str:
        return f"<Task {self.name}: {type(self.model).__name__}>"


def class_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Return the mean cross-entropy over a batch's labels, whether there is one for each sample or each token."""
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def label_count(batch: Batch) -> int:
    """Return what `class_loss` is a mean over: the batch's labels that aren't padding."""
    return int((batch[1] != data.IGNORE).sum())


def pixel_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Return the mean binary cross-entropy over the pixels of a batch's masks."""
    images, masks = batch
    return F.binary_cross_entropy_with_logits(model(images), masks)


def pixel_count(batch: Batch) -> int:
    """Return what `pixel_loss` is a mean over."""
    return batch[1].numel()


def digits(width: int = 64, depth: int = 2, *, batchnorm: bool = False, seed: int = 0) -> Task:
    """Return the task of classifying handwritten digits with `models.mlp`. `seed` sets the first weights.

    >>> tasks.digits(width=16, depth=1, batchnorm=True)
    <Task digits: Sequential>
    """
    with seeded(seed):
        model = models.mlp(width, depth, batchnorm=batchnorm)
    return Task(model, list(zip(*data.digits(), strict=True)), class_loss, label_count, name="digits")


def hamlet(width: int = 32, depth: int = 2, *, context: int = 128, seed: int = 0) -> Task:
    """Return the task of predicting a speech's next character with `models.Transformer`.

    Speeches have up to `context` characters, so batches are padded. `seed` sets the first weights.

    >>> tasks.hamlet(width=16, depth=1, context=48)
    <Task hamlet: Transformer>
    """
    with seeded(seed):
        model = models.Transformer(width, depth, context)
    return Task(model, data.speeches(context), class_loss, label_count, data.pad_speeches, name="hamlet")


def nuclei(width: int = 16, depth: int = 2, *, size: int = 32, seed: int = 0) -> Task:
    """Return the task of marking the nuclei in microscope patches with `models.segmenter`.

    A patch has `size` pixels a side. `seed` sets the first weights.

    >>> tasks.nuclei(width=8, depth=1, size=16)
    <Task nuclei: Sequential>
    """
    with seeded(seed):
        model = models.segmenter(width, depth)
    return Task(model, list(zip(*data.nuclei(size), strict=True)), pixel_loss, pixel_count, name="nuclei")


BUNDLED: dict[str, Callable[..., Task]] = {"digits": digits, "hamlet": hamlet, "nuclei": nuclei}


def bundled(name: str, at_least: int = 1, **options: Any) -> Task:
    """Return a bundled task by name, with its samples repeated if there are fewer than `at_least`."""
    if name not in BUNDLED:
        raise ValueError(f"unknown task {name!r}; choose from {', '.join(BUNDLED)}")
    task = BUNDLED[name](**options)
    return replace(task, samples=task.samples * max(1, -(-at_least // len(task.samples))))
