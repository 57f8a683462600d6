"""Lessons 00 and 02."""

from typing import Any

import torch

from accumlab.course.exercises.tools import (
    Check,
    Wrong,
    batches,
    classifier,
    close,
    number,
    own_gradients,
    require_freed,
    require_weights,
)
from accumlab.experiments.gradients import gradient_of
from accumlab.experiments.tasks import class_loss


def equal_window(answer: Any) -> str:
    for length in (4, 3, 7):
        _equal_window(answer, length)
    return "That is the big batch's gradient, with one micro-batch's graph alive at a time."


def _equal_window(answer: Any, length: int) -> None:
    model, window = classifier(), batches([5] * length)
    parts, events, losses = own_gradients(model, window), [], []

    def loss_fn(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        events.append("forward")
        losses.append(class_loss(model, batch))
        losses[-1].register_hook(lambda _: events.append("backward"))
        return losses[-1].clone()

    answer(model, loss_fn, window)
    require_weights(gradient_of(model), parts, [1 / length] * length)
    if events[:2] == ["forward", "forward"]:
        cause = "The gradient is right, but the graphs pile up, so little memory is saved. Call backward in the loop."
        raise Wrong("one graph alive at a time", "a second forward pass before the first backward", cause)
    require_freed(losses)


def input_gradients(answer: Any) -> str:
    for length in (3, 5):
        models = [classifier() for _ in range(length)]
        x = torch.randn(6, dtype=torch.float64, requires_grad=True)
        right = torch.stack([torch.autograd.grad(model(x).max(), x)[0] for model in models])
        result = answer(models, x)
        if not isinstance(result, list | tuple) or len(result) != length or not all(map(torch.is_tensor, result)):
            cause = "Return one gradient for each model. Note that autograd.grad gives a tuple, so take its [0]."
            raise Wrong(f"a list of {length} tensors", f"{result!r:.60}", cause)
        got = torch.stack(list(result))
        if close(got, right):
            continue
        expected = "each model's own gradient"
        if (got == got[0]).all():
            cause = "Every entry is the same tensor: x.grad is changed in place, so store a copy or use autograd.grad."
            raise Wrong(expected, f"{length} equal tensors", cause)
        if close(got, right.cumsum(0)):
            raise Wrong(
                expected, "g₀, g₀ + g₁, …", "x.grad is never cleared: model.zero_grad() doesn't reach an input."
            )
        raise Wrong(expected, "other numbers", "Take the gradient of model(x).max() with respect to x.")
    return "One gradient a model, and none leaked into the next."


EXERCISES: dict[str, Check] = {
    "00-steps": number(
        32,
        "31 whole windows, and a short one of 8 samples. Lesson 03 shows what that last one needs.",
        {
            125: "That is the number of micro-batches. A step takes a window of them.",
            31: "That leaves the last micro-batch out. A short window is still stepped.",
            31.25: "A window may be short, but a step is whole.",
        },
        "Count the micro-batches first, then the windows.",
    ),
    "00-window": equal_window,
    "02-running-total": equal_window,
    "02-input-gradients": input_gradients,
    "02-triangle": number(
        45,
        "The steps use 3, 6, 9, 12 and 15. The optimizer is stepping on a growing history.",
        {
            15: "That is the last step's gradient alone, or the total in a loop that clears. Add up all five steps.",
            -45: "The size is right. The question asks how far down, so leave out the sign.",
            30: "Check the first step: it already has a gradient of 3.",
        },
        "Write down .grad at each of the five steps, and add them up.",
    ),
}
