"""Comparisons and sweeps as a notebook's metrics."""

import math

from ..analysis.comparison import Comparison
from ..analysis.limits import Limits
from ..records import Sweep
from ..runs.metrics import record

# A right kernel's error is rounding, which another CPU or tile draws anew. One row can set these figures.
_ROUNDING_NOISE = 0.1


def record_error(name: str, comparison: Comparison, limits: Limits) -> None:
    """Record all that `comparison.check` would hold, each with its limit."""
    for criterion in comparison.criteria(limits):
        tolerance = _baseline_tolerance(criterion.name, limits)
        record(
            f"{name}, {criterion.name}", criterion.value, at_most=criterion.limit, better="lower", tolerance=tolerance
        )


def _baseline_tolerance(criterion: str, limits: Limits) -> float | None:
    if criterion == "median row":
        return None
    # With rounded activations, one flipped code multiplies a row's error. Only the median row says anything there.
    return _ROUNDING_NOISE if limits.median_row is None else math.inf


def record_times(name: str, sweep: Sweep) -> None:
    """Record that every output was right, and each series' time at the fewest and the most tokens."""
    worst = max(point.tolerance_used for point in sweep.points)
    record(f"{name}, share of the error limit that the worst timed call used", worst, at_most=1, tolerance=math.inf)
    for point in sweep.points:
        if point.timing and point.tokens in (sweep.tokens[0], sweep.tokens[-1]):
            record(f"{name}, {point.series}, T = {point.tokens}", point.timing)
