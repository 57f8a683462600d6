"""Turn a recording into what is drawn, as JSON. player.js draws it live, and still.py as a picture."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from accumlab._modules import ancestor, list_largest, totals_by_module
from accumlab._text import format_bytes, plural, shorten, shorten_left
from accumlab.graph.fold import Box, named, split
from accumlab.graph.nodes import Saved, own_bytes, worst_state
from accumlab.memory.trace import MEMORY_KINDS
from accumlab.player.captions import only_leaf, show_amount, show_saved
from accumlab.player.frames import Frame, Grad, Recording, Share, Turns
from accumlab.player.layout import GridCell, lay_out
from accumlab.trace.log import Amount

Scene = dict[str, Any]
WIDTH, HEIGHT = 118, 36  # of a box, in pixels
ACROSS, DOWN = 140, 57  # from one box to the next
ACROSS_IF_CARRIED = 180  # leaves room to see the arrow from one iteration to the next
LETTERS = 18  # the characters that fit in a box
MOST_STACKS, MOST_STACK_ROWS, MOST_LETTERS, MOST_DETAILS = 4, 6, 5, 6  # what fits beside and over the graph
POINTS_A_FRAME = 8  # of the memory curve
MOST_TO_OPEN = 20_000  # operations. With more, boxes don't open, because the scene would take tens of megabytes
# The keys are the classes that player.css and still.py draw. A player shows only the entries that it uses.
LEGEND = {
    "leaf": "a leaf: backward adds to its .grad",
    "alive": "holds saved tensors",
    "bar": "a longer bar means more saved bytes",
    "empty": "needs no saved tensors",
    "freed": "backward has freed its saved tensors",
    "changed": "a saved tensor was changed in place",
    "unknown": "its saved tensors can't be seen",
    "gone": "deleted, because nothing refers to it",
    "walked": "run by this backward call",
    "carried": "a link from an earlier iteration's graph",
    "tag": "a variable that keeps the graph alive",
    "chip-0": "the letters name the forward passes",
}
CHIPS = ("#1F4E8C", "#7A4A12", "#14664F", "#8A2F66", "#555200", "#4B3F99")  # for the forward passes' letters, in turn
# The colours that are the same in a light theme, in a dark one and in a still, by class.
FILLS = {
    "leaf": "#ADD8E6",
    "alive": "#FFB733",
    "bar": "#8A4B00",
    "empty": "#E4E4E4",
    "unknown": "#E4E4E4",
    "changed": "#7B2D8B",
    "carried": "#D55E00",
    "tag": "#CAFF70",
} | {f"chip-{number}": colour for number, colour in enumerate(CHIPS)}


def scene_of(recording: Recording) -> Scene:
    """Return the scene. Nodes are renumbered so that each box holds a consecutive range of them, its `span`."""
    cells = lay_out(recording)
    numbers = {key: number for number, key in enumerate(cells)}
    stacks = _stack_names({grad.name: None for frame in recording.frames for grad in frame.grads})
    edges = [
        (numbers[parent], numbers[key], _is_carried(cells[parent], cell))
        for key, cell in cells.items()
        for parent in recording.structure[key].inputs
    ]
    across = ACROSS_IF_CARRIED if any(is_carried for _, _, is_carried in edges) else ACROSS
    scene: Scene = {
        "lines": list(recording.source.lines.items()),
        "grid": {"width": WIDTH, "height": HEIGHT, "across": across, "down": DOWN},
        "boxes": [_cell(cell, recording, numbers) for cell in dict.fromkeys(cells.values())],
        "edges": edges,
        "frames": [_frame(frame, numbers, stacks) for frame in recording.frames],
        "memory": _memory(recording),
        "note": recording.note,
    }
    looks = [look for box in scene["boxes"] for look in box["looks"]]
    return scene | {"legend": legend_of(scene, scene["frames"], looks)}


def legend_of(scene: Scene, frames: list[dict[str, Any]], looks: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Return the legend's entries for these frames, and for these `looks`, which are boxes' appearances."""
    marks = {
        "bar": any(look["bytes"] for look in looks),
        "walked": any(frame["walked"] for frame in frames),
        "carried": any(is_carried for _, _, is_carried in scene["edges"]),
        "tag": any(frame["holders"] for frame in frames),
        "chip-0": any(box["forward"] for box in scene["boxes"]),
    }
    shown = {look["state"] for look in looks}
    return [(name, text) for name, text in LEGEND.items() if name in shown or marks.get(name)]


def _is_carried(source: GridCell, target: GridCell) -> bool:
    """Return whether an edge comes from an earlier iteration, which is how a graph outlives its step."""
    return bool(source.turns and target.turns and source.turns != target.turns)


def look_at(box: dict[str, Any], frame: int) -> dict[str, Any] | None:
    """Return a box's appearance in a frame, or None if it doesn't exist yet. `looks` has an entry for each change."""
    return next((look for look in reversed(box["looks"]) if look["from"] <= frame), None)


