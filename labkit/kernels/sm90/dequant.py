"""Each format's way through the pipeline: where a step's codes and scales are, and how they are dequantized.

TMA brings codes in boxes. A packed format's scales come by pointers: a word for each row of each tile.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ...formats import packing
from .. import dequant
from ..dequant import BlockScaledLayout, IntegerLayout, Strides, Strip, SymmetricInt4Layout
from ..ptx import cast, halves
from ..scaling import Weights
from ..triton_compat import reinterpret

_TILE = gl.constexpr(packing.TILE)
_LANES = gl.constexpr(packing.LANES)
_ROWS_APART = gl.constexpr(packing.ROWS_APART)


class RowMajor(NamedTuple):
    """bf16, fp16 and FP8, which an MMA reads as they were staged if the tokens have their dtype."""

    find_box: Any  # (codes, layout, expert, row, k, K, BK) -> the corner of the box that starts at this row and column
    dequantize: Any  # (a 64 x 64 tile as it was staged, nothing, weights, OPERAND) -> it in the dtype of the dots


class Packed(NamedTuple):
    find_box: Any
    find_scales: Any  # (layout, strip, k, K) -> a pointer for each of the strip's rows
    dequantize: Any  # (words, scale words, weights, OPERAND) -> a 64 x 64 tile, in the layout OPERAND
    step_scales: Any = ()  # (scale words, their rows, weights) -> the float32 scales that are left for the dot


@gluon.jit
def _row_major_box(
    codes: "Any", layout: Strides, expert: int, row: int, k: int, K: gl.constexpr, BK: gl.constexpr
) -> gl.tuple:
    return expert * (layout.expert // K).to(gl.int32) + row, k


@gluon.jit
def _converted(tile: gl.tensor, nothing: gl.tuple, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    return dequant.as_operand(tile, weights.DTYPE)


# What the packed formats share


@gluon.jit
def _tile_number(layout: "Any", expert: int, row: int, k: int, K: gl.constexpr) -> int:
    return (expert * layout.row_tiles + row // _TILE) * (K // _TILE) + k // _TILE


@gluon.jit
def _packed_box(
    codes: "Any", layout: "Any", expert: int, row: int, k: int, K: gl.constexpr, BK: gl.constexpr
) -> gl.tuple:
    LINES_PER_TILE: gl.constexpr = codes.block_shape[1] // (BK // _TILE)
    return expert * layout.row_tiles + row // _TILE, k // _TILE * LINES_PER_TILE, 0


@gluon.constexpr_function
def _by_lane(words: int) -> gl.DistributedLinearLayout:
    """[64 rows, 4 lanes x `words`] spread as an MMA spreads its left operand: a warp has 16 rows, a lane 2 of them."""
    own_words = [[0, 1 << bit] for bit in range(words.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[*own_words, [8, 0]],
        lane_bases=[[0, words], [0, 2 * words], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 4 * words],
    )


@gluon.jit
def read_packed_tile(
    box: "Any", scales: "Any", STRIP: gl.constexpr, TILE: gl.constexpr, SCALE_WORDS: gl.constexpr
) -> gl.tuple:
    """One of a box's tiles, as dequant.py takes it: code words [1, 64, ...], and scale words [1, 64, 4].

    Each of the four lanes that share a row has its scale word. If the row has two, they are on a last axis.
    """
    STRIPS: gl.constexpr = box.shape[0]
    ROWS: gl.constexpr = scales.shape[0] // SCALE_WORDS  # of all the tiles together
    WORDS: gl.constexpr = STRIPS * box.shape[1] * box.shape[2] // ROWS
    rows = reinterpret(box, gl.int32, [ROWS, WORDS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    words = _as_tile(rows.slice(STRIP * ROWS // STRIPS + TILE * _TILE, _TILE).load(_by_lane(WORDS // _LANES)))
    first = _read_scale_words(scales, TILE * SCALE_WORDS * STRIPS + STRIP)
    if SCALE_WORDS == 1:
        return words, first
    else:
        return words, gl.join(first, _read_scale_words(scales, (2 * TILE + 1) * STRIPS + STRIP))


@gluon.jit
def _read_scale_words(scales: "Any", RUN: gl.constexpr) -> gl.tensor:
    words = scales.slice(RUN * _TILE, _TILE).load(gl.SliceLayout(1, _by_lane(1)))
    return _as_tile(words[:, None].broadcast_to(_TILE, _LANES))


@gluon.jit
def _as_tile(words: gl.tensor) -> gl.tensor:
    return words.to(gl.uint32, bitcast=True).reshape(1, _TILE, words.shape[1])


@gluon.jit
def as_operand(staged: "Any", staging: "Any", weights: Weights, OPERAND: gl.constexpr) -> "Any":
    """`staged` is what `read_tile` gave."""
    if weights.IN_REGISTERS:
        return staging.dequantize(staged[0], staged[1], weights, OPERAND)
    else:
        return staged


@gluon.jit
def _spread(values: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    """A lane's few values, [1, 64, 4, ...], each repeated over its run of the lane's 16 columns."""
    if values.numel < _TILE * _TILE:
        return _spread(gl.join(values, values), OPERAND)
    else:
        return gl.convert_layout(dequant.in_column_order(values), OPERAND, assert_trivial=True)


# NVFP4, MXFP4 and MXFP8


@gluon.jit
def _block_scale_words(layout: BlockScaledLayout, strip: Strip, k: int, K: gl.constexpr) -> gl.tensor:
    tile = _tile_number(layout, strip.expert, strip.rows, k, K)
    return layout.scale_words + (tile * _TILE + strip.rows % _TILE)


@gluon.jit
def _scaled_e2m1(words: gl.tensor, scales: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    values = dequant.e2m1_values(words)
    return gl.convert_layout(values, OPERAND, assert_trivial=True) * _spread(scales, OPERAND)


@gluon.jit
def _nvfp4(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    return cast(_scaled_e2m1(words, dequant.nvfp4_scales(scale_words), OPERAND), weights.DTYPE)


@gluon.jit
def _mxfp4(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    return dequant.mxfp4_operand(_scaled_e2m1(words, halves(scale_words, gl.bfloat16), OPERAND), weights.DTYPE)


@gluon.jit
def _mxfp4_in_e5m2(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    exponents = dequant.e5m2_exponents(scale_words).reshape(words.shape)
    values = dequant.e5m2_weights(words, gl.convert_layout(exponents, words.type.layout, assert_trivial=True))
    return gl.convert_layout(values, OPERAND, assert_trivial=True)


@gluon.jit
def _mxfp8(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    values = gl.convert_layout(dequant.e4m3_values(words), OPERAND, assert_trivial=True)
    return cast(values * _spread(halves(scale_words, gl.bfloat16), OPERAND), weights.DTYPE)


# int4 and int8


@gluon.jit
def _group_words(layout: IntegerLayout, strip: Strip, k: int, K: gl.constexpr) -> gl.tensor:
    group = strip.expert * gl.cdiv(K, layout.GROUP_SIZE) + k // layout.GROUP_SIZE
    return layout.group_words + (group * layout.rows + strip.rows)


@gluon.jit
def _integer(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    floats = dequant.offset_codes(words, weights.layout, weights.DTYPE)
    scales, zero_points = dequant.split_group_words(scale_words, weights.layout, floats.dtype)
    levels = gl.convert_layout(floats, OPERAND, assert_trivial=True) - _spread(zero_points, OPERAND)
    if not weights.layout.SCALES:
        return cast(levels, weights.DTYPE)
    else:
        terms = dequant.scale_terms(scales, floats.dtype, weights.DTYPE)
        return dequant.scale_levels(levels, [_spread(term, OPERAND) for term in terms], weights.DTYPE)


@gluon.jit
def _int4_in_e4m3(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    zero_points = gl.join(scale_words >> 16, scale_words >> 16).reshape(words.shape)
    zero_points = gl.convert_layout(zero_points, words.type.layout, assert_trivial=True)
    levels = dequant.e4m3_levels(words, () if weights.layout.WORDS_ARE_SCALES else (zero_points,))
    return gl.convert_layout(levels, OPERAND, assert_trivial=True)


@gluon.jit
def _group_scales(words: gl.tensor, rows: gl.tensor, weights: Weights) -> gl.tensor:
    bits = words if weights.layout.WORDS_ARE_SCALES else words.to(gl.uint16)
    return cast(bits.to(weights.scaling.each_step[0].data.dtype.element_ty, bitcast=True), gl.float32)


@gluon.jit
def _paired_scale_words(layout: SymmetricInt4Layout, strip: Strip, k: int, K: gl.constexpr) -> gl.tensor:
    return dequant.paired_scale_words(layout, strip.expert, strip.rows, k // layout.GROUP_SIZE, K)


@gluon.jit
def _symmetric_int4(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> gl.tensor:
    codes = dequant.fp16_levels(words) if weights.DTYPE == gl.float16 else dequant.subnormal_codes(words)
    codes = gl.convert_layout(codes, OPERAND, assert_trivial=True)
    # A lane's two rows have the same word, so the first row's will do, and the second is never read.
    of_first_rows, _ = scale_words.reshape(4, 2, _ROWS_APART, _LANES).permute(0, 2, 3, 1).split()
    by_row = halves(of_first_rows, gl.bfloat16).permute(0, 3, 1, 2).reshape(1, _TILE, _LANES)
    if weights.DTYPE == gl.float16:
        return codes * _spread(dequant.fp16_scales(by_row), OPERAND)
    else:
        low, high, offsets = dequant.factors_and_offsets(by_row)
        twice = gl.join(gl.join(low, high), gl.join(low, high))
        in_turn = gl.join(twice, twice).permute(0, 1, 2, 4, 5, 3)
        return dequant.scale_subnormal_codes(codes, _spread(in_turn, OPERAND), _spread(offsets, OPERAND), weights.DTYPE)


@gluon.jit
def _symmetric_int4_in_e4m3(words: gl.tensor, scale_words: gl.tensor, weights: Weights, OPERAND: gl.constexpr) -> "Any":
    return gl.convert_layout(dequant.e4m3_levels(words, ()), OPERAND, assert_trivial=True)


@gluon.jit
def _paired_scales(words: gl.tensor, rows: gl.tensor, weights: Weights) -> gl.tensor:
    return dequant.paired_scales(words, rows)


# By the format's dequantizer for the generic GEMM.
STAGINGS = {
    dequant.by_pointers: RowMajor(_row_major_box, _converted),
    dequant.nvfp4: Packed(_packed_box, _block_scale_words, _nvfp4),
    dequant.mxfp4: Packed(_packed_box, _block_scale_words, _mxfp4),
    dequant.mxfp4_in_e5m2: Packed(_packed_box, _block_scale_words, _mxfp4_in_e5m2),
    dequant.mxfp8: Packed(_packed_box, _block_scale_words, _mxfp8),
    dequant.integer: Packed(_packed_box, _group_words, _integer, _group_scales),
    dequant.int4_in_e4m3: Packed(_packed_box, _group_words, _int4_in_e4m3, _group_scales),
    dequant.symmetric_int4: Packed(_packed_box, _paired_scale_words, _symmetric_int4),
    dequant.symmetric_int4_in_e4m3: Packed(_packed_box, _paired_scale_words, _symmetric_int4_in_e4m3, _paired_scales),
}
