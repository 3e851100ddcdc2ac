"""A check-up as a grid of layers by experts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from ..diagnosis.files.results import Checkup, Finding
from ..diagnosis.files.wording import counted, place_of
from ..errors import printable
from .controls import Explorer, explore
from .style import Picture, colour, label_ticks, render

_FIGURES = {
    "distance from the original (relative L2)": "distance",
    "largest weight": "largest_weight",
    "up's scale over gate's": "gate_up_ratio",
    "largest input scale": "input_scale",
}
_MARKS = {"error": ("X", colour(1), 1), "warning": ("^", colour(4), 1), "note": ("o", "white", 0.6)}
_SHADES = LinearSegmentedColormap.from_list("shades", ["#e8f1f8", colour(0), "#00304d"]).with_extremes(bad="white")
_LEAST_RANGE = 4  # a factor. Stretched over less, the colours would make a healthy layer look alarming
_MOST_CHOICES = 200
_MOST_TICKS = 16
_MOST_LINED = 64  # cells along an axis
_REST = -1  # the column for the router, the shared expert and whatever else a layer has


def explore_checkup(checkup: Checkup) -> Explorer:
    """A grid of layers by experts with the findings marked. One control picks the colours, and one a finding."""
    known = [name for name, field in _FIGURES.items() if any(getattr(each, field) for each in checkup.experts)]
    findings = {
        printable(f"{number}. {finding.kind}, {_cell_name(finding)}"): finding
        for number, finding in enumerate(checkup.findings[:_MOST_CHOICES], start=1)
    }

    def draw(colour_by: str, finding: str) -> Picture:
        return _grid(checkup, colour_by, findings.get(finding))

    return explore(draw, colour_by=known or ["largest weight"], finding=findings or ["none"])


def _grid(checkup: Checkup, figure: str, chosen: Finding | None) -> Picture:
    rows: dict[int | None, int] = {layer: row for row, layer in enumerate(checkup.layers)}
    width = max((each.expert for each in checkup.experts), default=0) + 1
    cells = np.full((max(len(rows), 1), width), np.nan)
    for each in checkup.experts:
        cells[rows[each.layer], each.expert] = getattr(each, _FIGURES[figure]) or np.nan
    size = float(np.clip(300 / max(cells.shape), 4, 11))

    def place(finding: Finding) -> tuple[int, int]:
        return _REST if finding.expert is None else finding.expert, rows[finding.layer]

    gravest = {place(each): each.severity for each in reversed(checkup.findings) if each.layer in rows}

    def mark(axes: Axes, places: Sequence[tuple[int, int]], shape: str, **look: Any) -> None:
        if places:
            axes.plot(*zip(*places, strict=True), shape, linestyle="", mec="black", **look)

    def draw(axes: Axes) -> None:
        _shade(axes, cells, figure)
        for severity, (shape, fill, share) in _MARKS.items():
            places = [cell for cell in gravest if gravest[cell] == severity]
            mark(axes, places, shape, mfc=fill, mew=0.7, ms=share * size, label=severity)
        if chosen and chosen.layer in rows:
            mark(axes, [place(chosen)], "s", mfc="none", mew=1.5, ms=size + 7, label="described\nbelow")
        _label_axes(axes, checkup.layers, width, any(column == _REST for column, _ in gravest))

    errors = sum(each.severity == "error" for each in checkup.findings)
    title = f"Check-up of {checkup.source}: {counted(len(checkup.findings), 'finding')}"
    title += f", of which {errors or 'none'} would break a run" if checkup.findings else ""
    described = f"{chosen.kind}: {place_of(chosen)}. {chosen.message} " if chosen else ""
    basis = f"{described}Weights: {checkup.detected.get('model', 'not read')}. A white cell has no such figure."
    return render(draw, printable(title), printable(basis), min(1.9 + 0.4 * bool(chosen) + 0.36 * len(cells), 7.5))


def _label_axes(axes: Axes, layers: Sequence[int], experts: int, has_rest: bool) -> None:
    numbered = range(0, experts, math.ceil(experts / _MOST_TICKS))[has_rest and experts > _MOST_TICKS :]
    axes.set_xticks([_REST] * has_rest + list(numbered), ["rest"] * has_rest + list(map(str, numbered)))
    step = len(layers) // _MOST_TICKS + 1
    axes.set_yticks(range(0, len(layers), step), map(str, layers[::step]))
    axes.set(xlabel="expert", ylabel="layer", xlim=(-0.5 - has_rest, experts - 0.5))
    axes.invert_yaxis()


def _shade(axes: Axes, cells: np.ndarray, figure: str) -> None:
    known = cells[np.isfinite(cells)]
    low = known.min() if known.size else 1.0
    norm = LogNorm(low, known.max(initial=_LEAST_RANGE * low))
    edges = [np.arange(count + 1) - 0.5 for count in cells.shape[::-1]]
    lined = max(cells.shape) <= _MOST_LINED
    mesh = axes.pcolormesh(*edges, cells, cmap=_SHADES, norm=norm, edgecolors="white" if lined else "none", lw=1)
    axes.grid(False)
    bar = axes.figure.colorbar(mesh, location="top", aspect=60, pad=0.04, fraction=0.12, label=figure)
    label_ticks(bar.ax.xaxis)


def _cell_name(finding: Finding) -> str:
    place = {"layer": finding.layer, "expert": finding.expert}
    return ", ".join(f"{name} {number}" for name, number in place.items() if number is not None) or finding.shard
