"""The plots: general ones, then those of error, of its causes and of time.

Numbers come as lists, arrays or tensors on any device.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..analysis import ErrorBudget
from ..bench.results import Benchmark, title_of
from ..diagnosis.checkup.findings import Checkup, Finding, place_of
from ..diagnosis.results import Diagnosis
from ..display import counted
from ..errors import LabkitError, printable
from ..records import Histogram, Point, Profile, Rates, Roofline, Sweep, Timeline, Timing
from .style import (
    GREY,
    Explorer,
    Picture,
    at_least_a_decade,
    colour,
    dashes,
    explore,
    label_ticks,
    marker,
    number,
    render,
    row_labels,
)

_MOST_MARKED_POINTS = 16
_SMALLEST_SHOWN = 1e-9
_ROW_INCHES = 0.2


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
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        lowest, highest = axes.dataLim.intervaly
        if "y" in log and highest > 0:
            axes.set_yscale("log", nonpositive="mask")
            axes.set_ylim(at_least_a_decade(axes.get_ylim()))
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
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(False, axis="x")
        label_ticks(axes.yaxis)

    return render(draw, title, basis, 2.6)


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
            axes.bar_label(drawn, [number(length, percent) for length in lengths], padding=3)
        axes.set_yticks(range(len(rows)), row_labels(rows))
        axes.invert_yaxis()
        axes.margins(x=0.22)
        axes.set_xlabel(xlabel, loc="right")
        axes.grid(False, axis="y")
        label_ticks(axes.xaxis, percent)

    return render(draw, title, basis, 0.7 + _ROW_INCHES * len(rows) * (len(series) + 0.7))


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
            label = "" if start else "what its group can hold"
            axes.hlines(levels, start - 0.2, end - 0.8, label=label, color="#c4c8cd", linewidth=0.7, zorder=0)
        axes.set(xlabel="column", ylabel="value of the weight", xticks=[*starts, length])
        axes.grid(False)
        label_ticks(axes.yaxis)

    return render(draw, title, basis, 3.4)


def waterfall(budget: ErrorBudget, *, title: str, basis: str) -> Picture:
    """Each step's own error as a bar, and the error of all the steps so far as a line."""
    shown = {row: step for row, step in enumerate(budget.steps) if _SMALLEST_SHOWN < step.median_row < math.inf}
    left = min((step.median_row for step in shown.values()), default=1e-3) / 300
    right = max((max(step.so_far, step.median_row) for step in shown.values()), default=1.0) * 8

    def draw(axes: Axes) -> None:
        for row, step in enumerate(budget.steps):
            text = step.note or f"{number(step.median_row, percent=True)}, {step.median_row_db:.1f} dB"
            look: Any = {"color": "white", "fontweight": "bold"} if row in shown else {"color": GREY}
            axes.annotate(text, (left, row), (8, 0), textcoords="offset points", va="center", **look)
        for row, step in shown.items():
            axes.barh(row, step.median_row - left, 0.55, left, color=colour(step is not budget.kernel))
            text = number(step.so_far, percent=True)
            axes.annotate(text, (step.so_far, row), (9, 0), textcoords="offset points", va="center")
        totals = [step.so_far for step in shown.values()]
        axes.plot(totals, list(shown), color="black", marker="D", linewidth=1, label="all steps so far")
        axes.set_yticks(range(len(budget.steps)), [step.name.replace(" to ", "\nto ") for step in budget.steps])
        axes.set(xscale="log", xlim=(left, right), ylim=(len(budget.steps) - 0.5, -0.5))
        axes.set_xlabel("median per-token error, against the step before")
        axes.grid(False, axis="y")
        label_ticks(axes.xaxis, percent=True)

    return render(draw, title, f"{budget.verdict} dB is signal over error. {basis}", 2.4)


