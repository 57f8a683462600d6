"""Lessons 06 and 09: samples that affect each other, through BatchNorm or through the loss."""

from typing import Any

import torch
from torch import Tensor, nn

from accumlab._torch_private import BatchNorm
from accumlab.course.exercises import support
from accumlab.course.exercises.judging import require_any_gradient, require_one_graph, why_lost, why_scaled
from accumlab.course.exercises.observing import AnswerLog, AnswerWindow
from accumlab.course.exercises.support import Check, Wrong
from accumlab.experiments.gradients import gradient_error


def _layers() -> list[nn.Module]:
    norms = [nn.BatchNorm1d(2), nn.BatchNorm2d(2), nn.BatchNorm3d(2), nn.LayerNorm(2), nn.GroupNorm(1, 2)]
    return [nn.Conv2d(2, 2, 1), *norms, nn.InstanceNorm2d(2, track_running_stats=True), nn.Dropout()]


def _record_modes(layer: nn.Module, switched_off: set[nn.Module]) -> None:
    """Add the layer to `switched_off` whenever it is put in eval mode. Every way to do that calls its `train`."""

    def train(mode: bool = True) -> nn.Module:
        if not mode:
            switched_off.add(layer)
        return type(layer).train(layer, mode)

    layer.train = train  # type: ignore[method-assign]


def freeze(answer: Any) -> str:
    for starts_training in (True, False):
        top, nested = _layers(), _layers() + _layers()
        middle = len(nested) // 2
        model = nn.Sequential(*top, nn.Sequential(*nested[:middle], nn.Sequential(*nested[middle:])))
        model.train(starts_training)
        switched_off: set[nn.Module] = set()
        for layer in top + nested:
            _record_modes(layer, switched_off)
        answer(model)
        began = f"in a model that began in {'train' if starts_training else 'eval'} mode"
        _require_frozen([layer for layer in top + nested if isinstance(layer, BatchNorm)], top, switched_off, began)
        _require_training([layer for layer in model.modules() if not isinstance(layer, BatchNorm)], began)
    return "Every BatchNorm uses its stored statistics, and every other layer is in train mode."


def _class_names(layers: list[Any]) -> str:
    return ", ".join(sorted({type(layer).__name__ for layer in layers}))


def _require_frozen(norms: list[Any], top: list[nn.Module], switched_off: set[nn.Module], began: str) -> None:
    if any(norm.running_mean is None or norm.running_var is None for norm in norms):
        raise Wrong("BatchNorm layers that use their stored statistics", "layers whose statistics were removed")
    missed = [norm for norm in norms if norm.training]
    if not missed:
        return
    reached = [norm for norm in norms if not norm.training]
    causes = []
    if all(norm in switched_off for norm in missed):
        causes.append("Each was put in eval mode, and later back in train mode.")
    elif any(norm in switched_off for norm in missed):
        causes.append("Some were put in eval mode, and later back in train mode.")
    if reached and all(norm in top for norm in reached):
        causes.append("Every nested one was missed.")
    if reached and (kinds := [norm for norm in missed if type(norm) not in map(type, reached)]):
        causes.append(f"Every {_class_names(kinds)} was missed.")
    expected = f"all {len(norms)} BatchNorm layers in eval mode, {began}"
    raise Wrong(expected, f"{len(missed)} in train mode", " ".join(causes))


def _require_training(others: list[nn.Module], began: str) -> None:
    if in_eval_mode := [layer for layer in others if not layer.training]:
        raise Wrong(f"every other layer in train mode, {began}", f"{_class_names(in_eval_mode)} in eval mode")
    if frozen := [layer for layer in others if not all(p.requires_grad for p in layer.parameters(recurse=False))]:
        raise Wrong("every other layer still training", f"requires_grad=False in {_class_names(frozen)}")


def variance(answer: Any) -> str:
    for sizes in ([4, 4, 4], [2, 9, 5], [7, 3]):
        pieces = [torch.randn(size, dtype=torch.float64) + 2 * place for place, size in enumerate(sizes)]
        means = torch.stack([piece.mean() for piece in pieces])
        variances = torch.stack([piece.var(correction=0) for piece in pieces])
        counts = torch.tensor(sizes, dtype=torch.float64)
        right = torch.cat(pieces).var(correction=0)
        inside = counts @ variances / counts.sum()
        off_centre = counts @ (means - means.mean()) ** 2 / counts.sum()
        known = [
            (inside, "That is the spread inside the micro-batches. Their means differ too."),
            (right - inside, "That is the spread between the micro-batches, without the spread inside them."),
            (torch.cat(pieces).var(), "That is the variance with n − 1 as the divisor. BatchNorm normalises with n."),
            (variances.mean() + means.var(), "In that sum the means' variance is divided by n − 1, as var() does."),
            (variances.mean() + means.var(correction=0), "That weights the micro-batches alike, whatever their size."),
            (inside + off_centre, "That is the spread around the plain mean of the means, not the samples' mean."),
        ]
        support.require_number(answer(counts, means, variances), right, f"sizes {sizes}", known)
    return "That is the variance of all the samples: the statistics merge exactly, without them."


def _uniformity_loss(outputs: Tensor) -> Tensor:
    return torch.pdist(outputs).neg().exp().mean().log()


def cache(answer: Any) -> str:
    for sizes in ([8] * 6, [3, 9, 9, 7, 9, 5]):
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4)).double()
        inputs = torch.randn(sum(sizes), 6, dtype=torch.float64)
        (right,) = support.own_gradients(model, [inputs], lambda model, batch: _uniformity_loss(model(batch)))
        seen = AnswerLog(model)
        seen.run(answer, model, seen.loss(_uniformity_loss), list(inputs.split(sizes)))
        window, expected = seen.rest, f"the big batch's gradient, for micro-batches of sizes {sizes}"
        require_any_gradient(window, expected)
        if not support.matches(window.gradient, right):
            error = gradient_error(window.gradient, right)
            raise Wrong(expected, f"an error of {error:.2g}", _why_wrong(window, right, len(inputs)))
        require_one_graph(seen, max(sizes))
    return "The big batch's gradient, with one micro-batch's graph alive at a time."


def _why_wrong(window: AnswerWindow, right: Tensor, rows: int) -> str:
    if window.losses and (most := max(call.size for call in window.losses)) < rows:
        return f"joint_loss never saw more than {most} of the {rows} rows at once."
    if (walked := sum(call.size for call in window.forwards if call.walks)) < rows:
        return f"Backward went through the model for only {walked} of the {rows} samples."
    return why_scaled(window.gradient, right) or why_lost(window)


EXERCISES: dict[str, Check] = {
    "06-freeze": freeze,
    "06-variance": variance,
    "09-cache": cache,
    "09-negatives": support.number(
        15,
        "The window's length makes no difference. The big batch would give 1,023.",
        {
            1023: "That is so in the big batch. With plain accumulation, which samples are in the same forward pass?",
            1024: "That is the big batch's size. With plain accumulation, which samples are in the same forward pass?",
            16: "That is the micro-batch's size, and one of those is the sample's own partner.",
        },
    ),
}
