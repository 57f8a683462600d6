"""Lessons 00 and 02."""

from typing import Any

import torch
from torch import Tensor

from accumlab.course.exercises.judging import Target, listed, require_gradient, require_one_graph
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import (
    Check,
    Wrong,
    batches,
    classifier,
    close,
    describe,
    number,
    own_gradients,
)
from accumlab.experiments.tasks import class_loss


def equal_window(answer: Any) -> str:
    for length, size in ((4, 5), (3, 8), (7, 2), (1, 3)):
        model, window = classifier(), batches([size] * length)
        target = Target(own_gradients(model, window), [1 / length] * length, [inputs for inputs, _ in window])
        seen = AnswerLog(model)
        seen.run(answer, model, seen.loss(class_loss), window)
        require_gradient(seen.rest, target)
        require_one_graph(seen, size)
    return "That is the big batch's gradient, with one micro-batch's graph alive at a time."


def input_gradients(answer: Any) -> str:
    for length in (3, 5):
        models = [classifier() for _ in range(length)]
        x = torch.randn(6, dtype=torch.float64, requires_grad=True)
        right = [torch.autograd.grad(model(x).max(), x)[0] for model in models]
        got = _tensors(answer(models, x), length, x.shape)
        if wrong := [place + 1 for place in range(length) if not close(got[place], right[place])]:
            raise _wrong_gradients(got, right, wrong)
    return "Each entry is its own model's gradient."


def _tensors(result: Any, length: int, shape: torch.Size) -> list[Tensor]:
    expected = f"a list of {length} tensors of shape {list(shape)} to be returned"
    if not isinstance(result, list | tuple) or len(result) != length:
        raise Wrong(expected, describe(result))
    for place, entry in enumerate(result, 1):
        if not isinstance(entry, Tensor) or entry.shape != shape:
            raise Wrong(expected, f"a list whose entry {place} is {describe(entry)}")
    return [entry.detach() for entry in result]


def _wrong_gradients(got: list[Tensor], right: list[Tensor], wrong: list[int]) -> Wrong:
    expected, stacked = "each model's own gradient", torch.stack(got)
    shared = len({entry.data_ptr() for entry in got}) == 1
    cause = "Every entry is the same tensor, so a change in place changes them all." if shared else ""
    if not stacked.any():
        return Wrong(expected, "only zeros", cause)
    if close(stacked, torch.stack(right).cumsum(0)):
        return Wrong(expected, "g₀, g₀ + g₁, …", "Each entry holds the earlier models' gradients too.")
    return Wrong(expected, f"other numbers for {listed(wrong, 'model')}", cause)


EXERCISES: dict[str, Check] = {
    "00-steps": number(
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
    "02-triangle": number(
        45,
        "The steps use 3, 6, 9, 12 and 15. The optimizer is stepping on a growing history.",
        {
            15: "That is the last step's gradient alone, or the total of all five steps in a loop that clears.",
            -45: "The size is right. The question asks how far down, so leave out the sign.",
            30: "That is how far the first four steps go.",
        },
    ),
}
