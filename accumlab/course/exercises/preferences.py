"""Lesson 14. A small classifier stands in for the policy: only the counts matter here."""

from typing import Any

import torch
from torch import Tensor, nn

from accumlab._text import format_numbers
from accumlab._training import Batch
from accumlab.course.exercises.judging import require_one_graph, why_empty, why_scaled
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.tools import Check, Wrong, classifier, close, describe, mix, own_gradients, shares
from accumlab.experiments.gradients import gradient_error


def _centred(rewards: Tensor, groups: Tensor) -> Tensor:
    return rewards - torch.stack([rewards[groups == group].mean() for group in groups])


def advantages(answer: Any) -> str:
    for layout in ([[0, 0, 0], [0, 1, 1], [1, 1]], [[7, 2], [4, 7, 2, 4, 7], [2], [4, 7]]):
        window = [(torch.rand(len(groups), dtype=torch.float64), torch.tensor(groups)) for groups in layout]
        rewards, groups = (torch.cat(parts) for parts in zip(*window, strict=True))
        right = _centred(rewards, groups)
        result = answer([(own_rewards.clone(), own_groups.clone()) for own_rewards, own_groups in window])
        if not isinstance(result, list | tuple) or len(result) != len(window):
            raise Wrong(f"a list of {len(window)} tensors, one for each micro-batch", describe(result))
        parts = [torch.as_tensor(part, dtype=torch.float64).flatten() for part in result]
        if list(map(len, parts)) != list(map(len, layout)):
            raise Wrong(f"tensors of lengths {list(map(len, layout))}", f"lengths {list(map(len, parts))}")
        got = torch.cat(parts)
        if not close(got, right):
            known = [
                (torch.cat([_centred(*batch) for batch in window]), "Each group's mean came from one micro-batch."),
                (torch.cat([own - own.mean() for own, _ in window]), "That subtracts each micro-batch's mean."),
                (rewards - rewards.mean(), "That subtracts the whole window's mean, whatever the group."),
            ]
            cause = next((text for other, text in known if close(got, other)), "")
            expected = f"{format_numbers(right.tolist(), 12)} for groups {layout}"
            raise Wrong(expected, format_numbers(got.tolist(), 12), cause)
    return "Each answer is compared with its whole group, wherever the rest of that group fell."


def _losses(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """One term that is a mean over answers, and one that is a mean over tokens."""
    inputs, mask = batch
    outputs = model(inputs)
    return ((outputs[..., 0] * mask).sum(1) / mask.sum(1)).mean(), outputs[..., 1][mask].square().mean()


def two_counts(answer: Any) -> str:
    for lengths, beta in (([[1, 2, 1], [9], [4, 6]], 0.5), ([[7, 3], [2, 2, 1, 5]], 0.1)):
        masks = [torch.arange(max(own)) < torch.tensor(own)[:, None] for own in lengths]
        model, window = classifier(), [(torch.randn(*mask.shape, 6, dtype=torch.float64), mask) for mask in masks]
        policy = own_gradients(model, window, lambda model, batch: _losses(model, batch)[0])
        kl = own_gradients(model, window, lambda model, batch: _losses(model, batch)[1])
        by_answers, by_tokens = shares(list(map(len, lengths))), shares(list(map(sum, lengths)))
        right = mix(policy, by_answers) + beta * mix(kl, by_tokens)
        seen = AnswerLog(model)
        seen.run(answer, model, _losses, window, beta)
        end = seen.rest
        expected = f"the big batch's gradient, for answers of lengths {lengths}"
        if not end.gradient.any():
            raise Wrong(expected, "no gradient", why_empty(end))
        if not close(end.gradient, right):
            equally = shares([1] * len(window))
            ways = {"equally": equally, "by answers": by_answers, "by tokens": by_tokens}
            causes = (
                f"The policy losses were weighted {first}, and the KL terms {second}."
                for first in ways
                for second in ways
                if close(end.gradient, mix(policy, ways[first]) + beta * mix(kl, ways[second]))
            )
            got = f"a gradient error of {gradient_error(end.gradient, right):.2g}"
            raise Wrong(expected, got, next(causes, why_scaled(end.gradient, right)))
        require_one_graph(seen, max(map(len, lengths)))
    return "Every answer has the same weight in the policy loss, and every token in the KL term."


EXERCISES: dict[str, Check] = {"14-advantages": advantages, "14-two-counts": two_counts}
