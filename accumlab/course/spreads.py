"""Panes for `side_by_side` that show how much something varies: between seeds, or between batches."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from accumlab import _plotting as look
from accumlab._charts import FILL, MOST_MARKED, Backdrop, Pane, Scale, as_array
from accumlab.course.panes import ARROW


def bands(title: str, series: Mapping[str, tuple[Any, Any]], x: Scale, y: Scale, at: float | None = None) -> Pane:
    """Plot the median seed of each series as a line, inside a band that holds all its seeds.

    Each of `series` is a pair: the x values, and the y values with the shape [x, seeds]. Values without a column for
    seeds are a guide, and are drawn thin. `x` and `y` describe the axes, and `at` marks an x value.

    >>> sizes, steps = course.Scale("batch size", (0, 5)), course.Scale("steps", (0, 100))
    >>> course.spreads.bands("SGD", {"tuned": ([1, 4], [[80, 90, 95], [20, 30, 35]])}, sizes, steps).alt
    'steps against batch size: tuned goes from 90 to 30'
    """
    points = {name: (as_array(across), as_array(values)) for name, (across, values) in series.items()}
    measured = look.colours([name for name, (_, values) in points.items() if values.ndim == 2])
    guides = dict(zip([name for name in points if name not in measured], cycle([":", "--", "-."])))
    keys = tuple((name, measured.get(name, look.INK), guides.get(name, "-")) for name in points)

    def draw(axes: Axes) -> None:
        if at is not None:
            axes.axvline(at, color=look.SLIDER, lw=7, zorder=0)
        for name, colour, dashes in keys:
            across, values = points[name]
            if name in guides:
                axes.plot(across, values, dashes, color=colour, lw=1.1)
                continue
            values = np.where(np.isfinite(values), values, 10 * axes.get_ylim()[1])  # draw non-finite runs off the top
            axes.fill_between(across, values.min(1), values.max(1), color=colour, alpha=0.25, lw=0)
            marker = "o" if len(across) <= MOST_MARKED else ""
            axes.plot(across, np.median(values, 1), color=colour, marker=marker, markersize=3, lw=1.8)

    ends = ((name, np.median(points[name][1][[0, -1]], 1)) for name in measured)
    said = ", ".join(f"{name} goes from {first:.3g} to {last:.3g}" for name, (first, last) in ends)
    return Pane(Backdrop(title, x, y, keys), draw, f"{y.label} against {x.label}: {said}")


def cloud(title: str, gradients: Tensor, right: Tensor) -> Pane:
    """Plot an arrow for each row of `gradients`, with its true length and its true angle to the gradient `right`.

    >>> course.spreads.cloud("batches of 4", torch.tensor([[1.0, 2], [1, -2]]), right=torch.tensor([1.0, 0])).alt
    "Against a true gradient of norm 1, a batch's is 2 off to the side"
    """
    rows, target = as_array(gradients), as_array(right)
    rows, target = rows / np.linalg.norm(target), target / np.linalg.norm(target)
    along = rows @ target
    sides = np.resize([1, -1], len(rows))  # the sign is arbitrary, as "across" stands for many dimensions
    across = sides * np.linalg.norm(rows - np.outer(along, target), axis=1)

    def draw(axes: Axes) -> None:
        axes.quiver(0 * along, 0 * along, along, across, color=look.BLUE, alpha=0.6, width=1.3, **ARROW)
        axes.quiver(0, 0, 1, 0, color=look.INK, width=3, **ARROW)

    keys = (("single batches", look.BLUE, FILL), ("the true gradient", look.INK, FILL))
    scales = Scale("along the true gradient", (-1.5, 3.5)), Scale("at right angles", (-3, 3))
    said = f"Against a true gradient of norm 1, a batch's is {np.abs(across).mean():.2g} off to the side"
    return Pane(Backdrop(title, *scales, keys), draw, said)
