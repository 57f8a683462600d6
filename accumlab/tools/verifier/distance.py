"""Pair the parameters of two runs, and measure how far apart their sketches are."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from accumlab._rounding import ERRORS
from accumlab.tools.verifier.runs import Parameter, Run, RunStep, Sketch

SKETCH_ROUNDING = 1e-6  # sketches of equal tensors may differ by this much, with another number of threads
# Rounding changes a gradient's direction far more than its length. So a change of length is a real factor if it is
# clearly above the tolerance, and the angle is not much larger than it.
CLEARLY_ABOVE, NOT_MUCH_LARGER = 1.25, 1.5
Which = Literal["gradient", "applied", "before", "after"]  # a sketch in a `Parameter`


class Tolerance(NamedTuple):
    """Limits for the relative error of a gradient."""

    same: float  # up to this, two gradients agree
    different: float  # above this, they differ
    precision: str
    is_given: bool  # by the user

    @property
    def is_half(self) -> bool:
        return self.precision in ("float16", "bfloat16")

    @classmethod
    def choose(cls, precisions: Iterable[str], given: float | None) -> "Tolerance":
        """Return the tolerance for the coarsest of these precisions, or the `given` one."""
        precision = max(ERRORS.keys() & precisions, key=list(ERRORS).index, default="float32")
        same, different = (given or max(error, SKETCH_ROUNDING) for error in ERRORS[precision])
        return cls(same, different, precision, given is not None)


class Distance(NamedTuple):
    error: float  # |candidate - reference| / |reference|
    ratio: float  # |candidate| / |reference|
    cosine: float

    @classmethod
    def between(cls, reference: Sketch, candidate: Sketch) -> "Distance":
        expected, got = norm(reference), norm(candidate)
        if expected == 0:
            return cls(math.inf, math.inf, 0.0) if got else cls(0.0, 1.0, 1.0)
        if not math.isfinite(expected + got):
            return cls(math.nan, math.nan, math.nan)
        cosine = float(reference @ candidate) / (expected * got) if got else 0.0
        return cls(norm(candidate - reference) / expected, got / expected, cosine)

    @property
    def angle(self) -> float:
        """The sine of the angle between the two: the part of the difference that no factor explains."""
        return math.sqrt(max(0.0, 1 - self.cosine**2)) if self.cosine > 0 else 1.0

    def is_rescaling(self, tolerance: Tolerance) -> bool:
        """Return whether the two point the same way, and differ in length by more than rounding could make them."""
        stretch = abs(self.ratio * self.cosine - 1)
        is_parallel = self.angle <= min(tolerance.different, NOT_MUCH_LARGER * stretch)
        return is_parallel and stretch > CLEARLY_ABOVE * tolerance.same


class Pair(NamedTuple):
    """One parameter in both runs."""

    name: str
    reference: Parameter
    candidate: Parameter

    @property
    def module(self) -> str:
        """The name of its layer, if it is a weight or a bias, and otherwise its own name."""
        path, _, last = self.name.rpartition(".")
        return path if path and last.startswith(("weight", "bias")) else self.name


class Pairing(NamedTuple):
    pairs: list[Pair]
    only_in_reference: list[str]  # those that have a gradient: a frozen parameter may be left out of an optimizer
    only_in_candidate: list[str]


def pair_up(reference: RunStep, candidate: RunStep, run: Run) -> Pairing:
    """Pair the parameters of two steps. If `run` trains several models, a parameter's name says which."""
    with_models = len(run.models) > 1

    def name(parameter: Parameter) -> str:
        return f"{parameter.model}.{parameter.path}" if with_models and parameter.model else parameter.path

    def names(parameters: Iterable[Parameter]) -> list[str]:
        return list(dict.fromkeys(name(each) for each in parameters if each.applied.any() and not each.turn))

    theirs, ours = reference.parameters, candidate.parameters
    order = counterparts(theirs, ours)
    pairs = [Pair(name(own), theirs[index], own) for own, index in zip(ours, order, strict=True) if index is not None]
    # A line search that goes another way meets other weights, and its later gradients can't be compared.
    diverged = [pair.reference.turn for pair in pairs if not are_equal(pair.reference.before, pair.candidate.before)]
    pairs = [pair for pair in pairs if pair.reference.turn < min(filter(None, diverged), default=math.inf)]
    only_theirs = names(theirs[index] for index in sorted(set(range(len(theirs))) - set(order)))
    return Pairing(pairs, only_theirs, names(own for own, index in zip(ours, order, strict=True) if index is None))


def counterparts(reference: Sequence[Parameter], candidate: Sequence[Parameter]) -> list[int | None]:
    """Return for each of the candidate's parameters the index of the reference's: by name, or else by position.

    A closure gives a parameter several gradients in one step, which are paired in order.
    """
    waiting: dict[tuple[object, ...], list[int]] = {}
    for index, each in enumerate(reference):
        waiting.setdefault((each.model, each.path, each.shape), []).append(index)
    matches = (waiting.get((each.model, each.path, each.shape)) for each in candidate)
    by_name = [indices.pop(0) if indices else None for indices in matches]
    shapes_agree = all(theirs.shape == ours.shape for theirs, ours in zip(reference, candidate, strict=False))
    if None in by_name and shapes_agree and len(candidate) <= len(reference):
        return list(range(len(candidate)))
    return by_name


def modules_of(pairs: Iterable[Pair]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(pair.module for pair in pairs))


def both_sides(pairs: Sequence[Pair], which: Which = "gradient") -> tuple[Sketch, Sketch]:
    """Return the reference's sketches as one vector, and the candidate's as another."""
    theirs = np.concatenate([[], *(getattr(pair.reference, which) for pair in pairs)])
    return theirs, np.concatenate([[], *(getattr(pair.candidate, which) for pair in pairs)])


def distance_of(pairs: Sequence[Pair], which: Which = "gradient") -> Distance:
    return Distance.between(*both_sides(pairs, which))


def norm(sketch: Sketch) -> float:
    return float(np.linalg.norm(sketch))


def are_equal(reference: Sketch, candidate: Sketch, allowance: float = 0.0) -> bool:
    """Return whether two sketches are within rounding and `allowance`. A mask's infinities equal themselves."""
    finite = np.isfinite(reference)
    if not np.array_equal(finite, np.isfinite(candidate)):
        return False
    gap = norm(candidate[finite] - reference[finite])
    return gap <= np.nan_to_num(allowance) + SKETCH_ROUNDING * norm(reference[finite])
