"""Lesson 10."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from accumlab._text import format_numbers
from accumlab.course.exercises.judging import (
    Target,
    require_clipped,
    require_gradient,
    require_one_graph,
    require_steps,
)
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, batches, classifier, close, describe, own_gradients
from accumlab.experiments.tasks import class_loss
from accumlab.tools.checker import KINDS

STEPS, SIZE = 3, 5
VERDICTS = {
    "": "same",
    "sums its losses": "different",
    "decays its rate at each micro-batch": "different",
    "never steps": "undecided",
}


def measure(answer: Any) -> str:
    for mistake, verdict in VERDICTS.items():
        calls: list[tuple[int, int]] = []
        got = answer(partial(_training, mistake, calls))
        if not {(32, 1), (8, 4)} <= set(calls) and verdict != "undecided":
            made = ", ".join(f"train{call}" for call in calls)
            raise Wrong("calls of train(32, 1) and train(8, 4)", made or "no call")
        if got is not (verdict == "same"):
            which = f"a training that {mistake}" if mistake else "a right training"
            raise Wrong(f"{verdict == 'same'} for {which}", describe(got), f'Its verdict is "{verdict}".')
    return "It passes a right loop, and fails a wrong scale, a wrong schedule, and a run with nothing to compare."


def _training(mistake: str, calls: list[tuple[int, int]], size: int, window_length: int) -> None:
    calls.append((size, window_length))
    torch.manual_seed(0)
    model, ((x, y),) = classifier(), batches([32 * STEPS])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number, batch in enumerate(zip(x.split(size), y.split(size), strict=True), 1):
        (class_loss(model, batch) / (1 if mistake == "sums its losses" else window_length)).backward()
        if mistake == "decays its rate at each micro-batch":
            optimizer.param_groups[0]["lr"] *= 0.9
        if number % window_length == 0 and mistake != "never steps":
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
        raise Wrong("one of the kinds in the table, as a string", describe(answer))
    if kind != "lost-grad":
        raise Wrong("another kind", kind, known.get(kind, ""))
    return "The clear comes after the window's first backward, so a quarter of the data is never stepped."


def repair(answer: Any) -> str:
    # A clip hides a wrong scale, so a gentle loss comes first. The steep one gives the clip something to do.
    for length, steepness in ((4, 0.01), (3, 0.01), (4, 20), (3, 20)):
        _train(answer, length, steepness)
    return "Every step has the big batch's gradient, clipped to 1, and the history holds numbers with no graph."


def _train(answer: Any, length: int, steepness: float) -> None:
    def loss_fn(model: torch.nn.Module, batch: Any) -> Tensor:
        return steepness * class_loss(model, batch)

    model, loader = classifier(), batches([SIZE] * (STEPS * length))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = AnswerLog(model, optimizer)
    history = seen.run(answer, model, seen.loss(loss_fn), optimizer, list(loader), length)
    require_steps(seen, STEPS, f"{len(loader)} micro-batches in windows of {length}")
    losses = []
    for step in range(STEPS):
        before, window = seen.model_at(step), loader[step * length : (step + 1) * length]
        parts = own_gradients(before, window, loss_fn)
        target = Target(parts, [1 / length] * length, [x for x, _ in window], where=f" at step {step + 1}")
        if target.gradient.norm() > 1:
            require_clipped(seen.steps[step], target, 1.0)
        else:
            require_gradient(seen.steps[step], target)
        losses += [loss_fn(before, batch).item() for batch in window]
    require_one_graph(seen, SIZE)
    _require_history(history, losses, length)


def _require_history(history: Any, losses: list[float], length: int) -> None:
    expected = f"a history of the {len(losses)} micro-batches' losses to be returned, with no graph"
    if not hasattr(history, "__len__") or len(history) != len(losses):
        raise Wrong(expected, describe(history))
    for entry in history:
        if isinstance(entry, Tensor) and entry.requires_grad:
            raise Wrong(expected, "tensors with a grad_fn", "Each entry keeps its micro-batch's graph.")
        if not hasattr(entry, "__float__"):
            raise Wrong(expected, f"entries of type {type(entry).__name__}")
    got = [float(entry) for entry in history]
    # The loss may be logged before or after its division.
    if not close(got, losses) and not close([length * value for value in got], losses):
        raise Wrong(f"the history {format_numbers(losses, 4)}", format_numbers(got, 4))


EXERCISES: dict[str, Check] = {"10-measure": measure, "10-kind": name_the_kind, "10-repair": repair}
