"""Lesson 13."""

import copy
import math
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from accumlab._text import format_numbers
from accumlab.course.exercises import tools
from accumlab.course.exercises.judging import Target, require_gradient, require_one_graph, require_steps
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, as_number, close, describe, require_number
from accumlab.experiments.tasks import class_loss


def schedule(answer: Any) -> str:
    for samples, size, length, epochs in ((1000, 8, 4, 7), (130, 8, 4, 3), (96, 4, 6, 2), (10, 4, 8, 5)):
        batches = math.ceil(samples / size)
        known = [
            (epochs * batches, "That is the number of micro-batches."),
            (epochs * (batches // length), "That leaves out each epoch's short last window."),
            (math.ceil(epochs * batches / length), "That is the number if a window may continue into the next epoch."),
            (math.ceil(batches / length), "That is the number of steps in one epoch."),
        ]
        given = f"{samples} samples, micro-batches of {size}, windows of {length} and {epochs} epochs"
        require_number(answer(samples, size, length, epochs), epochs * math.ceil(batches / length), given, known)
    return "That is one step for each window, the short last one of each epoch too."


def resume(answer: Any) -> str:
    for batches, length in ((10, 4), (12, 3), (3, 5)):
        starts = [(epoch, first) for epoch in range(3) for first in range(0, batches, length)]
        for steps, right in enumerate(starts):
            place = answer(steps, batches, length)
            if not isinstance(place, tuple | list) or len(place) != 2:
                raise Wrong("two numbers to be returned, the epoch and the micro-batches to skip", describe(place))
            got = tuple(map(as_number, place))
            # To skip all of the epoch before is to start at this one's beginning.
            if got != right and not (steps and right[1] == 0 and got == (right[0] - 1, batches)):
                given = f"steps={steps}, micro_batches={batches} and n={length}"
                cause = "That skips one micro-batch for each step." if got == divmod(steps, batches) else ""
                raise Wrong(f"{right} for {given}", f"({format_numbers(got)})", cause)
    return "The resumed run starts at the first micro-batch that no step has used."


def epoch(answer: Any) -> str:
    for sizes, length in (([4] * 9, 3), ([5] * 9 + [2], 4), ([3, 3], 4)):
        _one_epoch(answer, sizes, length)
    return "Each step has its big batch's gradient, and the schedule and the average move once after each step."


def _new_ema(model: nn.Module) -> AveragedModel:
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))


def _one_epoch(answer: Any, sizes: list[int], length: int) -> None:
    model, loader = tools.classifier(), tools.batches(sizes)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    twin, ema, right_ema = copy.deepcopy(model), _new_ema(model), _new_ema(model)
    seen = AnswerLog(model, optimizer)
    seen.run(answer, model, seen.loss(class_loss), optimizer, scheduler, ema, list(loader), length)
    starts = range(0, len(sizes), length)
    require_steps(seen, len(starts), f"{len(sizes)} micro-batches in windows of {length}")
    for step, start in enumerate(starts):
        window, weights = loader[start : start + length], tools.shares(sizes[start : start + length])
        parts = tools.own_gradients(seen.model_at(step), window)
        target = Target(parts, weights, [inputs for inputs, _ in window], where=f" at step {step + 1}")
        require_gradient(seen.steps[step], target)
        moved = parameters_to_vector(twin.parameters()) - 0.5 * 0.8**step * target.gradient
        nn.utils.vector_to_parameters(moved, twin.parameters())
        right_ema.update_parameters(twin)
    require_one_graph(seen, max(sizes))
    if scheduler.last_epoch != len(starts):
        raise Wrong(f"{len(starts)} scheduler steps, one for each optimizer step", scheduler.last_epoch)
    if not close(parameters_to_vector(model.parameters()), parameters_to_vector(twin.parameters())):
        raise Wrong("the big batch's final parameters", "other parameters, though each step's gradient was right")
    if not close(parameters_to_vector(ema.parameters()), parameters_to_vector(right_ema.parameters())):
        updates = int(ema.n_averaged)
        cause = f"It was updated {updates} times in {len(starts)} steps." if updates != len(starts) else ""
        raise Wrong("the average of the parameters as they were after each step", "another average", cause)


EXERCISES: dict[str, Check] = {"13-schedule": schedule, "13-resume": resume, "13-epoch": epoch}
