"""Tile decoders: one for each way that weights lie in memory.

A decoder takes (codes, layout, strip, k, K, BK, DTYPE) and returns the strip's columns k to k + BK as a tile of
DTYPE. `layout` is its own record of whatever else it needs. Packed codes are in the order of formats/fragments.py,
which is the order that tensor cores read registers in: the reshapes and permutes here only rename registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .primitives import cast, decode_e4m3, halves, mask_or, multiply, subtract

_TILE = tl.constexpr(64)
_LANES = tl.constexpr(4)
_PAIRS = tl.constexpr(8)


class Strip(NamedTuple):
    """The weight rows that one program multiplies."""

    expert: Any
    first_row: Any
    rows: Any  # [BN], in which rows past the matrix's end repeat its last, so that no load needs a mask for them


@triton.jit
def as_operand(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Floats, or e4m3 as bytes, in the dtype of the dot."""
    if tile.dtype == tl.uint8:
        return cast(decode_e4m3(tile), DTYPE)
    else:
        return cast(tile, DTYPE)


# Row-major: bf16, fp16, fp32 and FP8


class Strides(NamedTuple):
    expert: int
    row: int


@triton.jit
def decode_strided(
    codes: tl.tensor, layout: Strides, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """For any size and alignment."""
    columns = tl.arange(0, BK)
    starts = codes + strip.expert.to(tl.int64) * layout.expert + strip.rows.to(tl.int64) * layout.row
    pointers = starts[:, None] + columns + k
    if K % BK == 0:
        return as_operand(tl.load(pointers), DTYPE)
    else:
        return as_operand(tl.load(pointers, (columns < K - k)[None, :], 0.0), DTYPE)


@triton.jit
def decode_described(
    codes: tl.tensor_descriptor,
    layout: tl.tuple,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Through the copy engine (TMA), which needs aligned rows and fills in zeros past the edges."""
    tile = codes.load([strip.expert, strip.first_row, k])
    return as_operand(tile.reshape(strip.rows.shape[0], BK), DTYPE)


# What the packed formats share


@triton.jit
def _load_tile_rows(
    words: tl.tensor, row_tiles: int, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """[BK / 64, BN, WORDS] from an array that has WORDS words for each row of each 64 x 64 tile."""
    TILES_ACROSS: tl.constexpr = (K + _TILE - 1) // _TILE
    TILE_WORDS: tl.constexpr = _TILE * WORDS
    matrix = words + strip.expert.to(tl.int64) * row_tiles * (TILES_ACROSS * TILE_WORDS)
    rows = strip.rows // _TILE * (TILES_ACROSS * TILE_WORDS) + strip.rows % _TILE * WORDS
    offsets = tl.arange(0, BK // _TILE)[:, None] * TILE_WORDS + rows
    starts = tl.multiple_of(offsets.reshape(offsets.numel), WORDS)  # the reshape hides that from the vectorizer
    loaded = tl.load(matrix + (starts[:, None] + tl.arange(0, WORDS)) + k * WORDS)
    return loaded.to(tl.uint32, bitcast=True).reshape(BK // _TILE, strip.rows.shape[0], WORDS)


@triton.jit
def _in_column_order(values: tl.tensor) -> tl.tensor:
    """Each tile row's 64 values, [BK / 64, BN, ...] in (lane, pair, half) order, to [BN, BK]."""
    TILES: tl.constexpr = values.shape[0]
    BN: tl.constexpr = values.shape[1]
    by_lane = values.reshape(TILES, BN, _LANES, _PAIRS, 2)
    return by_lane.permute(1, 0, 3, 2, 4).reshape(BN, TILES * _TILE)


@triton.jit
def _repeat_columns(values: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    """One value for each run of columns, [BN, runs], to [BN, BK]."""
    BN: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    return values.reshape(BN, RUNS, 1).broadcast_to(BN, RUNS, BK // RUNS).reshape(BN, BK)


@triton.jit
def _join_four(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """On two new last axes, which flatten to the order given."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _rotate_right(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return word >> BITS | word << (32 - BITS)


# NVFP4 and MXFP4

# In both halves of a word: where BF16 has its sign, and the three bits that read as an FP4 magnitude times 2^-126.
_E2M1_BITS = tl.constexpr(0x81C0_81C0)
_E2M1_LOWEST_BIT = tl.constexpr(0x0040_0040)
# Likewise for an NVFP4 block scale times 2^118: the eight bits that vary, and the three that are always set.
_SCALE_FREE_BITS = tl.constexpr(0x0FF0_0FF0)
_SCALE_FIXED_BITS = tl.constexpr(0x7000_7000)


class Fp4Layout(NamedTuple):
    scale_words: Any
    row_tiles: int


@triton.jit
def _scaled_e2m1(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Code words [BK / 64, BN, 8] times BF16 block scales [BK / 64, BN, ...]. The product is exact."""
    BN: tl.constexpr = words.shape[1]
    BK: tl.constexpr = words.shape[0] * _TILE
    pairs = _join_four(
        words << 2 & _E2M1_BITS,
        words << 6 & _E2M1_BITS,
        _rotate_right(words, 4) & _E2M1_BITS,
        mask_or(words >> 8, _E2M1_LOWEST_BIT, words & (_E2M1_BITS - _E2M1_LOWEST_BIT)),
    )
    values = _in_column_order(halves(pairs, tl.bfloat16))
    BLOCKS: tl.constexpr = scales.numel // BN
    by_row = scales.reshape(BK // _TILE, BN, BLOCKS * _TILE // BK).permute(1, 0, 2).reshape(BN, BLOCKS)
    return cast(multiply(values, _repeat_columns(by_row, BK)), DTYPE)


@triton.jit
def decode_nvfp4(
    codes: tl.tensor, layout: Fp4Layout, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Code times block scale times 2^-8. The global scale comes last, on the sum."""
    words = _load_tile_rows(codes, layout.row_tiles, strip, k, K, BK, 8)
    scale_words = _load_tile_rows(layout.scale_words, layout.row_tiles, strip, k, K, BK, 1)
    scale_pairs = tl.join(
        mask_or(scale_words, _SCALE_FREE_BITS, _SCALE_FIXED_BITS),
        mask_or(_rotate_right(scale_words, 8), _SCALE_FREE_BITS, _SCALE_FIXED_BITS),
    )
    return _scaled_e2m1(words, halves(scale_pairs, tl.bfloat16), DTYPE)


@triton.jit
def decode_mxfp4(
    codes: tl.tensor, layout: Fp4Layout, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Code times block scale, relative to the matrix's largest scale."""
    words = _load_tile_rows(codes, layout.row_tiles, strip, k, K, BK, 8)
    scale_words = _load_tile_rows(layout.scale_words, layout.row_tiles, strip, k, K, BK, 1)
    return _scaled_e2m1(words, halves(scale_words, tl.bfloat16), DTYPE)


# int4 and int8

# A float whose last mantissa bit is worth 1. OR a code into it and it reads as that float plus the code.
_BF16_128 = tl.constexpr(0x4300)
_FP16_1024 = tl.constexpr(0x6400)
_BOTH_HALVES = tl.constexpr(0x0001_0001)


class IntegerLayout(NamedTuple):
    group_words: Any  # [E, G, N]
    wide_scales: tuple  # of one [E, G, N] if SCALE_DTYPE is float32
    row_tiles: int
    rows: int
    BITS: tl.constexpr
    GROUP_SIZE: tl.constexpr
    SCALE_DTYPE: tl.constexpr


@triton.constexpr_function
def _columns_with_one_scale(group_size: int, columns: int, depth: int) -> int:
    largest_power_of_two = group_size & -group_size
    return depth if group_size >= columns else min(depth, largest_power_of_two)


@triton.jit
def decode_integer(
    codes: tl.tensor,
    layout: IntegerLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """(code - zero point) * scale. The difference is exact, so each weight is rounded once."""
    BITS: tl.constexpr = layout.BITS
    SAME_DTYPE: tl.constexpr = layout.SCALE_DTYPE == DTYPE
    # BF16 has no room for eight bits, and is no help unless the product can stay in it.
    CARRIER: tl.constexpr = tl.bfloat16 if BITS == 4 and SAME_DTYPE and DTYPE == tl.bfloat16 else tl.float16
    OFFSET: tl.constexpr = _BF16_128 if CARRIER == tl.bfloat16 else _FP16_1024

    words = _load_tile_rows(codes, layout.row_tiles, strip, k, K, BK, 2 * BITS)
    FIELDS: tl.constexpr = ((1 << BITS) - 1) * _BOTH_HALVES
    first = mask_or(words, FIELDS, OFFSET * _BOTH_HALVES)
    second = mask_or(words >> BITS, FIELDS, OFFSET * _BOTH_HALVES)
    if BITS == 4:
        third = mask_or(words >> 8, FIELDS, OFFSET * _BOTH_HALVES)
        fourth = mask_or(words >> 12, FIELDS, OFFSET * _BOTH_HALVES)
        pairs = _join_four(first, second, third, fourth)
    else:
        pairs = tl.join(first, second)
    offset_codes = _in_column_order(halves(pairs, CARRIER))

    GROUPS: tl.constexpr = (K + layout.GROUP_SIZE - 1) // layout.GROUP_SIZE
    RUN: tl.constexpr = _columns_with_one_scale(layout.GROUP_SIZE, K, BK)
    groups = tl.minimum((k + tl.arange(0, BK // RUN) * RUN) // layout.GROUP_SIZE, GROUPS - 1)
    places = strip.expert.to(tl.int64) * GROUPS * layout.rows + (strip.rows[:, None] + groups * layout.rows)
    group_words = tl.load(layout.group_words + places).to(tl.uint32, bitcast=True)
    scale_bits, offset_zeros = halves(group_words | OFFSET << 16, CARRIER).split()
    if layout.SCALE_DTYPE == tl.float32:
        scales = tl.load(layout.wide_scales[0] + places)
    else:
        scales = scale_bits.to(layout.SCALE_DTYPE, bitcast=True)
    levels = subtract(offset_codes, _repeat_columns(offset_zeros, BK))

    PRODUCT: tl.constexpr = DTYPE if SAME_DTYPE and CARRIER == DTYPE else tl.float32
    return cast(multiply(cast(levels, PRODUCT), _repeat_columns(cast(scales, PRODUCT), BK)), DTYPE)
