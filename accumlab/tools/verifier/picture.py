"""The gradient's error by module and step, against the tolerance."""

import math
import re

import numpy as np
from matplotlib.axes import Axes

from accumlab._plotting import BLUE, GREY, PALE, RED, Picture, literal, picture
from accumlab._text import format_error, shorten_left
from accumlab.tools.verifier.judge.outcome import Compared, Judgement

MOST_MODULES, MOST_STEPS, LONGEST_NAME = 12, 6, 26  # more would not be readable at a page's width
LOWEST, HIGHEST = 1e-9, 1e2  # errors beyond these are drawn at the edge


def plot_errors(judgement: Judgement) -> Picture:
    if not judgement.compared:
        figure, (axes,) = picture(f"No gradient was compared. {_title(judgement)}", height=0.75 + 0.58)
        axes.set_axis_off()
        return figure
    steps = _worth_showing(judgement.compared)
    modules = _worst_modules(steps)
    names = [shorten_left(name, LONGEST_NAME) for name in modules]
    left = 0.35 + 0.075 * max(map(len, names))
    figure, row = picture(_title(judgement), len(steps), height=1.75 + 0.24 * len(modules), left=left, gap=0.12)
    for axes, step in zip(row, steps, strict=True):
        _draw_step(axes, step, modules, judgement.tolerance.same)
        axes.set_yticks(range(len(names)), list(map(literal, names)) if axes is row[0] else [""] * len(names))
    shown = len(modules), len({module for step in steps for module in step.errors})
    which = f" The worst {shown[0]} of {shown[1]} modules." if shown[0] < shown[1] else ""
    label = f"relative gradient error. The dashed line is the tolerance, and a red dot is a difference.{which}"
    figure.supxlabel(label, fontsize=9.5)
    return figure


def _draw_step(axes: Axes, step: Compared, modules: list[str], tolerance: float) -> None:
    errors = np.nan_to_num([step.errors.get(module, 0.0) for module in modules], nan=HIGHEST).clip(LOWEST, HIGHEST)
    colours = [RED if error > tolerance and not step.agrees else BLUE for error in errors]
    axes.hlines(range(len(modules)), LOWEST, errors, color=PALE)
    axes.scatter(errors, range(len(modules)), c=colours, zorder=3, clip_on=False)
    axes.axvline(tolerance, color=GREY, linestyle="--", linewidth=1)
    axes.set(xscale="log", xlim=(LOWEST, HIGHEST), ylim=(len(modules) - 0.5, -0.5))
    axes.set_xticks([1e-8, 1e-4, 1], ["1e-8", "1e-4", "1"])
    axes.minorticks_off()
    axes.set_title(f"step {step.step}: total error {format_error(step.distance.error)}", fontsize=9.5, loc="left")


def _title(judgement: Judgement) -> str:
    if judgement.verdict == "same":
        return f"Same: the gradient is within {judgement.tolerance.same:g} of the reference's at every step"
    if judgement.verdict == "undecided":
        return f"Undecided: {judgement.reason}"
    first = judgement.differences[0]
    without_figures = re.sub(r" \([^()]*cosine[^()]*\)$", "", first.message)
    return f"Different at step {first.step}: {without_figures.replace('`', '')}"


def _worth_showing(compared: list[Compared]) -> list[Compared]:
    """Return the steps around the first that differs."""
    first = next((index for index, step in enumerate(compared) if not step.agrees), 0)
    start = max(0, min(first - 2, len(compared) - MOST_STEPS))
    return compared[start : start + MOST_STEPS]


def _worst_modules(steps: list[Compared]) -> list[str]:
    """Return the modules with the largest errors, in the model's own order."""
    worst: dict[str, float] = {}
    for step in steps:
        for module, error in step.errors.items():
            worst[module] = max(worst.get(module, 0.0), math.inf if math.isnan(error) else error)
    chosen = set(sorted(worst, key=lambda module: -worst[module])[:MOST_MODULES])
    return [module for module in worst if module in chosen]
