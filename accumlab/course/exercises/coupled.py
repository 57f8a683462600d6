"""Lesson 09."""

from typing import Any

import torch
from torch import Tensor, nn

from accumlab.course.exercises.judging import require_one_graph, why_empty, why_lost, why_scaled
from accumlab.course.exercises.observing import AnswerLog, Window
from accumlab.course.exercises.tools import Check, Wrong, close, number, own_gradients
from accumlab.experiments.gradients import gradient_error


def _spread(outputs: Tensor) -> Tensor:
    return torch.pdist(outputs).neg().exp().mean().log()


def cache(answer: Any) -> str:
    for sizes in ([8] * 6, [3, 9, 9, 7, 9, 5]):
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4)).double()
        inputs = torch.randn(sum(sizes), 6, dtype=torch.float64)
        (right,) = own_gradients(model, [inputs], lambda model, batch: _spread(model(batch)))
        seen = AnswerLog(model)
        seen.run(answer, model, seen.loss(_spread), list(inputs.split(sizes)))
        window, expected = seen.rest, f"the big batch's gradient, for micro-batches of sizes {sizes}"
        if not window.gradient.any():
            raise Wrong(expected, "no gradient", why_empty(window))
        if not close(window.gradient, right):
            error = gradient_error(window.gradient, right)
            raise Wrong(expected, f"an error of {error:.2g}", _why_wrong(window, right, len(inputs)))
        require_one_graph(seen, max(sizes))
    return "The big batch's gradient, with one micro-batch's graph alive at a time."


def _why_wrong(window: Window, right: Tensor, rows: int) -> str:
    if window.losses and (most := max(call.size for call in window.losses)) < rows:
        return f"joint_loss never saw more than {most} of the {rows} rows at once."
    if (walked := sum(call.size for call in window.forwards if call.walks)) < rows:
        return f"Backward went through the model for only {walked} of the {rows} samples."
    return why_scaled(window.gradient, right) or why_lost(window)


EXERCISES: dict[str, Check] = {
    "09-cache": cache,
    "09-negatives": number(
        15,
        "The window's length makes no difference. The big batch would give 1,023.",
        {
            1023: "That is so in the big batch. With plain accumulation, which samples are in the same forward pass?",
            1024: "That is the big batch's size. With plain accumulation, which samples are in the same forward pass?",
            16: "That is the micro-batch's size, and one of those is the sample's own partner.",
        },
    ),
}
