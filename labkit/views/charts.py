"""The general plots. Numbers come as lists, arrays or tensors on any device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from ..records import Histogram
from .style import GREY, Picture, colour, dashes, label_ticks, marker, number, render

_MOST_MARKED_POINTS = 16
_ROW_INCHES = 0.24


def lines(
    series: Mapping[str, Any],
    *,
    title: str,
    basis: str,
    xlabel: str,
    ylabel: str,
    x: Any = None,
    log: str = "",
    percent: bool = False,
    joined: bool = True,
    levels: Mapping[str, float] | None = None,
) -> Picture:
    """Each series against `x`, or against its index. `log` is "x", "y" or "xy"; `levels` are named horizontal lines."""

    def draw(axes: Axes) -> None:
        for index, (name, values) in enumerate(series.items()):
            heights = _array(values)
            few = len(heights) <= _MOST_MARKED_POINTS
            axes.plot(
                np.arange(len(heights)) if x is None else _array(x)[: len(heights)],
                heights,
                label=name,
                color=colour(index),
                linestyle=dashes(index) if joined else "",
                marker=marker(index) if few or not joined else "",
                markersize=5 if few else 4 if len(heights) <= 128 else 2.5,
            )
        _draw_levels(axes, levels)
        if "x" in log:
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        lowest, highest = axes.dataLim.intervaly
        if "y" in log and highest > 0:
            axes.set_yscale("log", nonpositive="mask")
        elif lowest >= 0:
            axes.set_ylim(0, 1.08 * highest if highest > 0 else 1)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        label_ticks(axes.xaxis)
        label_ticks(axes.yaxis, percent)

    return render(draw, title, basis)


def columns(
    values: Any, *, title: str, basis: str, xlabel: str, ylabel: str, levels: Mapping[str, float] | None = None
) -> Picture:
    """One column for each index, such as each expert."""

    def draw(axes: Axes) -> None:
        heights = _array(values)
        axes.bar(np.arange(len(heights)), heights, color=colour(0))
        _draw_levels(axes, levels)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.grid(False, axis="x")
        label_ticks(axes.yaxis)

    return render(draw, title, basis, 3.3)


def bars(
    series: Mapping[str, Mapping[str, float]], *, title: str, basis: str, xlabel: str, percent: bool = False
) -> Picture:
    """Labelled bars from {series: {row: value}}. A lone series may be named ""."""
    rows = list(dict.fromkeys(row for values in series.values() for row in values))
    thickness = 0.8 / len(series)

    def draw(axes: Axes) -> None:
        for index, (name, values) in enumerate(series.items()):
            places = [rows.index(row) - 0.4 + (index + 0.5) * thickness for row in values]
            lengths = _array([float(value) for value in values.values()])
            finite = np.nan_to_num(lengths, posinf=0, neginf=0)
            hatch = ("", "////", "....", "xxxx")[index % 4]
            drawn = axes.barh(places, finite, thickness, label=name, color=colour(index), hatch=hatch, ec="white")
            axes.bar_label(drawn, [number(length, percent) for length in lengths], padding=3, fontsize=8.5)
        axes.set_yticks(range(len(rows)), rows)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xlabel(xlabel)
        axes.grid(False, axis="y")
        label_ticks(axes.xaxis, percent)

    return render(draw, title, basis, 1.5 + _ROW_INCHES * len(rows) * (0.6 * len(series) + 0.6))


def histograms(
    series: Mapping[str, Histogram], *, title: str, basis: str, xlabel: str, of: str, percent: bool = False
) -> Picture:
    """`of` names what was counted, such as "tokens". The shares are on a log axis, so that tails show."""

    def draw(axes: Axes) -> None:
        filled = {name: each for name, each in series.items() if any(each.shares)}
        lowest = min((share for each in filled.values() for share in each.shares if share), default=1.0) / 2
        for index, (name, each) in enumerate(filled.items()):
            shares = np.maximum(each.shares, lowest)
            axes.stairs(shares, each.edges, baseline=lowest, fill=True, color=colour(index), alpha=0.13)
            axes.stairs(shares, each.edges, baseline=lowest, label=name, color=colour(index), ls=dashes(index), lw=1.5)
        if any(each.log for each in filled.values()):
            axes.set_xscale("log")
        axes.set(xlabel=xlabel, ylabel=f"share of {of}", yscale="log", ylim=(1.05 * lowest, None))
        axes.yaxis.set_minor_locator(NullLocator())
        label_ticks(axes.xaxis, percent)
        label_ticks(axes.yaxis, percent=True)

    return render(draw, title, basis)


def rounding(series: Mapping[str, Any], grids: Any, *, group_size: int, title: str, basis: str) -> Picture:
    """A piece of a row of weights. `grids` is [groups, levels]: the values that each group can hold."""

    def draw(axes: Axes) -> None:
        length = 0
        for index, (name, values) in enumerate(series.items()):
            look: Any = {"markersize": 3.5} if index == 0 else {"markersize": 7, "markerfacecolor": "none"}
            axes.plot(_array(values), "o", label=name, color=colour(index), **look)
            length = len(values)
        starts = range(0, length, group_size)
        for start, levels in zip(starts, _array(grids), strict=False):
            end = min(start + group_size, length)
            label = "" if start else "what its group\ncan hold"
            axes.hlines(levels, start - 0.2, end - 0.8, label=label, color="#c4c8cd", linewidth=0.7, zorder=0)
        axes.set(xlabel="column", ylabel="value of the weight", xticks=[*starts, length])
        axes.grid(False)
        label_ticks(axes.yaxis)

    return render(draw, title, basis, 4.1)


def _draw_levels(axes: Axes, levels: Mapping[str, float] | None) -> None:
    for index, (name, level) in enumerate((levels or {}).items()):
        axes.axhline(float(level), label=name, color=GREY, linestyle=dashes(index + 1), linewidth=1.2)


def _array(values: Any) -> np.ndarray:
    # `tolist` brings a tensor of any dtype from any device, and needs no import of torch.
    return np.array(values.tolist() if hasattr(values, "tolist") else list(values), dtype=float)
