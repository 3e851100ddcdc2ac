"""Two more GEMMs for Hopper, in Gluon: `streaming.py` for few tokens, and `pipelined.py` for many.

Gluon lets a kernel say when each copy starts, and give its warps different roles. Both pass their operands through a
ring of stages in shared memory (`ring.py`), and both give the plain GEMM's bits.

This file says which operands they take. The plain GEMM takes them all, and stands in for them in the interpreter.
"""

from collections.abc import Sequence

from ...arguments import Projection
from ...formats import packing
from ..decoders import Fp4Layout, IntegerLayout, Strides, SymmetricInt4Layout
from ..launching import HOPPER, Card
from ..tiles import Kind
from ..weights import Decoding, suits_tma

FP8_GROUP = 128  # the columns that share a scale
SIDE_ROWS = FP8_GROUP  # so that the pipelined GEMM can round a side's outputs as one group


def takes(
    projections: Sequence[Projection], decodings: Sequence[Decoding], kind: Kind, depth_divides: int, card: Card
) -> bool:
    if card.capability != HOPPER or card.interpreted:
        return False
    first, last = decodings[0], decodings[-1]
    if first.decoder is not last.decoder or first.bytes_per_weight != last.bytes_per_weight:
        return False
    matrices = list(zip(projections, decodings, strict=True))
    if kind == Kind.FP8:
        return depth_divides % FP8_GROUP == 0 and all(_takes_fp8(*each, card) for each in matrices)
    if kind == Kind.STREAMED:
        return all(_takes_rows(each, packing.TILE, card) for each in decodings)
    return kind == Kind.DECODED and all(_takes_packed(*each) for each in matrices)


def _takes_rows(decoding: Decoding, depth: int, card: Card) -> bool:
    """All experts' rows must lie on one grid, so that the copy engine can see them as one matrix."""
    assert isinstance(decoding.layout, Strides)
    columns = decoding.codes.shape[2]
    on_one_grid = decoding.layout.row == columns and decoding.layout.expert % columns == 0
    return columns % depth == 0 and on_one_grid and suits_tma(decoding.codes, card)


def _takes_fp8(projection: Projection, decoding: Decoding, card: Card) -> bool:
    one_scale_per_side = all(each.grid(projection.first_row, SIDE_ROWS).UNIFORM for each in decoding.each_step)
    return one_scale_per_side and projection.bias is None and _takes_rows(decoding, FP8_GROUP, card)


def _takes_packed(projection: Projection, decoding: Decoding) -> bool:
    """In whole tiles, with one word of scales for each row of a tile."""
    layout = decoding.layout
    if projection.first_row % packing.TILE or projection.columns % packing.TILE:
        return False
    if isinstance(layout, IntegerLayout):
        return not layout.wide_scales and layout.GROUP_SIZE.value % packing.TILE == 0
    return isinstance(layout, Fp4Layout | SymmetricInt4Layout)
