"""Reach an epoch's end in a few steps, since its last window is where many loops go wrong."""

import builtins
import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from accumlab._patching import wrapped
from accumlab.tools.verifier.determinism.seeds import rank_and_world
from accumlab.tools.verifier.runs import FIRST_STEPS, Epoch, Settings, Trace
from accumlab.trace.places import frames, is_a_wrapper, is_users


@dataclass(eq=False)
class _Pass:
    """One pass over a batch sampler."""

    length: int  # in samples, before any are left out
    batches: int  # after that
    batch_size: int = 0
    drawn: int = 0  # samples
    drawn_at_first_step: int = 0
    is_finished: bool = False
    is_listed: bool = False  # the program read it all beforehand, so `drawn` doesn't tell where the loop is


class Epochs:
    """Measures an epoch, and shortens it by leaving whole windows out.

    The reference's first two steps show how many samples a step takes. Both runs then get an epoch of a few full
    windows and the real epoch's remainder. The cut is made in `BatchSampler`, through which the loaders of torch,
    Accelerate, the Trainer and Lightning all take their indices and their length. A batch sampler of another class
    loses its first batches instead.

    Samplers are told apart by their length, because a program may make a new one for each epoch.
    """

    def __init__(self, settings: Settings, trace: Trace) -> None:
        self._short, self._trace = settings.short_epoch, trace
        self._open: list[_Pass] = []
        self._latest = _Pass(0, 0)
        self._training = self._latest  # the first of the longest passes that were being read at a backward call
        self._data_sets: dict[int, int] = {}  # the length of each one's data set
        self._custom: set[int] = set()  # those of another class. A BatchSampler inside one is left alone
        self._patches = ExitStack()  # those that are made during the run

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield self._patches
        yield wrapped(BatchSampler, "__iter__", self._batches)
        yield wrapped(BatchSampler, "__len__", self._count_batches)
        yield wrapped(DataLoader, "__init__", self._loader_made)

    def backward_begins(self) -> None:
        if len(self._trace.steps) < 2:
            self._training = max(self._training, *reversed(self._open), self._latest, key=attrgetter("length"))

    def step_begins(self, number: int) -> None:
        """Note where the epoch stands."""
        training, trace = self._training, self._trace
        trace.is_shortened = bool(training.length and self._left_out(training.length))
        if number == 1:
            training.drawn_at_first_step = training.drawn
            training.is_listed = training.is_finished and training.batches > trace.backwards
        elif number == 2 and (window := self._samples_in_a_step()):
            length, world = training.length, rank_and_world()[1]
            ranks = world if abs(length * world - self._data_sets.get(length, 0)) < world else 1
            trace.epoch = Epoch(length * ranks, window * ranks, ranks)
        trace.saw_an_epochs_end = number >= training.batches if training.is_listed else training.is_finished

    def _samples_in_a_step(self) -> int:
        """Return 0 if that is not known. A loader may read ahead, so a window is counted from step 1 to step 2."""
        training = self._training
        if training.is_listed:  # several backward calls in a step may be several batches, or several losses of one
            return training.batch_size if self._trace.steps[0].backwards == 1 else 0
        window = training.drawn - training.drawn_at_first_step
        # Once the epoch has run out, that count may be too low. There are then three steps at most.
        return max(window, math.ceil(training.length / FIRST_STEPS)) if training.is_finished else window

    def _batches(self, original: Any, batches: BatchSampler) -> Iterator[list[int]]:
        if not isinstance(batches.sampler, Sized) or len(batches.sampler) in self._custom:
            yield from original(batches)
            return
        length, last = len(batches.sampler), len(batches)
        if left_out := self._left_out(length):
            batches = _with_indices(batches, islice(batches.sampler, length - left_out))
        yield from self._counted(original(batches), length, last)

    def _counted(self, batches: Iterable[list[int]], length: int, last: int) -> Iterator[list[int]]:
        """Yield an epoch's batches, and count their samples. `last` is the number of its last batch."""
        self._open.append(this := _Pass(length, last))
        try:
            for number, batch in enumerate(batches, 1):
                this.batch_size, this.drawn = max(this.batch_size, len(batch)), this.drawn + len(batch)
                this.is_finished, self._latest = number >= last, this
                yield batch
        finally:
            self._open.remove(this)

    def _left_out(self, length: int) -> int:
        """Return how many indices to leave out of a sampler of that length, which may be one rank's share."""
        for ranks in (1, rank_and_world()[1]) if self._short else ():
            if self._short and abs(length * ranks - self._short.samples) < max(ranks, self._short.ranks):
                return self._short.left_out // ranks
        return 0

    def _count_batches(self, original: Any, batches: BatchSampler) -> int:
        length = len(batches.sampler)  # type: ignore[arg-type]
        left_out = 0 if length in self._custom else self._left_out(length)
        return original(_with_indices(batches, range(length - left_out)) if left_out else batches)

    def _loader_made(self, original: Any, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        data_set, batches = loader.dataset, loader.batch_sampler
        is_custom = batches is not None and not isinstance(batches, BatchSampler)
        sampler = getattr(batches, "sampler", data_set if is_custom else None)
        if not isinstance(sampler, Sized) or not isinstance(data_set, Sized):
            return
        if is_custom:
            self._follow_custom(batches, len(sampler))
        self._data_sets[len(sampler)] = len(data_set)
        for sized in (data_set, sampler) if self._left_out(len(sampler)) else ():
            self._shorten_for_the_program(sized, len(sized) - self._left_out(len(sized)))

    def _follow_custom(self, batches: Any, length: int) -> None:
        """Count and shorten a batch sampler that is no BatchSampler, if it cuts `length` samples as one would."""
        size = getattr(batches, "batch_size", None)
        if not isinstance(size, int) or not isinstance(batches, Sized) or abs(len(batches) * size - length) >= size:
            return
        total = len(batches)
        kept = total - self._left_out(length) // size

        def iterate(original: Any, sampler: Any) -> Iterator[list[int]]:
            if sampler is not batches:
                return original(sampler)
            epoch = deque(islice(original(sampler), total), maxlen=kept) if kept < total else original(sampler)
            return self._counted(epoch, length, kept)

        def count(original: Any, sampler: Any) -> int:
            return kept if sampler is batches else original(sampler)

        self._custom.add(length)
        self._patches.enter_context(wrapped(type(batches), "__iter__", iterate))
        self._patches.enter_context(wrapped(type(batches), "__len__", count))

    def _shorten_for_the_program(self, sized: Sized, length: int) -> None:
        """Have `len(sized)` give `length` in the program's own code, which may work out its last window from that.

        Libraries, and the object itself, still get the real length.
        """

        def measure(original: Any, thing: Any) -> int:
            return length if thing is sized and _is_asked_by_the_program(thing) else original(thing)

        try:
            self._patches.enter_context(wrapped(type(sized), "__len__", measure))
        except TypeError:  # a list's method can't be replaced. Replacing `len` itself slows all code
            self._patches.enter_context(wrapped(builtins, "len", measure))


def _is_asked_by_the_program(sized: Sized) -> bool:
    caller = next(frame for frame in frames() if not is_a_wrapper(frame.f_code.co_filename))
    return is_users(caller.f_code.co_filename) and caller.f_locals.get("self") is not sized


def _with_indices(batches: BatchSampler, indices: Iterable[int]) -> BatchSampler:
    twin = copy.copy(batches)
    twin.sampler = indices
    return twin
