"""Read a live graph: its structure, which never changes, and the state of the tensors that its nodes have saved."""

import heapq
from collections.abc import Iterable
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from accumlab._nodes import DEEPEST, is_leaf, parents_of, walk
from accumlab._torch_private import Node, dense_parts, saved_slots, sequence_number, view_base
from accumlab.graph.nodes import Operation, Saved, Shape, States

_ids = count()


class TooDeep(ValueError):
    """Raised for a graph so deep that accessing more of its nodes could crash Python when the graph is freed."""


class Mark:
    """A node's id. Only the node holds its mark, so a weak reference to the mark tells whether the node lives."""

    __slots__ = ("id", "__weakref__")

    def __init__(self) -> None:
        self.id = next(_ids)


def mark_of(node: Node) -> Mark:
    metadata = node.metadata
    if "accumlab" not in metadata:
        metadata["accumlab"] = Mark()
    return metadata["accumlab"]


def node_of(tensor: Tensor) -> Node:
    return tensor.grad_fn or get_gradient_edge(tensor).node


def shape_of(tensor: Tensor) -> Shape:
    return (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)


def operation_of(node: Node, name: str | None = None, module: str | None = None) -> Operation:
    """Return what never changes about a node. `name` is used only for a leaf."""
    if is_leaf(node):
        return Operation(mark_of(node).id, "AccumulateGrad", (), name or "leaf", shape_of(node.variable), module)
    inputs = tuple(mark_of(parent).id for parent in parents_of(node))
    return Operation(mark_of(node).id, node.name().rpartition("::")[2], inputs, module=module)


def in_forward_order(roots: Iterable[Node]) -> list[Node]:
    """Return a graph's leaves, and then its operations in the order in which they ran.

    This is a topological sort. Sequence numbers alone are not enough, because each thread counts its own.
    """
    roots = list(roots)
    _refuse_if_too_deep(roots)
    nodes = list(walk(roots))
    waiting = [0] * len(nodes)
    users: dict[Node, list[int]] = {node: [] for node in nodes}
    for index, node in enumerate(nodes):
        for parent in parents_of(node):
            waiting[index] += 1
            users[parent].append(index)
    keys = [(-1 if is_leaf(node) else sequence_number(node), -index) for index, node in enumerate(nodes)]
    ready = sorted(key for key, inputs in zip(keys, waiting, strict=True) if not inputs)
    ordered = []
    while ready:
        ordered.append(nodes[-heapq.heappop(ready)[1]])
        for user in users[ordered[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, keys[user])
    return ordered


def _refuse_if_too_deep(roots: list[Node]) -> None:
    """Raise `TooDeep` before too many nodes have been accessed.

    Nodes are visited newest first, so that a node's depth is final before its inputs are visited.
    """
    depths = dict.fromkeys(roots, 1)
    waiting = sorted((-sequence_number(node), id(node), node) for node in depths)
    while waiting:
        node = heapq.heappop(waiting)[2]
        if depths[node] > DEEPEST and not is_leaf(node):
            raise TooDeep(
                f"this graph is more than {DEEPEST:,} operations deep, and Python can crash when it releases such a "
                "graph after looking at it; look at an earlier tensor, or detach() the state between steps"
            )
        for parent in parents_of(node):
            if parent not in depths:
                heapq.heappush(waiting, (-sequence_number(parent), id(parent), parent))
            depths[parent] = max(depths.get(parent, 0), depths[node] + 1)


def read_states(nodes: Iterable[Node], parameters: Iterable[tuple[str, Tensor]]) -> States:
    """Return what each of `nodes`, in forward order, has saved. Of two names for a parameter, the later is used."""
    # By storage, because a Linear saves a transposed view of its weight.
    owners = {storage: name for name, parameter in parameters for storage in _storages(parameter)}
    counted: set[Any] = set()
    return {mark_of(node).id: () if is_leaf(node) else _saved(node, owners, counted) for node in nodes}


def _saved(node: Node, owners: dict[Any, str], counted: set[Any]) -> tuple[Saved, ...]:
    saved = [Saved("hidden", "unknown")] if _hides_state(node) else []
    for slot in saved_slots(node):
        if slot.tensor is None:
            saved.append(Saved(slot.name, slot.state))
            continue
        storages = _storages(slot.tensor)
        size = sum(storage.nbytes() for storage in storages if storage not in counted)
        counted.update(storages)
        owner = next((owners[storage] for storage in storages if storage in owners), None)
        if owner is None and isinstance(view_base(slot.tensor), nn.Parameter):  # a frozen one is not in the graph
            owner = "parameter"
        saved.append(Saved(slot.name, slot.state, shape_of(slot.tensor), size, owner))
    return tuple(saved)


def _hides_state(node: Node) -> bool:
    """Return whether a node may hold tensors that can't be inspected.

    CopySlices wraps another node, C++ nodes expose nothing, and a custom Function may keep tensors on its `ctx`.
    """
    attributes = getattr(node, "__dict__", {}).values()
    opaque = any(word in node.name() for word in ("CopySlices", "CppNode"))
    return opaque or any(isinstance(value, Tensor) for value in attributes)


def _storages(tensor: Tensor) -> list[Any]:
    """Return a tensor's storages. A lazy layer's parameter has none until the layer has run."""
    return [] if is_lazy(tensor) else [part.untyped_storage() for part in dense_parts(tensor)]
