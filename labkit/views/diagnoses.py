"""Plots of what went wrong: the evidence for a diagnosis, and a check-up as a grid of layers by experts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import LogLocator, MaxNLocator

from ..diagnosis.checkup.findings import Checkup, Finding, counted, place_of
from ..diagnosis.results import Diagnosis
from ..errors import printable
from .style import GREY, Explorer, Picture, colour, explore, label_ticks, marker, render

_FARTHEST = 1e4  # times the limit: anything worse is drawn there, so that it does not flatten the rest
_NEAREST = 1e-2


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
_MOST_TICKS = 8
_MOST_LINED = 64  # cells along an axis
_REST = -1  # the column for the router, the shared expert and whatever else a layer has


def evidence(diagnosis: Diagnosis, *, basis: str, title: str = "") -> Picture:
    """What a verdict of `labkit.diagnose` rests on. The verdict is its title, unless one is given."""
    fits_inches = 0.18 * (len(diagnosis._fits) + 1)

    def draw(axes: Axes) -> None:
        if len(diagnosis._fits) == 1:  # the fault was plain without any replay
            return _draw_tokens(axes, diagnosis)
        figure, place = axes.figure, axes.get_subplotspec()
        assert place is not None
        axes.remove()
        halves = place.subgridspec(2, 1, height_ratios=(fits_inches, 2))
        _draw_fits(figure.add_subplot(halves[0]), diagnosis)
        _draw_tokens(figure.add_subplot(halves[1]), diagnosis)

    return render(draw, title or diagnosis._headline, basis, 2.8 + (len(diagnosis._fits) > 1) * (0.8 + fits_inches))


def _draw_fits(axes: Axes, diagnosis: Diagnosis) -> None:
    fits = sorted(diagnosis._fits.items(), key=lambda item: item[1])
    for row, (fault, used) in enumerate(fits):
        chosen = fault == (diagnosis.fault or "")
        look = (colour(0), marker(0)) if chosen else (colour(1), marker(1)) if not fault else (GREY, "|")
        shown = max(_NEAREST, min(used, _FARTHEST))
        axes.plot(shown, row, color=look[0], marker=look[1], markersize=7, markeredgewidth=2, clip_on=False)
    axes.axvspan(_NEAREST, 1, color=colour(0), alpha=0.1, linewidth=0)
    axes.text(0.1, -0.75, "fits", color=colour(0), ha="center", va="center")
    axes.set_yticks(range(len(fits)), [fault or "no fault" for fault, _ in fits])
    axes.set(xscale="log", xlim=(_NEAREST, _FARTHEST), ylim=(len(fits) - 0.5, -1.2))
    axes.set_xlabel("error left (times the limit)", loc="right")
    axes.set_title("Each explanation, replayed", loc="left")
    axes.xaxis.set_major_locator(LogLocator(100))
    label_ticks(axes.xaxis)


def _draw_tokens(axes: Axes, diagnosis: Diagnosis) -> None:
    errors = diagnosis.error.row_errors.tolist()
    tokens = sorted(set(range(len(errors) + len(diagnosis._left_out))) - set(diagnosis._left_out))
    axes.plot(tokens, errors, marker(1), color=colour(1), markersize=4, label="against the reference")
    if diagnosis.residual is not None:
        left = diagnosis.residual.row_errors.tolist()
        axes.plot(tokens, left, marker(0), color=colour(0), markersize=3, label=f"against {diagnosis.fault}")
    if broken := [token for token, error in zip(tokens, errors, strict=True) if not math.isfinite(error)]:
        at_the_top = axes.get_xaxis_transform()
        axes.plot(broken, [0.96] * len(broken), "x", color="black", transform=at_the_top, label="not finite")
    axes.axhline(diagnosis._limit, color=GREY, linestyle="--", linewidth=1.2, label="limit for the whole output")
    axes.set_yscale("log", nonpositive="mask")
    axes.margins(y=0.12)
    axes.set(xlabel="token", ylabel="relative L2")
    axes.set_title("Each token's error", loc="left")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    label_ticks(axes.yaxis, percent=True)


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
    size = float(np.clip(220 / max(cells.shape), 4, 11))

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
            mark(axes, [place(chosen)], "s", mfc="none", mew=1.5, ms=size + 7, label="described below")
        _label_axes(axes, checkup.layers, width, any(column == _REST for column, _ in gravest))

    errors = sum(each.severity == "error" for each in checkup.findings)
    title = f"Check-up of {checkup.source}: {counted(len(checkup.findings), 'finding')}"
    title += f", of which {errors or 'none'} would break a run" if checkup.findings else ""
    described = f"{chosen.kind}: {place_of(chosen)}. {chosen.message} " if chosen else ""
    basis = f"{described}Weights: {checkup.detected.get('model', 'not read')}. A white cell has no such figure."
    return render(draw, printable(title), printable(basis), min(1.5 + 0.3 * len(cells), 6.5))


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
    bar = axes.figure.colorbar(mesh, location="top", aspect=40, pad=0.04, fraction=0.3, label=figure)
    label_ticks(bar.ax.xaxis)


def _cell_name(finding: Finding) -> str:
    place = {"layer": finding.layer, "expert": finding.expert}
    return ", ".join(f"{name} {number}" for name, number in place.items() if number is not None) or finding.shard
