"""What a format costs: an error budget as a waterfall, and error against latency."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.budget import ErrorBudget
from ..records import Sweep
from .style import GREY, Picture, colour, label_ticks, marker, number, render

_SMALLEST_SHOWN = 1e-9


def waterfall(budget: ErrorBudget, *, title: str, basis: str) -> Picture:
    """Each step's own error as a bar, and the error of all the steps so far as a line."""
    shown = {row: step for row, step in enumerate(budget.steps) if _SMALLEST_SHOWN < step.median_row < math.inf}
    left = min((step.median_row for step in shown.values()), default=1e-3) / 30
    right = max((max(step.so_far, step.median_row) for step in shown.values()), default=1.0) * 3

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
        axes.plot(totals, list(shown), color="black", marker="D", linewidth=1, label="all steps\nso far")
        axes.set_yticks(range(len(budget.steps)), [step.name for step in budget.steps])
        axes.set(xscale="log", xlim=(left, right), ylim=(len(budget.steps) - 0.5, -0.5))
        axes.set_xlabel("relative L2 of the median token, each bar against the step before")
        axes.grid(False, axis="y")
        label_ticks(axes.xaxis, percent=True)

    return render(draw, title, f"{budget.verdict} dB is signal over error. {basis}", 3.2)


def tradeoff(
    sweep: Sweep, errors: Mapping[str, float], tokens: int, *, title: str, basis: str, front: Sequence[str] = ()
) -> Picture:
    """Each series' error against its time at that count of tokens. A line joins the series in `front`.

    `basis` is that of the errors; the sweep brings its own.
    """
    times = {name: sweep.median_us(name, tokens) for name in sweep.series if name in errors}
    timed = sorted((name for name in times if not math.isnan(times[name])), key=lambda name: -errors[name])
    lossy = [name for name in errors if errors[name]]  # so that a format looks the same beside any sweep

    def look_of(name: str) -> dict[str, Any]:
        if name not in lossy:
            return {"marker": "*", "color": GREY, "markersize": 15}
        return {"marker": marker(lossy.index(name)), "color": colour(lossy.index(name)), "markersize": 9}

    def draw(axes: Axes) -> None:
        for name in timed:
            label = f"{name}: {number(errors[name], percent=True)}, {number(times[name])} µs"
            axes.plot(times[name], errors[name], ls="", mec="white", clip_on=False, label=label, **look_of(name))
        if len(front) > 1:
            line = [times[name] for name in front], [errors[name] for name in front]
            axes.plot(*line, "--", color=GREY, linewidth=1, zorder=1, label="none is better at both")
        axes.set_xlim(0, 1.1 * max((times[name] for name in timed), default=1))
        axes.set_ylim(bottom=0)
        axes.set_xlabel(f"time of the layer on {tokens:,} token{'s' * (tokens != 1)} (µs)")
        axes.set_ylabel("relative L2 of the median token")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        label_ticks(axes.xaxis)
        label_ticks(axes.yaxis, percent=True)

    bases = f"ERRORS. {basis} TIMES. {sweep.basis} Timing: {sweep.method}."
    if wrong := [name for name in times if name not in timed]:
        bases += f" Wrong output, so not timed: {', '.join(wrong)}."
    if absent := [name for name in errors if name not in times]:
        bases += f" No time for {', '.join(absent)}."
    return render(draw, title, bases, 4.3)
