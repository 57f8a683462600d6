"""What the checker's probes add to the log of a loop. It holds no tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accumlab.losses.terms import Term
from accumlab.trace.log import Event, Fingerprint, LoopLog
from accumlab.trace.places import Place


class RankStep(NamedTuple):
    """What one rank recorded of a step."""

    fingerprint: Fingerprint
    losses: list[tuple[Term, ...]]  # the terms of each backward call


@dataclass(slots=True)
class Holding:
    """What one variable kept alive at one scan for leaks."""

    step: int
    graphs: int  # how many different steps its nodes came from
    oldest: int
    nodes: int
    saved_bytes: int
    only_numbers: bool = False  # it had a graph before the watch, and only plain numbers have gone into it since


@dataclass(slots=True)
class Holder:
    """A variable that keeps the graphs of several steps alive."""

    name: str
    place: Place  # where it is most likely filled
    certainty: int  # of that place, from 0 to 3
    scans: list[Holding] = field(default_factory=list)


@dataclass(slots=True)
class Crash(Event):
    """An error that PyTorch raised, with its explanation."""

    kind: str
    explanation: str
    fix: str
    lesson: str | None = None
    graph: Any = None  # a snapshot of the failed call's graph, with the shared part marked


class Log(LoopLog):
    """All that the rules may read."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        super().__init__()
        self.ignored = frozenset(ignored)  # the kinds of finding that the user has waived
        self.moving_average: tuple[str, Event] | None = None  # an average of the weights that moves inside a window
        self.moving_buffer: str | None = None  # one that a forward pass changes in the middle of a window
        self.holders: dict[str, Holder] = {}
        self.leak_scans: list[int] = []
        self.longest_reach = 0  # the most steps that one backward's graph has spanned
        self.crashes: list[Crash] = []
        self.uses_no_sync = False
        self.world_size = 1
        self.ranks: list[dict[int, RankStep]] = []  # each rank's steps by number, if all ranks gave theirs
        self.raised = False  # the loop ended in an error
