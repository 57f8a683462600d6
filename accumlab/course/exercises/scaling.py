"""Lesson 03."""

from typing import Any

import torch

from accumlab.course.exercises.judging import Target, require_gradient, require_steps
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, batches, classifier, own_gradients, require_number, shares
from accumlab.experiments.tasks import class_loss


def tokens(answer: Any) -> str:
    for lengths in ([[9, 2], [1, 3], [7, 7]], [[2], [12, 1, 1], [5, 4], [3]]):
        model, window = classifier(), []
        for group in lengths:
            labels = torch.randint(4, (len(group), max(group)))
            labels[torch.arange(max(group)) >= torch.tensor(group)[:, None]] = -100
            window.append((torch.randn(*labels.shape, 6, dtype=torch.float64), labels))
        counts = [sum(group) for group in lengths]
        keys = [inputs for inputs, _ in window]
        target = Target(own_gradients(model, window), shares(counts), keys, where=f" with {counts} tokens")
        seen = AnswerLog(model)
        seen.run(answer, model, seen.loss(class_loss), window)
        require_gradient(seen.rest, target)
    return "Every token has the same weight, whichever micro-batch it fell in."


def epoch(answer: Any) -> str:
    for sizes, length in (([4] * 6 + [3], 3), ([5] * 5 + [2], 4), ([2] * 4, 2), ([3] * 5 + [1], 3), ([6, 2], 4)):
        _one_epoch(answer, sizes, length)
    return "Every window is stepped, the short last one too, each with its own big batch's gradient."


def _one_epoch(answer: Any, sizes: list[int], length: int) -> None:
    model, loader = classifier(), batches(sizes)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = AnswerLog(model, optimizer)
    seen.run(answer, model, seen.loss(class_loss), optimizer, list(loader), length)
    starts = range(0, len(sizes), length)
    require_steps(seen, len(starts), f"{len(sizes)} micro-batches in windows of {length}")
    for step, start in enumerate(starts):
        counts, window = sizes[start : start + length], loader[start : start + length]
        parts = own_gradients(seen.model_at(step), window)
        where = f" (sizes {counts}) at step {step + 1}"
        require_gradient(seen.steps[step], Target(parts, shares(counts), [x for x, _ in window], where=where))


def class_weights(answer: Any) -> str:
    for labels in map(torch.tensor, ([0, 2, 2, 3, 3, 0, 0, 2, 2], [1, 1, 0, 1], [3])):
        weights = torch.rand(4, dtype=torch.float64) * 5
        known = [
            (len(labels), "That is the number of samples."),
            (weights.sum(), "That is the sum of the four class weights."),
            (weights[labels].mean(), "That is the mean of the samples' weights."),
        ]
        given = f"labels {labels.tolist()} and class weights {[round(weight, 2) for weight in weights.tolist()]}"
        require_number(answer(labels.clone(), weights.clone()), weights[labels].sum(), given, known)
    return "That is the number that cross_entropy divides by."


EXERCISES: dict[str, Check] = {"03-tokens": tokens, "03-epoch": epoch, "03-class-weights": class_weights}
