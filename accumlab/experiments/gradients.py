"""Copy gradients out of a model, and measure one against another."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

CHUNK_ELEMENTS = 1 << 24  # converted to float64 at a time, so that a large model's copy takes 128 MB
# `fit_weights` can't tell apart gradients that differ only by rounding. Its least-squares cutoff is this many times
# the dtype's eps, with an upper limit so that half-precision gradients can still be fitted.
RCOND_IN_EPS, LARGEST_RCOND = 30, 1e-3


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("the model has no parameter that requires grad; unfreeze at least one")
    return trained


def gradient_of(model: nn.Module) -> Tensor:
    """Return a copy of the `.grad` of all of `model`'s trained parameters, as one vector on the CPU.

    A missing gradient counts as zeros. A sharded gradient is gathered, so every rank must ask for it.

    >>> model = torch.nn.Linear(2, 1)
    >>> model(torch.tensor([3.0, 4.0])).backward()
    >>> experiments.gradient_of(model)
    tensor([3., 4., 1.])
    """
    parts = [
        torch.zeros(p.numel(), dtype=p.dtype) if p.grad is None else _gathered(p.grad.detach()).flatten().cpu()
        for p in trained_parameters(model)
    ]
    return torch.cat([torch.view_as_real(part).flatten() if part.is_complex() else part for part in parts])


def _gathered(gradient: Tensor) -> Tensor:
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.to_dense()


def _sums(gradient: Tensor, reference: Tensor) -> list[float]:
    """Return ‖g − r‖², ‖g‖², ‖r‖² and g·r, in float64."""
    if gradient.numel() != reference.numel():
        raise ValueError(f"can't compare {gradient.numel()} numbers with {reference.numel()}; use the same model")
    total = torch.zeros(4, dtype=torch.float64)
    pieces = (tensor.detach().cpu().flatten().split(CHUNK_ELEMENTS) for tensor in (gradient, reference))
    for g, r in ((g.double(), r.double()) for g, r in zip(*pieces, strict=True)):
        total += torch.stack([(g - r) @ (g - r), g @ g, r @ r, g @ r])
    return total.tolist()


def gradient_error(gradient: Tensor, reference: Tensor) -> float:
    """Return ‖gradient − reference‖ / ‖reference‖: 0 is the same, and 1 is off by the reference's whole length.

    >>> experiments.gradient_error(torch.tensor([6.0, 8.0]), reference=torch.tensor([3.0, 4.0]))
    1.0
    """
    difference, _, size, _ = _sums(gradient, reference)
    return math.sqrt(difference / size) if size else math.inf if difference else 0.0


def cosine(gradient: Tensor, reference: Tensor) -> float:
    _, length, size, product = _sums(gradient, reference)
    return product / math.sqrt(length) / math.sqrt(size) if length and size else 0.0


def fit_weights(gradient: Tensor, parts: Sequence[Tensor]) -> tuple[float, ...] | None:
    """Return the w that bring Σ wᵢ·partᵢ closest to `gradient`, or None if the parts are too alike to tell apart."""
    basis = torch.stack(list(parts), dim=1).double()
    if not (basis.isfinite().all() and gradient.isfinite().all()):
        return None
    lengths = basis.norm(dim=0)
    used = lengths > 0  # a micro-batch without labels has no gradient to weight
    weights = torch.zeros(len(parts), dtype=torch.float64)
    if used.any():
        noise = min(LARGEST_RCOND, RCOND_IN_EPS * torch.finfo(gradient.dtype).eps)
        fit = torch.linalg.lstsq(basis[:, used] / lengths[used], gradient.double()[:, None], noise, driver="gelsd")
        if fit.rank < used.sum():
            return None
        weights[used] = fit.solution[:, 0] / lengths[used]
    return tuple(weights.tolist())
