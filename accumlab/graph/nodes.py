"""An autograd graph as plain data: its fixed structure, its changing state, and a `Snapshot` that joins the two."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from accumlab._modules import list_largest, totals_by_module
from accumlab._text import format_bytes, plural
from accumlab._torch_private import State
from accumlab.graph.render import dot_bundle, render_dot

Shape = tuple[int, ...]
WORST_FIRST: tuple[State, ...] = ("freed", "changed", "unknown", "alive")


@dataclass(frozen=True)
class Operation:
    """The facts about a node that never change. `inputs` are node ids, and only a leaf has a `name` and a `shape`."""

    id: int = field(compare=False)  # the same in every snapshot that has this node
    op: str
    inputs: tuple[int, ...] = ()
    name: str | None = None
    shape: Shape | None = None
    module: str | None = None


@dataclass(frozen=True)
class Saved:
    """A tensor that a node saved for backward. A shared storage's `bytes` count only for the first node to save it."""

    name: str
    state: State
    shape: Shape | None = None
    bytes: int = 0
    parameter: str | None = None  # its name, if it is a parameter or a view of one

    def label(self) -> str:
        return self.parameter or (self.name if self.shape is None else f"{self.name} {list(self.shape)}")


States = Mapping[int, tuple[Saved, ...]]  # what each node holds at one moment, by id, in forward order


def worst_state(saved: Iterable[Saved]) -> State | None:
    states = {tensor.state for tensor in saved}
    return next((state for state in WORST_FIRST if state in states), None)


def own_bytes(saved: Iterable[Saved]) -> int:
    """Return the bytes of saved tensors other than parameters, which are there with or without the graph."""
    return sum(tensor.bytes for tensor in saved if tensor.parameter is None)


@dataclass(frozen=True)
class GraphNode(Operation):
    """An operation or a leaf, with what it has saved. Here, `inputs` are positions in the graph's `nodes`."""

    saved: tuple[Saved, ...] = ()

    @property
    def state(self) -> State | None:
        """The worst state among the saved tensors, or None if it saved none."""
        return worst_state(self.saved)

    @property
    def saved_bytes(self) -> int:
        return own_bytes(self.saved)


@dataclass(frozen=True, repr=False)
class Snapshot:
    """A copy of an autograd graph at one moment, as `snapshot` returns it.

    `nodes` are in forward order. For each tensor that was passed, `outputs` has its node's position and its shape.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    >>> graph = accumlab.snapshot(model(torch.ones(3, 4)).sum(), model=model)
    >>> graph.by_module()  # the Linear saved its input
    {'0': 48}
    >>> graph.svg().startswith("<svg")
    True
    """

    nodes: tuple[GraphNode, ...]
    outputs: tuple[tuple[int, Shape], ...]
    caveat: str = field(default="", compare=False)  # a note shown with the graph, on what was guessed
    shared: frozenset[int] = frozenset()  # the positions of nodes that an earlier backward call has been through
    shared_label: str = ""

    @classmethod
    def of(cls, structure: Mapping[int, Operation], states: States, outputs: Sequence[tuple[int, Shape]]) -> Self:
        """Build a snapshot of the nodes in `states`. `outputs` has each output's node id and shape."""
        position = {key: place for place, key in enumerate(states)}
        nodes = []
        for key, saved in states.items():
            fixed = structure[key]
            inputs = tuple(position[parent] for parent in fixed.inputs)
            nodes.append(GraphNode(key, fixed.op, inputs, fixed.name, fixed.shape, fixed.module, saved))
        return cls(tuple(nodes), tuple((position[key], shape) for key, shape in outputs))

    @property
    def saved_bytes(self) -> int:
        """Bytes of live saved tensors other than parameters."""
        return sum(node.saved_bytes for node in self.nodes)

    @property
    def freed(self) -> bool:
        """True if backward has freed a saved tensor."""
        return any(node.state == "freed" for node in self.nodes)

    @property
    def changed(self) -> bool:
        """True if a saved tensor has been changed in place since it was saved."""
        return any(saved.state == "changed" for node in self.nodes for saved in node.saved)

    def by_module(self, depth: int | None = None) -> dict[str, int]:
        """Return each module's `saved_bytes`, largest first. It needs `snapshot(..., model=model)`.

        `depth=1` adds them up under the model's children, `depth=2` under theirs, and None lists every module.
        """
        return totals_by_module(((node.module, node.saved_bytes) for node in self.nodes), depth)

    def summary(self) -> str:
        states = Counter(node.state for node in self.nodes)
        notes: dict[State, str] = {"freed": "freed", "changed": "changed in place", "unknown": "unknown"}
        parts = [plural(len(self.nodes), "node"), f"{format_bytes(self.saved_bytes)} saved for backward"]
        parts += [f"{plural(states[key], 'node')} {note}" for key, note in notes.items() if states[key]]
        return ", ".join(parts)

    def svg(self) -> str:
        """Return the picture as SVG. It needs pygraphviz."""
        from accumlab.graph.draw import dot_source

        return render_dot(dot_source(self))

    def __str__(self) -> str:
        from accumlab.graph.draw import boxes_of, lines_of

        boxes = [f"  {'  '.join(text for _, text in lines_of(box))}" for box in boxes_of(self)]
        largest = ", ".join(list_largest(self.by_module()))
        lines = [self.summary(), *boxes, largest and f"largest: {largest}", self.caveat]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return f"<Snapshot: {self.summary()}>"

    def still(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the picture as a notebook's output, or the text where Graphviz is not installed."""
        from accumlab.graph.draw import dot_source

        try:
            return dot_bundle(dot_source(self), f"Autograd graph: {self.summary()}")
        except ImportError:
            return {"text/plain": str(self)}, {}

    def _repr_mimebundle_(self, **_: Any) -> Any:
        try:
            from accumlab.graph.widget import with_widget
        except ImportError:  # the tools can be installed without widgets
            return self.still()
        return with_widget(self)
