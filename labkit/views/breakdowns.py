"""A call's time by kernel, and its rates against the roofline."""

from matplotlib.axes import Axes

from ..bench.breakdown import Profile, Rates, Roofline, Timeline
from .style import GREY, Picture, colour, dashes, label_ticks, marker, number, render

_LABELLED_SHARE = 0.07  # a narrower piece has no room for its time
_COLOURS_BEFORE_HATCHING = 6
_LONGEST_NAME = 28


def kernels(profile: Profile) -> Picture:
    """One bar for each call, cut into its launches in the order that they ran."""
    timelines = sorted(profile.timelines, key=lambda timeline: timeline.tokens)
    names = list(dict.fromkeys(launch.kernel for timeline in timelines for launch in timeline.launches))
    basis = f"{profile.basis} Numbers are µs. In a gap the GPU is idle, and profiling widens the gaps."
    height = 2.3 + 0.25 * max(len(timelines), len(names))  # the legend must fit too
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
            lap, index = divmod(names.index(launch.kernel), _COLOURS_BEFORE_HATCHING)
            # Matplotlib leaves a label that starts with an underscore out of the legend.
            label = launch.kernel.lstrip("_")[:_LONGEST_NAME] if launch.kernel in unlisted else ""
            unlisted.discard(launch.kernel)
            axes.barh(place, share, 0.8, left, color=colour(index), hatch="///" * lap, ec="white", lw=0.6, label=label)
            if share >= _LABELLED_SHARE:
                plate = {"color": "white", "alpha": 0.85, "pad": 0.8, "linewidth": 0}
                axes.text(left + share / 2, place, number(launch.us), ha="center", va="center", size=7.5, bbox=plate)
            left += share
    labels = [f"{each.series}, T = {each.tokens:,}: {number(each.us)} µs" for each in timelines]
    axes.set_yticks(places, labels)
    axes.set(xlim=(0, 1), ylim=(max(places, default=0) + 0.6, -0.6), xlabel="share of the call")
    axes.grid(False)
    label_ticks(axes.xaxis, percent=True)


def roofline(rates: Roofline) -> Picture:
    """Each call's FLOP rate against its FLOPs per byte, under the device's two ceilings."""
    counts = ", ".join(f"{count:,}" for count in sorted({point.tokens for point in rates.points}))
    basis = f"{rates.basis} From left to right, each format's points are calls of {counts} tokens."
    return render(lambda axes: _draw_roofline(axes, rates.points), rates.title, basis, 4.4)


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
    slope = f"memory:\n{number(1e3 * bandwidth)} GB/s"
    axes.plot([left, peaks[-1] / bandwidth], [left * bandwidth, peaks[-1]], color=GREY, linewidth=1.2, label=slope)
    for index, peak in enumerate(peaks):
        roof = f"{'FP8 ' * (index > 0)}matmul:\n{number(peak)} TFLOP/s"
        axes.plot([peak / bandwidth, right], [peak, peak], color=GREY, ls=dashes(index + 1), lw=1.2, label=roof)
    axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOPs per byte", ylabel="TFLOP/s")
    label_ticks(axes.xaxis)
    label_ticks(axes.yaxis)
