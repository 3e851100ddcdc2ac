"""A call's kernels, as torch.profiler sees them in a CUDA graph with a cold L2."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from statistics import median, mode
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ..errors import LabkitError
from .breakdown import Launch
from .graphs import NotCapturable, capture, rehearse
from .timing import Call, flusher, wall_us

METHOD = "torch.profiler on a CUDA graph, cold L2"

_CALLS = 7


class Span(NamedTuple):
    start_us: float
    end_us: float
    kernel: str


@torch.no_grad()
def profile_calls(calls: Sequence[Call], device: torch.device) -> list[tuple[Launch, ...]]:
    """Each call's launches. The profiler can slow what follows it in the process, so take other times first."""
    with torch.cuda.device(device):
        flush = flusher(device)
        flushes = {span.kernel for span in _trace([flush], device)}
        return [launches_between(_trace([flush, call], device), flushes) for call in calls]


def _trace(steps: list[Call], device: torch.device) -> list[Span]:
    try:
        rehearse(lambda: [step() for step in steps])
        graph = capture(lambda: [step() for step in steps * _CALLS])
    except NotCapturable as reason:
        raise LabkitError(f"the call could not be captured: {reason}") from None
    wall_us(graph.replay, device)  # the first replay uploads the graph
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        wall_us(graph.replay, device)
    on_gpu = [event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA]
    return [Span(event.time_range.start, event.time_range.end, event.name) for event in on_gpu]


def launches_between(spans: Sequence[Span], flushes: Collection[str]) -> tuple[Launch, ...]:
    """The median of each launch over the calls that the flushes separate."""
    runs = groupby(sorted(spans), lambda span: span.kernel in flushes)
    calls = [_launches(list(run)) for is_flush, run in runs if not is_flush]
    if not flushes or not calls:
        raise LabkitError("torch.profiler saw no kernels: another profiler may hold the GPU, or CUPTI is missing")
    usual = mode(_kernels(call) for call in calls)  # the profiler now and then drops an event
    repeats = zip(*(call for call in calls if _kernels(call) == usual), strict=True)
    return tuple(
        Launch(each[0].kernel, median(launch.idle_us for launch in each), median(launch.us for launch in each))
        for each in repeats
    )


def _launches(spans: list[Span]) -> list[Launch]:
    """A kernel may start before the last one ends. Its time then counts from that end, so that the times add up."""
    launches = []
    now = spans[0].start_us
    for span in spans:
        start, end = max(now, span.start_us), max(now, span.end_us)
        launches.append(Launch(_short(span.kernel), start - now, end - start))
        now = end
    return launches


def _kernels(call: list[Launch]) -> tuple[str, ...]:
    return tuple(launch.kernel for launch in call)


def _short(name: str) -> str:
    """Without C++'s return type, namespaces, template and arguments."""
    bare = re.split(r"[<(]", name.replace("(anonymous namespace)", ""))[0]
    return bare.rpartition("::")[2].removeprefix("void ").strip()
