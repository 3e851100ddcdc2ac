"""The latency experiments, live and recorded. Each checks every output against the reference before it is timed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from .. import ops, reference
from ..analysis.comparison import Comparison, Limits, compare, limits_for
from ..analysis.layers import expert_size, format_of, limits_of, whole_layer_limits, whole_layer_reference
from ..arguments import Weight, describe_projection
from ..bench.profiling import METHOD, Breakdown, Profile, Rates, Roofline, Timeline, profile_calls
from ..bench.recording import Recording, bundled_recordings
from ..bench.roofline import Case, Work, ceilings, experts_work, gemm_work, layer_work, run_sweep
from ..errors import LabkitError
from ..formats.tensor import as_quantized, view_parts
from ..integrations.transformers_block import IMPLEMENTATIONS, transformers_block
from ..layer import MoELayer, Routing
from ..records import METHODS, Sweep
from ..runs.metrics import skip
from .checks import require_room
from .examples import first_experts, in_formats
from .lab import Lab, describe_path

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
    calls = {f"{name} at T = {count:,}": (layers[name], lab.batch(count)[0]) for name in layers for count in counts}
    basis = lab.basis_with(describe_path(calls))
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
        yield Case(name, len(x), call, _tolerance_used(call(), want, limits), layer_work(layer, x, ids))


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
    integers = as_quantized(name, weight).format in ("int4", "int8")
    limits = limits_for(x.dtype, activations=projection.act_quant.format, integer_weights=integers, backend=lab.backend)
    got = call()
    return Case(name, count, call, _tolerance_used(got, want, limits), Work(x.nbytes + got.nbytes) + work)


def _counts_to_time(lab: Lab, tokens: Counts) -> list[int]:
    return sorted(set(tokens or (_COUNTS_ON_A_CPU if lab.device.type == "cpu" else _COUNTS_ELSEWHERE)))


def _tolerance_used(got: Tensor, want: Tensor, limits: Limits) -> float:
    return max(criterion.used for criterion in compare(got, want).criteria(limits))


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
    return [Profile("Where the time goes, by kernel", f"{lab.basis} Timing: {METHOD}; medians.", timelines)]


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
            cases.append(Case(name, count, call, _tolerance_used(call(), want[rows], limits), work))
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
    bits = {name: 8 * each.down.nbytes / each.down.shape.numel() for name, each in layers.items()}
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
