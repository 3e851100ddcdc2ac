"""A sweep's times, with their spread and the floor."""

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from ..records import Point, Sweep
from .style import GREY, Picture, colour, label_ticks, marker, number, render

_FEWEST_POINTS_ON_A_CURVE = 3


def latency(sweep: Sweep, tokens: int | None = None) -> Picture:
    """Curves against tokens; or labelled rows, for one count of `tokens` or a sweep of only one or two."""
    basis = f"{sweep.basis} Timing: {sweep.method}; medians, and whiskers as long as the interquartile range."
    if wrong := [f"{point.series} at {point.tokens:,}" for point in sweep.points if point.timing is None]:
        basis += f" Wrong output, so not timed: {', '.join(wrong)}."
    if tokens is None and len(sweep.tokens) >= _FEWEST_POINTS_ON_A_CURVE:
        return render(lambda axes: _draw_curves(axes, sweep), sweep.title, basis, 4.1)
    counts = sweep.tokens if tokens is None else [tokens]
    points = [point for count in counts for point in sweep.points if point.tokens == count]
    return render(lambda axes: _draw_rows(axes, sweep, points), sweep.title, basis, 1.8 + 0.3 * len(points))


def _draw_curves(axes: Axes, sweep: Sweep) -> None:
    for index, name in enumerate(sweep.series):
        points = [point for point in sweep.points if point.series == name]
        timed = [(point.tokens, point.timing) for point in points if point.timing]
        counts = [count for count, _ in timed]
        medians = [timing.median_us for _, timing in timed]
        halves = [timing.spread_us / 2 for _, timing in timed]
        axes.plot(counts, medians, label=name, color=colour(index), marker=marker(index))
        axes.errorbar(counts, medians, halves, linestyle="", color=colour(index), capsize=2, elinewidth=1)
        floors = [point.floor_us for point in points]
        counts = [point.tokens for point in points]
        axes.plot(counts, floors, ":", color=colour(index), marker=marker(index), mfc="none", ms=4, linewidth=1)
    axes.plot([], [], ":", color=GREY, marker="o", mfc="none", ms=4, linewidth=1, label="floor of each")
    axes.set(xscale="log", yscale="log", xlabel="tokens in the call", ylabel="time (µs)")
    axes.set_xticks(sweep.tokens, [f"{count:,}" for count in sweep.tokens])
    axes.xaxis.set_minor_locator(NullLocator())
    label_ticks(axes.yaxis)


def _draw_rows(axes: Axes, sweep: Sweep, points: list[Point]) -> None:
    for row, point in enumerate(points):
        if point.timing is None:
            continue
        index = sweep.series.index(point.series)
        median, half = point.timing.median_us, point.timing.spread_us / 2
        axes.plot([point.floor_us, median], [row, row], color=colour(index), linewidth=1)
        axes.errorbar(median, row, xerr=half, color=colour(index), marker=marker(index), markersize=7, capsize=3)
        axes.annotate(number(median), (median + half, row), (8, 0), textcoords="offset points", va="center")
    floors = [point.floor_us for point in points]
    axes.plot(floors, range(len(points)), "|", color=GREY, markersize=11, markeredgewidth=2, label="floor")
    names = [f"{point.series}, {point.tokens:,} token{'s' * (point.tokens != 1)}" for point in points]
    axes.set_yticks(range(len(points)), names)
    axes.set(xscale="log", xlabel="time (µs)", ylim=(len(points) - 0.4, -0.6))
    axes.margins(x=0.16)
    axes.grid(False, axis="y")
    label_ticks(axes.xaxis)
