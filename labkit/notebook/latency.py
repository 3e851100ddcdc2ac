"""The latency experiments, live and recorded. Each checks every output against the reference before it is timed."""

import math
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Annotated, NamedTuple, TypeVar

import torch
import typer

from .. import ops, reference
from ..analysis import (
    Comparison,
    bits_per_weight,
    compare,
    expert_size,
    format_of,
    limits_of,
    limits_of_gemm,
    share_used,
    whole_layer_limits,
    whole_layer_reference,
)
from ..arguments import Weight, describe_projection
from ..bench.recording import Recording, bundled_recordings, installed_versions
from ..bench.roofline import Case, Work, ceilings, experts_work, gemm_work, layer_work, run_sweep
from ..bench.timing import PROFILE_METHOD, profile_calls
from ..checkpoints import load_moe
from ..errors import LabkitError
from ..formats import quantize
from ..formats.checks import choose
from ..formats.tensor import read_device, view_parts
from ..layer import MoELayer, Routing
from ..records import METHODS, Breakdown, Profile, Rates, Roofline, Sweep, Timeline
from ..runs.metrics import skip
from .checks import IMPLEMENTATIONS, require_room, transformers_block
from .examples import first_experts, in_formats, values, with_act_order
from .lab import Lab, describe_path, name_of_device, setup

Counts = Sequence[int] | None
Figure = TypeVar("Figure", Profile, Roofline, Sweep)

_COUNTS_ON_A_CPU = (1, 16, 256)
_COUNTS_ELSEWHERE = (1, 16, 128, 704, 8192)
_WEIGHTS_WITHOUT_KERNELS = 8_000_000  # about a second for each format on a CPU

# The block routes on 16-bit logits, which sends a few tokens elsewhere and blurs every routing weight. So it cannot
# be held to a kernel's limits: this bound on the median row only shows that it computes the same layer.
_MEDIAN_ROW_OF_A_PEER = 5e-2


def time_layers(
    lab: Lab, layers: Mapping[str, MoELayer], tokens: Counts = None, *, title: str = "Latency of the whole layer"
) -> Sweep:
    """Router, experts and shared expert, for each named layer at each count of tokens."""
    counts = _counts_to_time(lab, tokens)
    cases = [case for name, layer in layers.items() for case in _layer_cases(lab, name, layer, counts)]
    basis = lab.basis_with(describe_path(layers, [lab.batch(count)[0] for count in counts]))
    if any(layer.activations == "nvfp4" for layer in layers.values()):
        basis += f" {lab.w4a4}"
    if lab.backend == "torch":
        basis += " This back end dequantizes the weights at every call."
    return run_sweep(title, basis, cases, lab.device)


def _layer_cases(lab: Lab, name: str, layer: MoELayer, counts: Sequence[int]) -> Iterator[Case]:
    batches = [lab.batch(count) for count in counts]
    routings = [layer.route(*batch) for batch in batches]
    # Tokens are independent, so one pass of the reference, which decodes every expert, serves all the batches.
    weights, ids = (torch.cat(parts) for parts in zip(*routings, strict=True))
    wants = whole_layer_reference(layer, torch.cat([x for x, _ in batches]), (weights, ids)).split(list(counts))
    limits = whole_layer_limits(layer, lab.x.dtype)
    for (x, input_ids), (_, ids), want in zip(batches, routings, wants, strict=True):
        call = partial(layer, x, input_ids)
        yield Case(name, len(x), call, share_used(compare(call(), want), limits), layer_work(layer, x, ids))


def time_fp8_quantizer(lab: Lab, group_sizes: Mapping[str, int], tokens: Counts = None) -> Sweep:
    """`quantize_activations` with each named group size. Its codes and scales must be the reference's."""
    cases = []
    for name, group_size in group_sizes.items():
        for count in _counts_to_time(lab, tokens):
            x = lab.expert_x[lab.rows(count)]
            call = partial(ops.quantize_activations, x, "fp8", group_size=group_size)
            got, want = call(), reference.quantize_activations(x, "fp8", group_size=group_size)
            same = torch.equal(got.dequantize(), want.dequantize())
            same &= torch.equal(view_parts(got)["scales"], view_parts(want)["scales"])
            cases.append(Case(name, count, call, 0.0 if same else math.inf, Work(x.nbytes + want.nbytes)))
    basis = f"Inputs: {lab.inputs} (H {lab.expert_x.shape[1]}). Execution: {lab.execution}."
    return run_sweep("Latency of the FP8 quantizer", basis, cases, lab.device)


