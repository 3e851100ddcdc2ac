"""The experiments on where a layer's time goes: by kernel, against the roofline, and by routing."""

from collections.abc import Mapping
from functools import partial

import torch

from .. import reference
from ..analysis.layers import format_of, limits_of
from ..bench.breakdown import Profile, Rates, Roofline, Timeline
from ..bench.floor import Work, ceilings, experts_work, layer_work
from ..bench.profiling import METHOD, profile_calls
from ..bench.sweeps import Case, run_sweep
from ..errors import LabkitError
from ..layer import MoELayer, Routing
from ..records import Sweep
from .lab import Lab
from .latency import Counts, counts_to_time, tolerance_used


def profile_layers(lab: Lab, layers: Mapping[str, MoELayer], sweep: Sweep) -> Profile:
    """The kernels of each call that `time_layers` found right. Needs a GPU."""
    points = [point for point in sweep.points if point.timing]
    calls = [partial(layers[point.series], *lab.batch(point.tokens)) for point in points]
    found = zip(points, profile_calls(calls, lab.device), strict=True)
    timelines = tuple(Timeline(point.series, point.tokens, launches) for point, launches in found)
    return Profile("Where the time goes, by kernel", f"{lab.basis} Timing: {METHOD}; medians.", timelines)


def roofline(lab: Lab, layers: Mapping[str, MoELayer], sweep: Sweep) -> Roofline:
    """The rates that a sweep of `time_layers` achieved. Only the bytes and FLOPs that the floor counts are counted."""
    peaks = ceilings(lab.device)
    points = []
    for point in sweep.points:
        if point.timing:
            layer = layers[point.series]
            x, input_ids = lab.batch(point.tokens)
            work = layer_work(layer, x, layer.route(x, input_ids)[1])
            flops, us = work.flops + work.fp8_flops, point.timing.median_us
            most = peaks.bytes_per_us, flops / peaks.arithmetic_us(work)
            points.append(Rates(point.series, point.tokens, work.bytes / us, flops / us, *most))
    basis = f"{sweep.basis} Timing: {sweep.method}. The ceilings are measured, with a large read and a large matmul."
    return Roofline("Bandwidth and FLOPs against the roofline", basis, tuple(points))


def routings(lab: Lab, layer: MoELayer, skew: float = 1.0) -> dict[str, Routing]:
    """Three routings of the lab's tokens: even, skewed, and a replay of what the layer's own router chose.

    The first two come from standard normal logits. `skew` is the spread of a popularity that each expert adds to its.
    """
    if not 0 <= skew < torch.inf:
        raise LabkitError(f"skew is {skew!r}: expected 0 for even routing, or a positive number")
    seeded = torch.Generator().manual_seed(0)
    logits = torch.randn(len(lab.x), layer.num_experts, generator=seeded)
    popularity = skew * torch.randn(layer.num_experts, generator=seeded)
    route = partial(reference.route, top_k=layer.top_k, renormalize=True)
    return {
        "even": route(logits.to(lab.device)),
        f"skewed by {skew:g}": route((logits + popularity).to(lab.device)),
        "the router's own": lab.routing,
    }


def time_routings(lab: Lab, layer: MoELayer, routings: Mapping[str, Routing], tokens: Counts = None) -> Sweep:
    """The routed experts alone, under each named routing of the lab's tokens."""
    limits = limits_of(layer, lab.x.dtype)
    cases = []
    for name, (weights, ids) in routings.items():
        want = layer.reference.routed(lab.x, weights, ids)
        for count in counts_to_time(lab, tokens):
            rows = lab.rows(count)
            x = lab.x[rows]
            call = partial(layer.routed, x, weights[rows], ids[rows])
            work = Work(2 * x.nbytes) + experts_work(layer, ids[rows])
            cases.append(Case(name, count, call, tolerance_used(call(), want[rows], limits), work))
    return run_sweep(f"Latency of the routed experts in {format_of(layer)}, by routing", lab.basis, cases, lab.device)
