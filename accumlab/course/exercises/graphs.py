"""Lesson 01."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab.course.exercises.tools import Check, Wrong, number, own_gradients, require_weights
from accumlab.experiments.gradients import gradient_of


def _events(answer: Any, size: int) -> list[str]:
    """Check the gradient, and return what ran, in order."""
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1)).double()
    images = torch.randn(size, 1, 6, 6, dtype=torch.float64)
    masks = [torch.rand(1, 7 + index, 7 + index, dtype=torch.float64).round() for index in range(size)]
    events: list[str] = []

    def sample_loss(output: Tensor, mask: Tensor) -> Tensor:
        loss = F.binary_cross_entropy_with_logits(F.interpolate(output[None], mask.shape[1:])[0], mask)
        events.append("loss")
        if loss.requires_grad:
            loss.register_hook(lambda _: events.append("loss backward"))
        return loss

    samples = list(zip(images, masks, strict=True))
    parts = own_gradients(model, samples, lambda model, sample: sample_loss(model(sample[0][None])[0], sample[1]))
    events.clear()
    model.register_forward_hook(lambda *_: events.append("forward"))
    next(model.parameters()).register_hook(lambda _: events.append("backward"))
    answer(model, images, masks, sample_loss)
    require_weights(gradient_of(model), parts, [1 / size] * size, "samples")
    if (passes := events.count("forward")) > 1:
        raise Wrong("1 forward pass", passes, "The gradient is right, but the task is to keep the one batched pass.")
    if (passes := events.count("backward")) > 1:
        cause = "The gradient is right, but retain_graph=True walks the whole batch's graph once for each sample."
        raise Wrong("1 backward pass through the model", passes, cause)
    return events


def one_backward(answer: Any) -> str:
    for size in (4, 3):
        _events(answer, size)
    return "One forward pass, one backward pass, and the mean's gradient."


def cut_at_output(answer: Any) -> str:
    for size in (4, 3):
        if [event for event in _events(answer, size) if "loss" in event] != ["loss", "loss backward"] * size:
            cause = "The gradient is right, but all the losses' graphs are alive at once. Back-propagate each to a cut."
            raise Wrong("each loss back-propagated before the next is made", "several losses waiting", cause)
    return "One loss's graph at a time, and one pass through the model."


EXERCISES: dict[str, Check] = {
    "01-one-backward": one_backward,
    "01-cut": cut_at_output,
    "01-silent": number(
        6,
        "Each backward adds 2, and since additions save no tensors there is nothing to free and nothing to raise.",
        {
            2: "That is one backward. .grad adds up.",
            3: "x appears twice in y, so each backward adds 2.",
            0: "No error here: does an addition need to save a tensor?",
        },
        "Work out dy/dx, then remember that .grad adds up.",
    ),
}
