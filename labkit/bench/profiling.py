"""Where a call's time goes: its launches as torch.profiler sees them, and the records that hold such figures."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median, mode
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ..errors import LabkitError
from ..records import Sweep
from .timing import Call, NotCapturable, capture, flusher, rehearse, wall_us

METHOD = "torch.profiler on a CUDA graph, cold L2"

_CALLS = 7


@dataclass(frozen=True)
class Launch:
    kernel: str
    idle_us: float  # since the launch before it ended
    us: float  # without any overlap with that launch


@dataclass(frozen=True)
class Timeline:
    series: str
    tokens: int
    launches: tuple[Launch, ...]

    @property
    def us(self) -> float:
        return sum(launch.idle_us + launch.us for launch in self.launches)


@dataclass(frozen=True)
class Profile:
    title: str
    basis: str
    timelines: tuple[Timeline, ...]


@dataclass(frozen=True)
class Rates:
    """What one call achieved, and the most that the device can."""

    series: str
    tokens: int
    bytes_per_us: float
    flops_per_us: float
    peak_bytes_per_us: float
    peak_flops_per_us: float  # for this call's kind of arithmetic

    @property
    def flops_per_byte(self) -> float:
        return self.flops_per_us / self.bytes_per_us


@dataclass(frozen=True)
class Roofline:
    title: str
    basis: str
    points: tuple[Rates, ...]

    def rows(self) -> list[dict[str, object]]:
        """For `views.table`."""
        return [
            {
                "format": point.series,
                "tokens": point.tokens,
                "GB/s": point.bytes_per_us / 1e3,
                "of the bandwidth": f"{point.bytes_per_us / point.peak_bytes_per_us:.0%}",
                "TFLOP/s": point.flops_per_us / 1e6,
                "of the matmul rate": f"{point.flops_per_us / point.peak_flops_per_us:.0%}",
            }
            for point in self.points
        ]


@dataclass(frozen=True)
class Breakdown:
    kernels: Profile
    roofline: Roofline
    routing: Sweep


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
