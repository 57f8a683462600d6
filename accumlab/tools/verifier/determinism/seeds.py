"""Seed the global generators, make random numbers from a row's index, and divide rows among the ranks."""

import functools
import os
import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from accumlab._device import CPU, default_generator, gpus_in_use
from accumlab.tools.verifier.runs import Dealing, Settings

_seed_python, _seed_numpy = random.seed, np.random.seed  # as they are before a run wraps them
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # the increment of the SplitMix64 generator


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    _seed_python(seed)
    _seed_numpy(seed)


@contextmanager
def put_back() -> Iterator[None]:
    """Put the global generators back as the block ends, without calling a function that the run has wrapped."""
    states = torch.default_generator.get_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.default_generator.set_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def checksums() -> dict[str, int]:
    """Return a checksum of each global generator's state, to tell later whether it was used."""
    states = b"".join(default_generator(device).get_state().numpy().tobytes() for device in (CPU, *gpus_in_use()))
    _, words, position, *_ = np.random.get_state()
    return {
        "torch": zlib.crc32(states),
        "NumPy": zlib.crc32(np.append(words, position).tobytes()),
        "Python": hash(random.getstate()[1]),
    }


def keys(seed: Sequence[int], rows: np.ndarray) -> np.ndarray:
    """Return a 64-bit number for each row. It doesn't depend on which other rows are drawn with it."""
    return _mixed(_start(tuple(seed)) + rows.astype(np.uint64) * _GOLDEN)


def uniform(seed: Sequence[int], rows: np.ndarray, row_shape: Sequence[int]) -> np.ndarray:
    """Return numbers strictly between 0 and 1. A row that is padded further keeps the numbers that it had."""
    numbers = keys(seed, rows)
    for size in row_shape:
        numbers = _mixed(numbers[..., None] + np.arange(1, size + 1, dtype=np.uint64) * _GOLDEN)
    return ((numbers >> np.uint64(12)) + 0.5) / 2.0**52


@functools.lru_cache(maxsize=1024)
def _start(seed: tuple[int, ...]) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The output function of the SplitMix64 generator."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # ranks that have not joined up, and may never
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


class Dealer:
    """Decides how ranks share the rows of a random stream, so that together they draw what one process does.

    Ranks with one seed and no sampler keep their equal numbers: the program may rely on that, or it is the mistake.
    """

    def __init__(self, settings: Settings) -> None:
        self.by_sampler: Dealing = "not dealt"
        self.seeds: dict[str, str] = {}  # that the program gave each library before it began to train
        self._role, self._mailbox = settings.role, settings.mailbox
        self._all_seeds: list[dict[str, str]] | None = None

    def dealing(self, library: str) -> Dealing:
        if rank_and_world()[1] == 1 or self.by_sampler != "not dealt":
            return self.by_sampler
        return "by row" if self.are_independent(library) else "not dealt"

    def are_independent(self, library: str) -> bool:
        """Return whether the ranks would draw different numbers, if they were left alone."""
        if self._all_seeds is None:
            self.tell_seeds()
            ranks = range(rank_and_world()[1])
            told = (self._mailbox.latest(f"{self._role}-seeds-{rank}", wait=True) for rank in ranks)
            self._all_seeds = [seeds for seeds in told if seeds is not None]
        return library not in self.seeds or any(seeds.get(library) != self.seeds[library] for seeds in self._all_seeds)

    def agrees_with_rank_zero(self, name: str, value: str) -> bool:
        name = f"{self._role}-{name}"
        if rank_and_world()[0] == 0:
            self._mailbox.post(name, value)
        return self._mailbox.latest(name, wait=True) in (value, None)

    def tell_seeds(self) -> None:
        rank, world = rank_and_world()
        if world > 1 and self._mailbox.latest(name := f"{self._role}-seeds-{rank}") is None:
            self._mailbox.post(name, self.seeds)


def own_rows(dealing: Dealing, used: int, count: int) -> tuple[np.ndarray, int]:
    """Return this rank's next `count` rows after `used` of its own, and how many all ranks have then used."""
    rank, world = (0, 1) if dealing == "not dealt" else rank_and_world()
    if dealing == "by batch":
        return used * world + rank * count + np.arange(count), (used + count) * world
    return (used + np.arange(count)) * world + rank, (used + count) * world
