"""Have NumPy's and Python's random functions draw from the streams: each row comes from a generator seeded for it.

That includes the generators that a program makes for itself. Their classes are written in C and can't be patched, so
the program gets subclasses.
"""

import functools
import itertools
import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from accumlab._patching import replaced, wrapped
from accumlab.tools.verifier.determinism.seeds import checksum, keys
from accumlab.tools.verifier.determinism.streams import RandomSource, Streams

MOST_DRAWN_ROWS = 2**14  # in one call; more is a data set being made, and would take long
LARGEST_SHUFFLE = 2**20  # a draw without replacement shuffles the whole population, at every call
PYTHON = ["random", "uniform", "gauss", "normalvariate", "betavariate"]
PYTHON += ["randint", "randrange", "choice", "choices", "sample"]
# Each with the position of its `size`. `rand` and `randn` take a shape's numbers as their arguments.
SHARED = {"random": 0, "standard_normal": 0, "choice": 1, "exponential": 1, "normal": 2, "uniform": 2, "beta": 2}
LEGACY: dict[str, int | None] = {**SHARED, "random_sample": 0, "randint": 2, "binomial": 2, "rand": None, "randn": None}
MODERN = {**SHARED, "integers": 2, "binomial": 2}
_seed_python = random.Random.seed  # as it is before a run wraps it
_RealRandomState = np.random.RandomState


