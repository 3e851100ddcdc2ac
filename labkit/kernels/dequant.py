"""Dequantization of a tile: one function for each way that weights lie in memory.

A dequantizer takes (codes, layout, strip, k, K, BK, DTYPE, DRAIN) and returns the strip's columns k to k + BK as a
[BN, BK] tile of DTYPE. `layout` is its own record of whatever else it needs. Each calls `drain_dots` just before its
last load, so that as much as possible is done while the step before is still multiplying.

Packed codes are in the order of formats/packing.py, which is the order in which tensor cores read registers.
The reshapes and permutes here therefore only rename registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..formats import mx, packing
from .ptx import (
    FP4_BLOCK,
    blend,
    byte_distances,
    cast,
    decode_e4m3,
    decode_nvfp4,
    drain_dots,
    halves,
    mask_or,
    multiply,
    multiply_add,
    pick_bytes,
    quarters,
    subtract,
    subtract_from_halves,
)

_TILE = tl.constexpr(packing.TILE)
_LANES = tl.constexpr(packing.LANES)
_PAIRS = tl.constexpr(packing.PAIRS)
_ROWS_APART = tl.constexpr(packing.ROWS_APART)


class Strip(NamedTuple):
    """The weight rows that one program multiplies."""

    expert: Any
    first_row: Any
    last_row: Any  # of the matrix
    rows: Any  # [BN], in which rows past the last repeat it, so that no load needs a mask for them


# Row-major: bf16, fp16, fp32 and FP8


class Strides(NamedTuple):
    expert: int
    row: int


@triton.jit
def as_operand(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Floats, or e4m3 as bytes, in the dtype of the dot."""
    if tile.dtype == tl.uint8:
        return cast(decode_e4m3(tile), DTYPE)
    else:
        return cast(tile, DTYPE)


