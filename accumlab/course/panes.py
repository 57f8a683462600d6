"""The plots that `side_by_side` puts in a row. Each takes a title, and then its data.

Give a pane the same scales and names at every position of a slider. Then its axes stay still, and aren't redrawn.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes

from accumlab import _plotting as look
from accumlab._charts import FILL, Backdrop, Pane, Scale, as_array, bar_pane, bars_of, blocks, curves, draw_cuts
from accumlab._plotting import FLOAT16_COLOURS, colours
from accumlab._text import format_numbers
from accumlab.memory.plot import memory

__all__ = ["arrows", "bars", "curves", "float16_range", "memory", "pairs", "spreads", "timelines", "trips", "weights"]

# With these, an arrow's length is in the data's units, and its width is in pixels.
ARROW: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "dots", "headwidth": 4}
SMALLEST_ERROR = 1e-3  # a smaller relative error is rounding, and its direction means nothing
MOST_TICKS = 8  # more numbers than this touch each other on a pane's axis
# As powers of two: below the first, float16 rounds to 0; below the second, it loses digits; above the third, it
# overflows.
_FLOAT16 = np.log2([2.0**-25, torch.finfo(torch.float16).tiny, torch.finfo(torch.float16).max])
_BAND = "#D9F0FA"
GREENS = look.GREEN, "#88D2BE"  # alternated, so that neighbouring blocks can be told apart


def bars(title: str, values: Mapping[str, float], xlabel: str, least: float = 0) -> Pane:
    """Plot a bar for each of `values`, with its number and name above it. The axis reaches at least to `least`.

    >>> course.panes.bars("time", {"accumulate": 12, "big_batch": 9}, "ms").alt
    'time, ms: accumulate 12, big_batch 9'
    """
    return bar_pane(title, bars_of(values), xlabel, least, names_above=True)


def weights(
    title: str,
    schemes: Mapping[str, Sequence[float]],
    right: Sequence[float],
    top: float = 1,
    *,
    cuts: Sequence[float] = (),
) -> Pane:
    """Plot the weight that each of `schemes` gave each micro-batch as a bar, and mark the `right` weights across them.

    The axis reaches to `top`. The micro-batches stand at 1, 2, …, and each of `cuts` is a vertical line between them.

    >>> course.panes.weights("one window", {"divide_by_n": [0.5, 0.5]}, right=[0.75, 0.25], cuts=[1.5]).alt
    'divide_by_n: 0.5, 0.5'
    """
    palette = colours(schemes)
    places, width = np.arange(1, len(right) + 1), 0.8 / max(1, len(schemes))

    def draw(axes: Axes) -> None:
        axes.set_xlim(0.4, len(right) + 0.6)
        for number, (name, heights) in enumerate(schemes.items()):
            blocks(axes, places - 0.4 + number * width, 0, width, as_array(heights), palette[name])
        axes.hlines(right, places - 0.46, places + 0.46, color=look.INK, lw=2)
        draw_cuts(axes, cuts)

    keys = (*((name, colour, FILL) for name, colour in palette.items()), ("the right weight", look.INK, "-"))
    said = ". ".join(f"{name}: {format_numbers(list(heights), 16)}" for name, heights in schemes.items())
    return Pane(Backdrop(title, Scale("micro-batches"), Scale("weight", (0, 1.06 * top)), keys), draw, said)


def arrows(title: str, schemes: Mapping[str, Sequence[torch.Tensor]], right: torch.Tensor) -> Pane:
    """Plot what each micro-batch added to the gradient, tip to tail, beside the big batch's gradient `right`.

    `schemes` has each scheme's additions. They are seen in the plane of `right` and the first scheme's error, so that
    error is drawn at its true size.

    >>> course.panes.arrows("one window", {"undivided": [torch.ones(2)] * 2}, right=torch.ones(2)).alt
    'Against a right gradient of norm 1, undivided ends 1.00 away'
    """
    target = as_array(right)
    length = np.linalg.norm(target)
    along = target / length
    paths = {name: np.cumsum([0 * target, *map(as_array, parts)], axis=0) / length for name, parts in schemes.items()}
    first = next(iter(paths.values()))
    aside = first - np.outer(first @ along, along)
    sizes = np.linalg.norm(aside, axis=1)
    farthest = -1 if sizes[-1] > SMALLEST_ERROR else sizes.argmax()  # with no error, use the path's widest detour
    plane = np.array([along, aside[farthest] / max(sizes[farthest], SMALLEST_ERROR)])
    points = {name: path @ plane.T for name, path in paths.items()}
    palette = colours(schemes)

    def draw(axes: Axes) -> None:
        every = np.vstack([[(0, 0), (1, 0)], *points.values()])
        middle, box = (every.max(0) + every.min(0)) / 2, np.array(axes.bbox.size)
        half = 0.56 * box * max(np.ptp(every, axis=0) / box)  # one scale both ways
        axes.set(xlim=(middle[0] - half[0], middle[0] + half[0]), ylim=(middle[1] - half[1], middle[1] + half[1]))
        axes.quiver(0, 0, 1, 0, color=look.INK, width=3, **ARROW)
        for name, path in points.items():
            axes.quiver(*path[:-1].T, *np.diff(path, axis=0).T, color=palette[name], width=2, **ARROW)

    keys = (*((name, colour, "-") for name, colour in palette.items()), ("big_batch", look.INK, "-"))
    ends = (f"{name} ends {np.linalg.norm(path[-1] - along):.2f} away" for name, path in paths.items())
    backdrop = Backdrop(title, Scale("along big_batch"), Scale("at right angles to big_batch"), keys)
    return Pane(backdrop, draw, f"Against a right gradient of norm 1, {', '.join(ends)}")


def trips(title: str, rows: Sequence[Sequence[bool]], most: int) -> Pane:
    """Plot a row for each backward pass, with a square for each sample.

    `rows` says whether each square carried a gradient, or zeros. There is room for `most` passes and samples.

    >>> course.panes.trips("backward", [[True, False], [False, True]], most=2).alt
    '4 samples go back through the network, and 2 of them carry a gradient'
    """
    cells = np.array([(column, row, carries) for row, cells in enumerate(rows) for column, carries in enumerate(cells)])

    def draw(axes: Axes) -> None:
        fills = [look.INDIGO if carries else look.TAN for carries in cells[:, 2]]
        blocks(axes, cells[:, 0] - 0.43, cells[:, 1] + 0.57, 0.86, 0.86, fills)

    ticks = tuple(range(1, most + 1, math.ceil(most / MOST_TICKS)))
    across = Scale("sample", (-0.6, most - 0.4), ticks=tuple(tick - 1 for tick in ticks))
    down = Scale("backward pass", (most + 0.6, 0.4), ticks=ticks)
    keys = (("carries a gradient", look.INDIGO, FILL), ("carries zeros", look.TAN, FILL))
    said = f"{len(cells)} samples go back through the network, and {cells[:, 2].sum()} of them carry a gradient"
    return Pane(Backdrop(title, across, down, keys), draw, said)


def float16_range(title: str, values: torch.Tensor) -> Pane:
    """Plot a histogram of the sizes of `values`, coloured by what float16 does to them. Zeros are left out.

    >>> course.panes.float16_range("gradients", torch.tensor([1e-9, 1.0])).alt
    '50% become 0, 0% lose digits, 50% stay accurate, 0% overflow'
    """
    sizes = np.abs(as_array(values)).ravel()
    edges = np.arange(-56, 33)
    powers = np.log2(sizes[sizes > 0]).clip(edges[0], edges[-1])
    shares = 100 * np.histogram(powers, edges)[0] / len(powers)
    fate_of_bar = np.digitize(edges[:-1] + 0.5, _FLOAT16)

    def draw(axes: Axes) -> None:
        axes.axvspan(_FLOAT16[0], _FLOAT16[2], color="#F0F0F0", zorder=0)
        axes.text(_FLOAT16[::2].mean(), 0.93, "float16", ha="center", size=9, transform=axes.get_xaxis_transform())
        blocks(axes, edges[:-1], 0, 1, shares, np.array(list(FLOAT16_COLOURS.values()))[fate_of_bar])

    across = Scale("size, as a power of two", (edges[0], edges[-1]))
    keys = tuple((fate, colour, FILL) for fate, colour in FLOAT16_COLOURS.items())
    counts = np.bincount(np.digitize(powers, _FLOAT16), minlength=len(FLOAT16_COLOURS))
    said = ", ".join(f"{count / len(powers):.0%} {fate}" for fate, count in zip(FLOAT16_COLOURS, counts, strict=True))
    return Pane(Backdrop(title, across, Scale("share of the numbers (%)", (0, 30)), keys), draw, said)


def spreads(title: str, values: torch.Tensor, size: int, shown: int) -> Pane:
    """Plot one channel's values, with a row of `values` for each sample, and the statistics that normalise them.

    The first `shown` samples are drawn, in micro-batches of `size`. A band is a mean ± a standard deviation.

    >>> course.panes.spreads("a channel", torch.tensor([1.0, 3, 5, 7]), size=2, shown=4).alt
    "The micro-batches' means run from 2 to 6; the big batch's is 4"
    """
    rows = as_array(values).reshape(len(values), -1)
    starts = np.arange(0, shown, size)
    means, deviations = np.array([(rows[i : i + size].mean(), rows[i : i + size].std()) for i in starts]).T
    mean, deviation = rows.mean(), rows.std()

    def draw(axes: Axes) -> None:
        blocks(axes, 0, mean - deviation, shown, 2 * deviation, _BAND)
        blocks(axes, starts + 0.08, means - deviations, size - 0.16, 2 * deviations, look.ORANGE + "88")
        axes.hlines([mean - deviation, mean + deviation], 0, shown, color=look.BLUE, lw=1)  # the boxes hide the band
        axes.hlines(means, starts, starts + size, color=look.RED, lw=2)
        places = np.repeat(np.arange(shown) + 0.5, rows.shape[1])
        axes.plot(places, rows[:shown].ravel(), ".", color=look.INDIGO, ms=2.5)

    keys: Any = (("big batch: mean ± std", _BAND, FILL), ("micro-batch: mean ± std", look.ORANGE + "88", FILL))
    keys += (("a single value", look.INDIGO, ":"),)
    up = Scale("value", (mean - 3.5 * deviation, mean + 3.5 * deviation))
    said = f"The micro-batches' means run from {means.min():.2g} to {means.max():.2g}; the big batch's is {mean:.2g}"
    return Pane(Backdrop(title, Scale(f"the first {shown} samples", (0, shown)), up, keys), draw, said)


def timelines(title: str, ranks: Sequence[Sequence[int]], longest: int) -> Pane:
    """Plot a row for each rank, with a block for each micro-batch, and the all-reduce that ends the window.

    `ranks` has the tokens of each rank's micro-batches, and the axis has room for `longest` tokens.

    >>> course.panes.timelines("one window", [[10, 20], [50]], longest=80).alt
    'Before the all-reduce, rank 0 works through 30 tokens, rank 1 works through 50 tokens'
    """
    totals = np.array([sum(tokens) for tokens in ranks])
    rows = np.arange(len(ranks))

    def draw(axes: Axes) -> None:
        for row, tokens in enumerate(ranks):
            lengths = np.array(tokens)
            shades = [GREENS[place % 2] for place in range(len(tokens))]
            blocks(axes, lengths.cumsum() - lengths, row - 0.3, lengths, 0.6, shades)
        blocks(axes, totals, rows - 0.3, totals.max() - totals, 0.6, look.PALE)
        blocks(axes, totals.max(), -0.4, 0.03 * longest, len(ranks) - 0.2, look.PURPLE)

    keys = (("micro-batches", look.GREEN, FILL), ("waiting", look.PALE, FILL), ("all-reduce", look.PURPLE, FILL))
    across, down = Scale("tokens", (0, 1.05 * longest)), Scale("rank", (len(ranks) - 0.5, -0.5), ticks=tuple(rows))
    said = ", ".join(f"rank {rank} works through {total} tokens" for rank, total in enumerate(totals))
    return Pane(Backdrop(title, across, down, keys), draw, f"Before the all-reduce, {said}")


def pairs(title: str, similarities: torch.Tensor, size: int) -> Pane:
    """Plot a square table of `similarities` from -1 to 1. Only the pairs within a micro-batch of `size` are in colour.

    >>> course.panes.pairs("similarities", torch.eye(8), size=2).alt
    'Micro-batches of 2 compare 25.0% of the pairs'
    """
    table = (as_array(similarities) + 1) / 2
    group = np.arange(len(table)) // size
    is_seen = group[:, None] == group
    pixels = np.where(is_seen[..., None], colormaps["Blues"](0.3 + 0.7 * table), colormaps["Greys"](0.3 * table))

    def draw(axes: Axes) -> None:
        axes.imshow(pixels, extent=(0, len(table), len(table), 0), aspect="auto", interpolation="nearest")

    keys = (("compared", look.BLUE, FILL), ("never compared", look.PALE, FILL))
    backdrop = Backdrop(title, Scale("bottom half", (0, len(table))), Scale("top half", (len(table), 0)), keys)
    return Pane(backdrop, draw, f"Micro-batches of {size} compare {is_seen.mean():.1%} of the pairs")
