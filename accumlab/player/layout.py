"""Give each box one cell of a grid for all frames. Time runs down a column, and each iteration has its own column.

Graphviz is not used, because it would not keep the columns in order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from accumlab._text import plural
from accumlab.graph.fold import Box, first_view, split
from accumlab.graph.nodes import Operation
from accumlab.player.frames import Recording, Turns

MOST_ROWS = 7  # for one line of code. With the row of leaves, they fit a laptop's screen
FEW_ROWS = 4  # for a small model in a loop, where the columns matter more than the rows
SMALL_MODEL = 30  # a model counts as small up to this many operations
FEW_OPERATIONS = 3  # a line with no module and no more than these gets a box for each
MANY_COLUMNS = 3  # from this many columns on, a small model gets only FEW_ROWS
MOST_LEAF_BOXES = 3


@dataclass(eq=False)
class GridCell:
    box: Box
    column: int
    row: int  # 0 is the row of leaves
    turns: Turns | None = None  # None for leaves, and for the time before the recording
    is_top: bool = False  # whether it is the first box of operations in its column


def lay_out(recording: Recording) -> dict[int, GridCell]:
    """Return each node's cell, by its id. The nodes of one box are consecutive in the result."""
    cells: dict[int, GridCell] = {}
    origins, structure = recording.origins, recording.structure
    operations = [operation for _, operation in sorted(structure.items()) if operation.name is None]

    def column_of(operation: Operation) -> tuple[Turns | None, int]:
        origin = origins[operation.id]
        return origin.position.turns if origin.position else None, origin.after

    def line_of(operation: Operation) -> object:
        return origins[operation.id].position, origins[operation.id].frame

    columns = [(turns, list(run)) for (turns, _), run in groupby(operations, column_of)]
    for column, (turns, members) in enumerate(columns):
        row = 0
        for _, line in groupby(members, line_of):
            for box in _boxes_of_line(list(line), len(columns) >= MANY_COLUMNS):
                sources = (cells[key] for member in box.members for key in member.inputs if key in cells)
                # A box lies below its inputs. Earlier iterations don't count, or a long loop would be a staircase.
                above = [source.row for source in sources if not (source.turns and turns)]
                cell = GridCell(box, column, 1 + max([row, *above]), turns, is_top=row == 0)
                cells |= {member.id: cell for member in box.members}
                row = cell.row
    _add_leaves(cells, structure)
    return cells


def _boxes_of_line(operations: list[Operation], has_many_columns: bool) -> list[Box]:
    if any(operation.module for operation in operations):
        most = FEW_ROWS if has_many_columns and len(operations) <= SMALL_MODEL else MOST_ROWS
        return first_view(split(Box(operations), most), most) if len(operations) > 1 else [Box(operations)]
    return [Box([operation]) for operation in operations] if len(operations) <= FEW_OPERATIONS else [Box(operations)]


def _add_leaves(cells: dict[int, GridCell], structure: Mapping[int, Operation]) -> None:
    """Put the leaves along the top, each above its first use if there is room. A model's parameters share a box."""
    first_use: dict[int, int] = {}
    for key, cell in cells.items():
        for parent in structure[key].inputs:
            first_use.setdefault(parent, cell.column)
    owners: dict[str, list[Operation]] = {}
    for _, leaf in sorted(structure.items()):
        if leaf.name is not None:
            owner = leaf.name.partition(".")[0]
            owners.setdefault(owner if owner in owners or len(owners) < MOST_LEAF_BOXES else "", []).append(leaf)
    column = -1
    for owner, leaves in owners.items():
        names = list(dict.fromkeys(leaf.name or "" for leaf in leaves))
        column = max(column + 1, min(first_use.get(leaf.id, 0) for leaf in leaves))
        cell = GridCell(Box(leaves, names[0] if len(names) == 1 else owner or plural(len(names), "other")), column, 0)
        cells |= {leaf.id: cell for leaf in leaves}
