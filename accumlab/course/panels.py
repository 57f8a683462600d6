"""Sliders that rerun a function and show its picture.

`ipywidgets.interact` is not used, because it swallows exceptions, so a broken slider would pass a headless run.
"""

import html
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from accumlab._plotting import Picture, live_bundle
from accumlab._shell import shell
from accumlab.course.display import error_box, failed_claim
from accumlab.course.figure_cache import Drawn

MOST_BUTTONS, MOST_BUTTON_LETTERS = 4, 50  # that fit in one row; more choices go into a dropdown
_FOR_SCREEN_READERS = "position:absolute;width:1px;height:1px;overflow:hidden;clip-path:inset(50%)"
# A widget's layout has no opacity, so dimming takes a class. It waits a little, so that quick redraws don't flicker.
_STALE = "accumlab-stale"
_STYLE = f"""<style>
.{_STALE} {{ opacity: 0.25; transition: opacity 0.2s 0.5s }}
.accumlab-panel .widget-slider .widget-readout {{ flex: none; margin-left: 8px }}
</style>"""


class Panel:
    """Controls above a picture that is redrawn when they move, as `panel` returns them.

    `controls` are the widgets by name, and `error` is what the latest redraw raised, as text, or None.
    """

    every: "weakref.WeakSet[Panel]" = weakref.WeakSet()  # so that the tests can find and move them

    def __init__(self, draw: Callable[..., Picture | Drawn], options: dict[str, Sequence[Any]]) -> None:
        parameters = inspect.signature(draw).parameters
        self.draw, self.options = draw, {name: list(values) for name, values in options.items()}
        self.controls = {}
        for name, values in self.options.items():
            if name not in parameters or not values:
                raise ValueError(f"the control {name!r} needs a list of values, and a parameter of that name to go to")
            default = parameters[name].default
            self.controls[name] = _control(name, values, default if default in values else values[0])
            self.controls[name].observe(self._redraw, names="value")
        self.image = widgets.Image(format="png", layout={"max_width": "100%", "width": "840px", "margin": "0"})
        self.message = widgets.HTML()
        self.caption = widgets.HTML()  # an Image widget takes no alt text, and a tooltip breaks its view
        style = widgets.HTML(_STYLE, layout={"display": "none"})  # separate, so that a move doesn't restyle the page
        self.widget = widgets.VBox([*self.controls.values(), self.message, self.image, self.caption, style])
        self.widget.add_class("accumlab-panel")
        self.alt = ""
        self.error: str | None = None
        self._cache: dict[tuple[int, ...], tuple[bytes, str]] = {}
        self._cached_at: int | None = None  # the notebook's execution count when the cache was last cleared
        self._show()  # errors are not caught here, so a panel that can't draw at all fails its cell
        Panel.every.add(self)

    def picture(self, **values: Any) -> Picture | Drawn:
        """Return the picture for other `values` of the controls, without moving them. It has `png()` and `alt`.

        Each keyword names a control. Controls that are left out keep their present values.

        >>> panel = course.panel(lambda size=2: course.bars("Samples", {"count": {"batch": size}}), size=[1, 2, 4])
        >>> panel.picture(size=4).alt, panel.controls["size"].value
        ('Samples. count: batch 4', 2)
        """
        return self.draw(**{name: control.value for name, control in self.controls.items()} | values)

    def _clear_cache(self) -> None:
        self._cache = {}

    def _show(self) -> None:
        position = tuple(self.options[name].index(control.value) for name, control in self.controls.items())
        cells_run = getattr(shell(), "execution_count", None)
        if cells_run != self._cached_at:  # any cell may have changed what `draw` uses
            self._clear_cache()
            self._cached_at = cells_run
        if position not in self._cache:
            picture = self.picture()
            self._cache[position] = picture.png(), picture.alt
        self.image.value, self.alt = self._cache[position]
        self.caption.value = f'<span role="status" style="{_FOR_SCREEN_READERS}">{html.escape(self.alt)}</span>'

    def _redraw(self, _: Any) -> None:
        self.error = None
        self.image.add_class(_STALE)  # until it matches the controls again
        try:
            self._show()
            self.image.remove_class(_STALE)
        except KeyboardInterrupt:
            self.error = "Interrupted. Move a control to draw again."
        except Exception as error:  # kept as text: a traceback would keep tensors alive
            self.error = failed_claim(error) or _explained(error)
        self.message.value = error_box(self.error) if self.error else ""

    def sweep(self) -> int:
        """Move each control to both ends and back, and return the number of moves. Raise if a redraw fails."""
        moves = 0
        for name, control in self.controls.items():
            for value in (self.options[name][0], self.options[name][-1], control.value):
                moves += value != control.value
                control.value = value
                if self.error:
                    raise RuntimeError(f"the panel failed at {name}={value!r}: {self.error}")
        return moves

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return live_bundle(self.widget, bytes(self.image.value), self.alt)


def _explained(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, LookupError | NameError):
        return (
            "A result that this panel draws is missing, as happens after an interrupted cell. Run the code cell above "
            f"this panel again, and then the panel's own cell. ({text})"
        )
    return text


def _control(name: str, values: list[Any], value: Any) -> Any:
    common = {"value": value, "description": name.replace("_", " ")}
    style = {"description_width": "130px"}
    layout = {"width": "auto", "max_width": "520px"}  # a narrow window shortens the track, not the value
    if values == [False, True] and isinstance(values[0], bool):
        return widgets.Checkbox(**common, style=style, layout=layout)
    if isinstance(values[0], str) and (len(values) > MOST_BUTTONS or len("".join(values)) > MOST_BUTTON_LETTERS):
        return widgets.Dropdown(**common, options=values, style=style, layout=layout)
    if isinstance(values[0], str):
        return widgets.ToggleButtons(**common, options=values, style={**style, "button_width": "auto"})
    # The slider redraws while it is dragged. The browser holds moves back while the kernel is busy, so none queue up.
    return widgets.SelectionSlider(**common, options=values, style=style, layout=layout)


def panel(draw: Callable[..., Picture | Drawn], **options: Sequence[Any]) -> Panel:
    """Return a control for each of `options`, over its list of values, above the picture that `draw` returns.

    `draw` gets each control's value by its name. A control starts at `draw`'s default for it.

    >>> panel = course.panel(lambda size=2: course.bars("Samples", {"count": {"batch": size}}), size=[1, 2, 4])
    >>> panel.controls["size"].value = 4
    >>> panel.alt
    'Samples. count: batch 4'
    """
    return Panel(draw, options)
