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
from IPython.display import DisplayHandle, display
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from ..display import Table
from ..errors import LabkitError

# Okabe and Ito's palette, which survives every common colour blindness. Markers and dashes repeat what colour says.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
_DASHES = ("-", "--", "-.", ":")
GREY = "#5f6368"

# A phone shows a picture 358 px wide, where 10 pt in 5.5 inches is 9 px. So no text is smaller than that.
_WIDTH_INCHES = 5.5
_FONT_POINTS = 10
_GAP_INCHES = 0.06
_DOTS_PER_INCH = 160
_WIDTH_PIXELS = 560  # as shown, which is fewer than are drawn
_PALETTE_SIZE = 128
_MOST_LEGEND_COLUMNS = 4
_LEAST_LOG_SPAN = 10  # a factor

_STYLE: dict[Any, Any] = {
    "font.size": _FONT_POINTS,
    "axes.titlesize": _FONT_POINTS,
    "text.parse_math": False,  # a $ in a user's label is a dollar
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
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
        return data, {"image/png": {"width": _WIDTH_PIXELS}}


def render(draw: Callable[[Axes], None], title: str, basis: str, height_inches: float = 3.0) -> Picture:
    """The title, axes of that height with their labels, the legend and the basis, one below the other.

    Without pyplot, so that no window opens and the user's own style is left alone.
    """
    with matplotlib.style.context(["default", _STYLE]):
        layout = ConstrainedLayoutEngine()
        figure = Figure((_WIDTH_INCHES, height_inches), dpi=_DOTS_PER_INCH, layout=layout)
        canvas = FigureCanvasAgg(figure)
        draw(figure.subplots())
        heading = _paragraph(figure, title, 52, fontsize=11.5, fontweight="bold")
        note, legend = _paragraph(figure, basis, 78, color=GREY), _legend(figure)
        above, key, below = (_inches(each)[1] + 2 * _GAP_INCHES if each else 0 for each in (heading, legend, note))
        total = above + height_inches + key + below
        figure.set_figheight(total)
        heading.set_y(1 - _GAP_INCHES / total)
        note.set_y((below - _GAP_INCHES) / total)
        if legend:
            legend.set_bbox_to_anchor((0.5, (below + _GAP_INCHES) / total))
        layout.set(rect=(0, (below + key) / total, 1, height_inches / total))
        canvas.draw()
    # A palette makes the file a third of the size, and a report holds dozens.
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    png = BytesIO()
    image.quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE).save(png, "png")
    return Picture(png.getvalue(), f"{title}. {basis}")


def _paragraph(figure: Figure, words: str, characters: int, **look: Any) -> Text:
    """In lines of that many characters, or fewer if their letters are wide."""
    text = figure.text(_GAP_INCHES / _WIDTH_INCHES, 0, "", va="top", **look)
    for length in range(characters, 0, -3):
        text.set_text(textwrap.fill(words, length))
        if _fits(text):
            break
    return text


def _legend(figure: Figure) -> Legend | None:
    """In as many columns as fit."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    for columns in range(min(len(entries), _MOST_LEGEND_COLUMNS), 0, -1):
        legend = figure.legend(entries.values(), entries, loc="lower center", ncols=columns, borderaxespad=0)
        if columns == 1 or _fits(legend):
            return legend
        legend.remove()
    return None


def _fits(artist: Artist) -> bool:
    return _inches(artist)[0] <= _WIDTH_INCHES - 2 * _GAP_INCHES


def _inches(artist: Artist) -> tuple[float, float]:
    box = artist.get_window_extent()
    return box.width / _DOTS_PER_INCH, box.height / _DOTS_PER_INCH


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
        # Labels that stand side by side need more room.
        dense, sparse = (8, 40) if isinstance(axis, XAxis) else (20, 300)
        steps = (1, 1.5, 2, 3, 5, 7) if high < dense * low else (1, 2, 5) if high < sparse * low else (1,)
        axis.set_major_locator(LogLocator(subs=steps, numticks=6))
        axis.set_minor_formatter(NullFormatter())
    elif type(axis.get_major_locator()) is AutoLocator:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, percent)))


def at_least_a_decade(limits: tuple[float, float]) -> tuple[float, float]:
    """For a log axis. Left to itself it stretches a difference of one percent over the plot, where it looks a trend."""
    low, high = limits
    room = max(1.0, _LEAST_LOG_SPAN * low / high) ** 0.5
    return low / room, high * room


def row_labels(names: Iterable[str]) -> list[str]:
    """Wrapped, so that they leave the plot over half the width."""
    return [textwrap.fill(name, 24) for name in names]


def explore(
    draw: Callable[..., Picture], *, start: dict[str, Any] | None = None, **choices: Iterable[Any]
) -> "Explorer":
    """Show `draw(name=choice, ...)`, with a slider for each keyword of numbers and a drop-down for each of strings.

    A control begins at its value in `start`, or else at its first choice.
    """
    first = start or {}
    return Explorer(draw, {name: _control(name, list(each), first.get(name)) for name, each in choices.items()})


class Explorer:
    """The picture is an output of its own, and not a widget: a saved notebook keeps no widgets."""

    def __init__(self, draw: Callable[..., Picture], controls: dict[str, widgets.ValueWidget]) -> None:
        self._draw = draw
        self.controls = controls
        self.picture = self._current_picture()
        self._problem = widgets.HTML()
        self._output = DisplayHandle()
        for control in controls.values():
            control.observe(self._redraw, "value")

    def __repr__(self) -> str:
        return repr(self.picture)

    def _ipython_display_(self) -> None:
        row = widgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        words = f"Run this cell in JupyterLab to choose: {', '.join(self.controls).replace('_', ' ')}."
        display(widgets.VBox([row, self._problem])._repr_mimebundle_() | {"text/plain": words}, raw=True)
        self._output.display(self.picture)

    def _current_picture(self) -> Picture:
        return self._draw(**{name: control.value for name, control in self.controls.items()})

    def _redraw(self, _change: object) -> None:
        try:
            self.picture = self._current_picture()
        except LabkitError as error:  # raised from a callback, it would only reach JupyterLab's log
            self._problem.value = escape(str(error))
            return
        self._problem.value = ""
        self._output.update(self.picture)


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
