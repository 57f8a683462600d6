"""See whether a term compares a batch's samples with each other, between the model's last layer and the loss."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import FunctionCtx

from accumlab._nodes import (
    COMPILED,
    RESHAPES,
    chain_below,
    constant_of,
    input_shape,
    op_of,
    parents_of,
    readable,
    signed,
)
from accumlab._torch_private import Node, output_shape, saved_value
from accumlab.losses.terms import LOSS_REDUCTIONS, Coupling

NEAR = 80  # nodes that are looked at below a term. Few losses have more above the model's last layer
_MATMULS = {"Mm", "Bmm"}
_LAYER_OPS = ("Addmm", "Convolution", "Embedding", "Linear", "Rnn", "Lstm", "LayerNorm", "Attention", "Checkpoint")
_DISTANCES = {"Cdist", "Pdist", "EuclideanDist"}
_NONLINEAR = {"Div", "Sqrt", "Rsqrt", "Log", "Log10", "Log1P", "Pow", "Exp", "Reciprocal", "Softplus", "LogSigmoid"}
# Each element of their result depends on other places along a dimension, and not by a plain sum.
_MIXING = {"Softmax", "LogSoftmax", "Logsumexp", "Logcumsumexp", "Roll", "Flip", "Sort", "Topk", "Median"}
_EXTREMES = {"Max", "Min", "Amax", "Amin"}  # one may only keep an exponential from overflowing, and then cancels


class Link(NamedTuple):
    """A place where a loss may tie its samples together."""

    kind: Coupling
    rows: int = 0  # that it ties together, if that is known
    # It does so only if all of these come from the batch. A side of a table may be the same in every batch.
    operands: tuple[Tensor, ...] = ()
    shape: tuple[int, ...] = ()  # of a tensor whose rows it mixes. They may be samples, or time steps or the like


def is_plainly_separate(node: Node, count: float) -> bool:
    """Return whether this is cross-entropy on a layer's own output: the commonest loss, which needs no search."""
    while op_of(node) in ("NllLoss", "LogSoftmax", "View"):
        if op_of(node) == "LogSoftmax" and count != 1 and _crosses_samples(node):
            return False
        node = node.next_functions[0][0]
    return op_of(node) == "Addmm"


def nodes_near(node: Node) -> list[Node]:
    """Return the nodes from this one down to the model's last layers."""
    return list(_below(node, _ends_the_search))


def link_in(near: list[Node]) -> Link | None:
    """Return how the nodes of one term tie its samples together, or None if they don't."""
    link = next(_links(near), None)
    if link and link.kind is Coupling.PAIRS and any(map(_is_splice, near)):
        return link._replace(kind=Coupling.SPLICED)
    if link and any(isinstance(node, FunctionCtx) and not is_layer(node) for node in near):
        return Link(Coupling.UNCLEAR)  # the user's own Function may have gathered the other ranks' rows
    return link


def _links(near: list[Node]) -> Iterator[Link]:
    """Yield the links among a term's nodes, the most telling first."""
    for node in filter(_is_pairwise_matrix, near):
        sides = (readable(node, name) for name in ("self", "mat2", "x1", "x2"))
        yield Link(Coupling.PAIRS, output_shape(node)[-2:][0], tuple(side for side in sides if side is not None))
    yield from (Link(Coupling.PAIRS, output_shape(node)[0]) for node in filter(_is_broadcast_pairwise, near))
    totals = [(node, total) for node in near for total in _totals_under_a_nonlinearity(node)]
    if any(op_of(node) in _NONLINEAR and output_shape(node) == output_shape(total) == () for node, total in totals):
        yield Link(Coupling.NONLINEAR)
    yield from (_mixing_link(node)._replace(kind=Coupling.SPREAD) for node in _across_samples(near, {"Var", "Std"}))
    yield from filter(None, map(_weighted_totals, near))
    yield from map(_mixing_link, [*_across_samples(near, _MIXING), *(total for _, total in totals)])
    inner = [node for node in near[1:] if op_of(node) == "Mean" and _crosses_samples(node)]
    if inner and output_shape(inner[0]) or any(map(_joins_activations, near)) or _across_samples(near, _EXTREMES):
        yield Link(Coupling.UNCLEAR)


def _across_samples(near: list[Node], ops: set[str]) -> list[Node]:
    return [node for node in near if op_of(node) in ops and _crosses_samples(node) and depends_on_data(node)]


def _mixing_link(node: Node, *operands: Tensor) -> Link:
    shape = input_shape(node) if output_shape(node) else (math.prod(input_shape(node)),)
    return Link(Coupling.MIXED, operands=operands, shape=shape)


