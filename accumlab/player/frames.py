"""What a recording holds. It is plain data, with no tensor and no node in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from accumlab.graph import Snapshot
from accumlab.graph.nodes import Operation, Shape, States
from accumlab.player.source import Source, Statement
from accumlab.trace.log import Amount

Turns = tuple[tuple[int, int], ...]  # each running loop's line and iteration, outermost first


@dataclass(frozen=True)
class Position:
    """Where the code is: at which statement, and in which iteration of each loop."""

    statement: Statement
    turns: Turns = ()


@dataclass(frozen=True)
class NodeOrigin:
    """Where a node was made. `position` is None if that was before the recording."""

    position: Position | None
    frame: int  # the index of the first frame that has the node
    after: int  # the number of earlier backward calls; inside a loop, only those of its own line
    forward: str | None  # the letter of its forward pass, if it takes a leaf as an input


@dataclass(frozen=True)
class Share:
    """What one backward call added to a `.grad`. Call 0 stands for whatever else put a gradient there."""

    backward: int
    amount: Amount
    forwards: tuple[str, ...] = ()  # the forward passes through which it came
    is_stepped: bool = False  # an optimizer has used it


@dataclass(frozen=True)
class Grad:
    """One leaf's `.grad`, and each backward call's share of it. `total` is None if `.grad` is None."""

    key: int  # identifies the leaf, because two leaves may have the same name
    name: str
    shares: tuple[Share, ...] = ()
    total: Amount | None = None
    is_edited: bool = False  # whether it was changed after its shares were added, as by clipping


@dataclass
class BackwardWalk:
    """The nodes that one call of `backward` or `autograd.grad` ran, and the gradients that it produced."""

    number: int
    retained: bool = False
    had_saved_tensors: bool = False
    walked: list[int] = field(default_factory=list)  # ids, in the order in which they ran
    fault: int | None = None
    forwards: tuple[str, ...] = ()
    added: list[tuple[str, Amount]] = field(default_factory=list)


@dataclass
class Effects:
    """What one line did. Numbers are nodes' ids, and strings are leaves' names."""

    made: list[int] = field(default_factory=list)
    made_in_all: int = 0  # the number of nodes made, including those deleted before they could be recorded
    gone: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    backwards: list[BackwardWalk] = field(default_factory=list)
    stepped: list[Share] | None = None  # the shares that an optimizer's step used, if there was one
    zero_grad: bool = False  # whether `zero_grad` was called
    cleared: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Frame:
    """The moment after a line has run. `source` is that line, and `caption` says what it did."""

    position: Position
    source: str
    caption: str
    live_bytes: int
    error: str | None = None
    grads: tuple[Grad, ...] = ()
    effects: Effects = field(default_factory=Effects)
    holders: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # the variables that hold a node, by its id
    outputs: Sequence[tuple[int, Shape]] = ()
    states: States = field(default_factory=dict)
    structure: Mapping[int, Operation] = field(default_factory=dict)  # shared by all frames
    timeline_length: int = 0  # how many entries the memory timeline had at this frame

    @property
    def line(self) -> int:
        return self.position.statement.first

    @property
    def iteration(self) -> tuple[int, ...]:
        """Each running loop's iteration, from 1, outermost first."""
        return tuple(turn for _, turn in self.position.turns)

    @property
    def graph(self) -> Snapshot:
        """Every graph that is alive."""
        return Snapshot.of(self.structure, self.states, self.outputs)

    @property
    def fault(self) -> int | None:
        """The id of the node in which backward raised this frame's error."""
        return self.effects.backwards[-1].fault if self.error and self.effects.backwards else None

    def __repr__(self) -> str:
        return f"<Frame, line {self.line}: {self.caption}>"


@dataclass(frozen=True, repr=False)
class Recording:
    """`error` is what the code raised, as text. `note` says why the frames end before the code did, if they do."""

    source: Source
    frames: tuple[Frame, ...]
    structure: Mapping[int, Operation]
    origins: Mapping[int, NodeOrigin]
    timeline: Mapping[str, Sequence[int]]
    error: str | None
    note: str
