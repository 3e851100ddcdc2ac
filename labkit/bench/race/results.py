"""A race's results, and their JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ...errors import LabkitError

FORMAT = 2
OURS = "labkit"


@dataclass(frozen=True)
class Result:
    us: float
    eager_us: float | None = None  # older files may lack this and the error
    error: float | None = None  # relative L2, against the unquantized weights
    captured: bool = True  # if not, `us` includes the host's time


@dataclass(frozen=True)
class Heat:
    """One shape in one format. Each contender that takes the format has a result, or else a failure."""

    model: str
    format: str
    tokens: int
    floor_us: float
    results: dict[str, Result]
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.results if name != OURS]
        return min(peers, key=lambda name: self.results[name].us, default=None)

    @property
    def speedup(self) -> float | None:
        """Over the best peer, if labkit and a peer both have a time."""
        if OURS not in self.results or self.best_peer is None:
            return None
        return self.results[self.best_peer].us / self.results[OURS].us

    @property
    def over_floor(self) -> float | None:
        return self.results[OURS].us / self.floor_us if OURS in self.results else None


@dataclass(frozen=True)
class Race:
    card: str
    date: str
    versions: dict[str, str]
    skew: float
    ceilings: dict[str, float]
    heats: list[Heat]
    absent: dict[str, str] = field(default_factory=dict)  # contenders that are not installed, and what each lacks

    @property
    def failed(self) -> bool:
        """Whether labkit itself was wrong, or gave no output, anywhere."""
        return any(OURS in heat.failures for heat in self.heats)

    @property
    def routing(self) -> str:
        return f"routing skewed by {self.skew:g}" if self.skew else "even routing"

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(heat.format for heat in self.heats))

    @property
    def shapes(self) -> list[tuple[str, int]]:
        """Each model's token counts, rising."""
        models = list(dict.fromkeys(heat.model for heat in self.heats))
        shapes = {(heat.model, heat.tokens) for heat in self.heats}
        return sorted(shapes, key=lambda shape: (models.index(shape[0]), shape[1]))

    def heats_in(self, format: str) -> dict[tuple[str, int], Heat]:
        return {(heat.model, heat.tokens): heat for heat in self.heats if heat.format == format}

    def mean_speedup(self, format: str) -> float | None:
        return _mean([heat.speedup for heat in self.heats_in(format).values()])

    def mean_over_floor(self, format: str) -> float | None:
        return _mean([heat.over_floor for heat in self.heats_in(format).values()])

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Race":
        try:
            data = json.loads(path.read_bytes())
            found = data.pop("format", 0)
            if found not in _READERS:
                raise ValueError(f"it has format {found!r}, and this labkit reads formats up to {FORMAT}")
            return _READERS[found](data)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise LabkitError(f"{path} does not hold a race's results: {error}") from None


def _mean(ratios: list[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return geometric_mean(known) if known else None


def _heat(data: dict[str, Any]) -> Heat:
    results = {name: Result(**each) for name, each in data.pop("results").items()}
    return Heat(**data, results=results)


def _from_format_0(data: dict[str, Any]) -> Race:
    """It has no version and no date."""
    heats = [_heat(row) for row in data["rows"]]
    return Race(data["gpu"], "", {"torch": data["torch"]}, data["skew"], data["ceilings"], heats)


def _from_format_1(data: dict[str, Any]) -> Race:
    """It keeps only each point's best peer."""
    heats = []
    for point in data["points"]:
        ours = Result(point["us"], point["eager_us"], point["error"])
        results = {OURS: ours, point["best_peer"]: Result(point["best_peer_us"])}
        heats.append(Heat(point["model"], point["format"], point["tokens"], point["floor_us"], results))
    return Race(data["card"], data["date"], data["versions"], 0.0, data["ceilings"], heats)


def _from_format_2(data: dict[str, Any]) -> Race:
    heats = [_heat(each) for each in data.pop("heats")]
    return Race(**data, heats=heats)


_READERS = {0: _from_format_0, 1: _from_format_1, 2: _from_format_2}
