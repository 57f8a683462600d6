"""Lesson 11's experiment: race one small digit classifier to a target loss, at many rates and seeds at once."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accumlab._device import seeded
from accumlab.experiments import data, models

WIDTH = 32
EVAL_SPACING = 1.08  # the loss over all digits is slow, so the step number grows by this factor between evaluations
SLOWEST_RATIO = 2  # after the best rate reaches the target, the others get up to this many times its steps
MOST_STEPS = 20_000  # the limit if no rate reaches the target


@dataclass(frozen=True)
class Race:
    """The results for one batch size. `steps` is infinite for a run that diverged, or was stopped as too slow."""

    rates: tuple[float, ...]
    looks: Tensor  # the steps after which the loss was measured
    losses: Tensor  # [looks, rates, seeds], over all the digits
    steps: Tensor  # [rates, seeds], to reach the target

    @property
    def best(self) -> int:
        """The index of the rate that reached the target in the fewest steps, by the median over seeds."""
        return int(self.steps.median(1).values.argmin())

    @property
    def best_rate(self) -> float:
        return self.rates[self.best]

    @property
    def best_steps(self) -> Tensor:
        return self.steps[self.best]


def race(kind: Any, batch_size: int, rates: Sequence[float], seeds: Sequence[int], target: float) -> Race:
    """Train lesson 11's classifier with each of `rates` and `seeds`, until its loss on all digits reaches `target`.

    `kind` is the optimizer's class: SGD or Adam, whose step is the rate times something that doesn't depend on it. Each
    step takes `batch_size` samples. The runs go side by side on the CPU, as one stack of matrices.

    >>> course.race(torch.optim.SGD, 64, rates=[0.01, 0.5], seeds=[0], target=2.0).best_rate
    0.5
    """
    return _race(kind, batch_size, tuple(rates), tuple(seeds), target)


@functools.cache  # so that running the lesson's cell again is free
def _race(kind: Any, batch_size: int, rates: tuple[float, ...], seeds: tuple[int, ...], target: float) -> Race:
    images, labels = data.digits()
    first = zip(*map(_initial_weights, seeds), strict=True)
    # Each layer's weights are [seeds, rates, outputs, inputs], so that the runs of one seed can share its batch.
    weights = [torch.stack(layer)[:, None].repeat(1, len(rates), 1, 1).requires_grad_() for layer in first]
    moves = [torch.zeros_like(weight) for weight in weights]
    optimizer, scale = kind(moves, lr=1.0, fused=True), torch.tensor(rates)[:, None, None]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    looks: list[int] = []
    losses: list[Tensor] = []
    steps = torch.full((len(rates), len(seeds)), math.inf)
    for step in range(1, MOST_STEPS + 1):
        rows = torch.stack([torch.randint(len(images), (batch_size,), generator=own) for own in generators])
        gradients = torch.autograd.grad(_losses(weights, images[rows], labels[rows]).sum(), weights)
        with torch.no_grad():
            for move, gradient in zip(moves, gradients, strict=True):
                move.zero_().grad = gradient
            optimizer.step()
            for weight, move in zip(weights, moves, strict=True):
                weight.addcmul_(move, scale)
            if not looks or step >= EVAL_SPACING * looks[-1]:
                looks.append(step)
                losses.append(_losses(weights, images[None], labels[None]).T)
                steps[steps.isinf() & (losses[-1] <= target)] = step
        if step >= SLOWEST_RATIO * steps.median(1).values.min():
            break
    return Race(rates, torch.tensor(looks), torch.stack(losses), steps)


def _initial_weights(seed: int) -> list[Tensor]:
    """Return the model's parameters as matrices. A bias has one column."""
    with seeded(seed):
        return [parameter.detach().view(len(parameter), -1) for parameter in models.mlp(WIDTH, 1).parameters()]


def _losses(weights: list[Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """Return the mean losses as [seeds, rates]. Samples are the last dimension, which is faster with ten classes."""
    first, first_bias, second, second_bias = weights
    hidden = (first.flatten(1, 2) @ images.mT).add_(first_bias.flatten(1, 2)).relu_()
    logits = second @ hidden.unflatten(1, (-1, WIDTH)) + second_bias
    labels = labels[:, None].expand(*logits.shape[:2], -1)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(0, 1), reduction="none").view_as(labels).mean(2)
