"""The lessons' figures that stand alone. Each takes a title that states its finding, and then the data."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from accumlab._charts import Limits, as_array, bar_chart, bar_pane, bars_of, chart, curves, margin_for
from accumlab._plotting import WIDTH, Picture, colours, literal, picture
from accumlab.course import panes


def lines(
    title: str,
    series: Mapping[str, Any],
    xlabel: str,
    ylabel: str,
    *,
    x: Any = None,
    log: str = "",
    ylim: Limits | None = None,
) -> Picture:
    """Draw a line for each of `series`, over the values `x` or else over 1, 2, ….

    `log` names the logarithmic axes: "x", "y" or "xy". `ylim` has the ends of the y axis, and None follows the data.

    >>> course.lines("The loss falls", {"SGD": [2.0, 1.0, 0.5]}, "step", "loss").alt
    'The loss falls. loss against step: SGD goes from 2 to 0.5'
    """
    return chart(title, curves("", series, xlabel, ylabel, x=x, log=log, ylim=ylim or (None, None)))


def bars(title: str, panels: Mapping[str, Mapping[str, float]], reach: Sequence[float] = ()) -> Picture:
    """Draw bar charts side by side. `panels` maps each axis label, with its unit, to a value for each name.

    Each axis reaches at least to its number in `reach`, so that bars can be compared between them.

    >>> course.bars("Accumulating saves memory", {"MB": {"big_batch": 8, "accumulate": 2}}).alt
    'Accumulating saves memory. MB: big_batch 8, accumulate 2'
    """
    names = list(next(iter(panels.values())))
    row = [
        bar_pane("", bars_of({name: values[name] for name in names}), label, least)
        for (label, values), least in zip(panels.items(), chain(reach, repeat(0)), strict=False)
    ]
    return bar_chart(title, names, *row)


def weights(
    title: str, schemes: Mapping[str, Sequence[float]], right: Sequence[float], xlabel: str = "micro-batch"
) -> Picture:
    """Draw a plot for each of `schemes`: the weight that it gave each micro-batch, and the `right` weights.

    >>> course.weights("The counts differ", {"divide_by_n": [0.5, 0.5]}, right=[0.75, 0.25]).alt
    'The counts differ. divide_by_n: 0.5, 0.5'
    """
    top = max(chain(right, *schemes.values()))
    palette = colours(schemes)
    figure = chart(title, *(panes.weights(name, {name: given}, right, top) for name, given in schemes.items()))
    for axes, colour in zip(figure.axes, palette.values(), strict=True):
        axes.set(xlabel=xlabel, xticks=range(1, len(right) + 1, math.ceil(len(right) / panes.MOST_TICKS)))
        axes.collections[0].set_facecolor(colour)  # otherwise all unknown schemes would get the same colour
    return figure


def images(title: str, rows: Mapping[str, Sequence[torch.Tensor]]) -> Picture:
    """Draw a labelled row of grey images for each of `rows`. Values that lie within 0 and 1 are drawn on that scale.

    >>> course.images("The mask is a diagonal", {"mask": [torch.eye(8)]}).alt
    'The mask is a diagonal. Rows of images: mask'
    """
    columns = max(map(len, rows.values()))
    left = margin_for(rows)
    side = min(1.0, (WIDTH - left - 0.2) / columns)
    figure, (axes,) = picture(title, height=0.55 + side * len(rows))
    # All images share one set of axes, in inches, because creating axes takes longer than drawing an image.
    width, height = figure.get_size_inches()
    axes.set(position=(0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
    axes.set_axis_off()
    for row, (name, tensors) in enumerate(rows.items()):
        planes = [as_array(tensor).squeeze() for tensor in tensors]
        low, high = min(0, *(plane.min() for plane in planes)), max(1, *(plane.max() for plane in planes))
        bottom = 0.1 + side * (len(rows) - 1 - row)
        axes.text(left - 0.1, bottom + side / 2, literal(name), ha="right", va="center", size=9)
        for column, plane in enumerate(planes):
            across, up = 0.94 * side * np.array(plane.shape[::-1]) / max(plane.shape)
            extent = (left + column * side, left + column * side + across, bottom, bottom + up)
            axes.imshow(plane, cmap="gray", vmin=low, vmax=high, interpolation="nearest", extent=extent)
    figure.alt += f". Rows of images: {', '.join(rows)}"
    return figure
