"""Draw memory traces."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np
from matplotlib.axes import Axes

from accumlab._charts import FILL, Backdrop, Bar, Pane, Scale, bar_chart, bar_pane, chart
from accumlab._modules import spoken
from accumlab._plotting import GREY, INK, MEMORY_COLOURS, TAN, Picture
from accumlab._text import format_bytes, shorten_left
from accumlab.memory.trace import MemoryTrace

MOST_MODULES = 10  # bars, which is about half a screen
_MODULE_COLOURS = ("#5C3A1A", "#9C6B38", TAN, "#EED9BF")  # shades of the activations' colour


def unit_for(size: float) -> tuple[str, float]:
    """Return the unit for an axis that reaches to `size` bytes, and how many bytes that unit has."""
    return ("GB", 1e9) if size >= 2e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)


def memory(
    title: str,
    trace: MemoryTrace,
    top: float,
    *,
    limit: float | None = None,
    limit_name: str = "",
    modules: Sequence[str] = (),
) -> Pane:
    """Plot the live bytes of `trace` over time, split by kind or else by `modules`, on an axis up to `top` bytes.

    `limit` draws a horizontal line at that many bytes, which the legend calls `limit_name`.

    >>> with accumlab.track_memory() as trace:
    ...     ones = torch.ones(1000)
    >>> course.panes.memory("one tensor", trace, top=5000).alt
    'one tensor: memory peaks at 4 kB'
    """
    layers = {kind: np.asarray(trace.timeline[kind]) for kind in MEMORY_COLOURS if any(trace.timeline[kind])}
    palette = [MEMORY_COLOURS[kind] for kind in layers]
    if modules:
        own = {spoken(module): np.asarray(trace.timeline_of(module)) for module in modules}
        layers = {**own, "the rest": sum(layers.values()) - sum(own.values())}  # type: ignore[dict-item]
        palette = [*islice(cycle(_MODULE_COLOURS), len(own)), GREY]
    unit, scale = unit_for(top)
    sizes = np.array(list(layers.values()) or [np.zeros(1)]) / scale

    def draw(axes: Axes) -> None:
        moments = _highest_moments(sizes.sum(0), int(axes.bbox.width))
        axes.set_xlim(0, max(1, sizes.shape[1] - 1))
        axes.stackplot(moments, sizes[:, moments], colors=palette or None, step="post", lw=0)
        if limit is not None:
            axes.axhline(limit / scale, color=INK, linestyle="--", lw=1.2)

    keys = [(name, colour, FILL) for name, colour in zip(layers, palette, strict=True)]
    keys += [(limit_name, INK, "--")] if limit is not None and limit_name else []
    backdrop = Backdrop(title, Scale("time"), Scale(f"memory in use ({unit})", (0, 1.06 * top / scale)), tuple(keys))
    return Pane(backdrop, draw, f"{title}: memory peaks at {format_bytes(trace.peak_bytes)}".removeprefix(": "))


def _highest_moments(total: np.ndarray, most: int) -> list[int]:
    """Return at most `most` indices into a trace: the highest point of each stretch, so that the peak is kept."""
    stretches = np.array_split(np.arange(len(total)), min(most, len(total)))
    return [stretch[total[stretch].argmax()] for stretch in stretches]


def plot_traces(title: str, traces: Mapping[str, MemoryTrace], limit: float | None = None) -> Picture:
    """Draw memory over time for each of `traces`, on one scale. `limit` draws a horizontal line at that many bytes.

    >>> with accumlab.track_memory() as trace:
    ...     ones = torch.ones(1000)
    >>> course.memory("It fits", {"one tensor": trace}, limit=5000).alt
    'It fits. one tensor: memory peaks at 4 kB'
    """
    top = 1.08 * max(1, limit or 0, *(trace.peak_bytes for trace in traces.values()))  # with room for the peak's label
    panes = [memory(name, trace, top, limit=limit, limit_name="the limit") for name, trace in traces.items()]
    figure = chart(title, *panes)
    for axes, trace in zip(figure.axes, traces.values(), strict=True):
        peak = f"peak {format_bytes(trace.peak_bytes)}"
        axes.text(0.98, 0.99, peak, transform=axes.transAxes, ha="right", va="top", fontsize=9.5, color=INK)
    return figure


def plot_modules(trace: MemoryTrace, title: str | None, depth: int | None) -> Picture:
    """Draw a bar for each of the modules that held the most at the peak, and one for all the others."""
    totals = trace.by_module(depth)
    bars = [
        Bar(spoken(shorten_left(module, 36)) or "outside the layers", size, format_bytes(size), TAN)
        for module, size in islice(totals.items(), MOST_MODULES)
    ]
    if rest := list(totals.values())[MOST_MODULES:]:
        bars.append(Bar(f"{len(rest):,} more", sum(rest), format_bytes(sum(rest)), GREY))
    title = title or f"Where the peak of {format_bytes(trace.peak_bytes)} was made, largest first"
    return bar_chart(title, [bar.name for bar in bars], bar_pane("", bars, "alive at the peak"))
