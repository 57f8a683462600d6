"""Eight situations in which people accumulate, each with its big batch's gradient in float64."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from accumlab.experiments import data, gradient_of, models

WINDOW = 4
CLASS_WEIGHTS = torch.tensor([10.0, 5.0] + [1.0] * 8, dtype=torch.float64)


def class_loss(model, batch, reduction="mean", weight=None):
    return F.cross_entropy(model(batch["x"]).flatten(0, -2), batch["labels"].flatten(), weight, reduction=reduction)


def weighted_loss(model, batch, reduction="mean"):
    return class_loss(model, batch, reduction, CLASS_WEIGHTS)


def label_count(batch):
    return (batch["labels"] != data.IGNORE).sum()


def two_views(model, batch):
    return F.normalize(model(batch["x"])), F.normalize(model(batch["x"].roll(1, 1)))


def info_nce(left, right, reduction="mean"):
    return F.cross_entropy(left @ right.T / 0.2, torch.arange(len(left)), reduction=reduction)


def contrastive_loss(model, batch, reduction="mean"):
    return info_nce(*two_views(model, batch), reduction)


@dataclass
class Situation:
    """`micro_batches` are dealt to the ranks in turn, and make one window on each."""

    make: Callable
    micro_batches: list
    loss_fn: Callable = class_loss
    count: Callable = label_count
    ranks: int = 1

    def model(self):
        torch.manual_seed(0)
        return self.make().double()

    def big_batch_gradient(self):
        model = self.model()
        self.loss_fn(
            model, {key: torch.cat([b[key] for b in self.micro_batches]) for key in ("x", "labels")}
        ).backward()
        return gradient_of(model)


def _batches(x, labels, sizes):
    parts = (tensor[: sum(sizes)].split(sizes) for tensor in (x, labels))
    return [{"x": x, "labels": labels} for x, labels in zip(*parts, strict=True)]


def digits(sizes):
    images, labels = data.digits()
    return _batches(images.double(), labels, sizes)


def situations():
    def speeches(micro_batches):
        return _batches(*data.pad_speeches(data.speeches()[:16]), [2] * micro_batches)

    def class_weight(batch):
        return CLASS_WEIGHTS[batch["labels"]].sum()

    return {
        "equal micro-batches": Situation(models.mlp, digits([8] * 4)),
        "ragged micro-batches": Situation(models.mlp, digits([8, 8, 8, 2])),
        "short last window": Situation(models.mlp, digits([8] * 2)),
        "padded tokens": Situation(models.Transformer, speeches(4)),
        "class weights": Situation(models.mlp, digits([8] * 4), weighted_loss, class_weight),
        "BatchNorm": Situation(lambda: models.mlp(batchnorm=True), digits([8] * 4)),
        "InfoNCE": Situation(models.mlp, digits([8] * 4), contrastive_loss),
        "two ranks, unequal tokens": Situation(models.Transformer, speeches(8), ranks=2),
    }
