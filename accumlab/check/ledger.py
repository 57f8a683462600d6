"""The record of a run: what was back-propagated, with what weight, and what became of it. It holds no tensors."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from accumlab.check.places import Place, Site

HEAD, TAIL = 2000, 500  # a long run keeps its start and its end


class Factor(NamedTuple):
    """A constant that a loss was multiplied by on its way to backward."""

    value: float
    is_division: bool


@dataclass(slots=True)
class Term:
    """One reduction in a loss. A sum that was divided by its own count is recorded as a mean."""

    identity: int  # its node's sequence number
    op: str
    kind: Literal["mean", "sum", "other"]
    count: float | None
    weight: float  # without a GradScaler's scale
    factors: tuple[Factor, ...]  # from the root down
    divisor: float | None = None  # what a sum was divided by, if that wasn't recognised as its count
    series: int | None = None  # shared by terms of one backward that came from separate, like forward passes


@dataclass(slots=True, eq=False)
class Event:
    clock: int
    site: Site

    @property
    def place(self) -> Place:
        return self.site[0]


@dataclass(slots=True, eq=False)
class Backward(Event):
    """A backward call that wrote to `.grad`."""

    number: int
    terms: tuple[Term, ...]
    leaves: tuple[int, ...]  # the tensors that it reached, in forward order
    nodes: tuple[int, int]  # the lowest and highest sequence number in its graph
    scale: float | None  # a GradScaler's
    batchnorm: dict[int, tuple[int, int]]  # train-mode layers run since the last backward: (calls, samples)
    reaches_input: bool = False  # a leaf that is neither a Parameter nor in an optimizer
    stepped_by: dict[int | None, int] = field(default_factory=dict)  # optimizer: the clock of its step
    excused: bool = False  # it moved the weights some other way, overflowed, was zero, or failed
    read: bool = False  # code outside torch looked at `.grad` while this was in it
    cleared_by: "Clear | None" = None

    @property
    def unused(self) -> bool:
        return not self.stepped_by and not self.excused


@dataclass(slots=True, eq=False)
class Clear(Event):
    """Gradient that no step had used was cleared."""


@dataclass(slots=True, eq=False)
class Touch(Event):
    """Something other than backward acted on gradient. `value` is a clip's limit or a rescaling's factor."""

    what: Literal["clip", "unscale", "update", "rescale", "edit"]
    value: float = 1.0
    norm: float | None = None  # the gradient's, before a clip
    idle: bool = False  # no gradient was waiting for a step
    optimizers: frozenset[int] = frozenset()  # whose parameters it was aimed at


@dataclass(slots=True, eq=False)
class Step(Event):
    """An optimizer's step, or (`optimizer` is None) an update written by hand."""

    number: int
    optimizer: int | None
    leaves: frozenset[int]
    groups: tuple[tuple[Backward, ...], ...]  # the new gradient in each parameter, without repeats
    stale: tuple[Backward, ...]  # the latest of what this optimizer had stepped before
    stale_leaves: int
    touches: tuple[Touch, ...]
    through_scaler: bool
    complete: bool  # False if the window was too long to keep

    @property
    def rows(self) -> list[Backward]:
        return sorted({row for group in self.groups for row in group}, key=lambda row: row.clock)

    def touched(self, *what: str) -> list[Touch]:
        return [touch for touch in self.touches if touch.what in what]


@dataclass(slots=True)
class OptimizerTally:
    name: str
    leaves: frozenset[int] = frozenset()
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


@dataclass(slots=True)
class Holding:
    """What one variable kept alive at one census."""

    step: int
    graphs: int  # how many different steps its nodes came from
    oldest: int
    nodes: int
    saved_bytes: int


@dataclass(slots=True)
class Holder:
    name: str
    place: Place  # where it is most likely filled
    certainty: int  # of that place
    holdings: list[Holding] = field(default_factory=list)


@dataclass(slots=True)
class Crash(Event):
    kind: str
    explanation: str
    fix: str
    lesson: str | None = None


E = TypeVar("E", bound=Event)


class Ledger:
    def __init__(self) -> None:
        self._head: list[Event] = []
        self._tail: deque[Event] = deque()
        self._sizes = [0, 0]
        self.clock = 0
        self.dropped = 0
        self.backward_calls = 0
        self.steps = 0
        self.optimizers: list[OptimizerTally] = []
        self.schedulers: list[SchedulerTally] = []
        self.holders: dict[str, Holder] = {}
        self.censuses: list[int] = []
        self.longest_reach = 0  # the most steps that one backward's graph has spanned
        self.crashes: list[Crash] = []
        self.waiting: list[Backward] = []  # still in an optimizer's `.grad` when the run ended
        self.finished = False  # ran to its end, rather than being stopped
        self.distributed = False
        self.notes: dict[str, None] = {}  # what could not be judged

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def add(self, event: E) -> E:
        if self._sizes[0] < HEAD:
            self._head.append(event)
            self._sizes[0] += _size(event)
            return event
        self._tail.append(event)
        self._sizes[1] += _size(event)
        while self._sizes[1] > TAIL:
            self._sizes[1] -= _size(self._tail.popleft())
            self.dropped += 1
        return event

    def events(self, kind: type[E]) -> Iterator[E]:
        return (event for part in (self._head, self._tail) for event in part if isinstance(event, kind))

    def note(self, text: str) -> None:
        if len(self.notes) < 20:
            self.notes[text] = None


def _size(event: Event) -> int:
    return 1 + len(event.terms) // 8 if isinstance(event, Backward) else 1
