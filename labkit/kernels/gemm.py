"""The one GEMM. A program multiplies BN rows of one or two matrices by a tile of one expert's tokens, BK at a time.

Every product is weights @ tokens.T. That way round, decoded weights feed Hopper's MMA straight from registers,
and a handful of tokens fills the side of the MMA that may be as narrow as 16.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .decoders import Strip, as_operand
from .epilogues import Epilogue
from .launching import launch
from .primitives import cast, dot, drain_dots, finish_dot, wait_for_previous_kernel
from .schedules import Plan, Schedule
from .tiles import Tile

# Up to this many tokens, waiting for each step's dots costs less than interleaving them with the decoding.
_WIDEST_BATCHED = tl.constexpr(64)


class Grid(NamedTuple):
    """Scales or biases: data[expert, row // block_rows, k // BLOCK_COLUMNS]."""

    data: Any
    expert_stride: int
    row_stride: int
    block_rows: int
    BLOCK_COLUMNS: tl.constexpr
    UNIFORM: tl.constexpr  # whether all of a tile's rows share a value, which then is loaded once


class Scaling(NamedTuple):
    """Grids that multiply an operand. Each field holds one, or none."""

    each_step: tuple  # multiplies each step's dot, in float32
    at_end: tuple  # multiplies the finished sum


class Tokens(NamedTuple):
    data: Any  # [rows, K]
    pairs_per_row: int  # k if the rows are tokens, 1 if they are pairs
    scaling: Scaling  # whose rows are pairs


class Weights(NamedTuple):
    decode: Any  # from decoders.py
    layout: tuple
    first_row: int
    scaling: Scaling
    gain: float  # a constant that the decoder leaves out
    biases: tuple  # of one Grid, or none
    DTYPE: tl.constexpr  # of both operands of the dot
    IN_REGISTERS: tl.constexpr  # whether the decoder computes, or the dot reads the tile as it was loaded


@triton.jit
def _read_grid(grid: Grid, expert: int, first_row: int, rows: tl.tensor, k: int) -> tl.tensor:
    wanted = first_row + tl.arange(0, 1) if grid.UNIFORM else rows
    offsets = expert * grid.expert_stride + wanted // grid.block_rows * grid.row_stride
    return cast(tl.load(grid.data + offsets + k // grid.BLOCK_COLUMNS), tl.float32)


@triton.jit
def _factor(weight_grids: tl.tuple, token_grids: tl.tuple, strip: Strip, pairs: tl.tensor, k: int) -> tl.tensor:
    """The product of the grids, in a shape that broadcasts over [BN, tokens]."""
    factor = tl.full((1, 1), 1.0, tl.float32)
    for i in tl.static_range(len(weight_grids)):
        factor = factor * _read_grid(weight_grids[i], strip.expert, strip.first_row, strip.rows, k)[:, None]
    for i in tl.static_range(len(token_grids)):
        factor = factor * _read_grid(token_grids[i], 0, 0, pairs, k)[None, :]
    return factor


@triton.jit
def _load_tokens(
    tokens: Tokens, pairs: tl.tensor, live: tl.tensor, k: int, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """By pointers, because Hopper's copy engine cannot gather."""
    columns = tl.arange(0, BK)
    starts = tokens.data + (pairs // tokens.pairs_per_row).to(tl.int64) * K
    pointers = starts[:, None] + columns + k
    wanted = live[:, None] if K % BK == 0 else live[:, None] & (columns < K - k)
    return tl.load(pointers, wanted, 0.0)


@triton.jit
def _strip(weights: Weights, expert: int, block: int, N: int, BN: tl.constexpr) -> Strip:
    rows = tl.minimum(block * BN + tl.arange(0, BN), N - 1)
    return Strip(expert, weights.first_row + block * BN, weights.first_row + rows)


@triton.jit
def _multiply_tile(
    tokens: tl.tuple,
    codes: tl.tuple,
    weights: tl.tuple,
    expert: int,
    block: int,
    pairs: tl.tensor,
    live: tl.tensor,
    N: int,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Each matrix's float32 sum, [BN, tokens]. Matrix i reads tokens[i], or tokens[0] if they all share it."""
    WIDTH: tl.constexpr = pairs.shape[0]
    strips = [_strip(matrix, expert, block, N, BN) for matrix in weights]
    sums = [tl.zeros((BN, WIDTH), tl.float32) for _ in weights]

    # Naming the stages on the loop, not the launch, makes Triton prefetch the scales as well.
    for k in tl.range(0, K, BK, num_stages=STAGES):
        token_tiles = [_load_tokens(each, pairs, live, k, K, BK) for each in tokens]
        if WIDTH > _WIDEST_BATCHED and (weights[0].IN_REGISTERS or weights[len(weights) - 1].IN_REGISTERS):
            drain_dots()
        updated = ()
        for i in tl.static_range(len(weights)):
            total = _step(
                sums[i],
                tokens[i % len(tokens)],
                token_tiles[i % len(tokens)],
                pairs,
                codes[i],
                weights[i],
                strips[i],
                k,
                K,
            )
            updated = updated + (total,)
        if WIDTH <= _WIDEST_BATCHED and (weights[0].IN_REGISTERS or weights[len(weights) - 1].IN_REGISTERS):
            updated = [finish_dot(total) for total in updated]
        sums = updated

    finished = ()
    for i in tl.static_range(len(weights)):
        finished = finished + (_finish(sums[i], tokens[i % len(tokens)], pairs, weights[i], strips[i]),)
    return finished


@triton.jit
def _step(
    total: tl.tensor,
    tokens: Tokens,
    token_tile: tl.tensor,
    pairs: tl.tensor,
    codes: "Any",
    weights: Weights,
    strip: Strip,
    k: int,
    K: tl.constexpr,
) -> tl.tensor:
    weight_tile = weights.decode(codes, weights.layout, strip, k, K, token_tile.shape[1], weights.DTYPE)
    operand = as_operand(token_tile, weights.DTYPE).T
    if len(weights.scaling.each_step) + len(tokens.scaling.each_step) == 0:
        return dot(weight_tile, operand, total)
    else:
        # A fresh dot for each step also keeps long sums out of Hopper's FP8 accumulator, which is short of bits.
        factor = _factor(weights.scaling.each_step, tokens.scaling.each_step, strip, pairs, k)
        return total + dot(weight_tile, operand, tl.zeros_like(total)) * factor


@triton.jit
def _finish(total: tl.tensor, tokens: Tokens, pairs: tl.tensor, weights: Weights, strip: Strip) -> tl.tensor:
    if len(weights.scaling.at_end) + len(tokens.scaling.at_end) > 0:
        total *= _factor(weights.scaling.at_end, tokens.scaling.at_end, strip, pairs, 0) * weights.gain
    for i in tl.static_range(len(weights.biases)):
        total += _read_grid(weights.biases[i], strip.expert, 0, strip.rows - weights.first_row, 0)[:, None]
    return total


@triton.jit(do_not_specialize=["pair_count"])
def expert_gemm(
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
    WIDTHS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """out[pair] = epilogue(each matrix of the pair's expert @ the pair's tokens)"""
    wait_for_previous_kernel()
    WIDEST: tl.constexpr = WIDTHS[len(WIDTHS) - 1]
    blocks = tl.cdiv(N, BN)
    slot = tl.program_id(0) // blocks
    expert, first_slot, begin, end = schedule.find_expert(schedule.tables, pair_count, slot, WIDEST)
    tiles = tl.cdiv(end - begin, WIDEST)
    job = tl.program_id(0) - first_slot * blocks
    if job < tiles * blocks:
        block = job // tiles
        start = begin + job % tiles * WIDEST
        size = tl.minimum(end - start, WIDEST)
        # An expert's last tile takes the narrowest width that holds it.
        for i in tl.static_range(len(WIDTHS)):
            if size <= WIDTHS[i] and size > (WIDTHS[i - 1] if i > 0 else 0):
                live = tl.arange(0, WIDTHS[i]) < size
                pairs = schedule.find_pairs(schedule.tables, start + tl.arange(0, WIDTHS[i]), live)
                codes = (first_codes, second_codes)
                sums = _multiply_tile(tokens, codes, weights, expert, block, pairs, live, N, K, BN, BK, STAGES)
                result = cast(epilogue.apply(sums, epilogue.limit), out.dtype.element_ty)
                columns = block * BN + tl.arange(0, BN)
                starts = out + pairs.to(tl.int64) * N
                tl.store(starts[:, None] + columns, result.T, live[:, None] & (columns < N))


def run_gemm(
    plan: Plan,
    tile: Tile,
    tokens: Sequence[Tokens],
    matrices: Sequence[tuple[Any, Weights]],
    epilogue: Epilogue,
    out: Tensor,
) -> None:
    """`matrices` has the codes and the rest of each of one or two matrices. `out` is [pairs, N]."""
    codes, weights = zip(*matrices, strict=True)
    launch(
        expert_gemm,
        (plan.slots * triton.cdiv(out.shape[1], tile.rows),),
        out.device,
        schedule=plan.schedule,
        tokens=tuple(tokens),
        first_codes=codes[0],
        second_codes=codes[1] if len(codes) == 2 else (),
        weights=weights,
        epilogue=epilogue,
        out=out,
        pair_count=plan.pairs,
        N=out.shape[1],
        K=tokens[0].data.shape[1],
        WIDTHS=tile.widths,
        BN=tile.rows,
        BK=tile.depth,
        STAGES=tile.stages,
        num_warps=tile.warps,
    )
