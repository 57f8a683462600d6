"""Lessons 00, 02 and 03: add up a window's gradient, with the right weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from accumlab.course.exercises import judging, support
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.support import Check, Wrong
from accumlab.experiments.data import IGNORE
from accumlab.experiments.tasks import class_loss


def equal_window(answer: Any) -> str:
    for length, size in ((4, 5), (3, 8), (7, 2), (1, 3)):
        model, window = support.classifier(), support.batches([size] * length)
        target = judging.target_for(model, window, [size] * length)
        seen = AnswerLog(model)
        seen.run(answer, model, seen.loss(class_loss), window)
        judging.require_gradient(seen.rest, target)
        judging.require_one_graph(seen, size)
    return "That is the big batch's gradient, with one micro-batch's graph alive at a time."


def input_gradients(answer: Any) -> str:
    for length in (3, 5):
        models = [support.classifier() for _ in range(length)]
        x = torch.randn(6, dtype=torch.float64, requires_grad=True)
        right = [torch.autograd.grad(model(x).max(), x)[0] for model in models]
        got = _require_tensors(answer(models, x), length, x.shape)
        if wrong := [place + 1 for place in range(length) if not support.matches(got[place], right[place])]:
            raise _wrong_gradients(got, right, wrong)
    return "Each entry is its own model's gradient."


def _require_tensors(result: Any, length: int, shape: torch.Size) -> list[Tensor]:
    expected = f"a list of {length} tensors of shape {list(shape)} to be returned"
    support.require_list(result, length, expected)
    for place, entry in enumerate(result, 1):
        if not isinstance(entry, Tensor) or entry.shape != shape:
            raise Wrong(expected, f"a list whose entry {place} is {support.describe_answer(entry)}")
    return [entry.detach() for entry in result]


def _wrong_gradients(got: list[Tensor], right: list[Tensor], wrong: list[int]) -> Wrong:
    expected, stacked = "each model's own gradient", torch.stack(got)
    shared = len({entry.data_ptr() for entry in got}) == 1
    cause = "Every entry is the same tensor, so a change in place changes them all." if shared else ""
    if not stacked.any():
        return Wrong(expected, "only zeros", cause)
    if support.matches(stacked, torch.stack(right).cumsum(0)):
        return Wrong(expected, "g₀, g₀ + g₁, …", "Each entry holds the earlier models' gradients too.")
    return Wrong(expected, f"other numbers for {judging.noun_and_numbers(wrong, 'model')}", cause)


def token_weights(answer: Any) -> str:
    for lengths in ([[9, 2], [1, 3], [7, 7]], [[2], [12, 1, 1], [5, 4], [3]]):
        model, window = support.classifier(), []
        for group in lengths:
            labels = torch.randint(4, (len(group), max(group)))
            labels[torch.arange(max(group)) >= torch.tensor(group)[:, None]] = IGNORE
            window.append((torch.randn(*labels.shape, 6, dtype=torch.float64), labels))
        counts = [sum(group) for group in lengths]
        target = judging.target_for(model, window, counts, where=f" with {counts} tokens")
        seen = AnswerLog(model)
        seen.run(answer, model, seen.loss(class_loss), window)
        judging.require_gradient(seen.rest, target)
    return "Every token has the same weight, whichever micro-batch it fell in."


def epoch(answer: Any) -> str:
    for sizes, length in (([4] * 6 + [3], 3), ([5] * 5 + [2], 4), ([2] * 4, 2), ([3] * 5 + [1], 3), ([6, 2], 4)):
        model, loader = support.classifier(), support.batches(sizes)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        seen = AnswerLog(model, optimizer)
        call = partial(answer, model, seen.loss(class_loss), optimizer)
        seen.run(call, list(loader), length)
        for step, target in judging.step_targets(seen, loader, length, where=" (sizes {sizes}) at step {step}"):
            judging.require_gradient(step, target)
        judging.require_ready_for_more(seen, model, partial(call, loader, length))
    return "Every window is stepped, the short last one too, each with its own big batch's gradient."


def class_weights(answer: Any) -> str:
    for labels in map(torch.tensor, ([0, 2, 2, 3, 3, 0, 0, 2, 2], [1, 1, 0, 1], [3])):
        weights = torch.rand(4, dtype=torch.float64) * 5
        known = [
            (len(labels), "That is the number of samples."),
            (weights.sum(), "That is the sum of the four class weights."),
            (weights[labels].mean(), "That is the mean of the samples' weights."),
        ]
        given = f"labels {labels.tolist()} and class weights {[round(weight, 2) for weight in weights.tolist()]}"
        support.require_number(answer(labels.clone(), weights.clone()), weights[labels].sum(), given, known)
    return "That is the number that cross_entropy divides by."


EXERCISES: dict[str, Check] = {
    "00-steps": support.number(
        32,
        "31 whole windows, and a short one of 8 samples. Lesson 03 shows what that last one needs.",
        {
            125: "That is the number of micro-batches. A step takes a window of them.",
            31: "That many whole windows leave one micro-batch over. A short window is still stepped.",
            31.25: "A window may be short, but a step is whole.",
        },
    ),
    "00-window": equal_window,
    "02-running-total": equal_window,
    "02-input-gradients": input_gradients,
    "02-triangle": support.number(
        45,
        "The steps use 3, 6, 9, 12 and 15. The optimizer is stepping on a growing history.",
        {
            15: "That is the last step's gradient alone, or the total of all five steps in a loop that clears.",
            -45: "The size is right. The question asks how far down, so leave out the sign.",
            30: "That is how far the first four steps go.",
        },
    ),
    "03-tokens": token_weights,
    "03-epoch": epoch,
    "03-class-weights": class_weights,
}
