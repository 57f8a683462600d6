"""Lay out Graphviz source as SVG and PNG, with the Graphviz that pygraphviz carries."""

import base64
import html
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accumlab._text import image_tag

WIDEST = 620  # points: a notebook's column
TALLEST = 6000  # points, for a bitmap
# Graphviz frees an uninitialised pointer for a label that starts with a line break, as torchviz's nameless tensors do.
_EMPTY_FIRST_LINE = re.compile(r'label\s*=\s*"(?=\n|\\[nlr])')


def escape(text: str) -> str:
    """Make text safe inside an HTML-like label, where Graphviz also expands backslash codes."""
    return html.escape("".join(c if c.isprintable() else " " for c in text)).replace("\\", "\\\\")


def _render(source: str, form: str) -> bytes:
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError("drawing a graph needs pygraphviz: pip install pygraphviz, or use print(graph)") from error
    graph = pygraphviz.AGraph(string=_EMPTY_FIRST_LINE.sub(r"\g<0> ", source))
    graph.graph_attr["size"] = f"{WIDEST / 72},{TALLEST / 72 if form == 'png' else 1000}"
    with _quiet_stderr():
        return graph.draw(format=form, prog="dot")


def render_dot(source: str) -> str:
    svg = _render(source, "svg").decode()
    # Titles and comments hold node ids, which in torchviz's source are memory addresses.
    return re.sub(r"<title>.*?</title>\n?|<!--.*?-->\n?", "", svg[svg.index("<svg") :], flags=re.DOTALL)


def dot_bundle(source: str, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a notebook's output: sharp SVG, and a PNG, because JupyterLab hides SVG in an untrusted notebook."""
    svg, png = render_dot(source), base64.b64encode(_render(source, "png")).decode()
    tag = image_tag("image/svg+xml", base64.b64encode(svg.encode()).decode(), alt)
    data = {"image/svg+xml": svg, "image/png": png, "text/html": tag, "text/plain": alt}
    return data, {"image/svg+xml": {"alt": alt}, "image/png": {"alt": alt}}


@contextmanager
def _quiet_stderr() -> Iterator[None]:
    """Discard C-level stderr, where the bundled fontconfig would warn about newer system settings."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
