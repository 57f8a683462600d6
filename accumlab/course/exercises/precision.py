"""Lesson 07."""

import math
from typing import Any

import torch

from accumlab._types import LossFn
from accumlab.course.exercises.tools import (
    Check,
    Wrong,
    batches,
    classifier,
    close,
    number,
    own_gradients,
    require_weights,
)
from accumlab.experiments.gradients import gradient_error, gradient_of
from accumlab.experiments.tasks import class_loss

SCALE = 1024.0


def one_step(answer: Any) -> str:
    for max_norm in (1e5, 0.05):  # the first never clips, so it shows the scaling alone
        _step(answer, max_norm)
    if _run(answer, classifier(), batches([4] * 3), 1.0, lambda model, batch: class_loss(model, batch) * math.inf)[0]:
        cause = "Only scaler.step(optimizer) skips a window whose gradient has overflowed."
        raise Wrong("no step after an overflow", "a step with an infinite gradient", cause)
    return "Scale, accumulate, unscale, clip, step, update, clear: each in its place."


def _run(answer: Any, model: torch.nn.Module, window: Any, max_norm: float, loss_fn: LossFn = class_loss) -> Any:
    """The gradient at each step, the scale at each step, and the scale afterwards."""
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", SCALE, growth_interval=1)
    steps, scales = [], []
    optimizer.register_step_pre_hook(lambda *_: steps.append(gradient_of(model)))
    optimizer.register_step_pre_hook(lambda *_: scales.append(scaler.get_scale()))
    answer(model, loss_fn, window, optimizer, scaler, max_norm)
    return steps, scales, scaler.get_scale()


def _step(answer: Any, max_norm: float) -> None:
    model, window = classifier(), batches([4] * 3)
    parts = own_gradients(model, window)
    whole = torch.stack(parts).mean(0)
    right = whole * min(1.0, max_norm / whole.norm().item())
    steps, scales, scale = _run(answer, model, window, max_norm)
    if len(steps) != 1:
        raise Wrong("1 optimizer step", len(steps), "Call scaler.step(optimizer) once, after the window.")
    if scales != [SCALE]:
        raise Wrong(
            "the window's own scale at the step", "a new one", "Call scaler.update() after the step, not before."
        )
    if gradient_error(steps[0], right) > 1e-4:  # clipping adds 1e-6 to the norm
        wanted, got = f"a gradient of norm {right.norm():.3g}", f"norm {steps[0].norm():.3g}"
        if not steps[0].any():
            raise Wrong(wanted, got, "There was no gradient at the step. Was it cleared first, or is backward missing?")
        if close(steps[0], right * SCALE):
            raise Wrong(wanted, got, "The step used scaled gradients. Go through scaler.step(optimizer).")
        if max_norm > whole.norm():
            require_weights(steps[0], parts, [1 / 3] * 3)
        if close(steps[0], whole):
            raise Wrong(wanted, got, "The step used the unclipped gradient. Clip before the step.")
        if steps[0].norm() < 2 * max_norm / SCALE:
            raise Wrong(wanted, got, "The gradient was clipped while still scaled. Call scaler.unscale_ first.")
        raise Wrong(wanted, "another direction", "Clip once, after the window's last backward.")
    if scale == SCALE:
        raise Wrong("the scale updated", "the old scale", "Call scaler.update() after the step.")
    if gradient_of(model).any():
        raise Wrong(".grad cleared", "the old gradient", "Call optimizer.zero_grad() after the step.")


EXERCISES: dict[str, Check] = {
    "07-one-step": one_step,
    "07-schedule": number(
        96,
        "32 windows an epoch, the last of them short, for three epochs.",
        {
            750: "That counts micro-batches. The schedule moves once a window.",
            93: "That drops each epoch's short last window.",
            94: "Each epoch ends its own last window: round up first, then multiply.",
            93.75: "Each epoch ends its own last window: round up first, then multiply.",
            32: "That is one epoch.",
        },
        "Count the optimizer steps in one epoch first.",
    ),
}
