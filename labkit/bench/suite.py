"""`labkit bench`: check, then time, every implementation at every point. One that fails loses only its own time."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..analysis.comparison import compare
from ..errors import LabkitError
from ..formats.checks import choose
from ..kernels import why_not_triton
from .archive import installed_versions
from .implementations import IMPLEMENTATIONS, PACKAGES, Implementation, Run, Weights
from .results import FORMATS, MODELS, Benchmark, Model, Point, Result
from .roofline import Ceilings, Work, ceilings
from .timing import Clock, CudaClock

_ROUNDS = 7
_COLD_BYTES = 120e6  # over twice Hopper's L2: this much is read before a weight comes round again
_MOST_COPIES = 4
_NEAR_TIE = 1e-4  # between two logits
_LONGEST_REASON = 200


@dataclass(frozen=True)
class Suite:
    models: list[str]
    formats: list[str]
    tokens: list[int]  # empty for each model's own
    skew: float
    implementations: list[str]  # those that are installed
    absent: dict[str, str]


def read_suite(
    models: Sequence[str], formats: Sequence[str], tokens: Sequence[int], skew: float, implementations: Sequence[str]
) -> Suite:
    """An empty list of names chooses all."""
    if any(count < 1 for count in tokens):
        raise LabkitError(f"--tokens has {min(tokens)}: expected positive counts")
    if not 0 <= skew < math.inf:
        raise LabkitError(f"--skew is {skew:g}: expected 0 for even routing, or a positive number")
    missing = {
        name: IMPLEMENTATIONS[name].missing() for name in _chosen("implementation", implementations, IMPLEMENTATIONS)
    }
    suite = Suite(
        models=_chosen("model", models, MODELS),
        formats=_chosen("format", formats, FORMATS),
        tokens=sorted(set(tokens)),
        skew=skew,
        implementations=[name for name, packages in missing.items() if not packages],
        absent={name: "needs " + " and ".join(packages) for name, packages in missing.items() if packages},
    )
    if not any(format in IMPLEMENTATIONS[name].formats for name in suite.implementations for format in suite.formats):
        lacks = "".join(f"; {name} {reason}" for name, reason in suite.absent.items())
        raise LabkitError(f"no chosen implementation that is installed takes {' or '.join(suite.formats)}{lacks}")
    return suite


def _chosen(kind: str, names: Sequence[str], choices: Collection[str]) -> list[str]:
    return list(dict.fromkeys(choose(kind, name, choices) for name in names or choices))


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise LabkitError(
            f"bench needs an NVIDIA GPU, and torch {torch.__version__} finds none. "
            "`labkit run 04` times the layer on any device, and draws recorded GPU curves"
        )
    device = torch.device("cuda", torch.cuda.current_device())
    if obstacle := why_not_triton(device):
        raise LabkitError(f"bench cannot run here: {obstacle}")
    return device


def run(suite: Suite, device: torch.device) -> Iterator[Benchmark]:
    """The benchmark so far, after each point."""
    runner = Runner(
        {name: IMPLEMENTATIONS[name] for name in suite.implementations}, device, ceilings(device), suite.skew
    )
    benchmark = Benchmark(
        card=torch.cuda.get_device_name(device),
        date=date.today().isoformat(),
        versions=installed_versions(*PACKAGES),
        skew=suite.skew,
        ceilings=asdict(runner.ceilings),
        points=[],
        absent=suite.absent,
    )
    for model in suite.models:
        try:
            for point in runner.points(model, suite.formats, suite.tokens or MODELS[model].tokens):
                benchmark.points.append(point)
                yield benchmark
        except torch.OutOfMemoryError:
            raise LabkitError(f"{model} does not fit on this card: choose other --models or fewer --tokens") from None


class Batch(NamedTuple):
    x: Tensor  # [T, H]
    logits: Tensor  # [T, E]


@dataclass(frozen=True)
class Runner:
    implementations: Mapping[str, Implementation]
    device: torch.device
    ceilings: Ceilings
    skew: float = 0.0
    clock: Callable[[Callable[[], Tensor]], Clock] = CudaClock

    @torch.inference_mode()
    def points(self, model: str, formats: Sequence[str], tokens: Sequence[int]) -> Iterator[Point]:
        weights = _draw_weights(MODELS[model], self.device)
        for format in formats:
            yield from self._points_in(format, model, weights, tokens)
            torch.cuda.empty_cache()

    def _points_in(self, format: str, name: str, weights: Weights, tokens: Sequence[int]) -> Iterator[Point]:
        model = MODELS[name]
        copies = min(_MOST_COPIES, math.ceil(_COLD_BYTES / (model.top_k * _expert_bytes(model, format))))
        runs: dict[str, list[Run]] = {}
        unbuilt: dict[str, str] = {}
        for who, implementation in self.implementations.items():
            if format in implementation.formats:
                with _noting_failure(who, unbuilt):
                    runs[who] = [implementation.build(weights, format) for _ in range(copies)]
        for count in tokens if runs or unbuilt else []:
            batches = _draw_batches(model, count, self.skew, self.device)
            failures = dict(unbuilt)
            clocks, errors = self._check(runs, weights, batches, format, failures)
            results = _time(clocks, errors, len(batches), failures)
            del clocks  # their graphs hold memory
            bound_us = self.ceilings.bound_us(_work(model, format, batches))
            yield Point(name, format, count, bound_us, results, failures)

    def _check(
        self, runs: dict[str, list[Run]], weights: Weights, batches: list[Batch], format: str, failures: dict[str, str]
    ) -> tuple[dict[str, Clock], dict[str, float]]:
        """A clock for each implementation whose output is right, and that output's error."""
        x, logits = batches[0]
        want = reference.fused_moe(x, weights.w1, weights.w2, logits, weights.top_k, renormalize=True)
        best = logits.topk(weights.top_k + 1).values
        clear_cut = best[:, -2] - best[:, -1] > _NEAR_TIE
        clocks, errors = {}, {}
        for who, copies in runs.items():
            with _noting_failure(who, failures):
                clock = self.clock(partial(_rotate, copies, batches))
                errors[who] = _checked_error(clock.output, want, clear_cut, FORMATS[format].worst_error)
                clocks[who] = clock
        return clocks, errors


