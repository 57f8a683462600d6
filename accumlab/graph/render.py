"""Lay out Graphviz source as SVG, with the Graphviz that pygraphviz carries."""

import base64
import html
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

WIDEST = 620  # points: a notebook's column


def escape(text: str) -> str:
    """Make text safe inside an HTML-like label, where Graphviz also expands backslash codes."""
    return html.escape("".join(c if c.isprintable() else " " for c in text)).replace("\\", "\\\\")


def render_dot(source: str) -> str:
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError("drawing a graph needs pygraphviz: pip install pygraphviz, or use print(graph)") from error
    graph = pygraphviz.AGraph(string=source)
    graph.graph_attr["size"] = f"{WIDEST / 72},1000"
    with _quiet_stderr():
        svg = graph.draw(format="svg", prog="dot").decode()
    # Titles and comments hold node ids, which in torchviz's source are memory addresses.
    return re.sub(r"<title>.*?</title>\n?|<!--.*?-->\n?", "", svg[svg.index("<svg") :], flags=re.DOTALL)


def svg_bundle(svg: str, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    data = base64.b64encode(svg.encode()).decode()
    tag = f'<img alt="{html.escape(alt)}" style="max-width:100%" src="data:image/svg+xml;base64,{data}">'
    return {"image/svg+xml": svg, "text/html": tag, "text/plain": alt}, {"image/svg+xml": {"alt": alt}}


@contextmanager
def _quiet_stderr() -> Iterator[None]:
    """The bundled fontconfig complains about newer system settings, from C, straight into the notebook."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
