"""Plots, tables and controls for notebooks. They draw what they are given, and compute nothing.

Every figure takes a `title` and a `basis`: what its numbers rest on. Notebooks rely on the names in `__all__`.
"""

from .errors import bars, columns, evidence, explore_checkup, histograms, lines, rounding, tradeoff, waterfall
from .speed import kernels, latency, roofline, speedups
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