@triton.jit
def two_terms(values: tl.tensor) -> tl.tuple:
    """In bfloat16. Their sum has 16 bits: all of a float16, and enough of a weight to flip next to no codes."""
    whole = cast(values, tl.float32)
    high = (whole.to(tl.uint32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)
    return cast(high, tl.bfloat16), cast(whole - high, tl.bfloat16)


@triton.jit
def by_pointers(
    codes: tl.tensor,
    layout: Strides,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """For any size and alignment."""
    return as_operand(_load_rows(codes, layout, strip, k, K, BK, DRAIN), DTYPE)


@triton.jit
def _load_rows(
    codes: tl.tensor, layout: Strides, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr, DRAIN: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BK)
    starts = codes + strip.expert.to(tl.int64) * layout.expert + strip.rows.to(tl.int64) * layout.row
    pointers = starts[:, None] + columns + k
    drain_dots(DRAIN)
    if K % BK == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, (columns < K - k)[None, :], 0.0)


@triton.jit
def by_tma(
    codes: tl.tensor_descriptor,
    layout: tl.tuple,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """Through TMA, which needs aligned rows and fills in zeros past the edges.

    The tile is already of DTYPE and the dot reads it from shared memory, so there is nothing to drain for.
    """
    return codes.load([strip.expert, strip.first_row, k]).reshape(strip.rows.shape[0], BK)


# NVFP4 on Blackwell, where it stays as a checkpoint stores it


class StoredNvfp4Layout(NamedTuple):
    scales: Any
    of_codes: Strides
    of_scales: Strides


@triton.jit
def nvfp4_codes(
    codes: tl.tensor,
    layout: StoredNvfp4Layout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tuple:
    """Nothing is dequantized: `dot_fp4` takes the pairs of codes and the block scales."""
    pairs = _load_rows(codes, layout.of_codes, strip, k // 2, K // 2, BK // 2, DRAIN)
    BLOCKS: tl.constexpr = BK // FP4_BLOCK
    return pairs, _load_rows(layout.scales, layout.of_scales, strip, k // FP4_BLOCK, K // FP4_BLOCK, BLOCKS, False)


@triton.jit
def stored_nvfp4(
    codes: tl.tensor,
    layout: StoredNvfp4Layout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """Code times block scale. The global scale comes last, on the sum."""
    pairs, scales = nvfp4_codes(codes, layout, strip, k, K, BK, DTYPE, DRAIN)
    return cast(decode_nvfp4(pairs, scales), DTYPE)


# What the packed formats share


@triton.jit
def _load_words(
    words: tl.tensor, row_tiles: int, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """[BK / 64, BN, WORDS] from an array that has WORDS words for each row of each 64 x 64 tile."""
    BN: tl.constexpr = strip.rows.shape[0]
    TILES: tl.constexpr = BK // _TILE
    TILES_ACROSS: tl.constexpr = (K + _TILE - 1) // _TILE
    TILE_WORDS: tl.constexpr = _TILE * WORDS
    # One flat list of tile rows: offsets that went through a reshape would be loaded a word at a time.
    listed = tl.arange(0, TILES * BN)
    rows = tl.minimum(strip.first_row + listed % BN, strip.last_row)
    tiles = listed // BN
    if TILES_ACROSS % TILES != 0:  # the last step then repeats a tile, for tokens that are zeros
        tiles = tl.minimum(tiles, TILES_ACROSS - 1 - k // _TILE)
    starts = (rows // _TILE * TILES_ACROSS + tiles) * TILE_WORDS + rows % _TILE * WORDS
    matrix = words + strip.expert.to(tl.int64) * row_tiles * (TILES_ACROSS * TILE_WORDS)
    loaded = tl.load(matrix + (starts[:, None] + tl.arange(0, WORDS)) + k * WORDS)
    return loaded.to(tl.uint32, bitcast=True).reshape(TILES, BN, WORDS)


@triton.jit
def in_column_order(values: tl.tensor) -> tl.tensor:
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


@triton.jit
def _times(values: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """By way of float32, because Triton rounds a BF16 constant to six decimals."""
    return multiply(values, cast(tl.cast(FACTOR, tl.float32), tl.bfloat16))


# NVFP4, MXFP4 and MXFP8

# In both halves of a word: where BF16 has its sign, and the three bits that read as an FP4 magnitude times 2^-126.
_E2M1_BITS = tl.constexpr(0x81C0_81C0)
_E2M1_LOWEST_BIT = tl.constexpr(0x0040_0040)
# Likewise for an NVFP4 block scale times 2^118: the eight bits that vary, and the three that are always set.
_SCALE_FREE_BITS = tl.constexpr(0x0FF0_0FF0)
_SCALE_FIXED_BITS = tl.constexpr(0x7000_7000)
# Likewise for e4m3 times 2^-120.
_SIGNS = tl.constexpr(0x8000_8000)
_E4M3_MAGNITUDES = tl.constexpr(0x07F0_07F0)
MXFP4_FP16_BOOST = tl.constexpr(2.0**12)  # takes a matrix's largest weights to the top of FP16's range


class BlockScaledLayout(NamedTuple):
    scale_words: Any
    row_tiles: int


@triton.jit
def e2m1_values(words: tl.tensor) -> tl.tensor:
    """Code words [BK / 64, BN, 8] to BF16 [BN, BK], times 2^-126."""
    pairs = _join_four(
        words << 6 & _E2M1_BITS,
        mask_or(words >> 8, _E2M1_LOWEST_BIT, words & (_E2M1_BITS - _E2M1_LOWEST_BIT)),
        words << 2 & _E2M1_BITS,
        _rotate_right(words, 4) & _E2M1_BITS,
    )
    return in_column_order(halves(pairs, tl.bfloat16))


@triton.jit
def nvfp4_scales(scale_words: tl.tensor) -> tl.tensor:
    """Each word's four block scales in BF16, times 2^118, on two new last axes."""
    scale_pairs = tl.join(
        mask_or(scale_words, _SCALE_FREE_BITS, _SCALE_FIXED_BITS),
        mask_or(_rotate_right(scale_words, 8), _SCALE_FREE_BITS, _SCALE_FIXED_BITS),
    )
    return halves(scale_pairs, tl.bfloat16)


@triton.jit
def e4m3_values(words: tl.tensor) -> tl.tensor:
    """Code words [BK / 64, BN, 16] to BF16 [BN, BK], times 2^-120."""
    first = mask_or(words << 8, _SIGNS, words << 4 & _E4M3_MAGNITUDES)
    second = mask_or(words, _SIGNS, words >> 4 & _E4M3_MAGNITUDES)
    return in_column_order(halves(tl.join(first, second), tl.bfloat16))


@triton.jit
def _block_scaled(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """BF16 values [BN, BK] times BF16 block scales [BK / 64, BN, ...]. The product is exact."""
    TILES: tl.constexpr = scales.shape[0]
    BN: tl.constexpr = scales.shape[1]
    BLOCKS: tl.constexpr = scales.numel // BN
    by_row = scales.reshape(TILES, BN, BLOCKS // TILES).permute(1, 0, 2).reshape(BN, BLOCKS)
    return multiply(values, _repeat_columns(by_row, TILES * _TILE))


@triton.jit
def mxfp4_operand(scaled: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return cast(_times(scaled, MXFP4_FP16_BOOST) if DTYPE == tl.float16 else scaled, DTYPE)


@triton.jit
def nvfp4(
    codes: tl.tensor,
    layout: BlockScaledLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """Code times block scale times 2^-8. The global scale comes last, on the sum."""
    words = _load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8)
    drain_dots(DRAIN)
    scale_words = _load_words(layout.scale_words, layout.row_tiles, strip, k, K, BK, WORDS=1)
    return cast(_block_scaled(e2m1_values(words), nvfp4_scales(scale_words)), DTYPE)


@triton.jit
def mxfp4(
    codes: tl.tensor,
    layout: BlockScaledLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """Code times block scale, relative to the matrix's largest scale."""
    words = _load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8)
    drain_dots(DRAIN)
    scale_words = _load_words(layout.scale_words, layout.row_tiles, strip, k, K, BK, WORDS=1)
    return mxfp4_operand(_block_scaled(e2m1_values(words), halves(scale_words, tl.bfloat16)), DTYPE)


@triton.jit
def mxfp8(
    codes: tl.tensor,
    layout: BlockScaledLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """Likewise."""
    words = _load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=16)
    drain_dots(DRAIN)
    scale_words = _load_words(layout.scale_words, layout.row_tiles, strip, k, K, BK, WORDS=1)
    return cast(_block_scaled(e4m3_values(words), halves(scale_words, tl.bfloat16)), DTYPE)


# W4A8: int4 and MXFP4 on FP8 tensor cores

E4M3_LEVELS_LEFT_OVER = -(2.0**9)  # in e4m3, a byte under 16 reads as its value times 2^-9
E5M2_WEIGHTS_LEFT_OVER = 2.0**-12  # beside the same weights in BF16
_EACH_BYTE = tl.constexpr(0x0101_0101)
_MX_TO_E5M2 = tl.constexpr(mx.TOP_EXPONENT - mx.E5M2_SPAN - 1)  # the smallest scale gives 0.5 the exponent 1


@triton.jit
def in_byte_order(tokens: tl.tensor) -> tl.tensor:
    """Tokens [T, K], with each 32 columns in the order that W4A8's weights have them.

    An FP8 MMA wants four neighbouring columns in a register, and a word of codes has pairs that are eight apart.
    """
    T: tl.constexpr = tokens.shape[0]
    K: tl.constexpr = tokens.shape[1]
    return tokens.reshape(T, K // 32, 2, 2 * _LANES * 2).permute(0, 1, 3, 2).reshape(T, K)


@triton.jit
def column_at(places: tl.tensor) -> tl.tensor:
    """The column that `in_byte_order` puts at each place."""
    return places // 32 * 32 + places % 2 * 16 + places % 32 // 2


@triton.jit
def _as_bytes(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What each code word has become, [BK / 64, BN, 8, 2], as FP8 [BN, BK]."""
    TILES: tl.constexpr = words.shape[0]
    BN: tl.constexpr = words.shape[1]
    by_lane = quarters(words, DTYPE).reshape(TILES, BN, _LANES, 4, 4)
    return by_lane.permute(1, 0, 3, 2, 4).reshape(BN, TILES * _TILE)


@triton.jit
def e4m3_levels(words: tl.tensor, zero_points: tl.tuple) -> tl.tensor:
    """Code words [BK / 64, BN, 8] to e4m3 [BN, BK]: each word's zero point, or else 8, minus its codes, times 2^-9."""
    codes = tl.join(words & 0xF * _EACH_BYTE, words >> 4 & 0xF * _EACH_BYTE)
    if len(zero_points) == 0:
        zeros = codes * 0 + 8 * _EACH_BYTE
        signs = tl.join(words << 4, words)
    else:
        zeros = tl.join(zero_points[0], zero_points[0]) * _EACH_BYTE
        signs = codes + (0x80 * _EACH_BYTE - zeros)
    return _as_bytes(mask_or(signs, 0x80 * _EACH_BYTE, byte_distances(codes, zeros)), tl.float8e4nv)


@triton.jit
def e5m2_exponents(scale_words: tl.tensor) -> tl.tensor:
    """Of the code 0.5 under each of a word's two MXFP4 scales, on a new last axis."""
    return tl.join(pick_bytes(scale_words << 1, 0, 0x4441), scale_words >> 23) - _MX_TO_E5M2


@triton.jit
def e5m2_weights(words: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """MXFP4 code words [BK / 64, BN, 8] to e5m2 [BN, BK], which unlike e4m3 has the range for their scales.

    Each word has one scale, so its magnitudes are looked up in a table of eight bytes. The first is 0 under any scale.
    """
    small = exponents * 0x0404_0400 + 0x0604_0000  # 0, 0.5, 1 and 1.5
    large = exponents * 0x0404_0404 + 0x0E0C_0A08  # 2, 3, 4 and 6
    # The magnitudes of pairs 0 and 2 are already the nibbles of the even bytes. These odd ones get those of 1 and 3.
    others = blend(words >> 6, 0x0100_0100, words << 2)
    picks = pick_bytes(words, others, 0x7520) & 0x7777_7777
    magnitudes = tl.join(pick_bytes(small, large, picks), pick_bytes(small, large, picks >> 16))
    signs = tl.join(pick_bytes(words << 6, words << 2, 0x7351), pick_bytes(words, words << 4, 0x4361))
    return _as_bytes(mask_or(signs, 0x80 * _EACH_BYTE, magnitudes), tl.float8e5)


@triton.jit
def mxfp4_in_e5m2(
    codes: tl.tensor,
    layout: BlockScaledLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """For tokens in e4m3, by which a tensor core can multiply it."""
    words = _load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8)
    exponents = e5m2_exponents(_load_words(layout.scale_words, layout.row_tiles, strip, k, K, BK, WORDS=1))
    return e5m2_weights(words, exponents.broadcast_to(words.shape[0], words.shape[1], _LANES, 2).reshape(words.shape))


# int4 and int8

# A float whose last mantissa bit is worth 1. OR a code into it and it reads as that float plus the code.
_BF16_128 = tl.constexpr(0x4300)
_FP16_1024 = tl.constexpr(0x6400)
_BOTH_HALVES = tl.constexpr(0x0001_0001)


class IntegerLayout(NamedTuple):
    group_words: Any  # [E, G, N]
    wide_scales: tuple  # of one [E, G, N], if float32 scales come beside zero points
    row_tiles: int
    rows: int
    BITS: tl.constexpr
    GROUP_SIZE: tl.constexpr
    SCALE_DTYPE: tl.constexpr
    SCALES: tl.constexpr  # false if they are left for the sum
    WORDS_ARE_SCALES: tl.constexpr  # in float32, of symmetric weights


@triton.constexpr_function
def _columns_with_one_scale(group_size: int, columns: int, depth: int) -> int:
    largest_power_of_two = group_size & -group_size
    return depth if group_size >= columns else min(depth, largest_power_of_two)


@triton.jit
def _groups_of_step(k: int, K: tl.constexpr, BK: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """The group of each run of columns that has one scale."""
    RUN: tl.constexpr = _columns_with_one_scale(GROUP_SIZE, K, BK)
    return tl.minimum((k + tl.arange(0, BK // RUN) * RUN) // GROUP_SIZE, (K - 1) // GROUP_SIZE)


@triton.jit
def _group_places(layout: IntegerLayout, strip: Strip, k: int, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Where the step's groups are described: [BN, runs]."""
    GROUPS: tl.constexpr = (K + layout.GROUP_SIZE - 1) // layout.GROUP_SIZE
    groups = _groups_of_step(k, K, BK, layout.GROUP_SIZE)
    return strip.expert.to(tl.int64) * GROUPS * layout.rows + (strip.rows[:, None] + groups * layout.rows)


@triton.constexpr_function
def _carrier(bits: int, dtype: tl.dtype) -> tl.dtype:
    """The float that codes are ORed into. BF16 has no room for 8 bits, and helps only if the product stays in it."""
    return tl.bfloat16 if bits == 4 and dtype == tl.bfloat16 else tl.float16


@triton.jit
def offset_codes(words: tl.tensor, layout: IntegerLayout, DTYPE: tl.constexpr) -> tl.tensor:
    """Code words [BK / 64, BN, ...] to floats [BN, BK], each its code plus a constant."""
    BITS: tl.constexpr = layout.BITS
    CARRIER: tl.constexpr = _carrier(BITS, DTYPE)
    OFFSETS: tl.constexpr = (_BF16_128 if CARRIER == tl.bfloat16 else _FP16_1024) * _BOTH_HALVES
    FIELDS: tl.constexpr = ((1 << BITS) - 1) * _BOTH_HALVES
    first = mask_or(words, FIELDS, OFFSETS)
    second = mask_or(words >> BITS, FIELDS, OFFSETS)
    if BITS == 8:
        pairs = tl.join(first, second)
    else:
        third = mask_or(words >> 2 * BITS, FIELDS, OFFSETS)
        fourth = mask_or(words >> 3 * BITS, FIELDS, OFFSETS)
        pairs = _join_four(first, second, third, fourth)
    return in_column_order(halves(pairs, CARRIER))


@triton.jit
def split_group_words(group_words: tl.tensor, layout: IntegerLayout, CARRIER: tl.constexpr) -> tl.tuple:
    """Each scale that they hold, and its zero point plus the constant that `offset_codes` adds."""
    OFFSET: tl.constexpr = _BF16_128 if CARRIER == tl.bfloat16 else _FP16_1024
    words = group_words.to(tl.uint32, bitcast=True)
    if layout.WORDS_ARE_SCALES:
        zero_points = (words * 0 + (OFFSET + (1 << layout.BITS - 1))).to(tl.uint16)
        return words.to(tl.float32, bitcast=True), zero_points.to(CARRIER, bitcast=True)
    else:
        scales, zero_points = halves(words | OFFSET << 16, CARRIER).split()
        return scales.to(CARRIER if len(layout.wide_scales) > 0 else layout.SCALE_DTYPE, bitcast=True), zero_points


@triton.jit
def scale_terms(scales: tl.tensor, CARRIER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Whose sum is the scales, in a dtype in which a level times that is rounded just once on its way to DTYPE.

    Two terms in BF16 take two instructions for two weights, where float32 takes five. A 4-bit level times the second
    is exact under a float16 scale, and within 2^-14 of the weight under a float32 one.
    """
    if CARRIER == tl.bfloat16 and scales.dtype != tl.bfloat16:
        return two_terms(scales)
    elif CARRIER == DTYPE and scales.dtype != tl.float32:
        return (cast(scales, DTYPE),)
    else:
        return (cast(scales, tl.float32),)


@triton.jit
def scale_levels(levels: tl.tensor, terms: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    if len(terms) == 2:
        return multiply_add(levels, terms[0], multiply(levels, terms[1]))
    else:
        return cast(multiply(cast(levels, terms[0].dtype), terms[0]), DTYPE)


@triton.jit
def integer(
    codes: tl.tensor,
    layout: IntegerLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """(code - zero point) * scale. The difference is exact, so each weight is rounded once."""
    words = _load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=2 * layout.BITS)
    floats = offset_codes(words, layout, DTYPE)
    drain_dots(DRAIN)
    places = _group_places(layout, strip, k, K, BK)
    scales, zero_points = split_group_words(tl.load(layout.group_words + places), layout, floats.dtype)
    levels = subtract(floats, _repeat_columns(zero_points, BK))
    if not layout.SCALES:
        return cast(levels, DTYPE)
    else:
        if len(layout.wide_scales) > 0:
            scales = tl.load(layout.wide_scales[0] + places)
        terms = scale_terms(scales, floats.dtype, DTYPE)
        return scale_levels(levels, [_repeat_columns(term, BK) for term in terms], DTYPE)


@triton.jit
def int4_in_e4m3(
    codes: tl.tensor,
    layout: IntegerLayout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """For a step within one group, whose scale is left for the dot."""
    group_words = tl.load(layout.group_words + _group_places(layout, strip, k, K, BK)).to(tl.uint32, bitcast=True)
    zero_points = () if layout.WORDS_ARE_SCALES else (group_words[None, :, :] >> 16,)
    return e4m3_levels(_load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8), zero_points)


# Symmetric int4 with BF16 scales

# Alone in a BF16, a code reads as its value times 2^-133, or as 16 times that if it is four bits higher.
_LOW_CODES = tl.constexpr(0x000F_000F)
_HIGH_CODES = tl.constexpr(0x00F0_00F0)
_MINUS_ZERO_POINT = tl.constexpr(-8 * 2.0**-133)
_FP16_64 = tl.constexpr(0x5400)  # in which the bit four above the last is worth 1
SYMMETRIC_INT4_LEFT_OVER = 2.0 ** (133 - 127)
PAIRED_SCALES_BOOST = tl.constexpr(2.0**126)  # the largest whose reciprocal is normal
SYMMETRIC_INT4_FP16_BOOST = tl.constexpr(2.0**17)  # takes a matrix's largest weights to the top of FP16's range


class SymmetricInt4Layout(NamedTuple):
    scale_words: Any
    row_tiles: int
    GROUP_SIZE: tl.constexpr


@triton.jit
def place_of_pair(rows: tl.tensor) -> tl.tensor:
    """Among the scale words of a tile."""
    return rows % _TILE // (2 * _ROWS_APART) * _ROWS_APART + rows % _ROWS_APART


@triton.jit
def paired_scale_words(
    layout: SymmetricInt4Layout, expert: tl.tensor, rows: tl.tensor, groups: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Pointers to the words that have these rows' scales."""
    GROUPS: tl.constexpr = (K + layout.GROUP_SIZE - 1) // layout.GROUP_SIZE
    WORDS: tl.constexpr = _TILE // 2
    matrix = layout.scale_words + expert.to(tl.int64) * layout.row_tiles * (GROUPS * WORDS)
    return matrix + (rows // _TILE * (GROUPS * WORDS) + place_of_pair(rows)) + groups * WORDS


@triton.jit
def subnormal_codes(words: tl.tensor) -> tl.tensor:
    """Code words [BK / 64, BN, 8] to BF16 [BN, BK], in which every other run of eight columns is 16 times too large."""
    upper = words >> 8
    pairs = _join_four(words & _LOW_CODES, words & _HIGH_CODES, upper & _LOW_CODES, upper & _HIGH_CODES)
    return in_column_order(halves(pairs, tl.bfloat16))


@triton.jit
def factors_and_offsets(scales: tl.tensor) -> tl.tuple:
    """The factors of low and of high codes, and the zero point's share. All are exact."""
    return scales, _times(scales, 1 / 16), _times(scales, _MINUS_ZERO_POINT)


@triton.jit
def scale_subnormal_codes(codes: tl.tensor, factors: tl.tensor, offsets: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each weight is rounded once."""
    if DTYPE == tl.bfloat16:
        return multiply_add(codes, factors, offsets)
    else:
        return multiply_add(cast(codes, tl.float32), cast(factors, tl.float32), cast(offsets, tl.float32))


@triton.jit
def fp16_levels(words: tl.tensor) -> tl.tensor:
    """Code words [BK / 64, BN, 8] to each code minus 8, in FP16 [BN, BK], whose subnormals have too little range."""
    first, second = _two_pairs_of_levels(words)
    third, fourth = _two_pairs_of_levels(words >> 8)
    return in_column_order(halves(_join_four(first, second, third, fourth), tl.float16))


@triton.jit
def _two_pairs_of_levels(words: tl.tensor) -> tl.tuple:
    low = mask_or(words, _LOW_CODES, _FP16_1024 * _BOTH_HALVES)
    high = mask_or(words, _HIGH_CODES, _FP16_64 * _BOTH_HALVES)
    return subtract_from_halves(low, _FP16_1024 + 8), subtract_from_halves(high, _FP16_64 + 8 * 16)


@triton.jit
def fp16_scales(scales: tl.tensor) -> tl.tensor:
    return cast(_times(scales, SYMMETRIC_INT4_FP16_BOOST * 2.0**-133), tl.float16)


@triton.jit
def symmetric_int4(
    codes: tl.tensor,
    layout: SymmetricInt4Layout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """(code - 8) * scale, relative to the matrix's largest scale."""
    code_words = _load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8)
    values = fp16_levels(code_words) if DTYPE == tl.float16 else subnormal_codes(code_words)
    drain_dots(DRAIN)
    rows = strip.rows[:, None]
    words = paired_scale_words(layout, strip.expert, rows, _groups_of_step(k, K, BK, layout.GROUP_SIZE), K)
    # Only loads and constants may feed a weight. After a `where` on rows or columns, Triton would shuffle the tile.
    is_first = rows & _ROWS_APART == 0
    own_half = tl.load(words, is_first, 0) << 16 | tl.load(words, ~is_first, 0)
    _, scales = halves(own_half.to(tl.uint32, bitcast=True), tl.bfloat16).split()
    if DTYPE == tl.float16:
        return multiply(values, _repeat_columns(fp16_scales(scales), BK))
    else:
        low, high, offsets = factors_and_offsets(_repeat_columns(scales, BK // 16))
        factors = tl.join(low, high).reshape(scales.shape[0], BK // 8)
        offsets = tl.join(offsets, offsets).reshape(factors.shape)
        return scale_subnormal_codes(values, _repeat_columns(factors, BK), _repeat_columns(offsets, BK), DTYPE)


@triton.jit
def symmetric_int4_in_e4m3(
    codes: tl.tensor,
    layout: SymmetricInt4Layout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """The scale is left for the dot."""
    return e4m3_levels(_load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8), ())


@triton.jit
def symmetric_int4_levels(
    codes: tl.tensor,
    layout: SymmetricInt4Layout,
    strip: Strip,
    k: int,
    K: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    DRAIN: tl.constexpr,
) -> tl.tensor:
    """Each code minus 8. The scale is left for the dot."""
    return cast(fp16_levels(_load_words(codes, layout.row_tiles, strip, k, K, BK, WORDS=8)), DTYPE)


@triton.jit
def paired_scales(words: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Each row's half of its scale word, in float32, with so little of its boost that no sum overflows."""
    own = tl.where(rows & _ROWS_APART == 0, words << 16, words >> 16 << 16)
    return own.to(tl.float32, bitcast=True) * (1 / PAIRED_SCALES_BOOST)
