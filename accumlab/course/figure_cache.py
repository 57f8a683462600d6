"""Pictures that are quick enough to follow a slider.

Axes, ticks and legends take matplotlib most of its time, and don't change as a slider moves. So they are drawn
once, as a backdrop, and each picture draws only its title and its data on top.
"""

import functools
import io
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from accumlab._charts import FILL, GAPS, Backdrop, Pane, legend_handles
from accumlab._plotting import TITLE_WIDTH, literal, picture, png_bundle

__all__ = ["FILL", "Backdrop", "Drawn", "Pane", "side_by_side"]  # lesson 15 makes a pane of its own

ROW = 3  # panes in a row; a fourth would leave no room for their legends
_TITLE_PIXELS = 35  # the height of the title's band, which is cropped from the second row


@dataclass(frozen=True, repr=False)
class Drawn:
    """A finished picture, for a panel or a cell's last line."""

    data: bytes
    alt: str

    def png(self) -> bytes:
        return self.data

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return png_bundle(self.data, self.alt)


def side_by_side(title: str, *panes: Pane) -> Drawn:
    """Draw up to six of `course.panes`, three to a row, under a `title` that states their finding.

    >>> course.side_by_side("The loss falls", course.panes.curves("training", {"SGD": [2, 1]}, "step", "loss")).alt
    'The loss falls. loss against step: SGD goes from 2 to 1'
    """
    if not 1 <= len(panes) <= 2 * ROW or not all(isinstance(pane, Pane) for pane in panes):
        raise TypeError("side_by_side takes a title and then one to six panes, such as course.panes.curves(...)")
    rows = [_row(title, panes[:ROW])]
    if panes[ROW:]:
        rows.append(_row("", panes[ROW:])[_TITLE_PIXELS:])
    buffer = io.BytesIO()
    Image.fromarray(np.vstack(rows)).convert("RGB").save(buffer, "png", compress_level=3)
    return Drawn(buffer.getvalue(), ". ".join([title, *(pane.alt for pane in panes)]))


def _row(title: str, panes: tuple[Pane, ...]) -> np.ndarray:
    lines = textwrap.wrap(title, TITLE_WIDTH)
    canvas, background = _cached_backdrop(tuple(pane.backdrop for pane in panes), max(1, len(lines)))
    figure = canvas.figure
    canvas.restore_region(background)
    heading = figure.texts[0]
    heading.set_text(literal("\n".join(lines)))
    figure.draw_artist(heading)
    for axes, pane in zip(figure.axes, panes, strict=True):
        _draw_once(axes, pane)
    return np.array(canvas.buffer_rgba())


def _draw_once(axes: Axes, pane: Pane) -> None:
    """Draw the pane's data, and leave the axes as they were for the next picture."""
    fixed = set(axes.get_children())
    try:
        pane.draw(axes)
        for artist in sorted((child for child in axes.get_children() if child not in fixed), key=lambda a: a.zorder):
            axes.draw_artist(artist)
    finally:
        for artist in set(axes.get_children()) - fixed:
            artist.remove()
        axes.containers.clear()


@functools.lru_cache(maxsize=16)  # each takes about 3 MB
def _cached_backdrop(backdrops: tuple[Backdrop, ...], title_lines: int) -> tuple[Any, Any]:
    """Draw a row's axes and legends, and return the canvas with a copy of its pixels."""
    columns = 2 if len(backdrops) < ROW else 1
    legend = max(math.ceil(len(backdrop.keys) / columns) for backdrop in backdrops)
    placeholder = " ".join(["x" * TITLE_WIDTH] * title_lines)
    figure, row = picture(placeholder, len(backdrops), height=3.1, left=0.75, gap=GAPS[len(backdrops)], legend=legend)
    figure.texts[0].set_text("")
    for axes, backdrop in zip(row, backdrops, strict=True):
        backdrop.apply_to(axes)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (-0.06, -0.25), "ncols": columns}
        axes.legend(*legend_handles(backdrop.keys), **place, frameon=False, fontsize=9)
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return canvas, canvas.copy_from_bbox(figure.bbox)
