"""`labkit bench`: check, then time, every implementation at every point. One that fails loses only its own time."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass
from datetime import date
from functools import partial
from pathlib import Path
from statistics import mean, median
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops, reference
from ..analysis import Limits, compare, whole_layer_limits
from ..arguments import read_output
from ..checkpoints import random_layer
from ..errors import LabkitError
from ..formats import quantize
from ..formats.checks import choose
from ..kernels import why_not_triton
from ..layer import MoELayer
from .implementations import IMPLEMENTATIONS, PACKAGES, Implementation, Kernel, Run, Weights, load_kernel, on_weights_of
from .models import Format, default_formats, find_model
from .recording import installed_versions
from .results import OURS, SUITES, Benchmark, Model, Point, Result
from .roofline import Ceilings, Work, ceilings, layer_work
from .timing import CudaClock

_ROUNDS = 7
_COLD_BYTES = 120e6  # over twice Hopper's L2: this much is read before a weight comes round again
_MOST_COPIES = 4
_NEAR_TIE = 1e-4  # between two logits
_MOST_REROUTED = 0.01  # of the tokens, where the logits are computed too and so may differ in their last bits
_LONGEST_REASON = 200
_LIBRARIES = ("labkit", "torch", "triton", "contextlib")  # a line of theirs says little about whose fault it is


@dataclass(frozen=True)
class Suite:
    models: dict[str, Model]  # with the token counts to time
    formats: dict[str, list[Format]]  # by model
    implementations: dict[str, Implementation]  # those that are installed
    kernels: dict[str, Kernel]  # the user's own
    absent: dict[str, str]
    skew: float
    whole_layer: bool


def read_suite(
    models: Sequence[str],
    formats: Sequence[str],
    tokens: Sequence[int],
    implementations: Sequence[str],
    kernels: Sequence[str],
    skew: float,
    whole_layer: bool,
) -> Suite:
    """From the command's options. An empty list chooses the default."""
    if any(count < 1 for count in tokens):
        raise LabkitError(f"--tokens has {min(tokens)}: expected positive counts")
    if not 0 <= skew < math.inf:
        raise LabkitError(f"--skew is {skew:g}: expected 0 for even routing, or a positive number")
    if skew and whole_layer:
        raise LabkitError("--skew sets the logits, and with --whole-layer the router does: leave one out")
    names = [choose("implementation", name, IMPLEMENTATIONS) for name in _without_commas(implementations)]
    if whole_layer and (peers := [name for name in names if name != OURS]):
        raise LabkitError(f"--whole-layer times labkit and --kernel: {peers[0]} has only the routed experts")
    names = names or ([OURS] if whole_layer else list(IMPLEMENTATIONS))
    absent = {name: "needs " + " and ".join(lacks) for name in names if (lacks := IMPLEMENTATIONS[name].missing())}
    present = {name: IMPLEMENTATIONS[name] for name in names if name not in absent}

    asked = list(dict.fromkeys(map(Format.read, _without_commas(formats))))
    words = [
        each for word in _with_sizes_whole(models) or ["standard"] for each in SUITES.get(word.strip().lower(), [word])
    ]
    found = _by_name("--models", map(find_model, dict.fromkeys(words)))
    chosen = {name: _formats_for(model, asked, bool(kernels)) for name, model in found.items()}
    wanted = list(dict.fromkeys(str(format) for each in chosen.values() for format in each))
    if not kernels and not any(each.takes(format) for each in present.values() for format in wanted):
        reasons = "".join(f"; {name} {reason}" for name, reason in absent.items())
        raise LabkitError(f"no chosen implementation that is installed takes {' or '.join(wanted)}{reasons}")
    if tokens:
        found = {name: model._replace(tokens=tuple(sorted(set(tokens)))) for name, model in found.items()}
    own = _by_name("--kernel", map(load_kernel, dict.fromkeys(kernels)))
    return Suite(found, chosen, present, own, absent, skew, whole_layer)


def _without_commas(words: Sequence[str]) -> list[str]:
    return [name for word in words for name in word.split(",") if name or not word]


def _with_sizes_whole(words: Sequence[str]) -> list[str]:
    """The shell makes four words of `8, 2, 128, 64`."""
    whole: list[str] = []
    for word in words:
        if whole and re.fullmatch(r"(\d+,)+", whole[-1]):
            word = whole.pop() + word
        whole.append(word)
    return whole


