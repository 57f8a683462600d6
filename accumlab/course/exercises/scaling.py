"""Lesson 03."""

import copy
from typing import Any

import torch

from accumlab.course.exercises.tools import Check, Wrong, batches, classifier, close, own_gradients, require_weights
from accumlab.experiments.gradients import gradient_of
from accumlab.experiments.tasks import class_loss


def tokens(answer: Any) -> str:
    for lengths in ([[9, 2], [1, 3], [7, 7]], [[2], [12, 1, 1], [5, 4], [3]]):
        model, window = classifier(), []
        for group in lengths:
            labels = torch.randint(4, (len(group), max(group)))
            labels[torch.arange(max(group)) >= torch.tensor(group)[:, None]] = -100
            window.append((torch.randn(*labels.shape, 6, dtype=torch.float64), labels))
        parts = own_gradients(model, window)
        answer(model, class_loss, window)
        require_weights(gradient_of(model), parts, [sum(group) / sum(map(sum, lengths)) for group in lengths])
    return "Every token has the same say, whichever micro-batch it fell in."


def epoch(answer: Any) -> str:
    for sizes, length in (([4] * 6 + [3], 3), ([5] * 5 + [2], 4), ([2] * 4, 2)):
        _one_epoch(answer, sizes, length)
    return "Every window is stepped, the short last one too, each with its own big batch's gradient."


def _one_epoch(answer: Any, sizes: list[int], length: int) -> None:
    model, loader = classifier(), batches(sizes)
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.1), []
    optimizer.register_step_pre_hook(lambda *_: steps.append((copy.deepcopy(model), gradient_of(model))))
    answer(model, class_loss, optimizer, loader, length)
    starts = range(0, len(sizes), length)
    if len(steps) != len(starts):
        cause = "The last, short window is never stepped." if len(steps) == len(starts) - 1 else "Step once a window."
        raise Wrong(f"{len(starts)} steps for {len(sizes)} micro-batches in windows of {length}", len(steps), cause)
    previous = None
    for start, (before, gradient) in zip(starts, steps, strict=True):
        counts, parts = sizes[start : start + length], own_gradients(before, loader[start : start + length])
        right = [count / sum(counts) for count in counts]
        fresh = sum(weight * part for weight, part in zip(right, parts, strict=True))
        if previous is not None and close(gradient, previous + fresh):
            raise Wrong("this window's gradient", "that plus the last window's", "Call zero_grad after each step.")
        if len(counts) < length and close(gradient, sum(parts) / length):
            cause = "The last window is short, but its losses were divided by the full length."
            raise Wrong("weights that add up to 1", f"{len(counts)} of 1/{length}", cause)
        require_weights(gradient, parts, right, f"micro-batches of sizes {counts}")
        previous = gradient


def class_weights(answer: Any) -> str:
    for _ in range(3):
        weights, labels = torch.rand(4, dtype=torch.float64) * 5, torch.randint(4, (9,))
        got, right = answer(labels, weights), weights[labels].sum()
        if not (isinstance(got, int | float) or torch.is_tensor(got) and got.numel() == 1):
            raise Wrong("one number", f"{got!r:.60}", "Return the sum, not the parts.")
        if not close(got, right):
            cause = "Each sample counts as much as its own class's weight. Look the weights up by label, and add."
            if close(got, len(labels)):
                cause = "That is the number of samples. With weight=, cross_entropy divides by something else."
            raise Wrong(f"{right:.3f} for labels {labels.tolist()}", f"{float(got):.3f}", cause)
    return "That is the number that cross_entropy divides by."


EXERCISES: dict[str, Check] = {"03-tokens": tokens, "03-epoch": epoch, "03-class-weights": class_weights}
