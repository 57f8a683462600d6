"""The key frames as one plain picture, for wherever the player doesn't run."""

import io
import textwrap
import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path
from PIL import Image

from accumlab import _plotting as look
from accumlab._text import shorten
from accumlab.player.scene import CHIPS, DOWN, FILLS, HEIGHT, WIDTH, Scene, legend_of, look_at

PAGE, GRAPH = 840, 560  # widths, in pixels
LEAST_ACROSS = 134  # from one box to the next: less than in the live player, so that four columns fit
MARGIN, TOP, ROW, CURVE, ARROWHEAD, RING = 12, 22, 19, 46, 6, 3  # pixels
ROWS_IN_VIEW, STACKS_IN_VIEW, LEGEND_COLUMNS = 9, 2, 3
LEAST_MEMORY = 1000  # bytes; a smaller peak comes from a few scalars, and is not worth a chart
# The ink, border and dashes of the states that are not drawn plainly. They follow player.css.
PLAIN = ("black", look.GREY, "-")
OUTLINES = {
    "unknown": ("black", look.GREY, "--"),
    "freed": ("#B22400", "#B22400", "--"),
    "changed": ("white", FILLS["changed"], "-"),
    "gone": ("#888888", "#AAAAAA", ":"),
    "walked": ("black", look.BLUE, "-"),
}
SHARE_FILL = "#EEF5FA"


