"""The kinds of chart that several parts draw, each as a `Pane`.

`chart` puts panes into a figure that stands alone, and `course.side_by_side` puts the same panes under a slider.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from accumlab._plotting import GREY, INK, SLIDER, Picture, colours, literal, picture

Key = tuple[str, str, str]  # an entry of a legend: its label, its colour, and its dashes or FILL or CROSS
Limits = tuple[float | None, float | None]
FILL, CROSS = "fill", "x"
# The gap between panes, by their number, as a share of a pane's width. It holds a y axis and its label.
GAPS = {1: 0, 2: 0.25, 3: 0.42}
MOST_MARKED = 12  # a line with more points gets no markers, because they would hide its dashes
MOST_TICKED = 9  # with more points than this, a tick at each would touch the next
LEGEND_WIDTH = 120  # characters that fit across a figure, where a key's line or patch takes 8


@dataclass(frozen=True)
class Scale:
    """One axis. Without `limits` it has no ticks, and each picture sets its own limits."""

    label: str
    limits: tuple[float, float] | None = None
    is_log: bool = False
    ticks: tuple[float, ...] | None = None

    def apply_to(self, axes: Axes, name: str) -> None:
        axis = getattr(axes, f"{name}axis")
        if self.is_log:
            axes.set(**{f"{name}scale": "log"})
            axis.set_major_locator(LogLocator(numticks=6))
            axis.set_minor_locator(NullLocator())
        else:  # steps of 2.5 are left out, because many axes show whole numbers
            axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}" if value < 1e6 else f"{value:.0e}"))
        if self.limits is None or self.ticks is not None:
            axis.set_ticks(self.ticks or ())
        axes.set(**{f"{name}label": literal(self.label), f"{name}lim": self.limits or (0, 1)})


@dataclass(frozen=True)
class Backdrop:
    """Everything in a pane except its data: the title, the two axes, and the legend's entries."""

    title: str
    x: Scale
    y: Scale
    keys: tuple[Key, ...] = ()

    def apply_to(self, axes: Axes) -> None:
        # Without `y`, matplotlib would lay out all the ticks once more to place the title.
        axes.set_title(literal(self.title), fontsize=10, loc="left", color=INK, y=1)
        self.x.apply_to(axes, "x")
        self.y.apply_to(axes, "y")


@dataclass(frozen=True)
class Pane:
    """One plot in a row of plots. `draw(axes)` adds the data, and `alt` is its alt text."""

    backdrop: Backdrop
    draw: Callable[[Axes], object]
    alt: str


def chart(title: str, *panes: Pane, height: float = 3.3, left: float = 0.85) -> Picture:
    """Draw panes in a row, above one legend. If they all have the same y axis, only the first shows it."""
    backdrops = [pane.backdrop for pane in panes]
    keys = dict.fromkeys(key for backdrop in backdrops for key in backdrop.keys if key[0] != backdrop.title)
    columns = max(1, LEGEND_WIDTH // (8 + max((len(label) for label, _, _ in keys), default=0)))
    shares_y = len({backdrop.y for backdrop in backdrops}) == 1
    gap = 0.1 if shares_y else GAPS[len(panes)]
    figure, row = picture(title, len(panes), height=height, left=left, gap=gap, legend=math.ceil(len(keys) / columns))
    for axes, pane in zip(row, panes, strict=True):
        pane.backdrop.apply_to(axes)
        pane.draw(axes)
        if shares_y:
            axes.label_outer()
    figure.legend(*legend_handles(keys), loc="lower center", ncols=columns, frameon=False, fontsize=9)
    figure.alt = ". ".join([title, *(pane.alt for pane in panes)])
    return figure


def legend_handles(keys: Iterable[Key]) -> tuple[list[Any], list[str]]:
    handles: list[Any] = []
    for _, colour, style in keys:
        line: dict[str, Any] = {"marker": CROSS, "linestyle": ""} if style == CROSS else {"linestyle": style}
        handles.append(Patch(color=colour) if style == FILL else Line2D([], [], color=colour, lw=1.8, **line))
    return handles, [literal(label) for label, _, _ in keys]


def as_array(values: Any) -> np.ndarray:
    return torch.as_tensor(values).detach().cpu().double().numpy()


def blocks(axes: Axes, left: Any, bottom: Any, width: Any, height: Any, fill: Any) -> None:
    """Draw rectangles as one artist, which is many times quicker than `axes.bar`."""
    x0, y0, x1, y1 = np.broadcast_arrays(np.atleast_1d(left), bottom, left + width, bottom + height)
    corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)]).transpose(2, 0, 1)
    axes.add_collection(PolyCollection(list(corners), facecolors=fill), autolim=False)


