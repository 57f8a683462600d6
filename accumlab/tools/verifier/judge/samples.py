"""Decide whether a step of each run took the same samples, and whether those met the same random numbers.

The rows of both runs' inputs are numbered, so that rows that are the same sample get the same number. Nothing says
which axis is the batch, or what the padding is, so each plausible *reading* is tried in turn.
"""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Literal, TypeVar

import numpy as np

from accumlab.tools.verifier.runs import Dealing, Draw, Input, Run, RunStep

T = TypeVar("T")
# With "by role", a model that is called for each of several roles, such as real and fake, has each in order.
# With "shifted", the order is the same, but padding may have moved a sample along its row.
Order = Literal["the same", "by role", "shifted", "other"]
Channel = list[list[Input]]  # one argument of one model: by rank, in the order of the calls
MOST_PAIRINGS = 16  # of arguments that are tried, if the runs have no argument's name in common
_ENTRY = re.compile(r"^([^.]*\.[^.]+(?:\.\D[^.]*)*)\.(\d+)(?=\.|$)")  # the first index below an argument
Axis = int | None  # None takes a whole tensor for one sample
AXES: list[tuple[Axis, Axis]] = [(0, 0), (1, 1), (0, None), (None, 0)]
# How far one sample's fingerprints may be apart, as a share of its length. The second is for an input that comes out
# of a frozen model in half precision.
TIGHT, LOOSE = 1e-5, 2e-2
MANY_TOKENS = 16  # two steps with this many different tokens don't have the same number of each by chance


@dataclass(frozen=True)
class Samples:
    """How the samples of one step compare."""

    are: Literal["the same", "others", "another number", "unseen"]
    channel: str = ""
    counts: tuple[int, int] | None = None  # the reference's and the candidate's
    repeats: tuple[int, int] = (1, 1)  # how often each sample went through the model
    order: Order = "other"


