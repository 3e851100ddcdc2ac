"""The named models of `labkit bench`, and what it finds: its JSON and its tables."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from os.path import lexists
from pathlib import Path
from statistics import geometric_mean
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from ..errors import LabkitError
from ..files import make_folder, os_errors, read_model, write_whole, writing_alone

OURS = "labkit"


class Model(NamedTuple):
    title: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    tokens: tuple[int, ...]
    shared: int = 0  # the shared expert's intermediate size, which only the whole layer has
    source: str = ""  # the folder or hub id whose config gave all this
    declared: str = ""  # the format that this config names


SERVED_TOKENS = (1, 8, 64, 512, 4096)

MODELS = {
    "qwen3-30b": Model("Qwen3-30B-A3B", 128, 8, 2048, 768, (1, 16, 128, 704, 8192)),
    "mixtral": Model("Mixtral-8x7B", 8, 2, 4096, 14336, (1, 64, 512, 4096)),
    "dsv4-48": Model("DeepSeek-V4, 48 experts", 48, 6, 7168, 3072, (5, 128, 1024, 8192), 3072),
    "dsv3-tp8": Model("DeepSeek-V3, TP8", 256, 8, 7168, 256, SERVED_TOKENS, 256),  # one tensor-parallel slice
    "qwen3-next": Model("Qwen3-Next-80B-A3B", 512, 10, 2048, 512, SERVED_TOKENS, 512),
    "gpt-oss-20b": Model("gpt-oss-20b", 32, 4, 2880, 2880, SERVED_TOKENS),
}

SUITES = {"standard": ("qwen3-30b", "mixtral", "dsv4-48"), "served": ("dsv3-tp8", "qwen3-next", "gpt-oss-20b")}


def title_of(model: str) -> str:
    """Sizes, a folder and a hub id are their own title."""
    return MODELS[model].title if model in MODELS else model


@dataclass(frozen=True)
class Result:
    us: PositiveFloat
    eager_us: float | None = None  # wall time per call, without a graph
    error: float | None = None  # relative L2, against the unquantized weights
    captured: bool = True  # if not, `us` includes the host's time


@dataclass(frozen=True)
class Point:
    """One shape in one format. Each implementation that takes the format has a result, or else a failure."""

    model: str
    format: str
    tokens: int
    floor_us: PositiveFloat  # the roofline bound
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
    def over_bound(self) -> float | None:
        return self.results[OURS].us / self.floor_us if OURS in self.results else None


class Benchmark(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    format: Literal[2] = 2
    card: str
    date: str
    versions: dict[str, str]
    skew: float
    ceilings: dict[str, float]
    points: list[Point] = Field(validation_alias="heats", serialization_alias="heats")
    absent: dict[str, str] = {}  # implementations that are not installed, and what each lacks
    sizes: dict[str, str] = {}  # each model's E,k,H,I
    whole_layer: bool = False
    kernels: list[str] = []  # the user's own implementations
    stopped: str = ""  # why points are missing, if a kernel left the GPU unusable

    @property
    def failed(self) -> bool:
        """Whether labkit or a user's kernel was wrong, or gave no output, anywhere, or the run stopped."""
        wrong = any(name in point.failures for point in self.points for name in (OURS, *self.kernels))
        return wrong or bool(self.stopped)

    @property
    def job(self) -> str:
        return (
            "the whole layer, router and shared expert included"
            if self.whole_layer
            else "from router logits to the output"
        )

    @property
    def routing(self) -> str:
        if self.whole_layer:
            return "a random router"
        return f"routing skewed by {self.skew:g}" if self.skew else "even routing"

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(point.format for point in self.points))

    @property
    def shapes(self) -> list[tuple[str, int]]:
        """Each model's token counts, rising."""
        models = list(dict.fromkeys(point.model for point in self.points))
        shapes = {(point.model, point.tokens) for point in self.points}
        return sorted(shapes, key=lambda shape: (models.index(shape[0]), shape[1]))

    def points_in(self, format: str) -> dict[tuple[str, int], Point]:
        return {(point.model, point.tokens): point for point in self.points if point.format == format}

    def mean_speedup(self, format: str) -> float | None:
        return _mean([point.speedup for point in self.points_in(format).values()])

    def mean_over_bound(self, format: str) -> float | None:
        return _mean([point.over_bound for point in self.points_in(format).values()])

    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=1, by_alias=True) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Benchmark":
        return read_model(path, cls, "benchmark file")


