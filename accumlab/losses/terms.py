"""A loss as plain data: the reductions that it adds up, and their weights."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

SAME_COUNT = 1e-4  # two denominators this close are the same. It lets through the 1e-6 that people add to one


class Factor(NamedTuple):
    """A constant that a loss was multiplied by on its way to backward."""

    value: float
    is_division: bool


class Reduction(IntEnum):
    MEAN = auto()
    SUM = auto()
    PENALTY = auto()  # made from the weights alone, so it is the same for every batch
    OTHER = auto()


LOSS_REDUCTIONS = {1: Reduction.MEAN, 2: Reduction.SUM}  # by torch's numbers for a loss function's `reduction`


class Coupling(IntEnum):
    """How a term ties a batch's samples together."""

    NONE = auto()
    PAIRS = auto()  # a table of every sample against every other
    NONLINEAR = auto()  # a ratio, root or logarithm of sums over the batch
    SPREAD = auto()  # a variance over the batch
    SHARES = auto()  # a mean over the batch, times weights that may be shares of the batch too
    MIXED = auto()  # a sort, a softmax or the like along a tensor's rows, or a nonlinear function of their sums
    SPLICED = auto()  # a table of pairs, from rows with a graph and rows that were computed earlier without one
    UNCLEAR = auto()  # it may, and it may not


@dataclass(slots=True)
class Term:
    """One reduction in a loss. A sum that was divided by its own count is recorded as a mean."""

    identity: int  # its node's sequence number
    op: str
    kind: Reduction
    count: float | None
    weight: float  # without a GradScaler's scale
    factors: tuple[Factor, ...]  # from the root down
    divisor: float | None = None  # what a sum was divided by, if that wasn't recognised as its count
    sizes: tuple[float, ...] = ()  # all that might be called a sum's count: its elements, rows, or a mask's total
    series: int | None = None  # shared by terms of one backward that came from separate, similar forward passes
    has_twin: bool = False  # just one other such term: a second micro-batch, or a GAN's fake batch
    coupling: Coupling = Coupling.NONE
    has_class_weights: bool = False
