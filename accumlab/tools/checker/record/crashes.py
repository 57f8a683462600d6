"""Work out what PyTorch's errors leave out, while the graph that raised them is still there."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.optim import Optimizer

from accumlab._nodes import is_leaf, op_of, parents_of, walk
from accumlab._patching import replaced, wrapped
from accumlab._text import plural
from accumlab._torch_private import (
    Node,
    forward_traceback,
    grad_fn,
    next_sequence_number,
    output_shape,
    saved_slots,
    sequence_number,
)
from accumlab._training import parameters_of
from accumlab.graph import Snapshot, snapshot
from accumlab.graph.reading import mark_of
from accumlab.tools.checker.log import Crash, Log
from accumlab.tools.report import LESSON_05
from accumlab.trace import events
from accumlab.trace.grads import GradTracker
from accumlab.trace.params import LastStep
from accumlab.trace.places import Place, Site, current_site
from accumlab.trace.probes import LiveBackward, Probe
from accumlab.trace.variables import reachable

NOTED_STEPS, NOTED_NODES = 4, 20_000  # noting a line slows every operation, so it ends after either of these

MOST_SCALINGS = 2  # nodes between a loss and its backward call: a division, and a GradScaler's scale

MOST_FREEINGS, MOST_CHANGES = 32, 1024  # backward calls and in-place changes remembered, to bound the memory
MOST_CRASHES = 100  # a loop that catches its errors may raise one at every step
COMPARED = 200  # characters of an error message, which are enough to tell which saved tensor it is about
_OPERATORS = {"__iadd__": "+=", "__isub__": "-=", "__imul__": "*=", "__itruediv__": "/=", "__setitem__": "[...] ="}
_SCALER_ERRORS = {
    "unscale_() has already been called": "unscale_ ran twice with no update() between",
    "unscale_() is being called after step": "unscale_ ran after the step, before update()",
    "No inf checks were recorded prior to update": "update() ran before any scaler.step()",
    "step() has already been called": "scaler.step() ran twice with no update() between",
    "_scale is None": "the scaler was used on gradients whose loss never went through scaler.scale()",
}


class _Origin(str):
    """A line of a traceback, as anomaly mode expects one."""

    site: Site


def origin_of(node: Node) -> Site | None:
    """Return the user's lines that made the node, if they were noted."""
    return next((line.site for line in forward_traceback(node) if isinstance(line, _Origin)), None)