def _by_name(option: str, pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, each in pairs:
        if named.setdefault(name, each) != each:
            raise LabkitError(f"{option} has two that are both called {name}, so their times could not be told apart")
    return named


def _formats_for(model: Model, asked: list[Format], has_kernel: bool) -> list[Format]:
    for format in asked:
        if reason := format.why_not_for(model):
            raise LabkitError(f"{model.title} cannot be put in {format}: {reason}")
    # A user's kernel seldom takes several formats.
    return asked or ([Format.read(model.declared or "bf16")] if has_kernel else default_formats(model))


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
    """The benchmark so far, after each point, and once more if it has to stop."""
    rates = ceilings(device)
    benchmark = Benchmark(
        card=torch.cuda.get_device_name(device),
        date=date.today().isoformat(),
        versions=installed_versions(*PACKAGES),
        skew=suite.skew,
        ceilings=asdict(rates),
        points=[],
        absent=suite.absent,
        sizes={name: f"{each.experts},{each.top_k},{each.hidden},{each.inner}" for name, each in suite.models.items()},
        whole_layer=suite.whole_layer,
        kernels=list(suite.kernels),
    )
    for name in suite.models:
        try:
            for point in _points(suite, name, device, rates):
                benchmark.points.append(point)
                yield benchmark
        except torch.OutOfMemoryError:
            raise LabkitError(f"{name} does not fit on this card: choose other --models or fewer --tokens") from None
        except _ContextLost as lost:
            benchmark.stopped = f"Stopped on {name}: {lost}"
            yield benchmark
            return


@torch.inference_mode()
def _points(suite: Suite, name: str, device: torch.device, rates: Ceilings) -> Iterator[Point]:
    job = (_WholeLayer if suite.whole_layer else _RoutedExperts)(suite, suite.models[name], device)
    for format in suite.formats[name]:
        yield from _points_in(format, name, job, rates)
        torch.cuda.empty_cache()


def _points_in(format: Format, name: str, job: "_RoutedExperts | _WholeLayer", rates: Ceilings) -> Iterator[Point]:
    copies = min(_MOST_COPIES, math.ceil(_COLD_BYTES / (job.model.top_k * _expert_bytes(job.model, format))))
    runs: dict[str, list[Run]] = {}
    unbuilt: dict[str, str] = {}
    for who, build in job.builders(format).items():
        with _noting_failure(who, unbuilt):
            runs[who] = [build() for _ in range(copies)]
    for count in job.model.tokens if runs or unbuilt else []:
        batches = job.draw_batches(count)
        bound_us, check = rates.bound_us(job.work(format, batches)), job.checker(format, batches[-1])
        failures = dict(unbuilt)
        clocks: dict[str, CudaClock] = {}
        errors = {}
        for who in runs:
            # A user's kernel may write to x, which must not make another look wrong.
            own = [each._replace(x=each.x.clone()) for each in batches] if who in job.suite.kernels else batches
            with _noting_failure(who, failures):
                clocks[who] = CudaClock(partial(_rotate, runs[who], own))
                if not torch.equal(own[-1].x, batches[-1].x):
                    raise LabkitError("it writes to x, so its calls cannot be repeated")
                errors[who] = check(who, read_output(clocks[who].output, own[-1].x))
        results = _time(clocks, errors, len(batches), failures)
        del clocks, check  # their graphs and outputs hold memory
        yield Point(name, str(format), count, bound_us, results, failures)


def _rotate(copies: list[Run], batches: "list[_Batch]") -> Tensor:
    """Every batch, each on the next copy of the weights, which keeps L2 cold."""
    outputs = [copies[index % len(copies)](*batch) for index, batch in enumerate(batches)]
    return outputs[-1]  # a kernel that keeps its own buffer has overwritten the others


def _time(
    clocks: dict[str, CudaClock], errors: dict[str, float], calls: int, failures: dict[str, str]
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


class _ContextLost(Exception):
    """After an illegal access or a failed assertion on the GPU, every CUDA call of the process fails."""


@contextmanager
def _noting_failure(who: str, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # other people's kernels fail in every way there is
        failures[who] = _reason(error)
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or the next implementation would get the blame
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise _ContextLost(f"after {who}, this process cannot use the GPU ({cause}). Run again without it") from None


def _reason(error: BaseException) -> str:
    """With the innermost line of the kernel's own code, since a bare `assert` says nothing."""
    text = " ".join(str(error).split())[:_LONGEST_REASON]
    if not isinstance(error, LabkitError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return text + "".join(places[-1:])


# The two jobs. Each has builders, draws batches, checks an output, and knows the least work that a call needs.


Check = Callable[[str, Tensor], float]  # of an implementation's name and output: the error, or it raises


class _Batch(NamedTuple):
    x: Tensor  # [T, H]
    routing: Any  # the router's logits [T, E]; for the whole layer, a hash router's token ids or None


class _RoutedExperts:
    """From router logits: softmax, top-k, renormalise, SwiGLU experts and their weighted sum. Every peer can do it."""

    def __init__(self, suite: Suite, model: Model, device: torch.device) -> None:
        self.suite, self.model, self._device = suite, model, device
        self._weights = _draw_weights(model, device)

    def builders(self, format: Format) -> dict[str, Callable[[], Run]]:
        able = {who: each for who, each in self.suite.implementations.items() if each.takes(str(format))}
        theirs = {who: partial(each.build, self._weights, str(format)) for who, each in able.items()}
        return {**theirs, **{who: partial(self._around, each, format) for who, each in self.suite.kernels.items()}}

    def _around(self, kernel: Kernel, format: Format) -> Run:
        experts = on_weights_of(_layer_of(self._weights, format), kernel)
        return lambda x, logits: experts(x, *ops.route(logits, self.model.top_k, renormalize=True))

    def draw_batches(self, tokens: int) -> list[_Batch]:
        normal = partial(torch.randn, generator=torch.Generator(self._device).manual_seed(tokens), device=self._device)
        experts, hidden = self.model.experts, self.model.hidden
        popularity = self.suite.skew * normal(experts)
        return [
            _Batch(normal(tokens, hidden, dtype=torch.bfloat16), normal(tokens, experts) + popularity)
            for _ in range(_count_of_batches(tokens))
        ]

    def checker(self, format: Format, batch: _Batch) -> Check:
        """Each row is held too, except where the routing is all but tied: there a peer may choose otherwise."""
        (x, logits), (w1, w2, top_k) = batch, self._weights
        want = reference.fused_moe(x, w1, w2, logits, top_k, renormalize=True)
        best = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).topk(top_k + 1).values  # k may be E
        clear_cut = best[:, -2] - best[:, -1] > _NEAR_TIE

        def check(who: str, got: Tensor) -> float:
            found, limit = compare(got, want), format.worst_error
            worst_row = found.row_errors.where(clear_cut.cpu(), 0).max().item()
            if found.nonfinite or not (found.rel_l2 < limit and worst_row < 2 * limit):
                raise LabkitError(f"wrong output: relative error {found.rel_l2:.3g}, worst row {worst_row:.3g}")
            if who in self.suite.kernels:  # unlike a peer's, its quantized weights are known
                layer = _layer_of(self._weights, format)
                exact = layer.reference.routed(x, *ops.route(logits, top_k, renormalize=True))
                _hold_to(whole_layer_limits(layer, x.dtype), got, exact)
            return found.rel_l2

        return check

    def work(self, format: Format, batches: list[_Batch]) -> Work:
        x, model = batches[0].x, self.model
        experts_in_use = mean(len(logits.topk(model.top_k).indices.unique()) for _, logits in batches)
        moved = experts_in_use * _expert_bytes(model, format) + 2 * x.nbytes
        flops = 6 * x.numel() * model.top_k * model.inner
        return Work(moved, fp8_flops=flops) if format.eight_bit_arithmetic else Work(moved, flops)


class _WholeLayer:
    """`layer(x)`: the router's GEMM, the routed experts and the shared expert. A config gives its own arithmetic."""

    _layer: MoELayer  # in the format that was last built. Its copies have the same values

    def __init__(self, suite: Suite, model: Model, device: torch.device) -> None:
        self.suite, self.model, self._device = suite, model, device

    def builders(self, format: Format) -> dict[str, Callable[[], Run]]:
        self._layer = self._build(format)
        ours = {who: partial(self._build, format) for who in self.suite.implementations}
        return {**ours, **{who: partial(self._around, each, format) for who, each in self.suite.kernels.items()}}

    def _build(self, format: Format) -> MoELayer:
        model = self.model
        if model.source and str(format) == model.declared:
            return random_layer(model.source, device=self._device)  # with the config's own groups and scales
        if model.source:
            layer = random_layer(model.source, format=format.weights, device=self._device)
            return layer.replace(activations=format.activations)
        seeded = torch.Generator(self._device).manual_seed(2)
        router = _draw(seeded, model.experts, model.hidden)
        shared = None
        if model.shared:
            alone = model._replace(experts=1, top_k=1, inner=model.shared)
            shared = _layer_of(_draw_weights(alone, self._device, seed=1), format)
        return _layer_of(_draw_weights(model, self._device), format).replace(router=router, shared_expert=shared)

    def _around(self, kernel: Kernel, format: Format) -> Run:
        layer = self._build(format)
        if layer._wraps_experts or "final_norm" in layer.extras:
            raise LabkitError("this layer has norms or projections around its experts: time it without --whole-layer")
        experts = on_weights_of(layer, kernel)

        def run(x: Tensor, input_ids: Tensor) -> Tensor:
            routed = experts(x, *layer.route(x, input_ids))
            return routed if layer.shared_expert is None else routed + layer.shared_expert(x)

        return run

    def draw_batches(self, tokens: int) -> list[_Batch]:
        seeded: Any = {"generator": torch.Generator(self._device).manual_seed(tokens), "device": self._device}
        table = self._layer.extras.get("hash_table")
        return [
            _Batch(
                torch.randn(tokens, self._layer.hidden_size, dtype=torch.bfloat16, **seeded),
                None if table is None else torch.randint(len(table), (tokens,), **seeded),
            )
            for _ in range(_count_of_batches(tokens))
        ]

    def checker(self, _format: Format, batch: _Batch) -> Check:
        """Against the reference on the same quantized weights, for the tokens that both route alike."""
        layer = self._layer
        want = layer.reference(*batch)

        def check(_who: str, got: Tensor) -> float:
            ids, right_ids = (each.route(*batch)[1].sort().values for each in (layer, layer.reference))
            alike = (ids == right_ids).all(1)
            if (rerouted := int((~alike).sum())) > _MOST_REROUTED * len(alike):
                raise LabkitError(f"wrong output: {rerouted} of {len(alike)} tokens go to other experts")
            return _hold_to(whole_layer_limits(layer, batch.x.dtype), got[alike], want[alike])

        return check

    def work(self, _format: Format, batches: list[_Batch]) -> Work:
        each = [layer_work(self._layer, batch.x, self._layer.reference.route(*batch)[1]) for batch in batches]
        return Work(*map(mean, zip(*map(astuple, each), strict=True)))


def _hold_to(limits: Limits, got: Tensor, want: Tensor) -> float:
    found = compare(got, want)
    for each in found.criteria(limits):
        if not each.used <= 1:
            raise LabkitError(f"wrong output: {each.name} {each.value:.3g}, limit {each.limit:.3g}")
    return found.rel_l2


def _count_of_batches(tokens: int) -> int:
    """Small batches are many, so that they use different experts and a replay outlasts the events' jitter."""
    return 16 if tokens <= 16 else 4 if tokens <= 1024 else 2


def _draw_weights(model: Model, device: torch.device, seed: int = 0) -> Weights:
    draw = partial(_draw, torch.Generator(device).manual_seed(seed), model.experts)
    return Weights(draw(2 * model.inner, model.hidden), draw(model.hidden, model.inner), model.top_k)


def _draw(seeded: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=seeded, device=seeded.device, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def _layer_of(weights: Weights, format: Format) -> MoELayer:
    """With a copy of the weights, and a router of zeros."""
    gate, up, down = (quantize(each.clone(), format.weights) for each in (*weights.w1.chunk(2, 1), weights.w2))
    router = weights.w2.new_zeros(weights.w2.shape[:2])
    return MoELayer(gate, up, down, router, weights.top_k, renormalize=True, activations=format.activations)


def _expert_bytes(model: Model, format: Format) -> float:
    return 3 * model.hidden * model.inner * format.bits / 8
