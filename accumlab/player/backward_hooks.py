"""Watch one backward call: which nodes it runs, what reaches each leaf, and where it fails."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from accumlab._nodes import is_leaf
from accumlab._torch_private import Node, not_compiled
from accumlab.graph.structure import mark_of, node_of
from accumlab.player.frames import BackwardWalk, Effects, Share
from accumlab.player.graphs import Graphs
from accumlab.player.leaves import Leaves
from accumlab.trace.events import BackwardEnds
from accumlab.trace.log import Amount, Backward
from accumlab.trace.params import amount_of


class BackwardHooks:
    """The hooks on one call's graph. They hold its nodes, so they must not outlive the call."""

    def __init__(self, backward: BackwardWalk, graph: Graphs, leaves: Leaves, effects: Effects) -> None:
        self.backward, self._graph, self._leaves, self._effects = backward, graph, leaves, effects
        self._roots: list[Node] = []
        self._hooks: dict[Node, Any] = {}
        self._arrived: dict[Node, Amount] = {}

    def watch(self, roots: Sequence[Any]) -> None:
        """Hook the graph behind `roots`. A reentrant checkpoint adds another graph while the call runs."""
        tensors = (root for root in roots if isinstance(root, Tensor) and root.requires_grad)
        starts = [*map(node_of, tensors), *(root.node for root in roots if not isinstance(root, Tensor))]
        self._roots += starts
        for node in self._graph.look(starts, self._effects):
            if node not in self._hooks:
                hook = partial(self._arrive, node) if is_leaf(node) else partial(self._walk, mark_of(node).id)
                self._hooks[node] = node.register_prehook(hook)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def finish(self, call: Backward | None, event: BackwardEnds) -> None:
        """Note what the call did. `call` is its entry in the log, or None for `autograd.grad`."""
        backward = self.backward
        backward.retained = event.retained
        if event.error is not None and backward.walked:
            backward.fault = backward.walked[-1]
        self._graph.look(self._roots, self._effects)
        backward.had_saved_tensors = any(map(self._graph.has_saved_tensors, backward.walked))
        letters = (self._graph.origins[key].forward for key in sorted(backward.walked))
        backward.forwards = tuple(dict.fromkeys(filter(None, letters)))
        forwards = self._graph.forwards_by_leaf(backward.walked)
        for node, amount in self._arrived.items():
            through = tuple(dict.fromkeys(forwards.get(mark_of(node).id, ())))
            if call:
                self._leaves.add(node.variable, call, Share(backward.number, amount, through))
            backward.added.append((self._leaves.name_of(node.variable), amount))

    @not_compiled
    def _walk(self, key: int, _: Any) -> None:
        self.backward.walked.append(key)

    @not_compiled
    def _arrive(self, node: Node, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None:
            # Only reentrant checkpoints arrive twice, and the length of the sum would take keeping a gradient.
            self._arrived[node] = Amount(math.nan) if node in self._arrived else amount_of(gradients[0])