class Reading:
    """One way to read the inputs as rows, and how the two runs' rows then compare."""

    def __init__(self, reference: list[list[int]], candidate: list[list[int]], is_uniform: bool, may_be_shifted: bool):
        self.reference, self.candidate = reference, candidate  # for each input, its rows' numbers
        self.is_uniform = is_uniform  # all rows have one shape
        self.may_be_shifted = may_be_shifted  # by padding on the left
        theirs, ours = Counter(_flat(reference)), Counter(_flat(candidate))
        # A loop may pass each sample several times, as a gradient cache does. That is divided out.
        self.repeats = math.gcd(*theirs.values()), math.gcd(*ours.values())
        theirs = Counter({row: times // self.repeats[0] for row, times in theirs.items()})
        ours = Counter({row: times // self.repeats[1] for row, times in ours.items()})
        self.counts = theirs.total(), ours.total()
        self.overlap = (theirs & ours).total() / min(self.counts)
        has_uneven_passes = theirs.keys() == ours.keys() and len(theirs) == self.counts[0]
        self.is_same = theirs == ours or has_uneven_passes


def regular_channels(runs: Iterable[Run]) -> set[str]:
    """Return the arguments that come in batches of one size, and a last one. Packed tokens and graphs don't."""
    inputs = [(run.role, given) for run in runs for step in run.steps for given in step.inputs]
    unpacked = {given.channel for _, given in inputs if given.shape[0] > 1}
    sizes: dict[tuple[str, str], set[int]] = defaultdict(set)
    for role, given in inputs:
        sizes[given.channel, role].add(given.shape[0] if given.channel in unpacked else math.prod(given.shape))
    return {channel for channel, _ in sizes} - {channel for (channel, _), seen in sizes.items() if len(seen) > 2}


def compare_samples(reference: Sequence[RunStep], candidate: Sequence[RunStep], regular: set[str]) -> Samples:
    """Compare the samples of one step, whatever their order, rank and padding. Each run has one for each rank."""
    # A list has an entry for each sample, as a detector's images do, if its length follows the split.
    lengths = _list_lengths(reference), _list_lengths(candidate)
    listed = {name for name in lengths[0].keys() & lengths[1].keys() if lengths[0][name] != lengths[1][name]}
    # An argument is data if it looks so in any call: a few samples' lengths or labels can look like a mask by chance.
    inputs = (_as_sample(given, listed) for step in [*reference, *candidate] for given in step.inputs)
    data = {given.channel for given in inputs if not _is_structure(given)}
    theirs, ours = _channels(reference, listed, data), _channels(candidate, listed, data)
    dealings = reference[0].dealing, candidate[0].dealing

    def compare(their_name: str, our_name: str) -> Samples:
        samples = _compare_channel(theirs[their_name], ours[our_name], dealings, regular)
        sides = (theirs[their_name], reference), (ours[our_name], candidate)
        return _per_role(samples, {len(calls[0]) / max(1, ranks[0].backwards) for calls, ranks in sides})

    found = [compare(name, name) for name in theirs if name in ours]
    if not found:  # the two call their models in different ways
        found = [compare(*names) for names in itertools.islice(itertools.product(theirs, ours), MOST_PAIRINGS)]
        found = [samples for samples in found if samples.are == "the same"] or found[:1]
    return next((each for each in found if each.are != "the same"), found[0]) if found else Samples("unseen")


def _per_role(samples: Samples, roles: set[float]) -> Samples:
    """Count two rows as one sample if each backward follows two calls, as for a question and its answer."""
    if len(roles) > 1 or samples.counts is None or samples.repeats != (1, 1):
        return samples
    (theirs, ours), (each,) = samples.counts, roles
    if each < 2 or each % 1 or theirs % each or ours % each:
        return samples
    return replace(samples, counts=(int(theirs / each), int(ours / each)))


def _channels(ranks: Sequence[RunStep], listed: set[str], data: set[str]) -> dict[str, Channel]:
    channels: dict[str, Channel] = defaultdict(lambda: [[] for _ in ranks])
    for rank, step in enumerate(ranks):
        for _, call in itertools.groupby(sorted(step.inputs, key=attrgetter("call")), attrgetter("call")):
            for given in _with_samples([_as_sample(given, listed) for given in call], data):
                channels[given.channel][rank].append(given)
    return dict(channels)


def _with_samples(arguments: list[Input], data_channels: set[str]) -> list[Input]:
    """Return the arguments that have a row for each sample. Masks, positions and offsets follow the split."""
    data = [given for given in arguments if given.channel in data_channels] or arguments[:1]
    return [given for given in data if given.shape[0] == data[0].shape[0]]


def _is_structure(given: Input) -> bool:
    """Return whether an argument looks like a mask, offsets or positions."""
    numbers = given.integers
    if numbers is None:
        return given.is_two_valued
    if ((numbers == numbers.min()) | (numbers == numbers.max())).all():
        return True
    rises = np.diff(numbers, axis=-1)
    if numbers.ndim == 1:
        return bool(numbers[0] == 0 and (rises >= 0).all())
    return bool((numbers[..., 0] <= 1).all() and ((rises == 1) | (numbers[..., 1:] <= 1)).all())


def _compare_channel(theirs: Channel, ours: Channel, dealings: tuple[Dealing, Dealing], regular: set[str]) -> Samples:
    reference, candidate = _flat(theirs), _flat(ours)
    name = candidate[0].channel
    tried = []
    for reading in _readings(reference, candidate):
        if reading.is_same:
            orders = _order(theirs, reading.reference, dealings[0]), _order(ours, reading.candidate, dealings[1])
            return Samples("the same", name, reading.counts, reading.repeats, _likeness(reading, *orders))
        tried.append(reading)
    if _have_the_same_tokens(reference, candidate):
        return Samples("the same", name)
    # Of readings with equal overlap the first is taken, because the batch is usually the first axis.
    best = max(tried, key=lambda reading: (reading.overlap, reading.is_uniform and not reading.overlap), default=None)
    if best is None or not (best.overlap or best.is_uniform):
        return Samples("others", name)
    is_miscount = best.counts[0] != best.counts[1] and (best.overlap == 1 or name in regular)
    return Samples("another number" if is_miscount else "others", name, best.counts, best.repeats)


def _order(channel: Channel, rows: list[list[int]], dealing: Dealing) -> list[int]:
    """Return the samples in the order in which they met a stream's rows."""
    remaining = iter(rows)
    ranks = [list(itertools.islice(remaining, len(calls))) for calls in channel]
    merged = _flat(_in_turn(ranks)) if dealing == "by batch" else _in_turn([_flat(calls) for calls in ranks])
    return list(dict.fromkeys(merged))


def _likeness(reading: Reading, theirs: list[int], ours: list[int]) -> Order:
    if theirs == ours:
        return "shifted" if reading.may_be_shifted else "the same"
    place = {row: index for index, row in enumerate(ours)}
    calls = [[place[row] for row in dict.fromkeys(call)] for call in reading.reference]
    return "by role" if len(calls) > 1 and all(call == sorted(call) for call in calls) else "other"


def _in_turn(ranks: list[list[T]]) -> list[T]:
    return [item for turn in itertools.zip_longest(*ranks) for item in turn if item is not None]


def _flat(lists: Iterable[list[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(lists))


def _as_sample(given: Input, listed: set[str]) -> Input:
    """Turn an entry of a list of samples into a batch of one, in a channel that all the entries share."""
    entry = _ENTRY.match(given.channel)
    if not entry or entry[1] not in listed:
        return given
    lone = replace(given, channel=entry[1] + given.channel[entry.end() :], shape=(1, *given.shape))
    if given.integers is not None:
        return replace(lone, integers=given.integers[None])
    whole = given.fingerprints[None]
    return replace(lone, fingerprints={0: whole}, unpadded=whole)


def _list_lengths(ranks: Sequence[RunStep]) -> dict[str, int]:
    lengths: dict[str, int] = defaultdict(int)
    for given in (given for step in ranks for given in step.inputs):
        if entry := _ENTRY.match(given.channel):
            lengths[entry[1]] = max(lengths[entry[1]], int(entry[2]) + 1)
    return lengths


def unequal_draws(reference: Sequence[RunStep], candidate: Sequence[RunStep], samples: Samples) -> str:
    """Return a clause that says where one step's random numbers differed between the runs, or nothing."""
    places = []
    finer = len(candidate) * candidate[0].backwards - len(reference) * reference[0].backwards
    for key in dict.fromkeys(key for step in [*candidate, *reference] for key in _active(step, lined_up=True)):
        theirs, ours = ([step.draws[key] for step in side if key in step.draws] for side in (reference, candidate))
        if not (theirs and ours and _line_up(theirs, ours, samples, finer)):
            places.append([*ours, *theirs][0].place)
    loose = [_active(side[0], lined_up=False).values() for side in (candidate, reference)]
    moved = sorted({name for step in [*reference, *candidate] for name in step.moved})
    apart = [name for name in moved if reference[0].random_states[name] != candidate[0].random_states[name]]
    if apart or _calls(loose[0]) != _calls(loose[1]):
        places += [draw.place for side in loose for draw in side]
    if not places and not apart:
        return ""
    where = f"at {', '.join(list(dict.fromkeys(places))[:3])}" if places else f"from {apart[0]}'s global generator"
    return f"random numbers drawn {where} could not be made the same in both runs"


def _active(step: RunStep, lined_up: bool) -> dict[str, Draw]:
    return {key: draw for key, draw in step.draws.items() if draw.is_active and draw.is_drawn_by_row == lined_up}


def _calls(draws: Iterable[Draw]) -> int:
    return sum(draw.calls for draw in draws)


def _line_up(theirs: Sequence[Draw], ours: Sequence[Draw], samples: Samples, finer: int) -> bool:
    """Return whether each sample got the same rows of a stream. The candidate has `finer` more micro-batches."""
    seeds = [set().union(*(draw.seeds for draw in side)) for side in (theirs, ours)]
    if seeds[0] != seeds[1] or len(seeds[0]) > 1:  # each sample has a seed of its own
        return seeds[0] == seeds[1]
    one, other = theirs[0], ours[0]
    is_before_the_split = one.calls == other.calls == 1 and not one.is_dealt and not other.is_dealt
    if one.rows_used == other.rows_used and (is_before_the_split or not one.is_per_sample):
        return True
    if not _meets_samples_in_order(one, samples):
        return False
    if one.rows_used != other.rows_used:
        # A loop that fetches ahead takes more rows with larger batches. One draw a micro-batch would take fewer.
        is_ahead_of_forward = one.rows_used_at_forward == other.rows_used_at_forward > 0
        return is_ahead_of_forward or (one.is_for_data and (one.rows_used - other.rows_used) * finer > 0)
    # If a sample draws several rows, as after `x.repeat(3, 1)`, they match only if both runs make the same calls.
    has_a_row_each = samples.counts is not None and one.rows_used - one.rows_used_before <= samples.counts[0]
    calls = [_calls(side if side[0].is_dealt else side[:1]) for side in (theirs, ours)]
    return has_a_row_each or calls[0] == calls[1]


def _meets_samples_in_order(draw: Draw, samples: Samples) -> bool:
    if samples.order == "by role":
        return not draw.is_in_forward
    return samples.order == "the same" or (samples.order == "shifted" and draw.is_for_data)


def _readings(reference: Sequence[Input], candidate: Sequence[Input]) -> Iterator[Reading]:
    inputs = [*reference, *candidate]
    for theirs, ours in AXES:
        axes = [theirs] * len(reference) + [ours] * len(candidate)
        if not all(map(_has_axis, inputs, axes)):
            continue
        shapes = set(map(_row_shape, inputs, axes))
        if len(set(map(len, shapes))) > 1:
            continue
        counts = [1 if axis is None else given.shape[axis] for given, axis in zip(inputs, axes, strict=True)]
        boundary, is_uniform = sum(counts[: len(reference)]), len(shapes) == 1
        for numbers, may_be_shifted in _numberings(inputs, axes, boundary, is_uniform):
            parts = [part.tolist() for part in np.split(numbers, np.cumsum(counts)[:-1])]
            yield Reading(parts[: len(reference)], parts[len(reference) :], is_uniform, may_be_shifted)


def _have_the_same_tokens(reference: Sequence[Input], candidate: Sequence[Input]) -> bool:
    """Return whether each token but the padding comes as often in both. One run may pack what the other pads."""
    sides = [[each.integers.ravel() for each in side if each.integers is not None] for side in (reference, candidate)]
    if not all(sides):
        return False
    theirs, ours = (Counter(np.concatenate(side).tolist()) for side in sides)
    return len(theirs) >= MANY_TOKENS and len((theirs - ours) + (ours - theirs)) <= 1


def _has_axis(given: Input, axis: Axis) -> bool:
    return axis in given.fingerprints if given.integers is None else (axis or 0) < len(given.shape)


def _row_shape(given: Input, axis: Axis) -> tuple[int, ...]:
    return tuple(size for index, size in enumerate(given.shape) if index != axis)


def _numberings(
    inputs: list[Input], axes: list[Axis], boundary: int, is_uniform: bool
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield ways to number the rows, each with whether it lets a sample lie at another place in its row."""
    if all(given.integers is None for given in inputs):
        fingerprints = np.concatenate([given.fingerprints[axis] for given, axis in zip(inputs, axes, strict=True)])
        yield (tight := _clusters(fingerprints, TIGHT)), False
        loose = _clusters(fingerprints, LOOSE)
        if len(set(loose[:boundary])) == len(set(tight[:boundary])):  # it still tells the samples apart
            yield loose, False
        if not is_uniform and set(axes) == {0}:
            sums = np.concatenate([given.unpadded for given in inputs if given.unpadded is not None])
            yield _clusters(sums, TIGHT), True
    elif all(given.integers is not None for given in inputs):
        rows = [row for given, axis in zip(inputs, axes, strict=True) for row in _integer_rows(given, axis)]
        yield _numbered([row.tobytes() for row in rows]), False
        for padding in [] if is_uniform else _likely_padding(rows):
            keys = [row[row != padding].tobytes() for row in rows]
            is_on_the_left = any((row[:2] == padding).all() for row in rows)
            yield _numbered(keys), is_on_the_left
            trimmed = _trimmed(keys[:boundary], keys[boundary:]) + _trimmed(keys[boundary:], keys[:boundary])
            yield _numbered(trimmed), is_on_the_left


def _clusters(fingerprints: np.ndarray, tolerance: float) -> np.ndarray:
    """Split the rows at each gap in one column, and then those groups in the next."""
    labels = np.zeros(len(fingerprints), dtype=np.int64)
    for column in fingerprints.T:
        order = np.lexsort((column, labels))
        is_gap = (np.diff(labels[order]) != 0) | (np.diff(column[order]) > tolerance * fingerprints[order[1:], -1])
        labels[order] = np.concatenate([[0], np.cumsum(is_gap)])
    return labels


def _integer_rows(given: Input, axis: Axis) -> np.ndarray:
    assert given.integers is not None
    rows = given.integers[None] if axis is None else np.moveaxis(given.integers, axis, 0)
    return rows.reshape(len(rows), -1)


def _likely_padding(rows: list[np.ndarray]) -> list[int]:
    ends = [Counter(int(row[end]) for row in rows).most_common(2) for end in (-1, 0)]
    return list(dict.fromkeys(value for commonest in ends for value, _ in commonest))


def _trimmed(keys: list[bytes], others: list[bytes]) -> list[bytes]:
    """Drop a row's last or first token where that finds its match: `tokens[:, :-1]` cuts only the longest rows."""
    known, token = set(others), np.dtype(np.int64).itemsize
    return [next((form for form in (key, key[:-token], key[token:]) if form in known), key) for key in keys]


def _numbered(keys: list[bytes]) -> np.ndarray:
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
