"""Give each sample the same noise in every split, by drawing it row by row from one stream for each line of code.

Streams are numbered in the order of their first use, so two copies of a loop in different files still agree. They
begin with the training: data and weights that are made before it are the program's own.

What can't be drawn that way is noted in each step's record: other draws from the global generators, and dropout.
"""

import copy
import functools
import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import dataloader
from torch.utils.weak import WeakIdKeyDictionary

from accumlab._torch_private import in_backward
from accumlab.tools.verifier.determinism.seeds import Dealer, checksum, checksums, own_rows
from accumlab.tools.verifier.runs import Dealing, Draw, RunStep, Settings
from accumlab.trace.places import Place, is_torch_or_ours

# These pick samples. A batch that is fetched before the loop, and then in it, must come from one stream.
PICKS = {"integer", "integers", "randint", "randrange", "choice", "choices", "distinct"}


class Stream(NamedTuple):
    distribution: str
    use: str  # "training", "evaluation", "forward", "forward in eval mode" or "coin"
    number: int


@dataclass
class RandomSource:
    """The streams that stand in for one generator."""

    name: str
    seed: int = 0
    is_programs_own: bool = False  # it has been seeded for a purpose, as for one sample: ranks don't share it
    streams: dict[Any, Stream] = field(default_factory=dict)
    used: Counter[Stream] = field(default_factory=Counter)
    turns: Counter[Any] = field(default_factory=Counter)  # how often each line has drawn in this forward pass

    def copy(self) -> "RandomSource":
        return replace(self, used=self.used.copy(), turns=self.turns.copy())


class Rows(NamedTuple):
    seed: list[int]
    numbers: np.ndarray


