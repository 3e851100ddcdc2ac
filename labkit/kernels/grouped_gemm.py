"""The GEMM for any card, size and format.

A program multiplies BN rows of one or two matrices by a tile of one expert's tokens, BK columns at a time.

Every product is weights @ tokens.T. That way round, dequantized weights feed Hopper's MMA straight from registers,
and a handful of tokens fills the side of the MMA that may be as narrow as 16.

Where there are two matrices, matrix i reads tokens[i], or tokens[0] if they share it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .activations import Epilogue, activate
from .config import MoEConfig, Tile
from .dequant import as_operand, by_tma, two_terms
from .launch import card_of, launch
from .operands import Gemm, Input, suits_tma
from .permute import Plan, Schedule, find_job
from .ptx import cast, dot, dot_fp4, finish_dot, follow_previous_kernel, leading_power_of_two
from .scaling import (
    Part,
    Weights,
    add_biases,
    end_factor,
    load_fp4_tokens,
    load_tokens,
    strip_of,
    token_factor,
    weight_factor,
)

# Up to this many tokens, waiting for each step's dots costs less than interleaving them with the dequantization.
_WIDEST_BATCHED = tl.constexpr(64)


@triton.jit
def _interleave(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Eight rows of each in turn. A thread of the MMA holds rows 8 apart, so this only renames registers."""
    BN: tl.constexpr = first.shape[0]
    BK: tl.constexpr = first.shape[1]
    return tl.join(first, second).reshape(BN // 8, 8, BK, 2).permute(0, 3, 1, 2).reshape(2 * BN, BK)


@triton.jit
def _separate(both: tl.tensor) -> tl.tuple:
    """The inverse of `_interleave`."""
    BN: tl.constexpr = both.shape[0] // 2
    WIDTH: tl.constexpr = both.shape[1]
    return both.reshape(BN // 8, 2, 8, WIDTH).permute(0, 2, 3, 1).reshape(BN, WIDTH, 2).split()


@triton.jit
def _add_dot(weight_tile: tl.tensor, token_terms: tl.tuple, total: tl.tensor) -> tl.tensor:
    token_tile = token_terms[0]
    if len(token_terms) > 1:
        for i in tl.static_range(len(token_terms)):  # the smallest first, before the sum is large
            total = dot(weight_tile, token_terms[len(token_terms) - 1 - i].T, total)
        return total
    elif token_tile.dtype == tl.bfloat16 and weight_tile.dtype == tl.float32:
        high, low = two_terms(weight_tile)
        return dot(low, token_tile.T, dot(high, token_tile.T, total))
    elif weight_tile.dtype == tl.float8e5:
        return dot(weight_tile, token_tile.T, total)
    else:
        return dot(weight_tile, as_operand(token_tile, weight_tile.dtype).T, total)


@triton.jit
def _accumulate(
    sums: tl.tuple,
    weight_tiles: tl.tuple,
    weights: tl.tuple,
    strips: tl.tuple,
    tokens: tl.tuple,
    part: Part,
    k: int,
    K: tl.constexpr,
) -> tl.tuple:
    """One step for one part of the tile."""
    token_tiles = [load_tokens(each, part, k, K, weight_tiles[0].shape[1]) for each in tokens]
    updated: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        token_terms = token_tiles[i % len(tokens)]
        if (
            len(weights[i].scaling.each_step)
            + len(tokens[i % len(tokens)].scaling.each_step)
            + weight_tiles[i].dtype.is_fp8()
            + (len(token_terms) > 2)
            == 0
        ):
            total = _add_dot(weight_tiles[i], token_terms, sums[i])
        else:
            # A fresh dot for each step also keeps long sums out of the tensor cores. Hopper's are short of bits in FP8,
            # and otherwise cut where they should round, which shows in float32 results.
            scale = weight_factor(weights[i].scaling.each_step, strips[i], k)
            scale = scale * token_factor(tokens[i % len(tokens)].scaling.each_step, part, k)
            total = sums[i] + _add_dot(weight_tiles[i], token_terms, tl.zeros_like(sums[i])) * scale
        updated = updated + (total,)
    return updated


@triton.jit
def _accumulate_fp4(
    sums: tl.tuple, weight_tiles: tl.tuple, tokens: tl.tuple, part: Part, k: int, K: tl.constexpr, BK: tl.constexpr
) -> tl.tuple:
    token_tiles = [load_fp4_tokens(each, part, k, K, BK) for each in tokens]
    updated: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        updated = updated + (dot_fp4(weight_tiles[i], token_tiles[i % len(tokens)], sums[i]),)
    return updated


@triton.jit
def _zeros(ROWS: tl.constexpr, part: Part, COUNT: tl.constexpr) -> tl.tuple:
    return (tl.zeros((ROWS, part.pairs.shape[0]), tl.float32),) * COUNT


@triton.jit
def _finish_dots(sums: tl.tuple) -> tl.tuple:
    return [finish_dot(total) for total in sums]


@triton.jit
def _multiply(
    codes: tl.tuple,
    weights: tl.tuple,
    strips: tl.tuple,
    tokens: tl.tuple,
    parts: tl.tuple,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """For each part, each matrix's float32 sum as [BN, pairs]. The parts share the dequantized weights."""
    BN: tl.constexpr = strips[0].rows.shape[0]
    DOTS: tl.constexpr = 1 if INTERLEAVED else len(weights)
    IN_REGISTERS: tl.constexpr = weights[0].IN_REGISTERS or weights[len(weights) - 1].IN_REGISTERS
    DRAIN: tl.constexpr = IN_REGISTERS and WIDTH > _WIDEST_BATCHED
    sums: tl.tuple = [_zeros(BN * len(weights) // DOTS, part, DOTS) for part in parts]

    # Naming the stages on the loop, not the launch, makes Triton prefetch the scales as well.
    for k in tl.range(0, K, BK, num_stages=STAGES):
        tiles: tl.tuple = ()
        for i in tl.static_range(len(weights)):
            tile = weights[i].dequantize(codes[i], weights[i].layout, strips[i], k, K, BK, weights[i].DTYPE, DRAIN)
            tiles = tiles + (tile,)
        if INTERLEAVED:
            tiles = (_interleave(tiles[0], tiles[1]),)
        updated: tl.tuple = ()
        for j in tl.static_range(len(parts)):
            if len(tokens[0].block_scales) > 0:
                updated = updated + (_accumulate_fp4(sums[j], tiles, tokens, parts[j], k, K, BK),)
            else:
                updated = updated + (_accumulate(sums[j], tiles, weights, strips, tokens, parts[j], k, K),)
        if IN_REGISTERS and not DRAIN:
            updated = [_finish_dots(pending) for pending in updated]
        sums = updated

    if INTERLEAVED:
        sums = [_separate(both[0]) for both in sums]
    return sums


@triton.jit
def _store(
    sums: tl.tuple,
    weights: tl.tuple,
    strips: tl.tuple,
    tokens: tl.tuple,
    part: Part,
    epilogue: Epilogue,
    out: tl.tensor,
    block: int,
    N: int,
) -> None:
    finished: tl.tuple = ()
    for i in tl.static_range(len(weights)):
        of_tokens = token_factor(tokens[i % len(tokens)].scaling.at_end, part, 0)
        total = sums[i] * (end_factor(weights[i], strips[i]) * of_tokens)
        finished = finished + (add_biases(total, weights[i], strips[i]),)
    result = cast(activate(finished, epilogue), out.dtype.element_ty)
    BN: tl.constexpr = result.shape[0]
    columns = block * BN + tl.arange(0, BN)
    starts = out + part.pairs.to(tl.int64) * N
    tl.store(starts[:, None] + columns, result.T, part.live[:, None] & (columns < N))


@triton.jit
def _part(schedule: Schedule, start: int, end: int, WIDTH: tl.constexpr) -> Part:
    places = start + tl.arange(0, WIDTH)
    live = places < end
    return Part(schedule.find_pairs(schedule.tables, places, live), live)


@triton.jit
def _parts(schedule: Schedule, start: int, end: int, WIDTH: tl.constexpr) -> tl.tuple:
    """Triton's sizes are powers of two, so a width such as 160 is two parts."""
    FIRST: tl.constexpr = leading_power_of_two(WIDTH)
    if FIRST == WIDTH:
        return (_part(schedule, start, end, WIDTH),)
    else:
        return _part(schedule, start, end, FIRST), _part(schedule, start + FIRST, end, WIDTH - FIRST)


@triton.jit(do_not_specialize=["pair_count"])
def generic_gemm(
    schedule: Schedule,
    tokens: tl.tuple,
    first_codes: "Any",  # apart from `weights`, because Triton 3.6 cannot pass a TMA descriptor inside a tuple
    second_codes: "Any",
    weights: tl.tuple,
    epilogue: Epilogue,
    out: tl.tensor,
    pair_count: int,
    N: int,
    K: tl.constexpr,
    BM: tl.constexpr,
    WIDTHS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """out[pair] = epilogue(each matrix of the pair's expert @ the pair's token)

    An expert's pairs are cut into tiles of BM. The last takes the narrowest of WIDTHS that holds the rest, which may
    be more than BM.
    """
    follow_previous_kernel()
    job = find_job(schedule, pair_count, tl.program_id(0), tl.cdiv(N, BN), BM, WIDTHS[len(WIDTHS) - 1])
    for i in tl.static_range(len(WIDTHS)):
        if job.size <= WIDTHS[i] and job.size > (WIDTHS[i - 1] if i > 0 else 0):
            strips = [strip_of(matrix, job.expert, job.block * BN, N, tl.arange(0, BN)) for matrix in weights]
            parts = _parts(schedule, job.start, job.start + job.size, WIDTHS[i])
            codes = (first_codes, second_codes)
            sums = _multiply(codes, weights, strips, tokens, parts, K, WIDTHS[i], BK, STAGES, INTERLEAVED)
            for j in tl.static_range(len(parts)):
                _store(sums[j], weights, strips, tokens, parts[j], epilogue, out, job.block, N)


def run_generic(
    gemm: Gemm, inputs: Sequence[Input], plan: Plan, config: MoEConfig, tile: Tile, epilogue: Epilogue, out: Tensor
) -> None:
    """`out` is [pairs, N]."""
    codes, weights = zip(*(_by_tma_if_possible(*each, tile) for each in gemm.weights(tile.block_n)), strict=True)
    launch(
        generic_gemm,
        (plan.slots * triton.cdiv(gemm.shape.n, tile.block_n),),
        out.device,
        # Started early, its programs would crowd onto the SMs that are free first. That cost up to a quarter.
        pdl=not inputs[0].just_made,
        schedule=plan.schedule,
        tokens=gemm.tokens(inputs, plan),
        first_codes=codes[0],
        second_codes=codes[1] if len(codes) == 2 else (),
        weights=weights,
        epilogue=epilogue,
        out=out,
        pair_count=plan.pairs,
        N=gemm.shape.n,
        K=gemm.shape.k,
        BM=config.block_m,
        WIDTHS=config.widths,
        BN=tile.block_n,
        BK=tile.block_k,
        STAGES=tile.stages,
        INTERLEAVED=tile.interleaves,
        num_warps=tile.warps,
    )


def _by_tma_if_possible(codes: Tensor, weights: Weights, tile: Tile) -> tuple[Any, Weights]:
    """For weights that a tensor core reads as they are."""
    has_descriptor = codes.dtype not in (torch.float32, torch.uint8)  # bytes that are not dequantized are FP4 codes
    if weights.IN_REGISTERS or not has_descriptor or not suits_tma(codes, card_of(codes.device)):
        return codes, weights
    descriptor = TensorDescriptor.from_tensor(codes, [1, tile.block_n, tile.block_k])
    return descriptor, weights._replace(dequantize=by_tma, layout=())
