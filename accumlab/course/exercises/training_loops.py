"""Lessons 07, 10 and 13: whole loops, with a scaler, a clip, a schedule or an average of the weights."""

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from accumlab._text import format_numbers
from accumlab._training import LossFn
from accumlab.course.exercises import judging, support
from accumlab.course.exercises.observing import AnswerLog, AnswerWindow
from accumlab.course.exercises.support import Check, Wrong
from accumlab.experiments.tasks import class_loss
from accumlab.tools.checker import KINDS

SCALE = 1024.0  # the GradScaler's, at the start
NO_CLIP = 1e9  # a max_norm that no gradient here reaches, even while it is scaled
GENTLE, STEEP = 0.01, 20  # factors on the loss, for a gradient norm well below and well above the usual max_norm
STEPS, MICRO_BATCH_SIZE = 3, 5
VERDICTS = {
    "": "same",
    "sums its losses": "different",
    "decays its learning rate at each micro-batch": "different",
    "never steps": "undecided",
}


def _steep_loss(steepness: float) -> LossFn:
    return lambda model, batch: steepness * class_loss(model, batch)


class _ScaledRun:
    """What an answer did with one window and a GradScaler."""

    def __init__(self, answer: Any, length: int, max_norm: float, steepness: float) -> None:
        model, window, loss_fn = support.classifier(), support.batches([4] * length), _steep_loss(steepness)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        self.target = judging.target_for(model, window, [4] * length, loss_fn)
        self.scaler = torch.amp.GradScaler("cpu", SCALE, growth_interval=1)
        self.seen = AnswerLog(model, optimizer)
        self.scales: list[float] = []  # at each step
        optimizer.register_step_pre_hook(lambda *_: self.scales.append(self.scaler.get_scale()))
        self.model = model
        self.call = partial(answer, model, self.seen.loss(loss_fn), window, optimizer, self.scaler, max_norm)
        self.seen.run(self.call)

    def only_step(self) -> AnswerWindow:
        judging.require_steps(self.seen, 1, "one window")
        return self.seen.steps[0]


def one_step(answer: Any) -> str:
    for length in (3, 4):  # a gradient too small to be clipped tests the scaling alone
        _require_unclipped(_ScaledRun(answer, length, NO_CLIP, GENTLE))
    _require_clipped(_ScaledRun(answer, 3, 0.5, STEEP), 0.5)
    _require_no_other_limit(_ScaledRun(answer, 3, NO_CLIP, 1000))
    _require_clipped(_ScaledRun(answer, 4, 3.0, STEEP), 3.0)
    _require_skipped(_ScaledRun(answer, 3, 1.0, math.inf))
    return "One step on the unscaled, clipped gradient, none after an overflow, and all ready for the next window."


def _require_unclipped(run: _ScaledRun) -> None:
    step, right = run.only_step(), run.target.gradient
    if run.scales != [SCALE]:
        got = f"a scale of {run.scales[0]:g}"
        raise Wrong(f"the window's own scale, {SCALE:g}, at the step", got, "The scaler was updated before the step.")
    expected, got = f"a gradient of norm {right.norm():.3g}", f"a norm of {step.gradient.norm():.3g}"
    if support.matches(step.gradient, right * SCALE):
        raise Wrong(expected, got, f"The step used gradients that were still scaled by {SCALE:g}.")
    given = run.target.loss_weights(step)
    if support.matches(given, run.target.weights) and support.matches(step.gradient, right / SCALE):
        raise Wrong(expected, got, f"The losses were not scaled, but the gradient was divided by the scale, {SCALE:g}.")
    judging.require_gradient(step, run.target)
    _require_ready(run, 2 * SCALE, "")


def _require_clipped(run: _ScaledRun, max_norm: float) -> None:
    step, whole = run.only_step(), run.target.gradient
    if support.matches(step.gradient, whole / whole.norm() * max_norm / SCALE, judging.CLIP_TOLERANCE):
        cause = f"That is max_norm over the scale, {SCALE:g}: the gradient was clipped while still scaled."
        raise Wrong(f"a gradient of norm {max_norm:g}", f"a norm of {step.gradient.norm():.3g}", cause)
    judging.require_clipped(step, run.target, max_norm)


def _require_no_other_limit(run: _ScaledRun) -> None:
    gradient, whole = run.only_step().gradient, run.target.gradient
    if not support.matches(gradient, whole):
        expected = f"a gradient of norm {whole.norm():.3g}, left as it is with max_norm={NO_CLIP:g}"
        raise Wrong(expected, f"a norm of {gradient.norm():.3g}")