def _cell(cell: GridCell, recording: Recording, numbers: dict[int, int]) -> dict[str, Any]:
    letters = (recording.origins[member.id].forward for member in cell.box.members)
    return _box(cell.box, recording, numbers) | {
        "column": cell.column,
        "row": cell.row,
        "leaves": len({member.name for member in cell.box.members} - {None}),
        "heading": _heading(cell.turns) if cell.is_top else "",
        "forward": next(filter(None, letters), ""),
    }


def _box(box: Box, recording: Recording, numbers: dict[int, int]) -> dict[str, Any]:
    first, is_leaf = box.members[0], box.members[0].name is not None
    opens = len(box.members) > 1 and not is_leaf and len(numbers) <= MOST_TO_OPEN
    return {
        "span": [numbers[first.id], numbers[first.id] + len(box.members)],
        "title": shorten_left(box.name, LETTERS) if is_leaf else _title(box),
        "about": _about(box, recording),
        "looks": [_leaf_look(box, recording)] if is_leaf else _looks(box, recording),
        "parts": [_box(part, recording, numbers) for part in split(box)] if opens else [],
    }


def _title(box: Box) -> str:
    times = f" × {box.repeats:,}" * (box.repeats > 1)
    if box.name:
        times *= not box.name.endswith("]")  # `blocks[0:8] × 4` would read as four copies of those eight
        return shorten_left(box.name, LETTERS - len(times)) + times
    last, count = box.members[-1].op.partition("Backward")[0], len(box.members) // box.repeats
    if count > 1:  # the name of any one of them would mislead
        return f"{count:,} nodes{times}"
    return shorten(last, LETTERS - len(times)) + times


def _looks(box: Box, recording: Recording) -> list[dict[str, Any]]:
    looks, before = [], None
    for number in range(recording.origins[box.members[0].id].frame, len(recording.frames)):
        states = recording.frames[number].states
        if (alive := {member.id: states[member.id] for member in box.members if member.id in states}) != before:
            looks.append({"from": number, **_look(alive, recording)})
        if not (before := alive):  # a deleted node never comes back
            break
    return looks


def _heading(turns: Turns | None) -> str:
    if turns is None:
        return "made earlier"
    return "iteration " + ".".join(str(turn) for _, turn in turns) if turns else ""


def _about(box: Box, recording: Recording) -> list[str]:
    """Return the lines of a box's tooltip that are the same in every frame."""
    members = box.members
    if members[0].name is not None:
        return _at_most(dict.fromkeys(f"{leaf.name} {list(leaf.shape or ())}" for leaf in members))
    names = shorten(", ".join(dict.fromkeys(operation.op for operation in members)), 120)
    about = [names if len(members) == 1 else f"{plural(len(members), 'operation')}: {names}"]
    if position := recording.origins[members[0].id].position:
        about.append(f"line {position.statement.first}: {shorten(recording.source.text_of(position.statement), 80)}")
    if module := box.name or named(members).name:
        about.append(f"module {shorten_left(module, 80)}")
    return about


def _leaf_look(box: Box, recording: Recording) -> dict[str, Any]:
    count = len({leaf.name for leaf in box.members})
    status = "leaf" if count == 1 else f"{count:,} leaves"
    frame = recording.origins[box.members[0].id].frame
    return {"from": frame, "state": "leaf", "status": status, "bytes": 0, "details": []}


def _look(alive: dict[int, tuple[Saved, ...]], recording: Recording) -> dict[str, Any]:
    if not alive:
        return {"state": "gone", "status": "deleted", "bytes": 0, "details": ["Nothing refers to it any more."]}
    saved = [tensor for tensors in alive.values() for tensor in tensors]
    state = worst_state(saved) or "empty"
    size = own_bytes(saved)
    leaf = only_leaf(saved).rpartition(".")[2]  # `weight`, since the box's title names the layer
    what = show_saved(saved) if size else leaf or plural(len(saved), "tensor")
    if size and leaf and len(f"saved {what}, {leaf}") <= LETTERS:
        what += f", {leaf}"
    statuses = {
        "empty": "saved nothing",
        "alive": f"saved {shorten_left(what, 12)}",
        "freed": "tensors FREED",
        "changed": "tensor CHANGED",
        "unknown": "state unknown",
    }
    details = _at_most(map(_detail, sorted(saved, key=lambda tensor: (tensor.state == "alive", -tensor.bytes))))
    modules = totals_by_module(((recording.structure[key].module, own_bytes(alive[key])) for key in alive), None)
    if len(modules) > 2:
        details.append(f"largest: {', '.join(list_largest(modules))}")
    return {"state": state, "status": statuses[state], "bytes": size, "details": details}


