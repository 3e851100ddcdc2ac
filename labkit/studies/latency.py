"""The latency experiments. Each checks every output against the reference before it is timed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import ops, reference
from ..analysis.comparison import compare
from ..analysis.layers import whole_layer_limits, whole_layer_reference
from ..analysis.limits import Limits, limits_for
from ..bench.floor import Work, gemm_work, layer_work
from ..bench.sweeps import Case, run_sweep
from ..formats.tensor import as_quantized, view_parts
from ..layer import MoELayer
from ..records import Sweep
from ..specs.experts import Weight, describe_projection
from .lab import Lab, describe_path

Counts = Sequence[int] | None

_COUNTS_ON_A_CPU = (1, 16, 256)
_COUNTS_ELSEWHERE = (1, 16, 128, 704, 8192)


def time_layers(
    lab: Lab, layers: Mapping[str, MoELayer], tokens: Counts = None, *, title: str = "Latency of the whole layer"
) -> Sweep:
    """Router, experts and shared expert, for each named layer at each count of tokens."""
    counts = counts_to_time(lab, tokens)
    cases = [case for name, layer in layers.items() for case in layer_cases(lab, name, layer, counts)]
    calls = {f"{name} at T = {count:,}": (layers[name], lab.batch(count)[0]) for name in layers for count in counts}
    basis = lab.basis_with(describe_path(calls))
    if any(layer.activations == "nvfp4" for layer in layers.values()):
        basis += " NVFP4 activations are emulated."
    if lab.backend == "torch":
        basis += " This back end decodes quantized weights at every call."
    return run_sweep(title, basis, cases, lab.device)


def layer_cases(lab: Lab, name: str, layer: MoELayer, counts: Sequence[int]) -> Iterator[Case]:
    batches = [lab.batch(count) for count in counts]
    routings = [layer.route(*batch) for batch in batches]
    # Tokens are independent, so one pass of the reference, which decodes every expert, serves all the batches.
    weights, ids = (torch.cat(parts) for parts in zip(*routings, strict=True))
    wants = whole_layer_reference(layer, torch.cat([x for x, _ in batches]), (weights, ids)).split(list(counts))
    limits = whole_layer_limits(layer, lab.x.dtype)
    for (x, input_ids), (_, ids), want in zip(batches, routings, wants, strict=True):
        call = partial(layer, x, input_ids)
        yield Case(name, len(x), call, tolerance_used(call(), want, limits), layer_work(layer, x, ids))


def time_fp8_quantizer(lab: Lab, group_sizes: Mapping[str, int], tokens: Counts = None) -> Sweep:
    """`quantize_activations` with each named group size. Its codes and scales must be the reference's."""
    cases = []
    for name, group_size in group_sizes.items():
        for count in counts_to_time(lab, tokens):
            x, _ = lab.batch(count)
            call = partial(ops.quantize_activations, x, "fp8", group_size=group_size)
            got, want = call(), reference.quantize_activations(x, "fp8", group_size=group_size)
            same = torch.equal(got.dequantize(), want.dequantize())
            same &= torch.equal(view_parts(got)["scales"], view_parts(want)["scales"])
            cases.append(Case(name, count, call, 0.0 if same else math.inf, Work(x.nbytes + want.nbytes)))
    basis = f"Inputs: {lab.inputs} (H {lab.x.shape[1]}). Execution: {lab.execution}."
    return run_sweep("Latency of the FP8 quantizer", basis, cases, lab.device)


def time_matmul(lab: Lab, matrices: Mapping[str, Weight], tokens: Counts = None) -> Sweep:
    """`matmul` with each named matrix [N, H]. With FP8 weights that includes rounding the tokens."""
    cases = []
    for name, matrix in matrices.items():
        projection = describe_projection(name, matrix, "auto")
        for count in counts_to_time(lab, tokens):
            x, _ = lab.batch(count)
            call = partial(ops.matmul, x, matrix)
            got = call()
            used = tolerance_used(got, reference.matmul(x, matrix), _gemm_limits(lab, matrix))
            cases.append(Case(name, count, call, used, Work(x.nbytes + got.nbytes) + gemm_work(projection, 1, count)))
    shapes = " and ".join({" by ".join(map(str, matrix.shape)): None for matrix in matrices.values()})
    return run_sweep(f"Latency of a dense matmul, {shapes}", lab.basis_with(), cases, lab.device)


def time_routed_matmul(lab: Lab, stacks: Mapping[str, Weight], tokens: Counts = None) -> Sweep:
    """`routed_matmul` with each named stack [E, N, H], on the lab's routing."""
    cases = []
    for name, stack in stacks.items():
        projection = describe_projection(name, stack, "auto")
        for count in counts_to_time(lab, tokens):
            x, _ = lab.batch(count)
            ids = lab.routing[1][lab.rows(count)]
            call = partial(ops.routed_matmul, x, stack, ids)
            got = call()
            used = tolerance_used(got, reference.routed_matmul(x, stack, ids), _gemm_limits(lab, stack))
            work = Work(x.nbytes + got.nbytes) + gemm_work(projection, len(ids.unique()), ids.numel())
            cases.append(Case(name, count, call, used, work))
    return run_sweep("Latency of one routed GEMM", lab.basis_with(), cases, lab.device)


def counts_to_time(lab: Lab, tokens: Counts) -> list[int]:
    return sorted(set(tokens or (_COUNTS_ON_A_CPU if lab.device.type == "cpu" else _COUNTS_ELSEWHERE)))


def _gemm_limits(lab: Lab, weight: Weight) -> Limits:
    return limits_for(
        lab.x.dtype,
        activations=describe_projection("w", weight, "auto").rounding.format,
        integer_weights=as_quantized("w", weight).format in ("int4", "int8"),
        backend=lab.backend,
    )


def tolerance_used(got: Tensor, want: Tensor, limits: Limits) -> float:
    return max(criterion.used for criterion in compare(got, want).criteria(limits))
