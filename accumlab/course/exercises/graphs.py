"""Lesson 01."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab.course.exercises.judging import Target, require_gradient, why_crowded
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, number, own_gradients

SIZES = (4, 3, 1)


def _sample_loss(output: Tensor, mask: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(F.interpolate(output[None], mask.shape[1:])[0], mask)


def _one_pass_each_way(answer: Any, size: int) -> AnswerLog:
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1)).double()
    images = torch.randn(size, 1, 6, 6, dtype=torch.float64)
    masks = [torch.rand(1, 7 + index, 7 + index, dtype=torch.float64).round() for index in range(size)]
    samples = list(zip(images, masks, strict=True))
    parts = own_gradients(model, samples, lambda model, sample: _sample_loss(model(sample[0][None])[0], sample[1]))
    seen = AnswerLog(model)
    seen.run(answer, model, images, list(masks), seen.loss(_sample_loss))
    window = seen.rest
    require_gradient(window, Target(parts, [1 / size] * size, masks, "sample"))
    if len(window.forwards) != 1:
        raise Wrong("1 forward pass through the model", f"{len(window.forwards)}, though the gradient is right")
    if (walks := window.forwards[0].walks) > 1:
        raise Wrong("1 backward pass through the model", f"{walks}, though the gradient is right")
    return seen


def one_backward(answer: Any) -> str:
    for size in SIZES:
        _one_pass_each_way(answer, size)
    return "One forward pass, one backward pass, and the mean's gradient."


def cut_at_output(answer: Any) -> str:
    for size in SIZES:
        seen = _one_pass_each_way(answer, size)
        if sum(call.has_graph for call in seen.rest.losses) < size:
            raise Wrong(f"a call of sample_loss for each of the {size} samples", len(seen.rest.losses))
        if (crowd := seen.most_losses).graphs > 1:
            raise Wrong("one loss's graph alive at a time", f"{crowd.graphs} alive at once", why_crowded(crowd))
    return "One loss's graph at a time, and one pass through the model."


EXERCISES: dict[str, Check] = {
    "01-one-backward": one_backward,
    "01-cut": cut_at_output,
    "01-silent": number(
        6,
        "Each backward adds 2, and since additions save no tensors there is nothing to free and nothing to raise.",
        {
            2: "That is x.grad after one backward, and .grad adds up.",
            3: "That would be so for y = x + 1. Here x appears twice.",
            0: "No error here: does an addition need to save a tensor?",
        },
    ),
}
