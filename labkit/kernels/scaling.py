"""A GEMM's operands as its kernel sees them, and how it applies the scales and biases that go with them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .dequant import Strip, paired_scales, place_of_pair
from .ptx import FP4_BLOCK, cast


class Grid(NamedTuple):
    """Scales or biases: data[expert, row // block_rows, k // BLOCK_COLUMNS]."""

    data: Any
    expert_stride: int
    row_stride: int
    block_rows: int
    BLOCK_COLUMNS: tl.constexpr
    COLUMN_STRIDE: tl.constexpr
    UNIFORM: tl.constexpr  # whether all of a tile's rows share a value, which then is loaded once
    PAIRED: tl.constexpr  # whether each entry is a tile's scale words of PackedSymmetricInt4


class Scaling(NamedTuple):
    """Grids that multiply an operand. Each field holds one, or none."""

    each_step: tuple  # multiplies the dot of each step, or of each run within it, in float32
    at_end: tuple  # multiplies the finished sum


class Tokens(NamedTuple):
    data: Any  # [rows, K]
    pairs_per_row: int  # k if the rows are tokens, 1 if they are pairs
    scaling: Scaling  # whose rows are pairs
    block_scales: tuple  # of one [rows, K / 16], if `data` is [rows, K / 2] pairs of FP4 codes
    low_terms: tuple  # each [rows, K], if a value is the sum of its entries there and in `data`


class Weights(NamedTuple):
    dequantize: Any  # from dequant.py
    layout: Any  # the dequantizer's own record
    first_row: int
    scaling: Scaling
    gain: float  # a constant that the dequantizer leaves out
    biases: tuple  # of one Grid, or none
    DTYPE: tl.constexpr  # of both operands of the dot
    IN_REGISTERS: tl.constexpr  # whether anything is computed from the tile, or the dot reads it as it was loaded


class Part(NamedTuple):
    """A power of two of a tile's pairs."""

    pairs: Any
    live: Any  # false past the tile's last pair


@triton.jit
def _load_rows(data: tl.tensor, pairs_per_row: int, part: Part, k: int, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """[pairs, BK]. By pointers, because TMA cannot gather."""
    columns = tl.arange(0, BK)
    starts = data + (part.pairs // pairs_per_row).to(tl.int64) * K
    wanted = part.live[:, None] if K % BK == 0 else part.live[:, None] & (columns < K - k)
    return tl.load(starts[:, None] + columns + k, wanted, 0.0)


@triton.jit
def load_tokens(tokens: Tokens, part: Part, k: int, K: tl.constexpr, BK: tl.constexpr) -> tl.tuple:
    """Each of their terms, the largest first."""
    terms = (tokens.data,) + tokens.low_terms
    return [_load_rows(each, tokens.pairs_per_row, part, k, K, BK) for each in terms]


@triton.jit
def load_fp4_tokens(tokens: Tokens, part: Part, k: int, K: tl.constexpr, BK: tl.constexpr) -> tl.tuple:
    """Pairs of codes, [pairs, BK / 2], and block scales, [pairs, BK / 16]."""
    codes = _load_rows(tokens.data, tokens.pairs_per_row, part, k // 2, K // 2, BK // 2)
    BLOCKS: tl.constexpr = BK // FP4_BLOCK
    return codes, _load_rows(tokens.block_scales[0], tokens.pairs_per_row, part, k // FP4_BLOCK, K // FP4_BLOCK, BLOCKS)


@triton.jit
def strip_of(weights: Weights, expert: int, first_output: int, N: int, offsets: tl.tensor) -> Strip:
    first_row = weights.first_row + first_output
    last_row = weights.first_row + N - 1
    return Strip(expert, first_row, last_row, tl.minimum(first_row + offsets, last_row))


@triton.jit
def grid_pointers(grid: Grid, expert: int, rows: tl.tensor, k: int) -> tl.tensor:
    offsets = expert * grid.expert_stride + rows // grid.block_rows * grid.row_stride
    return grid.data + offsets + k // grid.BLOCK_COLUMNS * grid.COLUMN_STRIDE


@triton.jit
def _read_grid(grid: Grid, expert: int, first_row: int, rows: tl.tensor, k: int, AXIS: tl.constexpr) -> tl.tensor:
    """A scalar if the rows share a value, and otherwise a vector that broadcasts along AXIS."""
    if grid.UNIFORM:
        return cast(tl.load(grid_pointers(grid, expert, first_row, k)), tl.float32)
    elif grid.PAIRED:
        return paired_scales(tl.load(grid_pointers(grid, expert, rows, k) + place_of_pair(rows)), rows).expand_dims(
            AXIS
        )
    else:
        return cast(tl.load(grid_pointers(grid, expert, rows, k)), tl.float32).expand_dims(AXIS)


@triton.jit
def weight_factor(grids: tl.tuple, strip: Strip, k: int) -> tl.tensor:
    """The product of the grids, in a shape that broadcasts over [BN, pairs]."""
    product = 1.0
    for i in tl.static_range(len(grids)):
        product = product * _read_grid(grids[i], strip.expert, strip.first_row, strip.rows, k, AXIS=1)
    return product


@triton.jit
def token_factor(grids: tl.tuple, part: Part, k: int) -> tl.tensor:
    """Likewise."""
    product = 1.0
    for i in tl.static_range(len(grids)):
        product = product * _read_grid(grids[i], 0, 0, part.pairs, k, AXIS=0)
    return product


@triton.jit
def end_factor(weights: Weights, strip: Strip) -> tl.tensor:
    """What could wait until the sum was complete."""
    factor = weight_factor(weights.scaling.at_end, strip, 0)
    return factor * weights.gain if len(weights.scaling.at_end) > 0 else factor


@triton.jit
def add_biases(total: tl.tensor, weights: Weights, strip: Strip, wanted: tl.tensor = True) -> tl.tensor:
    for i in tl.static_range(len(weights.biases)):
        total += _read_grid(weights.biases[i], strip.expert, 0, strip.rows - weights.first_row, 0, AXIS=1) * wanted
    return total
