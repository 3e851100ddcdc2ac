"""Plots, tables and controls for notebooks. They draw what they are given, and compute nothing.

Every figure takes a `title` and a `basis`: what its numbers rest on. Notebooks rely on the names in `__all__`.
"""

from .plots import (
    bars,
    columns,
    evidence,
    explore_checkup,
    histograms,
    kernels,
    latency,
    lines,
    roofline,
    rounding,
    speedups,
    tradeoff,
    waterfall,
)
from .style import explore, table

__all__ = [
    "bars",
    "columns",
    "evidence",
    "explore",
    "explore_checkup",
    "histograms",
    "kernels",
    "latency",
    "lines",
    "roofline",
    "rounding",
    "speedups",
    "table",
    "tradeoff",
    "waterfall",
]
