"""Have torch's random functions draw from the streams.

Each has a *transform*, which turns uniform numbers into what the function returns. A transform takes those numbers
and then the call's own arguments, under torch's names. It returns None if it can't stand in for that call.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from accumlab._device import default_generator
from accumlab._patching import wrapped
from accumlab._torch_private import is_plain
from accumlab.tools.verifier.determinism import seeds
from accumlab.tools.verifier.determinism.streams import RandomSource, Streams

MOST_NUMBERS = 2**24  # in one call; more would cost too much memory


def _like(value: Any, uniform: Tensor) -> Any:
    return value.detach().to(uniform) if isinstance(value, Tensor) else value


def _randint(uniform: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    bounds = [int(bound) for bound in (args if "size" in kwargs else args[:-1])]
    high = int(kwargs["high"]) if "high" in kwargs else bounds.pop()
    low = int(kwargs.get("low", bounds[0] if bounds else 0))
    return low + (uniform * float(high - low)).long()


def _normal(uniform: Tensor, mean: Any = 0.0, std: Any = 1.0, *args: Any, **kwargs: Any) -> Tensor:
    return _like(mean, uniform) + _like(std, uniform) * torch.special.ndtri(uniform)


def _uniform_in_place(uniform: Tensor, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    low = args[0] if args else kwargs.get("from", 0.0)
    high = args[1] if len(args) > 1 else kwargs.get("to", 1.0)
    return low + (high - low) * uniform


def _bernoulli(uniform: Tensor, input: Tensor, p: Any = None, **kwargs: Any) -> Tensor:
    return uniform < _like(input if p is None else p, uniform)


def _bernoulli_in_place(uniform: Tensor, tensor: Tensor, p: Any = 0.5, **kwargs: Any) -> Tensor:
    return uniform < _like(p, uniform)


def _randint_like(uniform: Tensor, input: Tensor, *bounds: Any, **kwargs: Any) -> Tensor:
    return _randint(uniform, *bounds, **kwargs, size=input.shape)


def _exponential_in_place(uniform: Tensor, tensor: Tensor, lambd: float = 1.0, **kwargs: Any) -> Tensor:
    return -uniform.log() / lambd


def _multinomial(
    uniform: Tensor, input: Tensor, num_samples: int, replacement: bool = False, **kwargs: Any
) -> Tensor | None:
    if num_samples > 1 and not replacement:
        return None
    totals = _like(input, uniform).cumsum(-1)
    return torch.searchsorted(totals, uniform * totals[..., -1:])


Transform = Callable[..., Tensor | None]
# Each distribution, with its transform and the functions that it serves. Functions of one distribution share a stream.
# One without a transform can't be drawn row by row, and is followed only so that a report can name its line.
FUNCTIONS: list[tuple[str, Transform | None, list[tuple[Any, str]]]] = [
    ("uniform", lambda uniform, *_, **__: uniform, [(torch, "rand"), (torch, "rand_like")]),
    ("uniform", _uniform_in_place, [(Tensor, "uniform_")]),
    ("normal", lambda uniform, *_, **__: _normal(uniform), [(torch, "randn"), (torch, "randn_like")]),
    ("normal", _normal, [(torch, "normal")]),
    ("normal", lambda uniform, _, *args, **kwargs: _normal(uniform, *args, **kwargs), [(Tensor, "normal_")]),
    ("integer", _randint, [(torch, "randint")]),
    ("integer", _randint_like, [(torch, "randint_like")]),
    ("bernoulli", _bernoulli, [(torch, "bernoulli"), (Tensor, "bernoulli")]),
    ("bernoulli", _bernoulli_in_place, [(Tensor, "bernoulli_")]),
    ("exponential", _exponential_in_place, [(Tensor, "exponential_")]),
    ("multinomial", _multinomial, [(torch, "multinomial"), (Tensor, "multinomial")]),
    ("other", None, [(torch, "randperm"), (torch, "poisson")]),
]


class TorchNoise:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._private: dict[int, RandomSource] = {}  # for the program's own generators, by their seeds

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        for distribution, transform, functions in FUNCTIONS:
            for owner, name in functions:
                yield wrapped(owner, name, functools.partial(self.draw, distribution, transform))
        for owner in (torch, torch.random):
            yield wrapped(owner, "manual_seed", self.reseed)
            yield wrapped(owner, "get_rng_state", self._streams.bookmark)
            yield wrapped(owner, "set_rng_state", self._streams.rewind)

    def reseed(self, original: Any, seed: Any) -> Any:
        self._streams.reseed("torch", int(seed))
        return original(seed)

    def draw(self, distribution: str, transform: Transform | None, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the real function, and overwrite its result with the next rows of the calling line's stream."""
        if not self._streams.are_in_use:
            return original(*args, **kwargs)
        own = kwargs.get("generator")
        generator = own or default_generator(_device_of(args, kwargs))
        state = generator.get_state()
        drawn = original(*args, **kwargs)  # checks the arguments, and settles shape, dtype and device
        values = None
        if transform and _can_be_replaced(drawn):
            source = self._source(own, state)
            rows = self._streams.take(source, distribution, len(drawn) if drawn.ndim else None)
            if rows is None:
                return drawn
            values = transform(_uniform(rows.seed, rows.numbers, drawn), *args, **kwargs)
        if values is None:
            self._streams.left_alone()
            return drawn
        drawn.data.copy_(values)
        generator.set_state(state)  # or what else uses it would depend on the split
        if source.name == "generator" and _is_fresh(generator, state):
            torch.empty(1, device=generator.device).random_(generator=generator)  # to tell when it is seeded again
        return drawn

    def _source(self, generator: torch.Generator | None, state: Tensor) -> RandomSource:
        if generator is None or generator == torch.default_generator:
            return self._streams.sources["torch"]
        seed = generator.initial_seed()
        if seed not in self._private or _is_fresh(generator, state):
            self._private[seed] = RandomSource("generator", seed, is_programs_own=True)
        return self._private[seed]


def _is_fresh(generator: torch.Generator, state: Tensor) -> bool:
    """Return whether `state` is the one that the generator had just after it was seeded."""
    return torch.equal(state, torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state())


def _device_of(args: Any, kwargs: Any) -> torch.device:
    like = next((value.device for value in args if isinstance(value, Tensor)), None)
    return torch.device(kwargs.get("device") or like or torch.get_default_device())


def _uniform(seed: list[int], rows: Any, drawn: Tensor) -> Tensor:
    uniform = seeds.uniform(seed, rows, drawn.shape[1:])
    if drawn.is_floating_point():  # rounding must not reach 1
        uniform = uniform.clip(max=1 - torch.finfo(drawn.dtype).eps / 2)
    return torch.from_numpy(uniform).view(drawn.shape)


def _can_be_replaced(drawn: Tensor) -> bool:
    is_dense = is_plain(drawn) and drawn.layout == torch.strided
    return is_dense and not drawn.is_complex() and drawn.numel() <= MOST_NUMBERS
