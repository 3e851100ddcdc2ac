"""The one look of every figure, and the picture that a figure becomes."""

import textwrap
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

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
