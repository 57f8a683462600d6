"""What several rules need to know: the windows of each step, and what became of the backward calls at each line."""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from statistics import mode

from accumlab.losses.terms import Factor, Term
from accumlab.tools.checker.log import Log, RankStep
from accumlab.trace.log import Backward, Edit, Excuse, Rescale, Step, grouped
from accumlab.trace.places import Place, Site

# Clearing before at least this share of the steps is part of the loop. Below it, the loop may skip batches on purpose.
REGULAR_SHARE = 0.75
NO_STEP = 0  # in place of a step's clock

WEIGHT_TOLERANCE = 0.01  # weights add up to 1 within this share, which allows for constants rounded to half precision
EXACTLY = 1e-6  # a constant in float32 is this close to the number that the author wrote
SAME_ON_RANKS = 1e-7  # after an all-reduce the ranks hold the same bits, so this allows only for rounding in a sum
# Weights also move for other reasons than a step (max_norm, say), so updates by hand must be stale this many times.
STALE_BY_HAND, STALE_BESIDE_AN_OPTIMIZER = 3, 9

Series = list[Term]  # the same term from every micro-batch


@dataclass
class History:
    """What became of the backward calls at one place in the code."""

    windows: dict[int, list[Backward]] = field(default_factory=dict)  # stepped calls, by the clock of their step
    cleared: dict[int, list[Backward]] = field(default_factory=dict)  # cleared calls, by the clock of the next step

    @property
    def usual(self) -> int:
        """The usual number of these calls in a step."""
        return mode(map(len, self.windows.values()))

    @property
    def cleared_inside(self) -> list[list[Backward]]:
        """The calls that were cleared in the middle of a window, without skipped windows and epochs' left-overs."""
        cleared = {clock: calls for clock, calls in self.cleared.items() if clock != NO_STEP}
        if self._is_regular(list(cleared.values())):
            return list(cleared.values())
        usual = self.usual if cleared else 0
        completes_a_window = [
            calls for clock, calls in cleared.items() if len(calls) + len(self.windows[clock]) == usual
        ]
        return [calls for calls in completes_a_window if not calls[-1].read]

    def _is_regular(self, cleared: list[list[Backward]]) -> bool:
        if len(cleared) < max(2, REGULAR_SHARE * len(self.windows)):
            return False
        sizes = [len(calls) for calls in cleared]
        is_regular = sizes.count(mode(sizes)) >= REGULAR_SHARE * len(sizes)
        if self.usual > 1:
            return is_regular and not self._adds_up()
        return is_regular or not any(call.read for calls in cleared for call in calls)

    def _adds_up(self) -> bool:
        """Return whether the stepped calls have all the weight, so that the others were meant to be cleared."""
        usual = self.usual
        window = next(calls for calls in self.windows.values() if len(calls) == usual)
        return any(close(term.weight * usual, 1) for term in window[0].terms)


@lru_cache(maxsize=1)  # several rules share it, and none may change it
def histories(log: Log) -> dict[Site, History]:
    """Return the history of each place whose gradient is stepped at least sometimes."""
    found: dict[Site, History] = defaultdict(History)
    calls = list(log.events(Backward))
    for call in calls:
        if call.stepped_by:
            found[call.site].windows.setdefault(min(call.stepped_by.values()), []).append(call)
    clocks = {site: sorted(history.windows) for site, history in found.items()}
    edited = {step.clock for step in log.events(Step) if step.changes_of(Edit)}
    for call in calls:
        if call.site in found and call.unused and call.cleared_at and not call.reaches_input:
            own = clocks[call.site]
            place = bisect(own, call.clock)
            following = own[place] if place < len(own) else NO_STEP
            if following not in edited:  # else it may have been put back
                found[call.site].cleared.setdefault(following, []).append(call)
    return dict(found)


@dataclass
class Window:
    """The micro-batches that one piece of code gave to one step."""

    step: Step
    calls: list[Backward]
    series: list[Series]
    lengths: set[int]  # the numbers that the author might rightly have divided by
    ranks: int = 1  # how many ranks' terms are in `series`; their gradients were averaged
    is_whole: bool = True  # False if other ranks added terms that aren't known here

    @cached_property
    def length(self) -> int:
        """The number of micro-batches on one rank."""
        return math.ceil(max(map(len, self.series)) / self.ranks) if self.series else len(self.calls)

    @property
    def loss_place(self) -> Place:
        return self.calls[0].loss_place

    @property
    def terms(self) -> list[Term]:
        return [term for series in self.series for term in series]

    @property
    def is_split(self) -> bool:
        return self.length > 1 or self.ranks > 1

    @property
    def is_separate(self) -> bool:
        """Whether each call had a forward pass of its own."""
        return all(earlier[1] < later[0] for earlier, later in pairwise(sorted(call.nodes for call in self.calls)))

    @cached_property
    def rescaling(self) -> tuple[Factor, ...] | None:
        """What `.grad` was multiplied by after the window. None if more than that was done to it."""
        if self.step.changes_of(Edit) or self.step.is_rescaled_unevenly(self.calls[-1]):
            return None
        return tuple(Factor(rescale.factor, True) for rescale in self.step.changes_of(Rescale))


def close(a: float, b: float, tolerance: float = WEIGHT_TOLERANCE) -> bool:
    return math.isclose(a, b, rel_tol=tolerance)


