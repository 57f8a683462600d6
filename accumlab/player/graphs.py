"""Track each autograd node from its creation to its deletion, and the nodes that each backward call runs."""

import weakref
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from accumlab._modules import ModuleLog
from accumlab._nodes import is_leaf, is_weight_view
from accumlab._text import numbered
from accumlab._torch_private import Node, grad_fn, next_sequence_number, not_compiled, sequence_number
from accumlab.graph.nodes import Operation, Saved, Shape, States, worst_state
from accumlab.graph.reading import (
    Mark,
    TooDeep,
    in_forward_order,
    mark_of,
    node_of,
    operation_of,
    read_states,
    shape_of,
)
from accumlab.player.frames import BackwardWalk, Effects, NodeOrigin, Position, Share
from accumlab.player.leaves import Leaves
from accumlab.trace.events import BackwardEnds
from accumlab.trace.log import UNKNOWN_AMOUNT, Amount, Backward
from accumlab.trace.params import CannotRecord, amount_of
from accumlab.trace.recorder import Recorder


class Modules(ModuleLog):
    """Names each model after its variable, or else after its class, and names its parameters accordingly."""

    def __init__(self, leaves: Leaves, recorder: Recorder) -> None:
        super().__init__()
        self._leaves, self._recorder = leaves, recorder
        self._taken: Counter[str] = Counter()

    def meet(self, name: str, model: nn.Module, is_a_variable: bool = True) -> None:
        if model not in self.names:
            self.name(model, label := numbered(name, self._taken))
            for full_name, parameter in model.named_parameters(name if is_a_variable else label):
                self._leaves.meet(full_name, parameter)

    @not_compiled
    def enter(self, module: nn.Module, args: Any) -> None:
        if self._is_followed() and self.current is None:
            self._recorder.attempt(partial(self.meet, type(module).__name__, module, is_a_variable=False))
        super().enter(module, args)


class Graphs:
    """The structure, origin and saved tensors of every node seen so far. It keeps no node alive."""

    def __init__(self, leaves: Leaves, modules: Modules) -> None:
        self.structure: dict[int, Operation] = {}
        self.origins: dict[int, NodeOrigin] = {}
        self.node_visits = 0  # a measure of the time that recording has taken
        self.frame = 0
        self._leaves, self._modules = leaves, modules
        self._marks: weakref.WeakValueDictionary[int, Mark] = weakref.WeakValueDictionary()
        self._states: dict[int, tuple[Saved, ...]] = {}  # each node's saved tensors, as last read
        # Nodes with a sequence number of `_numbers[i]` or later were made at `_positions[i]`.
        self._numbers = [-1, next_sequence_number()]
        self._positions: list[tuple[Position | None, int, int]] = [(None, 0, 0), (None, 0, 0)]
        self._counted = self._numbers[1]  # the sequence number at the last frame
        self._letters: dict[object, str] = {}
        self._weights: dict[int, int] = {}  # maps a leaf's node, and autocast's casts of it, to the leaf's node

    def move_to(self, position: Position, backwards: int, backwards_in_line: int) -> None:
        self._numbers.append(next_sequence_number())
        self._positions.append((position, backwards, backwards_in_line))

    def update(self, roots: Iterable[Node], effects: Effects) -> list[Node]:
        """Record the new nodes and current state of the graph behind `roots`, and return its nodes.

        The caller must not keep the nodes, or it would keep the graph alive.
        """
        try:
            nodes = in_forward_order(roots)
        except TooDeep as error:
            raise CannotRecord(str(error).partition(", ")[0]) from None
        self.node_visits += len(nodes)
        for node in nodes:
            if (mark := mark_of(node)).id not in self.structure:
                self._add(node, mark, effects)
        trained = [node.variable for node in nodes if is_leaf(node)]
        parameters = self._leaves.frozen() + [(self._leaves.label_of(leaf), leaf) for leaf in trained]
        for key, saved in read_states(nodes, parameters).items():
            before = self._states.get(key, ())
            if worst_state(saved) == "changed" and worst_state(before) != "changed":
                effects.changed.append(key)
            self._states[key] = before if saved == before else saved  # frames share what hasn't changed
        return nodes

    def has_saved_tensors(self, key: int) -> bool:
        """Return whether a node saved any tensors, even if they have been freed since."""
        return bool(self._states.get(key))

    def held_by(self, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Node, Shape]]:
        """Return the tensors' nodes. A graph from before the recording is left out until the code builds on it."""
        found = ((name, node, tensor) for name, tensor in tensors if (node := grad_fn(tensor)) is not None)
        return [(name, node, shape_of(tensor)) for name, node, tensor in found if self._is_recorded(node)]

    def alive(self, effects: Effects) -> States:
        effects.gone += [key for key in self._states if key not in self._marks and self.structure[key].name is None]
        self._states = {key: saved for key, saved in sorted(self._states.items()) if key in self._marks}
        return dict(self._states)

    def accounts_for_all(self, reached: Iterable[Node], effects: Effects) -> bool:
        """Return whether every node that this line made was recorded, and every live node is in `reached`."""
        alive = {key for key in self._marks if self.structure[key].name is None}
        effects.made_in_all, self._counted = next_sequence_number() - self._counted, next_sequence_number()
        return effects.made_in_all <= len(effects.made) and alive <= {mark_of(node).id for node in reached}

    def forwards_by_leaf(self, walked: Sequence[int]) -> dict[int, list[str]]:
        """Return, for each leaf's node id, the letters of the forward passes in `walked` that used the leaf."""
        found = defaultdict(list)
        for key in sorted(walked):
            if letter := self.origins[key].forward:
                for parent in self.structure[key].inputs:
                    found[self._weights.get(parent, parent)].append(letter)
        return found

    def _is_recorded(self, node: Node) -> bool:
        return sequence_number(node) >= self._numbers[1] or mark_of(node).id in self.structure

    def _add(self, node: Node, mark: Mark, effects: Effects) -> None:
        self._marks[mark.id] = mark
        if is_leaf(node):
            self.structure[mark.id] = operation_of(node, self._leaves.label_of(node.variable))
            self.origins[mark.id] = NodeOrigin(None, self.frame, 0, None)
            self._weights[mark.id] = mark.id
            return
        operation = self.structure[mark.id] = operation_of(node, module=self._modules.maker_of(node))
        position, backwards, in_line = self._positions[bisect_right(self._numbers, sequence_number(node)) - 1]
        letter = None
        if is_weight_view(node):
            self._weights[mark.id] = operation.inputs[0]
        elif any(parent in self._weights for parent in operation.inputs):
            letter = self._letter((position and (position.turns or position.statement), backwards))
        after = in_line if position and position.turns else backwards
        self.origins[mark.id] = NodeOrigin(position, self.frame, after, letter)
        if position:
            effects.made.append(mark.id)

    def _letter(self, forward: object) -> str:
        """Return a forward pass's letter. A pass is one iteration, or a line outside loops, up to a backward call."""
        rounds, letter = divmod(len(self._letters), 26)
        return self._letters.setdefault(forward, chr(ord("A") + letter) + (str(rounds + 1) if rounds else ""))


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
        for node in self._graph.update(starts, self._effects):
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
        self._graph.update(self._roots, self._effects)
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
            # Only a reentrant checkpoint reaches a leaf twice. The sum's norm is then unknown, as no gradient is kept.
            self._arrived[node] = UNKNOWN_AMOUNT if node in self._arrived else amount_of(gradients[0])
