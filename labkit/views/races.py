"""labkit's speed-up over the best peer, at every point of a race."""

from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ..bench.race.course import title_of
from ..bench.race.results import Race
from ..errors import LabkitError
from .style import GREY, Picture, colour, marker, render

_LOSS_SHADE = "#fbe9e7"
_GROUP_WIDTH = 0.64  # of the distance between two shapes


def speedups(results: str | Path) -> Picture:
    """From the JSON that `labkit bench --out` writes. Hollow marks, on the shaded side, are losses."""
    race = Race.read(Path(results).expanduser())
    ratios = [heat.speedup for heat in race.heats if heat.speedup]
    if not ratios:
        raise LabkitError(f"{results} has no point at which both labkit and a peer were timed")
    peers = ", ".join(sorted({heat.best_peer for heat in race.heats if heat.best_peer}))
    basis = (
        f"From router logits to the output, with {race.routing}: GPU time in a CUDA graph, cold L2. "
        f"labkit is slower at {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} points. "
        f"The fastest peer is chosen anew at each point, and was one of: {peers}."
    )
    if untimed := len(race.heats) - len(ratios):
        basis += f" Points left out, for lack of labkit's time or a peer's: {untimed}."
    best = [heat.results[heat.best_peer] for heat in race.heats if heat.best_peer]
    if uncaptured := sum(not result.captured for result in best):
        basis += f" Points whose peer could not be captured, so that its time includes the host's: {uncaptured}."
    title = f"labkit's speed-up over the fastest peer that was raced, on {race.card}"
    return render(lambda axes: _draw(axes, race, ratios), title, basis, 4.3)


def _draw(axes: Axes, race: Race, ratios: list[float]) -> None:
    for index, format in enumerate(race.formats):
        _draw_format(axes, race, format, index)
    low, high = min(0.97, *ratios) / 1.07, max(1.05, *ratios) * 1.04
    axes.axhspan(low, 1, color=_LOSS_SHADE, zorder=0)
    axes.axhline(1, color=GREY, linewidth=1)
    axes.annotate("labkit is slower", (0, 0), (4, 4), "axes fraction", "offset points", color=GREY, fontsize=8.5)
    axes.set(yscale="log", ylim=(low, high), ylabel="speed-up")
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    _label_shapes(axes, race.shapes)


def _draw_format(axes: Axes, race: Race, format: str, index: int) -> None:
    offset = _GROUP_WIDTH * ((index + 0.5) / len(race.formats) - 0.5)
    for shape, heat in race.heats_in(format).items():
        if ratio := heat.speedup:
            place = race.shapes.index(shape) + offset
            face = colour(index) if ratio >= 1 else "white"
            axes.plot([place, place], [1, ratio], color=colour(index), linewidth=1)
            axes.plot(place, ratio, marker(index), color=colour(index), markerfacecolor=face)
    if mean := race.mean_speedup(format):
        axes.plot([], [], marker(index), color=colour(index), label=f"{format}\ngeomean {mean:.2f}x")


def _label_shapes(axes: Axes, shapes: list[tuple[str, int]]) -> None:
    axes.set_xticks(range(len(shapes)), [f"{tokens:,}" for _, tokens in shapes], fontsize=8.5)
    axes.set(xlim=(-0.5, len(shapes) - 0.5), xlabel="tokens in the call")
    axes.grid(False, axis="x")
    for model, group in groupby(range(len(shapes)), lambda place: shapes[place][0]):
        places = list(group)
        axes.text(sum(places) / len(places), 1.02, title_of(model), ha="center", transform=axes.get_xaxis_transform())
        if places[0]:
            axes.axvline(places[0] - 0.5, color=GREY, linewidth=0.6)