def draw_cuts(axes: Axes, cuts: Sequence[float]) -> None:
    if len(cuts):
        axes.vlines(cuts, *axes.get_ylim(), color=GREY, lw=1, linestyle=":", zorder=1)


def curves(
    title: str,
    series: Mapping[str, Any],
    xlabel: str,
    ylabel: str,
    *,
    x: Any = None,
    at: float | None = None,
    limit: float | None = None,
    cuts: Sequence[float] = (),
    log: str = "",
    ylim: Limits | None = None,
) -> Pane:
    """Plot a line for each of `series`. A value that isn't finite is a cross at the top.

    A series is a list of values over `x` (by default 1, 2, …), or a dict from its own x values to its values.
    `at` marks the slider's x, `limit` is a horizontal line, and `cuts` are vertical lines. `log` names the logarithmic
    axes: "x", "y" or "xy". `ylim` has the ends of the y axis, and an end that is None follows the data. Without `ylim`,
    a linear axis includes 0.

    >>> course.panes.curves("error", {"divide_by_n": [0.3, 0.1, 0]}, "size", "error", x=[1, 2, 4], at=2).alt
    'error against size, at 2: divide_by_n 0.1'
    """
    points = {name: _points(values, x) for name, values in series.items()}
    steps = np.unique(np.concatenate([across for across, _ in points.values()]))
    levels = [level for level in (limit, None if ylim else 0) if level is not None]
    heights = np.concatenate([*(values for _, values in points.values()), levels])
    keys = [(*pair, dashes) for pair, dashes in zip(colours(series).items(), cycle(["-", "--", "-.", ":"]))]
    marked = None if at is None else steps[np.abs(steps - at).argmin()]

    def draw(axes: Axes) -> None:
        for name, colour, dashes in keys:
            across, values = points[name]
            marker = "o" if len(values) <= MOST_MARKED else ""
            axes.plot(across, values, dashes, color=colour, marker=marker, markersize=3.5, lw=1.8)
            if (lost := across[~np.isfinite(values)]).size:
                axes.plot(lost, [0.97] * len(lost), CROSS, color=colour, transform=axes.get_xaxis_transform())
            if (here := across == marked).any():
                axes.plot(across[here], values[here], "o", color=colour, markersize=9, markeredgecolor="white")
        if marked is not None:
            axes.axvline(marked, color=SLIDER, lw=7, zorder=1)
        if limit is not None:
            axes.axhline(limit, color=INK, linestyle="--", lw=1.2)
        draw_cuts(axes, cuts)

    x_scale = Scale(xlabel, _limits(steps, "x" in log), "x" in log, tuple(steps) if len(steps) <= MOST_TICKED else None)
    y_scale = Scale(ylabel, _limits(heights, "y" in log, *ylim or ()), "y" in log)
    backdrop = Backdrop(title, x_scale, y_scale, (*keys, *[("the limit", INK, "--")] * (limit is not None)))
    return Pane(backdrop, draw, f"{ylabel} against {xlabel}{_alt_text(points, marked)}")