def _weighted_totals(node: Node) -> Link | None:
    """Return a link if this node multiplies or divides several totals over the batch by a constant each.

    A mixture of experts multiplies each expert's mean probability by its share of the batch's tokens. A loss for
    several tasks divides each task's sum by its own number of labels.
    """
    weights = constant_of(node) if op_of(node) in ("Mul", "Div") else None
    if not isinstance(weights, Tensor) or weights.numel() == 1:
        return None
    below = next((below for below in chain_below(node) if op_of(below) not in RESHAPES | {"Div", "Add"}), None)
    if not (below and _is_total(below) and output_shape(below) and depends_on_data(below)):
        return None
    return Link(Coupling.SHARES, operands=(weights,)) if op_of(node) == "Mul" else _mixing_link(below, weights)


def _below(root: Node, stops: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the nodes below `root`, nearest first. A node for which `stops` is true is the last on its path."""
    queue, seen = [root], {root}
    for node in islice(queue, NEAR):
        yield node
        if not stops(node):
            fresh = [parent for parent in parents_of(node) if parent not in seen]
            seen.update(fresh)
            queue += fresh


def is_layer(node: Node) -> bool:
    op = op_of(node)
    return op == COMPILED or any(word in op for word in _LAYER_OPS)


def _ends_the_search(node: Node) -> bool:
    return is_layer(node) or _is_splice(node) or op_of(node) in _MATMULS and not _joins_activations(node)


def depends_on_data(node: Node) -> bool:
    """Return whether a layer lies upstream, since inputs are not in the graph. A very long graph counts as one."""
    below = list(_below(node, lambda _: False))
    return len(below) == NEAR or any(is_layer(part) or op_of(part) in _MATMULS for part in below)


def _joins_activations(node: Node) -> bool:
    if op_of(node) not in _MATMULS:
        return False
    sides = parents_of(node)
    return len(sides) == 2 and all(map(depends_on_data, sides))


def _is_pairwise_matrix(node: Node) -> bool:
    """Return whether the node compares every row of one activation with every row of another."""
    if op_of(node) == "Pdist":
        return True
    if op_of(node) in _DISTANCES:
        compares = len(parents_of(node)) == 2 and all(map(depends_on_data, parents_of(node)))
    else:
        compares = _joins_activations(node)
    if not compares:
        return False
    *batch, rows, columns = output_shape(node)
    return math.prod(batch) == 1 and rows > 1 and columns % rows == 0  # a multiple, with hard negatives


def _is_broadcast_pairwise(node: Node) -> bool:
    """Return whether the node pairs each row of one activation with each of another, as `a[:, None] - b` does."""
    if op_of(node) not in ("Add", "Sub", "Mul") or len(parents_of(node)) < 2 or len(shape := output_shape(node)) < 2:
        return False
    sides = {(1, 1, *output_shape(*edge))[-len(shape) :][:2] for edge in node.next_functions}
    is_square = shape[0] > 1 and sides == {(shape[0], 1), (1, shape[0])}
    return is_square and all(map(depends_on_data, parents_of(node)))


def _crosses_samples(node: Node) -> bool:
    """Return whether the node works along its input's first dimension, or along all of them."""
    shape, saved = input_shape(node), saved_value(node, "dims" if op_of(node) in ("Roll", "Flip") else "dim")
    dims = [saved] if isinstance(saved, int) else saved or [0]
    return bool(shape) and shape[0] > 1 and any(signed(dim) % len(shape) == 0 for dim in dims)


def _is_total(node: Node) -> bool:
    reduces = op_of(node) in ("Sum", "Mean") or saved_value(node, "reduction") in LOSS_REDUCTIONS
    return reduces and _crosses_samples(node)


def _totals_under_a_nonlinearity(node: Node) -> list[Node]:
    """Return the sums over the batch of which this node takes a nonlinear function."""
    if op_of(node) not in _NONLINEAR and saved_value(node, "reduction") is None:  # which each loss function has
        return []
    operand = node.next_functions[1 if op_of(node) == "Div" else 0 :][:1]  # a quotient is linear in its numerator
    if not operand or operand[0][0] is None:
        return []
    below = _below(operand[0][0], lambda part: _ends_the_search(part) or _is_total(part))
    return [part for part in below if _is_total(part) and depends_on_data(part)]


def _is_splice(node: Node) -> bool:
    """Return whether the node joins rows that have a graph to rows that have none."""
    return op_of(node) == "Cat" and any(parent is None for parent, _ in node.next_functions)
