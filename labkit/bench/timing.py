"""The clocks: `labkit.time`, `CudaClock` for `labkit bench`, the profiler, and the graph capture that all rest on."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from statistics import median, mode, quantiles
from time import perf_counter, sleep
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ..errors import LabkitError
from ..formats.tensor import QuantizedTensor, read_device
from ..records import Launch, Method, Timing

Call = Callable[[], object]

_BUDGET_US = 100_000  # for the timed calls of one point
_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 200

_GRAPH_US = 4_000  # short calls are repeated in a graph up to this length, which divides the events' jitter
_MOST_CALLS_IN_A_GRAPH = 10
_FEWEST_REPLAYS = 5
_MOST_REPLAYS = 15
_GRAPH_ATTEMPTS = 3

_FLUSH_TIMES_L2 = 4  # the cache does not evict strictly the oldest line
_FLUSH_ROW = 4096


@torch.no_grad()
def time(fn: Call, *, device: torch.device | str | None = None, graph: bool = True) -> Timing:
    """Time `fn()`, after one call to warm up.

    On a CUDA device L2 is flushed before each call, and the calls are replayed from a CUDA graph, which leaves the
    host out. If fn cannot be captured, other work on the GPU swamps the graph's time, or `graph` is False, they are
    eager calls. Elsewhere it is the wall clock. The device is that of fn's result, unless given.
    """
    if not callable(fn):
        raise LabkitError(f"fn is a {type(fn).__name__}: expected a function of no arguments, such as lambda: layer(x)")
    found = _device_of(fn())
    target = found if device is None else read_device(device)
    if target.type != "cuda":
        return _summarize(_sample(fn, target), "wall-clock")
    with torch.cuda.device(target):
        flush = flusher(target)
        note = ""
        if graph:
            try:
                for _ in range(_GRAPH_ATTEMPTS):
                    timing = _summarize(_replay(fn, flush, target), "cuda-graph")
                    if not timing.note:
                        return timing
                note = f"its time in a graph was {timing.note}"
            except NoGpuWork:
                return _summarize(_sample(fn, target), "wall-clock", "the call launched nothing on the GPU")
            except NotCapturable as reason:
                note = f"it could not be captured: {reason}"
        return _summarize(_sample(fn, target, before=flush), "eager", note)


def wall_us(fn: Call, device: torch.device) -> float:
    """One call, from an idle device to an idle device."""
    wait = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    wait(device)
    began = perf_counter()
    fn()
    wait(device)
    return (perf_counter() - began) * 1e6


def _device_of(result: object) -> torch.device:
    for item in result if isinstance(result, tuple | list) else [result]:
        if isinstance(item, Tensor | QuantizedTensor) and item.device.type != "cpu":
            return item.device
    # A kernel that writes in place returns nothing. If the GPU was not used after all, the capture will show it.
    if not isinstance(result, Tensor | QuantizedTensor) and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def flusher(device: torch.device) -> Call:
    """A call that evicts L2 by reading. Writing would leave dirty lines, for the timed call to write back."""
    size = _FLUSH_TIMES_L2 * torch.cuda.get_device_properties(device).L2_cache_size
    rows = torch.zeros(size // (4 * _FLUSH_ROW) + 1, _FLUSH_ROW, dtype=torch.float32, device=device)
    sums = rows.sum(1)
    return lambda: torch.sum(rows, 1, out=sums)


def _sample(fn: Call, device: torch.device, before: Call = lambda: None) -> list[float]:
    samples: list[float] = []
    while len(samples) < _FEWEST_SAMPLES or (sum(samples) < _BUDGET_US and len(samples) < _MOST_SAMPLES):
        before()
        samples.append(wall_us(fn, device))
    return samples


def _replay(fn: Call, flush: Call, device: torch.device) -> list[float]:
    """A graph of (flush, fn) pairs less a graph of the flushes alone: the flush and the launch both cancel."""
    rehearse(fn)
    alone = capture(fn)
    alone.replay()
    estimate_us = wall_us(alone.replay, device)
    del alone
    calls = _clamp(_GRAPH_US / estimate_us, 1, _MOST_CALLS_IN_A_GRAPH)
    replays = _clamp(_BUDGET_US / (calls * estimate_us), _FEWEST_REPLAYS, _MOST_REPLAYS)

    def repeated(*steps: Call) -> None:
        for step in steps * calls:
            step()

    flushes = capture(lambda: repeated(flush))
    pairs = capture(lambda: repeated(flush, fn))
    pairs.replay()  # the first replay uploads the graph
    samples = []
    for _ in range(replays):
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        for _ in range(2):
            flushes.replay()  # keeps the GPU busy while the timed work is queued
        start.record()
        flushes.replay()
        middle.record()
        pairs.replay()
        end.record()
        end.synchronize()
        samples.append(max(0.0, middle.elapsed_time(end) - start.elapsed_time(middle)) * 1e3 / calls)
    return samples


def _clamp(count: float, fewest: int, most: int) -> int:
    return max(fewest, min(most, int(count)))


def _summarize(samples: Sequence[float], method: Method, note: str = "") -> Timing:
    lower, median, upper = quantiles(samples, n=4, method="inclusive")
    spread = upper - lower
    # A graph's time is a difference, which other work on the GPU can swamp, even down to zero.
    if method == "cuda-graph" and spread >= median:
        note = "too noisy to trust: is another program using the GPU?"
    return Timing(median, spread, method, note)


# The benchmark's two clocks: GPU time from a CUDA graph, and wall time without one.


_REST_S = 0.02  # so that every implementation starts from the same power state


class CudaClock:
    """For one implementation's calls on one shape. `output` is that of the calls as they are timed."""

    def __init__(self, calls: Callable[[], Tensor]) -> None:
        self._calls = calls
        self._call()  # compiles and tunes, which a capture would not allow
        try:
            rehearse(self._call)
            self._timed = capture(self._call).replay
            self.captured = True
        except NotCapturable:
            self._timed = self._call
            self.captured = False
        self._timed()

    def _call(self) -> None:
        self.output = self._calls()

    def gpu_us(self) -> float:
        sleep(_REST_S)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if self.captured:
            self._timed()  # keeps the card busy while the timed replay is queued
        start.record()
        self._timed()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def eager_us(self) -> float:
        sleep(_REST_S)
        return wall_us(self._calls, self.output.device)


