"""Inputs and checks that the graders share. They work in float64 on the CPU, on data that no lesson has shown."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._text import shorten
from accumlab._training import Batch, LossFn
from accumlab.experiments.gradients import gradient_error, gradient_of
from accumlab.experiments.tasks import class_loss

Check = Callable[[Any], str]
TOLERANCE = 1e-6  # loose enough for a weight that the learner worked out in float32


class Wrong(Exception):
    """Raised by a grader for a wrong answer. `cause` is a fact measured on this answer, or "". It is never a guess."""

    def __init__(self, expected: object, got: object, cause: str = "") -> None:
        super().__init__(str(expected), str(got), cause)
        self.expected, self.got, self.cause = self.args


def classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def batches(sizes: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(size, 6, dtype=torch.float64), torch.randint(4, (size,))) for size in sizes]


def own_gradients(model: nn.Module, window: Sequence[Batch], loss_fn: LossFn = class_loss) -> list[Tensor]:
    """Return each micro-batch's gradient alone, from a copy of the model."""
    twin, found = copy.deepcopy(model), []
    for batch in window:
        twin.zero_grad()
        loss_fn(twin, batch).backward()
        found.append(gradient_of(twin))
    return found


def shares(counts: Sequence[float]) -> list[float]:
    return [count / sum(counts) for count in counts]


def mix(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack(list(parts), 1) @ torch.tensor(weights, dtype=torch.float64)


def matches(got: Any, expected: Any, tolerance: float = TOLERANCE) -> bool:
    got, expected = (torch.as_tensor(value, dtype=torch.float64) for value in (got, expected))
    return got.numel() == expected.numel() and gradient_error(got, expected) < tolerance


def cause_of(got: Any, known: Iterable[tuple[Any, str]]) -> str:
    """`known` pairs wrong results with their causes. Return the cause of the first that equals `got`, or ""."""
    return next((cause for result, cause in known if matches(got, result)), "")


def describe_answer(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return shorten(repr(value), 60)


def as_number(value: Any) -> float:
    """Return the number that an answer returned, or raise `Wrong` if it is something else."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    try:
        if not isinstance(value, str | Tensor):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise Wrong("one number to be returned", describe_answer(value))


def require_list(got: Any, length: int, expected: str) -> None:
    """Require a list or a tuple of that `length`. `expected` says so in the exercise's words."""
    if not isinstance(got, list | tuple) or len(got) != length:
        raise Wrong(expected, describe_answer(got))


def require_number(got: Any, right: Any, given: str, known: Sequence[tuple[Any, str]] = ()) -> None:
    """Require the `right` number for the inputs `given`. `known` pairs wrong results with their causes."""
    value = as_number(got)
    if not matches(value, right):
        raise Wrong(f"{float(right):.6g} for {given}", f"{value:.6g}", cause_of(value, known))


def number(right: float, praise: str, known: Mapping[float, str]) -> Check:
    """Return the grader of an exercise whose answer is a number. `known` has the causes of some wrong ones."""

    def check(answer: Any) -> str:
        try:
            value = float(answer)
        except (TypeError, ValueError, RuntimeError):
            raise Wrong("a plain number", describe_answer(answer)) from None
        if math.isclose(value, right, rel_tol=TOLERANCE):
            return praise
        cause = next((text for other, text in known.items() if math.isclose(value, other, rel_tol=TOLERANCE)), "")
        expected = "a larger number" if value < right else "a smaller number" if value > right else "a number"
        raise Wrong(expected, f"{value:g}", cause)

    return check