class Streams:
    """All the streams of one run, and a record of which lines drew from them."""

    def __init__(self, settings: Settings, changes: set[str]) -> None:
        self.dealer = Dealer(settings)
        self.sources = {library: RandomSource(library) for library in ("torch", "numpy", "random")}
        self.running: list[nn.Module] = []  # the modules that are being called, outermost first
        self.latest_seed = (0, "")  # how often the program has seeded torch, and with what
        self.changes = changes  # what verify has done to the run, for the report
        self._has_begun = False
        self._pauses = 0
        self._draws: dict[str, Draw] = {}
        self._dealing: Dealing = "not dealt"
        self._call_paths: dict[Any, list[Any]] = {}  # for each line, from where it was called since the last backward
        self._bookmarks = WeakIdKeyDictionary()  # for each state that torch gave out: the sources then, and the layer
        self._replayed_layer: nn.Module | None = None  # in whose forward a checkpointed function first ran
        self._windows = 0
        # The rest describes the present window.
        self._awaits_backward = self._may_replay = self._has_replayed = self._dropped_without_graph = False
        self._checksums: dict[str, int] = {}  # of the global generators, at its first pass that trains
        self._dropping: set[tuple[int, float]] = set()  # the id of each module with dropout, and its probability

    @property
    def are_in_use(self) -> bool:
        return self._has_begun and not self._pauses

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.dealer.tell_seeds()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def reseed(self, library: str, seed: object) -> None:
        if library == "torch" and not self._pauses:
            self.latest_seed = (self.latest_seed[0] + 1, repr(seed))
        if not self._has_begun:
            self.dealer.seeds[library] = repr(seed)
        elif not self._pauses:
            self.sources[library] = RandomSource(library, checksum(seed), is_programs_own=True)

    def loading_begins(self) -> None:
        """Forget the program's seeds: one from before an epoch is no sample's own, and may differ between ranks."""
        self.begin()
        for source in self.sources.values():
            source.seed, source.is_programs_own = 0, False

    def forward_begins(self, is_training: bool) -> None:
        self.begin()
        if is_training:
            self.training_begins()
            self._awaits_backward = True
            for draw in self._draws.values():
                draw.rows_used_at_forward = draw.rows_used

    def training_begins(self) -> None:
        """Call this at each pass that trains. What was drawn before a window's first pass shows in its inputs."""
        self._checksums = self._checksums or checksums()

    def would_drop(self, probability: float) -> None:
        """Note a call of dropout, which is switched off."""
        if not in_backward():
            self._dropping.add((id(self.running[-1]) if self.running else 0, float(probability)))
        self.changes.add("switched dropout off")
        self._dropped_without_graph |= in_backward() or not torch.is_grad_enabled()

    def forward_ends(self) -> None:
        if in_backward():  # a checkpoint is recomputing part of a pass, and has restored the counts itself
            return
        for source in self.sources.values():
            source.turns.clear()

    def backward_begins(self, _: object) -> None:
        self._call_paths.clear()
        self._awaits_backward = False

    def bookmark(self, get_rng_state: Any) -> Tensor:
        """Stand in for `get_rng_state`. Checkpointing and gradient caches go back to it, to get the same noise."""
        state = get_rng_state()
        self._may_replay = True
        self._bookmarks[state] = {library: source.copy() for library, source in self.sources.items()}, self._layer()
        return state

    def rewind(self, set_rng_state: Any, new_state: Tensor) -> None:
        """Stand in for `set_rng_state`, and take the streams back to where they were in that state."""
        set_rng_state(new_state)
        self._has_replayed = True
        if new_state in self._bookmarks:
            sources, self._replayed_layer = self._bookmarks[new_state]
            self.sources.update({library: source.copy() for library, source in sources.items()})

    def close_window(self, step: RunStep) -> None:
        """Write what was drawn in this window into its step, and begin the next window."""
        for key, draw in self._draws.items():
            if draw.is_active or key not in step.draws:
                step.draws[key] = copy.deepcopy(draw)
            draw.is_active, draw.calls, draw.seeds, draw.rows_used_before = False, 0, set(), draw.rows_used
        step.dealing = self._dealing if self.dealer.by_sampler == "not dealt" else self.dealer.by_sampler
        step.random_states = checksums()
        step.moved |= {name for name, state in self._checksums.items() if step.random_states[name] != state}
        step.repeats_dropout |= self._dropped_without_graph and not self._has_replayed
        step.dropout = sorted([*step.dropout, *(probability for _, probability in self._dropping)])
        self._windows += 1
        self._call_paths, self._checksums, self._dropping = {}, {}, set()
        self._awaits_backward = self._may_replay = self._has_replayed = self._dropped_without_graph = False

    def take(self, source: RandomSource, distribution: str, count: int | None) -> Rows | None:
        """Return the next `count` rows of the calling line's stream, or None to leave the call alone.

        For a scalar, `count` is None.
        """
        caller = _caller()
        if caller is None:
            return None
        stream = self._stream(source, caller, distribution, is_scalar=count is None)
        used = source.used[stream]
        source.used[stream] += 1 if count is None else count
        dealing: Dealing = "not dealt"
        if stream.use == "coin":  # as for LayerDrop: every micro-batch of a step gets the big batch's toss
            numbers, reach = np.array([self._windows]), 0
        else:
            dealing = "not dealt" if source.is_programs_own else self.dealer.dealing(source.name)
            numbers, reach = own_rows(dealing, used, source.used[stream] - used)
            self._dealing = self._dealing if dealing == "not dealt" else dealing
        self.changes.add("changed calls such as torch.randn, so that a sample gets the same numbers in both runs")
        draw = self._note(f"{source.name} {stream}", caller, is_drawn_by_row=True)
        draw.rows_used, draw.is_per_sample, draw.is_dealt = reach, stream.use != "coin", dealing != "not dealt"
        draw.is_in_forward = self._layer() is not None
        draw.is_for_data = not draw.is_in_forward and (distribution in PICKS or _is_loading(caller))
        draw.seeds.add(source.seed)
        return Rows([source.seed, checksum((source.name, *stream))], numbers)

    def left_alone(self) -> None:
        """Note a call that can't be drawn row by row, so that a report can name its line."""
        if caller := _caller():
            self._note(f"{caller.f_code.co_filename} {caller.f_lineno}", caller, is_drawn_by_row=False)

    def _stream(self, source: RandomSource, caller: FrameType, distribution: str, is_scalar: bool) -> Stream:
        """Return the stream of the calling line.

        A line has one for each layer that runs it, and for each time that it runs in a pass. Evaluation has streams of
        its own, because it may share a loader with training.
        """
        layer, line = self._layer(), (_position(caller), distribution)
        if layer is None:
            use = "training" if torch.is_grad_enabled() or self._may_replay else "evaluation"
            turn = 0 if distribution in PICKS else self._call_path((line, use), caller)
        else:
            use = "coin" if is_scalar else "forward" if layer.training else "forward in eval mode"
            turn = source.turns[line, id(layer)]
            source.turns[line, id(layer)] += 1
        key = (line, use, id(layer), turn)
        if key not in source.streams:
            number = sum(other[:2] == (distribution, use) for other in source.streams.values())
            source.streams[key] = Stream(distribution, use, number)
        return source.streams[key]

    def _layer(self) -> nn.Module | None:
        if self.running:
            return self.running[-1]
        return self._replayed_layer if in_backward() else None

    def _call_path(self, line: Any, caller: FrameType) -> int:
        """Number the places from which a line is called, so that `augment(x), augment(x)` takes two streams."""
        frames = itertools.islice(traceback.walk_stack(caller), 1, 3)
        path, known = [_position(frame) for frame, _ in frames], self._call_paths.setdefault(line, [])
        if path not in known:
            known.append(path)
        return known.index(path)

    def _note(self, key: str, caller: FrameType, is_drawn_by_row: bool) -> Draw:
        if key not in self._draws:
            self._draws[key] = Draw(str(Place(caller.f_code.co_filename, caller.f_lineno)), is_drawn_by_row)
        draw = self._draws[key]
        draw.is_active |= torch.is_grad_enabled() or self._awaits_backward or in_backward()
        draw.calls += 1
        return draw


def _position(frame: FrameType) -> tuple[CodeType, Any]:
    """Return a call's place in the source. Its instruction would not do: that changes when Python optimises it."""
    return frame.f_code, _positions(frame.f_code)[frame.f_lasti // 2]


@functools.lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


def _is_loading(caller: FrameType) -> bool:
    return any(frame.f_code.co_filename == dataloader.__file__ for frame, _ in traceback.walk_stack(caller))


def _caller() -> FrameType | None:
    """Return the nearest frame outside torch, or None if a layer is being initialised."""
    frame = sys._getframe(1)
    while frame.f_back and is_torch_or_ours(frame.f_code.co_filename):
        if frame.f_code.co_filename == nn.init.__file__:
            return None
        frame = frame.f_back
    return frame
