"""Draw the log: a column for each backward call, a row for each step, and the weight where they meet."""

from collections import Counter
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from accumlab import _plotting as look
from accumlab._plotting import Picture, literal, picture
from accumlab.losses.terms import Term
from accumlab.tools.checker.findings import Finding
from accumlab.tools.checker.log import Log
from accumlab.tools.checker.rules.graphs import leaks
from accumlab.trace.log import Backward, Clip, Step

COLUMNS = 16  # more backward calls than this leave no room for their weights
AFTER = 4  # of the columns, those that follow the finding
# A fate has a mark as well as a colour.
FATES = {
    "stepped": (look.BLUE, ""),
    "counted more than once (!)": (look.PURPLE, "!"),
    "stepped again (+)": (look.RED, "+"),
    "another optimizer's too (*)": (look.GREEN, "*"),
    "cleared unused (×)": (look.ORANGE, "×"),
    "not stepped (?)": (look.GREY, "?"),
}
STEPPED, REPEATED, AGAIN, SHARED, CLEARED, LEFT = FATES


def plot_log(log: Log, findings: Sequence[Finding]) -> Picture:
    if findings and findings[0].kind == "graph-leak":
        return _plot_leak(log)
    everything = list(log.events(Backward))
    focus = sum(call.clock <= findings[0].clock for call in everything) if findings else 0
    calls = everything[max(0, focus - COLUMNS + AFTER) :][:COLUMNS]
    column = {call: place for place, call in enumerate(calls)}
    steps = [step for step in log.events(Step) if any(call in column for call in step.calls)][:COLUMNS]
    unused = [call for call in calls if not call.stepped_by]
    lines = len(steps) + bool(unused)

    title = f"{findings[0].kind}: the weight" if findings else "The weight"
    title = f"{title} of each backward call's loss in each step" if calls else "No backward call was seen"
    figure, (axes,) = picture(title, height=1.5 + 0.4 * max(lines, 2), left=1.5, legend=1)
    figure.subplots_adjust(right=0.9)
    drawn: dict[str, None] = {}

    def cell(call: Backward, line: int, fate: str, weight: float | None) -> None:
        colour, mark = FATES[fate]
        drawn[fate] = None
        axes.add_patch(Rectangle((column[call] - 0.47, line - 0.42), 0.94, 0.84, color=colour, alpha=0.35, lw=0))
        text = "" if weight is None else f"{weight:.2g}" if weight >= 0.01 else f"{weight:.0e}"
        axes.text(column[call], line, f"{text}\n{mark}".strip(), linespacing=0.9, ha="center", va="center", size=8)

    for line, step in enumerate(steps):
        terms = [term for call in step.calls for term in call.terms]
        times = Counter(term.identity for term in terms)
        stale = _stale_rows(step, everything)
        for call in (call for call in stale if call in column):
            cell(call, line, AGAIN, _weight(call, call.terms))
        for call in (call for call in step.calls if call in column):
            own = _own_term(call)
            fate = REPEATED if own and times[own.identity] > 1 else SHARED if len(call.stepped_by) > 1 else STEPPED
            cell(call, line, fate, _weight(call, terms))
        by_term = {term.identity: call for call in [*stale, *step.calls] if (term := _own_term(call))}
        total = sum(_weight(call, terms if call in step.calls else call.terms) or 0 for call in by_term.values())
        axes.text(len(calls) - 0.3, line, f"Σ {total:.3g}" if total else "", va="center", size=9)
    for call in unused:
        cell(call, len(steps), CLEARED if call.cleared_at else LEFT, _weight(call, call.terms))
    clipped = _mark_clips(axes, log, calls)

    names = ["by hand" if step.optimizer is None else log.optimizers[step.optimizer].name[:10] for step in steps]
    labels = [literal(f"{name} step {step.number}") for name, step in zip(names, steps, strict=True)]
    axes.set_yticks(range(lines), labels + ["no step"] * bool(unused))
    _label_calls(axes, calls)
    axes.set(xlim=(-0.6, len(calls) + 0.9), ylim=(max(lines, 1) - 0.4, -0.6))
    handles = [Patch(color=FATES[fate][0], alpha=0.35, label=fate) for fate in drawn] + clipped
    figure.legend(handles=handles, loc="lower center", ncols=4, frameon=False, fontsize=9, borderpad=0)
    figure.alt += f". Shown: {', '.join(drawn)}"
    return figure


def _label_calls(axes: Axes, calls: list[Backward]) -> None:
    """Number the columns. If the calls' counts differ, put those below."""
    counts = [term.count if (term := _own_term(call)) else None for call in calls]
    show_counts = len(set(counts)) > 1 and all(counts)
    below = [f"\n({count:.4g})" if show_counts else "" for count in counts]
    labels = [f"{call.number}{text}" for call, text in zip(calls, below, strict=True)]
    axes.set_xticks(range(len(calls)), labels, size=8)
    axes.set_xlabel("backward call" + " (its count)" * show_counts)


def _own_term(call: Backward) -> Term | None:
    """Return the term that stands for a call: its heaviest one, and the newest of equally heavy ones."""
    return max(call.terms, key=lambda term: (round(term.weight, 6), term.identity), default=None)


def _weight(call: Backward, terms: Sequence[Term]) -> float | None:
    """Return the weight of the call's own term among `terms`, or that of all the micro-batches that it adds up."""
    own = _own_term(call)
    if own is None:
        return None
    if own.series is not None and len({term.identity for term in terms}) == len(terms):
        return sum(term.weight for term in call.terms if term.series == own.series)
    return sum(term.weight for term in terms if term.identity == own.identity)


def _stale_rows(step: Step, calls: list[Backward]) -> list[Backward]:
    first, last = (call.clock for call in step.stale) if step.stale else (0, 0)
    return [call for call in calls if first <= call.clock <= last and step.optimizer in call.stepped_by]


def _mark_clips(axes: Axes, log: Log, calls: list[Backward]) -> list:
    clips = [clip for clip in log.events(Clip) if calls and calls[0].clock < clip.clock < calls[-1].clock]
    places = {sum(call.clock < clip.clock for call in calls) - 0.5 for clip in clips}
    return [axes.axvline(place, color=look.INK, linestyle=":", lw=1.2, label="clip") for place in places][:1]


def _plot_leak(log: Log) -> Picture:
    holders = leaks(log)[:3]
    figure, (axes,) = picture(f"graph-leak: {holders[0].name} keeps more and more old graphs alive", legend=1)
    for holder, colour, marker in zip(holders, look.PALETTE, "os^", strict=False):
        steps, graphs = zip(*((holding.step, holding.graphs) for holding in holder.scans), strict=True)
        axes.plot(steps, graphs, color=colour, marker=marker, label=f"held by {holder.name}")
    axes.axhline(1, color=look.GREY, linestyle="--", label="a loop with no leak")
    axes.set(xlabel="step", ylabel="steps whose graphs are alive", ylim=(0, None))
    look.legend_below(figure, axes)
    return figure
