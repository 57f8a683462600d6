"""Read one reduction of a loss: is it a mean or a sum, over how many things, and what scales it?

Numbers stay the tensors that they are, so that reading them doesn't make the host wait for a GPU.
"""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor

from accumlab._nodes import RESHAPES, chain_below, constant_of, input_shape, op_of, parents_of, readable, signed
from accumlab._torch_private import Node, output_shape
from accumlab.losses.coupling import is_layer, nodes_near
from accumlab.losses.splitting import Scaling
from accumlab.losses.terms import LOSS_REDUCTIONS, Reduction

_KINDS = {"Mean": Reduction.MEAN, "Sum": Reduction.SUM}


class Reduced(NamedTuple):
    """What the graph shows of one reduction. It holds only single numbers, so it can be kept or sent to a rank."""

    op: str
    kind: Reduction
    size: Any = None  # its elements, or an NllLoss's total weight; None if that can't be read
    scales: tuple[Scaling, ...] = ()  # the constants around it, and those that surely scale all its elements
    divisors: tuple[Any, ...] = ()  # the numbers that its input was divided by, as in `(losses / mask.sum()).sum()`
    is_whole: bool = True  # it is over all its elements, and not over rows or along one dimension
    inner_size: int = 1  # the elements that inner means averaged over, before this reduction
    is_of_samples: bool = False  # it certainly reduces the samples' values, and so is no weight penalty
    masks: tuple[Any, ...] = ()  # for each tensor that weights its elements, whether that is all 0 and 1
    has_class_weights: bool = False
    rows_summed: int = 0  # the rows, if it sums a layer's output with no averaging in between


def read_reduction(node: Node, scales: tuple[Scaling, ...] = ()) -> Reduced:
    """Read one of the summands of a loss. `scales` are the constants between it and the loss."""
    op = op_of(node)
    kind = _KINDS.get(op) or LOSS_REDUCTIONS.get(readable(node, "reduction"), Reduction.OTHER)
    if kind is Reduction.OTHER:
        return Reduced(op, kind)
    shape, weight, is_sum = input_shape(node), readable(node, "weight"), kind is Reduction.SUM
    masks = () if weight is None else (_is_mask(weight),)
    if op.startswith("NllLoss"):
        found = Reduced(op, kind, readable(node, "total_weight"), scales, has_class_weights=weight is not None)
        return found._replace(masks=masks, rows_summed=shape[0]) if is_sum else found
    divisors = (constant_of(below) for below in _scalings_below(node, "Div") if op_of(below) == "Div")
    # A nested tensor has -1 in its shape, and the multi-class margin losses average over rows.
    is_whole = -1 not in shape and math.prod(output_shape(node)) == 1 and not op.startswith("Multi")
    found = Reduced(op, kind, math.prod(shape), scales, tuple(filter(_is_one_number, divisors)), is_whole, masks=masks)
    if is_sum and shape and _is_never_averaged(node):
        found = found._replace(rows_summed=shape[0])
    return _with_what_is_below(node, found) if op in _KINDS else found


def masks_below(node: Node) -> Iterator[Tensor]:
    """Yield every tensor below a reduction that may say which of its elements count."""
    for below in takewhile(output_shape, chain_below(node)):  # a single number has been reduced already
        op = op_of(below)
        if op == "Mul" and isinstance(mask := constant_of(below), Tensor) and mask.ndim:
            yield mask
        elif op == "MaskedFill" and (mask := readable(below, "mask")) is not None:
            yield ~mask
        elif op == "Where" and (mask := readable(below, "condition")) is not None:
            yield from (mask, ~mask)
        elif op.startswith("NllLoss") and (target := readable(below, "target")) is not None:
            yield target != signed(readable(below, "ignore_index"))


def _with_what_is_below(node: Node, found: Reduced) -> Reduced:
    """Add what `(losses * mask / mask.mean()).mean()` or `losses.mean(0).sum()` does before its last reduction."""
    for below in chain_below(node):
        op = op_of(below)
        if op in ("Mul", "Div"):
            constant = constant_of(below)
            if _is_one_number(constant):
                found = found._replace(scales=(*found.scales, Scaling(constant, op == "Div")))
            elif op == "Mul" and op_of(parents_of(below)[0]) == "LogSoftmax":  # soft labels, not weights
                return found._replace(is_of_samples=True)
            elif constant is not None and op == "Mul":
                found = found._replace(masks=(*found.masks, _is_mask(constant)), is_of_samples=True)
            else:  # what is below has been divided by something else, sample by sample
                return found._replace(is_of_samples=False)
        elif op == "Mean":
            inner = math.prod(input_shape(below)) // max(1, math.prod(output_shape(below)))
            found = found._replace(inner_size=found.inner_size * inner)
        elif op.startswith("NllLoss") or op in ("MaskedFill", "Where"):
            return found._replace(is_of_samples=True)
        elif op not in RESHAPES and op != "Sum":
            break
    return found


def _scalings_below(node: Node, *more: str) -> Iterator[Node]:
    """Yield the nodes right below this one, while they only reshape, multiply, add up, or do one of `more`."""
    return takewhile(lambda below: op_of(below) in RESHAPES or op_of(below) in ("Mul", "Sum", *more), chain_below(node))


def _is_never_averaged(node: Node) -> bool:
    """Return whether nothing between a sum and the last layer averages. Constants right below the sum are read."""
    near, read = nodes_near(node), set(_scalings_below(node) if op_of(node) == "Sum" else ())
    has_unread_constant = any(op_of(each) == "Mul" and each not in read and len(parents_of(each)) == 1 for each in near)
    return any(map(is_layer, near)) and not has_unread_constant and {"Mean", "Div"}.isdisjoint(map(op_of, near))


def _is_one_number(constant: Any) -> bool:
    return constant is not None and (not isinstance(constant, Tensor) or constant.numel() == 1)


def _is_mask(weights: Tensor) -> Tensor:
    """Return whether all are 0 or 1. Other weights may have been normalised out of sight."""
    return ((weights == 0) | (weights == 1)).all()
