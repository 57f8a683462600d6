"""Split a loss into the reductions that it adds up, each with the constants that scale it.

A constant stays the tensor that it is, because reading its value would make the host wait for a GPU.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from accumlab._nodes import RESHAPES, chain_below, constant_of, input_shape, is_leaf, op_of, parents_of, readable, walk
from accumlab._torch_private import DDP_SINK, Node, output_shape, sequence_number

MOST_NODES = 2048  # additions and scalings at the top of a loss. With more, reading it would take too long
_JOINS = {"Stack", "Cat"}
_IN_PENALTIES = (
    RESHAPES | _JOINS | {"Add", "Mul", "Div", "Pow", "Abs", "Sqrt", "Sum", "Mean", "Norm", "LinalgVectorNorm"}
)


class Scaling(NamedTuple):
    constant: Any  # a number, or a tensor that holds one
    is_division: bool
    made_by: int = -1  # the sequence number of its node


class Summand(NamedTuple):
    node: Node
    scales: tuple[Scaling, ...]  # from the loss down
    is_penalty: bool  # it is made from the weights alone


Edge = tuple[Node, int]
Below = list[tuple[Edge, tuple[Scaling, ...]]]


def summands_of(loss: Tensor) -> list[Summand]:
    """Return the parts that a loss adds up. Return none if it has no graph, or too many parts to look through."""
    found: list[Summand] = []
    stack: Below = [((loss.grad_fn, loss.output_nr), ())] if loss.grad_fn else []
    for _ in range(MOST_NODES):
        if not stack:
            return found
        (node, output), scales = stack.pop()
        if is_leaf(node):
            continue
        if _is_a_whole_penalty(node):
            found.append(Summand(node, scales, True))
        elif (below := _linear(node, output)) is not None:
            stack += [(edge, scales + more) for edge, more in below]
        else:
            found.append(Summand(node, scales, False))
    return []


def _is_a_whole_penalty(root: Node) -> bool:
    """Return whether a term is made from the weights alone. The constants that scale all of it are read first."""
    if op_of(root) in RESHAPES or len(root.next_functions) == 2 > len(_edges(root)) or op_of(root) in ("Mul", "Div"):
        return False
    return all(is_leaf(node) or op_of(node) in _IN_PENALTIES and not _takes_data(node) for node in walk([root]))


def _takes_data(node: Node) -> bool:
    """Return whether one of the node's inputs is data, which needs no gradient and so is None in `next_functions`."""
    if len(_edges(node)) == len(node.next_functions) or output_shape(node) == ():
        return False
    constant = constant_of(node) if op_of(node) in ("Mul", "Div") else None
    return constant is None or getattr(constant, "ndim", 0) > 0


def _edges(node: Node) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _linear(node: Node, output: int) -> Below | None:
    """If the node only adds or scales single numbers, return its inputs, each with what scales it."""
    op, edges = op_of(node), _edges(node)
    if op == DDP_SINK:
        return [(node.next_functions[output], ())]
    if op in ("Add", "Sub"):  # its result is a single number, so its operands are too
        return _smoothed(node) or _added(node)
    if op in ("Mul", "Div"):
        constant = constant_of(node)
        return None if constant is None else [(edges[0], (Scaling(constant, op == "Div", sequence_number(node)),))]
    if op in ("Sum", "Mean") and (joined := _joined_scalars(edges[0][0])):
        mean = (Scaling(math.prod(input_shape(node)), True),) if op == "Mean" else ()
        return [(edge, mean + scales) for edge, scales in joined]
    if op not in RESHAPES and op not in ("Sum", "Mean", "Select"):
        return None
    is_single = all(math.prod(output_shape(*edge)) == 1 for edge in edges)
    return [(edge, ()) for edge in edges] if is_single and (op in RESHAPES or _is_reduced(edges[0])) else None


def _smoothed(node: Node) -> Below | None:
    """If this is `cross_entropy` with label smoothing, return its NllLoss, which then stands for the whole loss.

    torch adds `(1 - smoothing) * nll` and `smoothing / classes * spread`, and reduces both over the same labels.
    """
    parts = parents_of(node)
    if list(map(op_of, parts)) != ["Mul", "Mul"] or not op_of(nll := parents_of(parts[0])[0]).startswith("NllLoss"):
        return None
    constants = [constant_of(part) for part in parts]
    if "MaskedFill Neg Sum" not in " ".join(map(op_of, chain_below(parts[1]))) or None in constants:
        return None
    kept, spread = map(float, constants)
    return [((nll, 0), ())] if math.isclose(kept + spread * input_shape(nll)[1], 1) else None


def _added(node: Node) -> Below:
    alpha = abs(readable(node, "alpha") or 1)
    scales = [(), () if alpha == 1 else (Scaling(alpha, False),)]
    return [(edge, scale) for edge, scale in zip(node.next_functions, scales, strict=False) if edge[0] is not None]


def _is_reduced(edge: Edge) -> bool:
    """Return whether a single number is already a loss, as in `loss.mean()`, and not one sample's value."""
    while op_of(edge[0]) in RESHAPES and output_shape(*edge) != ():
        edge = _edges(edge[0])[0]
    return op_of(edge[0]) in _JOINS or not is_leaf(edge[0]) and output_shape(*edge) == ()


def _joined_scalars(node: Node) -> Below | None:
    """Return the parts of `torch.stack(losses)`, or of that times a vector of weights."""
    weights = None
    if op_of(node) == "Mul" and op_of(parents_of(node)[0]) in _JOINS:
        weights, node = constant_of(node), parents_of(node)[0]
        if not isinstance(weights, Tensor):
            return None
    if op_of(node) not in _JOINS or any(math.prod(output_shape(*edge)) != 1 for edge in _edges(node)):
        return None
    if weights is None:
        return [(edge, ()) for edge in _edges(node)]
    edges = node.next_functions
    if weights.numel() not in (1, len(edges)):
        return None
    pairs = zip(edges, weights.flatten().expand(len(edges)), strict=True)
    return [(edge, (Scaling(weight, False),)) for edge, weight in pairs if edge[0] is not None]