def tradeoff(
    sweep: Sweep, errors: Mapping[str, float], tokens: int, *, title: str, basis: str, front: Sequence[str] = ()
) -> Picture:
    """Each series' error against its time at that count of tokens. A line joins the series in `front`.

    `basis` is that of the errors; the sweep brings its own.
    """
    times = {name: sweep.median_us(name, tokens) for name in sweep.series if name in errors}
    timed = sorted((name for name in times if not math.isnan(times[name])), key=lambda name: -errors[name])
    halves = {each.series: each.timing.spread_us / 2 for each in sweep.points if each.timing and each.tokens == tokens}
    lossy = [name for name in errors if errors[name]]  # so that a format looks the same beside any sweep

    def look_of(name: str) -> dict[str, Any]:
        if name not in lossy:
            return {"marker": "*", "color": GREY, "markersize": 15}
        return {"marker": marker(lossy.index(name)), "color": colour(lossy.index(name)), "markersize": 9}

    def draw(axes: Axes) -> None:
        for name in timed:
            label = f"{name}: {number(errors[name], percent=True)}, {number(times[name])} µs"
            axes.errorbar(times[name], errors[name], xerr=halves[name], color=GREY, capsize=2, elinewidth=1)
            axes.plot(times[name], errors[name], ls="", mec="white", clip_on=False, label=label, **look_of(name))
        if len(front) > 1:
            line = [times[name] for name in front], [errors[name] for name in front]
            axes.plot(*line, "--", color=GREY, linewidth=1, zorder=1, label="none is better at both")
        axes.set_xlim(0, 1.1 * max((times[name] + halves[name] for name in timed), default=1))
        axes.set_ylim(bottom=0)
        axes.set_xlabel(f"time of the layer on {counted(tokens, 'token')} (µs)")
        axes.set_ylabel("median per-token error")
        label_ticks(axes.xaxis)
        label_ticks(axes.yaxis, percent=True)

    bases = _each_sentence_once(f"{basis} {sweep.basis} Timing: {sweep.method}; whiskers are the interquartile range.")
    if wrong := [name for name in times if name not in timed]:
        bases += f" Wrong output, so not timed: {', '.join(wrong)}."
    if absent := [name for name in errors if name not in times]:
        bases += f" No time for {', '.join(absent)}."
    return render(draw, title, bases)


def _each_sentence_once(text: str) -> str:
    return " ".join(dict.fromkeys(re.split(r"(?<=\.) +", text.strip())))


def _draw_levels(axes: Axes, levels: Mapping[str, float] | None) -> None:
    for index, (name, level) in enumerate((levels or {}).items()):
        axes.axhline(float(level), label=name, color=GREY, linestyle=dashes(index + 1), linewidth=1.2)


def _array(values: Any) -> np.ndarray:
    # `tolist` brings a tensor of any dtype from any device, and needs no import of torch.
    return np.array(values.tolist() if hasattr(values, "tolist") else list(values), dtype=float)


# What went wrong: the evidence for a diagnosis, and a check-up as a grid of layers by experts.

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


# Time: a sweep beside its roofline bound, a call by kernel, the roofline, and a benchmark's speed-ups.

_FEWEST_POINTS_ON_A_CURVE = 3
_LABELLED_SHARE = 0.14  # a narrower piece has no room for its time
_COLOURS_BEFORE_HATCHING = 6
_LONGEST_NAME = 28
_LOSS_SHADE = "#fbe9e7"
_GROUP_WIDTH = 0.64  # of the distance between two shapes


def latency(sweep: Sweep, tokens: int | None = None) -> Picture:
    """Curves against tokens; or labelled rows, for one count of `tokens` or a sweep of only one or two."""
    basis = f"{sweep.basis} Timing: {sweep.method}; medians, and whiskers as long as the interquartile range."
    timings = [point.timing for point in sweep.points if point.timing and tokens in (None, point.tokens)]
    if spreads := [each.spread_us / each.median_us for each in timings if each.median_us]:
        basis += f" The widest is {number(max(spreads), percent=True)} of its median."
    if wrong := [f"{point.series} at {point.tokens:,}" for point in sweep.points if point.timing is None]:
        basis += f" Wrong output, so not timed: {', '.join(wrong)}."
    if tokens is None and len(sweep.tokens) >= _FEWEST_POINTS_ON_A_CURVE:
        return render(lambda axes: _draw_curves(axes, sweep), sweep.title, basis, 3.3)
    counts = sweep.tokens if tokens is None else [tokens]
    points = [point for count in counts for point in sweep.points if point.tokens == count]
    return render(lambda axes: _draw_rows(axes, sweep, points), sweep.title, basis, 0.6 + 0.38 * len(points))


def _draw_curves(axes: Axes, sweep: Sweep) -> None:
    for index, name in enumerate(sweep.series):
        points = [point for point in sweep.points if point.series == name]
        timed = [(point.tokens, point.timing) for point in points if point.timing]
        counts = [count for count, _ in timed]
        medians = [timing.median_us for _, timing in timed]
        axes.plot(counts, medians, label=name, color=colour(index), marker=marker(index))
        for count, timing in timed:
            axes.errorbar(count, timing.median_us, _whiskers(timing), color=colour(index), capsize=2, elinewidth=1)
        bounds = [point.floor_us for point in points]
        counts = [point.tokens for point in points]
        axes.plot(counts, bounds, ":", color=colour(index), marker=marker(index), mfc="none", ms=4, linewidth=1)
    axes.plot([], [], ":", color=GREY, marker="o", mfc="none", ms=4, linewidth=1, label="roofline bound")
    axes.set(xscale="log", yscale="log", xlabel="tokens in the call", ylabel="time (µs)")
    axes.set_xticks(sweep.tokens, [f"{count:,}" for count in sweep.tokens])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(at_least_a_decade(axes.get_ylim()))
    label_ticks(axes.yaxis)