def _mean(ratios: list[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return geometric_mean(known) if known else None


# Markdown tables, padded so that they read as well in a terminal.


_NO_TIME = "no time"


def summary(benchmark: Benchmark) -> str:
    """labkit's µs at every point, with its speed-up over the best peer. Losses are in bold."""
    columns = [benchmark.points_in(format) for format in benchmark.formats]
    rows = [
        [*label, *(_ours(points[shape]) if shape in points else "" for points in columns)]
        for shape, label in zip(benchmark.shapes, _labels(benchmark.shapes), strict=True)
    ]
    for name, mean in {"Speed-up": benchmark.mean_speedup, "Time over the bound": benchmark.mean_over_bound}.items():
        ratios = [mean(format) for format in benchmark.formats]
        if any(ratios):
            rows.append([f"{name}, geometric mean", "", *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)])
    return _markdown(["Layer", "Tokens", *benchmark.formats], rows)


def report(benchmark: Benchmark) -> str:
    """Every implementation's time in each format, the summary, and why any time is missing."""
    parts = [f"{benchmark.card}, {benchmark.routing}. GPU time in µs, {benchmark.job}, with a cold L2."]
    parts += [f"{format}\n\n{_details(benchmark.points_in(format))}" for format in benchmark.formats]
    if any(OURS in point.results for point in benchmark.points):
        parts.append(f"labkit, with its speed-up over the best peer\n\n{summary(benchmark)}")
    return "\n\n".join([*parts, "\n".join(_notes(benchmark))]).strip()


def progress(point: Point) -> str:
    times = ", ".join(f"{name} {_cell(point, name)}" for name in [*point.results, *point.failures])
    return f"{point.model}, {point.format}, T = {point.tokens}: roofline bound {point.floor_us:,.1f}, {times}"


def _details(points: dict[tuple[str, int], Point]) -> str:
    names = list(dict.fromkeys(name for point in points.values() for name in [*point.results, *point.failures]))
    rows = [
        [*label, f"{point.floor_us:,.1f}", *(_cell(point, name) for name in names)]
        for point, label in zip(points.values(), _labels(list(points)), strict=True)
    ]
    return _markdown(["Layer", "Tokens", "roofline bound", *names], rows)


def _notes(benchmark: Benchmark) -> list[str]:
    notes = []
    if not all(result.captured for point in benchmark.points for result in point.results.values()):
        notes.append("† It cannot be captured in a CUDA graph, so the host's time is included.")
    if not benchmark.whole_layer:
        for model, sizes in benchmark.sizes.items():
            if model.startswith(f"{sizes},"):
                notes.append(f"{model} was timed without its shared expert: --whole-layer includes it.")
            elif model not in MODELS and model != sizes:
                notes.append(f"{model} gave only its sizes, E,k,H,I = {sizes}: --whole-layer times its own arithmetic.")
    places = defaultdict(list)
    for point in benchmark.points:
        for name, reason in point.failures.items():
            places[name, point.model, point.format, reason].append(str(point.tokens))
    for (name, model, format, reason), counts in places.items():
        notes.append(f"No time for {name} on {model}, {format}, T = {', '.join(counts)}: {reason}")
    if any(name in benchmark.kernels and reason.startswith("wrong output") for name, _, _, reason in places):
        notes.append(
            "labkit.check_kernel(function, layer) says why an output is wrong. A kernel must round its activations "
            "as the format does, and a format such as fp8-block+none rounds none."
        )
    for reason in dict.fromkeys(benchmark.absent.values()):
        names = ", ".join(name for name, each in benchmark.absent.items() if each == reason)
        notes.append(f"Not installed: {names} ({reason})")
    return [*notes, benchmark.stopped]


def _labels(shapes: list[tuple[str, int]]) -> list[list[str]]:
    """A model is named on its first row only."""
    above = ["", *(model for model, _ in shapes)]
    return [
        ["" if model == above[row] else title_of(model), f"{tokens:,}"] for row, (model, tokens) in enumerate(shapes)
    ]


def _cell(point: Point, name: str, decimals: int = 1) -> str:
    result = point.results.get(name)
    return f"{result.us:,.{decimals}f}{'' if result.captured else '†'}" if result else _NO_TIME


def _ours(point: Point) -> str:
    time = _cell(point, OURS, decimals=0)
    if point.speedup is None:
        return time
    return f"{time} ({point.speedup:.2f})" if point.speedup >= 1 else f"{time} (**{point.speedup:.2f}**)"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *(":".rjust(width, "-") for width in rest)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@contextmanager
def claim_file(path: Path) -> Iterator[None]:
    """Whatever stands against the file is found out before the measuring. An earlier failure is kept beside it."""
    if path.is_dir():
        raise LabkitError(f"cannot write {path}: it is a folder")
    make_folder(path.parent)
    with writing_alone(path, path.with_name(f".{path.name}.lock")):
        try:
            earlier = Benchmark.read(path) if path.exists() and path.stat().st_size else None
        except LabkitError:
            raise LabkitError(f"{path} was not written by labkit bench: move it, or choose another --out") from None
        if earlier and earlier.failed:
            names = (path.with_stem(f"{path.stem}-failed-{number}") for number in count(1))
            kept = shutil.copy2(path, next(name for name in names if not lexists(name)))
            print(f"The earlier results have a failure, so they are kept in {kept}", file=sys.stderr)
        with os_errors(f"cannot write {path}"):
            path.open("a").close()
        yield
