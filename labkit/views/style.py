"""What a result is shown as: a picture in the one style, a picture with controls, or a table."""

import textwrap
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from html import escape
from io import BytesIO
from typing import Any

import ipywidgets as widgets
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from ..display import Table
from ..errors import LabkitError

# Okabe and Ito's palette, which survives every common colour blindness. Markers and dashes repeat what colour says.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
_DASHES = ("-", "--", "-.", ":")
GREY = "#5f6368"

_WIDTH_INCHES = 8.0
_DOTS_PER_INCH = 130
WIDTH_PIXELS = 760  # as shown, which is fewer than are drawn
_PALETTE_SIZE = 128
_TITLE_CHARACTERS = 88
_BASIS_CHARACTERS = 140

_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "text.parse_math": False,  # a $ in a user's label is a dollar
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
}


@dataclass(frozen=True, repr=False)
class Picture:
    png: bytes
    description: str  # stands in for the image where that cannot be seen

    def __repr__(self) -> str:
        return self.description

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": b64encode(self.png).decode(), "text/plain": self.description}
        return data, {"image/png": {"width": WIDTH_PIXELS}}


def render(draw: Callable[[Axes], None], title: str, basis: str, height_inches: float = 3.7) -> Picture:
    """Without pyplot, so that no window opens and the user's own style is left alone."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((_WIDTH_INCHES, height_inches), dpi=_DOTS_PER_INCH, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0)
        figure.suptitle(textwrap.fill(title, _TITLE_CHARACTERS), x=0.01, ha="left", fontsize=11, fontweight="bold")
        figure.supxlabel(textwrap.fill(basis, _BASIS_CHARACTERS), x=0.01, ha="left", fontsize=7.5, color=GREY)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    # A palette makes the file a third of the size, and a report holds dozens.
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    png = BytesIO()
    image.quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE).save(png, "png")
    return Picture(png.getvalue(), f"{title}. {basis}")


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def dashes(index: int) -> Any:
    return _DASHES[index % len(_DASHES)]


def number(value: float, percent: bool = False) -> str:
    """Three significant digits, in plain notation wherever that is short."""
    shown = 100 * value if percent else value
    text = f"{shown:,.0f}" if 100 <= abs(shown) < 1e9 else f"{shown:.3g}".replace("e-0", "e-").replace("e+0", "e")
    return f"{text}%" if percent else text


def label_ticks(axis: Axis, percent: bool = False) -> None:
    """Call once the data is drawn. Matplotlib's own log labels are TeX, which the style turns off."""
    if axis.get_scale() == "log":
        low, high = sorted(axis.get_view_interval())
        if high < 300 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 10 * low else (1, 1.5, 2, 3, 5, 7)))
        axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, percent)))


def explore(
    draw: Callable[..., Picture], *, start: dict[str, Any] | None = None, **choices: Iterable[Any]
) -> "Explorer":
    """Show `draw(name=choice, ...)`, with a slider for each keyword of numbers and a drop-down for each of strings.

    A control begins at its value in `start`, or else at its first choice.
    """
    first = start or {}
    return Explorer(draw, {name: _control(name, list(each), first.get(name)) for name, each in choices.items()})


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


def _control(name: str, choices: list[Any], start: Any) -> widgets.ValueWidget:
    if not choices:
        raise LabkitError(f"explore: {name} has no choices")
    value = choices[0] if start is None else start
    common = {"description": name.replace("_", " "), "value": value, "style": {"description_width": "initial"}}
    if isinstance(value, str):
        return widgets.Dropdown(options=choices, **common)
    labels = [f"{choice:,}" if isinstance(choice, int) else number(choice) for choice in choices]
    return widgets.SelectionSlider(options=list(zip(labels, choices, strict=True)), continuous_update=False, **common)


def table(rows: Iterable[Mapping[str, object]], *, basis: str) -> Table:
    """One mapping of column to value for each row."""
    rows = list(rows)
    header = list(dict.fromkeys(name for row in rows for name in row))
    return Table(header, [[_text(row.get(name, "")) for name in header] for row in rows], basis)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return number(value) if isinstance(value, float) else str(value)