def _require_skipped(run: _ScaledRun) -> None:
    if run.seen.steps:
        raise Wrong("no step after an overflow", "a step, with a gradient that is not finite")
    _require_ready(run, SCALE / 2, " after an overflow")


def _require_ready(run: _ScaledRun, scale: float, when: str) -> None:
    if (final := run.scaler.get_scale()) != scale:
        cause = "The scaler was never updated." if final == SCALE else ""
        raise Wrong(f"the scale updated from {SCALE:g} to {scale:g}{when}", f"{final:g}", cause)
    judging.require_ready_for_more(run.seen, run.model, run.call)


def measure(answer: Any) -> str:
    for mistake, verdict in VERDICTS.items():
        calls: list[tuple[int, int]] = []
        got = answer(partial(_training, mistake, calls))
        if not {(32, 1), (8, 4)} <= set(calls) and verdict != "undecided":
            made = ", ".join(f"train{call}" for call in calls)
            raise Wrong("calls of train(32, 1) and train(8, 4)", made or "no call")
        if got is not (verdict == "same"):
            which = f"a training that {mistake}" if mistake else "a right training"
            expected = f"{verdict == 'same'} for {which}"
            raise Wrong(expected, support.describe_answer(got), f'Its verdict is "{verdict}".')
    return "It passes a right loop, and fails a wrong scale, a wrong schedule, and a run with nothing to compare."


def _training(mistake: str, calls: list[tuple[int, int]], size: int, window_length: int) -> None:
    calls.append((size, window_length))
    torch.manual_seed(0)
    model, ((x, y),) = support.classifier(), support.batches([32 * STEPS])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for done, batch in enumerate(zip(x.split(size), y.split(size), strict=True), 1):
        (class_loss(model, batch) / (1 if mistake == "sums its losses" else window_length)).backward()
        if mistake == "decays its learning rate at each micro-batch":
            optimizer.param_groups[0]["lr"] *= 0.9
        if done % window_length == 0 and mistake != "never steps":
            optimizer.step()
            optimizer.zero_grad()


def name_the_kind(answer: Any) -> str:
    known = {
        "stale-grad": "That would be gradient stepped twice. Here zero_grad runs between any two steps.",
        "misscaled-loss": "The division is right for four micro-batches. How many are in .grad at the step?",
        "leftover-grad": "That is about the end of an epoch. This happens in every window.",
    }
    kind = str(answer).strip().lower().replace("_", "-").replace(" ", "-")
    if kind not in KINDS:
        raise Wrong("one of the kinds in the table, as a string", support.describe_answer(answer))
    if kind != "lost-grad":
        raise Wrong("another kind", kind, known.get(kind, ""))
    return "The clear comes after the window's first backward, so a quarter of the data is never stepped."


def repair(answer: Any) -> str:
    # A clip hides a wrong scale, so a gentle loss comes first. The steep one gives the clip something to do.
    for length, steepness in ((4, GENTLE), (3, GENTLE), (4, STEEP), (3, STEEP)):
        _train_with_clip(answer, length, steepness)
    return "Every step has the big batch's gradient, clipped to 1, and the history holds numbers with no graph."


