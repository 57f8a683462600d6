"""Turn a snapshot into Graphviz source. As in torchviz, leaves are blue, nodes grey, saves orange and outputs green."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import accumulate, groupby

from accumlab._modules import list_largest, spoken
from accumlab._text import format_bytes, plural, shorten, shorten_left
from accumlab.graph.fold import MOST_BOXES, Box, first_view, named, split
from accumlab.graph.nodes import Snapshot, own_bytes, worst_state
from accumlab.graph.render import escape

# These keep a picture within a notebook's column. What goes beyond them is counted, or cut short.
MOST_OUTPUTS, MOST_LEAVES, MOST_KINDS = 4, 3, 4  # boxes of outputs, leaves in a box, and operations named in one
LINE_WIDTH, TITLE_WIDTH = 44, 80  # characters
# States differ in text and border as well as colour. The key "" is for a box's heading.
_FILL = {"": "lightgrey", "alive": "orange", "freed": "white", "changed": "#7B2D8B", "unknown": "#EEEEEE"}
_INK = {"freed": "#B22400", "changed": "white"}
_BORDER = {"freed": 'border="2" color="#B22400" style="dashed"', "changed": 'border="3" color="#7B2D8B"'}
_SHARED = 'style=filled; fillcolor="#FDF0E6"; color="#B22400"; fontcolor="#B22400";'
_SHARED_EDGE = 'color="#B22400" penwidth=3'
_OPENED = 'style="filled,rounded"; fillcolor="#0072B210"; color="#0072B2"; labeljust=l; fontsize=11;'


def boxes_of(graph: Snapshot) -> list[Box]:
    """Return the boxes that are shown before any is opened.

    Shared and unshared nodes go in separate boxes. So do nodes in different states, if there is room.
    """
    places = sorted(range(len(graph.nodes)), key=lambda place: place not in graph.shared)
    places = [place for place in places if not _is_input(graph, place)]
    nodes = [graph.nodes[place] for place in places]
    if len(nodes) <= MOST_BOXES:
        return [named([node]) for node in nodes]
    # An operation that saved nothing counts as being in the state before it.
    first = next((node.state for node in nodes if node.state), None)
    states = list(accumulate(nodes, lambda before, node: node.state or before, initial=first))[1:]
    by_state = len(list(groupby(states))) <= MOST_BOXES
    runs = groupby(range(len(nodes)), key=lambda index: (places[index] in graph.shared, by_state and states[index]))
    return first_view([named([nodes[index] for index in run]) for _, run in runs])


def _is_input(graph: Snapshot, place: int) -> bool:
    """Return whether a node is drawn as an input: a leaf, or the transpose that Linear applies to its weight."""
    node = graph.nodes[place]
    if node.op == "TBackward0" and all(place != output for output, _ in graph.outputs):
        node = graph.nodes[node.inputs[0]]
    return node.name is not None


def lines_of(box: Box) -> list[tuple[str, str]]:
    """Return each line of a box with its state: the heading, and then a line for each state of its saved tensors."""
    lines = [("", text) for text in (spoken(shorten_left(box.name, 40)), *_operations(box)) if text]
    saved = sorted((tensor for node in box.members for tensor in node.saved), key=lambda tensor: tensor.state)
    for state, group in groupby(saved, key=lambda tensor: tensor.state):
        tensors = list(group)
        what = ", ".join(tensor.label() for tensor in tensors)
        if len(what) > LINE_WIDTH:
            first = shorten_left(tensors[0].label(), 30)
            what = f"{first}, …" if state == "changed" else plural(len(tensors), "tensor")
        size = own_bytes(tensors)
        texts = {
            "alive": f"saved: {what}" + (f" ({format_bytes(size)})" if size else ""),
            "freed": f"FREED: {what}",
            "changed": f"CHANGED IN PLACE: {what}",
            "unknown": "saved state unknown",
        }
        lines.append((state, texts[state]))
    return lines


def _operations(box: Box) -> list[str]:
    count, times = len(box.members) // box.repeats, f" × {box.repeats:,}" * (box.repeats > 1)
    if count == 1:
        return [shorten(box.members[0].op, 40) + times]
    # The operations that save something come first: they are what the picture is about.
    savers_first = sorted(box.members, key=lambda node: not node.saved)
    kinds = list(dict.fromkeys(node.op.partition("Backward")[0] for node in savers_first))
    listed = ", ".join(kinds[:MOST_KINDS]) + ", …" * (len(kinds) > MOST_KINDS)
    return [plural(count, "operation") + times, shorten(listed, 46)]


def dot_source(graph: Snapshot, opened: Collection[str] = ()) -> str:
    """Return the graph as Graphviz source.

    `opened` has the names of the boxes to draw as their parts: `box_2` is the third box, and `box_2_0` its first part.
    """
    top = {f"box_{place}": box for place, box in enumerate(boxes_of(graph))}
    closed: dict[str, Box] = {}
    frames = {name: _with_parts(name, box, opened, closed) for name, box in top.items()}
    shared_ids = {graph.nodes[place].id for place in graph.shared}
    shared = [frames.pop(name) for name, box in top.items() if box.members[0].id in shared_ids]
    largest = max((_saved_bytes(box) for box in closed.values()), default=0)
    statements = [_box(name, box, largest) for name, box in closed.items()]
    statements += [*frames.values(), *_edges(graph, closed, shared_ids)]
    if shared:
        statements.append(_cluster("shared", f"{_SHARED} label=<{escape(graph.shared_label)}>", shared))
    return (
        f"digraph {{ graph [ranksep=0.22 nodesep=0.25 pad=0.12 fontname=Helvetica fontsize=12 labelloc=t "
        f"label=<{_title(graph)} >]; node [shape=plain fontname=Helvetica fontsize=11]; "
        f'edge [arrowsize=0.6 color="#555555"]; {"; ".join(statements)} }}'
    )


def _with_parts(name: str, box: Box, opened: Collection[str], closed: dict[str, Box]) -> str:
    """Return the box's name, or a frame around its parts if it is open. Add the boxes that are drawn to `closed`."""
    if name not in opened or len(box.members) == 1:
        closed[name] = box
        return name
    parts = [_with_parts(f"{name}_{place}", part, opened, closed) for place, part in enumerate(split(box))]
    heading = escape(f"{lines_of(box)[0][1]}: {format_bytes(_saved_bytes(box))}")
    return _cluster(name, f'{_OPENED} class="opens {name}"; label=<{heading}>', parts)


