"""A race's results, and their JSON."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from ..errors import LabkitError

# MERGED A race's results, and their JSON.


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


# MERGED What is raced: the layers' sizes and the formats.


class Model(NamedTuple):
    title: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    tokens: tuple[int, ...]


class Format(NamedTuple):
    bits: float  # for each weight, scales included
    worst_error: float  # relative L2 against the unquantized weights: it catches gross faults, not a kernel's rounding
    fp8_arithmetic: bool = False


MODELS = {
    "qwen3-30b": Model("Qwen3-30B-A3B", 128, 8, 2048, 768, (1, 16, 128, 704, 8192)),
    "mixtral": Model("Mixtral-8x7B", 8, 2, 4096, 14336, (1, 64, 512, 4096)),
    "dsv4-48": Model("DeepSeek-V4, 48 experts", 48, 6, 7168, 3072, (5, 128, 1024, 8192)),
}

FORMATS = {
    "bf16": Format(16, 0.01),
    "fp8-block": Format(8, 0.08, fp8_arithmetic=True),
    "int4": Format(4.125, 0.25),
    "nvfp4": Format(4.5, 0.2),
}


def title_of(model: str) -> str:
    """A file may name a model that this release does not race."""
    return MODELS[model].title if model in MODELS else model


# MERGED A race as Markdown tables, padded so that they read as well in a terminal.


_NO_TIME = "no time"


def summary(race: Race) -> str:
    """labkit's µs at every point, with its speed-up over the best peer. Losses are in bold."""
    columns = [race.heats_in(format) for format in race.formats]
    rows = [
        [*label, *(_ours(heats[shape]) if shape in heats else "" for heats in columns)]
        for shape, label in zip(race.shapes, _labels(race.shapes), strict=True)
    ]
    for name, mean in {"Speed-up": race.mean_speedup, "Time over the floor": race.mean_over_floor}.items():
        ratios = [mean(format) for format in race.formats]
        if any(ratios):
            rows.append([f"{name}, geometric mean", "", *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)])
    return _markdown(["Layer", "Tokens", *race.formats], rows)


def report(race: Race) -> str:
    """Every contender's time in each format, the summary, and why any time is missing."""
    parts = [f"{race.card}, {race.routing}. GPU time in µs from router logits to the output, with a cold L2."]
    parts += [f"{format}\n\n{_details(race.heats_in(format))}" for format in race.formats]
    if any(OURS in heat.results for heat in race.heats):
        parts.append(f"labkit, with its speed-up over the best peer\n\n{summary(race)}")
    return "\n\n".join([*parts, "\n".join(_notes(race))]).strip()


def progress(heat: Heat) -> str:
    times = ", ".join(f"{name} {_cell(heat, name)}" for name in [*heat.results, *heat.failures])
    return f"{heat.model}, {heat.format}, T = {heat.tokens}: floor {heat.floor_us:,.1f}, {times}"


def _details(heats: dict[tuple[str, int], Heat]) -> str:
    names = list(dict.fromkeys(name for heat in heats.values() for name in [*heat.results, *heat.failures]))
    rows = [
        [*label, f"{heat.floor_us:,.1f}", *(_cell(heat, name) for name in names)]
        for heat, label in zip(heats.values(), _labels(list(heats)), strict=True)
    ]
    return _markdown(["Layer", "Tokens", "floor", *names], rows)


def _notes(race: Race) -> list[str]:
    notes = []
    if not all(result.captured for heat in race.heats for result in heat.results.values()):
        notes.append("† It cannot be captured in a CUDA graph, so the host's time is included.")
    places = defaultdict(list)
    for heat in race.heats:
        for name, reason in heat.failures.items():
            places[name, heat.model, heat.format, reason].append(str(heat.tokens))
    for (name, model, format, reason), counts in places.items():
        notes.append(f"No time for {name} on {model}, {format}, T = {', '.join(counts)}: {reason}")
    return notes + [f"Not installed: {name} ({reason})" for name, reason in race.absent.items()]


def _labels(shapes: list[tuple[str, int]]) -> list[list[str]]:
    """A model is named on its first row only."""
    above = ["", *(model for model, _ in shapes)]
    return [
        ["" if model == above[row] else title_of(model), f"{tokens:,}"] for row, (model, tokens) in enumerate(shapes)
    ]


def _cell(heat: Heat, name: str, decimals: int = 1) -> str:
    result = heat.results.get(name)
    return f"{result.us:,.{decimals}f}{'' if result.captured else '†'}" if result else _NO_TIME


def _ours(heat: Heat) -> str:
    time = _cell(heat, OURS, decimals=0)
    if heat.speedup is None:
        return time
    return f"{time} ({heat.speedup:.2f})" if heat.speedup >= 1 else f"{time} (**{heat.speedup:.2f}**)"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *(":".rjust(width, "-") for width in rest)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
