"""A diagnosis as a picture: how well each fault fits, and each token's error before and after the one named."""

import math

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from ..diagnosis.faults.diagnosis import Diagnosis
from .style import GREY, Picture, colour, label_ticks, marker, render

_FARTHEST = 1e4  # times the limit: anything worse is drawn there, so that it does not flatten the rest
_NEAREST = 1e-2


def evidence(diagnosis: Diagnosis, *, basis: str) -> Picture:
    """What a verdict of `labkit.diagnose` rests on."""

    def draw(axes: Axes) -> None:
        if len(diagnosis._fits) == 1:  # the fault was plain without any replay
            return _draw_tokens(axes, diagnosis)
        figure, place = axes.figure, axes.get_subplotspec()
        assert place is not None
        axes.remove()
        halves = place.subgridspec(1, 2, width_ratios=(2, 3))
        _draw_fits(figure.add_subplot(halves[0]), diagnosis)
        tokens = figure.add_subplot(halves[1])
        _draw_tokens(tokens, diagnosis)
        tokens.legend(loc="upper center", bbox_to_anchor=(0.45, -0.17), ncols=2, fontsize=8, columnspacing=1)

    return render(draw, diagnosis._headline, basis, 4.3)


def _draw_fits(axes: Axes, diagnosis: Diagnosis) -> None:
    fits = sorted(diagnosis._fits.items(), key=lambda item: item[1])
    for row, (fault, used) in enumerate(fits):
        chosen = fault == (diagnosis.fault or "")
        look = (colour(0), marker(0)) if chosen else (colour(1), marker(1)) if not fault else (GREY, "|")
        shown = max(_NEAREST, min(used, _FARTHEST))
        axes.plot(shown, row, color=look[0], marker=look[1], markersize=7, markeredgewidth=2, clip_on=False)
    axes.axvspan(_NEAREST, 1, color=colour(0), alpha=0.1, linewidth=0)
    axes.text(0.1, -0.75, "fits", color=colour(0), ha="center", va="center", fontsize=8.5)
    axes.set_yticks(range(len(fits)), [fault or "no fault" for fault, _ in fits])
    axes.set(xscale="log", xlim=(_NEAREST, _FARTHEST), ylim=(len(fits) - 0.5, -1.2))
    axes.set_xlabel("error left (times the limit)")
    axes.set_title("Each explanation, replayed", loc="left", fontsize=9.5)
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
    axes.set_title("Each token's error", loc="left", fontsize=9.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    label_ticks(axes.yaxis, percent=True)
