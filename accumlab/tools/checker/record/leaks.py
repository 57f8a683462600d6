"""Now and then, count how many steps' graphs each variable keeps alive, and find the line that fills it."""

import ast
import linecache
import math
import re
import sys
import warnings
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, UntypedStorage

from accumlab._nodes import DEEPEST, is_leaf, parents_of, walk
from accumlab._torch_private import (
    Node,
    dense_parts,
    grad_fn,
    is_plain,
    next_sequence_number,
    saved_slots,
    sequence_number,
)
from accumlab.tools.checker.log import Holder, Holding, Log
from accumlab.trace.events import BackwardEnds
from accumlab.trace.grads import GradTracker
from accumlab.trace.log import Backward, Step
from accumlab.trace.params import ParamState
from accumlab.trace.places import Place, Site, frames, is_users
from accumlab.trace.probes import LiveBackward, Probe
from accumlab.trace.variables import reachable

SPACING = 1.3  # each scan is this much later than the last, so a long run pays for only a few dozen
GRAPHS_TO_FOLLOW = 3  # a variable is followed once it holds this many steps' graphs. A right loop's often hold two
GRAPHS_TO_STOP = 300  # graphs in one variable, after which counting is a waste of the user's time

DIVIDED, REBUILT, ADDED_TO = 1, 2, 3  # what a line does to a variable. The higher, the more surely it fills it
ADDERS = ("append", "extend", "add", "appendleft", "insert", "update", "update_parameters", "step")


class LeakScan(Probe[Log]):
    def __init__(self, log: Log, tracker: GradTracker) -> None:
        super().__init__(log, tracker)
        self._boundaries = array("q")  # the sequence number at which each step ended
        self._start = next_sequence_number()
        self._due: float = 2
        self._counts_backward_calls = False  # which stand in for steps in a loop that has none

    def backward_begins(self, run: LiveBackward, call: Backward) -> None:
        reach = len(self._boundaries) - bisect_right(self._boundaries, call.nodes[0])
        self.log.longest_reach = max(self.log.longest_reach, reach)

    def backward_ends(self, run: LiveBackward, site: Site, event: BackwardEnds) -> None:
        if run.call and not self.log.optimizers and not self.log.steps:
            self._mark_boundary(site)

    def step_ends(self, step: Step, params: Sequence[ParamState]) -> None:
        self._mark_boundary(step.site)

    def _mark_boundary(self, site: Site) -> None:
        """Note that a step has ended, and scan the variables if that is due."""
        if self._counts_backward_calls and self.log.steps:  # those calls were only the first window
            self.log.holders, self.log.leak_scans, self.log.longest_reach = {}, [], 0
            self._boundaries, self._due = array("q"), 2
        self._counts_backward_calls = not self.log.steps
        boundary = next_sequence_number()
        if self._boundaries and boundary <= self._boundaries[-1]:  # another optimizer, for the same forward pass
            return
        self._boundaries.append(boundary)
        if len(self._boundaries) >= self._due:
            self._due = math.ceil(self._due * SPACING)
            self._scan(site)

    def finish(self, site: Site, namespace: dict[str, Any] | None) -> None:
        self._scan(site, namespace)

    def _scan(self, site: Site, namespace: dict[str, Any] | None = None) -> None:
        step = len(self._boundaries)
        if step < 2 or self._due == math.inf or self.log.leak_scans[-1:] == [step]:
            return
        self.log.leak_scans.append(step)
        roots = defaultdict(list)
        for name, tensor in reachable(namespace):
            if (node := grad_fn(tensor)) is not None:
                roots[re.split(r"\[(?:\*|-1)]", name)[0]].append(node)
        for name, nodes in roots.items():
            held = [node for node in islice(walk(nodes), DEEPEST) if not is_leaf(node)]
            ages = {bisect_right(self._boundaries, sequence_number(node)) for node in held}
            if len(ages) >= GRAPHS_TO_FOLLOW and name not in self.log.holders:
                self.log.holders[name] = Holder(name, *where_filled(name, site))
            if holder := self.log.holders.get(name):
                only_numbers = _only_numbers_added(held, self._start)
                holder.scans.append(Holding(step, len(ages), min(ages), len(held), _saved_bytes(held), only_numbers))
            if len(ages) >= GRAPHS_TO_STOP:
                self._due = math.inf


def _saved_bytes(nodes: list[Node]) -> int:
    """Return the size of what these nodes saved for backward, without the weights."""
    weights = (parent.variable for node in nodes for parent in parents_of(node) if is_leaf(parent))
    saved = (slot.tensor for node in nodes for slot in saved_slots(node) if slot.tensor is not None)
    return sum(storage.nbytes() for storage in _storages(saved) - _storages(weights))


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {part.untyped_storage() for tensor in tensors if is_plain(tensor) for part in dense_parts(tensor)}


def _only_numbers_added(nodes: list[Node], start: int) -> bool:
    """Return whether an old tensor has only had numbers added to it, as `total += loss.item()` does in a rerun cell."""
    new = [node for node in nodes if sequence_number(node) >= start]
    is_chain = all(len(parents_of(node)) == 1 for node in new)
    return is_chain and len(new) < len(nodes)


def where_filled(name: str, site: Site) -> tuple[Place, int]:
    """Return the line that most likely fills a variable, and how certain that is, from 0 to 3.

    The source only places a finding. Whether anything is wrong is settled without it.
    """
    words = re.findall(r"[^\W\d]\w*", re.sub(r"\[.*?]", "", name))
    keys = re.findall(r"\['(.*?)']", name)
    files = dict.fromkeys(place.file for place in site)
    for frame in frames():  # and the user's modules that those files use
        if is_users(frame.f_code.co_filename):
            files.update(dict.fromkeys(_files_behind(frame.f_globals)))
    best = (0, 0), site[0]
    for file in files:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            continue
        for node, certainty in _stores(tree, words[-1]) if words else ():
            score = certainty, sum(key in ast.unparse(node) for key in [*keys, *words])
            best = max(best, (score, Place(file, node.lineno)), key=lambda pair: pair[0])
    return best[1], best[0][0]


def _files_behind(space: dict[str, Any]) -> Iterator[str]:
    """Yield the user's files that define the modules, classes and functions in a namespace."""
    for value in list(space.values()):
        module = value if type(value) is type(sys) else None
        if issubclass(type(value), type) or type(value) is type(_files_behind):
            module = sys.modules.get(value.__module__)
        file = vars(module).get("__file__") if module else None
        if file and is_users(file):
            yield file


def _stores(tree: ast.AST, word: str) -> Iterator[tuple[ast.stmt | ast.expr, int]]:
    """Yield the statements that put something into `word`: each with how surely it fills it."""

    def mentions(node: ast.AST) -> bool:
        return any(word in (getattr(part, "id", None), getattr(part, "attr", None)) for part in ast.walk(node))

    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ADDERS and mentions(node.func.value):
                yield node, ADDED_TO
        elif isinstance(node, ast.AugAssign) and mentions(node.target):
            yield node, DIVIDED if isinstance(node.op, ast.Div) else ADDED_TO
        elif isinstance(node, ast.Assign) and any(map(mentions, node.targets)):
            from_itself = mentions(node.value) or isinstance(node.targets[0], ast.Subscript)
            if from_itself:
                yield node, REBUILT
