"""Measure a step's gradient against the reference's, as a whole and parameter by parameter, and say how it is off."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from accumlab._text import listed
from accumlab.tools.verifier.distance import Distance, Pair, Tolerance, Which, both_sides, distance_of, modules_of, norm

TOLERANCES_ALONE = 10  # one parameter's error must be this many tolerances, as it has fewer numbers to average over
ROUNDINGS_APART = 10  # a gap must be this many times the measured rounding error to be real, as that error varies
LAYER_FLOOR = 0.01  # a parameter's error is measured against at least this share of its layer's mean gradient
MODEL_FLOOR = 0.001  # and against this share of the model's, if the layer's gradient is zero in the reference
# A gradient that is only rounding is within this many epsilons of zero, and two of them are at least at this angle.
NOISE_EPSILONS, NOISE_ANGLE = 100, 0.1
ONE_LENGTH = 10  # gradients whose lengths are within this many tolerances at every step were clipped to one limit
SIMILAR_NORM = 1.5  # a ratio of norms below this would say little, so a report gives the error instead
FOUR_DECIMALS_BELOW = 1.01  # two decimals would print such a factor as 1.00
ANGLE_OF_A_FACTOR = 0.02  # a report calls a change of length a plain factor if the angle is under this share of it
Extent = Literal["a part", "the whole", "every parameter"]  # the last if all are off by one factor


class Measurement(NamedTuple):
    """If the gradients neither agree nor differ, their error is one that rounding may or may not explain."""

    distance: Distance
    errors: dict[str, float]  # by module
    wrong: list[Pair]  # worst first
    agrees: bool
    differs: bool


def measure(
    pairs: Sequence[Pair], tolerance: Tolerance, rounding: Mapping[str, float], which: Which = "gradient"
) -> Measurement:
    """`rounding` has how far rounding alone moves each parameter's gradient, if that has been measured."""
    distance = distance_of(pairs, which)
    errors, is_one_far = [], False
    by_module: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # the gap, and the scale
    for pair, scale in zip(pairs, _scales(pairs, tolerance, which), strict=True):
        gap = norm(getattr(pair.candidate, which) - getattr(pair.reference, which))
        errors.append(error := _share(gap, scale))
        is_one_far |= error > TOLERANCES_ALONE * tolerance.same and gap > ROUNDINGS_APART * rounding.get(pair.name, 0.0)
        if gap or scale and pair.reference.gradient.any():
            by_module[pair.module] = np.hypot(by_module[pair.module], [gap, scale])
    ranked = sorted(zip(errors, pairs, strict=True), key=lambda entry: -np.nan_to_num(entry[0], nan=math.inf))
    wrong = [pair for error, pair in ranked if not error <= tolerance.same]
    module_errors = {module: _share(*total.tolist()) for module, total in by_module.items()}
    differs = not distance.error <= tolerance.different or distance.is_rescaling(tolerance) or is_one_far
    return Measurement(distance, module_errors, wrong, distance.error <= tolerance.same and not differs, differs)


def _scales(pairs: Sequence[Pair], tolerance: Tolerance, which: Which) -> list[float]:
    """Return each gradient's own norm, but no less than a share of what is usual in its layer.

    Some gradients are zero in theory, such as that of an attention key's bias, and so are all rounding. In half
    precision, all that are small are.
    """
    totals: dict[tuple[str, str | None], np.ndarray] = defaultdict(lambda: np.zeros(2))  # squared norms, and numbers
    for pair in pairs:
        if size := norm(getattr(pair.reference, which)):
            for module in (pair.module, None):
                totals[pair.reference.model, module] += size**2, math.prod(pair.reference.shape)
    usual = {key: math.sqrt(squares / numbers) for key, (squares, numbers) in totals.items()}

    def floor(pair: Pair) -> float:
        in_its_model = usual.get((pair.reference.model, None), 0.0)
        in_its_layer = usual.get((pair.reference.model, pair.module), 0.0)
        each = in_its_model if tolerance.is_half else LAYER_FLOOR * in_its_layer or MODEL_FLOOR * in_its_model
        return each * math.sqrt(math.prod(pair.reference.shape))

    return [max(norm(getattr(pair.reference, which)), floor(pair)) for pair in pairs]


