"""The player as a notebook's widget, and as one HTML file."""

import json
from pathlib import Path

import anywidget
import traitlets

from accumlab._files import joined_scripts
from accumlab._plotting import MEMORY_COLOURS
from accumlab.player.scene import FILLS, Scene

HERE = Path(__file__).parent
SCRIPT = joined_scripts(HERE.parent / "graph" / "viewport.js", HERE / "graph.js", HERE / "player.js")
COLOURS = FILLS | MEMORY_COLOURS | {"gradients": "#6F62C4"}  # the charts' indigo is too dark for a dark theme
STYLE = (HERE / "player.css").read_text(encoding="utf-8")
STYLE += "".join(f".accumlab-player .{name} {{ --fill: {colour} }}\n" for name, colour in COLOURS.items())
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; \
style-src 'unsafe-inline'">
<title>A training loop, line by line</title>
<style>
:root {{ color-scheme: light dark }}
body {{ max-width: 1100px; margin: 16px auto; padding: 0 12px }}
{style}
</style>
<main></main>
<script type="module">
{script}
mount(document.querySelector("main"), {scene});
document.querySelector(".accumlab-player").focus();
</script>
</html>
"""
BEFORE_SCENE, AFTER_SCENE = PAGE.format(style=STYLE, script=SCRIPT, scene="\0").split("\0")


def page_of(scene: Scene) -> str:
    # Escape "<", so that a "</script>" in the user's code can't end the script.
    return BEFORE_SCENE + json.dumps(scene).replace("<", "\\u003c") + AFTER_SCENE


class Player(anywidget.AnyWidget):
    """The player's widget. The whole scene is sent once, so moving between frames needs no kernel."""

    _esm, _css = SCRIPT, STYLE
    scene = traitlets.Dict().tag(sync=True)
    page = traitlets.List([BEFORE_SCENE, AFTER_SCENE]).tag(sync=True)  # for the button that saves it