class OtherNoise:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._python, self._legacy = random.Random(), np.random.RandomState()  # seeded again for each row
        self.spare_seeds = itertools.count(1)  # for generators that would be seeded from the clock
        self.is_active = True  # a generator may outlive its run, and is an ordinary one then

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        for module, library, names in ((random, "random", PYTHON), (np.random, "numpy", LEGACY)):
            for name in names:
                yield wrapped(module, name, functools.partial(self.draw, library, name))
            yield wrapped(module, "seed", functools.partial(self._reseed, library))
            yield wrapped(module, "shuffle", self._leave_alone)
        yield wrapped(np.random, "permutation", self._leave_alone)
        yield wrapped(np.random, "default_rng", self._default_rng)
        yield wrapped(random.Random, "seed", self._seed_own)
        yield replaced(np.random, "RandomState", type("RandomState", (_RandomState,), {"noise": self}))

    def draw(self, source: RandomSource | str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a generator's method. `source` is the library's name if that is its global generator."""
        if not self.is_active or not self._streams.are_in_use:
            return original(*args, **kwargs)
        if isinstance(source, str):
            source = self._streams.sources[source]
        if source.name not in ("random", "Random"):
            return self._numpy(source, name, original, *args, **kwargs)
        if name == "sample":
            return self._sample(source, original, *args, **kwargs)
        seeds = self._take(source, name, kwargs.get("k", 1) if name == "choices" else None)
        if seeds is None:
            return original(*args, **kwargs)
        if name == "choices":
            return [self._seeded(source, seed).choices(*args, **kwargs | {"k": 1})[0] for seed in seeds]
        return getattr(self._seeded(source, seeds[0]), name)(*args, **kwargs)

    def _reseed(self, library: str, original: Any, /, *args: Any, **kwargs: Any) -> None:
        seed = next(iter([*args, *kwargs.values()]), None)
        if seed is not None:  # without one, it would be seeded from the clock
            self._streams.reseed(library, seed)
            original(*args, **kwargs)

    def _leave_alone(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._streams.are_in_use:
            self._streams.left_alone()
        return original(*args, **kwargs)

    def _default_rng(self, original: Any, seed: Any = None) -> np.random.Generator:
        if isinstance(seed, np.random.Generator):
            return seed
        generator: Any = _Generator(original(next(self.spare_seeds) if seed is None else seed).bit_generator)
        start = checksum(generator.bit_generator.state)
        source = RandomSource("numpy generator", start, is_programs_own=seed is not None)
        generator.draw = functools.partial(self.draw, source)
        return generator

    def _seed_own(self, original: Any, generator: Any, a: Any = None, version: int = 2) -> None:
        original(generator, a, version)
        if a is not None and type(generator) in (random.Random, _Random):  # one without a seed may name a file
            generator.__class__ = _Random
            generator.draw = functools.partial(self.draw, RandomSource("Random", checksum(a), is_programs_own=True))

    def _take(self, source: RandomSource, name: str, count: int | None) -> list[int] | None:
        """Return a seed for each of the next rows of the calling line's stream."""
        rows = self._streams.take(source, name, count)
        return None if rows is None else keys(rows.seed, rows.numbers).tolist()

    def _seeded(self, source: RandomSource, seed: int) -> Any:
        """Return a generator of the source's kind, for one row."""
        if source.name == "numpy generator":
            return np.random.Generator(np.random.PCG64(seed))
        if source.name in ("random", "Random"):
            _seed_python(self._python, seed)
            return self._python
        self._legacy.seed(seed % 2**32)
        return self._legacy

    def _sample(self, source: RandomSource, original: Any, population: Any, k: int, **kwargs: Any) -> Any:
        is_plain = not kwargs and isinstance(population, Sequence)
        picks = self._distinct(source, len(population), k) if is_plain else None
        return original(population, k, **kwargs) if picks is None else [population[pick] for pick in picks.tolist()]

    def _distinct(self, source: RandomSource, population: int, count: int) -> np.ndarray | None:
        """Draw indices without replacement, as the next stretch of one shuffle."""
        if not 0 < count <= population <= LARGEST_SHUFFLE:
            self._streams.left_alone()
            return None
        rows = self._streams.take(source, "distinct", count)
        if rows is None:
            return None
        places = rows.numbers if rows.numbers[-1] - rows.numbers[0] < population else rows.numbers[0] + np.arange(count)
        return np.random.Generator(np.random.PCG64(rows.seed)).permutation(population)[places % population]

    def _numpy(self, source: RandomSource, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        position = (LEGACY | MODERN)[name]
        size = args if position is None else args[position] if len(args) > position else kwargs.get("size")
        shape = () if size is None else tuple(np.atleast_1d(size))
        is_distinct = name == "choice" and not (args[2] if len(args) > 2 else kwargs.get("replace", True))
        has_no_options = 0 < len(args) <= 3 and kwargs.keys() <= {"size", "replace"}
        if is_distinct and has_no_options and len(shape) == 1:
            population = np.asarray(args[0])
            picks = self._distinct(source, len(population) if population.ndim else int(population), int(shape[0]))
            return original(*args, **kwargs) if picks is None else population[picks] if population.ndim else picks
        are_rows_alike = not kwargs.get("axis") if name == "choice" else _has_scalar_settings(position, args, kwargs)
        if is_distinct or not are_rows_alike or (shape and not 0 < shape[0] <= MOST_DRAWN_ROWS):
            return self._leave_alone(original, *args, **kwargs)
        seeds = self._take(source, name, int(shape[0]) if shape else None)
        if seeds is None:
            return original(*args, **kwargs)
        if shape and position is None:
            args = (1, *shape[1:])
        elif shape and position is not None and len(args) > position:
            args = (*args[:position], (1, *shape[1:]), *args[position + 1 :])
        elif shape:
            kwargs = {**kwargs, "size": (1, *shape[1:])}
        drawn = [getattr(self._seeded(source, seed), name)(*args, **kwargs) for seed in seeds]
        return np.concatenate(drawn) if shape else drawn[0]


def _has_scalar_settings(position: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    settings = [*args[: position or 0], *(value for key, value in kwargs.items() if key not in ("size", "dtype"))]
    return all(np.ndim(value) == 0 for value in settings)


class _AcceptsRealInstances(type):
    """Keeps `isinstance(state, np.random.RandomState)` true of a generator that was made before the run."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealRandomState)


class _RandomState(np.random.RandomState, metaclass=_AcceptsRealInstances):
    noise: OtherNoise

    def __init__(self, seed: Any = None) -> None:
        super().__init__(next(self.noise.spare_seeds) if seed is None and self.noise.is_active else seed)
        self._begin(is_seeded=seed is not None)

    def seed(self, seed: Any = None) -> None:
        if seed is not None or not self.noise.is_active:
            super().seed(seed)
            self._begin(is_seeded=True)

    def _begin(self, is_seeded: bool) -> None:
        start = zlib.crc32(pickle.dumps(self.get_state(legacy=False)))
        self.draw = functools.partial(self.noise.draw, RandomSource("RandomState", start, is_programs_own=is_seeded))


class _Generator(np.random.Generator):
    """Unlike its base class, it can be given methods and a `draw`."""


class _Random(random.Random):
    def __reduce__(self) -> Any:
        """Pickle as an ordinary generator, because a checkpoint must open without accumlab."""
        return random.Random, (), self.getstate()


def _method(kind: type[Any], name: str) -> Callable[..., Any]:
    def method(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = getattr(super(kind, generator), name)
        if not hasattr(generator, "draw"):  # such as one that `spawn` made
            return original(*args, **kwargs)
        return generator.draw(name, original, *args, **kwargs)

    return method


for _kind, _names in ((_Generator, MODERN), (_RandomState, LEGACY), (_Random, PYTHON)):
    for _name in _names:
        setattr(_kind, _name, _method(_kind, _name))
