"""Draw the results of experiments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from accumlab._charts import CROSS, Bar, Pane, bar_chart, bar_pane, chart, curves
from accumlab._plotting import GREY, Picture, colours
from accumlab._text import format_bytes, format_error, format_seconds, shorten
from accumlab.experiments.results import Comparison, Leak, Row
from accumlab.memory.plot import unit_for

# A logarithmic axis has no 0, so an error of 0 is drawn at this power of ten, below the precision's own rounding.
FLOAT64_FLOOR, FLOAT32_FLOOR = -17, -9
_TOLERATED = "#EEEEEE"  # the band of errors that rounding or noise explains


def plot_comparison(result: Comparison, title: str | None) -> Picture:
    """Draw each scheme's error, memory and time as bars."""
    rows, palette = result.rows, colours(row.scheme for row in result.rows)
    floor = FLOAT64_FLOOR if result.settings["precision"] == "float64" else FLOAT32_FLOOR

    def error_bar(row: Row) -> Bar:
        if row.error is None:
            return Bar(row.scheme, 0, "out of memory" if row.out_of_memory else "raised an error", GREY)
        return Bar(row.scheme, _exponent(row.error, floor) - floor, format_error(row.error), palette[row.scheme])

    errors = list(map(error_bar, rows))
    panes = [bar_pane("gradient error", errors, f"grey area: only {_tolerance_name(result)}", least=-floor)]
    for name, field, say in (("peak memory", "peak_bytes", format_bytes), ("time", "seconds", format_seconds)):
        amounts = [(row.scheme, getattr(row, field) or 0) for row in rows]
        if any(amount for _, amount in amounts):
            bars = [Bar(scheme, amount, say(amount) if amount else "", palette[scheme]) for scheme, amount in amounts]
            panes.append(bar_pane(name, bars, ""))
    figure = bar_chart(title or _default_title(result), [shorten(row.scheme, 28) for row in rows], *panes)
    ticks = range(0, floor, -(-floor // 2))
    figure.axes[0].set_xticks([tick - floor for tick in ticks], [f"1e{tick}" if tick else "1" for tick in ticks])
    figure.axes[0].axvspan(0, math.log10(result.tolerance) - floor, color=_TOLERATED, zorder=0)
    return figure


def _exponent(error: float, floor: int) -> float:
    return math.log10(max(error, 10.0**floor))


def _tolerance_name(result: Comparison) -> str:
    return "rounding" if result.noise_floor is None else "noise"


def _default_title(result: Comparison) -> str:
    right = [row for row in result.rows if row.error is not None and row.error <= result.tolerance]
    reference = "big batch" if result.reference == "big_batch" else "reference"
    text = f"{len(right)} of {len(result.rows)} schemes give{'s' * (len(right) == 1)} the {reference}'s gradient"
    measured = [row for row in right if row.peak_bytes]
    if len(measured) < 2:
        return text
    return f"{text}; {min(measured, key=lambda row: row.peak_bytes or 0).scheme} takes the least memory"


def plot_sweep(result: Comparison, title: str | None) -> Picture:
    """Draw each scheme's memory, speed and error against the micro-batch size."""
    peaks = [row.peak_bytes for row in result.rows if row.peak_bytes]
    if title is None and peaks:
        span = f"from {format_bytes(min(peaks))} to {format_bytes(max(peaks))}"
        title = f"{result.settings['task']}: one batch takes {span}"
    unit, scale = unit_for(max(peaks, default=0))
    limit, zero = result.settings.get("limit"), 10.0**FLOAT64_FLOOR

    def pane(label: str, value: Callable[[Row], float | None], log: str = "x", **options: Any) -> Pane:
        series = _series(result, lambda row: max(1, row.micro_batch_size), value)
        return curves("", series, "micro-batch size", label, log=log, **options)

    def peak(row: Row) -> float | None:
        return math.inf if row.out_of_memory else row.peak_bytes and row.peak_bytes / scale

    top = 1.15 * limit / scale if limit else None  # so that the crosses lie above the limit
    figure = chart(
        title or "Gradient error by micro-batch size",
        _with_crosses(result, pane(f"peak memory ({unit})", peak, limit=limit and limit / scale, ylim=(0, top))),
        pane("samples a second", result.throughput, ylim=(0, None)),
        pane("gradient error (relative)", lambda row: None if row.error is None else max(row.error, zero), "xy"),
    )
    sizes = sorted({max(1, row.micro_batch_size) for row in result.rows})
    for axes in figure.axes:
        axes.set(xticks=sizes[:: math.ceil(len(sizes) / 6)], xlim=(sizes[0] / 1.25, sizes[-1] * 1.25))
    errors = figure.axes[2]
    errors.set_yticks([zero, 1e-12, 1e-8, 1e-4, 1], ["0", "1e-12", "1e-8", "1e-4", "1"])
    errors.set_ylim(bottom=zero / 10)
    errors.axhspan(zero / 10, result.tolerance, color=_TOLERATED, zorder=0)
    errors.text(0.45, 0.05, _tolerance_name(result), transform=errors.transAxes, size=9)
    return figure


def plot_leak(result: Leak, title: str | None) -> Picture:
    """Draw each loop's live memory and step time against the step."""
    most = {name: max(row.live_bytes or 0 for row in rows) for name, rows in result.by_scheme().items()}
    finding = "Memory reaches " + " and ".join(f"{format_bytes(size)} with {name}" for name, size in most.items())
    unit, scale = unit_for(max(most.values()))
    sizes = _series(
        result, lambda row: row.step, lambda row: math.inf if row.failure else (row.live_bytes or 0) / scale
    )
    times = _series(result, lambda row: row.step, lambda row: row.seconds and 1000 * row.seconds)
    return chart(
        title or finding,
        _with_crosses(result, curves("", sizes, "step", f"memory left in use ({unit})", ylim=(0, None))),
        curves("", times, "step", "step time (ms)", ylim=(0, None)),
    )


def _series(result: Comparison | Leak, x: Callable[[Any], int], y: Callable[[Any], float | None]) -> dict[str, Any]:
    """Return each scheme's points in the order of `x`, without those whose `y` was not measured."""
    rows: Sequence[Any] = result.rows
    series: dict[str, Any] = {row.scheme: {} for row in rows}
    for row in sorted(rows, key=x):
        if (value := y(row)) is not None:
            series[row.scheme][x(row)] = value
    return series


def _with_crosses(result: Comparison | Leak, pane: Pane) -> Pane:
    """Add "out of memory" to the legend if any run ran out. A leak's rows can fail in no other way."""
    if not any(row.out_of_memory if isinstance(row, Row) else row.failure for row in result.rows):
        return pane
    return replace(pane, backdrop=replace(pane.backdrop, keys=(*pane.backdrop.keys, ("out of memory", GREY, CROSS))))