def _detail(tensor: Saved) -> str:
    if tensor.state != "alive":
        return f"{'changed in place' if tensor.state == 'changed' else tensor.state}: {tensor.label()}"
    size = format_bytes(tensor.bytes) if tensor.bytes else "counted elsewhere"
    return f"saved: {tensor.label()}, {size}" + (" (a leaf, which lives on anyway)" if tensor.parameter else "")


def _at_most(lines: Iterable[str]) -> list[str]:
    every = list(lines)
    return every[:MOST_DETAILS] + ([f"and {len(every) - MOST_DETAILS:,} more"] if len(every) > MOST_DETAILS else [])


def _frame(frame: Frame, numbers: dict[int, int], stacks: dict[str, str]) -> dict[str, Any]:
    grads = defaultdict(list)
    for grad in frame.grads:
        grads[stacks[grad.name]].append(grad)
    return {
        "lines": [frame.line, frame.position.statement.last],
        "turn": _heading(frame.position.turns),
        "caption": frame.caption,
        "error": shorten(frame.error or "", 600),
        "walked": [numbers[key] for backward in frame.effects.backwards for key in backward.walked],
        "fault": None if frame.fault is None else numbers[frame.fault],
        "holders": [[numbers[key], name] for key, names in frame.holders.items() for name in names],
        "stacks": [_stack(name, grads[name]) for name in dict.fromkeys(stacks.values())],
        "live": format_bytes(frame.live_bytes),
    }


def _stack_names(leaves: Iterable[str]) -> dict[str, str]:
    """Return the stack that shows each leaf: its own or, if there are many leaves, its module's."""
    names = list(leaves)
    stacks: dict[str, str] = {}
    for depth in range(max((name.count(".") + 1 for name in names), default=0), 0, -1):
        stacks = {
            name: f"{name}.grad" if (short := ancestor(name, depth)) == name else f"{short}.*.grad" for name in names
        }
        if len(set(stacks.values())) <= MOST_STACKS:
            return stacks
    kept = list(dict.fromkeys(stacks.values()))[: MOST_STACKS - 1]
    return {name: stack if stack in kept else "the rest" for name, stack in stacks.items()}


def _stack(name: str, grads: Sequence[Grad]) -> dict[str, Any]:
    calls = sorted({share.backward for grad in grads for share in grad.shares})
    shown = calls[1 - MOST_STACK_ROWS :] if len(calls) > MOST_STACK_ROWS else calls
    latest = [share for grad in grads for share in grad.shares[-MOST_STACK_ROWS:]]
    rows = [_row([share for share in latest if share.backward == call]) for call in shown]
    if hidden := len(calls) - len(shown):
        rows.insert(0, {"name": f"{hidden:,} earlier", "forwards": [], "amount": "", "stepped": False})
    totals = [grad.total for grad in grads if grad.total]
    total = show_amount(_joined(totals)) if totals else "None" if grads else "–"  # no leaf has this name in this frame
    is_edited = any(grad.is_edited for grad in grads)
    return {"name": shorten_left(name, 26), "rows": rows, "total": total + ", since changed" * is_edited}


def _row(shares: Sequence[Share]) -> dict[str, Any]:
    letters = list(dict.fromkeys(letter for share in shares for letter in share.forwards))
    return {
        "name": f"call {shares[0].backward}" if shares[0].backward else "from elsewhere",
        "forwards": letters if len(letters) <= MOST_LETTERS else [*letters[: MOST_LETTERS - 2], "…", letters[-1]],
        "amount": show_amount(_joined([share.amount for share in shares])),
        "stepped": any(share.is_stepped for share in shares),
    }


def _joined(amounts: Sequence[Amount]) -> Amount:
    norm, is_known = math.hypot(*(each.norm for each in amounts)), all(each.is_known for each in amounts)
    return amounts[0] if len(amounts) == 1 else Amount(norm, is_known=is_known)


def _memory(recording: Recording) -> dict[str, Any]:
    """Return the memory curve, thinned to its peaks. Each frame is one unit wide, however much it allocated."""
    series = [recording.timeline[kind] for kind in MEMORY_KINDS]
    totals = [sum(sizes) for sizes in zip(*series, strict=True)]
    points: list[list[float]] = []
    start = 0
    for number, frame in enumerate(recording.frames):
        end = max(start, frame.timeline_length - 1)
        stride = math.ceil((end - start) / POINTS_A_FRAME) or 1
        stretches = (range(first, min(first + stride, end)) for first in range(start, end, stride))
        moments = [*(max(stretch, key=totals.__getitem__) for stretch in stretches), end]
        for place, moment in enumerate(moments):
            points.append([round(number + place / len(moments), 3), *(kind[moment] for kind in series)])
        start = end
    peak = max(totals[: start + 1])
    return {"kinds": MEMORY_KINDS, "points": points, "peak": peak, "label": f"peak {format_bytes(peak)}"}