def time_matmul(lab: Lab, matrices: Mapping[str, Weight], tokens: Counts = None) -> Sweep:
    """`matmul` of `lab.expert_x` with each named matrix. With FP8 weights that includes quantizing the tokens."""
    counts = _counts_to_time(lab, tokens)
    cases = [_gemm_case(lab, name, matrices[name], count) for name in matrices for count in counts]
    shapes = " and ".join({" by ".join(map(str, matrix.shape)): None for matrix in matrices.values()})
    return run_sweep(f"Latency of a dense matmul, {shapes}", lab.basis_with(), cases, lab.device)


def time_routed_matmul(lab: Lab, stacks: Mapping[str, Weight], tokens: Counts = None) -> Sweep:
    """`routed_matmul` of `lab.expert_x` with each named stack, on the lab's routing."""
    counts = _counts_to_time(lab, tokens)
    cases = [_gemm_case(lab, name, stacks[name], count, routed=True) for name in stacks for count in counts]
    return run_sweep("Latency of one routed GEMM", lab.basis_with(), cases, lab.device)


def _gemm_case(lab: Lab, name: str, weight: Weight, count: int, routed: bool = False) -> Case:
    x, ids = lab.expert_x[lab.rows(count)], lab.expert_ids[lab.rows(count)]
    projection = describe_projection(name, weight, "auto")
    if routed:
        call, want = partial(ops.routed_matmul, x, weight, ids), reference.routed_matmul(x, weight, ids)
        work = gemm_work(projection, len(ids[ids >= 0].unique()), int((ids >= 0).sum()))
    else:
        call, want = partial(ops.matmul, x, weight), reference.matmul(x, weight)
        work = gemm_work(projection, 1, count)
    got = call()
    used = share_used(compare(got, want), limits_of_gemm(projection, x.dtype, lab.backend))
    return Case(name, count, call, used, Work(x.nbytes + got.nbytes) + work)


def _counts_to_time(lab: Lab, tokens: Counts) -> list[int]:
    return sorted(set(tokens or (_COUNTS_ON_A_CPU if lab.device.type == "cpu" else _COUNTS_ELSEWHERE)))


# Where a layer's time goes: by kernel, against the roofline, and by routing.


def time_by_kernel(lab: Lab, layers: Mapping[str, MoELayer], sweep: Sweep) -> list[Profile]:
    """One profile of the calls in a sweep of `time_layers`. Without the Triton kernels on a GPU, none."""
    if lab.backend != "triton":
        return []
    points = [point for point in sweep.points if point.timing]
    calls = [partial(layers[point.series], *lab.batch(point.tokens)) for point in points]
    try:
        found = zip(points, profile_calls(calls, lab.device), strict=True)
    except LabkitError as reason:
        skip(f"No time by kernel: {reason}")
        return []
    timelines = tuple(Timeline(point.series, point.tokens, launches) for point, launches in found)
    return [Profile("Where the time goes, by kernel", f"{lab.basis} Timing: {PROFILE_METHOD}; medians.", timelines)]


def roofline(lab: Lab, layers: Mapping[str, MoELayer], sweep: Sweep) -> Roofline:
    """The rates that a sweep of `time_layers` achieved. Only the bytes and FLOPs that the bound counts are counted."""
    peaks = ceilings(lab.device)
    points = []
    for point in sweep.points:
        if point.timing:
            layer = layers[point.series]
            x, input_ids = lab.batch(point.tokens)
            work = layer_work(layer, x, layer.route(x, input_ids)[1])
            flops, us = work.flops + work.fp8_flops, point.timing.median_us
            most = peaks.bytes_per_us, flops / peaks.arithmetic_us(work)
            points.append(Rates(point.series, point.tokens, work.bytes / us, flops / us, *most))
    basis = f"{sweep.basis} Timing: {sweep.method}. The ceilings are measured, with a large read and a large matmul."
    return Roofline("Bandwidth and FLOPs against the roofline", basis, tuple(points))


