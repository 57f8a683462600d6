"""The colours and layout that all figures share. Only drawing code imports this, and it never uses pyplot."""

import base64
import io
import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from accumlab._jupyter import PANEL, WIDGET
from accumlab._text import image_tag

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#B5A800",
)  # fmt: skip
INK, GREY, PALE = "#222222", "#777777", "#DDDDDD"
TAN, INDIGO, TEAL = "#D2A679", "#4B3F99", "#005F60"  # no scheme has these, so they can be drawn beside any
SLIDER = "#FFF0A0"  # marks a slider's position
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW, GREY)
# A scheme has one colour in all lessons. Schemes that share a colour are the same idea, or are never drawn together.
SCHEMES_BY_COLOUR = {
    INK: ("big_batch",),
    BLUE: ("accumulate", "weight_by_count", "forward_per_sample", "detach", "the_total_over_ranks", "once"),
    ORANGE: ("divide_by_n", "each_rank_alone", "each_rank's_own_total"),
    RED: ("undivided", "before_backward"),
    GREEN: ("sum_then_backward", "collect_embeddings", "no_sync_around_both"),
    PURPLE: ("running_total", "retain_graph", "checkpointing", "β₂_=_0.95"),
    YELLOW: ("last_only", "detach_the_output", "no_sync_around_backward", "β₂_by_the_half-life_rule"),
    SKY: ("exact_batchnorm", "gradient_cache", "cut_at_output"),
}
# Kinds of memory, parts of a forecast, and the effects of float16 on a number have fixed colours too.
MEMORY_COLOURS = {"other": GREY, "gradients": INDIGO, "activations": TAN}
FLOAT16_COLOURS = {"become 0": RED, "lose digits": ORANGE, "stay accurate": BLUE, "overflow": PURPLE}
_COLOURS = MEMORY_COLOURS | FLOAT16_COLOURS | {name: key for key, names in SCHEMES_BY_COLOUR.items() for name in names}
_COLOURS |= {"weights": GREY, "optimizer state": GREEN, "activations and temporaries": TAN}

WIDTH, DPI = 8.4, 100  # inches, and pixels an inch
TITLE_WIDTH = 88  # characters that fit in one line of a title


def colours(names: Iterable[str]) -> dict[str, str]:
    """Return a colour for each name: its own if it has one, and otherwise one that the other names don't use."""
    known = {name: _COLOURS.get(name, _COLOURS.get(name.partition(",")[0].replace(" ", "_").lower())) for name in names}
    # A single series gets teal, so that it isn't mistaken for the first series of a neighbouring plot.
    spare = [colour for colour in PALETTE if colour not in known.values()] if len(known) > 1 else [TEAL]
    unknown = [name for name, colour in known.items() if colour is None]
    spare = spare or list(PALETTE)
    return {name: colour or spare[unknown.index(name) % len(spare)] for name, colour in known.items()}


class Picture(Figure):
    """A matplotlib Figure that a notebook shows with alt text, whatever the backend."""

    alt = ""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=DPI, facecolor="white", metadata={"Software": None})
        return buffer.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return png_bundle(self.png(), self.alt)


def png_bundle(png: bytes, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    data = base64.b64encode(png).decode()
    # JupyterLab ignores an image's alt metadata, so the same picture goes out as HTML too.
    tag = image_tag("image/png", data, alt)
    return {"image/png": data, "text/html": tag, "text/plain": alt}, {"image/png": {"alt": alt}}


def literal(text: str) -> str:
    """Keep matplotlib from reading a user's dollar signs as mathematics."""
    return text.replace("$", r"\$")


def picture(
    title: str, columns: int = 1, *, height: float = 3.3, left: float = 0.85, gap: float = 0.3, legend: int = 0
) -> tuple[Picture, list[Axes]]:
    """Return a figure under `title`, and its row of axes, with room below for `legend` lines of a legend.

    `height` and the margin `left` are in inches, and the `gap` between axes is a share of their width. Margins are
    fixed, because a layout engine would draw every figure twice.
    """
    lines = textwrap.wrap(title, TITLE_WIDTH) or [""]
    top, bottom = 0.45 + 0.21 * len(lines), 0.58 + 0.25 * legend
    height += 0.25 * legend + 0.21 * (len(lines) - 1)
    figure = Picture(figsize=(WIDTH, height), dpi=DPI, facecolor="white")
    figure.alt = title
    heading = literal("\n".join(lines))
    figure.suptitle(heading, x=0.015, y=1 - 0.1 / height, ha="left", fontsize=11, fontweight="bold", color=INK)
    margins = {"left": left / WIDTH, "right": 0.975, "top": 1 - top / height, "bottom": bottom / height, "wspace": gap}
    row = list(figure.subplots(1, columns, squeeze=False, gridspec_kw=margins)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(labelsize=9, color=GREY)
        axes.xaxis.label.set_fontsize(9.5)
        axes.yaxis.label.set_fontsize(9.5)
        axes.locator_params(nbins=5)
    return figure, row


def legend_below(figure: Figure, axes: Axes, columns: int = 4) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, map(literal, labels), loc="lower center", ncols=columns, frameon=False, fontsize=9)


def live_bundle(widget: Any, png: bytes, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a notebook's output: a widget, and a still picture for where widgets don't run."""
    bundle, metadata = png_bundle(png, alt)
    del bundle["text/html"]
    # This is built by hand, because widgets in ipywidgets 7 have no `_repr_mimebundle_`.
    bundle[WIDGET] = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    if hasattr(widget, "_repr_mimebundle_") and isinstance(own := widget._repr_mimebundle_(), tuple):
        metadata |= own[1]  # on Colab, anywidget's metadata names the widget manager that can show it
    return bundle, {**metadata, PANEL: True}
