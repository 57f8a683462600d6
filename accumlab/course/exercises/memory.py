"""Lesson 04."""

from typing import Any

import torch
from torch import Tensor

from accumlab._text import format_bytes
from accumlab.course.exercises.judging import Target, require_gradient, why_crowded, why_empty, why_scaled
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, close, number, own_gradients, shares
from accumlab.experiments import models
from accumlab.experiments.gradients import gradient_error
from accumlab.experiments.tasks import pixel_loss
from accumlab.memory import track_memory

BUDGET = 3e6
MOST_PASSES = 12


def budget(answer: Any) -> str:
    peak = max(_peak(answer, size) for size in (47, 40, 50, 43))
    return f"The big batch's gradient, with a peak of {format_bytes(peak)}."


def _peak(answer: Any, size: int) -> int:
    model, images = models.segmenter().double(), torch.randn(size, 1, 32, 32, dtype=torch.float64)
    masks = (images > 1).double()
    (right,) = own_gradients(model, [(images, masks)], pixel_loss)
    seen = AnswerLog(model)
    with track_memory() as trace:
        seen.run(answer, model, seen.loss(pixel_loss), images, masks)
    if not close(seen.rest.gradient, right):
        _explain_gradient(seen, images, right)
    if trace.peak_bytes > BUDGET:
        raise Wrong(f"a peak within {format_bytes(BUDGET)}", format_bytes(trace.peak_bytes), _why_full(seen))
    if (passes := len(seen.rest.forwards)) > MOST_PASSES:
        raise Wrong(f"at most {MOST_PASSES} forward passes for {size} images", passes)
    return trace.peak_bytes


def _explain_gradient(seen: AnswerLog, images: Tensor, right: Tensor) -> None:
    """The answer chose its own micro-batches, so they are read from its calls of the loss."""
    window, expected = seen.rest, f"the gradient of all {len(images)} images"
    if not window.gradient.any():
        raise Wrong(expected, "no gradient", why_empty(window))
    chosen = [call.given[1] for call in window.losses]
    sizes = [len(batch[0]) for batch in chosen]
    if chosen and sum(sizes) == len(images) and torch.equal(torch.cat([batch[0] for batch in chosen]), images):
        parts = own_gradients(seen.untouched, chosen, pixel_loss)
        keys = [batch[0] for batch in chosen]
        require_gradient(window, Target(parts, shares(sizes), keys, where=f" of sizes {sizes}"))
    samples = sum(call.size for call in window.forwards)
    cause = f"Only {samples} images went through the model." if samples < len(images) else ""
    error = gradient_error(window.gradient, right)
    raise Wrong(expected, f"an error of {error:.2g}", cause or why_scaled(window.gradient, right))


def _why_full(seen: AnswerLog) -> str:
    crowd = seen.most_forwards
    if crowd.graphs > 1:
        return f"{crowd.graphs} graphs were alive at once. {why_crowded(crowd)}"
    largest = f"The largest forward pass took {max((call.size for call in seen.rest.forwards), default=0)} images."
    kept = " Backward freed none of the saved tensors on its way, which is what retain_graph=True does."
    return largest + kept * seen.rest.retained


EXERCISES: dict[str, Check] = {
    "04-budget": budget,
    "04-largest": number(
        16,
        "16 GB go to weights, gradients and Adam's two moments, which leaves 8 GB for the samples.",
        {
            48: "That many leave no room for the model itself.",
            40: "That many leave 4 GB: room for the weights, and none for their gradients or Adam's state.",
            32: "That many leave 8 GB: room for weights and gradients. Adam keeps two more numbers for each.",
            24: "That many leave 12 GB: room for three numbers a parameter. With Adam there are four.",
        },
    ),
}