@lru_cache(maxsize=1)  # several rules share it, and none may change it
def windows_by_site(log: Log) -> dict[Site, list[Window]]:
    """Return the windows at each place in the code.

    Steps that another rule has found at fault are left out, so that one cause gives one finding. If the user
    ignores that finding, they are judged like any other.
    """
    found = defaultdict(list)
    cleared = {site for site, history in histories(log).items() if history.cleared_inside}
    spoilt = set() if "lost-grad" in log.ignored else cleared
    stale = stale_steps(log)
    for step in log.events(Step):
        is_stale = step.optimizer in stale
        faults = {"double-counted": repeats(step), "stale-grad": is_stale, "lost-grad": step.partly_cleared}
        is_faulty = any(found for kind, found in faults.items() if kind not in log.ignored)
        if is_faulty or not step.complete or weights_moved_in(step):
            continue
        groups = groups_of(step)
        lengths = {sum(map(len, groups)), *map(len, groups)}
        for own in groups:
            if own[0].site not in spoilt:
                window = Window(step, own, _series(call.terms for call in own), lengths)
                found[own[0].site].append(_with_other_ranks(window, log, len(groups) == 1))
    return found


def weights_moved_in(step: Step) -> bool:
    """Return whether the weights changed outside any optimizer between two of the step's backward calls."""
    return any(call.excuse is Excuse.MOVED_WEIGHTS for call in step.calls[:-1])


def _is_empty(call: Backward) -> bool:
    """Return whether the loss was multiplied by 0, as a rank does to join an all-reduce."""
    return bool(call.terms) and not any(term.weight for term in call.terms)


def signature_of(call: Backward) -> tuple[object, ...]:
    """Return what similar losses have in common: the parameters that they reach, and their reductions."""
    return frozenset(call.leaves), *(term.op for term in call.terms)


def groups_of(step: Step) -> list[list[Backward]]:
    """Sort a step's backward calls into windows."""
    calls = [call for call in step.calls if not call.is_exact and not _is_empty(call)]
    by_site = grouped(calls, lambda call: call.site)
    groups = [part for group in by_site.values() for part in _by_model(group)]
    if len(groups) < 2 or len(set(map(signature_of, calls))) > 1:
        return groups
    # Micro-batches written out line by line, or all but the last under no_sync. Two could be a real and a fake batch.
    written_out = all(len(group) == 1 for group in groups[1:])
    if written_out and (len(calls) > 2 or close(sum(term.weight for call in calls for term in call.terms), 1)):
        return [calls]
    return groups


def _by_model(calls: list[Backward]) -> list[list[Backward]]:
    """Sort one line's calls by model, since a helper may serve several. Calls that share a parameter stay together."""
    if set(calls[0].leaves).intersection(*{call.leaves for call in calls}):
        return [calls]
    return list(grouped(calls, lambda call: frozenset(call.leaves)).values())


def _series(calls: Iterable[Sequence[Term]]) -> list[Series]:
    """Match up the terms of several backward calls, by their operation and their order."""
    series = defaultdict(list)
    for terms in calls:
        position: Counter[str] = Counter()
        for term in terms:
            position[term.op] += term.series is None
            if term.weight:
                series[term.op, position[term.op]].append(term)
    return list(series.values())


def _with_other_ranks(window: Window, log: Log, is_alone: bool) -> Window:
    """Add the other ranks' terms, if their gradients were averaged and this is the step's only window."""
    if log.world_size == 1:
        return window
    by_rank = [rank[window.step.number] for rank in log.ranks if window.step.number in rank]
    if is_alone and len(by_rank) == log.world_size and ranks_agree(by_rank, "weights_before", "gradient"):
        window.series = _series(terms for step in by_rank for terms in step.losses)
        window.ranks = log.world_size
    else:
        window.is_whole = False
    return window


def repeats(step: Step) -> tuple[Backward, Backward, list[int]] | None:
    """Return two calls that put the same term into the same parameter, and how often each term got there."""
    for group in (group for group in step.groups if len(group) > 1):
        by_term = defaultdict(list)
        for call in group:
            for term in call.terms:
                if term.weight:
                    by_term[term.identity].append(call)
        for calls in by_term.values():
            if len(calls) > 1:
                return calls[0], calls[1], [len(calls) for calls in by_term.values()]
    return None


def stale_steps(log: Log) -> dict[int | None, list[Step]]:
    """Return, for each optimizer, the steps that used gradient which an earlier step had used."""
    steps = list(log.events(Step))
    optimized = frozenset().union(*{step.leaves for step in steps if step.optimizer is not None})
    stale = grouped((step for step in steps if step.stale), lambda step: step.optimizer)
    if by_hand := stale.get(None):
        needed = STALE_BESIDE_AN_OPTIMIZER if by_hand[0].leaves & optimized else STALE_BY_HAND
        if len(by_hand) < needed:
            del stale[None]
    return stale


def ranks_agree(steps: Sequence[RankStep], *fields: str) -> bool:
    """Return whether these fields of a step's fingerprint are the same on all ranks. NaN equals NaN here."""
    first, *others = (step.fingerprint for step in steps)
    pairs = ((getattr(first, name), getattr(other, name)) for other in others for name in fields)
    return all(close(a, b, SAME_ON_RANKS) or math.isnan(a) and math.isnan(b) for a, b in pairs)