@contextmanager
def noting_origins() -> Iterator[None]:
    """Note which line makes each autograd node, during the first steps of a run. Graph errors nearly all come then.

    Anomaly mode is torch's only hook for a new node. Here it checks no numbers, is off during backward, and notes only
    the user's lines. It is given back as soon as the program asks about it.
    """
    switch, checks_nan = torch.set_anomaly_enabled, torch.is_anomaly_check_nan_enabled()
    stack, nodes, steps = ExitStack(), count(1), count(1)

    def turn(on: bool) -> None:
        switch(on, checks_nan and not on)

    def note() -> list[str]:
        site = current_site()
        origin = _Origin(f'  File "{site[0].file}", line {site[0].line}\n')
        origin.site = site
        if next(nodes) > NOTED_NODES:
            stack.close()
        return [origin]

    def give_back(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        stack.close()
        return original(*args, **kwargs)

    handlers: events.Handlers = {
        events.BackwardBegins: lambda _: turn(False),
        events.BackwardEnds: lambda event: turn(event.outermost),
        events.StepEnds: lambda _: stack.close() if next(steps) > NOTED_STEPS else None,
    }
    with stack:
        if not torch.is_anomaly_enabled():
            stack.enter_context(events.subscribed(handlers))
            stack.enter_context(replaced(torch.fx.traceback, "format_stack", note))
            for name in ("is_anomaly_enabled", "set_anomaly_enabled", "compile"):
                stack.enter_context(wrapped(torch, name, give_back))
            stack.callback(turn, False)
            turn(True)
        yield


class EarlierCall(NamedTuple):
    """A backward call that has ended."""

    place: Place
    steps: int  # taken before it
    sequence_number: int  # autograd's next one, at that time
    numbers: list[int]  # of its nodes


@dataclass
class SharedTensor:
    """The tensor at which a failed backward call passes from its own nodes into older ones."""

    node: Node
    output: int
    new: list[Node]  # the failed call's own nodes
    site: Site  # of the failed call
    tracker: GradTracker

    @cached_property
    def _holder(self) -> tuple[str, Node | None]:
        """The variable that holds this tensor, and its node.

        If the variable was assigned again, it holds a later tensor that the same operation computed from this one.
        """
        successors = []
        for path, tensor in reachable():
            node = grad_fn(tensor)
            if node is self.node:
                return path, node
            if type(node) is type(self.node) and tuple(tensor.shape) == output_shape(self.node, tensor.output_nr):
                successors.append((path, node))
        return next(((path, node) for path, node in successors if self.node in walk([node])), ("", None))

    @property
    def variable(self) -> str:
        """The variable that holds it, or the list or tuple that it is in. It may be empty."""
        return self._holder[0].partition("[*]")[0]

    @property
    def name(self) -> str:
        return f"`{self.variable}`" if self.variable else "that tensor"

    def describe(self) -> str:
        shape = list(output_shape(self.node, self.output))
        what = f"a tensor of shape {shape}" if shape else "a scalar"
        what = f"{self.name}, {what}" if self.variable else what
        if not (origin := origin_of(self.node)):
            return f"{what} that {op_of(self.node)} made"
        own = [place for place in origin if place not in self.site] or [origin[0]]
        return f"{what} that {op_of(self.node)} made at {own[0]}" + f" (called from {own[-1]})" * (own[-1] != own[0])

    def fix(self, earlier: EarlierCall | None, has_stepped: bool) -> str:
        """Return the fix. `earlier` is the backward call that went through this tensor before, if one did.

        `detach()` ends the error every time, and often ends some training with it. So it is advised only where the
        record shows that no wanted gradient goes through this tensor.
        """
        name, behind = self.name, _leaves(walk([self.node]))
        if self._is_untrained(behind):
            return f"no optimizer trains what made {name}, so it is a constant: detach it where it is made"
        if earlier and self._was_the_loss(earlier):
            return f"{name} is an earlier loss: back-propagate each loss by itself, and not a running total"
        if earlier and has_stepped and earlier.place != self.site[0] and not self._was_stepped(behind, earlier):
            return (
                f"detach {name} in the loss at {earlier.place}, whose step didn't train what made it. Don't detach "
                "it here: this loss needs that gradient"
            )
        return self._detach_or_compute_again(behind, has_stepped)

    def _detach_or_compute_again(self, behind: list[Tensor], has_stepped: bool) -> str:
        name = self.name
        summing = "" if has_stepped else ", or add up the losses that share it and call backward once"
        is_one_of_several = "[*]" in self._holder[0]
        if self._is_carried_over():
            what = "every tensor in it" if is_one_of_several else "it"
            if has_stepped:
                return f"{name} is carried over from the step before: detach {what} before the next step uses it"
            return f"{name} is carried over from the pass before: detach {what} there to cut the gradient off{summing}"
        again = f"compute {name} again for each backward call{summing}"
        if is_one_of_several and has_stepped:
            again += " (if you append to it, empty it after each step)"
        if self._is_a_term() or set(map(id, behind)).isdisjoint(map(id, _leaves(self._inputs()))):
            return f"{again}. Don't detach it: it would then stop training what made it"
        fixed = "If it is meant as a fixed value, detach it where it is made"
        return f"if {name} should follow the weights, {again}. {fixed}"

    def _is_untrained(self, behind: list[Tensor]) -> bool:
        held = {id(weight) for _, optimizer in reachable(kind=Optimizer) for weight in parameters_of(optimizer)}
        held |= {id(param.tensor()) for param in self.tracker.params if param.optimizers}
        return bool(held) and all(isinstance(leaf, nn.Parameter) and id(leaf) not in held for leaf in behind)

    def _was_stepped(self, behind: list[Tensor], earlier: EarlierCall) -> bool:
        params = filter(None, map(self.tracker.known, behind))
        return any(param.last_step and param.last_step.sequence_number >= earlier.sequence_number for param in params)

    def _was_the_loss(self, earlier: EarlierCall) -> bool:
        """Return whether the earlier call began at this tensor, or only scaled it first."""
        rest = set(earlier.numbers).difference(map(sequence_number, walk([self.node])))
        return output_shape(self.node) == () and len(rest) <= MOST_SCALINGS

    def _is_carried_over(self) -> bool:
        """Return whether the code that made it has run again, and made its successor."""
        twins = [node for node in self.new if type(node) is type(self.node)]
        if origin := origin_of(self.node):
            successor = self._holder[1]  # the loss need not use it, as with an LSTM's cell state
            twins += [successor] if successor not in (None, self.node) else []
            return any(origin_of(twin) == origin for twin in twins)
        held = {grad_fn(tensor) for path, tensor in reachable() if path.partition("[*]")[0] == self.variable}
        return self.node not in held and not held.isdisjoint(twins)

    def _is_a_term(self) -> bool:
        """Return whether it is only added to the loss, as a penalty is. Detached, it would have no effect."""
        users = [node for node in self.new if self.node in parents_of(node)]
        is_only_added = all(op_of(user) in ("Add", "Sub") or len(parents_of(user)) == 1 for user in users)
        return output_shape(self.node) == () and is_only_added

    def _inputs(self) -> list[Node]:
        """Return what the new nodes use, seen through the transpose or the cast that a layer puts on its weight."""
        parents = [parent for node in self.new for parent in parents_of(node)]
        return parents + [above for node in parents if op_of(node) in ("T", "ToCopy") for above in parents_of(node)]


def _leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if is_leaf(node)]


