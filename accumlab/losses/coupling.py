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
    is_leaf,
    op_of,
    parents_of,
    readable,
)
from accumlab._torch_private import Node, output_shape, saved_value
from accumlab.losses.terms import LOSS_REDUCTIONS, Coupling

NEAR = 80  # nodes that are looked at below a term. Few losses have more above the model's last layer
_MATMULS = {"Mm", "Bmm"}
_LAYER_OPS = ("Addmm", "Convolution", "Embedding", "Linear", "Rnn", "Lstm", "LayerNorm", "Attention", "Checkpoint")
_DISTANCES = {"Cdist", "Pdist", "EuclideanDist"}
_NONLINEAR = {"Div", "Sqrt", "Log", "Log10", "Pow", "Exp", "Reciprocal"}


class Link(NamedTuple):
    """A place where a loss may tie its samples together."""

    kind: Coupling
    rows: int = 0  # that it ties together, if that is known
    # It does so only if all of these come from the batch. A side of a table may be the same in every batch.
    operands: tuple[Tensor, ...] = ()


def is_plainly_separate(node: Node) -> bool:
    """Return whether this is cross-entropy on a layer's own output: the commonest loss, which needs no search."""
    while op_of(node) in ("NllLoss", "LogSoftmax", "View"):
        node = node.next_functions[0][0]
    return op_of(node) == "Addmm"


def nodes_near(node: Node) -> list[Node]:
    """Return the nodes from this one down to the model's last layers."""
    return list(_below(node, _ends_the_search))


def link_in(near: list[Node]) -> Link | None:
    """Return how the nodes of one term tie its samples together, or None if they don't."""
    link = _first_link(near)
    if link and link.kind is Coupling.PAIRS and any(map(_is_splice, near)):
        return link._replace(kind=Coupling.SPLICED)
    if link and any(isinstance(node, FunctionCtx) and not is_layer(node) for node in near):
        return Link(Coupling.UNCLEAR)  # the user's own Function may have gathered the other ranks' rows
    return link


def _first_link(near: list[Node]) -> Link | None:
    for node in filter(_is_table, near):
        sides = (readable(node, name) for name in ("self", "mat2", "x1", "x2"))
        return Link(Coupling.PAIRS, output_shape(node)[-2:][0], tuple(side for side in sides if side is not None))
    if rows := _rows_of_a_broadcast_table(near):
        return Link(Coupling.PAIRS, rows)
    if any(map(_is_nonlinear_in_a_total, near)):
        return Link(Coupling.NONLINEAR)
    for node in near:
        if op_of(node) in ("Var", "Std") and _crosses_samples(node) and depends_on_data(node):
            return Link(Coupling.SPREAD)
        if (weights := _weights_of_totals(node)) is not None:
            return Link(Coupling.SHARES, operands=(weights,))
    inner = [node for node in near[1:] if op_of(node) == "Mean" and _crosses_samples(node)]
    return Link(Coupling.UNCLEAR) if inner and output_shape(inner[0]) or any(map(_joins_activations, near)) else None


def _weights_of_totals(node: Node) -> Tensor | None:
    """Return the constants that weight several totals over the batch, if this node does that.

    A mixture of experts multiplies each expert's mean probability by its share of the batch's tokens.
    """
    weights = constant_of(node) if op_of(node) == "Mul" else None
    if not isinstance(weights, Tensor) or weights.numel() == 1:
        return None
    below = next((below for below in chain_below(node) if op_of(below) not in RESHAPES | {"Div", "Add"}), None)
    return weights if below and _is_total(below) and output_shape(below) and depends_on_data(below) else None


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


def _is_table(node: Node) -> bool:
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


def _rows_of_a_broadcast_table(near: list[Node]) -> int:
    """Return the number of rows in a table such as `a[:, None] - b[None]`, or 0 if there is none."""
    shapes = {output_shape(node) for node in near if op_of(node) == "Unsqueeze" and depends_on_data(node)}
    return next((s[0] for s in shapes if len(s) > 1 and s[0] > 1 and s[1] == 1 and (1, s[0], *s[2:]) in shapes), 0)


def _crosses_samples(node: Node) -> bool:
    shape, dims = input_shape(node), saved_value(node, "dim")
    return bool(shape) and shape[0] > 1 and (not dims or 0 in dims)


def _is_total(node: Node) -> bool:
    reduces = op_of(node) in ("Sum", "Mean") or saved_value(node, "reduction") in LOSS_REDUCTIONS
    return reduces and _crosses_samples(node)


def _is_nonlinear_in_a_total(node: Node) -> bool:
    """Return whether the node takes a nonlinear function of a sum over the batch."""
    if op_of(node) not in _NONLINEAR or output_shape(node) != ():
        return False
    operand = node.next_functions[1 if op_of(node) == "Div" else 0 :][:1]  # a quotient is linear in its numerator
    if not operand or operand[0][0] is None:
        return False
    totals = filter(_is_total, _below(operand[0][0], lambda part: is_leaf(part) or output_shape(part) != ()))
    return any(map(depends_on_data, totals))


def _is_splice(node: Node) -> bool:
    """Return whether the node joins rows that have a graph to rows that have none."""
    return op_of(node) == "Cat" and any(parent is None for parent, _ in node.next_functions)
