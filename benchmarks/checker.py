"""What watching costs: `python benchmarks/checker.py`."""

import gc
import sys

import psutil
import torch
import torch.nn.functional as F
from timing import medians, report

import accumlab
from accumlab.experiments import data, models

IMAGES, LABELS = data.digits()
WINDOW = 4


def trainer(width, size):
    model = models.mlp(width, 3)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps):
        for _ in range(steps):
            for _ in range(WINDOW):
                (F.cross_entropy(model(IMAGES[:size]), LABELS[:size]) / WINDOW).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return train


def plain_and_watched(train, steps, rounds):
    def watched():
        with accumlab.watch() as result:
            train(steps)
        assert result.seen["steps"] == steps and not result.findings

    return medians([lambda: train(steps), watched], rounds)


def growth():
    train, sizes = trainer(16, 4), []
    with accumlab.watch():
        for steps in (2_000, 18_000):
            train(steps)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 1e6


if __name__ == "__main__":
    more = growth()
    plain, watched = plain_and_watched(trainer(1024, 512), 10, 15)
    tiny, tiny_watched = plain_and_watched(trainer(16, 4), 200, 7)
    rows = [
        ("time watched / unwatched, MLP of width 1,024, micro-batches of 512", watched / plain, 1.10, "×"),
        ("time added to a micro-batch, MLP of width 16", 1000 * (tiny_watched - tiny) / (200 * WINDOW), 1, " ms"),
        ("resident memory at 20,000 steps, less that at 2,000", more, 10, " MB"),
    ]
    sys.exit(report(rows))
