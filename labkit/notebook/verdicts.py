"""Comparisons and sweeps as a notebook's metrics."""

from ..analysis.comparison import Comparison
from ..analysis.limits import Limits
from ..records import Sweep
from ..runs.metrics import record


def record_error(name: str, comparison: Comparison, limits: Limits) -> None:
    """Record all that `comparison.check` would hold, each with its limit."""
    for criterion in comparison.criteria(limits):
        record(f"{name}, {criterion.name}", criterion.value, at_most=criterion.limit, better="lower")


def record_times(name: str, sweep: Sweep) -> None:
    """Record that every output was right, and each series' time at the fewest and the most tokens."""
    worst = max(point.tolerance_used for point in sweep.points)
    record(f"{name}, share of the error limit that the worst timed call used", worst, at_most=1)
    for point in sweep.points:
        if point.timing and point.tokens in (sweep.tokens[0], sweep.tokens[-1]):
            record(f"{name}, {point.series}, T = {point.tokens}", point.timing.median_us, unit="µs", better="lower")
