"""What a training loop did: its backward calls, the changes to `.grad`, and the steps. It holds no tensors.

A leaf (a parameter, or any other tensor that has a `.grad`) is known by its number.
"""

from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from accumlab.losses.terms import Term
from accumlab.trace.places import Framework, Place, Site

HEAD, TAIL = 8000, 1000  # events kept from a long run's start and end, so that the log's memory is bounded
TERMS_PER_EVENT = 8  # this many terms of a loss take about as much memory as an event
LONGEST_WINDOW = 1024  # calls kept for one `.grad`, which bounds the memory of a loop that never steps or clears

E = TypeVar("E", bound="Event")
T = TypeVar("T")
K = TypeVar("K")


@dataclass(frozen=True)
class Amount:
    """A gradient's norm, and its `values` if there are only a few."""

    norm: float
    values: tuple[float, ...] | None = None
    is_known: bool = True  # a gradient's norm can really be NaN


UNKNOWN_AMOUNT = Amount(float("nan"), is_known=False)


class Excuse(Enum):
    """Why it is not a mistake that no step used a backward call's gradient."""

    FAILED = auto()  # it raised
    ZERO = auto()  # it left no gradient
    OVERFLOWED = auto()  # the gradient wasn't finite, so skipping it was right
    MOVED_WEIGHTS = auto()  # the weights moved outside any step while it was in `.grad`, as in SAM
    IN_CLOSURE = auto()  # an optimizer cleared it in its own step, as L-BFGS does


@dataclass(slots=True, eq=False)
class Event:
    clock: int  # a later event has a higher number
    site: Site
    # Only in a detailed log: the leaves that it concerns, each with what its `.grad` then held.
    totals: dict[int, Amount | None] = field(default_factory=dict, kw_only=True)

    @property
    def place(self) -> Place:
        return self.site[0]


