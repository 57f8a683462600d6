"""Gradient that no step used."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mode

from accumlab._text import plural
from accumlab.check.findings import Finding, finding
from accumlab.check.ledger import Backward, Ledger, Step
from accumlab.check.places import Site

HABIT = 0.75  # of all steps; less often than this, a discard may be a decision to skip


@dataclass
class History:
    """What became of the backward calls at one site."""

    windows: dict[int, list[Backward]]  # by the clock of the step that used them
    gaps: dict[int, list[Backward]]  # those cleared unused, by the clock of the next such step (0 if there is none)

    @property
    def usual(self) -> int:
        return mode(map(len, self.windows.values()))

    @property
    def cleared_inside(self) -> list[list[Backward]]:
        """Discards from the window of the step that followed, as opposed to whole windows and epochs' tails."""
        gaps = {clock: rows for clock, rows in self.gaps.items() if clock}
        if not gaps:
            return []
        sizes = [len(rows) for rows in gaps.values()]
        if len(gaps) >= max(2, HABIT * len(self.windows)):
            regular = sizes.count(mode(sizes)) >= HABIT * len(sizes)
            if self.usual == 1 and (regular or not any(row.read for rows in gaps.values() for row in rows)):
                return list(gaps.values())
            if self.usual > 1 and regular and not self._adds_up():
                return list(gaps.values())
        return [
            rows for c, rows in gaps.items() if len(rows) + len(self.windows[c]) == self.usual and not rows[-1].read
        ]

    def _adds_up(self) -> bool:
        window = next(rows for rows in self.windows.values() if len(rows) == self.usual)
        return any(math.isclose(term.weight * self.usual, 1, rel_tol=0.01) for term in window[0].terms)


def histories(ledger: Ledger) -> dict[Site, History]:
    """For each site whose gradient is stepped at least sometimes."""
    found: dict[Site, History] = defaultdict(lambda: History({}, {}))
    steps = {step.clock: step for step in ledger.events(Step)}
    rows = list(ledger.events(Backward))
    for row in rows:
        if row.stepped_by:
            found[row.site].windows.setdefault(min(row.stepped_by.values()), []).append(row)
    clocks = {site: sorted(history.windows) for site, history in found.items()}
    for row in rows:
        if row.site in found and row.unused and row.cleared_by and not row.reaches_input:
            following = [*clocks[row.site], 0][bisect(clocks[row.site], row.clock)]
            if following not in steps or not steps[following].touched("edit"):  # else it may have been put back
                found[row.site].gaps.setdefault(following, []).append(row)
    return dict(found)


def _lost(row: Backward, message: str) -> Finding:
    assert row.cleared_by
    fix = "clear once a window: after the step, or before the window's first backward"
    return finding("lost-grad", row.cleared_by.place, message, fix, row.clock)


def cleared_inside_window(ledger: Ledger) -> Iterator[Finding]:
    for history in histories(ledger).values():
        if gaps := history.cleared_inside:
            lost, kept = sum(map(len, gaps)), sum(map(len, history.windows.values()))
            row = gaps[0][0]
            yield _lost(
                row, f"{lost} of {lost + kept} backward calls at {row.place} were cleared here before a step used them"
            )


def cleared_before_step(ledger: Ledger) -> Iterator[Finding]:
    """A loss that is cleared before every step, while other losses are stepped."""
    steps, calls = list(ledger.events(Step)), defaultdict(list)
    for row in ledger.events(Backward):
        calls[row.site].append(row)
    for rows in calls.values():
        if not all(row.unused and not row.read and not row.reaches_input for row in rows):
            continue
        own = [step for step in steps if step.leaves.intersection(rows[0].leaves)]
        clocks = [step.clock for step in own]
        gaps = {bisect(clocks, row.clock) for row in rows if row.cleared_by}
        if own and len(gaps) >= max(3, HABIT * len(own)) and all(s.groups and not s.touched("edit") for s in own):
            yield _lost(
                rows[0], f"all {len(rows)} backward calls at {rows[0].place} were cleared here; no step used one"
            )


def never_stepped(ledger: Ledger) -> Iterator[Finding]:
    """An optimizer whose gradient is always gone by the time that it steps, or that never steps."""
    stepped = frozenset().union(*(step.leaves for step in ledger.events(Step) if step.groups))
    for index, tally in enumerate(ledger.optimizers):
        discards = sum(tally.discards.values())
        own = [step for step in ledger.events(Step) if step.optimizer == index]
        if (
            tally.steps
            and tally.empty == tally.steps
            and discards >= tally.steps / 2
            and own
            and not own[0].leaves & stepped
        ):
            message = (
                f"all {tally.steps} steps of {tally.name} at {own[0].place} found no gradient: it is cleared here first"
            )
            fix = "the order is zero_grad, backward, step"
        elif (
            not tally.steps and not tally.skipped and discards >= 10 and ledger.finished and not tally.leaves & stepped
        ):
            message = f"{tally.name}'s gradient was cleared here {discards} times, and it never stepped"
            fix = "call step() before the gradient is cleared"
        else:
            continue
        yield finding("lost-grad", tally.discards.most_common(1)[0][0], message, fix)


def leftover_grad(ledger: Ledger) -> Iterator[Finding]:
    fix = "also step after the last micro-batch, and weight that short window by its own length"
    for site, history in histories(ledger).items():
        if history.usual < 2 or history.cleared_inside:
            continue
        tails = [rows for rows in history.gaps.values() if len(rows) < history.usual and not rows[-1].read]
        waiting = [row for row in ledger.waiting if row.site == site and row.unused and not row.cleared_by]
        if waiting and ledger.finished:
            tails.append(waiting)
        if tails:
            row = tails[0][0]
            fate = f"cleared at {row.cleared_by.place}" if row.cleared_by else "left in .grad at the end"
            message = (
                f"a last window of {plural(len(tails[0]), 'micro-batch')} (the others have {history.usual}) was "
                f"never stepped, but {fate}" + (f"; this happened {len(tails)} times" if len(tails) > 1 else "")
            )
            yield finding("leftover-grad", row.place, message, fix, row.clock)
            return
    unread = [row for row in ledger.waiting if row.unused and not row.read and not row.reaches_input]
    if ledger.finished and not ledger.steps and len(unread) > 1:
        message = f"{len(unread)} backward calls were left in .grad, and the optimizer never stepped"
        yield finding("leftover-grad", unread[0].place, message, fix, unread[0].clock)
