"""A figure with controls: live in JupyterLab, and a picture everywhere else."""

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import ipywidgets as widgets

from ..errors import LabkitError
from .style import WIDTH_PIXELS, Picture, number


class Explorer(widgets.VBox):
    def __init__(self, draw: Callable[..., Picture], controls: dict[str, widgets.ValueWidget]) -> None:
        self._draw = draw
        self.controls = controls
        self.picture = self._current_picture()
        # Without a width of its own, an image in a box is stretched.
        layout = widgets.Layout(width=f"{WIDTH_PIXELS}px", max_width="100%")
        self._image = widgets.Image(value=self.picture.png, format="png", layout=layout)
        self._problem = widgets.HTML()
        super().__init__([widgets.HBox(list(controls.values())), self._problem, self._image])
        for control in controls.values():
            control.observe(self._redraw, "value")

    def _current_picture(self) -> Picture:
        return self._draw(**{name: control.value for name, control in self.controls.items()})

    def _redraw(self, _change: object) -> None:
        try:
            self.picture = self._current_picture()
        except LabkitError as error:  # raised from a callback, it would only reach JupyterLab's log
            self._problem.value = escape(str(error))
            return
        self._problem.value = ""
        self._image.value = self.picture.png

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A front end with no live kernel falls back on the picture."""
        data, metadata = self.picture._repr_mimebundle_()
        return super()._repr_mimebundle_(**options) | data, metadata


def explore(draw: Callable[..., Picture], *, start: dict[str, Any] | None = None, **choices: Iterable[Any]) -> Explorer:
    """Show `draw(name=choice, ...)`, with a slider for each keyword of numbers and a drop-down for each of strings.

    A control begins at its value in `start`, or else at its first choice.
    """
    first = start or {}
    return Explorer(draw, {name: _control(name, list(each), first.get(name)) for name, each in choices.items()})


def _control(name: str, choices: list[Any], start: Any) -> widgets.ValueWidget:
    if not choices:
        raise LabkitError(f"explore: {name} has no choices")
    value = choices[0] if start is None else start
    common = {"description": name.replace("_", " "), "value": value, "style": {"description_width": "initial"}}
    if isinstance(value, str):
        return widgets.Dropdown(options=choices, **common)
    labels = [f"{choice:,}" if isinstance(choice, int) else number(choice) for choice in choices]
    return widgets.SelectionSlider(options=list(zip(labels, choices, strict=True)), continuous_update=False, **common)
