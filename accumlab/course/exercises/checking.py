"""Lesson 10."""

from typing import Any

import torch

from accumlab.check import KINDS, watch
from accumlab.course.exercises.tools import Check, Wrong, batches, classifier
from accumlab.experiments.gradients import gradient_of
from accumlab.experiments.tasks import class_loss


def name_the_kind(answer: Any) -> str:
    nudges = {
        "stale-grad": "That would be gradient stepped twice. Here zero_grad runs often enough, perhaps too often.",
        "misscaled-loss": "The division is right for four micro-batches. How many are in .grad at the step?",
        "leftover-grad": "That is about the end of an epoch. This happens in every window.",
    }
    kind = str(answer).strip().lower().replace("_", "-").replace(" ", "-")
    if kind not in KINDS:
        raise Wrong(
            "one of the kinds in the table",
            repr(answer),
            "Spell it as a string from the table.",
        )
    if kind != "lost-grad":
        raise Wrong("another kind", kind, nudges.get(kind, "Follow .grad through one window, line by line."))
    return "The clear comes after the window's first backward, so a quarter of the data is never stepped."


def repair(answer: Any) -> str:
    for length in (4, 3):
        model, loader = classifier(), batches([4] * (12 * length))
        optimizer, norms = torch.optim.SGD(model.parameters(), 0.1), []
        optimizer.register_step_pre_hook(lambda *_: norms.append(gradient_of(model).norm()))  # noqa: B023 (used at once)
        with watch() as report:  # a steep loss, so that there is something to clip
            answer(model, lambda model, batch: 10 * class_loss(model, batch), optimizer, loader, length)
        if report.findings:
            found = report.findings[0]
            raise Wrong("no finding", ", ".join(f.kind for f in report.findings), f"{found.message}. Fix: {found.fix}.")
        if (report.seen["steps"], report.seen["window"]) != (12, length):
            got = f"{report.seen['steps']} steps of {report.seen['window']}"
            raise Wrong(f"12 steps of {length} backward calls", got, "Keep the accumulation: step once a window.")
        if max(norms) > 1.001:
            raise Wrong("gradients clipped to 1", f"a norm of {max(norms):.3g}", "Keep the clip: only move it.")
    return "The checker finds nothing, and the loop still accumulates."


EXERCISES: dict[str, Check] = {"10-kind": name_the_kind, "10-repair": repair}
