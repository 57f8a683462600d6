"""Group a graph's operations into few enough boxes to read, and open a box into its parts.

A box is always a run of operations that are consecutive in forward order, so folding can't create a cycle.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from os.path import commonprefix
from typing import Any

MOST_BOXES = 12  # the most that one box opens into, which is about a screen's worth
LONGEST_REPEAT = 120  # operations in one iteration of a loop; a transformer layer has about 50


@dataclass(frozen=True, eq=False)
class Box:
    """Consecutive `Operation`s or `GraphNode`s, drawn as one. `name` is that of their module or modules, or ""."""

    members: Sequence[Any]
    name: str = ""

    @cached_property
    def repeats(self) -> int:
        """How many copies of one sequence of operations the box holds."""
        text = _as_text(member.op for member in self.members)
        return len(text) // (text + text).find(text, 1)


def named(members: Sequence[Any], depth: int = 0) -> Box:
    """Return a box named after its members' modules. The first `depth` parts of their names are the parent's."""
    paths = [path for member in members if len(path := _path(member)) > depth]
    children = list(dict.fromkeys(path[depth] for path in paths))
    if len(children) <= 1:
        return Box(members, ".".join(commonprefix(paths)))
    first, last, parent = children[0], children[-1], ".".join(paths[0][:depth])
    if not (first.isdigit() and last.isdigit()):
        return Box(members, f"{first} … {last}")
    return Box(members, f"{parent}[{first}:{int(last) + 1}]" if parent else f"layers {first} to {last}")


def split(box: Box, most: int = MOST_BOXES) -> list[Box]:
    """Return what a box opens into: its modules or else its operations, joined until there are at most `most`."""
    depth = _depth(box)
    parts = _by_module(box) or [Box([member]) for member in box.members]
    if box.repeats == 1:
        parts = _join_repeats(parts, depth, most)
    total, sizes = len(box.members), [len(part.members) for part in parts]
    starts = list(accumulate(sizes, initial=0))[:-1]
    if box.repeats > 1:
        groups = [start * box.repeats // total * most // box.repeats for start in starts]
    else:  # group by the position of each part's middle, so that a large part stays alone
        groups = [(start + size // 2) * most // total for start, size in zip(starts, sizes, strict=True)]
    if box.repeats == 1 and len(parts) <= most or groups[0] == groups[-1]:
        return parts
    runs = groupby(zip(groups, parts, strict=True), key=lambda pair: pair[0])
    return [_joined([part for _, part in run], depth) for _, run in runs]


def first_view(boxes: list[Box], most: int = MOST_BOXES) -> list[Box]:
    """Open the largest boxes while there is room. Long repeats stay closed, and so does a model's single layer."""
    has_modules = any(box.name for box in boxes)

    def is_worth_opening(box: Box) -> bool:
        is_long_repeat = box.repeats > 1 and len(box.members) > most
        return len(box.members) > 1 and not is_long_repeat and (not has_modules or bool(_by_module(box)))

    boxes = split(boxes[0], most) if len(boxes) == 1 and not boxes[0].name and boxes[0].repeats == 1 else boxes[:]
    tried = set()
    while untried := [box for box in boxes if box not in tried]:
        tried.add(box := max(untried, key=lambda box: len(box.members)))
        room = most - len(boxes) + 1
        if room > 1 and is_worth_opening(box) and len(parts := split(box, room)) <= room:
            boxes[boxes.index(box) : boxes.index(box) + 1] = parts
    return boxes


def _path(member: Any) -> list[str]:
    return member.module.split(".") if member.module else []


def _depth(box: Box) -> int:
    """Return how many parts of their modules' names all the members share."""
    return len(commonprefix([_path(member) for member in box.members]))


def _by_module(box: Box) -> list[Box]:
    """Return a box for each call of a child module, and for what lies between them. A single layer has none."""
    depth = _depth(box)
    runs = [list(run) for _, run in groupby(box.members, key=lambda member: _path(member)[depth : depth + 1])]
    return [named(run, depth) for run in runs] if len(runs) > 1 else []


def _joined(parts: Sequence[Box], depth: int) -> Box:
    return parts[0] if len(parts) == 1 else named([member for part in parts for member in part.members], depth)


def _join_repeats(parts: list[Box], depth: int, most: int) -> list[Box]:
    """At each place, join the repeating pattern that covers the most parts, if it has over `most` operations."""
    text = _as_text(tuple(member.op for member in part.members) for part in parts)
    joined, start = [], 0
    while start < len(parts):
        length = 1
        for period in range(1, min(LONGEST_REPEAT, (len(parts) - start) // 2) + 1):
            pattern, times = text[start : start + period], 1
            while text.startswith(pattern, start + times * period):
                times += 1
            length = max(length, times * period if times > 1 else 1)
        if sum(len(part.members) for part in parts[start : start + length]) <= most:
            length = 1
        joined.append(_joined(parts[start : start + length], depth))
        start += length
    return joined


def _as_text(items: Iterable[object]) -> str:
    """Encode each distinct item as one character, so that fast `str` methods can search the sequence."""
    codes: dict[object, str] = {}
    return "".join(codes.setdefault(item, chr(len(codes))) for item in items)