class ErrorExplainer(Probe[Log]):
    """Remembers recent backward calls and in-place changes, so that it can name the cause of an error."""

    def __init__(self, log: Log, tracker: GradTracker) -> None:
        super().__init__(log, tracker)
        self._freeings: deque[EarlierCall] = deque(maxlen=MOST_FREEINGS)
        self._latest: EarlierCall | None = None
        # By address: when, how and where it was last changed.
        self._changes: OrderedDict[int, tuple[int, str, str, int]] = OrderedDict()

    def handlers(self) -> events.Handlers:
        return {events.ChangedInPlace: self._changed_in_place, events.ScalerFailed: self._scaler_failed}

    def backward_ends(self, run: LiveBackward, site: Site, event: events.BackwardEnds) -> None:
        if (error := event.error) is None:
            self._latest = EarlierCall(site[0], self.log.steps, next_sequence_number(), run.numbers)
            if not event.retained:
                self._freeings.append(self._latest)
        elif "backward through the graph a second time" in str(error):
            self._add(error, self._freed(run, site))
        elif "modified by an inplace operation" in str(error):
            self._add(error, self._changed(run, site, str(error)))

    def _changed_in_place(self, event: events.ChangedInPlace) -> None:
        if address := _address(event.tensor):
            self._changes.pop(address, None)
            self._changes[address] = (next_sequence_number(), event.method, event.file, event.line)
            if len(self._changes) > MOST_CHANGES:
                self._changes.popitem(last=False)

    def _scaler_failed(self, event: events.ScalerFailed) -> None:
        waiting = max((len(param.unstepped) for param in self.tracker.recent), default=0)
        for text, what in _SCALER_ERRORS.items():
            if text in str(event.error):
                explanation = f"{what}, with {plural(waiting, 'backward call')} waiting for a step"
                fix = "scale every loss; then, once a window: unscale_, clip, scaler.step, scaler.update"
                self._add(event.error, Crash(self.log.tick(), current_site(), "scaler-misuse", explanation, fix))
                return

    def _add(self, error: BaseException, crash: Crash) -> None:
        if len(self.log.crashes) < MOST_CRASHES:
            self.log.crashes.append(crash)
        error.add_note(f"accumlab: {crash.kind}: {crash.explanation}\n    fix: {crash.fix}")

    def _freed(self, run: LiveBackward, site: Site) -> Crash:
        """Explain a backward call that reached a freed graph."""
        explanation = "this backward reached a graph that was freed long ago, before the watch, or in a checkpoint"
        crash = Crash(self.log.tick(), site, "graph-freed", explanation, "give each backward its own forward pass")
        # This backward has freed some nodes itself, before it failed.
        by_number = {number: freeing for freeing in self._freeings for number in freeing.numbers}
        walked = {node for node in run.nodes if sequence_number(node) in by_number}
        freed = {node for node in walked if any(saved.state == "freed" for saved in saved_slots(node))}
        freeing = by_number[max(map(sequence_number, freed))] if freed else None
        if freeing is None:
            return crash
        # The shared tensor is on the first edge from a newer node to one that existed at the freeing call.
        # If there is no such edge, it is on one to a node that the freeing call ran.
        older = {node for node in run.nodes if sequence_number(node) < freeing.sequence_number}
        found = (self._shared(run, old, freed, site) for old in (older, walked))
        shared = next(filter(None, found), None) or SharedTensor(run.nodes[0], 0, [], site, self.tracker)
        has_stepped = freeing.steps < self.log.steps
        earlier = "an earlier run of this line" if freeing.place == site[0] else f"the backward at {freeing.place}"
        crash.explanation = (
            f"the backward at {site[0]} reached a graph that {earlier} had freed, through {shared.describe()}"
        )
        if has_stepped:
            crash.explanation += "; an optimizer stepped in between"
            crash.lesson = LESSON_05
        crash.fix = shared.fix(freeing, has_stepped)
        crash.graph = self._picture(run, shared, f"shared with {earlier}, which freed it")
        return crash

    def _shared(self, run: LiveBackward, old: set[Node], spoilt: set[Node], site: Site) -> SharedTensor | None:
        """Return the first edge from a new node to an old one that leads to a freed or changed tensor."""
        new = [node for node in run.nodes if node not in old]
        edges = (edge for node in new for edge in node.next_functions if edge[0] in old)
        edge = next((edge for edge in edges if not spoilt.isdisjoint(walk([edge[0]]))), None)
        return SharedTensor(edge[0], edge[1], new, site, self.tracker) if edge else None

    def _picture(self, run: LiveBackward, shared: SharedTensor, label: str) -> Snapshot | None:
        """Return a snapshot of the graph with the shared part marked. Only a run's first error gets one."""
        if self.log.crashes or not all(isinstance(root, Tensor) for root in run.event.roots):
            return None
        graph, ids = snapshot(*run.event.roots), {mark_of(node).id for node in walk([shared.node])}
        places = frozenset(place for place, node in enumerate(graph.nodes) if node.id in ids)
        # What the failed call has freed of its own is beside the point.
        nodes = tuple(node if node.id in ids else replace(node, saved=()) for node in graph.nodes)
        name = shared.variable and f"{shared.variable}: "
        return replace(graph, nodes=nodes, shared=places, shared_label=name + label)

    def _changed(self, run: LiveBackward, site: Site, message: str) -> Crash:
        """Explain a backward call that needed a tensor which had been changed in place."""
        fix = "use the out-of-place form (`x = x + y`, `inplace=False`), or clone the tensor first"
        crash = Crash(self.log.tick(), site, "inplace-modified", "a tensor that backward needs was changed", fix)
        changed = [(node, saved) for node in run.nodes for saved in saved_slots(node) if saved.state == "changed"]
        # Backward works from the newest node, and stops at the first of these that it needs.
        changed.sort(key=lambda pair: (pair[1].complaint[:COMPARED] == message[:COMPARED], sequence_number(pair[0])))
        if not changed or (tensor := changed[-1][1].tensor) is None:
            return crash
        node, saved = changed[-1]
        address, made = _address(tensor), sequence_number(node)
        at = f" at {origin[0]}" if (origin := origin_of(node)) else ""
        subject = f"{_describe(tensor, address)}, which {op_of(node)} saved for backward{at},"
        weight = next((param for param in self.tracker.params if _address(param.tensor()) == address), None)
        step = weight.last_step if weight and weight.last_step and weight.last_step.sequence_number > made else None
        changed_at, method, file, line = self._changes.get(address, (-1, "", *site[0]))
        op, place = _OPERATORS.get(method, method), Place(file, line)
        if changed_at > made:
            crash.explanation = f"{subject} was changed by `{op}` at {place} before the backward at {site[0]}"
            crash.site = (place,)
        elif step:
            where = f"{step.who} at {step.site[0]}"
            crash.explanation = f"{subject} was changed by {where}, between the forward pass and this backward"
        else:
            users = [op_of(other) for other in run.nodes if node in parents_of(other)]
            guess = f", probably an in-place {users[0]}" if saved.name == "result" and len(users) == 1 else ""
            crash.explanation = f"{subject} was then changed by a library call{guess}: look for `inplace=True`"
        if weight and step:
            self._explain_step_in_between(crash, step, run, node)
        return crash

    def _explain_step_in_between(self, crash: Crash, step: LastStep, run: LiveBackward, changed: Node) -> None:
        old = {node for node in run.nodes if sequence_number(node) < step.sequence_number}
        shared = self._shared(run, old, {changed}, crash.site)
        earlier = self._latest if self._latest and sequence_number(changed) in self._latest.numbers else None
        if shared is None or (earlier and earlier.place != crash.place):  # another loss's step came in between
            place = step.site[0]
            crash.fix = f"run this loss's forward pass after the step at {place}, so that it uses the new weights"
            return
        crash.explanation += f". This backward reaches it through {shared.describe()}"
        crash.fix = shared.fix(earlier, has_stepped=True) + ". Then drop retain_graph=True" * bool(earlier)
        crash.graph = self._picture(run, shared, "made before the step")


def _address(tensor: Tensor | None) -> int:
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return 0
    try:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize  # its storage's, without making one
    except RuntimeError:  # sparse, or wrapped by torch.func
        return 0


def _describe(saved: Tensor, address: int) -> str:
    for name, tensor in reachable():
        if _address(tensor) == address and "[*]" not in name:
            return f"`{name}` {list(tensor.shape)}"
    return f"a tensor of shape {list(saved.shape)}"
