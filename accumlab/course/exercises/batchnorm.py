"""Lesson 06."""

from typing import Any

import torch
from torch import nn

from accumlab.course.exercises.tools import Check, Wrong, close


def freeze(answer: Any) -> str:
    for starts_training in (False, True):
        norms = [nn.BatchNorm2d(2), nn.BatchNorm2d(2), nn.BatchNorm1d(8), nn.BatchNorm3d(2)]
        dropout = nn.Dropout()
        model = nn.Sequential(norms[0], nn.Sequential(nn.Conv2d(2, 2, 1), norms[1]), *norms[2:], dropout)
        answer(model.train(starts_training))
        expected, training = "every BatchNorm in eval mode", [norm.training for norm in norms]
        if all(training):
            cause = "model.train() switches every layer, so call it first. requires_grad_(False) doesn't change a mode."
            raise Wrong(expected, "all in train mode", cause)
        if training[1]:
            raise Wrong(
                expected, "a nested one in train mode", "model.modules() reaches nested layers; children() doesn't."
            )
        if any(training):
            raise Wrong(expected, "some in train mode", "There are BatchNorm1d, BatchNorm2d and BatchNorm3d.")
        if not dropout.training:
            raise Wrong(
                "dropout in train mode", "eval mode", "The rest of the model must train: call model.train() first."
            )
    return "BatchNorm uses its stored statistics, and everything else trains."


def variance(answer: Any) -> str:
    for sizes in ([4, 4, 4], [2, 9, 5]):
        pieces = [torch.randn(size, dtype=torch.float64) + 2 * place for place, size in enumerate(sizes)]
        means = torch.stack([piece.mean() for piece in pieces])
        variances = torch.stack([piece.var(correction=0) for piece in pieces])
        right = torch.cat(pieces).var(correction=0)
        got = answer(torch.tensor(sizes, dtype=torch.float64), means, variances)
        if got is None:
            raise Wrong("a number", None, "Is the return missing?")
        if not close(got, right):
            mistakes = [
                (variances.mean(), "That is the spread inside the micro-batches. Their means differ too."),
                (means.var(correction=0), "That is the spread between the micro-batches. Add the spread inside them."),
                (torch.cat(pieces).var(), "That divides by n − 1. BatchNorm normalises with n."),
            ]
            otherwise = "Add the mean of the variances and the variance of the means."
            if len(set(sizes)) > 1:
                otherwise = "Weight each micro-batch by its share of the samples, in the mean as well as the variance."
            cause = next((cause for value, cause in mistakes if close(got, value)), otherwise)
            raise Wrong(f"{right:.4f} for sizes {sizes}", got, cause)
    return "Spread within plus spread between: the statistics merge exactly, without the samples."


EXERCISES: dict[str, Check] = {"06-freeze": freeze, "06-variance": variance}
