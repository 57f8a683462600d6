"""Give each box one cell of a grid for all frames. Time runs down a column, and each iteration has its own column.

Graphviz isn't asked, because it would order the columns as it pleases.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from accumlab._text import plural
from accumlab.graph.fold import Box, first_view, split
from accumlab.graph.nodes import Operation
from accumlab.player.frames import Recording, Turns

MOST_ROWS = 7  # for one line of code. With the row of leaves, they fit a laptop's screen
FEW_ROWS = 4  # for a line of a small model in a loop, where it is the columns that tell the story
SMALL_MODEL = 30  # operations
FEW_OPERATIONS = 3  # a line with no module and no more than these gets a box for each
MOST_LEAF_BOXES = 3


@dataclass
class GridCell:
    box: Box
    column: int
    row: int  # 0 is the row of leaves


@dataclass
class Layout:
    cells: list[GridCell] = field(default_factory=list)
    columns: list[Turns | None] = field(default_factory=list)  # None is the time before the recording
    home: dict[int, GridCell] = field(default_factory=dict)  # by a node's id

    def add(self, cell: GridCell) -> None:
        self.home.update({member.id: cell for member in cell.box.members})
        self.cells.append(cell)


def lay_out(recording: Recording) -> Layout:
    layout = Layout()
    origins, structure = recording.origins, recording.structure
    operations = [operation for _, operation in sorted(structure.items()) if operation.name is None]

    def column_of(operation: Operation) -> tuple[Turns | None, int]:
        origin = origins[operation.id]
        return origin.position.turns if origin.position else None, origin.after

    def line_of(operation: Operation) -> object:
        return origins[operation.id].position, origins[operation.id].frame

    columns = [(turns, list(run)) for (turns, _), run in groupby(operations, column_of)]
    for column, (turns, members) in enumerate(columns):
        layout.columns.append(turns)
        row = 0
        for _, line in groupby(members, line_of):
            for box in _boxes_of_line(list(line), len(columns) > 2):
                row = 1 + max([row, *_rows_above(box, layout)])
                layout.add(GridCell(box, column, row))
    _add_leaves(layout, structure)
    return layout


def _boxes_of_line(operations: list[Operation], has_many_columns: bool) -> list[Box]:
    if any(operation.module for operation in operations):
        most = FEW_ROWS if has_many_columns and len(operations) <= SMALL_MODEL else MOST_ROWS
        return first_view(split(Box(operations), most), most) if len(operations) > 1 else [Box(operations)]
    return [Box([operation]) for operation in operations] if len(operations) <= FEW_OPERATIONS else [Box(operations)]


def _rows_above(box: Box, layout: Layout) -> Iterator[int]:
    """Yield the rows of a box's inputs. Earlier iterations don't count, or a long loop would be a staircase."""
    for member in box.members:
        for source in filter(None, map(layout.home.get, member.inputs)):
            if not (layout.columns[source.column] and layout.columns[-1]):
                yield source.row


def _add_leaves(layout: Layout, structure: Mapping[int, Operation]) -> None:
    """Put the leaves along the top, each above its first use if there is room. A model's parameters share a box."""
    first_use: dict[int, int] = {}
    for key, cell in layout.home.items():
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
        layout.add(
            GridCell(Box(leaves, names[0] if len(names) == 1 else owner or plural(len(names), "other")), column, 0)
        )
