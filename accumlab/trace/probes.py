"""A probe adds what only one reader of the log needs. This is what the recorder shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from accumlab._nodes import CAST, OPS, is_weight_view, parents_of
from accumlab._torch_private import Node, grad_fn, sequence_number
from accumlab.trace.events import BackwardBegins, BackwardEnds, Handlers
from accumlab.trace.grads import GradTracker
from accumlab.trace.log import Backward, LoopLog, Step
from accumlab.trace.params import CannotRecord, ParamState
from accumlab.trace.places import Site

L = TypeVar("L", bound=LoopLog)
LEAF = "AccumulateGrad"


@dataclass
class LiveBackward:
    """A run of the autograd engine, with its graph. Keeping it would keep that graph alive."""

    event: BackwardBegins
    nodes: list[Node]
    numbers: list[int] = field(default_factory=list)  # the sequence numbers of all but leaves and their casts
    leaves: list[Tensor] = field(default_factory=list)  # in the order of their first use
    casts: list[tuple[Tensor, int]] = field(default_factory=list)  # a leaf, and its cast's sequence number
    call: Backward | None = None  # None for `autograd.grad`, which writes to no `.grad`
    params: list[ParamState] = field(default_factory=list)  # those whose `.grad` it writes


def read_graph(event: BackwardBegins, most_nodes: float) -> LiveBackward:
    """Read the graph of a backward call. It walks only once, because its time is added to every call."""
    roots = (grad_fn(root) if isinstance(root, Tensor) else root.node for root in event.roots)
    run = LiveBackward(event, list(dict.fromkeys(root for root in roots if root is not None)))
    seen = set(run.nodes)
    first_use: dict[Node, int] = {}
    for node in run.nodes:  # which grows
        if len(seen) > most_nodes:
            raise CannotRecord(f"a graph had more than {most_nodes:,} nodes")
        op, number = OPS[type(node)], sequence_number(node)
        if op == LEAF:  # as a root
            run.leaves.append(node.variable)
        elif op == CAST and is_weight_view(node):
            run.casts += [(leaf.variable, number) for leaf in parents_of(node)]
        else:
            run.numbers.append(number)
        for parent, _ in node.next_functions:
            if parent is None:
                continue
            if OPS[type(parent)] == LEAF:
                first_use[parent] = min(first_use.get(parent, number), number)
            elif parent not in seen:
                seen.add(parent)
                run.nodes.append(parent)
    run.leaves += [node.variable for node in sorted(first_use, key=first_use.__getitem__)]
    return run


class Probe(Generic[L]):
    """Override the methods that you need. What one of them raises stops the recording, and never reaches the loop."""

    def __init__(self, log: L, tracker: GradTracker) -> None:
        self.log, self.tracker = log, tracker

    def handlers(self) -> Handlers:
        """Return what to call for torch's own events, before the recorder handles them."""
        return {}

    def backward_begins(self, run: LiveBackward, call: Backward) -> None:
        """A call that writes to `.grad` is about to be logged and run."""

    def backward_ends(self, run: LiveBackward, site: Site, event: BackwardEnds) -> None:
        """A backward call or `autograd.grad` has ended."""

    def step_begins(self, step: Step, params: Sequence[ParamState]) -> None:
        """An optimizer's step has been logged. Unless it has a closure, it has yet to move the weights."""

    def step_ends(self, step: Step, params: Sequence[ParamState]) -> None:
        """A step has moved the weights. For an update that is written by hand, `params` is empty."""

    def finish(self, site: Site, namespace: dict[str, Any] | None) -> None:
        """The loop is over, and was last seen at `site`. `namespace` has its variables, if their frame is gone."""

    def close(self) -> None:
        """The recording is over. This is called even if it was stopped."""