def routings(lab: Lab, layer: MoELayer, skew: float = 1.0) -> dict[str, Routing]:
    """Three routings of the lab's tokens: even, skewed, and a replay of what the layer's own router chose.

    The first two come from standard normal logits. `skew` is the spread of a popularity that each expert adds to its.
    """
    if not 0 <= skew < torch.inf:
        raise LabkitError(f"skew is {skew!r}: expected 0 for even routing, or a positive number")
    seeded = torch.Generator().manual_seed(0)
    logits = torch.randn(len(lab.x), layer.num_experts, generator=seeded)
    popularity = skew * torch.randn(layer.num_experts, generator=seeded)
    route = partial(reference.route, top_k=layer.top_k, renormalize=True)
    return {
        "even": route(logits.to(lab.device)),
        f"skewed by {skew:g}": route((logits + popularity).to(lab.device)),
        "the router's own": lab.routing,
    }


def time_routings(lab: Lab, layer: MoELayer, routings: Mapping[str, Routing], tokens: Counts = None) -> Sweep:
    """The routed experts alone, under each named routing of the lab's tokens."""
    limits = limits_of(layer, lab.x.dtype)
    cases = []
    for name, (weights, ids) in routings.items():
        want = layer.reference.routed(lab.x, weights, ids)
        for count in _counts_to_time(lab, tokens):
            rows = lab.rows(count)
            x = lab.x[rows]
            call = partial(layer.routed, x, weights[rows], ids[rows])
            work = Work(2 * x.nbytes) + experts_work(layer, ids[rows])
            cases.append(Case(name, count, call, share_used(compare(call(), want[rows]), limits), work))
    return run_sweep(f"Latency of the routed experts in {format_of(layer)}, by routing", lab.basis, cases, lab.device)


# Which format should I use? Each one's error beside its latency.


@dataclass(frozen=True)
class Choices:
    errors: dict[str, Comparison]  # for each format, its reference against the stored weights', on the lab's tokens
    basis: str  # of the errors
    sweep: Sweep  # each format at one count of tokens
    bits: dict[str, float]  # for each weight of the down matrices, scales included
    part: str = ""  # a sentence, if only some of the experts were used

    @property
    def unbeaten(self) -> list[str]:
        """The formats that no more accurate one matches in speed, within the noise. The fastest first."""
        return self.unbeaten_in(self.sweep, self.sweep.tokens[0])

    def unbeaten_in(self, sweep: Sweep, tokens: int) -> list[str]:
        """The same by another sweep's times, which must be of the same shape to mean anything."""
        points = [point for point in sweep.points if point.tokens == tokens and point.series in self.errors]
        times = {point.series: point.timing for point in points if point.timing}

        def beats(rival: str, name: str) -> bool:
            return times[rival].matches(times[name]) and self.errors[rival].median_row < self.errors[name].median_row

        front = [name for name in times if not any(beats(rival, name) for rival in times)]
        return sorted(front, key=lambda name: times[name].median_us)