def key_frames(scene: Scene) -> list[int]:
    """Return the indices of the frames to draw.

    One is the last frame with a backward call or an error. The other has the last change to the graph before that frame
    or, after an error, before the first backward call that ran the failing node. If there is no backward call and no
    error, they are the middle frame and the last.
    """
    frames = scene["frames"]
    eventful = [number for number, frame in enumerate(frames) if frame["walked"] or frame["error"]]
    if not eventful:
        return sorted({(len(frames) - 1) // 2, len(frames) - 1})
    last = eventful[-1]
    cause = next((number for number in eventful if frames[last]["fault"] in frames[number]["walked"]), last)
    # The line just before may have changed nothing, as when it leaves a loop.
    changes = (found["from"] for box in scene["boxes"] for found in box["looks"] if found["from"] < cause)
    return sorted({max(changes, default=0), last})


def still(scene: Scene) -> tuple[bytes, str]:
    """Return a PNG of the key frames, and its alt text."""
    figure = look.Picture(dpi=look.DPI)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    numbers, top = key_frames(scene), 0.0
    for number in numbers:
        top = _draw_frame(axes, scene, number, top)
    top = _draw_legend(axes, scene, numbers, top)
    for line in textwrap.wrap(scene["note"], 120):
        _text(axes, 10, top + 8, line, style="italic")
        top += 18
    axes.set(xlim=(0, PAGE), ylim=(top, 0))
    figure.set_size_inches(PAGE / look.DPI, top / look.DPI)
    frames = (scene["frames"][number] for number in numbers)
    alt = " ".join(f"Line {frame['lines'][0]}: {frame['caption']}" for frame in frames)
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        png = figure.png()
    return _in_few_colours(png), f"Key frames of the player. {alt} {scene['note']}".replace("`", "").strip()


def _in_few_colours(png: bytes) -> bytes:
    """Return the PNG with a palette, which halves its size. A lesson stores several."""
    buffer = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(buffer, "png")
    return buffer.getvalue()


def _draw_legend(axes: Axes, scene: Scene, numbers: list[int], top: float) -> float:
    """Draw the legend, and return where it ends. It leaves out the bars, since a still's boxes have none."""
    looks = [found for number in numbers for box in scene["boxes"] if (found := look_at(box, number))]
    legend = dict(legend_of(scene, [scene["frames"][number] for number in numbers], looks))
    legend.pop("bar", None)
    axes.plot([0, PAGE], [top, top], color="#DDDDDD", lw=1)
    y = top
    for place, (name, text) in enumerate(legend.items()):
        row, column = divmod(place, LEGEND_COLUMNS)
        x, y = 10 + column * PAGE / LEGEND_COLUMNS, top + 14 + ROW * row
        _draw_key(axes, name, x, y)
        _text(axes, x + 22, y, text, size=8, color="#555555")
    return y + 12


def _draw_key(axes: Axes, name: str, x: float, y: float) -> None:
    if name == "chip-0":
        _chip(axes, x + 7, y, "A")
    elif name == "carried":
        _text(axes, x, y, "→", size=13, weight="bold", color=FILLS[name])
    else:
        _, border, dashes = OUTLINES.get(name, PLAIN)
        fill = FILLS.get(name, "white")
        axes.add_patch(Rectangle((x, y - 6), 14, 11, facecolor=fill, edgecolor=border, linestyle=dashes))


def _draw_frame(axes: Axes, scene: Scene, number: int, top: float) -> float:
    """Draw one frame, and return where the next may begin."""
    frame = scene["frames"][number]
    line = frame["lines"][0]
    where = ", ".join(filter(None, [f"frame {number + 1} of {len(scene['frames'])}", frame["turn"], f"line {line}"]))
    axes.add_patch(Rectangle((0, top), PAGE, 26, color="#FBE3D6" if frame["error"] else "#E3EFF7", lw=0))
    _text(axes, 10, top + 13, shorten(dict(scene["lines"]).get(line, ""), 72), family="monospace", weight="bold")
    _text(axes, PAGE - 10, top + 13, where, ha="right", color="#555555")
    top += 26
    for text in textwrap.wrap(frame["caption"].replace("`", ""), 118):
        top += 17
        _text(axes, 10, top - 3, text, color="#B22400" if frame["error"] else look.INK)
    top += 8
    side = _draw_stacks(axes, frame, _draw_heading(axes, "What each backward call added to .grad", top))
    if scene["memory"]["peak"] >= LEAST_MEMORY:
        side = _draw_memory(axes, scene, number, _draw_heading(axes, "Memory over time, up to this line", side))
    return max(_draw_graph(axes, scene, number, top), side) + 10


def _draw_graph(axes: Axes, scene: Scene, number: int, top: float) -> float:
    """Draw the first view. A large graph is cropped to its latest columns and rows."""
    frame, boxes = scene["frames"][number], scene["boxes"]
    box_of = [place for place, box in enumerate(boxes) for _ in range(*box["span"])]
    walked = {box_of[node] for node in frame["walked"]}
    fault = None if frame["fault"] is None else box_of[frame["fault"]]
    looks = {place: found for place, box in enumerate(boxes) if (found := look_at(box, number))}
    cells = np.array([(boxes[place]["column"], boxes[place]["row"]) for place in looks] or [(0, 0)])
    last = cells.max(0) if fault is None else np.array([boxes[fault]["column"], boxes[fault]["row"]])
    columns = 1 + max((box["column"] for box in boxes), default=0)
    across = np.clip((GRAPH - 2 * MARGIN) // columns, LEAST_ACROSS, scene["grid"]["across"])
    hidden = np.maximum(0, last - (GRAPH // across - 1, ROWS_IN_VIEW - 1))
    corners = _cells_in_view(boxes, hidden) * (across, DOWN) + (MARGIN, top + TOP)
    height = TOP + DOWN * (1 + min(cells[:, 1].max() - hidden[1], ROWS_IN_VIEW - 1))
    window = Rectangle((0, top), GRAPH - 14, height, transform=axes.transData)
    for source, target, is_carried in _edges(scene, box_of):
        if source in looks and target in looks and corners[target][0] >= 0:
            is_walked = target in walked and target != fault
            colour = look.BLUE if is_walked else "#CCCCCC" if looks[target]["state"] == "gone" else look.GREY
            colour, width = (FILLS["carried"], 2.5) if is_carried else (colour, 2 if is_walked else 1)
            is_top = target == 0 or boxes[target - 1]["column"] != boxes[target]["column"]
            arrow = _arrow(corners[source], corners[target], is_top)
            axes.add_patch(PathPatch(arrow, fill=False, color=colour, lw=width, zorder=2.5)).set_clip_path(window)
    for place, found in looks.items():
        x, y = corners[place]
        if 0 <= x <= GRAPH - WIDTH and top <= y <= top + height - HEIGHT:
            _draw_box(axes, boxes[place], found, x, y, top)
            holders = dict.fromkeys(name for node, name in frame["holders"] if box_of[node] == place)
            _mark_box(axes, x, y, place in walked, place == fault, ", ".join(holders))
    return top + height


def _cells_in_view(boxes: list[dict[str, Any]], hidden: np.ndarray) -> np.ndarray:
    """Return each box's column and row, without the `hidden` ones. Leaves stay in view, since arrows start at them."""
    cells = np.array([(box["column"], box["row"]) for box in boxes]).reshape(-1, 2) - hidden
    leaves = [place for place, box in enumerate(boxes) if not box["row"]]
    cells[leaves, 0] = np.maximum(cells[leaves, 0], np.arange(len(leaves)))
    return cells


def _edges(scene: Scene, box_of: list[int]) -> list[tuple[int, int, bool]]:
    """Return the edges between boxes. A box of many leaves gets one to each column, or they would hide the rest."""
    edges: dict[object, tuple[int, int, bool]] = {}
    for source, target, is_carried in ((box_of[a], box_of[b], is_carried) for a, b, is_carried in scene["edges"]):
        if source != target:
            end = f"column {scene['boxes'][target]['column']}" if scene["boxes"][source]["leaves"] > 1 else target
            edges.setdefault((source, end), (source, target, is_carried))
    return list(edges.values())


def _arrow(start: np.ndarray, end: np.ndarray, ends_at_top: bool) -> Path:
    """Return a curve between two boxes' corners, as player.js routes it."""
    (x0, y0), (x1, y1) = start, end
    if y1 > y0 and (ends_at_top or (x0, y0 + DOWN) == (x1, y1)):
        x0, y0, x1 = x0 + WIDTH / 4, y0 + HEIGHT, x1 + WIDTH / 4
        curve = [(x0, y0), (x0, y1 - 4), (x1, y1 - DOWN + HEIGHT + 4), (x1, y1)]
    else:
        y0, y1 = y0 + HEIGHT / 2, y1 + HEIGHT / 2
        x1 -= RING
        x0, away = (x0, -MARGIN) if x0 >= x1 else (x0 + WIDTH, LEAST_ACROSS - WIDTH)
        curve = [(x0, y0), (x0 + away, y0), (x1 - abs(away), y1), (x1, y1)]
    tip, before = complex(*curve[3]), complex(*curve[2])
    back = ARROWHEAD * (before - tip) / abs(before - tip)
    head = [(point.real, point.imag) for point in (tip + back * (1 + 0.6j), tip, tip + back * (1 - 0.6j))]
    return Path(curve + head, [Path.MOVETO, *[Path.CURVE4] * 3, Path.MOVETO, Path.LINETO, Path.LINETO])


def _draw_box(axes: Axes, box: dict[str, Any], found: dict[str, Any], x: float, y: float, top: float) -> None:
    fill = FILLS.get(found["state"], "white")
    ink, border, dashes = OUTLINES.get(found["state"], PLAIN)
    axes.add_patch(Rectangle((x, y), WIDTH, HEIGHT, facecolor=fill, edgecolor=border, linestyle=dashes, zorder=2))
    _text(axes, x + WIDTH / 2, y + 11, box["title"], ha="center", color=ink, size=8.5)
    _text(axes, x + WIDTH / 2, y + 25, found["status"], ha="center", color=ink, size=8)
    _text(axes, x + WIDTH / 2, top + 9, box["heading"], ha="center", color="#555555", size=8.5)
    if box["forward"]:
        _chip(axes, x + 2, y, box["forward"])


def _mark_box(axes: Axes, x: float, y: float, is_walked: bool, is_fault: bool, holders: str) -> None:
    if is_walked:
        colour, ring = "#D50000" if is_fault else look.BLUE, (WIDTH + 2 * RING, HEIGHT + 2 * RING)
        axes.add_patch(Rectangle((x - RING, y - RING), *ring, fill=False, color=colour, lw=2, zorder=2))
    if is_fault or holders:
        text, fill, ink = ("raised here", "#D50000", "white") if is_fault else (holders, FILLS["tag"], "black")
        tag = {"facecolor": fill, "edgecolor": look.GREY, "lw": 0.5, "boxstyle": "round,pad=0.2"}
        _text(axes, x + WIDTH - 3, y + HEIGHT + 6, shorten(text, 17), ha="right", size=7.5, color=ink, bbox=tag)


def _draw_heading(axes: Axes, text: str, top: float) -> float:
    _text(axes, GRAPH, top + 9, text, color="#555555", size=8.5)
    return top + 20


def _draw_stacks(axes: Axes, frame: dict[str, Any], top: float) -> float:
    filled = [stack for stack in frame["stacks"] if stack["rows"]]
    for stack in (filled or frame["stacks"])[:STACKS_IN_VIEW]:
        for row in stack["rows"]:
            axes.add_patch(Rectangle((GRAPH, top), 270, ROW, facecolor=SHARE_FILL, edgecolor=look.GREY, lw=0.6))
            _text(axes, GRAPH + 5, top + 10, row["name"] + " stepped" * row["stepped"], size=8)
            _text(axes, GRAPH + 265, top + 10, shorten(row["amount"], 22), ha="right", size=8)
            for place, letter in enumerate(row["forwards"]):
                _chip(axes, GRAPH + (104 if row["stepped"] else 54) + 19 * place, top + 10, letter)
            top += ROW
        axes.plot([GRAPH, GRAPH + 270], [top, top], color=look.INK, lw=1.2)
        _text(axes, GRAPH, top + 11, shorten(f"{stack['name']}: {stack['total']}", 40), size=8.5, weight="bold")
        top += 30
    return top


def _draw_memory(axes: Axes, scene: Scene, number: int, top: float) -> float:
    memory = scene["memory"]
    points = np.array([point for point in memory["points"] if point[0] < number + 1], dtype=float)
    points = np.vstack([points, [number + 1, *points[-1, 1:]]])
    x = GRAPH + 270 * points[:, 0] / len(scene["frames"])
    floor = np.full(len(x), top + CURVE)
    for kind, colour in look.MEMORY_COLOURS.items():
        ceiling = floor - CURVE * points[:, 1 + memory["kinds"].index(kind)] / max(1, memory["peak"])
        axes.fill_between(x, floor, ceiling, step="post", color=colour, lw=0)
        floor = ceiling
    axes.plot([GRAPH, GRAPH + 270], [top + CURVE] * 2, color=look.INK, lw=1.2)
    axes.plot([x[-1]] * 2, [top, top + CURVE], color=look.INK, lw=1)
    label = f"now {scene['frames'][number]['live']} (overall {memory['label']})"
    _text(axes, GRAPH, top + CURVE + 11, label, size=8.5, weight="bold")
    for place, (kind, colour) in enumerate(reversed(look.MEMORY_COLOURS.items())):
        axes.add_patch(Rectangle((GRAPH + 95 * place, top + CURVE + 22), 10, 10, color=colour))
        _text(axes, GRAPH + 95 * place + 15, top + CURVE + 27, kind, size=8, color="#555555")
    return top + CURVE + 36


def _chip(axes: Axes, x: float, y: float, letter: str) -> None:
    fill = CHIPS[(ord(letter[0]) - ord("A")) % len(CHIPS)] if letter[0].isalpha() else "#555555"
    chip = {"facecolor": fill, "edgecolor": look.GREY, "lw": 0.5, "boxstyle": "round,pad=0.2"}
    _text(axes, x, y, letter, ha="center", size=7.5, family="monospace", weight="bold", color="white", bbox=chip)


def _text(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, **{"size": 9, "va": "center", "color": look.INK, "parse_math": False, **style})
