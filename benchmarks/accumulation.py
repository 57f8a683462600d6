"""What exact accumulation costs, as ratios: `python benchmarks/accumulation.py`."""

import sys
import time
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from timing import medians, report
from torch import nn

import accumlab
from accumlab.experiments import data, models

IMAGES, LABELS = data.digits()


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def count(batch):
    return len(batch[1])


def cleared(model, work, *args, **kwargs):
    def run():
        model.zero_grad()
        work(model, *args, **kwargs)

    return run


def by_hand(model, loss_fn, window):
    """The loop of lesson 03, without even the logging that `accumulate` does."""
    total = sum(map(count, window))
    for batch in window:
        (loss_fn(model, batch) * (count(batch) / total)).backward()


def overhead():
    model, window = models.mlp(), list(zip(IMAGES[:64].split(8), LABELS[:64].split(8), strict=True))
    runs = [cleared(model, by_hand, loss_fn, window), cleared(model, accumlab.accumulate, loss_fn, window, count)]
    hand, ours = medians(runs, 2000, time.process_time)
    yield "accumulate / a hand-written loop, tiny MLP, 8 × 8", ours / hand, 1.05, "×"


def batchnorm(layers):
    blocks = [
        m for c in [1] + [16] * (layers - 1) for m in (nn.Conv2d(c, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    whole = data.nuclei()[0][:64], LABELS[:64]
    window = list(zip(*(part.split(8) for part in whole), strict=True))
    runs = [
        cleared(model, by_hand, loss_fn, [whole]),
        cleared(model, accumlab.accumulate, loss_fn, window, count, strict=False),
        cleared(model, accumlab.accumulate, loss_fn, window, count, exact_batchnorm=True),
    ]
    peaks = []
    for run in runs:
        with accumlab.track_memory() as trace:
            run()
        peaks.append(trace.peak_bytes)
    big, plain, exact = medians(runs, 9, time.process_time)
    yield f"exact BatchNorm, {layers} layers: time / the big batch's", exact / big, None, "×"
    yield f"exact BatchNorm, {layers} layers: time / plain accumulation's", exact / plain, None, "×"
    yield f"exact BatchNorm, {layers} layers: memory / plain accumulation's", peaks[2] / peaks[1], 1.5, "×"


def coupled():
    def two_views(model, batch):
        return F.normalize(model(batch[0])), F.normalize(model(batch[0].flip(1)))

    def info_nce(left, right):
        return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))

    def predict(model, batch):
        return model(batch[0]).sigmoid(), batch[1]

    def dice(predicted, true):
        return 1 - 2 * (predicted * true).sum() / (predicted.sum() + true.sum())

    cases = {
        "InfoNCE, MLP of width 512, 8 × 64": (models.mlp(512, 3), two_views, info_nce, (IMAGES, LABELS), 64),
        "Dice, convolutions, 8 × 8": (models.segmenter(16, 3), predict, dice, data.nuclei(), 8),
    }
    for name, (model, encode, joint_loss, tensors, size) in cases.items():
        window = list(zip(*(tensor[: 8 * size].split(size) for tensor in tensors), strict=True))
        alone = partial(lambda encode, joint_loss, model, batch: joint_loss(*encode(model, batch)), encode, joint_loss)
        runs = [
            cleared(model, accumlab.accumulate, alone, window, count, strict=False),
            cleared(model, accumlab.accumulate_coupled, encode, joint_loss, window),
        ]
        plain, cached = medians(runs, 40, time.process_time)
        yield f"accumulate_coupled / plain accumulation, {name}", cached / plain, 1.4, "×"


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # plain accumulation is timed where it is not exact
    sys.exit(report([*overhead(), *(row for layers in (2, 3, 8) for row in batchnorm(layers)), *coupled()]))