def _draw_rows(axes: Axes, sweep: Sweep, points: list[Point]) -> None:
    for row, point in enumerate(points):
        if point.timing is None:
            continue
        index = sweep.series.index(point.series)
        median, arms = point.timing.median_us, _whiskers(point.timing)
        axes.plot([point.floor_us, median], [row, row], color=colour(index), linewidth=1)
        axes.errorbar(median, row, xerr=arms, color=colour(index), marker=marker(index), markersize=7, capsize=3)
        axes.annotate(number(median), (median + arms[1][0], row), (8, 0), textcoords="offset points", va="center")
    bounds = [point.floor_us for point in points]
    axes.plot(bounds, range(len(points)), "|", color=GREY, markersize=11, markeredgewidth=2, label="roofline bound")
    names = [f"{point.series}, T\u00a0=\u00a0{point.tokens:,}" for point in points]
    axes.set_yticks(range(len(points)), row_labels(names))
    axes.set(xscale="log", xlabel="time (µs)", ylim=(len(points) - 0.4, -0.6))
    low, high = at_least_a_decade(axes.get_xlim())
    axes.set_xlim(low, high * (high / low) ** 0.25)  # room for the longest time's label
    axes.grid(False, axis="y")
    label_ticks(axes.xaxis)


def _whiskers(timing: Timing) -> list[list[float]]:
    """Together as long as the spread, and equally long on a log axis, so that neither passes zero."""
    half = timing.spread_us / 2
    shift = math.hypot(timing.median_us, half) - timing.median_us
    return [[max(0.0, half - shift)], [half + shift]]


def kernels(profile: Profile) -> Picture:
    """One bar for each call, cut into its launches in the order that they ran."""
    timelines = sorted(profile.timelines, key=lambda timeline: timeline.tokens)
    names = list(dict.fromkeys(launch.kernel for timeline in timelines for launch in timeline.launches))
    basis = f"{profile.basis} Numbers are µs. In a gap the GPU is idle, and profiling widens the gaps."
    height = 0.7 + 0.26 * len(timelines)
    return render(lambda axes: _draw_kernels(axes, timelines, names), profile.title, basis, height)


def _draw_kernels(axes: Axes, timelines: list[Timeline], names: list[str]) -> None:
    counts = list(dict.fromkeys(timeline.tokens for timeline in timelines))
    places = [row + 0.5 * counts.index(timeline.tokens) for row, timeline in enumerate(timelines)]
    unlisted = set(names)
    for place, timeline in zip(places, timelines, strict=True):
        left = 0.0
        for launch in timeline.launches:
            left += launch.idle_us / timeline.us
            share = launch.us / timeline.us
            turn, index = divmod(names.index(launch.kernel), _COLOURS_BEFORE_HATCHING)
            # Matplotlib leaves a label that starts with an underscore out of the legend.
            label = launch.kernel.lstrip("_")[:_LONGEST_NAME] if launch.kernel in unlisted else ""
            unlisted.discard(launch.kernel)
            axes.barh(place, share, 0.8, left, color=colour(index), hatch="///" * turn, ec="white", lw=0.6, label=label)
            if share >= _LABELLED_SHARE:
                plate = {"color": "white", "alpha": 0.85, "pad": 0.8, "linewidth": 0}
                axes.text(left + share / 2, place, number(launch.us), ha="center", va="center", bbox=plate)
            left += share
    labels = [f"{each.series}, T = {each.tokens:,}: {number(each.us)}" for each in timelines]
    axes.set_yticks(places, labels)
    axes.set(xlim=(0, 1), ylim=(max(places, default=0) + 0.6, -0.6), xlabel="share of the call")
    axes.grid(False)
    label_ticks(axes.xaxis, percent=True)


def roofline(rates: Roofline) -> Picture:
    """Each call's FLOP rate against its FLOPs per byte, under the device's two ceilings."""
    counts = ", ".join(f"{count:,}" for count in sorted({point.tokens for point in rates.points}))
    basis = f"{rates.basis} From left to right, each format's points are calls of {counts} tokens."
    return render(lambda axes: _draw_roofline(axes, rates.points), rates.title, basis, 3.3)