def _draw_weights(model: Model, device: torch.device) -> Weights:
    seeded = torch.Generator(device).manual_seed(0)

    def draw(rows: int, columns: int) -> Tensor:
        values = torch.randn(model.experts, rows, columns, generator=seeded, device=device, dtype=torch.bfloat16)
        return values.mul_(columns**-0.5)

    return Weights(draw(2 * model.inner, model.hidden), draw(model.hidden, model.inner), model.top_k)


def _draw_batches(model: Model, tokens: int, skew: float, device: torch.device) -> list[Batch]:
    """Small batches are many, so that they use different experts and a replay outlasts the events' jitter."""
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(tokens), device=device)
    popularity = skew * normal(model.experts)
    count = 16 if tokens <= 16 else 4 if tokens <= 1024 else 2
    return [
        Batch(normal(tokens, model.hidden, dtype=torch.bfloat16), normal(tokens, model.experts) + popularity)
        for _ in range(count)
    ]


def _rotate(copies: list[Run], batches: list[Batch]) -> Tensor:
    """Every batch, each on the next copy of the weights, which keeps L2 cold. Gives the first batch's output."""
    outputs = [copies[index % len(copies)](*batch) for index, batch in enumerate(batches)]
    return outputs[0]


def _checked_error(got: Tensor, want: Tensor, clear_cut: Tensor, limit: float) -> float:
    """Each row is held too, except where the routing is all but tied: there a peer may choose otherwise."""
    found = compare(got, want)
    worst_row = found.row_errors.where(clear_cut.cpu(), 0).max().item()
    if found.nonfinite or not (found.rel_l2 < limit and worst_row < 2 * limit):
        raise ArithmeticError(f"wrong output: relative error {found.rel_l2:.3g}, worst row {worst_row:.3g}")
    return found.rel_l2


def _time(
    clocks: dict[str, Clock], errors: dict[str, float], calls: int, failures: dict[str, str]
) -> dict[str, Result]:
    """The implementations take turns in each round, so that a card that drifts treats them alike."""
    samples: dict[str, list[tuple[float, float]]] = {who: [] for who in clocks}
    for _ in range(_ROUNDS):
        for who in [who for who in clocks if who not in failures]:
            with _noting_failure(who, failures):
                samples[who].append((clocks[who].eager_us(), clocks[who].gpu_us()))
    results = {}
    for who in [who for who in clocks if who not in failures]:
        eager_us, us = (round(median(times) / calls, 2) for times in zip(*samples[who], strict=True))
        results[who] = Result(us, eager_us, round(errors[who], 4), clocks[who].captured)
    return results


@contextmanager
def _noting_failure(who: str, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # other people's kernels fail in every way there is
        failures[who] = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_REASON]


def _expert_bytes(model: Model, format: str) -> float:
    return 3 * model.hidden * model.inner * FORMATS[format].bits / 8


def _work(model: Model, format: str, batches: list[Batch]) -> Work:
    x = batches[0].x
    experts_in_use = mean(len(logits.topk(model.top_k).indices.unique()) for _, logits in batches)
    moved = experts_in_use * _expert_bytes(model, format) + 2 * x.nbytes
    flops = 6 * x.numel() * model.top_k * model.inner
    return Work(moved, fp8_flops=flops) if FORMATS[format].fp8_arithmetic else Work(moved, flops)
