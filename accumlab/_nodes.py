"""Walk a live autograd graph, and read a node's operation, inputs and saved constants."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from accumlab._torch_private import Node, is_plain, output_shape, saved_value, unobserved

# Once Python has accessed a graph's nodes, they are freed recursively, and a chain of 100,000 overflows the stack.
DEEPEST = 20_000


def walk(roots: Iterable[Node], avoiding: Node = None) -> Iterator[Node]:
    """Yield each node that backward would reach, once, on paths that don't go through the node `avoiding`."""
    stack = [root for root in dict.fromkeys(roots) if root is not None and root is not avoiding]
    seen = {None, avoiding, *stack}
    while stack:  # no recursion, because graphs run to many thousands of nodes
        node = stack.pop()
        yield node
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                stack.append(parent)


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


RESHAPES = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias", "Neg"}
RESHAPES |= {"Expand", "Rsub", "Transpose", "Permute", "NanToNum"}
CAST, COMPILED = "ToCopy", "CompiledFunction"
BATCHNORMS = {"NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeBatchNormLegit", "BatchNormWithUpdate"}
_CHAIN_LENGTH = 6  # how many operations below a sum are searched for its masks


class _OpNames(dict[type, str]):
    def __missing__(self, kind: type) -> str:
        self[kind] = kind.__name__.partition("Backward")[0]
        return self[kind]


OPS = _OpNames()


def op_of(node: Node) -> str:
    """Return the name of the node's operation, such as "Mul" for MulBackward0."""
    return OPS[type(node)]


def parents_of(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def input_shape(node: Node) -> tuple[int, ...]:
    return next((output_shape(*edge) for edge in node.next_functions if edge[0] is not None), ())


def readable(node: Node, name: str) -> Any:
    """Return a number or an ordinary tensor that the node saved, or None."""
    value = saved_value(node, name)
    if not isinstance(value, Tensor):
        return value
    if not is_plain(value):
        return None
    if value.ndim or not value.is_cpu:
        return value
    with unobserved():  # a Python number is saved as a kind of tensor that can't be read under `track_memory`
        return value.detach().clone()


def signed(saved: int) -> int:
    """Return an integer that a node saved, with its sign. Nodes report `dim=-1`, for example, as unsigned."""
    return ctypes.c_int64(saved).value


def constant_of(node: Node) -> Any:
    """Return the operand of a product or quotient that takes no gradient, or None."""
    edges = [parent is not None for parent, _ in node.next_functions]
    if edges in ([True], [True, False]):
        return readable(node, "other")
    return readable(node, "self") if edges == [False, True] and op_of(node) == "Mul" else None


def chain_below(node: Node) -> Iterator[Node]:
    """Yield the node's first parent, that one's first parent, and so on for a few steps."""
    for _ in range(_CHAIN_LENGTH):
        parents = parents_of(node)
        if not parents or is_leaf(node := parents[0]):
            return
        yield node


def is_weight_view(node: Node) -> bool:
    """Return whether the node is a weight, or autocast's cast of one, which many forward passes share."""
    return is_leaf(node) or op_of(node) == CAST and all(map(is_leaf, parents_of(node)))


def normalises_over_a_batch(node: Node) -> bool:
    """Return whether the node is train-mode BatchNorm. InstanceNorm has the same node, on a batch of one."""
    return op_of(node) in BATCHNORMS and bool(saved_value(node, "training")) and output_shape(node)[0] > 1
