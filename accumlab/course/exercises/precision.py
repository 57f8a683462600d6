"""Lesson 07."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from accumlab.course.exercises.judging import Target, require_clipped, require_gradient, require_steps
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, batches, classifier, close, number, own_gradients
from accumlab.experiments.tasks import class_loss

SCALE = 1024.0
NEVER = 1e9  # a max_norm that no gradient here reaches, even while it is scaled


@dataclass
class _Run:
    seen: AnswerLog
    target: Target
    scales: list[float]  # at each step
    final_scale: float


def _run(answer: Any, length: int, max_norm: float, steepness: float) -> _Run:
    def loss_fn(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        return steepness * class_loss(model, batch)

    model, window = classifier(), batches([4] * length)
    target = Target(own_gradients(model, window, loss_fn), [1 / length] * length, [inputs for inputs, _ in window])
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", SCALE, growth_interval=1)
    seen, scales = AnswerLog(model, optimizer), []
    optimizer.register_step_pre_hook(lambda *_: scales.append(scaler.get_scale()))
    seen.run(answer, model, seen.loss(loss_fn), window, optimizer, scaler, max_norm)
    return _Run(seen, target, scales, scaler.get_scale())


def one_step(answer: Any) -> str:
    for length in (3, 4):  # a gentle loss, which no usual limit clips, shows the scaling alone
        _require_unclipped(_run(answer, length, NEVER, 0.01))
    _require_clipped(_run(answer, 3, 0.5, 20), 0.5)
    _require_no_other_limit(_run(answer, 3, NEVER, 1000))
    _require_clipped(_run(answer, 4, 3.0, 20), 3.0)
    _require_skipped(_run(answer, 3, 1.0, math.inf))
    return "One step on the unscaled, clipped gradient, none after an overflow, and all ready for the next window."


def _require_unclipped(run: _Run) -> None:
    require_steps(run.seen, 1, "one window")
    if run.scales != [SCALE]:
        got = f"a scale of {run.scales[0]:g}"
        raise Wrong(f"the window's own scale, {SCALE:g}, at the step", got, "The scaler was updated before the step.")
    (step,), right = run.seen.steps, run.target.gradient
    expected, got = f"a gradient of norm {right.norm():.3g}", f"a norm of {step.gradient.norm():.3g}"
    if close(step.gradient, right * SCALE):
        raise Wrong(expected, got, f"The step used gradients that were still scaled by {SCALE:g}.")
    given = [sum(call.weight for call in calls) for calls in run.target.calls(step)]
    if close(given, run.target.weights) and close(step.gradient, right / SCALE):
        raise Wrong(expected, got, f"The losses were not scaled, but the gradient was divided by the scale, {SCALE:g}.")
    require_gradient(step, run.target)
    _require_ready(run, 2 * SCALE, "")


def _require_clipped(run: _Run, max_norm: float) -> None:
    require_steps(run.seen, 1, "one window")
    (step,), whole = run.seen.steps, run.target.gradient
    if close(step.gradient, whole / whole.norm() * max_norm / SCALE, 1e-4):
        cause = f"That is max_norm over the scale, {SCALE:g}: the gradient was clipped while still scaled."
        raise Wrong(f"a gradient of norm {max_norm:g}", f"a norm of {step.gradient.norm():.3g}", cause)
    require_clipped(step, run.target, max_norm)


def _require_no_other_limit(run: _Run) -> None:
    require_steps(run.seen, 1, "one window")
    gradient, whole = run.seen.steps[0].gradient, run.target.gradient
    if not close(gradient, whole):
        expected = f"a gradient of norm {whole.norm():.3g}, left as it is with max_norm={NEVER:g}"
        raise Wrong(expected, f"a norm of {gradient.norm():.3g}")


def _require_skipped(run: _Run) -> None:
    if run.seen.steps:
        raise Wrong("no step after an overflow", "a step, with a gradient that is not finite")
    _require_ready(run, SCALE / 2, " after an overflow")


def _require_ready(run: _Run, scale: float, when: str) -> None:
    if run.final_scale != scale:
        cause = "The scaler was never updated." if run.final_scale == SCALE else ""
        raise Wrong(f"the scale updated from {SCALE:g} to {scale:g}{when}", f"{run.final_scale:g}", cause)
    if run.seen.rest.gradient.any():
        raise Wrong(f".grad cleared for the next window{when}", "gradient still in it")


EXERCISES: dict[str, Check] = {
    "07-one-step": one_step,
    "07-schedule": number(
        96,
        "32 windows an epoch, the last of them short, for three epochs.",
        {
            750: "That counts micro-batches. The schedule moves once a window.",
            93: "That is the number of whole windows. Each epoch's short last window is stepped too.",
            94: "That many would do if windows ran on across epochs. Here each epoch ends its own last window.",
            93.75: "That is 750 / 8. Each epoch ends its own last window, and a step is whole.",
            32: "That is one epoch.",
        },
    ),
}
