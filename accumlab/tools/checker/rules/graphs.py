"""Graphs that were freed too early, changed, or never freed."""

from collections.abc import Iterator

from accumlab._text import format_bytes
from accumlab.tools.checker.findings import Finding, finding
from accumlab.tools.checker.log import Holder, Log

FEWEST_GRAPHS = 4  # a right loop's variables may hold those of the last two steps, and of the one that is under way
MOST_NAMED = 4  # variables in one message


def crashes(log: Log) -> Iterator[Finding]:
    for crash in log.crashes:
        yield finding(crash.kind, crash.place, crash.explanation, crash.fix, crash.clock, crash.lesson)


def leaks(log: Log) -> list[Holder]:
    """Return the variables that leak, the likeliest cause first."""
    found = [holder for holder in log.holders.values() if _grows(holder, log)]
    return sorted(found, key=lambda holder: (-holder.certainty, -max(h.graphs for h in holder.scans)))


def _grows(holder: Holder, log: Log) -> bool:
    """Return whether the variable holds more and more graphs, and not a fixed number or those that backward needs."""
    counts = [holding.graphs for holding in holder.scans]
    peak, first, last = max(counts), holder.scans[0], holder.scans[-1]
    after_peak = counts[next(place for place, count in enumerate(counts) if count >= peak - 1) :]
    if last.oldest > first.oldest and len(after_peak) > 1 and min(after_peak) >= peak - 1:
        return False  # a sliding window of fixed length
    # At the last scan, a function's variables may be gone.
    if last.oldest == first.oldest and counts == sorted(counts) and last.step >= log.leak_scans[-2:][0]:
        halfway = [holding.graphs for holding in holder.scans if holding.step <= last.step / 2]
        return peak >= FEWEST_GRAPHS and len(set(counts)) > 1 and peak > max(halfway, default=0)
    # Graphs that a later backward uses were kept for a reason, as in an episode of reinforcement learning.
    return peak >= FEWEST_GRAPHS and log.longest_reach < peak / 2


def graph_leak(log: Log) -> Iterator[Finding]:
    """Give one finding for all the variables that leak, because most of them hold the same chain of graphs."""
    if holders := leaks(log):
        holder, most = holders[0], max(holders[0].scans, key=lambda holding: holding.graphs)
        growth = f"+{most.nodes / most.graphs:.0f} nodes"
        growth += f" and {format_bytes(most.saved_bytes / most.graphs)}" if most.saved_bytes else ""
        held = f"at step {most.step} it held those of {most.graphs} steps"
        message = f"`{holder.name}` keeps old steps' graphs alive ({growth} a step; {held})"
        if others := [f"`{other.name}`" for other in holders[1:MOST_NAMED]]:
            message += f"; they are also reached from {', '.join(others)}"
        fix = (
            "store .item() or .detach() in place of the tensor. If it is a hidden state, detach it after each step. "
            "If it comes from validation, run that under torch.no_grad()"
        )
        if most.only_numbers:
            message = f"`{holder.name}` was a tensor with a graph before this run began, so each `+=` extends it"
            fix = f"set `{holder.name}` to a plain 0 before the loop: what is added to it now is already a number"
        yield finding("graph-leak", holder.place, message, fix)
