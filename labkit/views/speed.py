"""Plots of time: a sweep beside its roofline bound, a call by kernel, the roofline, and a benchmark's speed-ups."""

import math
from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ..bench.results import Benchmark, title_of
from ..errors import LabkitError
from ..records import Point, Profile, Rates, Roofline, Sweep, Timeline, Timing
from .style import GREY, Picture, at_least_a_decade, colour, dashes, label_ticks, marker, number, render, row_labels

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
