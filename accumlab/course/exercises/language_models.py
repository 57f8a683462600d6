"""Lessons 12 and 14: losses over tokens and answers.

The graders call an answer as the Trainer would, and need no Transformers.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accumlab._text import format_numbers, plural
from accumlab._training import Batch
from accumlab.course.exercises import support
from accumlab.course.exercises.judging import require_any_gradient, require_one_graph, why_scaled
from accumlab.course.exercises.observing import AnswerLog
from accumlab.course.exercises.support import Check, Wrong
from accumlab.experiments.data import IGNORE
from accumlab.experiments.gradients import gradient_error

WORDS, Z_WEIGHT = 7, 0.01
Z_TERM = "The z-loss is averaged over this micro-batch's own tokens, and not divided by the window's count."


class _Outputs(dict[str, Tensor]):
    """Mimics Transformers' outputs, which allow both `outputs.logits` and `outputs["logits"]`."""

    @property
    def logits(self) -> Tensor:
        return self["logits"]


def _batch(rows: Sequence[tuple[int, int]]) -> dict[str, Tensor]:
    """Return a batch with a padded row for each pair of lengths: the prompt's, and the answer's."""
    prompts, answers = torch.tensor(rows).T[:, :, None]
    places = torch.arange(int((prompts + answers).max()))
    tokens, real = torch.randint(WORDS, (len(rows), len(places))), places < prompts + answers
    labels = tokens.masked_fill(~real | (places < prompts), IGNORE)
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}


def _predicted_tokens(labels: Tensor) -> int:
    return int((labels[:, 1:] != IGNORE).sum())


# Other numbers that a learner may count in a micro-batch, from its labels and its attention mask.
_MISCOUNTS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "That includes labels in the first column.": lambda labels, _: (labels != IGNORE).sum(),
    "That is every position, padding included.": lambda labels, _: labels.numel(),
    "That is every token that isn't padding.": lambda _, mask: mask.sum(),
    "That includes the prompts.": lambda _, mask: mask[:, 1:].sum(),
    "That is one label fewer in every row.": lambda labels, _: (labels != IGNORE).sum() - len(labels),
    "That leaves out the last column, not the first.": lambda labels, _: (labels[:, :-1] != IGNORE).sum(),
}


def count(answer: Any) -> str:
    """Grade a count of a window's labels. Small counts agree by chance, so a cause must fit every window."""
    shapes = [[(2, 4), (3, 1)], [(4, 7), (0, 2), (1, 1)], [(5, 0)]], [[(0, 5), (0, 3)], [(0, 9)]], [[(9, 90), (0, 40)]]
    windows = [[_batch(rows) for rows in window] for window in shapes]
    got = [support.as_number(answer(copy.deepcopy(window))) for window in windows]

    def totals(counter: Callable[[Tensor, Tensor], Any]) -> list[int]:
        return [sum(int(counter(batch["labels"], batch["attention_mask"])) for batch in window) for window in windows]

    cause = next((text for text, counter in _MISCOUNTS.items() if totals(counter) == got), "")
    for window, value, right in zip(windows, got, totals(lambda labels, _: _predicted_tokens(labels)), strict=True):
        if value != right:
            raise Wrong(f"{right} for a window of {plural(len(window), 'micro-batch')}", f"{value:g}", cause)
    return "The right count with padding, with masked prompts, and with a row that has no labels."