@dataclass(slots=True, eq=False)
class Backward(Event):
    """A backward call that wrote to `.grad`."""

    number: int
    leaves: tuple[int, ...]  # the trained tensors that it reached, in forward order
    nodes: tuple[int, int]  # the lowest and highest sequence number in its graph
    reaches_input: bool = False  # a leaf that is neither a Parameter nor in an optimizer
    has_own_backward: bool = False  # the user's code ran autograd again from inside it
    retained: bool = False  # it freed none of its graph

    # What became of it.
    stepped_by: dict[int | None, int] = field(default_factory=dict)  # optimizer: the clock of its step
    excuse: Excuse | None = None
    read: bool = False  # code outside torch looked at `.grad` while this was in it
    cleared_at: Place | None = None  # where it was first cleared before a step used it

    # What the checker's probe adds.
    terms: tuple[Term, ...] = ()  # empty if it began from a gradient, or the loss couldn't be read or was routine
    scale: float | None = None  # a GradScaler's
    batchnorm: dict[int, tuple[int, int]] = field(default_factory=dict)  # in train mode, by layer: (calls, samples)
    nodes_created: int = 0  # by forward passes since the last backward, in this graph or not
    follows_a_new_epoch: bool = False  # a DataLoader began since the last backward
    ddp_synchronizes: bool | None = None  # what DDP was set to in this call's forward pass, if that went through DDP
    framework: Framework | None = None
    returned_at: Place | None = None  # where the user's function returned the loss, if a framework called backward
    is_exact: bool = False  # a pass of exact BatchNorm or the gradient cache
    is_compiled: bool = False  # some of its graph is
    stale_casts: int = 0  # casts of a weight that were made before that weight's latest step
    half_precision_sum: tuple[str, int] | None = None  # the type of a 16-bit `.grad`, and the calls now added up in it
    nonfinite_streak: int = 0  # calls in a row, up to this one, that added to a NaN or an infinity
    after_skip: bool = False  # and a GradScaler had already refused that gradient

    @property
    def loss_place(self) -> Place:
        """Under the Trainer or Lightning, the user's loss function says more than the line that started training."""
        return self.returned_at or self.place

    @property
    def forward_passes(self) -> int:
        """The graphs of this size that were built since the last call. This one may have one more node, a division."""
        size = self.nodes[1] - self.nodes[0] + 1
        passes = self.nodes_created // size
        return max(passes, (self.nodes_created - 1) // (size - 1)) if size > 2 else passes

    @property
    def unused(self) -> bool:
        """Whether no step used this call's gradient, and nothing excuses that."""
        return not self.stepped_by and not self.excuse


class GradChange(Event):
    """Something other than backward acted on gradient."""


class Inherited(GradChange):
    """`.grad` held gradient already when the recorder met its leaf."""


class Clear(GradChange):
    """`.grad` became None or zero."""


@dataclass(slots=True, eq=False)
class Clip(GradChange):
    limit: float
    norm: float | None = None  # the gradient's, before
    tensors: int = 0  # how many it was given
    idle: bool = False  # no gradient was waiting for a step
    optimizers: frozenset[int] = frozenset()  # whose parameters it was aimed at


class Unscale(GradChange):
    """A GradScaler unscaled the gradient."""


class ScalerUpdate(GradChange):
    """A GradScaler was updated while scaled gradient was waiting for a step."""


@dataclass(slots=True, eq=False)
class Rescale(GradChange):
    """Every waiting `.grad` was multiplied by one number, by hand."""

    factor: float


class Edit(GradChange):
    """`.grad` was written by hand in some other way."""


class Fingerprint(NamedTuple):
    """Sums of norms at a step. Ranks that do the same get the same numbers."""

    gradient: float
    weights_before: float
    weights_after: float = 0.0


@dataclass(slots=True, eq=False)
class Step(Event):
    """An optimizer's step, or (`optimizer` is None) an update written by hand."""

    number: int
    optimizer: int | None
    leaves: frozenset[int]
    groups: tuple[tuple[Backward, ...], ...]  # the unstepped calls in each parameter's `.grad`, without repeats
    stale: tuple[Backward, ...] = ()  # the first and the last call that are in `.grad` and were stepped before
    stale_leaves: int = 0  # how many parameters held such calls
    changes: tuple[GradChange, ...] = ()  # what else was done to this gradient before the step
    is_first: bool = False  # its optimizer had not stepped before
    cleared: tuple[Backward, ...] = ()  # calls from this step's lines that were cleared from some of its parameters
    through_scaler: bool = False
    is_finite: bool = True
    fingerprint: Fingerprint | None = None  # only among ranks
    calls: list[Backward] = field(init=False)  # all the calls of `groups`, in order

    def __post_init__(self) -> None:
        self.calls = sorted({call for group in self.groups for call in group}, key=lambda call: call.clock)

    @property
    def complete(self) -> bool:
        """False if the window was too long to keep."""
        return all(len(group) < LONGEST_WINDOW for group in self.groups)

    @property
    def partly_cleared(self) -> list[Backward]:
        """The calls in `cleared` that stayed in other parameters, and were stepped there with one of this step's."""
        steps = {step for call in self.calls for step in call.stepped_by.items()} if self.cleared else set()
        return [call for call in self.cleared if not steps.isdisjoint(call.stepped_by.items())]

    def is_rescaled_unevenly(self, last_call: Backward) -> bool:
        """Return whether `.grad` was rescaled more than once, or before a window's last call."""
        rescales = self.changes_of(Rescale)
        return len(rescales) > 1 or any(rescale.clock < last_call.clock for rescale in rescales)

    def changes_of(self, *kinds: type[E]) -> list[E]:
        """Return the changes of these kinds that were made to this step's gradient."""
        return [change for change in self.changes if isinstance(change, kinds)]


@dataclass(slots=True)
class OptimizerTally:
    name: str
    leaves: frozenset[int] = frozenset()
    trainable: frozenset[int] = frozenset()  # those that required grad when it got them
    steps: int = 0
    skipped: int = 0  # by a GradScaler
    empty: int = 0  # steps that found no gradient
    discards: Counter[Place] = field(default_factory=Counter)  # where its parameters' unread gradient was cleared


@dataclass(slots=True)
class SchedulerTally:
    name: str
    optimizer: int
    calls: int = 0
    mid_window: Counter[Place] = field(default_factory=Counter)


class Stop(NamedTuple):
    """Why recording ended before the loop did."""

    why: str
    backward_calls: int  # recorded until then


class LoopLog:
    """The events of one run, and its counts.

    A long run must cost little, so by default large tensors are sampled, the middle of the run is dropped, and a
    change to `.grad` other than a clip is kept only with the step that used it. A detailed log is for a short run on
    the calling thread. It keeps every event with its `totals`, and doesn't look for updates that are written by hand.
    """

    def __init__(self, is_detailed: bool = False) -> None:
        self.is_detailed = is_detailed
        self._head: list[Event] = []
        self._tail: deque[Event] = deque()
        self._head_size = self._tail_size = 0
        self.clock = 0
        self.dropped = 0
        self.backward_calls = 0
        self.steps = 0
        self.optimizers: list[OptimizerTally] = []
        self.schedulers: list[SchedulerTally] = []
        self.waiting: list[Backward] = []  # still in an optimizer's `.grad` when the run ended
        self.inherited_gradient = False  # the first step used some that was in `.grad` before the recording
        self.finished = False  # the loop ran to its end, and was recorded until then
        self.stop: Stop | None = None
        self.failed = False  # the recorder or a probe raised an error

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def add(self, event: E) -> E:
        """Keep the event. Once the start of the run is full, this drops the oldest events after it."""
        if self._head_size < HEAD or self.is_detailed:
            self._head.append(event)
            self._head_size += _size(event)
            return event
        self._tail.append(event)
        self._tail_size += _size(event)
        while self._tail_size > TAIL:
            self._tail_size -= _size(self._tail.popleft())
            self.dropped += 1
        return event

    def add_change(self, change: GradChange) -> None:
        """Keep a change if it has `totals`. A clip is kept even if it altered nothing."""
        if change.totals or isinstance(change, Clip):
            self.add(change)

    def events(self, kind: type[E]) -> Iterator[E]:
        return (event for part in (self._head, self._tail) for event in part if isinstance(event, kind))

    def since(self, clock: int) -> list[Event]:
        """Return the events of a detailed log that came after this time."""
        return self._head[bisect(self._head, clock, key=lambda event: event.clock) :]

    def by_site(self, kind: type[E]) -> Iterable[list[E]]:
        """Return the events of this kind, in one list for each place in the code."""
        return grouped(self.events(kind), lambda event: event.site).values()


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the items in one list for each key. Both keep the order in which they came."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _size(event: Event) -> int:
    return 1 + len(event.terms) // TERMS_PER_EVENT if isinstance(event, Backward) else 1
