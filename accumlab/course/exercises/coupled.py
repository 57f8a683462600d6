"""Lesson 09."""

from typing import Any

import torch
from torch import Tensor

from accumlab._text import format_bytes
from accumlab.course.exercises.tools import Check, Wrong, close, number, own_gradients
from accumlab.experiments import models
from accumlab.experiments.gradients import gradient_error, gradient_of
from accumlab.memory import track_memory


def _spread(outputs: Tensor) -> Tensor:
    return torch.pdist(outputs).neg().exp().mean().log()


def cache(answer: Any) -> str:
    for sizes in ([8] * 6, [3, 9, 9, 9, 9, 5]):
        model = torch.nn.Sequential(
            torch.nn.Tanh(), models.segmenter(), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()
        ).double()
        images = torch.randn(sum(sizes), 1, 12, 12, dtype=torch.float64)
        window = list(images.split(sizes))
        with track_memory() as whole:
            (right,) = own_gradients(model, [images], lambda model, batch: _spread(model(batch)))
        apart = torch.stack(own_gradients(model, window, lambda model, batch: _spread(model(batch)))).mean(0)
        with track_memory() as trace:
            answer(model, _spread, window)
        gradient = gradient_of(model)
        if not close(gradient, right):
            cause = "Give each micro-batch its own rows of the cached gradient."
            if not gradient.any():
                cause = "The gradient stopped at the cache. Encode each micro-batch again, and back-propagate its rows."
            elif close(gradient, apart):
                cause = "Each micro-batch was compared only with itself. Take one loss over all the outputs."
            elif close(gradient * len(sizes), right):
                cause = "The cached gradient already belongs to the whole window's loss, so don't divide by N."
            raise Wrong("the big batch's gradient", f"an error of {gradient_error(gradient, right):.2g}", cause)
        if trace.peak_bytes > 0.4 * whole.peak_bytes:
            cause = "The gradient is right, but every micro-batch's graph is kept. Run the first pass under no_grad."
            raise Wrong(f"a peak within {format_bytes(0.4 * whole.peak_bytes)}", format_bytes(trace.peak_bytes), cause)
    return "The big batch's gradient, at one micro-batch's memory."


EXERCISES: dict[str, Check] = {
    "09-cache": cache,
    "09-negatives": number(
        15,
        "The window's length makes no difference. The big batch would give 1,023.",
        {
            1023: "That is the big batch. With plain accumulation, which samples are in the same forward pass?",
            1024: "That is the big batch. With plain accumulation, which samples are in the same forward pass?",
            16: "Nearly: one of those is its own partner.",
        },
        "The loss sees one micro-batch at a time.",
    ),
}
