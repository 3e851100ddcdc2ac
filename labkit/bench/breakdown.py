"""Where a layer's time goes, as plain records: by kernel, against the roofline, and by routing."""

from dataclasses import dataclass
from typing import Any

from ..records import Sweep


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

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Breakdown":
        """The inverse of `dataclasses.asdict`."""
        timelines = tuple(
            Timeline(**each | {"launches": tuple(Launch(**launch) for launch in each["launches"])})
            for each in data["kernels"]["timelines"]
        )
        points = tuple(Rates(**each) for each in data["roofline"]["points"])
        return cls(
            Profile(**data["kernels"] | {"timelines": timelines}),
            Roofline(**data["roofline"] | {"points": points}),
            Sweep.from_json(data["routing"]),
        )
