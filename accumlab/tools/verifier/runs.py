"""The record of a run, as plain data.

A tensor is recorded as a *sketch*: a short vector that depends linearly on it. Two sketches lie as far apart as their
tensors do, so a record's size doesn't grow with a parameter's. This module doesn't import torch.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from accumlab.tools.launch.mailbox import Mailbox
from accumlab.tools.report import Finding

Sketch = np.ndarray
Role = Literal["reference", "candidate", "probe"]  # the probe is the reference again, with other rounding
Dealing = Literal["not dealt", "by row", "by batch"]  # how ranks take turns at the samples
FIRST_STEPS = 3  # These are always compared. It takes three to see how often a scheduler is called
SEED = 0  # both runs start from it


@dataclass
class Parameter:
    """A parameter at one optimizer step."""

    model: str  # its model's class, or nothing for a bare tensor
    path: str
    shape: tuple[int, ...]
    epsilon: float  # of its dtype
    turn: int  # how many gradients a closure gave it before this one, in the same step
    settings: dict[str, float]  # its group's learning rate, weight decay and the like
    first: Sketch | None  # the weights at the run's first backward; only in its first step
    before: Sketch  # the weights as the step begins
    gradient: Sketch  # unscaled, and as it would be without clipping
    applied: Sketch  # the gradient that the optimizer was given
    norms_read: list[float]  # of the gradient, whenever the program's own code looked at it, and at the step
    clip: tuple[str, float] | None  # "norm" or "value", and the limit in the terms of `applied`
    own_optimizer: str  # the class of its optimizer, if that has a `step` that isn't torch's
    state: list[float] = field(default_factory=list)  # the norms of the optimizer's tensors for it, after the step
    after: Sketch | None = None  # None if a closure was called again before the step ended


@dataclass
class UntrainedTensor:
    """A tensor of a model that no optimizer steps: a buffer, a frozen weight, or an averaged copy."""

    what: Literal["weights", "buffers"]
    shape: tuple[int, ...]
    epsilon: float
    first: Sketch
    now: Sketch


@dataclass
class Input:
    """A tensor that was passed to a model, in a call that backward later reached."""

    channel: str  # the model's class and the argument
    shape: tuple[int, ...]
    call: int  # backward may reach calls in another order than they were made in
    integers: np.ndarray | None = None  # tokens and labels are kept whole
    fingerprints: dict[int | None, np.ndarray] = field(default_factory=dict)  # of other rows, by batch axis
    unpadded: np.ndarray | None = None  # fingerprints along axis 0 that padding on either side doesn't change
    is_two_valued: bool = False  # as a mask is


@dataclass
class Draw:
    """The random numbers that one line has drawn."""

    place: str
    is_drawn_by_row: bool  # they were drawn row by row, from a stream of the line's own
    is_active: bool = False  # it drew for this step's training, as opposed to an evaluation
    is_per_sample: bool = True  # False for a coin that is tossed once for a whole batch
    is_for_data: bool = False  # it picks indices outside a model, or runs while a DataLoader fetches
    is_in_forward: bool = False
    is_dealt: bool = False  # each rank drew its own rows
    calls: int = 0  # in this step
    rows_used: int = 0  # rows of the stream used so far, by all ranks
    rows_used_before: int = 0  # the same when this step began
    rows_used_at_forward: int = 0  # the same at the last forward pass: a loop may fetch its next batch early
    seeds: set[int] = field(default_factory=set)


@dataclass
class RunStep:
    """One step. The steps of several optimizers count as one, until one of them is stepped again."""

    parameters: list[Parameter] = field(default_factory=list)
    untrained: dict[str, UntrainedTensor] = field(default_factory=dict)
    inputs: list[Input] = field(default_factory=list)
    backwards: int = 0
    overflows: int = 0  # windows before it that a GradScaler skipped
    dtypes: set[str] = field(default_factory=set)  # of its weights and its graphs, as "torch.float32"
    draws: dict[str, Draw] = field(default_factory=dict)
    dealing: Dealing = "not dealt"
    random_states: dict[str, int] = field(default_factory=dict)  # a checksum for each global generator
    moved: set[str] = field(default_factory=set)  # those that were drawn from, other than row by row
    dropout: list[float] = field(default_factory=list)  # the probability of each module that would have dropped
    repeats_dropout: bool = False  # a pass with dropout was run again, without the first one's random state


@dataclass
class FutureRates:
    """The learning rates that an optimizer's schedulers would go on to set."""

    first_step: int
    calls: int  # of the schedulers, from one step to the next
    rates: list[list[float]]  # by step and parameter group. Empty if they aren't called at every step
    is_stepped: bool = True  # False if no scheduler was called at all


@dataclass(frozen=True)
class Epoch:
    """The epoch of the loader that a run trains on. Its numbers are totals over the ranks."""

    samples: int
    window: int  # the samples in a step
    ranks: int  # that the sampler is divided among

    @property
    def steps(self) -> int:
        return math.ceil(self.samples / self.window)

    @property
    def left_out(self) -> int:
        """The number of samples that a short epoch lacks. They are whole windows, so the remainder stays."""
        return max(0, self.samples // self.window - FIRST_STEPS) * self.window


@dataclass
class Trace:
    """One process's record."""

    rank: int = 0
    world: int = 1
    steps: list[RunStep] = field(default_factory=list)
    changes: set[str] = field(default_factory=set)  # what verify did to the run
    notes: set[str] = field(default_factory=set)  # what it could not see
    findings: list[Finding] = field(default_factory=list)
    future_rates: list[FutureRates] = field(default_factory=list)  # by optimizer
    half: set[str] = field(default_factory=set)  # the half precisions that it asked for, and got float32 in place of
    steps_wanted: int = FIRST_STEPS
    epoch: Epoch | None = None  # known from its second step on
    needs_a_short_epoch: bool = False  # it stopped early, to be run again with one
    is_shortened: bool = False
    saw_an_epochs_end: bool = False
    backwards: int = 0
    has_all_steps: bool = False  # it took as many as were wanted
    ended_on_nan: bool = False  # its last gradient was not finite, and was not stepped
    ending: str = "was killed"  # until it has ended otherwise. It is empty if all went well
    failure: str = ""  # why recording broke off


@dataclass(frozen=True)
class Settings:
    """What a run is told as it starts."""

    role: Role
    folder: str  # temporary, and shared by both runs
    steps: int | None  # None lets the reference choose them, once it knows its epoch
    in_float32: bool = True
    seeks_an_epochs_end: bool = False  # the user gave no number of steps
    short_epoch: Epoch | None = None  # the real epoch, if the run is to get a short one in its place

    @property
    def mailbox(self) -> Mailbox:
        return Mailbox(self.folder)


@dataclass
class Run:
    """One run of one program, with a record for each of its ranks."""

    settings: Settings
    name: str
    traces: list[Trace]  # by rank
    crash: str = ""  # completes "the candidate ..."
    output: str = ""  # its end
    kept_from_writing: list[str] = field(default_factory=list)
    failed_with_a_short_epoch: bool = False  # and so was run again without one

    @property
    def role(self) -> Role:
        return self.settings.role

    @property
    def steps(self) -> list[RunStep]:
        """The steps of all ranks."""
        return [step for trace in self.traces for step in trace.steps]

    @cached_property
    def models(self) -> set[str]:
        """The names of the models that it trains."""
        return {parameter.model for step in self.traces[0].steps for parameter in step.parameters} - {""}

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of mistake that the checker found in it."""
        return frozenset(finding.kind for trace in self.traces for finding in trace.findings)
