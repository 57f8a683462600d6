"""A snapshot in a notebook. A click on a box asks the kernel to lay the graph out again, with that box open."""

import base64
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from accumlab._files import joined_scripts
from accumlab._plotting import live_bundle
from accumlab.graph.draw import boxes_of, dot_source
from accumlab.graph.nodes import Snapshot
from accumlab.graph.render import render_dot

HERE = Path(__file__).parent


class GraphWidget(anywidget.AnyWidget):
    _esm = joined_scripts(HERE / "viewport.js", HERE / "widget.js")
    svg = traitlets.Unicode().tag(sync=True)
    opened = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, graph: Snapshot, svg: str) -> None:
        super().__init__(svg=svg)
        self.observe(lambda change: self.set_trait("svg", render_dot(dot_source(graph, change.new))), "opened")


def with_widget(graph: Snapshot) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the picture as a notebook's output, with the widget if there is a box to open."""
    data, metadata = graph.still()
    if "image/png" not in data or all(len(box.members) == 1 for box in boxes_of(graph)):
        return data, metadata
    widget = GraphWidget(graph, data["image/svg+xml"])
    return live_bundle(widget, base64.b64decode(data["image/png"]), data["text/plain"])