def _train_with_clip(answer: Any, length: int, steepness: float) -> None:
    loss_fn = _steep_loss(steepness)
    model, loader = support.classifier(), support.batches([MICRO_BATCH_SIZE] * (STEPS * length))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = AnswerLog(model, optimizer)
    history = seen.run(answer, model, seen.loss(loss_fn), optimizer, list(loader), length)
    for step, target in judging.step_targets(seen, loader, length, loss_fn):
        if target.gradient.norm() > 1:
            judging.require_clipped(step, target, 1.0)
        else:
            judging.require_gradient(step, target)
    judging.require_one_graph(seen, MICRO_BATCH_SIZE)
    losses = [loss_fn(seen.model_at(place // length), batch).item() for place, batch in enumerate(loader)]
    _require_history(history, losses, length)


def _require_history(history: Any, losses: list[float], length: int) -> None:
    expected = f"a history of the {len(losses)} micro-batches' losses to be returned, with no graph"
    if not hasattr(history, "__len__") or len(history) != len(losses):
        raise Wrong(expected, support.describe_answer(history))
    for entry in history:
        if isinstance(entry, Tensor) and entry.requires_grad:
            raise Wrong(expected, "tensors with a grad_fn", "Each entry keeps its micro-batch's graph.")
        if not hasattr(entry, "__float__"):
            raise Wrong(expected, f"entries of type {type(entry).__name__}")
    got = [float(entry) for entry in history]
    # The loss may be logged before or after its division.
    if not support.matches(got, losses) and not support.matches([length * value for value in got], losses):
        raise Wrong(f"the history {format_numbers(losses, 4)}", format_numbers(got, 4))


def schedule(answer: Any) -> str:
    for samples, size, length, epochs in ((1000, 8, 4, 7), (130, 8, 4, 3), (96, 4, 6, 2), (10, 4, 8, 5)):
        micro_batches = math.ceil(samples / size)
        steps = math.ceil(micro_batches / length)  # in an epoch
        run_on = math.ceil(epochs * micro_batches / length)
        known = [
            (epochs * micro_batches, "That is the number of micro-batches."),
            (epochs * (micro_batches // length), "That leaves out each epoch's short last window."),
            (run_on, "That is the number if a window may continue into the next epoch."),
            (steps, "That is the number of steps in one epoch."),
        ]
        given = f"{samples} samples, micro-batches of {size}, windows of {length} and {epochs} epochs"
        support.require_number(answer(samples, size, length, epochs), epochs * steps, given, known)
    return "That is one step for each window, the short last one of each epoch too."


def resume(answer: Any) -> str:
    for micro_batches, length in ((10, 4), (12, 3), (3, 5)):
        starts = [(epoch, first) for epoch in range(3) for first in range(0, micro_batches, length)]
        for steps, right in enumerate(starts):
            place = answer(steps, micro_batches, length)
            support.require_list(place, 2, "two numbers to be returned, the epoch and the micro-batches to skip")
            got = tuple(map(support.as_number, place))
            # Skipping all of the previous epoch is the same as starting this one, so that is accepted too.
            if got != right and not (steps and right[1] == 0 and got == (right[0] - 1, micro_batches)):
                given = f"steps={steps}, micro_batches={micro_batches} and n={length}"
                cause = "That skips one micro-batch for each step." if got == divmod(steps, micro_batches) else ""
                raise Wrong(f"{right} for {given}", f"({format_numbers(got)})", cause)
    return "The resumed run starts at the first micro-batch that no step has used."


def epoch(answer: Any) -> str:
    for sizes, length in (([4] * 9, 3), ([5] * 9 + [2], 4), ([3, 3], 4)):
        _one_epoch(answer, sizes, length)
    return "Each step has its big batch's gradient, and the schedule and the average move once after each step."


def _new_ema(model: nn.Module) -> AveragedModel:
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))


def _one_epoch(answer: Any, sizes: list[int], length: int) -> None:
    model, loader = support.classifier(), support.batches(sizes)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    twin, ema, right_ema = copy.deepcopy(model), _new_ema(model), _new_ema(model)
    seen = AnswerLog(model, optimizer)
    call = partial(answer, model, seen.loss(class_loss), optimizer, scheduler, ema)
    seen.run(call, list(loader), length)
    for done, (step, target) in enumerate(judging.step_targets(seen, loader, length)):
        judging.require_gradient(step, target)
        moved = parameters_to_vector(twin.parameters()) - 0.5 * 0.8**done * target.gradient
        nn.utils.vector_to_parameters(moved, twin.parameters())
        right_ema.update_parameters(twin)
    judging.require_one_graph(seen, max(sizes))
    steps = len(seen.steps)
    if scheduler.last_epoch != steps:
        raise Wrong(f"{steps} scheduler steps, one for each optimizer step", scheduler.last_epoch)
    if not support.matches(parameters_to_vector(model.parameters()), parameters_to_vector(twin.parameters())):
        raise Wrong("the big batch's final parameters", "other parameters, though each step's gradient was right")
    if not support.matches(parameters_to_vector(ema.parameters()), parameters_to_vector(right_ema.parameters())):
        updates = int(ema.n_averaged)
        cause = f"It was updated {updates} times in {steps} steps." if updates != steps else ""
        raise Wrong("the average of the parameters as they were after each step", "another average", cause)
    judging.require_ready_for_more(seen, model, partial(call, loader, length))


EXERCISES: dict[str, Check] = {
    "07-one-step": one_step,
    "07-schedule": support.number(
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
    "10-measure": measure,
    "10-kind": name_the_kind,
    "10-repair": repair,
    "13-schedule": schedule,
    "13-resume": resume,
    "13-epoch": epoch,
}