def _draw_roofline(axes: Axes, points: tuple[Rates, ...]) -> None:
    if not points:
        return
    for index, name in enumerate(dict.fromkeys(point.series for point in points)):
        own = [point for point in points if point.series == name]
        heights = [point.flops_per_us / 1e6 for point in own]
        intensities = [point.flops_per_byte for point in own]
        axes.plot(intensities, heights, label=name, color=colour(index), marker=marker(index), linewidth=0.8)
    bandwidth = points[0].peak_bytes_per_us / 1e6
    peaks = sorted({float(f"{point.peak_flops_per_us / 1e6:.3g}") for point in points})
    left = min(*(point.flops_per_byte for point in points), peaks[0] / bandwidth) / 1.5
    right = max(*(point.flops_per_byte for point in points), peaks[-1] / bandwidth) * 1.5
    slope = f"memory: {number(1e3 * bandwidth)} GB/s"
    axes.plot([left, peaks[-1] / bandwidth], [left * bandwidth, peaks[-1]], color=GREY, linewidth=1.2, label=slope)
    for index, peak in enumerate(peaks):
        roof = f"{'FP8 ' * (index > 0)}matmul: {number(peak)} TFLOP/s"
        axes.plot([peak / bandwidth, right], [peak, peak], color=GREY, ls=dashes(index + 1), lw=1.2, label=roof)
    axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOPs per byte", ylabel="TFLOP/s")
    label_ticks(axes.xaxis)
    label_ticks(axes.yaxis)


def speedups(results: str | Path) -> Picture:
    """From the JSON that `labkit bench --out` writes. Hollow marks, on the shaded side, are losses."""
    benchmark = Benchmark.read(Path(results).expanduser())
    ratios = [point.speedup for point in benchmark.points if point.speedup]
    if not ratios:
        raise LabkitError(f"{results} has no point at which both labkit and a peer were timed")
    peers = ", ".join(sorted({point.best_peer for point in benchmark.points if point.best_peer}))
    basis = (
        f"{benchmark.job.capitalize()}, with {benchmark.routing}: GPU time in a CUDA graph, cold L2. "
        f"labkit is slower at {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} points. "
        f"The fastest peer is chosen anew at each point, and was one of: {peers}."
    )
    if untimed := len(benchmark.points) - len(ratios):
        basis += f" Points left out, for lack of labkit's time or a peer's: {untimed}."
    best = [point.results[point.best_peer] for point in benchmark.points if point.best_peer]
    if uncaptured := sum(not result.captured for result in best):
        basis += f" Points whose peer could not be captured, so that its time includes the host's: {uncaptured}."
    rows = len(benchmark.shapes) + len({model for model, _ in benchmark.shapes})
    title = f"labkit's speed-up over the fastest peer that was timed, on {benchmark.card}"
    return render(
        lambda axes: _draw_speedups(axes, benchmark, ratios),
        title,
        basis,
        0.6 + (0.14 + 0.04 * len(benchmark.formats)) * rows,
    )


def _draw_speedups(axes: Axes, benchmark: Benchmark, ratios: list[float]) -> None:
    rows: list[str | tuple[str, int]] = []  # each model's name, above its shapes
    for model, shapes in groupby(benchmark.shapes, lambda shape: shape[0]):
        axes.text(0.99, len(rows), title_of(model), ha="right", va="center", transform=axes.get_yaxis_transform())
        axes.axhline(len(rows) - 0.5, color=GREY, linewidth=0.6)
        rows += [model, *shapes]
    for index, format in enumerate(benchmark.formats):
        offset = _GROUP_WIDTH * ((index + 0.5) / len(benchmark.formats) - 0.5)
        for shape, point in benchmark.points_in(format).items():
            if ratio := point.speedup:
                place, face = rows.index(shape) + offset, colour(index) if ratio >= 1 else "white"
                axes.plot([1, ratio], [place, place], color=colour(index), linewidth=1)
                axes.plot(ratio, place, marker(index), color=colour(index), markerfacecolor=face)
        if mean := benchmark.mean_speedup(format):
            axes.plot([], [], marker(index), color=colour(index), label=f"{format}, geomean {mean:.2f}x")
    low, high = min(0.97, *ratios) / 1.07, max(1.5, *ratios) * 1.04
    axes.axvspan(low, 1, color=_LOSS_SHADE, zorder=0, label="labkit is slower")
    axes.axvline(1, color=GREY, linewidth=1)
    axes.set(xscale="log", xlim=(low, high), xlabel="speed-up", ylim=(len(rows) - 0.5, -0.5), ylabel="tokens")
    counts = {place: f"{row[1]:,}" for place, row in enumerate(rows) if isinstance(row, tuple)}
    axes.set_yticks(list(counts), counts.values())
    axes.grid(False, axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
