"""Name each leaf, and split its `.grad` into the shares that the backward calls added."""

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from accumlab._text import numbered
from accumlab.player.frames import Effects, Grad, Share
from accumlab.trace.grads import GradTracker
from accumlab.trace.log import Backward, Clear, Event, Inherited, Step
from accumlab.trace.params import ParamState


@dataclass
class _Leaf:
    param: ParamState
    name: str
    is_named: bool = False  # whether `name` is that of a variable that holds it now
    label: str = ""  # its name in the graph, which never changes


class Leaves:
    """The leaves that the code has used, with their names and gradients. A leaf's key is its number in the log."""

    def __init__(self, tracker: GradTracker) -> None:
        self.used: set[int] = set()  # the leaves that were in a graph, or whose `.grad` changed
        self.last_stepped: list[Share] = []  # one share for each backward call that the latest step used
        self._tracker = tracker
        self._leaves = WeakIdKeyDictionary()
        self._named: weakref.WeakValueDictionary[str, _Leaf] = weakref.WeakValueDictionary()
        self._earlier: Counter[str] = Counter()
        self._labels: Counter[str] = Counter()
        self._stacks: dict[int, tuple[Share, ...]] = defaultdict(tuple)
        self._arrivals: dict[tuple[Backward, int], Share] = {}  # what each call added to each leaf
        self._edited: set[int] = set()
        self._clock = 0  # the log has been read up to this time

    def meet(self, name: str, tensor: Tensor, is_a_variable: bool = True) -> None:
        """Name a leaf. It keeps its first variable's name, until that variable is given another leaf."""
        if tensor not in self._leaves:
            self._leaves[tensor] = _Leaf(self._tracker.of(tensor), name)
        leaf = self._leaves[tensor]
        if not is_a_variable:
            return
        if (other := self._named.get(name, leaf)) is not leaf and other.name == name:
            other.name, other.is_named = numbered(f"earlier {name}", self._earlier), False
        if not leaf.is_named:
            leaf.name, leaf.is_named, self._named[name] = name, True, leaf

    def name_of(self, tensor: Tensor) -> str:
        """Return the name that a leaf of a graph has now."""
        self.meet("leaf", tensor, is_a_variable=False)
        self.used.add(self._leaves[tensor].param.number)
        return self._leaves[tensor].name

    def label_of(self, tensor: Tensor) -> str:
        name, leaf = self.name_of(tensor), self._leaves[tensor]
        leaf.label = leaf.label or (numbered(name, self._labels) if leaf.is_named else name)
        return leaf.label

    def frozen(self) -> list[tuple[str, Tensor]]:
        """Return the parameters that are not trained. A graph may save them, but they don't count as activations."""
        return [(leaf.name, tensor) for tensor, leaf in self._leaves.items() if not tensor.requires_grad]

    def grads(self) -> tuple[Grad, ...]:
        return tuple(
            Grad(key, leaf.name, self._stacks[key], leaf.param.total, key in self._edited)
            for key, leaf in self._by_key().items()
        )

    def add(self, tensor: Tensor, call: Backward, share: Share) -> None:
        """Note what a call added to a leaf's `.grad`. The log has only the total."""
        self._arrivals[call, self._leaves[tensor].param.number] = share

    def read_log(self, effects: Effects) -> None:
        """Apply the new events to the stacks, and name in `effects` the leaves that they cleared or changed."""
        leaves, log = self._by_key(), self._tracker.log
        for event in log.since(self._clock):
            if isinstance(event, Step):
                shares = {share.backward: share for key in event.totals for share in self._stacks[key]}
                self.last_stepped = [shares[number] for number in sorted(shares)]
            for key in event.totals:
                self._apply(event, key, [leaves[key].name] if key in leaves else [], effects)
        self._clock = log.clock

    def _by_key(self) -> dict[int, _Leaf]:
        return {leaf.param.number: leaf for leaf in self._leaves.values()}

    def _apply(self, event: Event, key: int, names: list[str], effects: Effects) -> None:
        stack, total = self._stacks[key], event.totals[key]
        if isinstance(event, Backward):
            self._stacks[key] += (self._arrivals[event, key],) if (event, key) in self._arrivals else ()
        elif isinstance(event, Step):
            self._stacks[key] = tuple(replace(share, is_stepped=True) for share in stack)
        elif total is None or isinstance(event, Clear):
            self._stacks[key] = ()
            self._edited.discard(key)
            self.used.add(key)
            effects.cleared += names if stack else []
        elif isinstance(event, Inherited):
            self._stacks[key] = (Share(0, total), *stack)
        else:
            self._stacks[key] = stack or (Share(0, total),)
            self._edited.update([key] if stack else [])
            self.used.add(key)
            effects.edited += names