# Capturing a call in a CUDA graph, and leaving the GPU usable when that fails.


# After a capture breaks, torch 2.11's pinned allocator still points at its graph, so that must outlive it.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


class NotCapturable(Exception):
    """The message says why."""


class NoGpuWork(Exception):
    """The call launched nothing."""


def rehearse(fn: Callable[[], object]) -> None:
    """Run fn on the capturing stream, so that libraries set up their workspaces there, and watch for host syncs.

    Finding a sync this way is free, where finding it during a capture breaks the capture.
    """
    torch.cuda.synchronize()
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"), torch.cuda.stream(_stream(torch.cuda.current_device())):
        torch.cuda.set_sync_debug_mode("error")
        try:
            fn()
        except RuntimeError as error:
            raise NotCapturable(_first_line(error)) from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()


def capture(fn: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this restores the stream, the allocator and the random generator after a failure."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a capture cannot reuse or free what is cached
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        torch.cuda.stream(_stream(torch.cuda.current_device())),
    ):
        graph.capture_begin(pool=pool)
        try:
            try:
                fn()
            finally:
                _end_capture(graph, pool)
        except Exception as error:
            raise NotCapturable(_first_line(error.__context__ or error)) from None
    if any("is empty" in str(warning.message) for warning in caught):
        raise NoGpuWork
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _broken_graphs.append(graph)
        with suppress(RuntimeError):  # newer releases of torch have done this already
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        # The random generator refuses to work until it has seen a capture end well.
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin()
        torch.zeros(1, device="cuda")
        empty.capture_end()
        raise


@cache
def _stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


# Where a call's time goes: its launches as torch.profiler sees them.

PROFILE_METHOD = "torch.profiler on a CUDA graph, cold L2"

_PROFILED_CALLS = 7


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
        graph = capture(lambda: [step() for step in steps * _PROFILED_CALLS])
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
