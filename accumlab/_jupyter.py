"""A Jupyter server extension that saves each panel as a still picture.

Jupyter shows a saved widget in preference to its picture, but the widget stops working when its kernel ends. The server
loads this module as it starts, so it imports nothing heavy.
"""

from typing import Any

PANEL = "accumlab/panel"  # in an output's metadata
WIDGET = "application/vnd.jupyter.widget-view+json"
STILL = "This is a still picture. To get its controls, run this cell after those above it, or choose Run All Cells."


def freeze_panels(notebook: dict[str, Any]) -> None:
    """Take each panel's widget out of a notebook, and put a line above its picture that says how to get it back."""
    for cell in notebook.get("cells", ()):
        outputs = cell.get("outputs", [])
        for place, output in reversed(list(enumerate(outputs))):
            if output.get("metadata", {}).pop(PANEL, False):
                output["data"].pop(WIDGET, None)
                line = {"text/html": f"<i>{STILL}</i>", "text/plain": STILL}
                outputs.insert(place, {"output_type": "display_data", "data": line, "metadata": {}})


def _before_save(model: dict[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        freeze_panels(model["content"])


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_save)