def weigh_formats(lab: Lab, layer: MoELayer, formats: Sequence[str], tokens: int) -> Choices:
    """The layer as stored and in each format of `in_formats`, checked and then timed on that many tokens.

    One count of tokens only, since on a GPU each pair of format and count may need a compilation.
    """
    basis, part = lab.basis, ""
    if lab.backend == "torch":
        basis += " This back end dequantizes the weights at every call, so a GPU ranks them differently."
        affordable = max(1, _WEIGHTS_WITHOUT_KERNELS // expert_size(layer))
        if affordable < len(layer.up):
            part = f" Only the first {affordable} of {len(layer.up)} experts are used."
            layer = first_experts(layer, affordable)
    layers = in_formats(layer.replace(activations="auto"), formats) | {format_of(layer): layer}
    outputs = {name: each.reference.routed(lab.x, *lab.routing) for name, each in layers.items()}
    # The stored format may quantize its activations, which is its own error and none of the others'.
    unrounded = layer.replace(activations="none").reference.routed(lab.x, *lab.routing)
    errors = {name: compare(output, unrounded) for name, output in outputs.items()}
    cases = [case for name, each in layers.items() for case in _layer_cases(lab, name, each, [tokens])]
    sweep = run_sweep("Latency of each format", basis + part, cases, lab.device)
    bits = {name: bits_per_weight([each.down]) for name, each in layers.items()}
    against = "Against the stored weights with unquantized activations. FP8 formats quantize theirs."
    return Choices(errors, f"{against} {lab.reference_basis}{part}", sweep, bits, part)


# transformers' own MoE block, as a peer to time.


def time_beside_transformers(lab: Lab, layers: Mapping[str, MoELayer], tokens: Sequence[int]) -> Sweep:
    """Eager calls of each named layer, and of transformers' blocks with the first layer's weights in 16 bits."""
    cases = [case for name, layer in layers.items() for case in _layer_cases(lab, f"labkit {name}", layer, tokens)]
    obstacles = set()
    unrounded = next(iter(layers.values())).replace(activations="none")
    for implementation in IMPLEMENTATIONS:
        try:
            cases += _block_cases(lab, unrounded, implementation, tokens)
        except LabkitError as obstacle:
            obstacles.add(str(obstacle))
    for reason in sorted(obstacles):
        skip(f"Not timed beside transformers: {reason}")
    return run_sweep("Latency beside transformers' 16-bit block", lab.basis, cases, lab.device, graph=False)


def _block_cases(lab: Lab, layer: MoELayer, implementation: str, tokens: Sequence[int]) -> Iterator[Case]:
    require_room(layer, lab.x.dtype)
    block = transformers_block(layer, implementation, lab.x.dtype)
    # Only the shapes and dtypes matter to the bound, so these take no memory.
    stand_ins = {role: lab.x.new_zeros(()).expand(getattr(layer, role).shape) for role in layer.spec.roles}
    sixteen_bits = layer.replace(**stand_ins)
    for count in tokens:
        x, _ = lab.batch(count)
        try:
            got = block(x)
        except RuntimeError as error:  # grouped_mm exists on some devices only
            raise LabkitError(f"its {implementation} block does not run on {lab.device}: {error}") from None
        found = compare(got, layer.reference(x))
        used = torch.inf if found.nonfinite else found.median_row / _MEDIAN_ROW_OF_A_PEER
        work = layer_work(sixteen_bits, x, layer.reference.route(x)[1])
        yield Case(f"transformers {implementation}", count, partial(block, x), used, work)


# The recordings that ship with labkit, which stand in where there is no GPU.


def recorded(lab: Lab, name: str) -> list[Sweep]:
    """The sweep of that name from each GPU recording. With a GPU at hand, none."""
    if lab.backend == "triton":
        return []
    sweeps = [_marked(each.sweeps[name], each) for each in bundled_recordings() if name in each.sweeps]
    if not sweeps:
        skip(f"No GPU curves for {name!r}: there is no GPU here, and no recording of one.")
    return sweeps


def recorded_breakdowns(lab: Lab) -> list[Breakdown]:
    """The `.kernels`, `.roofline` and `.routing` of each GPU recording that has them. With a GPU at hand, none."""
    if lab.backend == "triton":
        return []
    found = [
        Breakdown(_marked(parts.kernels, each), _marked(parts.roofline, each), _marked(parts.routing, each))
        for each in bundled_recordings()
        if (parts := each.breakdown)
    ]
    if not found:
        skip("No GPU figures by kernel, roofline or routing: there is no GPU here, and the recording lacks them.")
    return found


def _marked(figure: Figure, recording: Recording) -> Figure:
    title = f"{figure.title}, recorded on {recording.card}"
    host = "" if isinstance(figure, Sweep) and figure.method != METHODS["cuda-graph"] else "the host's time, "
    basis = (
        f"Not this run: recorded {recording.date}. It leaves out {host}your own layer and inputs, and every shape and "
        f"format but those named here. {figure.basis}"
    )
    return replace(figure, title=title, basis=basis)


# Recording those: `python -m labkit.bench.recording --out FILE`. They are the sweeps of notebooks 04 to 08 on their
# default models, and 04's breakdown.

_QWEN = "sample:qwen3"
_DEEPSEEK = "sample:deepseek-v4-nvfp4"
_FORMATS = ("fp8-block", "int4", "nvfp4")
_DECODE_AND_PREFILL = (16, 704)
_FEW = (16, 704, 8192)
_MANY = (1, 16, 128, 704, 8192)


class Experiment(NamedTuple):
    model: str
    tokens: tuple[int, ...]
    measure: Callable[[Lab, MoELayer, Sequence[int]], Sweep | Breakdown]

    def run(self, device: torch.device) -> Sweep | Breakdown:
        return self.measure(*_load(self.model, device), self.tokens)


@cache
def _load(model: str, device: torch.device) -> tuple[Lab, MoELayer]:
    layer = load_moe(model, device=device, activations="auto")  # each experiment names the rounding that it times
    return setup(model, layer), layer


@cache
def _quantized(layer: MoELayer, format: str) -> MoELayer:
    return layer.quantize(format)


def _beside_bf16(layer: MoELayer, *formats: str) -> dict[str, MoELayer]:
    return {"bf16": layer} | {format: _quantized(layer, format) for format in formats}


@cache  # the breakdown rests on it too
def _formats(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_layers(lab, _beside_bf16(layer, *_FORMATS), tokens)


def _transformers(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_beside_transformers(lab, _beside_bf16(layer, "nvfp4"), tokens)


def _fp8_quantizer(lab: Lab, _layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_fp8_quantizer(lab, {"per token": -1, "groups of 128": 128}, tokens)


def _fp8_matmul(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    dense = values(layer.up[:8]).flatten(0, 1).to(lab.x.dtype)
    return time_matmul(lab, {"bf16": dense, "fp8-block": quantize(dense, "fp8-block")}, tokens)


def _fp8_layer(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_layers(lab, _beside_bf16(layer, "fp8-block"), tokens)


def _integer_layer(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    layers = {
        "bf16": layer,
        "int8, groups of 128": layer.quantize("int8"),
        "int4, groups of 128": _quantized(layer, "int4"),
        "int4, groups of 32": layer.quantize("int4", group_size=32),
        "int4, groups of 128, act-order": with_act_order(layer, "int4", group_size=128),
    }
    return time_layers(lab, layers, tokens)


def _integer_gemm(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    return time_routed_matmul(lab, {"bf16": layer.up, "int4, groups of 128": _quantized(layer, "int4").up}, tokens)


def _shared_expert(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    shared = layer.shared_expert
    assert shared is not None
    layers = {"W4A16": shared, "W4A4": shared.with_activations("nvfp4", calibrate=lab.x)}
    return time_layers(lab, layers, tokens, title="Latency of the shared expert")


def _routed_experts(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Sweep:
    routed = layer.replace(shared_expert=None)
    layers = {"W4A16": routed, "W4A4": routed.with_activations("nvfp4", calibrate=lab.x, routing=lab.routing)}
    return time_layers(lab, layers, tokens, title="Latency of one layer's routed experts")


def _breakdown(lab: Lab, layer: MoELayer, tokens: Sequence[int]) -> Breakdown:
    layers = _beside_bf16(layer, *_FORMATS)
    curves = _formats(lab, layer, tokens)
    by_routing = time_routings(lab, layer, routings(lab, layer), _DECODE_AND_PREFILL)
    profiles = time_by_kernel(lab, layers, curves)
    if not profiles:
        raise LabkitError("there is no breakdown without a profile of the Triton kernels")
    return Breakdown(profiles[0], roofline(lab, layers, curves), by_routing)


EXPERIMENTS = {
    "formats": Experiment(_QWEN, _MANY, _formats),
    "transformers": Experiment(_QWEN, _DECODE_AND_PREFILL, _transformers),
    "fp8 quantizer": Experiment(_QWEN, _FEW, _fp8_quantizer),
    "fp8 matmul": Experiment(_QWEN, _FEW, _fp8_matmul),
    "fp8 layer": Experiment(_QWEN, _FEW, _fp8_layer),
    "integer layer": Experiment(_QWEN, _FEW, _integer_layer),
    "integer GEMM": Experiment(_QWEN, _DECODE_AND_PREFILL, _integer_gemm),
    "shared expert": Experiment(_DEEPSEEK, (4, 704, 8192), _shared_expert),
    "routed experts": Experiment(_DEEPSEEK, (5, 704, 8192), _routed_experts),
    "breakdown": Experiment(_QWEN, _MANY, _breakdown),  # last, since the profiler can slow what follows it
}


def record_curves(
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    device: Annotated[str, typer.Option(help="Where to measure.")] = "cuda",
    only: Annotated[
        list[str] | None,
        typer.Option(help=f"Record this, and keep the rest of the file. May repeat. One of: {', '.join(EXPERIMENTS)}."),
    ] = None,
    compile_jobs: Annotated[int, typer.Option(min=0, help="Compile the kernels first, in that many processes.")] = 0,
) -> None:
    """Check and time every sweep of notebooks 04 to 08. Exits 1 if an output was wrong."""
    target = read_device(device)
    names = _chosen(only or [], target)
    recording = Recording(
        card=name_of_device(target),
        versions=installed_versions("transformers"),
        date=date.today().isoformat(),
        command=shlex.join(
            ["python", "-m", "labkit.bench.recording", "--device", target.type, "--out", out.name]
            + [word for name in only or [] for word in ("--only", name)]
        ),
        ceilings=asdict(ceilings(target)),
        sweeps={},
    )
    if only and out.exists():
        recording = Recording.read(out).continued_by(recording)
    recording.write(out)  # an unwritable path shows now, not after the measuring
    began = perf_counter()
    if compile_jobs:
        _compile(names, target, compile_jobs)
        print(f"compiled, done at {perf_counter() - began:.0f} s")
    wrong = False
    for name in names:
        found = EXPERIMENTS[name].run(target)
        if isinstance(found, Sweep):
            recording.sweeps[name] = sweep = found
        else:
            recording, sweep = replace(recording, breakdown=found), found.routing
        recording.write(out)  # an interrupted run keeps what it has
        print(f"{name} ({sweep.method}), done at {perf_counter() - began:.0f} s")
        _print_points(sweep)
        wrong |= any(point.timing is None for point in sweep.points)
    raise typer.Exit(int(wrong))


def _chosen(only: Sequence[str], device: torch.device) -> list[str]:
    """In the catalogue's order. A breakdown needs a GPU."""
    asked = {choose("sweep", name, [each.lower() for each in EXPERIMENTS]) for name in only}
    if not asked:
        return [name for name in EXPERIMENTS if name != "breakdown" or device.type == "cuda"]
    if "breakdown" in asked and device.type != "cuda":
        raise LabkitError(f"the breakdown profiles a GPU's kernels, and the device is {device}")
    return [name for name in EXPERIMENTS if name.lower() in asked]


def _compile(names: Sequence[str], device: torch.device, jobs: int) -> None:
    """Fill Triton's cache by running each point once. Times are thrown away, and a failure will come again."""
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for name in dict.fromkeys("formats" if name == "breakdown" else name for name in names):
            _load(EXPERIMENTS[name].model, device)  # or each process would generate the sample
            for count in EXPERIMENTS[name].tokens:
                pool.submit(_run_point, name, count, device)


def _run_point(name: str, tokens: int, device: torch.device) -> None:
    EXPERIMENTS[name]._replace(tokens=(tokens,)).run(device)


def _print_points(sweep: Sweep) -> None:
    for point in sweep.points:
        time = f"{point.timing.median_us:,.1f} µs" if point.timing else "WRONG OUTPUT"
        detail = f"roofline bound {point.floor_us:,.1f} µs, {point.tolerance_used:.2f} of the error limit"
        print(f"  {point.series}, T = {point.tokens}: {time} ({detail})", flush=True)


def recorder_command() -> None:
    try:
        typer.run(record_curves)
    except (LabkitError, OSError) as error:
        sys.exit(f"error: {error}")
