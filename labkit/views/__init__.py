"""Plots, tables and controls for notebooks. They draw what they are given, and compute nothing.

Every figure takes a `title` and a `basis`: what its numbers rest on. Notebooks rely on the names in `__all__`.
"""

from .breakdowns import kernels, roofline
from .budgets import tradeoff, waterfall
from .charts import bars, columns, histograms, lines, rounding
from .checkups import explore_checkup
from .controls import explore
from .diagnoses import evidence
from .races import speedups
from .tables import table
from .timings import latency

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
