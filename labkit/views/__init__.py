"""Plots, tables and controls for notebooks. They draw what they are given, and compute nothing.

Every figure takes a `title` and a `basis`: what its numbers rest on. Notebooks rely on the names in `__all__`.
"""

from .charts import bars, columns, histograms, lines, rounding
from .controls import explore
from .tables import table
from .timings import latency

__all__ = ["bars", "columns", "explore", "histograms", "latency", "lines", "rounding", "table"]
