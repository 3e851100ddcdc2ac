"""The roofline bound, from rates measured on the device, and sweeps that time each call beside its bound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..arguments import Projection
from ..formats.plain import Plain
from ..kernels import has_fp8_tensor_cores
from ..layer import MoELayer
from ..records import Point, Sweep
from .timing import Call, time, wall_us

_ROUNDS = 4


@dataclass(frozen=True)
class Work:
    bytes: float  # that must cross the memory bus
    flops: float = 0.0
    fp8_flops: float = 0.0  # on 8-bit tensor cores: quantized weights with 8-bit activations

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops, self.fp8_flops + other.fp8_flops)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float
    flops_per_us: float
    fp8_flops_per_us: float

    def arithmetic_us(self, work: Work) -> float:
        return work.flops / self.flops_per_us + work.fp8_flops / self.fp8_flops_per_us

    def bound_us(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_us, self.arithmetic_us(work))


@cache
def ceilings(device: torch.device) -> Ceilings:
    """The device's best read bandwidth and matmul rates, on random data: zeros draw less power and run faster."""
    on_cpu = device.type == "cpu"
    values, side, calls = (2**25, 768, 1) if on_cpu else (2**29, 8192, 4)

    def best_us(work: Callable[[], object]) -> float:
        return min(wall_us(lambda: [work() for _ in range(calls)], device) for _ in range(_ROUNDS + 1)) / calls

    seeded = torch.Generator().manual_seed(0)
    block = torch.randn(side, 256, generator=seeded).to(device)
    memory = block.flatten().repeat(values // block.numel())
    # The PyTorch back end multiplies in float32 on a CPU.
    matrix = block.repeat(1, side // 256).to(torch.float32 if on_cpu else torch.bfloat16)
    flops = 2 * side**3
    rate = fp8_rate = flops / best_us(lambda: matrix @ matrix.T)
    if has_fp8_tensor_cores(device):
        codes = matrix.to(torch.float8_e4m3fn)
        one = block.new_ones(())
        fp8_rate = flops / best_us(lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=torch.bfloat16))
    return Ceilings(memory.nbytes / best_us(memory.sum), rate, fp8_rate)


def gemm_work(projection: Projection, matrices_read: int, rows: int) -> Work:
    """Reading that many of the stack's matrices once, and multiplying `rows` tokens by one of them each."""
    stack_bytes = sum(tensor.nbytes for tensor in projection.stack.tensors().values())
    read = stack_bytes * matrices_read / max(1, projection.experts)
    flops = 2 * rows * projection.rows * projection.columns
    in_fp8 = not isinstance(projection.stack, Plain) and projection.act_quant.format in ("fp8", "mxfp8", "int8")
    return Work(read, fp8_flops=flops) if in_fp8 else Work(read, flops)


def layer_work(layer: MoELayer, x: Tensor, ids: Tensor) -> Work:
    """Reading x, the router and every expert in use once, writing the output, and the experts' GEMMs."""
    work = Work(2 * x.nbytes + layer.router.nbytes) + experts_work(layer, ids)
    for latent in (layer.extras[name] for name in ("latent_down", "latent_up") if name in layer.extras):
        work += Work(latent.nbytes, 2 * len(x) * latent.numel())
    if layer.shared_expert is not None:
        work += experts_work(layer.shared_expert, torch.zeros_like(ids[:, :1]))
    return work


def experts_work(layer: MoELayer, ids: Tensor) -> Work:
    """The routed experts' weights and GEMMs."""
    held = layer._held_ids(ids)
    used = held[held >= 0]
    work = Work(0)
    for projection in layer._experts().projections:
        work += gemm_work(projection, len(used.unique()), len(used))
    return work


@dataclass(frozen=True)
class Case:
    series: str
    tokens: int
    call: Call
    tolerance_used: float  # by the call's output: above 1 it is wrong
    work: Work


def run_sweep(title: str, basis: str, cases: Sequence[Case], device: torch.device, *, graph: bool = True) -> Sweep:
    """A wrong output gets no time. If only some calls can be captured in a graph, all are timed eagerly."""
    points = []
    for case in cases:
        timing = time(case.call, device=device, graph=graph) if case.tolerance_used <= 1 else None
        if graph and timing and timing.method == "eager":
            return run_sweep(title, basis, cases, device, graph=False)
        bound_us = ceilings(device).bound_us(case.work)
        points.append(Point(case.series, case.tokens, case.tolerance_used, timing, bound_us))
    return Sweep(title, basis, tuple(points))
