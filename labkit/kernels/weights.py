"""From each format to what the GEMM takes: its decoder, and the scales that go with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..formats import nvfp4, packing
from ..formats.elements import E4M3
from ..formats.encoding import Encoding, Packed
from ..formats.fp8 import Fp8
from ..formats.integer import PackedInteger, PackedIntegerCodes, PackedSymmetricInt4
from ..formats.mxfp4 import PackedMxfp4
from ..formats.plain import Plain
from ..formats.tensor import packed
from . import decoders
from .launching import HOPPER, Card
from .operands import Grid, Scaling, Weights
from .tiles import Tile

_SHALLOWEST_DOT = 16
_TMA_ALIGNMENT = 16  # bytes
_SCALE_BYTES_PER_TILE_ROW = 4

_TRITON_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    E4M3: tl.float8e4nv,
}


@dataclass(frozen=True, eq=False)
class Scales:
    """values[expert, row // block[0], k // block[1]], before a tile is known."""

    values: Tensor
    block: tuple[int, int]

    @property
    def depth_divides(self) -> int:
        return self.block[1] if self.values.shape[2] > 1 else 0

    def grid(self, first_row: int = 0, tile_rows: int = 0) -> Grid:
        """Given where a matrix's tiles start and how tall they are, it notices when each lies within one block."""
        one_row = self.values.shape[1] == 1
        aligned = tile_rows > 0 and self.block[0] % tile_rows == 0 and first_row % tile_rows == 0
        return Grid(
            data=self.values,
            expert_stride=self.values.stride(0) if len(self.values) > 1 else 0,
            row_stride=0 if one_row else self.values.stride(1),
            block_rows=1 if one_row else self.block[0],
            BLOCK_COLUMNS=tl.constexpr(self.block[1]),
            UNIFORM=tl.constexpr(one_row or aligned),
        )


class Decoding(NamedTuple):
    """One format's answers to what the GEMM asks of a matrix."""

    codes: Tensor
    decoder: triton.JITFunction
    layout: tuple
    exact_in: torch.dtype  # the cheapest dtype in which decoding rounds nothing
    bytes_per_weight: float
    shallowest: int  # the fewest columns that a step can take
    depth_divides: int = 0  # what a step's depth must divide; 0 for no such limit
    each_step: tuple[Scales, ...] = ()
    at_end: tuple[Scales, ...] = ()
    gain: float = 1.0
    fp16_boost: float = 1.0  # a factor that the decoder puts in if the dots are in FP16
    column_order: tuple[Tensor, ...] = ()  # of one [E, K], if the tokens' columns must be put in another order


def _row_major(codes: Tensor, exact_in: torch.dtype, **more: Any) -> Decoding:
    codes = codes if codes.stride(2) == 1 else codes.contiguous()
    layout = decoders.Strides(*codes.stride()[:2])
    return Decoding(codes, decoders.by_pointers, layout, exact_in, codes.itemsize, _SHALLOWEST_DOT, **more)


def _packed(stack: Packed, decoder: triton.JITFunction, layout: tuple, exact_in: torch.dtype, **more: Any) -> Decoding:
    padded_columns = stack.words.shape[2] * packing.TILE
    row_bytes = stack.words[0, 0, 0, 0].nbytes + _SCALE_BYTES_PER_TILE_ROW
    return Decoding(
        stack.words, decoder, layout, exact_in, row_bytes / packing.TILE, packing.TILE, padded_columns, **more
    )


def _by_row(values: Tensor, stack: Encoding) -> Scales:
    """From one value for each expert, [E], or for each of their rows."""
    return Scales(values.reshape(len(values), -1, 1), (1, stack.shape[2]))


def _plain(stack: Plain) -> Decoding:
    return _row_major(stack.codes, stack.codes.dtype)


def _fp8(stack: Fp8) -> Decoding:
    scales = Scales(stack.scales, stack.block)
    return _row_major(stack.codes, torch.bfloat16, depth_divides=scales.depth_divides, each_step=(scales,))


def _nvfp4(stack: nvfp4.PackedNvfp4) -> Decoding:
    layout = decoders.Fp4Layout(stack.scale_words, row_tiles=stack.words.shape[1])
    at_end = (_by_row(stack.global_scale, stack),)
    return _packed(stack, decoders.nvfp4, layout, torch.bfloat16, at_end=at_end, gain=nvfp4.LEFT_OVER)


def _mxfp4(stack: PackedMxfp4) -> Decoding:
    layout = decoders.Fp4Layout(stack.scale_words, row_tiles=stack.words.shape[1])
    at_end = (_by_row(stack.left_over, stack),)
    boost = decoders.MXFP4_FP16_BOOST.value
    return _packed(stack, decoders.mxfp4, layout, torch.bfloat16, at_end=at_end, fp16_boost=boost)


def _column_order(stack: PackedIntegerCodes) -> tuple[Tensor, ...]:
    return () if stack.order is None else (stack.order,)


def _symmetric_int4(stack: PackedSymmetricInt4) -> Decoding:
    return _packed(
        stack,
        decoders.symmetric_int4,
        decoders.SymmetricInt4Layout(stack.scale_words, stack.words.shape[1], tl.constexpr(stack.group_size)),
        torch.float32,
        at_end=(_by_row(stack.largest, stack),),
        gain=decoders.SYMMETRIC_INT4_LEFT_OVER,
        fp16_boost=decoders.SYMMETRIC_INT4_FP16_BOOST.value,
        column_order=_column_order(stack),
    )


def _integer(stack: PackedInteger) -> Decoding:
    layout = decoders.IntegerLayout(
        group_words=stack.group_words,
        wide_scales=() if stack.wide_scales is None else (stack.wide_scales,),
        row_tiles=stack.words.shape[1],
        rows=stack.rows,
        BITS=tl.constexpr(stack.bits),
        GROUP_SIZE=tl.constexpr(stack.group_size),
        SCALE_DTYPE=tl.constexpr(_TRITON_DTYPES[stack.scale_dtype]),
    )
    at_end = (_by_row(stack.left_over, stack),)
    return _packed(stack, decoders.integer, layout, torch.float32, at_end=at_end, column_order=_column_order(stack))


_DECODINGS: dict[type, Callable[[Any], Decoding]] = {
    Plain: _plain,
    Fp8: _fp8,
    nvfp4.PackedNvfp4: _nvfp4,
    PackedMxfp4: _mxfp4,
    PackedSymmetricInt4: _symmetric_int4,
    PackedInteger: _integer,
}


def decoding_of(stack: Encoding) -> Decoding:
    """Weights on a GPU are already packed. On the CPU, for the interpreter, they are packed at each call."""
    stack = packed(stack)
    return _DECODINGS[type(stack)](stack)


def weights_operand(
    decoding: Decoding, first_row: int, biases: tuple[Scales, ...], dtype: torch.dtype, tile_rows: int
) -> tuple[Tensor, Weights]:
    codes = bytes_unless(dtype, decoding.codes)
    scaling = Scaling(
        each_step=tuple(each.grid(first_row, tile_rows) for each in decoding.each_step),
        at_end=tuple(each.grid(first_row, tile_rows) for each in decoding.at_end),
    )
    return codes, Weights(
        decode=decoding.decoder,
        layout=decoding.layout,
        first_row=first_row,
        scaling=scaling,
        gain=decoding.gain / decoding.fp16_boost if dtype == torch.float16 else decoding.gain,
        biases=tuple(each.grid() for each in biases),
        DTYPE=tl.constexpr(_TRITON_DTYPES[dtype]),
        IN_REGISTERS=tl.constexpr(codes.dtype != dtype),
    )


def for_plain_gemm(codes: Tensor, weights: Weights, tile: Tile, card: Card) -> tuple[Any, Weights]:
    """Weights that a tensor core reads as they are go by the copy engine, where there is one."""
    if weights.IN_REGISTERS or codes.dtype == torch.float32 or not suits_tma(codes, card):
        return codes, weights
    boxes = TensorDescriptor.from_tensor(codes, [1, tile.rows, tile.depth])
    return boxes, weights._replace(decode=decoders.by_tma, layout=())


def bytes_unless(dtype: torch.dtype, values: Tensor) -> Tensor:
    """e4m3 that is to be widened travels as bytes, because sm_80 rejects the type."""
    return values.view(torch.uint8) if values.dtype == E4M3 != dtype else values


def suits_tma(codes: Tensor, card: Card) -> bool:
    strides = [stride * codes.itemsize for stride in codes.stride()[:2]]
    aligned = all(offset % _TMA_ALIGNMENT == 0 for offset in (codes.data_ptr(), *strides))
    return card.capability >= HOPPER and aligned and 0 not in strides