def _cluster(name: str, style: str, parts: list[str]) -> str:
    return f"subgraph cluster_{name} {{ {style}; {'; '.join(parts)} }}"


def _edges(graph: Snapshot, closed: dict[str, Box], shared_ids: set[int]) -> Iterator[str]:
    """Yield the edges, and the outputs and leaves at their ends."""
    box_of = {node.id: name for name, box in closed.items() for node in box.members}
    links = [(parent, box_of[node.id], node.id) for node in graph.nodes if node.id in box_of for parent in node.inputs]
    for number, (place, shape) in enumerate(graph.outputs):
        name, rest = f"out{min(number, MOST_OUTPUTS - 1)}", len(graph.outputs) - number
        if number < MOST_OUTPUTS:
            stands_for_many = number == MOST_OUTPUTS - 1 and rest > 1
            text = f"{rest} more outputs" if stands_for_many else f"output {list(shape) or '(scalar)'}"
            yield f"{name} [label={_table([_row(text, '#CAFF70')])}]"
        links.append((place, name, -1))

    edges: dict[tuple[str, str], bool] = {}
    users: dict[int, dict[str, None]] = defaultdict(dict)
    for parent, user, user_id in links:
        node = graph.nodes[parent]
        if _is_input(graph, parent):
            users[parent if node.name else node.inputs[0]][user] = None
        elif box_of[node.id] != user:
            edges[box_of[node.id], user] = node.id in shared_ids and user_id not in shared_ids
    for (source, target), leaves_shared in edges.items():
        yield f"{source} -> {target} [weight=4 {_SHARED_EDGE * leaves_shared}]"

    # Leaves that feed the same boxes share one box.
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for place, fed in users.items():
        leaf = graph.nodes[place]
        groups[tuple(fed)].append(f"{shorten_left(leaf.name or '', 34)} {list(leaf.shape or ())}")
    for number, (targets, names) in enumerate(groups.items()):
        if len(names) > MOST_LEAVES:
            names[MOST_LEAVES - 1 :] = [f"and {len(names) - MOST_LEAVES + 1:,} more"]
        yield f"leaf{number} [label={_table([_row(name, 'lightblue') for name in names])}]"
        yield from (f'leaf{number} -> {target} [color="#5B9BB5"]' for target in targets)


def _title(graph: Snapshot) -> str:
    largest = [escape(text) for text in list_largest(graph.by_module())]
    separator = ", " if len("".join(largest)) < TITLE_WIDTH else ",<br/>"
    notes = filter(None, [largest and f"largest: {separator.join(largest)}", escape(graph.caveat)])
    return f"<b>{escape(graph.summary())}</b><br/>" + "".join(f'<font point-size="10">{n}</font><br/>' for n in notes)


def _saved_bytes(box: Box) -> int:
    return sum(node.saved_bytes for node in box.members)


def _box(name: str, box: Box, largest: int) -> str:
    """Return a box's Graphviz source. Its dark orange bar shows its saved bytes as a share of `largest`."""
    share = _saved_bytes(box) / largest if largest else 1
    fills = _FILL | ({"alive": f"orange;{max(share, 0.01):.2f}:#FFE2AD"} if share < 0.99 else {})
    rows = [_row(text, fills[state], _INK.get(state, "black")) for state, text in lines_of(box)]
    border = _BORDER.get(worst_state(tensor for node in box.members for tensor in node.saved) or "", 'border="1"')
    return f'{name} [class="{"opens " * (len(box.members) > 1)}{name}" label={_table(rows, border)}]'


def _row(text: str, fill: str, ink: str = "black") -> str:
    return f'<tr><td bgcolor="{fill}"><font color="{ink}">{escape(text)}</font></td></tr>'


def _table(rows: list[str], border: str = 'border="1"') -> str:
    return f'<<table {border} cellborder="0" cellspacing="0" cellpadding="3">{"".join(rows)}</table>>'