def _summed_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy and the weighted z-loss, each summed over the predicted tokens."""
    kept = labels[:, 1:] != IGNORE
    logits, labels = logits[:, :-1][kept], labels[:, 1:][kept]
    return F.cross_entropy(logits, labels, reduction="sum"), Z_WEIGHT * logits.logsumexp(-1).square().sum()


def z_loss(answer: Any) -> str:
    for rows, others in (([(2, 4), (0, 3)], 0), ([(3, 2), (1, 6), (0, 4)], 21), ([(4, 0)], 9)):
        labels = _batch(rows)["labels"]
        logits = torch.randn(*labels.shape, WORDS, dtype=torch.float64, requires_grad=True)
        own, (main, z) = _predicted_tokens(labels), _summed_losses(logits, labels)
        total = own + others
        loss = answer(_Outputs(logits=logits), labels.clone(), num_items_in_batch=torch.tensor(total))
        everywhere = Z_WEIGHT * logits.logsumexp(-1).square()
        known = [
            (main / total, "That is the cross-entropy alone."),
            ((main + z) / own, "That is the mean over this micro-batch's own tokens."),
            (main / total + z / own, Z_TERM),
            (main + z, "That is the sum, not divided."),
            (main / total + everywhere.mean(), "The z-loss is averaged over every position of this micro-batch."),
            ((main + everywhere[:, :-1].sum()) / total, "The z-loss includes positions that have no label."),
        ]
        right, given = (main + z) / total, f"a micro-batch with {own} of the window's {total} tokens"
        if own == 0 and support.as_number(loss) != 0:
            raise Wrong(f"0 for {given}", f"{support.as_number(loss):.6g}")
        if own:
            support.require_number(loss, right.item(), given, [(value.item(), text) for value, text in known])
        _require_gradient(loss, right, logits)
    return "Both terms have the big batch's value and gradient, and a micro-batch with no labels adds nothing."


def _require_gradient(loss: Any, right: Tensor, logits: Tensor) -> None:
    if not getattr(loss, "requires_grad", False):
        raise Wrong("a loss that backward can go through", f"{support.describe_answer(loss)}, with no graph")
    got, expected = (torch.autograd.grad(value, logits, materialize_grads=True)[0] for value in (loss, right))
    if not support.matches(got, expected):
        raise Wrong("the gradient of that same value", f"one that is {gradient_error(got, expected):.2g} off")


def _centred(rewards: Tensor, groups: Tensor) -> Tensor:
    return rewards - torch.stack([rewards[groups == group].mean() for group in groups])


def advantages(answer: Any) -> str:
    for layout in ([[0, 0, 0], [0, 1, 1], [1, 1]], [[7, 2], [4, 7, 2, 4, 7], [2], [4, 7]]):
        window = [(torch.rand(len(groups), dtype=torch.float64), torch.tensor(groups)) for groups in layout]
        rewards, groups = (torch.cat(parts) for parts in zip(*window, strict=True))
        right = _centred(rewards, groups)
        result = answer([(own_rewards.clone(), own_groups.clone()) for own_rewards, own_groups in window])
        support.require_list(result, len(window), f"a list of {len(window)} tensors, one for each micro-batch")
        parts = [torch.as_tensor(part, dtype=torch.float64).flatten() for part in result]
        if list(map(len, parts)) != list(map(len, layout)):
            raise Wrong(f"tensors of lengths {list(map(len, layout))}", f"lengths {list(map(len, parts))}")
        got = torch.cat(parts)
        if not support.matches(got, right):
            known = [
                (torch.cat([_centred(*batch) for batch in window]), "Each group's mean came from one micro-batch."),
                (torch.cat([own - own.mean() for own, _ in window]), "That subtracts each micro-batch's mean."),
                (rewards - rewards.mean(), "That subtracts the whole window's mean, whatever the group."),
            ]
            expected = f"{format_numbers(right.tolist(), 12)} for groups {layout}"
            raise Wrong(expected, format_numbers(got.tolist(), 12), support.cause_of(got, known))
    return "Each answer is compared with its whole group, wherever the rest of that group fell."


def _losses(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return one term that is a mean over answers, and one over tokens. A classifier stands in for the policy."""
    inputs, mask = batch
    outputs = model(inputs)
    return ((outputs[..., 0] * mask).sum(1) / mask.sum(1)).mean(), outputs[..., 1][mask].square().mean()


def two_counts(answer: Any) -> str:
    for lengths, beta in (([[1, 2, 1], [9], [4, 6]], 0.5), ([[7, 3], [2, 2, 1, 5]], 0.1)):
        masks = [torch.arange(max(own)) < torch.tensor(own)[:, None] for own in lengths]
        model = support.classifier()
        window = [(torch.randn(*mask.shape, 6, dtype=torch.float64), mask) for mask in masks]
        policy = support.own_gradients(model, window, lambda model, batch: _losses(model, batch)[0])
        kl = support.own_gradients(model, window, lambda model, batch: _losses(model, batch)[1])
        by_answers, by_tokens = support.shares(list(map(len, lengths))), support.shares(list(map(sum, lengths)))
        right = support.mix(policy, by_answers) + beta * support.mix(kl, by_tokens)
        seen = AnswerLog(model)
        seen.run(answer, model, _losses, window, beta)
        end = seen.rest
        expected = f"the big batch's gradient, for answers of lengths {lengths}"
        require_any_gradient(end, expected)
        if not support.matches(end.gradient, right):
            ways = {"equally": support.shares([1] * len(window)), "by answers": by_answers, "by tokens": by_tokens}
            known = []
            for a, b in product(ways, ways):
                gradient = support.mix(policy, ways[a]) + beta * support.mix(kl, ways[b])
                known.append((gradient, f"The policy losses were weighted {a}, and the KL terms {b}."))
            got = f"a gradient error of {gradient_error(end.gradient, right):.2g}"
            raise Wrong(expected, got, support.cause_of(end.gradient, known) or why_scaled(end.gradient, right))
        require_one_graph(seen, max(map(len, lengths)))
    return "Every answer has the same weight in the policy loss, and every token in the KL term."


EXERCISES: dict[str, Check] = {
    "12-count": count,
    "12-z-loss": z_loss,
    "14-advantages": advantages,
    "14-two-counts": two_counts,
}
