"""Plain results: what the measuring code hands to the views, and what `data/` stores. None holds a tensor."""

from dataclasses import dataclass
from typing import Literal

Method = Literal["cuda-graph", "eager", "wall-clock"]

METHODS = {
    "cuda-graph": "GPU time in a CUDA graph, cold L2",
    "eager": "wall time of an eager call, cold L2",
    "wall-clock": "wall time, warm caches",
}


@dataclass(frozen=True)
class Timing:
    median_us: float
    spread_us: float  # the interquartile range
    method: Method
    note: str = ""  # why a call on a GPU was not timed in a graph, or why its time is in doubt

    def matches(self, other: "Timing") -> bool:
        """Whether this is faster than the other, or so close that their interquartile ranges overlap."""
        return self.median_us - other.median_us <= (self.spread_us + other.spread_us) / 2

    def __repr__(self) -> str:
        how = "; ".join(filter(None, [METHODS[self.method], self.note]))
        return f"{self.median_us:,.1f} µs, spread {self.spread_us:,.1f} µs ({how})"


@dataclass(frozen=True)
class Point:
    series: str
    tokens: int
    tolerance_used: float  # by the output, which is checked first: above 1 it is wrong, and is not timed
    timing: Timing | None
    floor_us: float  # the roofline bound


@dataclass(frozen=True)
class Sweep:
    """Latency against tokens for several series, all timed by one method."""

    title: str
    basis: str  # the weights, inputs and execution that it rests on
    points: tuple[Point, ...]

    @property
    def series(self) -> list[str]:
        return list(dict.fromkeys(point.series for point in self.points))

    @property
    def tokens(self) -> list[int]:
        return sorted({point.tokens for point in self.points})

    @property
    def method(self) -> str:
        """In words."""
        return next((METHODS[point.timing.method] for point in self.points if point.timing), "nothing was timed")

    def median_us(self, series: str, tokens: int) -> float:
        """NaN where the output was wrong."""
        timing = self._at(series, tokens).timing
        return timing.median_us if timing else float("nan")

    def floor_us(self, series: str, tokens: int) -> float:
        return self._at(series, tokens).floor_us

    def fastest(self, tokens: int) -> list[str]:
        """The fastest series at that count, and then those that are within the noise of it."""
        timed = {point.series: point.timing for point in self.points if point.timing and point.tokens == tokens}
        names = sorted(timed, key=lambda name: timed[name].median_us)
        return [name for name in names if timed[name].matches(timed[names[0]])]

    def _at(self, series: str, tokens: int) -> Point:
        return {(point.series, point.tokens): point for point in self.points}[series, tokens]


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


@dataclass(frozen=True)
class Histogram:
    edges: tuple[float, ...]
    shares: tuple[float, ...]  # of all the values, in each bin
    log: bool  # the bins are even in the logarithm, and so leave zeros out


@dataclass(frozen=True)
class DriftStep:
    """One layer of a residual stack, against the same stack run through the reference."""

    local_error: float  # median row of the layer's output, given the reference's input and routing
    output_error: float  # median row of the layer's output, given this stack's own input
    state_error: float  # median row of the residual stream after the layer
    state_row_errors: tuple[float, ...]
    output_cosine: float
    state_cosine: float
    mean_abs_ratio: float  # the output's mean absolute error over its mean absolute value
    gain: float
    amax: float  # of the residual stream
    rerouted: float  # the share of tokens whose experts differ from the reference's
    nonfinite: int
