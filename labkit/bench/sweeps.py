"""Time checked calls by one method, each beside its floor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..records import Point, Sweep
from .floor import Work, ceilings
from .timing import Call, time


@dataclass(frozen=True)
class Case:
    series: str
    tokens: int
    call: Call
    tolerance_used: float  # by the call's output: above 1 it is wrong
    work: Work


def run_sweep(title: str, basis: str, cases: Sequence[Case], device: torch.device, *, graph: bool = True) -> Sweep:
    """A wrong output gets no time. If only some calls can be captured in a graph, all are timed eagerly."""
    points = []
    for case in cases:
        timing = time(case.call, device=device, graph=graph) if case.tolerance_used <= 1 else None
        if graph and timing and timing.method == "eager":
            return run_sweep(title, basis, cases, device, graph=False)
        floor_us = ceilings(device).floor_us(case.work)
        points.append(Point(case.series, case.tokens, case.tolerance_used, timing, floor_us))
    return Sweep(title, basis, tuple(points))
