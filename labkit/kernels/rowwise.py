"""Kernels for what some families do around their experts: RMS norms, weighted inputs, and experts that do nothing.

A program takes a whole row. A tuple of pointers is empty where a step is left out, which is decided at compile time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Experts, Logits, Routing
from .config import Configuring
from .copies import contiguous
from .fused_moe import run_experts
from .launch import launch
from .permute import to_places
from .ptx import cast, follow_previous_kernel
from .topk import route


@triton.jit
def _load_row(source: tl.tensor, row: tl.tensor, H: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(H))
    return cast(tl.load(source + row.to(tl.int64) * H + columns, columns < H, 0.0), tl.float32)


@triton.jit
def _store_row(out: tl.tensor, row: tl.tensor, values: tl.tensor, H: tl.constexpr) -> None:
    columns = tl.arange(0, triton.next_power_of_2(H))
    tl.store(out + row.to(tl.int64) * H + columns, cast(values, out.dtype.element_ty), columns < H)


@triton.jit
def _unit_rms(values: tl.tensor, eps: float, H: tl.constexpr) -> tl.tensor:
    return values / tl.sqrt(tl.sum(values * values, 0) / H + eps)


def _present(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in tensors if tensor is not None)


def _launch_rows(kernel: triton.JITFunction, out: Tensor, **arguments: Any) -> Tensor:
    rows, hidden = out.shape
    launch(kernel, (rows,), out.device, out=out, H=hidden, num_warps=4 if hidden <= 4096 else 8, **arguments)
    return out


@triton.jit
def add_rms_norm_rows(terms: tl.tuple, gains: tl.tuple, out: tl.tensor, eps: float, H: tl.constexpr) -> None:
    follow_previous_kernel()
    row = tl.program_id(0)
    total = _load_row(terms[0], row, H)
    for i in tl.static_range(1, len(terms)):
        total += _load_row(terms[i], row, H)
    for i in tl.static_range(len(gains)):
        total = _unit_rms(total, eps, H) * _load_row(gains[i], 0 * row, H)
    _store_row(out, row, total, H)


def add_rms_norm(x: Tensor, addend: Tensor | None, gain: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    terms = _present(contiguous(x), addend)
    return _launch_rows(
        add_rms_norm_rows, x.new_empty(x.shape, dtype=dtype), terms=terms, gains=_present(gain), eps=eps
    )


@triton.jit
def spread_rows(
    x: tl.tensor, weights: tl.tuple, out: tl.tensor, ones: tl.tensor, H: tl.constexpr, TOP_K: tl.constexpr
) -> None:
    follow_previous_kernel()
    pair = tl.program_id(0)
    values = _load_row(x, pair // TOP_K, H)
    for i in tl.static_range(len(weights)):
        values *= cast(tl.load(weights[i] + pair), tl.float32)
    _store_row(out, pair, values, H)
    tl.store(ones + pair, 1.0)


@triton.jit
def sum_rows(
    results: tl.tensor,
    weights: tl.tuple,
    ids: tl.tensor,
    gains: tl.tuple,
    addends: tl.tuple,
    out: tl.tensor,
    E: int,
    eps: float,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    GAIN: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token = tl.program_id(0)
    total = tl.zeros((triton.next_power_of_2(H),), tl.float32)
    for slot in range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(ids + pair)
        if (expert >= 0) & (expert < E):
            values = _load_row(results, pair, H)
            for i in tl.static_range(len(gains)):
                gain = _load_row(gains[i], expert, H)
                values = _unit_rms(values * gain, eps, H) if GAIN == "before" else _unit_rms(values, eps, H) * gain
            for i in tl.static_range(len(weights)):
                values *= cast(tl.load(weights[i] + pair), tl.float32)
            total += values
    for i in tl.static_range(len(addends)):
        total += _load_row(addends[i], token, H)
    _store_row(out, token, total, H)


def run_pairs(
    x: Tensor,
    experts: Experts,
    routing: Logits | Routing,
    places: Tensor | None,
    addend: Tensor | None,
    dtype: torch.dtype,
    config: Configuring = None,
) -> Tensor:
    """`run_experts` for weights on the experts' inputs, or norms on their outputs. Each pair runs as a token."""
    spec = experts.spec
    weights, ids = map(contiguous, route(routing, id_dtype=torch.int32) if isinstance(routing, Logits) else routing)
    before, after = ((weights,), ()) if spec.weight_on_input else ((), (weights,))
    top_k = ids.shape[1]
    pairs = x.new_empty(ids.numel(), x.shape[1], dtype=experts.input_dtype(x.dtype) if before else x.dtype)
    ones = x.new_empty(len(pairs), 1, dtype=torch.float32)
    _launch_rows(spread_rows, pairs, x=contiguous(x), weights=before, ones=ones, TOP_K=top_k)
    if top_k == 1 and experts.norm is None:
        return run_experts(pairs, experts.plain(), (ones, ids), places, addend, dtype, config)
    results = run_experts(pairs, experts.plain(), (ones, ids.view(-1, 1)), places, None, torch.float32, config)
    return _launch_rows(
        sum_rows,
        x.new_empty(x.shape, dtype=dtype),
        results=results,
        weights=after,
        ids=ids if places is None else to_places(ids, places),
        gains=_present(experts.norm),
        addends=_present(addend),
        E=experts.up.experts,
        eps=spec.expert_norm_eps,
        TOP_K=top_k,
        GAIN=spec.expert_norm_gain,
    )


@triton.jit
def zero_expert_rows(
    x: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    addends: tl.tuple,
    out: tl.tensor,
    first: int,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token = tl.program_id(0)
    slots = tl.arange(0, triton.next_power_of_2(TOP_K))
    is_zero_expert = tl.load(ids + token * TOP_K + slots, slots < TOP_K, -1) >= first
    weight = tl.sum(cast(tl.load(weights + token * TOP_K + slots, is_zero_expert, 0.0), tl.float32), 0)
    total = weight * _load_row(x, token, H)
    for i in tl.static_range(len(addends)):
        total += _load_row(addends[i], token, H)
    _store_row(out, token, total, H)


def add_zero_experts(x: Tensor, weights: Tensor, ids: Tensor, first: int, addend: Tensor | None) -> Tensor:
    return _launch_rows(
        zero_expert_rows,
        x.new_empty(x.shape, dtype=torch.float32),
        x=contiguous(x),
        weights=contiguous(weights),
        ids=contiguous(ids),
        addends=_present(addend),
        first=first,
        TOP_K=ids.shape[1],
    )
