"""What the exercises' checkers share. They work in float64 on the CPU, on inputs that the lesson hasn't shown."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accumlab._text import format_numbers
from accumlab._types import Batch, LossFn
from accumlab.experiments.gradients import fit_weights, gradient_error, gradient_of
from accumlab.experiments.tasks import class_loss
from accumlab.graph import snapshot

Check = Callable[[Any], str]
TOLERANCE = 1e-6  # loose enough for a weight that the learner worked out in float32


class Wrong(Exception):
    def __init__(self, expected: object, got: object, cause: str) -> None:
        super().__init__(str(expected), str(got), cause)
        self.expected, self.got, self.cause = self.args


def classifier(*middle: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 4)).double()


def batches(sizes: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(size, 6, dtype=torch.float64), torch.randint(4, (size,))) for size in sizes]


def own_gradients(model: nn.Module, window: Sequence[Batch], loss_fn: LossFn = class_loss) -> list[Tensor]:
    twin, found = copy.deepcopy(model), []
    for batch in window:
        twin.zero_grad()
        loss_fn(twin, batch).backward()
        found.append(gradient_of(twin))
    return found


def weights_of(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def close(got: Any, expected: Any) -> bool:
    got, expected = (torch.as_tensor(value, dtype=torch.float64) for value in (got, expected))
    return got.numel() == expected.numel() and gradient_error(got, expected) < TOLERANCE


def require_weights(
    gradient: Tensor, parts: Sequence[Tensor], right: Sequence[float], noun: str = "micro-batches"
) -> None:
    """Raise unless `gradient` is Σ rightᵢ·partᵢ, and work out from the weights that it really has what went wrong."""
    basis = torch.stack(list(parts), 1)
    if close(gradient, expected := basis @ torch.tensor(right, dtype=torch.float64)):
        return
    wanted = f"weights {format_numbers(right)} for the {noun}"
    if not gradient.any():
        cause = "Nothing reached the model. Is backward missing, zero_grad after it, or the graph cut by detach?"
        raise Wrong(wanted, "no gradient", cause + " (torch.tensor(losses) cuts it too: use torch.stack.)")
    found = fit_weights(gradient, parts)
    if found is None or not close(basis @ torch.tensor(found, dtype=torch.float64), gradient):
        got = f"a gradient with error {gradient_error(gradient, expected):.2g}"
        raise Wrong(
            wanted, got, "It isn't a weighted sum of their gradients. Was the loss, the data or the model changed?"
        )
    raise Wrong(wanted, f"weights {format_numbers(found)}", _diagnose(found, right, noun))


def _diagnose(found: Sequence[float], right: Sequence[float], noun: str) -> str:
    size = len(found)

    def like(pattern: Sequence[float]) -> bool:
        return close([weight / sum(found) for weight in found], [weight / sum(pattern) for weight in pattern])

    unused = [abs(weight) < TOLERANCE for weight in found]
    if size > 1 and all(unused[:-1]):
        return "Only the last one counts. Is zero_grad inside the loop, or backward after it with only the last loss?"
    if any(unused):
        return f"Some of the {noun} never reached the gradient. Is one skipped, or wrongly counted as 0?"
    countdown = range(size, 0, -1)
    if not like(right) and (like(countdown) or like([w * n for w, n in zip(right, countdown, strict=True)])):
        return "Earlier ones count more often than later ones. Is the running total being back-propagated?"
    if like(right):
        ratio = sum(found) / sum(right)
        if ratio > 1:
            question = "Is a division missing, or by the wrong number?"
            return f"The direction is right, but it is {ratio:.3g} times too large. {question}"
        return (
            f"The direction is right, but it is {1 / ratio:.3g} times too small. Is it divided twice, or by too much?"
        )
    if like([1] * size):
        return "All got the same weight, but they have different counts. Weight each by count / total."
    return "The weights don't follow the counts. Count exactly what the loss takes its mean over, and no padding."


def require_freed(tensors: Sequence[Tensor]) -> None:
    if not all(snapshot(tensor).freed for tensor in tensors):
        cause = "The gradient is right, but retain_graph=True keeps each graph through the next forward pass. Drop it."
        raise Wrong("each graph freed by its backward", "retained graphs", cause)


def number(right: float, praise: str, mistakes: Mapping[float, str], otherwise: str) -> Check:
    """An exercise whose answer is a number. A wrong one gets a nudge, not the right one."""

    def check(answer: Any) -> str:
        try:
            value = float(answer)
        except (TypeError, ValueError, RuntimeError):
            raise Wrong("a number", repr(answer), "Write the answer as a plain number.") from None
        if math.isclose(value, right, rel_tol=1e-6):
            return praise
        causes = (cause for mistake, cause in mistakes.items() if math.isclose(value, mistake, rel_tol=1e-6))
        raise Wrong("a larger number" if value < right else "a smaller number", f"{value:g}", next(causes, otherwise))

    return check
