"""Lesson 04."""

from typing import Any

import torch

from accumlab._text import format_bytes
from accumlab.course.exercises.tools import Check, Wrong, close, number, own_gradients
from accumlab.experiments import models
from accumlab.experiments.gradients import gradient_error, gradient_of
from accumlab.experiments.tasks import pixel_loss
from accumlab.memory import track_memory

BUDGET = 3e6
MOST_PASSES = 12


def budget(answer: Any) -> str:
    peak = 0
    for size in (47, 40):
        model, images = models.segmenter().double(), torch.randn(size, 1, 32, 32, dtype=torch.float64)
        masks, passes = (images > 1).double(), []
        (right,) = own_gradients(model, [(images, masks)], pixel_loss)
        model.register_forward_hook(lambda *_: passes.append(1))  # noqa: B023 (used within this turn of the loop)
        with track_memory() as trace:
            answer(model, pixel_loss, images, masks)
        peak = max(peak, trace.peak_bytes)
        if peak > BUDGET:
            cause = "The micro-batches are too large." if len(passes) > 1 else "That is the whole batch at once."
            if len(passes) > 1 and peak > size * 2 * 16 * 32 * 32 * 8:
                cause = "Every micro-batch's graph is alive at once. Call backward inside the loop, and retain nothing."
            raise Wrong(f"a peak within {format_bytes(BUDGET)}", format_bytes(peak), cause)
        if not close(gradient_of(model), right):
            error = gradient_error(gradient_of(model), right)
            cause = f"With {size} samples the last micro-batch may be short. Weight each by its share of the samples."
            raise Wrong("the big batch's gradient", f"an error of {error:.2g}", cause)
        if len(passes) > MOST_PASSES:
            cause = "It fits and it is exact, but it is slower than it need be. Use larger micro-batches."
            raise Wrong(f"at most {MOST_PASSES} forward passes", len(passes), cause)
    return f"The big batch's gradient, with a peak of {format_bytes(peak)}."


EXERCISES: dict[str, Check] = {
    "04-budget": budget,
    "04-largest": number(
        16,
        "16 GB go to weights, gradients and Adam's two moments, which leaves 8 GB for the samples.",
        {
            48: "That leaves no room for the model itself.",
            40: "The weights are counted. What about their gradients, and Adam's state?",
            32: "Weights and gradients are counted. Adam keeps two more numbers for each parameter.",
            24: "Adam keeps two numbers for each parameter, not one.",
        },
        "First take off what doesn't depend on the micro-batch: 4 bytes a number, and how many numbers a parameter?",
    ),
}