def _share(gap: float, scale: float) -> float:
    return gap / scale if scale else math.inf if gap else 0.0


def is_only_rounding(pairs: Sequence[Pair], distance: Distance) -> bool:
    """Return whether both gradients are zero in theory and point anywhere, as when a student is its teacher's copy."""
    weights = max(1.0, norm(both_sides(pairs, "before")[0]))
    noise = NOISE_EPSILONS * min(float(np.finfo(np.float32).eps), *(pair.reference.epsilon for pair in pairs))
    # Gradient times weights is how far the loss would move if every weight were doubled.
    return distance.angle > NOISE_ANGLE and all(norm(side) * weights < noise for side in both_sides(pairs))


def hidden_factor(steps: Sequence[Sequence[Pair]], tolerance: Tolerance) -> float | None:
    """Return the factor between the two gradients before code that clips by hand gave them one length, if any."""
    read = [[pair for pair in pairs if pair.reference.norms_read and pair.candidate.norms_read] for pairs in steps]
    lengths = [math.hypot(*(pair.reference.norms_read[-1] for pair in pairs)) for pairs in read]
    if not read or not read[0] or max(lengths) > min(lengths) * (1 + ONE_LENGTH * tolerance.same):
        return None
    largest = max(read[0], key=lambda pair: pair.reference.norms_read[-1])
    sides = largest.reference.norms_read, largest.candidate.norms_read
    theirs, ours = ([size for size in sizes if size and size != sizes[-1]] for sizes in sides)  # before the clip
    is_matched = any(math.isclose(one, other, rel_tol=tolerance.same) for one in theirs for other in ours)
    return ours[-1] / theirs[-1] if theirs and ours and not is_matched else None


def in_words(pairs: Sequence[Pair], measurement: Measurement, tolerance: Tolerance) -> tuple[str, Extent]:
    """Return how a gradient differs, in words, and how much of it those words are about."""
    distance, wrong = measurement.distance, modules_of(measurement.wrong)
    if math.isnan(distance.error):
        return "the gradient is not finite in one run only", "the whole"
    if distance.ratio in (0, math.inf):
        return f"the {'reference' if distance.ratio else 'candidate'}'s gradient is all zero", "the whole"
    right = [pair for pair in pairs if not distance_of([pair]).error > tolerance.same]
    right = [pair for pair in right if pair.reference.gradient.any() and pair.module not in wrong]
    if right and 0 < len(wrong) <= max(3, len(modules_of(right))):  # a list names three
        size = _size(distance_of(measurement.wrong), tolerance)
        return f"only {listed(wrong)} {'differs' if len(wrong) == 1 else 'differ'}: {size}", "a part"
    if _is_a_factor(distance, tolerance):
        return f"every gradient is {_size(distance, tolerance)}", "every parameter"
    return f"the gradient is {_size(distance, tolerance)}", "the whole"


def _is_a_factor(distance: Distance, tolerance: Tolerance) -> bool:
    is_nearly = distance.is_rescaling(tolerance) and distance.angle < ANGLE_OF_A_FACTOR * abs(distance.ratio - 1)
    return distance.angle <= tolerance.same or is_nearly


def _size(distance: Distance, tolerance: Tolerance) -> str:
    ratio = distance.ratio
    if ratio in (0, math.inf):
        return "zero in one run only"
    factor = max(ratio, 1 / ratio)
    size = f"{factor:.{2 if factor > FOUR_DECIMALS_BELOW else 4}f}× too {'large' if ratio > 1 else 'small'}"
    if _is_a_factor(distance, tolerance):
        return size
    if factor < SIMILAR_NORM:
        size = f"off by {100 * distance.error:.3g}% of its norm"
    return f"{size}, at an angle of {math.degrees(math.acos(max(-1.0, min(1.0, distance.cosine)))):.3g}°"
