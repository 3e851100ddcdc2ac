"""Each metric of a sweep against the swept parameter.

`labkit.views` would bring torch with it, so these small figures are drawn here.
"""

import math
import textwrap
import warnings
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable
from io import BytesIO
from itertools import takewhile
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from PIL import Image

from ..baselines import allowed_noise
from ..results import Run

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")  # Okabe and Ito's, less the red
_MARKERS = "os^DvPX"
_GREY, _RED = "#8b949e", "#b4232a"
_MOST_LABELS = 12
_LONGEST_LABEL = 20
_CONTEXT = 2  # characters that a label keeps of a shared ending
_LOGARITHMIC_SPAN = 30
_STYLE: dict[Any, Any] = {
    "font.size": 9.5,  # 10 px on a phone
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "lines.markersize": 4,
}


def plot_metric(runs: list[Run], metric: str) -> tuple[str, str]:
    """A description, and a PNG in base64. The parameter with the most values is the axis, and the others make lines."""
    swept = dict.fromkeys(name for run in runs for name in run.swept)
    parameter = max(swept, key=lambda name: len({str(run.parameters.get(name)) for run in runs}))
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):  # about glyphs
        figure = Figure(figsize=(4.3, 2.9), dpi=150, layout="constrained")
        axes = figure.subplots()
        places = _lay_out(axes, parameter, [_setting(run, parameter) for run in runs])
        others = {name: _labels(_setting(run, name) for run in runs) for name in swept if name != parameter}
        lines = defaultdict(list)
        for place, run in zip(places, runs, strict=True):
            label = ", ".join(f"{name} = {labels[str(_setting(run, name))]}" for name, labels in others.items())
            lines[label].append((place, run))
        for number, (label, points) in enumerate(lines.items()):
            _draw_line(axes, sorted(points, key=lambda point: point[0]), metric, label, number)
        _annotate(axes, runs, metric)
        drawn = BytesIO()
        figure.savefig(drawn, format="png")
    packed = BytesIO()
    Image.open(drawn).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(packed, "png")  # a third the size
    return f"{metric} against {parameter}", b64encode(packed.getvalue()).decode()


def _lay_out(axes: Axes, parameter: str, values: list[Any]) -> list[float]:
    """Each value's place along the axis."""
    axes.set_xlabel(parameter)
    values = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
    if not all(type(value) in (int, float) for value in values):
        names = list(dict.fromkeys(map(str, values)))
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 36 else {}
        axes.set_xticks(range(len(names)), _labels(names).values(), **slant)
        return [names.index(str(value)) for value in values]

    distinct = sorted(set(values))
    if distinct[0] > 0 and distinct[-1] > 4 * distinct[(len(distinct) - 1) // 2] > 4 * distinct[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
        ticks = distinct[:: math.ceil(len(distinct) / 8)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.update_datalim([(distinct[0], 0), (distinct[-1], 0)], updatey=False)  # a run with no value leaves a gap
    return values


def _draw_line(axes: Axes, points: list[tuple[float, Run]], metric: str, label: str, number: int) -> None:
    places = [place for place, _ in points]
    colour = _COLOURS[number % len(_COLOURS)]
    values = [_value(run, metric) for _, run in points]
    axes.plot(places, values, color=colour, marker=_MARKERS[number % len(_MARKERS)], label=label)
    recorded = [(place, run.metrics[metric]) for place, run in points if math.isfinite(_value(run, metric))]
    if bars := [
        (place, each.value, allowed_noise(each, each)) for place, each in recorded if each.tolerance != math.inf
    ]:
        at, middles, noises = zip(*bars, strict=True)
        axes.errorbar(at, middles, noises, linestyle="none", color=colour, alpha=0.3, elinewidth=5, label="noise")
    for side in ("at_most", "at_least"):
        limits = {
            place: limit
            for place, each in recorded
            if (limit := getattr(each, side)) is not None and math.isfinite(limit)
        }
        if limits:
            axes.plot(
                list(limits),
                list(limits.values()),
                "--_",
                color=_RED,
                linewidth=1,
                markersize=8,
                label="bound",
                zorder=1.8,
            )
    before = [_before(run, metric) for _, run in points]
    if any(map(math.isfinite, before)):
        axes.plot(places, before, color=_GREY, linestyle=":", marker="_", markersize=8, label="baseline", zorder=1.9)
    for (place, run), value in zip(points, values, strict=True):
        if not math.isfinite(value):
            axes.plot(place, 0.03, "x", color=_RED, transform=axes.get_xaxis_transform(), label="no value")
        elif run.fails_on(metric):
            axes.plot(place, value, "o", color=_RED, markersize=10, fillstyle="none", label="failed")


def _annotate(axes: Axes, runs: list[Run], name: str) -> None:
    metrics = [run.metrics[name] for run in runs if name in run.metrics]
    axes.set_title(textwrap.fill(name, 42, max_lines=3), loc="left", fontsize=9.5, fontweight="bold")
    axes.set_ylabel(metrics[0].unit or "")

    # The axis takes in the bound, and reaches zero or spans a wide ratio. Fitted to the values, noise would fill it.
    numbers = [number for each in metrics for number in (each.value, each.at_most, each.at_least) if number is not None]
    values = [number for number in numbers if math.isfinite(number)]
    if values and 0 < _LOGARITHMIC_SPAN * min(values) < max(values):
        axes.set_yscale("log")
        axes.set_ylim(min(values) / 2, max(values) * 2)
        if max(values) < 100 * min(values):  # powers of ten alone would be too few
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.tick_params(axis="y", which="minor", left=False, labelleft=False)
    elif any(values):
        axes.axhline(0, color=_GREY, linewidth=0.8)
    else:
        axes.set_ylim(-0.1, 1)

    handles, labels = axes.get_legend_handles_labels()
    legend = dict(sorted(zip(labels, handles, strict=True), key=lambda entry: " = " not in entry[0]))  # lines first
    if 0 < len(legend) <= _MOST_LABELS:
        columns = max(1, 48 // (max(map(len, legend)) + 4))
        axes.figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=columns, columnspacing=1)


def _value(run: Run, metric: str) -> float:
    return run.metrics[metric].value if metric in run.metrics else math.nan


def _before(run: Run, metric: str) -> float:
    findings = run.baseline.metrics if run.baseline else {}
    return findings[metric].before if metric in findings else math.nan


def _setting(run: Run, name: str) -> Any:
    return run.parameters.get(name, "default")


def _labels(values: Iterable[Any]) -> dict[str, str]:
    """For each value's text a short one, and no two alike. Paths differ at their ends, or before a shared ending."""
    texts = list(dict.fromkeys(map(str, values)))
    from_the_end = zip(*map(reversed, texts), strict=False)
    shared = len(list(takewhile(lambda characters: len(set(characters)) == 1, from_the_end)))
    for dropped in (0, max(0, shared - _CONTEXT)):
        labels = {text: _shorten(text, dropped) for text in texts}
        if len(set(labels.values())) == len(texts):
            return labels
    return {text: f"{number}: {_shorten(text, 0)}" for number, text in enumerate(texts, 1)}


def _shorten(text: str, dropped: int) -> str:
    if len(text) <= _LONGEST_LABEL:
        return text
    rest = f"{text[:-dropped]}…" if dropped else text
    return rest if len(rest) <= _LONGEST_LABEL else f"…{rest[1 - _LONGEST_LABEL :]}"