def _points(values: Any, x: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(values, Mapping):
        return as_array(list(values)), as_array(list(values.values()))
    return as_array(range(1, len(values) + 1) if x is None else x)[: len(values)], as_array(values)


def _alt_text(points: Mapping[str, tuple[np.ndarray, np.ndarray]], marked: float | None) -> str:
    if marked is None:
        ends = (f"{name} goes from {y[0]:.3g} to {y[-1]:.3g}" for name, (_, y) in points.items() if y.size)
        return f": {'; '.join(ends)}"
    there = (f"{name} {value:.3g}" for name, (x, y) in points.items() for value in y[x == marked])
    return f", at {marked:g}: {', '.join(there)}"


def _limits(
    numbers: np.ndarray, is_log: bool, low: float | None = None, high: float | None = None
) -> tuple[float, float]:
    """Return an axis's limits: `low` and `high` if given, and otherwise the range of `numbers` plus a margin."""
    given = [end for end in (low, high) if end is not None]
    shown = np.append(numbers[np.isfinite(numbers) & ((numbers > 0) | (not is_log))], given)
    ends = np.array([shown.min(), shown.max()] if shown.size else [0.1, 1])
    ends = np.log(ends) if is_log else ends
    ends += np.array([-1, 1]) * (0.06 * np.ptp(ends) or 1)
    ends = np.exp(ends) if is_log else ends
    return ends[0] if low is None else low, ends[1] if high is None else high


class Bar(NamedTuple):
    name: str
    length: float
    label: str  # the value in words
    colour: str


def bars_of(values: Mapping[str, float]) -> list[Bar]:
    """Return a bar for each value, labelled with three figures or as a whole number."""
    palette = colours(values)
    numbers = {name: float(value) for name, value in values.items()}
    return [
        Bar(name, number, f"{number:,.0f}" if 100 <= abs(number) < 1e7 else f"{number:.3g}", palette[name])
        for name, number in numbers.items()
    ]


def bar_pane(title: str, bars: Sequence[Bar], xlabel: str, least: float = 0, *, names_above: bool = False) -> Pane:
    """Plot horizontal bars, on an axis that reaches at least `least`. A non-finite bar is as long as the longest.

    A label stands at its bar's end. `names_above` puts it above the bar with the name, which suits a narrow pane.
    """
    longest = max([least, *(bar.length for bar in bars if math.isfinite(bar.length))]) or 1
    lengths = np.array([bar.length if math.isfinite(bar.length) else longest for bar in bars])
    rows, fills = np.arange(len(bars)), [bar.colour for bar in bars]

    def draw_with_names(axes: Axes) -> None:
        axes.set(xlim=(0, longest), ylim=(max(len(bars), 3), -0.1))
        blocks(axes, 0, rows + 0.45, lengths, 0.4, fills)
        for row, bar in enumerate(bars):  # the number comes first, so that it is never cut off
            axes.text(0.02 * longest, row + 0.36, literal(f"{bar.label}  {bar.name}"), size=9, clip_on=True)

    def draw(axes: Axes) -> None:
        axes.set(xlim=(0, 1.4 * longest), ylim=(max(len(bars), 1) - 0.5, -0.5))
        blocks(axes, 0, rows - 0.31, lengths, 0.62, fills)
        for row, bar in enumerate(bars):
            axes.text(lengths[row] + 0.02 * longest, row, bar.label, va="center", size=9)

    said = f"{', '.join(filter(None, [title, xlabel]))}: {', '.join(f'{bar.name} {bar.label}' for bar in bars)}"
    return Pane(Backdrop(title, Scale(xlabel), Scale("")), draw_with_names if names_above else draw, said)


def bar_chart(title: str, names: Sequence[str], *panes: Pane) -> Picture:
    """Draw bar panes in a row, with their bars' names at the left."""
    figure = chart(title, *panes, height=1.35 + 0.3 * max(len(names), 1), left=margin_for(names))
    figure.axes[0].set_yticks(range(len(names)), map(literal, names))
    return figure


def margin_for(names: Iterable[str]) -> float:
    """Return the inches that the longest name needs at a figure's left."""
    return 0.3 + 0.075 * max(map(len, names), default=0)
