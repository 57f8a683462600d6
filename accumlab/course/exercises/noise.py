"""Lesson 11: estimate the gradient's signal and noise, and the steps that a batch size needs."""

from typing import Any

import torch
from torch import Tensor

from accumlab.course.exercises import support
from accumlab.course.exercises.support import Check, Wrong

WINDOWS = 2000  # enough to bring the average of an unbiased estimate within about 1%
MARGIN = 0.05  # the relative error allowed, which is several times that 1%


def signal_and_noise(answer: Any) -> str:
    """Pass any estimate that is right on average. The true values come from per-sample gradients."""
    each = torch.stack(support.own_gradients(support.classifier(), support.batches([1] * 24)))
    truth = {"signal": each.mean(0).square().sum().item(), "noise": each.var(0, correction=0).sum().item()}
    # The last case has every window of two samples. Their signal is often negative, which exposes an answer that clamps
    # it.
    every_pair = torch.cartesian_prod(*[torch.arange(len(each))] * 2)[:, :, None]
    for rows in [*(torch.randint(len(each), (WINDOWS, *shape)) for shape in ((4, 8), (16, 2), (2, 24))), every_pair]:
        windows, (length, size) = each[rows].mean(2), rows.shape[1:]
        pairs = torch.tensor([_pair(answer(window.clone(), size)) for window in windows], dtype=torch.float64)
        found = dict(zip(truth, pairs.mean(0).tolist(), strict=True))
        for name in sorted(truth, key=lambda name: -abs(found[name] / truth[name] - 1)):  # the worse one first
            if not abs(found[name] / truth[name] - 1) < MARGIN:
                expected = f"a {name} near {truth[name]:.3g}, averaged over windows of {length} × {size} samples"
                raise Wrong(expected, f"{found[name]:.3g}", _cause(name, pairs, windows, size))
    scale, right = found["noise"] / found["signal"], truth["noise"] / truth["signal"]
    yours = f"Averaged over many windows, yours give a noise scale of {scale:.1f}."
    return f"{yours} Per-sample gradients give {right:.1f}."


def _pair(returned: Any) -> list[float]:
    is_pair = isinstance(returned, list | tuple) and len(returned) == 2 or getattr(returned, "shape", ()) == (2,)
    if not is_pair:
        raise Wrong("two numbers to be returned: the signal and the noise", support.describe_answer(returned))
    return [support.as_number(part) for part in returned]


def _cause(name: str, pairs: Tensor, windows: Tensor, size: int) -> str:
    """Return a cause only if it gives exactly what the answer returned, for every window."""
    length = windows.shape[1]
    small, big = windows.square().sum(2).mean(1), windows.mean(1).square().sum(1)
    noise = (small - big) * size * length / (length - 1)
    signal = big - noise / (size * length)
    known = {
        "signal": [
            (big, "That is the squared norm of the window's gradient, which still has noise in it."),
            (noise, "That is the noise. The signal comes first."),
            (signal.clamp(min=0), "Negative estimates were cut off, which raises the average."),
        ],
        "noise": [
            (signal, "That is the signal. The noise comes second."),
            (noise / size, "That is the noise in one micro-batch, not in one sample."),
            ((small - big) * size, "That is right only for an endless window: this one's own gradient has noise too."),
            (small - big, "That is the difference of the two squared norms, with nothing done to it."),
        ],
    }
    return support.cause_of(pairs[:, list(known).index(name)], known[name])


EXERCISES: dict[str, Check] = {
    "11-noise": signal_and_noise,
    "11-steps": support.number(
        1250,
        "Eight times the batch saves a little over half of the steps, and takes over three times the samples.",
        {
            375: "That is an eighth of the steps, which would take a batch far below the critical batch size.",
            1000: "That is the fewest steps, which only an endless batch reaches.",
        },
    ),
}
